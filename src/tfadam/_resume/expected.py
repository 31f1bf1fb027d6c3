"""`expected`: the old program's outputs on the example, which check a pairing and choose among several."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from tfadam._graph import OPERATIONS, inputs_first
from tfadam._resume import copying
from tfadam._resume.forced import Lookalikes
from tfadam._resume.layers import Layer, Model
from tfadam._resume.links import Evidence, Link, Links
from tfadam._resume.match import Match
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._resume.proof import agreement
from tfadam._resume.refusals import PASS_EXPECTED
from tfadam._state import Array
from tfadam._support.messages import listed

_TOLERANCE = 1e-3  # of the largest output
_MOST_PAIRINGS = 720
_LEFT_TO_THE_LOSS = ("identity", "softmax", "sigmoid")


class Expectation:
    def __init__(self, expected: object, model: Model, weights: Mapping[str, Array]) -> None:
        if model.forward is None:
            cause = model.how_to_run or f"This one cannot be followed: {model.not_run}."
            raise ValueError(f"expected needs an example on which the model runs. {cause} Nothing was changed.")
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
        if len(pairings) > _MOST_PAIRINGS:
            pairings = [pairings[0], *_with_neighbours_exchanged(first.undecided)]
        candidates = map(matched, pairings)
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
        shown = self._weights_that_it_shows()
        links = [
            link._replace(evidence=Evidence.EXPECTED)
            if link.name in shown and link.evidence is not Evidence.OUTPUTS
            else link
            for link in found.links
        ]
        note = "The model gives the expected outputs, which vouches for it in inference only."
        return found._replace(links=links, notes=[*found.notes, note], unchecked=self._left_unchecked(found, links))

    def _weights_that_it_shows(self) -> set[str]:
        if not self._has_a_varied_input():
            return set()
        compared = inputs_first(self._forward.outputs[: len(self._expected)], lambda value: value.operands)
        return {value.name for value in compared if value.is_weight}

    def _has_a_varied_input(self) -> bool:
        return any(each.size and (each != each.flat[0]).any() for each in self._forward.example)

    def _left_unchecked(self, found: Match, links: Sequence[Link]) -> list[OpenPoint]:
        if not found.unchecked:
            return []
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
    return (_entries(groups, chosen) for chosen in itertools.product(*orders))


def _with_neighbours_exchanged(groups: Sequence[Lookalikes]) -> Iterator[dict[str, str]]:
    """Yields the pairings that are nearest to the groups' own order. If those miss, the example tells layers apart."""
    for number, group in enumerate(groups):
        for first in range(len(group.in_model) - 1):
            orders = [list(each.in_model) for each in groups]
            orders[number][first : first + 2] = reversed(group.in_model[first : first + 2])
            yield _entries(groups, orders)


def _entries(groups: Sequence[Lookalikes], orders: Sequence[Sequence[Layer]]) -> dict[str, str]:
    return {
        theirs.tensor_names()[0]: ours.parts[role][0].name
        for group, in_model in zip(groups, orders)
        for theirs, ours in zip(group.stored, in_model)
        for role in [next((each for each in theirs.parts if each in ours.parts), next(iter(ours.parts)))]
    }
