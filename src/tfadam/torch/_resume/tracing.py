"""One forward pass that changes nothing, recorded call by call, so that each call can run again on other numbers."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tfadam._backends.torch import compat
from tfadam._resume import ForwardPass, Value, user_line
from tfadam.torch._resume import features, replay
from tfadam.torch._resume.features import FeatureOrders, Form
from tfadam.torch._resume.replay import tensors_in

_LARGE_EXAMPLE = 50_000  # elements
_SAMPLES_KEPT = 2
# These take only the shape, the type or the device of their last tensor.
_LIKE_ANOTHER = ("type_as", "to", "view_as", "expand_as", "reshape_as")


class FirstUse(NamedTuple):
    """The first use of a parameter."""

    operation: str
    takes_it_as_it_is: bool


class Trace(NamedTuple):
    forward: ForwardPass | None  # None if the pass does something that cannot be followed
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
        self.has_lost_track = False

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        operation = getattr(func, "__name__", "").removesuffix(".default")
        tensors = list(tensors_in((args, kwargs)))
        followed = tensors[:1] if operation in _LIKE_ANOTHER else tensors
        arguments = [(tensor, self.known[tensor]) for tensor in followed if tensor in self.known]
        if not arguments or operation.startswith("new_") or operation.endswith("_like"):
            return func(*args, **kwargs)
        was_changed_through_a_view = any(compat.version(tensor) != known.version for tensor, known in arguments)
        call = replay.Replay(func, operation, args, kwargs, operands=[tensor for tensor, _ in arguments])
        result = func(*args, **kwargs)
        if outputs := list(tensors_in(args[0] if operation == "__setitem__" else result)):
            self.has_lost_track |= was_changed_through_a_view and operation != "__setitem__"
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
            dropout_rates=call.dropout_rates(),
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
    with _changing_nothing(model):
        recorder = _Recorder(weights)
        for tensor, value in zip(inputs, values):
            recorder.known[tensor] = _Known(value, compat.version(tensor), True, form=features.of_input(tensor))
        with recorder:
            result = call(model, example)
    outputs = [recorder.known[tensor].value for tensor in tensors_in(result) if tensor in recorder.known]
    forward = ForwardPass(values, arrays, outputs, lambda name: replay.as_array(weights[name]))
    can_be_run = arrays and outputs and not recorder.has_lost_track
    return Trace(forward if can_be_run else None, recorder.uses, recorder.feature_orders)


def trace_a_few_samples(model: nn.Module, weights: Mapping[str, Tensor], example: Any) -> Trace:
    """Traces two samples of a large example, which show as much as a whole batch."""
    tensors = list(tensors_in(example))
    if (
        sum(each.numel() for each in tensors) > _LARGE_EXAMPLE
        and len({each.shape[:1] for each in tensors}) == 1
        and tensors[0].ndim != 3
    ):
        with contextlib.suppress(Exception):  # the model may be written for one size of batch
            return trace(model, weights, replay.with_tensors(example, lambda tensor: tensor[:_SAMPLES_KEPT]))
    return trace(model, weights, example)


def build_lazy_modules(model: nn.Module, example: Any) -> None:
    with _changing_nothing(model):
        call(model, example)


def call(model: nn.Module, example: Any) -> object:
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if type(example) in (tuple, list) else model(example)


@contextlib.contextmanager
def _changing_nothing(model: nn.Module) -> Iterator[None]:
    """Puts the model in inference, and then restores its mode, its buffers and the random numbers."""
    modes = {module: module.training for module in model.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    cuda_devices = sorted({param.device.index for param in model.parameters() if param.is_cuda})
    try:
        for module in modes:
            module.training = False
        with torch.no_grad(), torch.random.fork_rng(cuda_devices), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training
        with torch.no_grad():
            for module, name, buffer, content in buffers:
                setattr(module, name, buffer.copy_(content))
