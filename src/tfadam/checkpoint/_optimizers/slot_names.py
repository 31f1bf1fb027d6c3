"""How TensorFlow 1 names a slot: SCOPE/VARIABLE/OPTIMIZER, then OPTIMIZER_1, and so on.

For a partitioned variable it takes the name of one part's slot, SCOPE/VARIABLE/part_0/OPTIMIZER, cuts off as many
characters as VARIABLE/part_0/ has, and puts VARIABLE/ in front. Under a scope, that leaves a stub of the scope's
length: `dnn/kernel/t_0/Adam`.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from tfadam.checkpoint._tensors import StoredTensor

_SLOT = re.compile(r"(?P<rest>.+)/(?P<family>[^/]+?)(?:_(?P<number>[1-9]\d{0,3}))?", re.DOTALL)
_PART_NUMBER = re.compile(r"\d+$")


class SlotName(NamedTuple):
    key: str
    variable: str
    scope: str  # what precedes the variable's name, as far as it can be told
    family: str  # the optimizer's name
    number: int

    def sibling(self, number: int) -> str:
        return f"{self.key.rpartition('/')[0]}/{self.family}_{number}"


def parse(key: str, tensors: Mapping[str, StoredTensor]) -> SlotName | None:
    """Returns the key as a slot, or None unless it is named after another tensor of its shape."""
    match = _SLOT.fullmatch(key)
    if not match or not tensors[key].is_float:
        return None
    has_other_shapes = match["family"] == "Adafactor"

    def is_its_variable(candidate: str) -> bool:
        stored = tensors.get(candidate)
        return stored is not None and stored.is_float and (stored.shape == tensors[key].shape or has_other_shapes)

    def slot_of(variable: str, scope: str) -> SlotName:
        return SlotName(key, variable, scope, match["family"], int(match["number"] or 0))

    rest = match["rest"]
    parts = rest.split("/")
    cuts = [("/".join(parts[:count]), "/".join(parts[count:])) for count in range(len(parts))]
    for _, ending in cuts:
        if is_its_variable(ending):
            return slot_of(ending, rest.removesuffix(ending))
    for beginning, stub in reversed(cuts):
        if is_its_variable(beginning) and _is_stub_of(beginning, stub):
            scope = beginning[: len(stub) + 1]  # an optimizer is most often in the first scopes of its variables
            return slot_of(beginning, scope if scope.endswith("/") else "")
    for _, ending in cuts:
        whole = re.sub(r"/part_\d+$", "", ending)
        if is_its_variable(whole):
            return slot_of(whole, rest.removesuffix(ending))
    return None


def _is_stub_of(variable: str, stub: str) -> bool:
    number = _PART_NUMBER.search(stub)
    if not number:
        return False
    part = f"{variable}/part_{number[0]}"
    return part.endswith(stub) or stub.endswith(part)


def renamed(key: str, variable: str, new_variable: str) -> str:
    """Returns the name that TensorFlow gives this slot once its variable is renamed."""
    rest, _, last = key.rpartition("/")
    stub = rest.removeprefix(f"{variable}/")
    if stub != rest and not rest.endswith(variable) and _is_stub_of(variable, stub):
        number = stub[len(stub.rstrip("0123456789")) :]
        end_of_scope = (
            stub.removesuffix(f"{variable}/part_{number}") if stub.endswith(f"{variable}/part_{number}") else ""
        )
        return f"{new_variable}/{f'{end_of_scope}{new_variable}/part_{number}'[-len(stub) :]}/{last}"
    scope, _, suffix = rest.rpartition(variable)
    return f"{renamed_scope(scope, variable, new_variable)}{new_variable}{suffix}/{last}"


def renamed_scope(scope: str, variable: str, new_variable: str) -> str:
    """Returns the optimizer's scope after a variable is renamed.

    An optimizer that was made in its variable's own scope moves with that scope: s/s/w/Adam becomes t/t/w/Adam.
    """
    within_scope = variable.removeprefix(scope)
    if not scope or within_scope == variable or not f"/{new_variable}".endswith(f"/{within_scope}"):
        return scope
    return new_variable.removesuffix(within_scope)
