"""One forward pass that changes nothing, recorded call by call, so that each call can run again on other numbers."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tfadam._backends.torch import compat
from tfadam._resume.port import ForwardPass, NotRunError, Value, user_line
from tfadam.torch._resume.passes import features, no_trace, replay, trial
from tfadam.torch._resume.passes.features import FeatureOrders, Form
from tfadam.torch._resume.passes.replay import tensors_in

_LARGE_EXAMPLE = 50_000  # elements
_SAMPLES_KEPT = 2


class FirstUse(NamedTuple):
    """The first use of a parameter."""

    operation: str
    takes_it_as_it_is: bool


class Trace(NamedTuple):
    forward: ForwardPass | NotRunError  # or why it cannot be followed
    uses: dict[str, FirstUse]
    feature_orders: FeatureOrders


class _Known(NamedTuple):
    """What is known of a tensor in the pass."""

    value: Value
    version: int
    depends_on_input: bool
    params: Sequence[str] = ()  # those that have gone into it without meeting an input yet
    form: Form = None


class _Recorder(TorchFunctionMode):
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.known = compat.ByTensor()
        for name, weight in weights.items():
            params = [name] if isinstance(weight, nn.Parameter) or name.endswith("running_mean") else []
            self.known[weight] = _Known(
                Value(name, tuple(weight.shape), is_weight=True), compat.version(weight), False, params
            )
        self.uses: dict[str, FirstUse] = {}
        self.feature_orders = FeatureOrders()
        self.changed_through_a_view = ""  # the first call that met such a tensor

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        operation = replay.name_of(func)
        tensors = list(tensors_in((args, kwargs)))
        followed = tensors[:1] if operation in replay.LIKE_ANOTHER else tensors
        arguments = [(tensor, self.known[tensor]) for tensor in followed if tensor in self.known]
        if not arguments or operation.startswith("new_") or operation.endswith("_like"):
            return func(*args, **kwargs)
        was_changed_through_a_view = any(compat.version(tensor) != known.version for tensor, known in arguments)
        call = replay.Replay(func, operation, args, kwargs, operands=[tensor for tensor, _ in arguments])
        result = func(*args, **kwargs)
        if outputs := list(tensors_in(args[0] if operation == "__setitem__" else result)):
            if was_changed_through_a_view and operation != "__setitem__" and not self.changed_through_a_view:
                self.changed_through_a_view = user_line() or operation
            self._record(call, arguments, outputs)
        return result

    def _record(self, call: replay.Replay, arguments: list[tuple[Tensor, _Known]], outputs: list[Tensor]) -> None:
        params = list(dict.fromkeys(name for _, known in arguments for name in known.params))
        forms = [(tensor, known.form) for tensor, known in arguments if known.depends_on_input]
        step = Value(
            name=call.operation.strip("_"),
            shape=tuple(outputs[0].shape) if len(outputs) == 1 else None,
            operands=[known.value for _, known in arguments],
            compute=call,
            line=user_line(),
            settings=call.settings(),
        )
        as_they_are = {known.value.name for _, known in arguments if known.value.is_weight}
        for name in params if forms else ():
            self.uses.setdefault(name, FirstUse(call.operation, name in as_they_are))
        for number, output in enumerate(outputs):
            value = step if len(outputs) == 1 else step.item(number, tuple(output.shape))
            form = features.after(call.operation, forms, params, output, self.feature_orders) if forms else None
            known = _Known(value, compat.version(output), bool(forms), () if forms else params, form)
            # A call may return a weight itself, which stays that weight.
            if output not in self.known or not self.known[output].value.is_weight:
                self.known[output] = known


def trace(model: nn.Module, weights: Mapping[str, Tensor], example: Any) -> Trace:
    example = replay.with_tensors(example, lambda tensor: tensor.detach().clone())  # the model may write to its input
    inputs = list(tensors_in(example))
    arrays = [] if any(each.is_meta for each in inputs) else [replay.as_array(each).copy() for each in inputs]
    values = [Value("input", tuple(each.shape)) for each in inputs]
    recorder = _Recorder(weights)
    for tensor, value in zip(inputs, values):
        recorder.known[tensor] = _Known(value, compat.version(tensor), True, form=features.of_input(tensor))
    try:
        with no_trace.in_inference(model), recorder:
            result = no_trace.call(model, example)
    except Exception as error:
        # Once its layers have taken the input, another example will do no better.
        may_need_more = not recorder.uses or len(inspect.signature(model.forward).parameters) > len(inputs)
        remedy = "If it takes other inputs, pass example." if may_need_more else "Mend the model."
        raise NotRunError.raised_on(
            [tuple(each.shape) for each in inputs], error, remedy, len(recorder.uses)
        ) from error
    outputs = {
        place: recorder.known[each].value for place, each in enumerate(tensors_in(result)) if each in recorder.known
    }
    forward: ForwardPass | NotRunError
    if recorder.changed_through_a_view:
        reason = f"it writes to a tensor through a view, before {recorder.changed_through_a_view}"
        forward = NotRunError(reason, "Write that step out of place.", len(recorder.uses))
    elif not arrays:
        forward = NotRunError("its input is no tensor, or is on the meta device")
    elif not outputs:
        forward = NotRunError(
            "it is TorchScript, or computes its outputs outside torch", steps_taken=len(recorder.uses)
        )
    else:
        forward = ForwardPass(
            inputs=values,
            example=arrays,
            outputs=list(outputs.values()),
            own_weight=lambda name: replay.as_array(weights[name]),
            start_trial=functools.partial(trial.started, trial.Subject(model, weights, example, list(outputs))),
        )
    return Trace(forward, recorder.uses, recorder.feature_orders)


def trace_a_few_samples(model: nn.Module, weights: Mapping[str, Tensor], example: Any) -> Trace:
    """Traces two samples of a large example, which show as much as a whole batch."""
    tensors = list(tensors_in(example))
    if (
        sum(each.numel() for each in tensors) > _LARGE_EXAMPLE
        and len({each.shape[:1] for each in tensors}) == 1
        and tensors[0].ndim != 3
    ):
        with contextlib.suppress(NotRunError):  # the model may be written for one size of batch
            return trace(model, weights, replay.with_tensors(example, lambda tensor: tensor[:_SAMPLES_KEPT]))
    return trace(model, weights, example)
