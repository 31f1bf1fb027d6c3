"""The torch optimizer."""

import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from tfadam._kernels import cpu
from tfadam._kernels.openmp import TEAM
from tfadam._state import AdamState, Clock, checked_moments
from tfadam._variants import Schedule, Settings
from tfadam.torch import _clipping, _groups, _moments, _state_dict, _tensors
from tfadam.torch._gather import Gathered, Gatherer, uses_kernels
from tfadam.torch._groups import Group, ParameterError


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
        params: Iterable[Any],
        lr: float | torch.Tensor | Schedule = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        weight_decay: float | Schedule = 0.0,
        *,
        maximize: bool = False,
        variant: str = "tf1",
        lazy: bool = False,
        nesterov: bool = False,
        amsgrad: bool = False,
        clipvalue: float | None = None,
        clipnorm: float | None = None,
        global_clipnorm: float | None = None,
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "maximize": maximize,
            "variant": variant, "lazy": lazy, "nesterov": nesterov, "amsgrad": amsgrad, "clipvalue": clipvalue,
            "clipnorm": clipnorm, "global_clipnorm": global_clipnorm, "fused": fused, "foreach": foreach,
        }  # fmt: skip
        _check_group(defaults)
        self._gatherers: dict[int, Gatherer] = defaultdict(Gatherer)
        super().__init__(params, defaults)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._gatherers = defaultdict(Gatherer)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters. They start with zero moments on the clock of the others, as in TensorFlow."""
        if isinstance(param_group, dict):
            group = self.defaults | param_group
            settings = _check_group(group)
            if self.param_groups and group["global_clipnorm"] != self.param_groups[0]["global_clipnorm"]:
                raise ValueError("global_clipnorm is one limit on all gradients. Set it on the optimizer.")
        super().add_param_group(param_group)
        param_group.update(_groups.FRESH_CLOCK | {_state_dict.FORMAT_KEY: _state_dict.FORMAT})
        if param_group["eps"] is None:
            param_group["eps"] = settings.epsilon
        if len(self.param_groups) > 1:
            _groups.share_clock(self.param_groups[0], param_group)

    @torch.compiler.disable
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, and return what `closure` returns. All is checked before anything is written."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # Distributed checkpointing takes a dummy step to see the state's shape. It must not decay or count.
        is_probe = not self.state and _called_from("_init_optim_state")
        steps, clips_norm = [], False
        try:
            for index, group in enumerate(self.param_groups):
                settings = _groups.settings_of(group).at(group["step"])
                steps.append((group, settings, self._gatherers[index](group, self.state)))
                clips_norm |= settings.clips_norm
        except ParameterError as error:
            raise error.with_name(self.param_groups) from None
        if not is_probe:
            _update(steps, clips_norm)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """As torch's. The count and the powers are in the groups; `weights_only=True` opens it."""
        saved = super().state_dict()
        return saved | {"param_groups": list(map(_state_dict.stored_group, saved["param_groups"]))}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our own state dict, or of `torch.optim.Adam`'s."""
        moments: dict[Any, dict[str, Any]] = {}

        def after_users_hooks(_: Adam, saved: dict[str, Any]) -> dict[str, Any]:
            rest, read = _state_dict.read(saved, self.param_groups)
            moments.update(read)
            return rest

        def before_users_hooks(_: Adam) -> None:
            for param, state in moments.items():
                self.state[param].update(state)

        with (
            self.register_load_state_dict_pre_hook(after_users_hooks),
            self.register_load_state_dict_post_hook(before_users_hooks, prepend=True),
        ):
            try:
                super().load_state_dict(state_dict)
            except ParameterError as error:
                raise error.with_name(self.param_groups) from None

    def export_state(self) -> AdamState:
        """A copy of the state, by parameter name or else "0", "1", ... Shards are gathered."""
        slots: list[dict[str, Any]] = [{} for _ in _moments.keys(self._has_amsgrad())]
        for name, (param, _) in self._by_name().items():
            for slot, key in zip(slots, _moments.KEYS):
                moment, (shape, dtype) = self.state.get(param, {}).get(key), _moments.specification(param)
                values = np.zeros(shape) if moment is None else _tensors.as_array(_tensors.whole(moment).cpu())
                slot[name] = values.astype(dtype, order="C")
        clock = _groups.clock_of(self.param_groups[0], _groups.settings_of(self.param_groups[0]))
        return AdamState(slots[0], slots[1], **clock._asdict(), vhat=slots[2] if slots[2:] else None)

    def import_state(self, state: AdamState) -> None:
        """Continue from `state`, which must have the names and shapes of the parameters."""
        params, first = self._by_name(), self.param_groups[0]
        variables = {name: _moments.specification(param) for name, (param, _) in params.items()}
        imported = checked_moments(state, variables, self._has_amsgrad())
        clock = Clock.of(state, _groups.settings_of(first))
        for group in self.param_groups[1:]:
            if clock.step is None:
                Clock.of(state, _groups.settings_of(group))  # raises if this group needs the count
        for name, (param, group) in params.items():
            moments = zip(_moments.keys(group["amsgrad"]), imported.pop(name))
            self.state[param] = {key: _moments.fitted(torch.from_numpy(x), param, key) for key, x in moments}
        _groups.set_clock(first, clock)
        for group in self.param_groups[1:]:
            _groups.share_clock(first, group)

    def reset(self) -> None:
        """Forget all earlier steps. The weights and settings stay as they are."""
        self.state.clear()
        for group in self.param_groups:
            group.update(_groups.FRESH_CLOCK)

    def _has_amsgrad(self) -> bool:
        return any(group["amsgrad"] for group in self.param_groups)

    def _by_name(self) -> dict[str, tuple[torch.Tensor, Group]]:
        params: dict[str, tuple[torch.Tensor, Group]] = {}
        for name, param, group in _groups.named(self.param_groups):
            if params.setdefault(name, (param, group))[0] is not param:
                raise ValueError(f"two parameters are named {name!r}. Give each its own name.")
        return params


