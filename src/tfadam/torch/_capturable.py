"""`capturable=True`: a step that changes only tensors, so that torch.compile and CUDA graphs can hold it.

To the compiler, the whole step is one operation that names the tensors which it changes.
"""

import itertools
import weakref
from collections.abc import Mapping, MutableMapping, Sequence

import torch
from torch import Tensor

from tfadam._backends.torch import dispatch
from tfadam._clock import Clock
from tfadam._settings import Settings
from tfadam.torch import _clocks, _groups, _moments
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState
from tfadam.torch._rates import Schedules
from tfadam.torch._step import Stepper

_KEYS_OF_TENSORS = (*Clock._fields, "lr")
_numbers = itertools.count()


def prepare(groups: Sequence[Group], state: MutableMapping[Tensor, ParameterState]) -> None:
    """Makes every tensor now: a compiled step cannot add state, and a captured one must find it in its place."""
    for group in groups:
        device = _device_of(group, groups)
        if not isinstance(group["step"], Tensor):
            _clocks.move_into_tensors(group, device)
        if not isinstance(group["lr"], Tensor):
            group["lr"] = _rate_as_tensor(_groups.settings_of(group), device)
        for key in Clock._fields:
            group[key] = group[key].to(device)
        if group["lr"].is_cpu and device.type != "cpu":
            # In place, since the user or a schedule may hold this tensor, and write later rates to it.
            dtype = torch.float32 if device.type == "mps" else group["lr"].dtype
            torch.utils.swap_tensors(group["lr"], group["lr"].to(device, dtype))
        dispatch.try_before_capture(group["step"])
    for name, param, group in _groups.members(groups):
        if param.requires_grad or param.grad is not None:
            _moments.ensure(state[param], name, param, group["amsgrad"])


def follow_the_model(groups: Sequence[Group], state: MutableMapping[Tensor, ParameterState]) -> None:
    """Moves the clocks and rates to where the parameters are now, which a model's `to` may have changed."""
    if any(group["step"].device != _device_of(group, groups) for group in groups) and not _is_capturing():
        prepare(groups, state)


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
    def __init__(self, groups: Sequence[Group], stepper: Stepper, schedules: Schedules) -> None:
        self._groups = groups
        self._stepper = stepper
        self._schedules = schedules
        self.number = next(_numbers)  # an operation takes only numbers and tensors
        _steps[self.number] = self

    def trace(self, groups: Sequence[Group], state: MutableMapping[Tensor, ParameterState]) -> None:
        """What torch.compile sees."""
        positions, updated, gradients, scalars = [], [], [], []
        first_position = 0
        for group in groups:
            scalars += [group[key] for key in Clock._fields]
            scalars.append(group["lr"] if isinstance(group["lr"], Tensor) else torch.tensor(group["lr"]))
            for position, param in enumerate(group["params"], first_position):
                if param.grad is None:
                    continue
                own = state[param]
                for key in _moments.keys(group["amsgrad"]):
                    if key not in own:
                        own[key] = torch.zeros_like(param, dtype=torch.promote_types(param.dtype, torch.float32))
                positions.append(position)
                gradients.append(param.grad)
                updated += [param, *[own[key] for key in _moments.keys(group["amsgrad"])]]
            first_position += len(group["params"])
        with torch.no_grad():
            _step(self.number, positions, updated, gradients, scalars)

    def run_on(
        self, positions: list[int], updated: list[Tensor], gradients: list[Tensor], scalars: list[Tensor]
    ) -> None:
        """The compiler may pass copies of the tensors, so the groups are built again around them."""
        remaining_scalars = iter(scalars)
        stand_ins: dict[int, Group] = {
            id(group): group
            | {key: next(remaining_scalars) for key in _KEYS_OF_TENSORS}
            | {"params": [], "param_names": [], _groups.SHARES_KEY: []}
            for group in self._groups
        }
        members = _groups.members(self._groups)
        shares = {
            param: own for each in self._groups for param, own in zip(each["params"], each.get(_groups.SHARES_KEY, ()))
        }
        remaining = iter(updated)
        state = {}
        for position, gradient in zip(positions, gradients):
            name, original, group = members[position]
            param = next(remaining).detach()
            param.grad = gradient
            state[param] = {key: next(remaining) for key in _moments.keys(group["amsgrad"])}
            stand_ins[id(group)]["params"].append(param)
            stand_ins[id(group)]["param_names"].append(name)
            stand_ins[id(group)][_groups.SHARES_KEY].append(shares.get(original, ()))
        given = {param: dict(moments) for param, moments in state.items()}
        self.run(list(stand_ins.values()), state)
        for param, moments in state.items():
            for key, moment in moments.items():
                if moment is not given[param][key]:  # it was refitted to its parameter's layout
                    given[param][key].copy_(moment)

    def run(self, groups: Sequence[Group], state: Mapping[Tensor, ParameterState]) -> None:
        _refuse_capture_of_host_scalars(groups)
        schedules = [self._schedules.in_charge_of(group) for group in self._groups]

        def set_the_next_rates() -> None:
            for group, schedule in zip(groups, schedules):
                if schedule is not None:
                    group["lr"].fill_(schedule(_clocks.count_for_step(group)))

        self._stepper.update(groups, self._stepper.gather(groups, state), finish=set_the_next_rates)


_steps: weakref.WeakValueDictionary[int, CapturedStep] = weakref.WeakValueDictionary()


@torch.library.custom_op("tfadam::step", mutates_args=("updated", "scalars"))
def _step(
    number: int, positions: list[int], updated: list[Tensor], gradients: list[Tensor], scalars: list[Tensor]
) -> None:
    _steps[number].run_on(positions, updated, gradients, scalars)


def _is_capturing() -> bool:
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def _refuse_capture_of_host_scalars(groups: Sequence[Group]) -> None:
    scalars = [group[key] for group in groups for key in ("step", "lr")]
    if any(isinstance(scalar, Tensor) and scalar.is_cpu for scalar in scalars) and _is_capturing():
        raise RuntimeError(
            "a CUDA graph would replay one step size for ever, since the clock or the rate is still on the CPU. "
            "Build the optimizer after moving the model, or take one ordinary step before the capture."
        )


def refuse_graph_capture() -> None:
    if _is_capturing():
        raise RuntimeError(
            "a CUDA graph would replay one step size for ever, since the clock is on the host. Pass capturable=True."
        )
