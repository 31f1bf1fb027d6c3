"""The regularizers and constraints in a Keras model's configuration."""

import dataclasses
import re
from collections.abc import Iterator

from tfadam._support import json_values
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers.inventory import Constraint, Inventory, Penalty

_ROLE_OF_ARGUMENT = {
    "W": "kernel", "b": "bias", "U": "recurrent_kernel", "recurrent": "recurrent_kernel",
    "depthwise": "depthwise_kernel", "pointwise": "pointwise_kernel",
}  # fmt: skip
_SUMS_OF_POWERS = ("L1", "L2", "L1L2", "L1L2Regularizer", "WeightRegularizer")
_SHORTHANDS = {"l1": {"l1": 0.01}, "l2": {"l2": 0.01}}


def find(source: Source) -> Inventory:
    """Returns the regularizers and constraints of every layer that the file describes."""
    model = source.keras_model
    if not source.config:  # a SavedModel of a subclassed model has no graph of layers, but still describes each
        model = dataclasses.replace(model, layers=tuple(source.keras_nodes.values()))
    penalties = []
    constraints = []
    for name, layer in model.walk():
        if layer.class_name == "AddLoss":
            penalties.append(Penalty(name, "activity", description="a term from add_loss"))
        if layer.class_name == "ActivityRegularization":
            penalties.append(penalty_of(name, "activity", {"class_name": "L1L2", "config": layer.config}))
        for role, kind, serialized in _arguments(layer.config):
            if role == "kernel" and "depthwise_initializer" in layer.innermost_config:
                continue  # a separable or a depthwise convolution stores these, and never applies them
            if kind == "constraint":
                constraints.append(Constraint(name, role, as_call(serialized)))
            else:
                penalties.append(penalty_of(name, role, serialized))
    return Inventory(
        penalties=[each for each in dict.fromkeys(penalties) if each.l1 or each.l2 or each.description],
        constraints=list(dict.fromkeys(constraints)),
    )


def _arguments(config: json_values.Object) -> Iterator[tuple[str, str, object]]:
    """Yields the role, the kind and the value of each such argument, also of the layers and cells that it wraps."""
    for argument, value in config.items():
        if match := re.fullmatch(r"(?:(.+)_)?(regularizer|constraint)", argument):
            if value:
                yield _ROLE_OF_ARGUMENT.get(match[1], match[1] or "weights"), match[2], value
        elif argument != "layers":
            for wrapped in json_values.as_list(value) or [value]:
                yield from _arguments(json_values.as_object(json_values.as_object(wrapped).get("config")))


def penalty_of(layer: tuple[str, ...], role: str, serialized: object) -> Penalty:
    if isinstance(serialized, str) and serialized in _SHORTHANDS:
        return Penalty(layer, role, **_SHORTHANDS[serialized])  # type: ignore[arg-type]
    class_name, config = class_and_config(serialized)
    l1, l2 = (config.get(name) or 0.0 for name in ("l1", "l2"))
    if class_name in _SUMS_OF_POWERS and isinstance(l1, (int, float)) and isinstance(l2, (int, float)):
        return Penalty(layer, role, l1=_as_typed(l1), l2=_as_typed(l2))
    return Penalty(layer, role, description=as_call(serialized))


def as_call(serialized: object) -> str:
    """Returns a serialized regularizer or constraint as the call that makes it, such as `MaxNorm(axis=0, ...)`."""
    class_name, config = class_and_config(serialized)
    values = {name: _as_typed(value) if type(value) in (int, float) else value for name, value in config.items()}
    return f"{class_name}({', '.join(f'{name}={value!r}' for name, value in sorted(values.items()))})"


def class_and_config(serialized: object) -> tuple[str, json_values.Object]:
    outer = json_values.as_object(serialized)
    if "class_name" not in outer:  # a function's name; or Keras 1, which has the arguments beside the name
        return str(outer.get("name", serialized)), {key: value for key, value in outer.items() if key != "name"}
    if outer["class_name"] == "function":
        return str(outer.get("config")), {}
    return json_values.as_text(outer["class_name"]), json_values.as_object(outer.get("config"))


def _as_typed(number: float) -> float:
    """Returns the number as the user typed it. Keras 2 stores 0.1 after rounding it to float32."""
    rounded = float(f"{number:.7g}")
    return int(rounded) if rounded.is_integer() else rounded
