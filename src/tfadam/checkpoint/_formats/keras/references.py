"""How a Keras configuration refers to tensors, in every version."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from tfadam._support import json_values


class Reference(NamedTuple):
    """One output of one call of a layer."""

    layer: str
    call: int
    output: int
    shape: tuple[int | None, ...] | None = None  # only Keras 3 states these two
    dtype: str = ""


class Arguments(NamedTuple):
    """Those of one call, with a `Reference` for each tensor."""

    positional: list[Any]
    keywords: dict[str, Any]


def arguments_of(call: object, layers: Container[str]) -> Arguments:
    """Reads one of a layer's "inbound nodes". Keras 2 puts the keywords at the end of each reference."""
    if isinstance(call, dict) and "args" in call:
        return Arguments(list(parsed(call["args"], layers)), parsed(call.get("kwargs", {}), layers))
    first = parsed(call, layers)
    if isinstance(first, tuple) and not isinstance(first, Reference) and len(first) == 1:
        first = first[0]
    return Arguments([first], parsed(_keywords_in(call), layers))


def _keywords_in(call: object) -> json_values.Object:
    while isinstance(call, (list, dict)) and call and not _is_an_entry(call):
        call = next(iter(call.values())) if isinstance(call, dict) else call[0]
    return json_values.as_object(call[3]) if isinstance(call, list) and len(call) > 3 else {}


def _is_an_entry(value: object) -> bool:
    return isinstance(value, (list, tuple)) and len(value) >= 3 and (type(value[0]), type(value[1])) == (str, int)


def parsed(value: Any, layers: Container[str]) -> Any:
    """Returns the value with each reference to a tensor as a `Reference`, and with tuples for lists."""
    if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
        tensor = value["config"]
        shape = json_values.plain_value(tensor.get("shape"))
        return Reference(*tensor["keras_history"][:3])._replace(shape=shape, dtype=tensor.get("dtype") or "")
    if isinstance(value, dict):
        plain = json_values.plain_value(value)
        return {key: parsed(each, layers) for key, each in value.items()} if plain is value else parsed(plain, layers)
    if not isinstance(value, (list, tuple)):
        return value
    if _is_an_entry(value) and value[0] == "_CONSTANT_VALUE":
        return parsed(value[2], layers)
    if _is_an_entry(value) and value[0] in layers:
        return Reference(*value[:3])
    return tuple(parsed(each, layers) for each in value)


def references_in(value: object) -> list[Reference]:
    """Returns them in the order in which Keras flattens a structure, which takes a dict by its sorted keys."""
    found: list[Reference] = []
    with_references_replaced(value, found.append)
    return found


def with_references_replaced(value: Any, replace: Callable[[Reference], object]) -> Any:
    if isinstance(value, Reference):
        return replace(value)
    if isinstance(value, dict):
        return {key: with_references_replaced(value[key], replace) for key in sorted(value)}
    if isinstance(value, (list, tuple)):
        return tuple(with_references_replaced(each, replace) for each in value)
    return value
