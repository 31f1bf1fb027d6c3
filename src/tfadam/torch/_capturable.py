"""`capturable=True`: a step that changes only tensors, so that torch.compile and CUDA graphs can hold it.

`prepare` puts the clocks and the rates in tensors. To the compiler, the whole step is then one operation, `_step`,
which names the tensors that it changes.
"""

import itertools
import weakref
from collections.abc import Mapping, MutableMapping, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from tfadam._backends.torch import compat, dispatch
from tfadam._clock import Clock
from tfadam._settings import Settings
from tfadam.torch import _clocks, _groups, _moments
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState
from tfadam.torch._rates import Schedules
from tfadam.torch._step import Stepper

_KEYS_OF_SCALARS = (*Clock._fields, "lr")
_numbers = itertools.count()


def prepare(groups: Sequence[Group], state: MutableMapping[Tensor, ParameterState]) -> None:
    """Makes every tensor now: a compiled step cannot add state, and a captured one must find it in its place."""
    for group in groups:
        device = _device_of(group, groups)
        _clocks.move_to(group, device)
        if not isinstance(group["lr"], Tensor):
            group["lr"] = _rate_as_tensor(_groups.settings_of(group), device)
        if group["lr"].is_cpu and device.type != "cpu":
            # In place, since the user or a schedule may hold this tensor, and write later rates to it.
            dtype = torch.float32 if device.type == "mps" else group["lr"].dtype
            torch.utils.swap_tensors(group["lr"], group["lr"].to(device, dtype))
        dispatch.try_before_capture(group["step"])
    for name, param, group in _groups.members(groups):
        if param.requires_grad or param.grad is not None:
            _moments.ensure(state[param], name, param, group["amsgrad"])


def _device_of(group: Group, groups: Sequence[Group]) -> torch.device:
    """Returns the device for a group's clock. An empty group counts steps too, so it joins the others."""
    for candidate in (group, *groups):
        if candidate["params"]:
            return candidate["params"][0].device
    return torch.device("cpu")


def _rate_as_tensor(settings: Settings, device: torch.device) -> Tensor:
    is_python_number = type(settings.learning_rate) in (int, float)
    is_rounded = is_python_number and "learning_rate" in settings.traits.rounded_to_float32
    dtype = torch.float32 if is_rounded or device.type != "cpu" else torch.float64
    return torch.tensor(settings.learning_rate, dtype=dtype, device=device)


class CapturedStep:
    def __init__(self, optimizer: Optimizer, stepper: Stepper, schedules: Schedules) -> None:
        self._optimizer: Optimizer = weakref.proxy(optimizer)
        self._stepper = stepper
        self._schedules = schedules
        self.number = next(_numbers)  # an operation takes only numbers and tensors
        _steps[self.number] = self
        compat.tell_schedulers_of_step(optimizer)  # ahead of time, since the compiler drops writes to an optimizer

    def run(self) -> None:
        """Takes a step outside torch.compile, perhaps under the capture of a CUDA graph."""
        groups, state = self._optimizer.param_groups, self._optimizer.state
        has_moved = any(group["step"].device != _device_of(group, groups) for group in groups)
        if has_moved and not is_capturing():
            self._stepper.catch_up(groups, state)
            prepare(groups, state)
            self._stepper.counts.show(groups, state)
        self._step(groups, state)

    def trace(self, groups: Sequence[Group], state: MutableMapping[Tensor, ParameterState]) -> None:
        """Lists the step's tensors, and hands them to the operation. This is all that torch.compile sees."""
        has_gradient, updated, gradients, scalars = [], [], [], []
        for group in groups:
            scalars += [group[key] for key in Clock._fields]
            scalars.append(group["lr"] if isinstance(group["lr"], Tensor) else torch.tensor(group["lr"]))
            for param in group["params"]:
                has_gradient.append(param.grad is not None)
                if param.grad is None:
                    continue
                gradients.append(param.grad)
                updated.append(param)
                for key in _moments.keys(group["amsgrad"]):
                    if key not in state[param]:
                        state[param][key] = torch.zeros_like(
                            param, dtype=torch.promote_types(param.dtype, torch.float32)
                        )
                    updated.append(state[param][key])
        with torch.no_grad():
            _step(self.number, has_gradient, updated, gradients, scalars)

    def run_traced(
        self,
        has_gradient: Sequence[bool],
        updated: Sequence[Tensor],
        gradients: Sequence[Tensor],
        scalars: Sequence[Tensor],
    ) -> None:
        """Reads back the lists that `trace` made. The compiler may pass copies, so it builds groups around them."""
        flags, remaining, own_gradients, own_scalars = iter(has_gradient), iter(updated), iter(gradients), iter(scalars)
        groups = []
        state: dict[Tensor, ParameterState] = {}
        for group in self._optimizer.param_groups:
            params = []
            for _ in group["params"]:
                if next(flags):
                    param = next(remaining).detach()
                    param.grad = next(own_gradients)
                    state[param] = {key: next(remaining) for key in _moments.keys(group["amsgrad"])}
                else:
                    param = _WITHOUT_GRADIENT
                params.append(param)
            groups.append(group | {key: next(own_scalars) for key in _KEYS_OF_SCALARS} | {"params": params})

        given = {param: dict(moments) for param, moments in state.items()}
        self._step(groups, state)
        for param, moments in state.items():
            for key, moment in moments.items():
                if moment is not given[param][key]:  # it was refitted to its parameter's strides
                    given[param][key].copy_(moment)

    def _step(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> None:
        """Steps these groups.

        A schedule gives the rate itself. The tensor `lr` then only shows the next one, for loggers.
        """
        if is_capturing():
            _refuse_scalars_on_the_host(groups)
        self._stepper.catch_up(groups, self._optimizer.state)
        if is_capturing():
            self._stepper.counts.capture_edits(groups)
        schedules = [self._schedules.in_charge_of(group) for group in self._optimizer.param_groups]
        with_schedules = [group | {"lr": own} if own else group for group, own in zip(groups, schedules)]
        self._stepper.step(with_schedules, state, self._optimizer.state)
        for group, schedule in zip(groups, schedules):
            if schedule is not None:
                group["lr"].fill_(schedule(_clocks.of(group).count()))


_WITHOUT_GRADIENT = torch.empty(0, device="cpu")  # it keeps a parameter's position
_steps: weakref.WeakValueDictionary[int, CapturedStep] = weakref.WeakValueDictionary()


@torch.library.custom_op(
    "tfadam::step",
    mutates_args=("updated", "scalars"),
    # torch 2.6 cannot infer it from these annotations.
    schema="(SymInt number, bool[] has_gradient, Tensor(a!)[] updated, Tensor[] gradients, Tensor(b!)[] scalars) -> ()",
)
def _step(
    number: int, has_gradient: list[bool], updated: list[Tensor], gradients: list[Tensor], scalars: list[Tensor]
) -> None:
    _steps[number].run_traced(has_gradient, updated, gradients, scalars)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _refuse_scalars_on_the_host(groups: Sequence[Group]) -> None:
    if any(isinstance(group[key], Tensor) and group[key].is_cpu for group in groups for key in ("step", "lr")):
        raise RuntimeError(
            "a CUDA graph would replay one step size for ever, since the clock or the rate is still on the CPU. "
            "Build the optimizer after moving the model, or take one ordinary step before the capture."
        )
