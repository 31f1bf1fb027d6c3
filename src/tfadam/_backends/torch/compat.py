"""All that tfadam uses of torch and that torch does not document. A new torch can break only this module."""

import ctypes
import functools
import math
import os
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.autograd import profiler
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from tfadam._cpu.threads import ThreadPool
from tfadam._rule import VariableState

_Step = TypeVar("_Step", bound=Callable[..., object])

# Each applies one operation to a list of tensors.
foreach_add = torch._foreach_add
foreach_sub = torch._foreach_sub
foreach_mul = torch._foreach_mul
foreach_div = torch._foreach_div
foreach_sqrt = torch._foreach_sqrt
foreach_maximum = torch._foreach_maximum
foreach_minimum = torch._foreach_minimum
foreach_norm = torch._foreach_norm
foreach_copy_ = torch._foreach_copy_
foreach_add_ = torch._foreach_add_
foreach_addcmul_ = torch._foreach_addcmul_
increment_versions = torch._C._increment_version

# The attributes under which torch.compile, activation checkpointing and FSDP keep the module that they wrap.
WRAPPED_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")
Convolution: TypeAlias = torch.nn.modules.conv._ConvNd
DispatchMode: TypeAlias = TorchDispatchMode
ByTensor = WeakIdKeyDictionary  # a dict that compares tensors by identity, and keeps none alive

FUSED_ADAM_DEVICES = ("cuda", "mps", "xpu", "meta")


def fused_adam_without_correction(
    states: Sequence[VariableState[Tensor]],
    gradients: list[Tensor],
    *,
    step_size: float | Tensor,
    beta1: float,
    beta2: float,
    epsilon: float,
    maximize: bool,
) -> None:
    """Calls torch's own kernel.

    After infinitely many steps its bias corrections are 1, which leaves TensorFlow's rule.
    """
    infinity = torch.full((), math.inf, dtype=torch.float32, device=gradients[0].device)
    torch._fused_adam_(
        [state.w for state in states],
        gradients,
        [state.m for state in states],
        [state.v for state in states],
        [state.vhat for state in states if state.vhat is not None],
        [infinity] * len(states),
        lr=0.0 if infinity.is_meta and isinstance(step_size, Tensor) else step_size,  # meta lacks that overload
        beta1=beta1,
        beta2=beta2,
        weight_decay=0.0,
        eps=epsilon,
        amsgrad=states[0].vhat is not None,
        maximize=maximize,
    )


def sparse_values(gradient: Tensor) -> Tensor:
    """Returns the slices without coalescing them, which would add duplicates in another order than TensorFlow's."""
    return gradient._values()


def sparse_indices(gradient: Tensor) -> Tensor:
    return gradient._indices()


def is_symbolic_zero(tensor: Tensor) -> bool:
    """Returns whether it is autograd's ZeroTensor, such as the gradient of `torch.sgn`, which has no memory."""
    return tensor._is_zerotensor()


def has_own_storage(tensor: Tensor) -> bool:
    """Returns False for the wrappers of `torch.func` and of functionalization, and on lazy devices."""
    return torch._C._has_storage(tensor) and not torch._is_functional_tensor(tensor)


def has_an_address(tensor: Tensor) -> bool:
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (tensor.is_nested or is_wrapper) and has_own_storage(tensor)


def written_by(operation: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Tensor]:
    """Returns the tensors that an operation under a `DispatchMode` writes to. A batch norm declares none."""
    declared = operation._schema.arguments
    given = dict(zip((each.name for each in declared), args)) | dict(kwargs)
    names = [each.name for each in declared if each.alias_info and each.alias_info.is_write]
    values = [given.get(name) for name in (*names, "running_mean", "running_var")]
    flat = [each for value in values for each in (value if isinstance(value, (list, tuple)) else [value])]
    return [each for each in flat if isinstance(each, Tensor)]


def is_lazy(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.modules.lazy.LazyModuleMixin) and module.has_uninitialized_params()


