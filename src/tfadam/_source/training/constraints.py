"""The run's constraints, as the method `constrain`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tfadam._model import KerasObject
from tfadam._source.parameters import Parameter
from tfadam._source.text import lines
from tfadam._source.text.literals import Code, compact, invocation, shown, unless

_ABOUT = "Applies the run's constraints. The optimizer from `load` calls this after each step."


class Constraints(NamedTuple):
    method: list[str]  # empty if the run had none
    unknown: list[str]  # those that cannot be written


def written(parameters: Sequence[Parameter], of_no_parameter: Sequence[str]) -> Constraints:
    body, unknown = [], list(of_no_parameter)
    for parameter in (each for each in parameters if each.weight.trainable):
        for constraint in parameter.weight.constraints:
            if statement := _statement(constraint, parameter):
                body += lines.statement("", statement, 2)
            else:
                unknown.append(f"{constraint} on {parameter.name}")
    if unknown:
        body += lines.comment(f"The file does not have the code of {'; '.join(map(shown, unknown))}.", 2)
        body.append('raise NotImplementedError("Add the constraints that tfadam could not write.")')
    method = ["@torch.no_grad()", "def constrain(self):", *lines.indented([*lines.docstring([_ABOUT], 2), *body])]
    return Constraints(method if body else [], unknown)


def _statement(constraint: KerasObject, parameter: Parameter) -> str | None:
    name, settings = constraint.name.replace("_", "").lower(), constraint.settings
    tensor = Code(f"self.{parameter.name}")
    if name == "nonneg":
        return f"{tensor}.clamp_(min=0)"
    limits = {
        "maxnorm": {"at_most": settings.get("max_value", settings.get("m", 2))},
        "unitnorm": {"at_least": 1, "at_most": 1},
        "minmaxnorm": {
            "at_least": settings.get("min_value", 0),
            "at_most": settings.get("max_value", 1),
            "rate": unless(settings.get("rate", 1), 1),
        },
    }
    rank = len(parameter.order)
    axis = settings.get("axis", 0)
    axes = list(range(rank)) if axis is None else np.ravel(axis).tolist()
    if name not in limits or not parameter.is_whole or not all(each in range(-rank, rank) for each in axes):
        return None
    if parameter.shape != parameter.unmerged_shape:
        tensor = invocation(f"{tensor}.view", *parameter.unmerged_shape)
    dims = tuple(sorted(parameter.order.index(each % rank) for each in axes))
    return invocation("constrain_norms", tensor, dim=compact(dims), **limits[name])
