"""What the names of two sides have in common."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tfadam._model.weights.groups import WeightGroup

# The names that frameworks make up. Two programs can number the same layers differently.
_AUTOMATIC = re.compile(
    r"|dense|linear|fullyconnected|(depthwise|separable)?conv(\dd)?(transpose)?|embed(ding)?|\w*normalization"
    r"|(batch|layer|group)norm|lstm|gru|(simple)?rnn|\w*cell|bidirectional|multihead\w*attention|sequential|functional"
    r"|model|variable|layerwithweights|operations|vars|layers"
)


def _stems_and_numbers(words: Iterable[str]) -> list[tuple[str, int]]:
    """Splits each word into its stem and its number.

    `layer_3`, `Layer3`, `layer.3` and `layer_._3` are all ("layer", 3). A name without a number has the number 0.
    """
    found: list[tuple[str, int]] = []
    previous_stem = ""
    for word in words:
        match = re.fullmatch(
            r"(.*?)(\d{0,9})", re.sub(r"(?<=query|value)_dense|(?<=key)_dense|[-_.]", "", word.lower()), re.DOTALL
        )
        assert match is not None
        stem, digits = match.groups()
        if not stem and previous_stem:
            found[-1] = (previous_stem, int(digits or 0))
        else:
            found.append((stem, int(digits or 0)))
        previous_stem = "" if digits else stem
    return found


class Vocabulary:
    def __init__(self, stored: Sequence[WeightGroup], in_port: Sequence[WeightGroup]) -> None:
        stored_numbers, port_numbers = self._numbers_by_stem(stored), self._numbers_by_stem(in_port)
        shared = stored_numbers.keys() & port_numbers.keys()
        # If one side has block0 to block2 and the other block1 to block3, the numbers would mislead.
        self._is_numbered_alike = {stem: stored_numbers[stem] == port_numbers[stem] for stem in shared}
        # No framework writes `layers.0`. A person did, to have the names of a list of modules in torch.
        indexed = [word for group in stored for word in group.words if re.search(r"\._?\d+$", word)]
        chosen = {stem for stem, _ in _stems_and_numbers(indexed)}
        self._telling = {stem for stem in shared if stem in chosen or not _AUTOMATIC.fullmatch(stem)}

    @staticmethod
    def _numbers_by_stem(layers: Sequence[WeightGroup]) -> dict[str, set[int]]:
        numbers = defaultdict(set)
        for layer in layers:
            for stem, number in _stems_and_numbers(layer.words):
                numbers[stem].add(number)
        return numbers

    def label(self, layer: WeightGroup) -> frozenset[tuple[str, int | None]]:
        """Returns those of the layer's words that both sides use."""
        return frozenset(
            (stem, number if self._is_numbered_alike[stem] else None)
            for stem, number in _stems_and_numbers(layer.words)
            if stem in self._telling
        )