def build_lazy(module: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    module._infer_parameters(module, args, kwargs)


def overrides_operations(tensor: Tensor) -> bool:
    """Whether a subclass gives operations a meaning of its own, which its memory need not show."""
    kind = type(tensor)
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return True
    owner = next(base for base in kind.__mro__ if "__torch_function__" in vars(base))
    return owner is not Tensor and kind.__torch_function__ is not torch.nn.Parameter.__torch_function__


def guard_for(*tensors: Tensor) -> Callable[..., bool]:
    """Returns a function that tells whether its arguments have the types, devices, dtypes, shapes and strides of these.

    It is torch.compile's own check, and takes one call for all tensors.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_profiled_or_compiled() -> bool:
    return torch.compiler.is_compiling() or profiler._is_profiler_enabled


def hooked_only_when_watched(step: _Step) -> _Step:
    """Gives `step` torch's wrapper for hooks and the profiler, but skips it when there are none.

    The wrapper takes a third of a small step's time. A subclass's own `step` gets one from torch.
    """
    hooked = Optimizer.profile_hook_step(step)

    @functools.wraps(step)
    def wrapper(optimizer: Optimizer, *args: object, **kwargs: object) -> object:
        is_watched = (
            is_profiled_or_compiled()
            or optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
        )
        return (hooked if is_watched else step)(optimizer, *args, **kwargs)

    vars(wrapper)["hooked"] = True
    return cast(_Step, wrapper)


def version(tensor: Tensor) -> int:
    """Returns how often the tensor has been written to in place."""
    return 0 if tensor.is_inference() else tensor._version


def tells_schedulers_itself(step: _Step) -> _Step:
    """Keeps schedulers from wrapping `step`.

    A scheduler wraps `step` to learn that it has run, and torch.compile cannot trace that wrapper.
    """
    vars(step)["_wrapped_by_lr_sched"] = True
    return step


def tell_schedulers_of_step(optimizer: torch.optim.Optimizer) -> None:
    optimizer._opt_called = True  # type: ignore[attr-defined]


class SchedulerWithoutState(LRScheduler):
    """A scheduler whose `get_lr` is also its last rate, which torch and its wrappers read from an attribute."""

    @property
    def _last_lr(self) -> list[float | Tensor]:  # type: ignore[override]
        return self.get_lr()


def is_checkpoint_probe() -> bool:
    """Returns whether this step is only a probe.

    Distributed checkpointing takes a dummy step, to see the shape of an optimizer's state.
    """
    return _is_called_from("_init_optim_state")


def is_built_by_zero_redundancy_optimizer() -> bool:
    return _is_called_from("_init_local_optimizer")


def _is_called_from(function: str) -> bool:
    """Returns whether a function of this name is on the stack.

    torch's distributed wrappers tell an optimizer nothing about themselves.
    """
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))


_run_on_openmp_threads = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
_FIRST_PROCESS = os.getpid()


class _TorchThreads(ThreadPool):
    """torch's own threads, as a pool for our kernel.

    torch's OpenMP threads spin between operations. A second pool would have to fight them for the CPUs.
    """

    elements_per_thread = 1 << 15 if _run_on_openmp_threads else ThreadPool.elements_per_thread

    def size(self) -> int:
        return torch.get_num_threads()

    def native_call(
        self, kernel: Callable[[ctypes.c_void_p], None], job: ctypes.c_void_p
    ) -> Callable[[], object] | None:
        if _run_on_openmp_threads is None or os.getpid() != _FIRST_PROCESS:  # OpenMP hangs in a forked child
            return None
        return functools.partial(_run_on_openmp_threads, kernel, job, self.size(), 0)  # fewer would end the others

    def run(self, kernel: Callable[[ctypes.c_void_p], None], job: ctypes.c_void_p, threads: int) -> None:
        if call := self.native_call(kernel, job):
            call()
        else:
            super().run(kernel, job, threads)


THREADS = _TorchThreads()


class BatchNormOfAnyRank(torch.nn.modules.batchnorm._BatchNorm):
    """What a SyncBatchNorm computes in one process."""

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def tables_of(module: torch.nn.Module) -> tuple[dict[str, Any], ...]:
    """Returns the module's own dicts of parameters, buffers and children, in which an entry can be replaced."""
    return module._parameters, module._buffers, module._modules


def gradient_hooks(tensor: Tensor) -> list[Callable[[Tensor], Tensor | None]]:
    return list((tensor._backward_hooks or {}).values())