def _update(steps: list[tuple[Group, Settings, Gathered]], clips_norm: bool) -> None:
    all_scales: list[Any] = [None] * len(steps)
    if clips_norm:
        all_scales = _clipping.scales(
            [(settings, got.gradients, uses_kernels(group)) for group, settings, got in steps]
        )
    sweep = cpu.Sweep(TEAM)
    for (group, settings, gathered), scales in zip(steps, all_scales):
        clock, sign = _groups.clock_of(group, settings), -1.0 if settings.maximize else 1.0
        for work, members in gathered.tasks:
            _apply(work, settings, clock, sign if scales is None else sign * _selected(scales, members), sweep)
        _groups.set_clock(group, clock.advanced(settings))
        torch.autograd.graph.increment_version(gathered.params)  # kernels write behind autograd's back
    sweep.run()


def _selected(scales: torch.Tensor, members: list[int]) -> torch.Tensor:
    """Indexing with a list would copy it to the device, and wait."""
    return scales if len(members) == len(scales) else torch.stack([scales[member] for member in members])


def _apply(work: Any, settings: Settings, clock: Clock, scale: Any, sweep: cpu.Sweep) -> None:
    if not isinstance(work, cpu.Work):
        with torch.no_grad():
            work.apply(settings, clock, scale)
        return
    if isinstance(settings.learning_rate, torch.Tensor):
        settings = settings._replace(learning_rate=_groups.on_host(settings.learning_rate.reshape(())))
    work.apply(settings, clock, scale if type(scale) is float else scale.cpu().numpy(), sweep)


def _check_group(group: Group) -> Settings:
    settings = _groups.settings_of(group)
    if isinstance(settings.learning_rate, (int, float, np.number)) and settings.learning_rate < 0:
        raise ValueError(f"lr is {settings.learning_rate}, but must not be negative. To ascend, pass maximize=True.")
    if group["fused"] and group["foreach"]:
        raise ValueError("fused and foreach are both True. Keep one.")
    if settings.global_clipnorm is not None and _called_from("_init_local_optimizer"):
        raise ValueError(
            "under ZeroRedundancyOptimizer, global_clipnorm would see only this process's parameters. "
            "Call torch.nn.utils.clip_grad_norm_ before the step instead."
        )
    return settings


def _called_from(function: str) -> bool:
    """torch's distributed wrappers tell an optimizer nothing about themselves."""
    return any(frame.f_code.co_name == function for frame, _ in traceback.walk_stack(None))
