"""Running a torch model so that it leaves no trace: in no attribute, tensor, mode or random number."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from tfadam._backends.torch import compat
from tfadam._resume.port import Snapshot, Undo, call_the_port


class ModelSnapshot(Snapshot):
    def __init__(self, model: nn.Module) -> None:
        self.tensors: list[Tensor] = []
        super().__init__(model)

    def is_a_layer(self, item: object) -> bool:
        return isinstance(item, nn.Module)

    def undo_for(self, item: object) -> Undo | None:
        if isinstance(item, torch.Generator):
            return functools.partial(item.set_state, item.get_state())
        if not isinstance(item, Tensor):
            return super().undo_for(item)
        if nn.parameter.is_lazy(item):
            return functools.partial(_make_lazy_again, item, type(item))
        self.tensors.append(item)
        if not compat.has_an_address(item):
            return lambda: None
        return functools.partial(_put_memory_back, item, item.detach(), item.requires_grad)


def _make_lazy_again(tensor: Tensor, kind: type[Tensor]) -> None:
    if type(tensor) is not kind:
        tensor.data = tensor.new_empty(0)
        tensor.__class__ = kind


def _put_memory_back(tensor: Tensor, view: Tensor, requires_grad: bool) -> None:
    if (tensor.data_ptr(), tensor.shape) != (view.data_ptr(), view.shape):
        tensor.data = view
    if tensor.is_leaf and tensor.requires_grad != requires_grad:
        tensor.requires_grad_(requires_grad)


class _CopyBeforeWriting(compat.DispatchMode):
    """Copies a tensor of the model only when something writes to it, so that the weights need not be held twice."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.copies: list[tuple[Tensor, Tensor]] = []
        self._unwritten: dict[int, list[Tensor]] = {}  # by the address of their storage
        for tensor in filter(compat.has_an_address, tensors):
            self._unwritten.setdefault(tensor.untyped_storage().data_ptr(), []).append(tensor)

    def __torch_dispatch__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        for written in filter(compat.has_an_address, compat.written_by(func, args, kwargs or {})):
            for tensor in self._unwritten.pop(written.untyped_storage().data_ptr(), ()):
                self.copies.append((tensor.detach(), tensor.detach().clone()))
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def leaving_no_trace(model: nn.Module) -> Iterator[None]:
    snapshot = ModelSnapshot(model)
    writes = _CopyBeforeWriting(snapshot.tensors)
    cuda_devices = sorted({each.device.index for each in snapshot.tensors if each.is_cuda})
    try:
        with snapshot.undone(), torch.random.fork_rng(cuda_devices), torch.compiler.set_stance("force_eager"), writes:
            yield
    finally:
        for tensor, content in writes.copies:
            with torch.inference_mode(tensor.is_inference()):
                tensor.copy_(content)


@contextlib.contextmanager
def in_inference(model: nn.Module) -> Iterator[None]:
    with leaving_no_trace(model), torch.no_grad():
        for module in model.modules():
            module.training = False
        yield


def call(model: nn.Module, example: Any) -> object:
    if isinstance(example, Mapping):
        return call_the_port(model, **example)
    return call_the_port(model, *(example if type(example) in (tuple, list) else [example]))


def build_lazy_modules(model: nn.Module, example: Any) -> None:
    """Gives the lazy modules their parameters, and changes nothing else."""
    lazy = [module for module in model.modules() if compat.is_lazy(module)]
    inputs: dict[nn.Module, tuple[Any, Any]] = {}

    def note_input(module: nn.Module, args: Any, kwargs: Any) -> None:
        inputs.setdefault(module, (args, kwargs))

    with in_inference(model):
        for module in lazy:
            module.register_forward_pre_hook(note_input, with_kwargs=True)
        call(model, example)
    for module, (args, kwargs) in inputs.items():
        with torch.random.fork_rng([]):
            compat.build_lazy(module, args, kwargs)


@contextlib.contextmanager
def lazy_again(model: nn.Module, unless_it_succeeds: bool) -> Iterator[None]:
    """Takes back the building of the model's lazy modules, which a check needs."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    with contextlib.ExitStack() as stack:
        for module in filter(compat.is_lazy, modules):
            stack.callback(ModelSnapshot(module).undo)
        yield
        if unless_it_succeeds:
            stack.pop_all()
