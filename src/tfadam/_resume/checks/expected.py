"""`expected`: the old program's outputs on the example, which check a pairing and choose among several."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tfadam._model import ops
from tfadam._model.weights.groups import WeightGroup
from tfadam._resume.compare import agreement
from tfadam._resume.open_points import PASS_EXPECTED, OpenPoint, Word
from tfadam._resume.pairing.by_structure.completion import Completed
from tfadam._resume.pairing.by_structure.forced import Lookalikes
from tfadam._resume.pairing.result import Pairing
from tfadam._resume.port import Port
from tfadam._resume.port.filling import Evidence, Filling, Link
from tfadam._state import Array
from tfadam._support.graphs import inputs_first
from tfadam._support.messages import listed

_TOLERANCE = 1e-3  # of the largest output
_MOST_PAIRINGS = 720
_LEFT_TO_THE_LOSS = (ops.LINEAR, ops.Activation("softmax"), ops.Activation("sigmoid"))


class Chosen(NamedTuple):
    pairing: Pairing
    is_met: bool = False  # by this pairing alone
    note: str = ""


class Expectation:
    def __init__(self, expected: object, port: Port, weights: Mapping[str, Array]) -> None:
        if port.forward is None:
            cause = port.how_to_run or f"This one cannot be followed: {port.not_run}."
            raise ValueError(f"expected needs an example on which the model runs. {cause} Nothing was changed.")
        is_several = isinstance(expected, (list, tuple)) and all(hasattr(each, "shape") for each in expected)
        arrays = expected if isinstance(expected, (list, tuple)) and is_several else [expected]
        try:
            self._expected = [np.asarray(each, np.float32) for each in arrays]
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"expected must be a NumPy array, or a list of them ({error}). Nothing was changed."
            ) from None
        if not 0 < len(arrays) <= len(port.forward.outputs):
            raise ValueError(
                f"expected has {len(arrays)} arrays, but the model returns {len(port.forward.outputs)}. "
                "Nothing was changed."
            )
        self._port = port
        self._forward = port.forward
        self._weights = weights

    def is_met(self, filling: Filling) -> bool:
        return not self._difference(filling)

    def choose(self, completed_with: Callable[[dict[str, str]], Completed]) -> Chosen:
        """Finds the one pairing that gives the expected outputs. `completed_with` takes more entries of `names`."""
        first, undecided = completed_with({})
        entries = list(itertools.islice(_pairings(undecided), _MOST_PAIRINGS + 1))
        if len(entries) > _MOST_PAIRINGS:
            entries = [entries[0], *_with_neighbours_exchanged(undecided)]
        candidates = (completed_with(each).pairing for each in entries)
        meeting = [each for each in candidates if not each.problems and self.is_met(each.filling)]
        if not meeting:
            differences = filter(None, [] if first.problems else [self._difference(first.filling)])
            return Chosen(
                first._replace(
                    open_points=[*first.open_points, *(OpenPoint(Word.OUTPUTS, each) for each in differences)]
                )
            )
        # On zeros, for one, several pairings give the same outputs.
        if len(meeting) > 1 and not self._compute_the_same(meeting):
            return Chosen(first, note="Several pairings give what was expected. Use a random example.")
        shown = self._weights_that_it_shows()
        links = [
            link._replace(evidence=Evidence.EXPECTED)
            if link.name in shown and link.evidence is not Evidence.OUTPUTS
            else link
            for link in meeting[0].links
        ]
        note = "The model gives the expected outputs, which vouches for it in inference only."
        return Chosen(meeting[0]._replace(links=links), is_met=True, note=note)

    def _weights_that_it_shows(self) -> set[str]:
        if not self._has_a_varied_input():
            return set()
        compared = inputs_first(self._forward.outputs[: len(self._expected)], lambda value: value.operands)
        return {value.name for value in compared if value.is_weight}

    def _has_a_varied_input(self) -> bool:
        return any(each.size and (each != each.flat[0]).any() for each in self._forward.example)

    def left_unchecked(self, links: Sequence[Link]) -> list[OpenPoint]:
        """Returns what stays unchecked in inference, although the expected outputs are met."""
        if not self._has_a_varied_input():
            text = "The example is one number throughout, on which many a wrong model gives what was expected."
            return [OpenPoint(Word.UNCHECKED, f"{text} {PASS_EXPECTED}")]
        if not all(np.isfinite(each).any() for each in self._expected):
            return [OpenPoint(Word.UNCHECKED, f"What was expected is not finite, so it shows nothing. {PASS_EXPECTED}")]
        hidden = [link.name for link in links if link.evidence not in (Evidence.OUTPUTS, Evidence.EXPECTED)]
        if not hidden:
            return []
        text = f"What was expected does not depend on {listed(dict.fromkeys(hidden), 4)}. Give every output, as a list."
        return [OpenPoint(Word.UNCHECKED, text)]

    def _outputs(self, filling: Filling, example: Sequence[Array]) -> list[Array]:
        weight = filling.parameters(self._weights.__getitem__, self._forward.own_weight, self._port.shapes.__getitem__)
        return self._forward.run(weight, example)

    def _compute_the_same(self, pairings: Sequence[Pairing]) -> bool:
        random = np.random.default_rng(0)
        probe = [
            random.standard_normal(each.shape, np.float32) if each.dtype.kind == "f" else each
            for each in self._forward.example
        ]
        first, *others = (self._outputs(each.filling, probe) for each in pairings)
        return all(
            agreement.distance(a, b) <= agreement.limit(b, _TOLERANCE / 10)
            for other in others
            for a, b in zip(other, first)
        )

    def _difference(self, filling: Filling) -> str:
        for number, (ours, expected) in enumerate(zip(self._outputs(filling, self._forward.example), self._expected)):
            ours = ours.astype(np.float32)
            with np.errstate(all="ignore"):
                forms = [activation(np.atleast_1d(ours)) for activation in _LEFT_TO_THE_LOSS]
            if not any(agreement.in_order(form, expected, agreement.limit(expected, _TOLERANCE)) for form in forms):
                found = agreement.closest(ours, expected)
                how = (
                    f"differs by {found[0]:.2g} from"
                    if found
                    else f"has the shape {ours.shape}, and not the {expected.shape} of"
                )
                return f"The model's output {number} {how} what was expected. Both must be from inference."
        return ""


def _pairings(groups: Sequence[Lookalikes]) -> Iterator[dict[str, str]]:
    """Yields entries of `names` for each way to pair the groups, first that of their own order."""
    orders = [itertools.islice(itertools.permutations(group.in_port), _MOST_PAIRINGS + 1) for group in groups]
    return (_entries(groups, chosen) for chosen in itertools.product(*orders))


def _with_neighbours_exchanged(groups: Sequence[Lookalikes]) -> Iterator[dict[str, str]]:
    """Yields the pairings that are nearest to the groups' own order. If those miss, the example tells layers apart."""
    for number, group in enumerate(groups):
        for first in range(len(group.in_port) - 1):
            orders = [list(each.in_port) for each in groups]
            orders[number][first : first + 2] = reversed(group.in_port[first : first + 2])
            yield _entries(groups, orders)


def _entries(groups: Sequence[Lookalikes], orders: Sequence[Sequence[WeightGroup]]) -> dict[str, str]:
    return {
        theirs.tensor_names()[0]: ours.parts[role][0].name
        for group, in_port in zip(groups, orders)
        for theirs, ours in zip(group.stored, in_port)
        for role in [next((each for each in theirs.parts if each in ours.parts), next(iter(ours.parts)))]
    }
