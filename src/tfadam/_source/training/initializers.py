"""The statements that start a module's parameters as Keras did."""

import math
from collections.abc import Sequence

from tfadam._model import Distribution, Initializer, VarianceScaling
from tfadam._source.parameters import Parameter
from tfadam._source.text.literals import Code, invocation, literal, unless

_OF_TORCH = {(1, "fan_avg"): "nn.init.xavier_uniform_", (2, "fan_in"): "nn.init.kaiming_uniform_"}


def is_known(parameter: Parameter) -> bool:
    initializer, shape = parameter.weight.initializer, parameter.shape
    if initializer is None:  # the layer has no such setting
        return True
    if initializer.distribution is Distribution.ORTHOGONAL:  # each side takes a matrix out of its own shape
        return len(shape) > 1 and (len(parameter.order) == 2 or shape[0] == parameter.weight.shape[-1])
    if initializer.distribution is Distribution.IDENTITY:
        return len(parameter.order) == 2 and initializer.spread == 1
    return initializer.distribution is not None


def statements(parameters: Sequence[Parameter]) -> list[str]:
    """Returns them for a module that is called `layer`."""
    written = []
    for parameter in parameters:
        initializer, tensor = parameter.weight.initializer, Code(parameter.inside("layer").name)
        if initializer is None or not is_known(parameter):
            continue
        if initializer.distribution is not Distribution.CONSTANT or initializer.mean != parameter.starts_from:
            written.append(str(_filling(tensor, parameter, initializer)))
        if initializer.unit_forget_bias:
            written.append(f"nn.init.ones_({tensor}.view(4, -1)[1])  # the forget gate")
    return written


def _filling(tensor: Code, parameter: Parameter, initializer: Initializer) -> Code:
    distribution, mean, spread = initializer.distribution, initializer.mean, initializer.spread
    if isinstance(spread, VarianceScaling):
        return _scaled_by_a_fan(tensor, parameter, distribution, spread)
    if distribution is Distribution.CONSTANT and mean in (0, 1):
        return invocation("nn.init.ones_" if mean else "nn.init.zeros_", tensor)
    if distribution is Distribution.CONSTANT:
        return invocation("nn.init.constant_", tensor, mean)
    if distribution is Distribution.UNIFORM:
        return invocation("nn.init.uniform_", tensor, mean - spread, mean + spread)
    if distribution is Distribution.NORMAL:
        return invocation("nn.init.normal_", tensor, mean, spread)
    if distribution is Distribution.TRUNCATED_NORMAL:
        return invocation("nn.init.trunc_normal_", tensor, mean, spread, mean - 2 * spread, mean + 2 * spread)
    if distribution is Distribution.ORTHOGONAL:
        return invocation("nn.init.orthogonal_", tensor, gain=unless(spread, 1))
    return invocation("nn.init.eye_", tensor)


def _scaled_by_a_fan(
    tensor: Code, parameter: Parameter, distribution: Distribution | None, scaling: VarianceScaling
) -> Code:
    """Keras counts the fans of a depthwise kernel or of an attention's otherwise than torch does."""
    shape = parameter.shape
    fans = {}
    if len(shape) > 1:
        fans = {"fan_in": math.prod(shape[1:]), "fan_out": math.prod(shape) // max(shape[1], 1)}
        fans["fan_avg"] = sum(fans.values()) / 2  # type: ignore[assignment]
    mode = next((mode for mode in (scaling.mode, *fans) if fans.get(mode) == scaling.fan), None)
    if distribution is Distribution.UNIFORM and mode and (scaling.scale, mode) in _OF_TORCH:
        return invocation(_OF_TORCH[int(scaling.scale), mode], tensor)
    fan = f"{mode}({tensor})" if mode else literal(_whole(scaling.fan))
    variance = Code(f"{literal(_whole(scaling.scale))} / {fan}")
    if distribution is Distribution.UNIFORM:
        return invocation("fill_uniform", tensor, variance=variance)
    if distribution is Distribution.NORMAL:
        return invocation("nn.init.normal_", tensor, std=Code(f"({variance}) ** 0.5"))
    if not scaling.makes_up_for_the_cut:
        variance = Code(f"0.77374 * {variance}")  # what the cut leaves of it
    return invocation("fill_truncated_normal", tensor, variance=variance)


def _whole(number: float) -> float:
    return int(number) if float(number).is_integer() else number
