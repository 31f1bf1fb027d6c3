"""The torch optimizer."""

from collections.abc import Callable
from typing import TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from tfadam import _state
from tfadam._backends.torch import compat, tensors
from tfadam._clock import Clock
from tfadam._settings import Schedule, Settings
from tfadam._state import AdamState, Array
from tfadam._variants import DEFAULT_VARIANT, VariantName
from tfadam.torch import _capturable, _clocks, _groups, _moments, _state_dict
from tfadam.torch._capturable import CapturedStep
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState
from tfadam.torch._rates import Schedules
from tfadam.torch._restart import Guard, Sample
from tfadam.torch._step import Stepper

_Loss = TypeVar("_Loss")


class Adam(torch.optim.Optimizer):
    """TensorFlow's Adam, in place of `torch.optim.Adam`.

    Epsilon is added to the uncorrected root, all parameters share one clock, and a sparse gradient
    moves every row unless `lazy` is set. `tfadam.Adam` describes the options; groups may set their own.

    >>> w = torch.ones(2, requires_grad=True)
    >>> optimizer = Adam([w], lr=0.25)
    >>> (w * torch.tensor([3.0, -4.0])).sum().backward()
    >>> optimizer.step()
    >>> w.detach()
    tensor([0.7500, 1.2500])

    Args:
        fused: None takes tfadam's kernel on the CPU, and torch's fused kernel on an accelerator, which agrees
            to rounding. False takes exact tensor operations everywhere. True takes the Triton kernel on CUDA.
        capturable: Keep the clock and the rate in tensors, for `torch.compile(fullgraph=True)` and CUDA graphs.
        foreach: It changes nothing, and is accepted so that calls to torch's Adam carry over.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | Schedule = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | Schedule = 0.0,
        *,
        maximize: bool = False,
        variant: VariantName = DEFAULT_VARIANT,
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        fused: bool | None = None,
        foreach: bool | None = None,
        capturable: bool = False,
    ) -> None:
        arguments = locals()
        defaults = {key: arguments[key] for key in _groups.OPTION_KEYS}
        _groups.checked_settings(defaults)
        if capturable:  # only then, since distributed checkpoints demand every key of a group from the stored ones
            defaults["capturable"] = True
        self._set_up(capturable)
        super().__init__(params, defaults)

    _restart_guard: Guard | None = None

    def _set_up(self, capturable: bool) -> None:
        self._stepper = Stepper()
        self._schedules = Schedules()
        self._is_capturable = capturable
        self._captured: CapturedStep | None = None
        self._had_state = False

    def __getstate__(self) -> StateDict:
        self._notice_cleared_state()
        return super().__getstate__() | {"param_groups": self._groups_as_given()}

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):
            _groups.add_missing_options(group)
        self._set_up(self.defaults.get("capturable", False))
        self._note_new_state()

    def _note_new_state(self) -> None:
        """Brings the shown rates and the captured tensors up to date with the groups, their clocks and the moments."""
        self._schedules.show_next(self.param_groups)
        if self._is_capturable:
            _capturable.prepare(self.param_groups, self.state)
            for group in self.param_groups:
                self._schedules.follow_into_tensor(group)
            self._captured = self._captured or CapturedStep(self.param_groups, self._stepper, self._schedules)
        self._had_state = any(self.state.values())

    def _notice_cleared_state(self) -> None:
        """Resets the clock if the state has been cleared.

        `optimizer.state.clear()` is the usual way to start afresh, but the clock is in the groups.
        """
        if self._had_state and not any(self.state.values()):
            self.reset()

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. They start with zero moments on the clock of the others, as in TensorFlow."""
        if isinstance(param_group, dict):  # torch refuses anything else below
            settings = _groups.checked_settings(self.defaults | param_group)
            if self.param_groups and settings.global_clipnorm != self._first_settings().global_clipnorm:
                raise ValueError("global_clipnorm is one limit on all gradients. Set it on the optimizer.")
        self._notice_cleared_state()
        super().add_param_group(param_group)
        param_group.update(_clocks.FRESH._asdict())
        param_group[_state_dict.FORMAT_KEY] = _state_dict.FORMAT
        if param_group["eps"] is None:
            param_group["eps"] = settings.epsilon
        if len(self.param_groups) > 1:
            _clocks.share(self.param_groups[0], param_group)
        self._note_new_state()
        if settings.lazy and not any(group["lazy"] for group in self.param_groups[:-1]):
            self._stepper.has_checked_lazy = False

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    @compat.tells_schedulers_itself
    @compat.hooked_only_when_watched
    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Takes one step, and returns what `closure` returns. All is checked before anything is written."""
        compat.tell_schedulers_of_step(self)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._captured is not None and torch.compiler.is_compiling():
            self._captured.trace(self.param_groups, self.state)
        else:
            self._step_eagerly()
        return loss

    @torch.compiler.disable
    def _step_eagerly(self) -> None:
        groups = self.param_groups
        if not self.state and compat.is_checkpoint_probe():
            for number in range(len(groups)):
                self._stepper.gather(number, groups, self.state)  # which makes the moments
            return
        self._notice_cleared_state()
        if self._restart_guard is not None and self._restart_guard.awaits_weights:
            self._restart_guard.before_the_next_step(groups)
        if self._captured is not None:
            self._captured.run(self.state)
            return
        if _capturable.is_capturing():
            raise RuntimeError(
                "a CUDA graph would replay one step size for ever, since the clock is on the host. "
                "Pass capturable=True."
            )
        self._schedules.before_step(groups)
        self._stepper.step(groups, self.state)
        self._note_new_state()

    def _groups_as_given(self) -> list[Group]:
        return self._schedules.with_functions(self.param_groups)

    def state_dict(self) -> StateDict:
        """Returns the state as torch does.

        The count and the powers are in the groups, and `weights_only=True` opens it.
        """
        self._notice_cleared_state()
        saved = super().state_dict()
        groups = [
            group | {"lr": schedule} if (schedule := self._schedules.of(own)) else group
            for group, own in zip(saved["param_groups"], self.param_groups)
        ]
        for group, own in zip(groups, self.param_groups):
            if _groups.FROZEN_KEY in own:  # the user may have thawed some since
                positions = own[_groups.FROZEN_KEY]
                group[_groups.FROZEN_KEY] = tuple(each for each in positions if not own["params"][each].requires_grad)
        sample = self._restart_guard.saved(self.param_groups) if self._restart_guard else {}
        return saved | sample | {"param_groups": list(map(_state_dict.stored_group, groups))}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a copy of our own state dict, or of `torch.optim.Adam`'s. What `resume` froze is frozen again."""
        moments: dict[Tensor, ParameterState] = {}

        def take_moments_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            loaded = _state_dict.read(saved, self._groups_as_given())
            moments.update(loaded.moments)
            return loaded.without_moments

        def put_moments_in(_: torch.optim.Optimizer) -> None:
            for param, state in moments.items():
                self.state[param].update(state)
            for group in self.param_groups:
                for position in group.get(_groups.FROZEN_KEY, ()):
                    group["params"][position].requires_grad_(False).grad = None
            self._note_new_state()

        if self._restart_guard:
            self._restart_guard.before_loading(state_dict, self.param_groups)
        # As hooks, these run inside the user's own, which so see what they would see with torch's Adam.
        with (
            self.register_load_state_dict_pre_hook(take_moments_out),
            self.register_load_state_dict_post_hook(put_moments_in, prepend=True),
        ):
            super().load_state_dict(state_dict)
        if self._restart_guard:
            self._restart_guard.after_loading(state_dict, _clocks.stored(self.param_groups[0]).step)

    def export_state(self) -> AdamState:
        """Returns a copy of the state, by parameter name or else "0", "1", ... Shards are gathered."""
        self._notice_cleared_state()
        members = _groups.members_by_name(self.param_groups)
        slots = {
            slot: {name: self._exported_moment(member, slot) for name, member in members.items()}
            for slot in _state.slot_names(self._has_amsgrad())
        }
        settings = self._first_settings()
        return _state.state_from(slots, _clocks.clock_of(self.param_groups[0], settings), settings.variant)

    def _exported_moment(self, member: _groups.Member, slot: str) -> Array:
        spec = _moments.spec(member.name, member.param)
        moment = self.state.get(member.param, {}).get(_moments.KEY_OF_SLOT[slot])
        if moment is None:
            return np.zeros(spec.shape, spec.dtype)
        return tensors.whole_array(moment).astype(spec.dtype, order="C")

    def import_state(self, state: AdamState) -> None:
        """Continues from `state`, which must have the names and shapes of the parameters."""
        members = _groups.members_by_name(self.param_groups)
        specs = {name: _moments.spec(name, member.param) for name, member in members.items()}
        imported = _state.checked_moments(state, specs, self._has_amsgrad())
        clock = _clocks.checked(state, self._groups_as_given())
        for name, member in members.items():
            self.state[member.param] = {}
            for slot in _state.slot_names(member.group["amsgrad"]):
                key = _moments.KEY_OF_SLOT[slot]
                moment = torch.from_numpy(imported[slot].pop(name))
                self.state[member.param][key] = _moments.fitted(moment, key, name, member.param)
        continue_from(self, clock)

    def reset(self) -> None:
        """Forgets all earlier steps. The weights and settings stay as they are."""
        self.state.clear()
        for group in self.param_groups:
            _clocks.store(group, _clocks.FRESH)
        self._note_new_state()

    def _first_settings(self) -> Settings:
        return _groups.settings_of(self.param_groups[0])

    def _has_amsgrad(self) -> bool:
        return any(group["amsgrad"] for group in self.param_groups)


