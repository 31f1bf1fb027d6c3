"""`expected`: the old program's outputs on the example, which check a pairing and choose among several."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tfadam._graph import OPERATIONS
from tfadam._resume import copying
from tfadam._resume.forced import Lookalikes
from tfadam._resume.layers import Model
from tfadam._resume.links import Evidence, Links
from tfadam._resume.match import Match
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof import agreement
from tfadam._state import Array

_TOLERANCE = 1e-3  # of the largest output
_MOST_PAIRINGS = 720
_LEFT_TO_THE_LOSS = ("identity", "softmax", "sigmoid")


class Expectation:
    def __init__(self, expected: object, model: Model, weights: Mapping[str, Array]) -> None:
        if model.forward is None:
            raise ValueError(
                f"expected needs an example on which the model runs. {model.how_to_run} Nothing was changed."
            )
        is_several = isinstance(expected, (list, tuple)) and all(hasattr(each, "shape") for each in expected)
        arrays = expected if isinstance(expected, (list, tuple)) and is_several else [expected]
        try:
            self._expected = [np.asarray(each, np.float32) for each in arrays]
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"expected must be a NumPy array, or a list of them ({error}). Nothing was changed."
            ) from None
        if not 0 < len(arrays) <= len(model.forward.outputs):
            raise ValueError(
                f"expected has {len(arrays)} arrays, but the model returns {len(model.forward.outputs)}. "
                "Nothing was changed."
            )
        self._model = model
        self._forward = model.forward
        self._weights = weights

    def is_met(self, made: Links | Match) -> bool:
        return not self._difference(made)

    def chosen(self, matched: Callable[[dict[str, str]], Match]) -> Match:
        """Returns the one match that gives the expected outputs. `matched` takes further entries of `names`."""
        first = matched({})
        pairings = list(itertools.islice(_pairings(first.undecided), _MOST_PAIRINGS + 1))
        are_all_tried = len(pairings) <= _MOST_PAIRINGS
        candidates = (matched(entries) for entries in (pairings if are_all_tried else pairings[:1]))
        meeting = [each for each in candidates if not each.problems and self.is_met(each)]
        if not meeting:
            difference = "" if first.problems else self._difference(first)
            return first._replace(
                open_points=[*first.open_points, OpenPoint(Word.OUTPUTS, difference)]
                if difference
                else first.open_points
            )
        # On zeros, for one, several pairings give the same outputs.
        if len(meeting) > 1 and not self._compute_the_same(meeting):
            return first._replace(
                notes=[*first.notes, "Several pairings give what was expected. Use a random example."]
            )
        found = meeting[0]
        links = [
            link if link.evidence is Evidence.OUTPUTS else link._replace(evidence=Evidence.EXPECTED)
            for link in found.links
        ]
        return found._replace(links=links, notes=[*found.notes, "The model gives the expected outputs."], unchecked=())

    def _outputs(self, made: Links | Match, example: Sequence[Array]) -> list[Array]:
        links = copying.links_by_name(made.links)
        constants = {each.name: each.value for each in made.constants}

        def weight(name: str) -> Array:
            if name in links:
                return np.array(
                    copying.assembled(links[name], self._weights, self._model.shapes[name], True), np.float32
                )
            return constants[name].astype(np.float32) if name in constants else self._forward.own_weight(name)

        return self._forward.run(weight, example)

    def _compute_the_same(self, matches: Sequence[Match]) -> bool:
        random = np.random.default_rng(0)
        probe = [
            random.standard_normal(each.shape, np.float32) if each.dtype.kind == "f" else each
            for each in self._forward.example
        ]
        first, *others = (self._outputs(each, probe) for each in matches)
        return all(
            agreement.gap(a, b) <= agreement.limit(b, _TOLERANCE / 10) for other in others for a, b in zip(other, first)
        )

    def _difference(self, made: Links | Match) -> str:
        for number, (ours, expected) in enumerate(zip(self._outputs(made, self._forward.example), self._expected)):
            ours = ours.astype(np.float32)
            with np.errstate(all="ignore"):
                forms = [OPERATIONS[op](np.atleast_1d(ours)) for op in _LEFT_TO_THE_LOSS]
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
    orders = [itertools.islice(itertools.permutations(group.in_model), _MOST_PAIRINGS + 1) for group in groups]
    for chosen in itertools.product(*orders):
        yield {
            theirs.tensor_names()[0]: ours.parts[role][0].name
            for group, in_model in zip(groups, chosen)
            for theirs, ours in zip(group.stored, in_model)
            for role in [next((each for each in theirs.parts if each in ours.parts), next(iter(ours.parts)))]
        }
