"""The torch optimizer."""

from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, overload

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT, StateDict

from tfadam import _state
from tfadam._backends.torch import compat, dispatch, norms, tensors
from tfadam._settings import Schedule, Settings
from tfadam._state import AdamState, Array
from tfadam._variants import VariantName
from tfadam.torch import _groups, _moments, _state_dict
from tfadam.torch._gather import Gatherer
from tfadam.torch._groups import Group
from tfadam.torch._moments import ParameterState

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
        fused: None runs CPU tensors through the fused kernel and others through tensor operations.
            False uses tensor operations everywhere. True adds the Triton kernel on CUDA.
        foreach: True means `fused=False`. It is accepted so that calls to torch's Adam carry over.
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
        variant: VariantName = "tf1",
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        arguments = locals()
        defaults = {key: arguments[key] for key in _groups.OPTION_KEYS}
        _groups.checked_settings(defaults)
        self._gatherers: dict[int, Gatherer] = defaultdict(Gatherer)
        super().__init__(params, defaults)

    def __setstate__(self, state: StateDict) -> None:
        super().__setstate__(state)
        for group in (self.defaults, *self.param_groups):
            _groups.add_missing_options(group)
        self._gatherers = defaultdict(Gatherer)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters. They start with zero moments on the clock of the others, as in TensorFlow."""
        if isinstance(param_group, dict):  # torch refuses anything else below
            settings = _groups.checked_settings(self.defaults | param_group)
            if self.param_groups and settings.global_clipnorm != self._first_settings().global_clipnorm:
                raise ValueError("global_clipnorm is one limit on all gradients. Set it on the optimizer.")
        super().add_param_group(param_group)
        param_group.update(_groups.FRESH_CLOCK)
        param_group[_state_dict.FORMAT_KEY] = _state_dict.FORMAT
        if param_group["eps"] is None:
            param_group["eps"] = settings.epsilon
        if len(self.param_groups) > 1:
            _groups.share_clock(self.param_groups[0], param_group)

    @overload
    def step(self, closure: None = None) -> None: ...

    @overload
    def step(self, closure: Callable[[], _Loss]) -> _Loss: ...

    def step(self, closure: Callable[[], _Loss] | None = None) -> _Loss | None:
        """Take one step, and return what `closure` returns. All is checked before anything is written."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step_eagerly()
        return loss

    @torch.compiler.disable
    def _step_eagerly(self) -> None:
        only_makes_state = not self.state and compat.is_checkpoint_probe()
        updates = [
            self._gatherers[index].gather(group, self.param_groups, self.state)
            for index, group in enumerate(self.param_groups)
        ]
        if only_makes_state:
            return
        for group, update, scales in zip(self.param_groups, updates, norms.scales(updates)):
            clock = _groups.clock_of(group, update.settings)
            dispatch.apply(update.tasks, update.settings, clock, scales)
            _groups.set_clock(group, clock.advanced(update.settings))
            torch.autograd.graph.increment_version(update.params)  # kernels write behind autograd's back

    def state_dict(self) -> StateDict:
        """As torch's. The count and the powers are in the groups; `weights_only=True` opens it."""
        saved = super().state_dict()
        return saved | {"param_groups": [_state_dict.stored_group(group) for group in saved["param_groups"]]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        """Load a copy of our own state dict, or of `torch.optim.Adam`'s."""
        moments: dict[Tensor, ParameterState] = {}

        def take_moments_out(_: torch.optim.Optimizer, saved: StateDict) -> StateDict:
            loaded = _state_dict.read(saved, self.param_groups)
            moments.update(loaded.moments)
            return loaded.without_moments

        def put_moments_in(_: torch.optim.Optimizer) -> None:
            for param, state in moments.items():
                self.state[param].update(state)

        # As hooks, these run inside the user's own, which so see what they would see with torch's Adam.
        with (
            self.register_load_state_dict_pre_hook(take_moments_out),
            self.register_load_state_dict_post_hook(put_moments_in, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def export_state(self) -> AdamState:
        """A copy of the state, by parameter name or else "0", "1", ... Shards are gathered."""
        members = _groups.members_by_name(self.param_groups)
        slots = {
            slot: {name: self._exported_moment(member, slot) for name, member in members.items()}
            for slot in _state.slot_names(self._has_amsgrad())
        }
        settings = self._first_settings()
        return _state.state_from(slots, _groups.clock_of(self.param_groups[0], settings), settings.variant)

    def _exported_moment(self, member: _groups.Member, slot: str) -> Array:
        spec = _moments.spec(member.name, member.param)
        moment = self.state.get(member.param, {}).get(_moments.KEY_OF_SLOT[slot])
        if moment is None:
            return np.zeros(spec.shape, spec.dtype)
        return tensors.whole_array(moment).astype(spec.dtype, order="C")

    def import_state(self, state: AdamState) -> None:
        """Continue from `state`, which must have the names and shapes of the parameters."""
        members = _groups.members_by_name(self.param_groups)
        specs = {name: _moments.spec(name, member.param) for name, member in members.items()}
        imported = _state.checked_moments(state, specs, self._has_amsgrad())
        clock = _groups.checked_clock(state, self.param_groups)
        for name, member in members.items():
            self.state[member.param] = {}
            for slot in _state.slot_names(member.group["amsgrad"]):
                key = _moments.KEY_OF_SLOT[slot]
                moment = torch.from_numpy(imported[slot].pop(name))
                self.state[member.param][key] = _moments.fitted(moment, key, name, member.param)
        _groups.set_all_clocks(self.param_groups, clock)

    def reset(self) -> None:
        """Forget all earlier steps. The weights and settings stay as they are."""
        self.state.clear()
        for group in self.param_groups:
            group.update(_groups.FRESH_CLOCK)

    def _first_settings(self) -> Settings:
        return _groups.settings_of(self.param_groups[0])

    def _has_amsgrad(self) -> bool:
        return any(group["amsgrad"] for group in self.param_groups)