class AdamW(Adam):
    """`Adam` with `variant="keras"`, under the signature and the defaults of `torch.optim.AdamW`.

    The decay is scaled by the learning rate, as in torch. Epsilon is added to the uncorrected root, as in TensorFlow.
    `differentiable=True` is refused.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor | Schedule = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | Schedule = 0.01,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        if differentiable:
            raise ValueError("differentiable=True is not supported, since the step runs outside autograd.")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            variant="keras",
            amsgrad=amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            fused=fused,
        )


AdamW.__module__ = "tfadam.torch"  # the name in pickles


def continue_from(optimizer: Adam, clock: Clock) -> None:
    """Sets the clock of an optimizer whose moments have just been filled in."""
    _clocks.set_all(optimizer.param_groups, clock)
    optimizer._note_new_state()


def guard_against_a_mixed_restart(optimizer: Adam, overwritten: Sample) -> None:
    groups = optimizer.param_groups
    optimizer._restart_guard = Guard.of(overwritten, groups, _clocks.stored(groups[0]).step)


def our_optimizer(optimizer: torch.optim.Optimizer) -> Adam:
    """Returns it from inside accelerate's wrapper, or Lightning's."""
    inner = optimizer
    while hasattr(inner, "optimizer") and inner.optimizer is not inner:
        inner = inner.optimizer
    if not isinstance(inner, Adam):
        raise TypeError(f"the optimizer is {type(inner)}, but must be a tfadam.torch.Adam.")
    return inner


def groups_as_given(optimizer: Adam) -> list[Group]:
    """Returns the groups up to date, and with each schedule in the place of its `lr`."""
    optimizer._notice_cleared_state()
    return optimizer._groups_as_given()
