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
from tfadam.torch import _capturable, _clocks, _counts, _frozen, _groups, _moments, _state_dict
from tfadam.torch._capturable import CapturedStep
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState
from tfadam.torch._rates import Schedules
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
        decoupled_weight_decay: As in torch, it gives the decay of AdamW. Unless you chose one, the variant is "keras".
        differentiable: True is refused.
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
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
    ) -> None:
        if differentiable:
            raise ValueError("differentiable=True is not supported, since the step runs outside autograd.")
        if decoupled_weight_decay:
            variant = _groups.variant_for_torchs_decay(variant)
        arguments = locals()
        defaults = {key: arguments[key] for key in _groups.OPTION_KEYS}
        _groups.checked_settings(defaults)
        if capturable:  # only then, since distributed checkpoints demand every key of a group from the stored ones
            defaults["capturable"] = True
        self._set_up(capturable)
        super().__init__(params, defaults)

    def _set_up(self, capturable: bool) -> None:
        self._stepper = Stepper()
        self._schedules = Schedules()
        self._captured = CapturedStep(self, self._stepper, self._schedules) if capturable else None

    def _synchronized(self) -> list[Group]:
        """Returns the groups as the user gave them, after bringing all that shows the clock into line.

        The clock follows what was written to the entries. They, the rates and the captured tensors then follow it.
        """
        groups, counts = self.param_groups, self._stepper.counts
        counts.follow_edits(groups, self.state)
        self._schedules.show_next(groups)
        if self._captured is not None:
            _capturable.prepare(groups, self.state)
            self._schedules.follow_into_tensors(groups)
        if counts.were_shown or any(_counts.KEY in entry for entry in self.state.values()):
            counts.show(groups, self.state)
        return self._schedules.with_functions(groups)

    def __getstate__(self) -> StateDict:
        groups = self._synchronized()
        return super().__getstate__() | {"param_groups": groups}

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):
            _groups.add_missing_options(group)
        self._set_up(self.defaults.get("capturable", False))
        _take_up(self)

    def add_param_group(self, param_group: Group) -> None:
        """Adds parameters. They start with zero moments on the clock of the others, as in TensorFlow."""
        if isinstance(param_group, dict):  # torch refuses anything else below
            settings = _groups.checked_settings(self.defaults | param_group)
            if self.param_groups and settings.global_clipnorm != self._first_settings().global_clipnorm:
                raise ValueError("global_clipnorm is one limit on all gradients. Set it on the optimizer.")
        self._synchronized()
        super().add_param_group(param_group)
        param_group.update(_clocks.FRESH._asdict())
        param_group[_state_dict.FORMAT_KEY] = _state_dict.FORMAT
        if param_group["eps"] is None:
            param_group["eps"] = settings.epsilon
        if len(self.param_groups) > 1:
            _clocks.share(self.param_groups[0], param_group)
        self._synchronized()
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
        compat.tell_schedulers_of_step(self)
        groups, state = self.param_groups, self.state
        if not state and compat.is_checkpoint_probe():
            for number, group in enumerate(groups):
                self._stepper.gather(number, groups, _clocks.of(group), state)  # which makes the moments
            return
        if self._captured is not None:
            self._captured.run()
            return
        if _capturable.is_capturing():
            raise RuntimeError(
                "a CUDA graph would replay one step size for ever, since the clock is on the host. "
                "Pass capturable=True."
            )
        self._stepper.catch_up(groups, state)
        self._schedules.before_step(groups)
        self._stepper.step(groups, state, entries=state)
        self._schedules.after_step(groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients, or zeroes them, as in torch."""
        if not set_to_none or compat.is_profiled_or_compiled():
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:  # torch's wrappers around this loop take as long as a small step
            for param in group["params"]:
                param.grad = None

    def state_dict(self) -> StateDict:
        """Returns the state as torch does. `weights_only=True` opens it."""
        groups = self._synchronized()
        saved = super().state_dict()
        return saved | {"param_groups": list(map(_state_dict.stored_group, saved["param_groups"], groups))}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Loads a copy of our own state dict, or of `torch.optim.Adam`'s. What `resume` froze is frozen again."""
        moments: dict[Tensor, ParameterState] = {}

        def take_moments_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            loaded = _state_dict.read(saved, self._schedules.with_functions(self.param_groups))
            moments.update(loaded.moments)
            return loaded.without_moments

        def put_moments_in(_: torch.optim.Optimizer) -> None:
            for param, state in moments.items():
                self.state[param].update(state)
            _frozen.freeze_again(self.param_groups)
            _take_up(self)

        # As hooks, these run inside the user's own, which so see what they would see with torch's Adam.
        with (
            self.register_load_state_dict_pre_hook(take_moments_out),
            self.register_load_state_dict_post_hook(put_moments_in, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def export_state(self) -> AdamState:
        """Returns a copy of the state, by parameter name or else "0", "1", ... Shards are gathered."""
        self._synchronized()
        members = _groups.members_by_name(self.param_groups)
        slots = {
            slot: {name: self._exported_moment(member, slot) for name, member in members.items()}
            for slot in _state.slot_names(self._has_amsgrad())
        }
        settings = self._first_settings()
        return _state.state_from(slots, _clocks.of(self.param_groups[0]).seeded(settings), settings.variant)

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
        clock = _clocks.checked(state, self._schedules.with_functions(self.param_groups))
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
        continue_from(self, _clocks.FRESH)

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
            differentiable=differentiable,
            fused=fused,
        )


AdamW.__module__ = "tfadam.torch"  # the name in pickles


def continue_from(optimizer: Adam, clock: Clock) -> None:
    """Sets the clock of an optimizer whose moments have just been filled in."""
    _clocks.set_all(optimizer.param_groups, clock)
    _take_up(optimizer)


def _take_up(optimizer: Adam) -> None:
    """Goes on from groups and entries that have both been replaced."""
    optimizer._stepper.counts.forget()
    optimizer._synchronized()
    optimizer._stepper.counts.show(optimizer.param_groups, optimizer.state)


def check_before_next_step(optimizer: Adam, check: Callable[[], None]) -> None:
    optimizer._stepper.check_before_next_step = check


def count_of(optimizer: Adam) -> int | None:
    return _clocks.of(optimizer._synchronized()[0]).stored().step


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
    return optimizer._synchronized()
