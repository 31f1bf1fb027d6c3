"""The run's regularizers and constraints, as open points unless the model has the same ones."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tfadam._resume import stored_layers, variables
from tfadam._resume.layers import Model
from tfadam._resume.links import Link
from tfadam._resume.match import Match
from tfadam._resume.open_points import OpenPoint, Word
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import Constraint, Contents, Penalty

_MOST_SHOWN = 3


class _Term(NamedTuple):
    """A penalty, apart from what it applies to."""

    l1: float
    l2: float
    description: str

    @classmethod
    def of(cls, penalty: Penalty) -> "_Term":
        return cls(penalty.l1, penalty.l2, penalty.description)

    def __str__(self) -> str:
        return self.description or " and ".join(
            f"{name}={value}" for name, value in (("l1", self.l1), ("l2", self.l2)) if value
        )


class _Placer:
    """Finds the model's weights that a stored regularizer or constraint applies to."""

    def __init__(self, contents: Contents, matched: Match) -> None:
        self._links: dict[str, list[Link]] = defaultdict(list)
        for link in matched.links:
            self._links[link.key].append(link)
        self._keys: dict[tuple[tuple[str, ...], str], list[str]] = defaultdict(list)
        for variable in stored_layers.variables_in(contents):
            self._keys[variable.place.graph_name, variables.role_of(variable)].append(variable.name)

    def links_of(self, attached: Penalty | Constraint) -> list[Link] | None:
        """Returns None if the file does not tell which tensors are meant."""
        keys = [attached.weight]
        if attached.layer:
            roles = [attached.weight, *(["kernel"] if attached.weight == "depthwise_kernel" else [])]
            keys = [key for role in roles for key in self._keys.get((attached.layer, role), ())]
            has_no_such_weight = attached.weight in ("bias", "gamma", "beta") and self._knows(attached.layer)
            if not keys and not has_no_such_weight:
                return None
        return [link for key in keys for link in self._links.get(key, ())]

    def _knows(self, layer: tuple[str, ...]) -> bool:
        return any(
            (layer, role) in self._keys for role in ("kernel", "depthwise_kernel", "gamma", "beta", "moving_mean")
        )


def open_points(contents: Contents, matched: Match, model: Model, frozen: set[str]) -> Iterator[OpenPoint]:
    inventory = contents.inventory
    if inventory.penalties or inventory.constraints or model.penalties or model.constraints:
        placer = _Placer(contents, matched)
        is_stated = bool(contents.source.config or contents.source.graph_file)
        yield from _of_penalties(inventory.penalties, placer, model, frozen, is_stated)
        yield from _of_constraints(inventory.constraints, placer, model, frozen, is_stated)


def _of_penalties(
    penalties: Sequence[Penalty], placer: _Placer, model: Model, frozen: set[str], is_stated: bool
) -> Iterator[OpenPoint]:
    unmatched = [each for each in model.penalties if each.weight not in frozen]
    lacking: dict[_Term, list[str]] = defaultdict(list)
    for penalty in penalties:
        term = _Term.of(penalty)
        links = placer.links_of(penalty)
        if links is None:
            is_activity = penalty.weight == "activity"
            twins = [
                each for each in unmatched if _Term.of(each) == term and (each.weight == "activity") == is_activity
            ]
            if twins:
                unmatched.remove(twins[0])
            else:
                yield OpenPoint(
                    Word.REGULARIZERS,
                    f"The run's loss had a regularizer ({term}) on the {penalty.weight} of {penalty.layer[-1]!r}. "
                    "Add it to your loss.",
                )
            continue
        for link in links:
            if (twin := Penalty((), link.name, *term)) in unmatched:
                unmatched.remove(twin)
            elif link.name not in frozen:
                lacking[term].append(link.name)
    for term, names in lacking.items():
        yield OpenPoint(Word.REGULARIZERS, f"The run's loss had a regularizer ({term}). {_remedy(term, names, model)}")
    if unmatched and is_stated:
        names = [each.layer[-1] if each.layer else each.weight for each in unmatched]
        yield OpenPoint(Word.REGULARIZERS, f"The model has a regularizer on {listed(names, 4)} that the run had not.")


def _remedy(term: _Term, all_names: list[str], model: Model) -> str:
    names = list(dict.fromkeys(all_names))
    if term.description:
        return f"Add it to your loss, for {listed(names, _MOST_SHOWN)}."
    line = model.host.penalty_line(names[:_MOST_SHOWN], term.l1, term.l2)
    others = f", and likewise {listed(names[_MOST_SHOWN:], _MOST_SHOWN)}" if len(names) > _MOST_SHOWN else ""
    return f"Yours needs `{line}`{others}."


def _of_constraints(
    constraints: Sequence[Constraint], placer: _Placer, model: Model, frozen: set[str], is_stated: bool
) -> Iterator[OpenPoint]:
    unmatched = [each for each in model.constraints if each.weight not in frozen]
    lacking: dict[str, list[str]] = defaultdict(list)
    for constraint in constraints:
        links = placer.links_of(constraint)
        names = [f"{constraint.layer[-1]}/{constraint.weight}"] if links is None else [link.name for link in links]
        for name in names:
            twins = [each for each in unmatched if each.description == constraint.description]
            if twins := [each for each in twins if links is None or each.weight == name]:
                unmatched.remove(twins[0])
            elif name not in frozen:
                lacking[constraint.description].append(name)
    for description, names in lacking.items():
        yield OpenPoint(
            Word.CONSTRAINTS,
            f"The run constrained {listed(dict.fromkeys(names), 4)} by {description}. Do the same after each step.",
        )
    if unmatched and is_stated:
        names = [each.weight for each in unmatched]
        yield OpenPoint(Word.CONSTRAINTS, f"The model has a constraint on {listed(names, 4)} that the run had not.")
