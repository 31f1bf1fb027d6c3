"""One forward pass that changes nothing, and shows in what order and in what way a model uses its parameters."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from tfadam._resume import order
from tfadam.torch import _features
from tfadam.torch._features import FeatureOrders, Form


class Use(NamedTuple):
    """The first use of a parameter."""

    operation: str
    takes_it_as_it_is: bool
    call_rank: int
    follows: str | int | None  # a parameter of the one layer that feeds it, or the number of an input
    graph_rank: int | None = None  # None if it does not lead to an output
    mirrored_rank: int | None = None


class Trace(NamedTuple):
    uses: dict[str, Use]
    feature_orders: FeatureOrders


@dataclass(eq=False)
class _Value:
    """What is known of a tensor in the pass."""

    depends_on_input: bool
    inputs: Sequence["_Value"] = ()
    params: Sequence[str] = ()  # those that have gone into it without meeting an input yet
    source: str | int | None = None
    form: Form = None
    first_users_of: list[str] = field(default_factory=list)


class _Recorder(TorchFunctionMode):
    def __init__(self, params: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.values = WeakIdKeyDictionary({param: _Value(False, params=[name]) for name, param in params.items()})
        self.uses: dict[str, Use] = {}
        self.feature_orders = FeatureOrders()
        self._param_ids = {name: id(param) for name, param in params.items()}

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        result = func(*args, **(kwargs or {}))
        operation = getattr(func, "__name__", "").removesuffix(".default")
        outputs = list(_tensors_in(args[0] if operation == "__setitem__" else result))
        arguments = [(tensor, self.values[tensor]) for tensor in _tensors_in((args, kwargs)) if tensor in self.values]
        if outputs and arguments:
            self._record(operation, arguments, outputs)
        return result

    def _record(self, operation: str, arguments: list[tuple[Tensor, _Value]], outputs: list[Tensor]) -> None:
        params = list(dict.fromkeys(name for _, value in arguments for name in value.params))
        data = [(tensor, value) for tensor, value in arguments if value.depends_on_input]
        if not data:
            for output in outputs:
                self.values[output] = _Value(False, params=params)
            return
        sources = {value.source for _, value in data}
        follows = sources.pop() if len(sources) == 1 else None
        new = [name for name in params if name not in self.uses]
        given = {id(tensor) for tensor, _ in arguments}
        call_rank = len(self.uses)
        for name in new:
            self.uses[name] = Use(operation, self._param_ids[name] in given, call_rank, follows)
        call = _Value(True, inputs=[value for _, value in data], first_users_of=new)
        forms = [(tensor, value.form) for tensor, value in data]
        for output in outputs:
            form = _features.after(operation, forms, params, output, self.feature_orders)
            self.values[output] = _Value(True, inputs=[call], source=params[-1] if params else follows, form=form)


def trace(model: nn.Module, params: Mapping[str, Tensor], example: Any) -> Trace:
    recorder = _Recorder(params)
    for number, tensor in enumerate(_tensors_in(example)):
        recorder.values[tensor] = _Value(True, source=number, form=_features.of_input(tensor))
    with _changing_nothing(model), recorder:
        result = call(model, example)
    outputs = [recorder.values[tensor] for tensor in _tensors_in(result) if tensor in recorder.values]
    in_order = _ranks(order.inputs_first(outputs, lambda value: value.inputs))
    mirrored = _ranks(order.inputs_first(outputs[::-1], lambda value: value.inputs[::-1]))
    uses = {
        name: use._replace(graph_rank=in_order.get(name), mirrored_rank=mirrored.get(name))
        for name, use in recorder.uses.items()
    }
    return Trace(uses, recorder.feature_orders)


def build_lazy_modules(model: nn.Module, example: Any) -> None:
    with _changing_nothing(model):
        call(model, example)


def call(model: nn.Module, example: Any) -> object:
    if isinstance(example, Mapping):
        return model(**example)
    return model(*example) if type(example) in (tuple, list) else model(example)


def _ranks(values: Sequence[_Value]) -> dict[str, int]:
    return {name: rank for rank, value in enumerate(values) for name in value.first_users_of}


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors_in(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors_in([getattr(value, each.name, None) for each in dataclasses.fields(value)])


@contextlib.contextmanager
def _changing_nothing(model: nn.Module) -> Iterator[None]:
    """Neither the model's mode, nor its buffers, nor the random numbers."""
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
