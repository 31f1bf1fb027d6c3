"""Loading a TensorFlow or Keras checkpoint into a torch model and its optimizer."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from torch import nn

from tfadam._backends.torch import tensors as _tensors
from tfadam._messages import listed
from tfadam._state import AdamState, Array
from tfadam.torch import _groups, _moments
from tfadam.torch._optimizer import Adam

if TYPE_CHECKING:
    from tfadam.checkpoint import Checkpoint

_Layout: TypeAlias = Sequence[int] | Callable[[Array], Array] | None

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_PACKED = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention, nn.Bilinear)  # no one layout matches these


def restore(
    model: nn.Module,
    optimizer: Adam | None,
    ck: "Checkpoint",
    names: Mapping[str, str | None] | Callable[[str], str | None],
    *,
    layouts: Mapping[str, _Layout] | None = None,
    state: AdamState | None = None,
    strict: bool = True,
) -> None:
    """Load weights and optimizer state from `ck`. Every problem is listed before anything changes.

    The optimizer keeps its own settings, and warns where the checkpoint stores different ones.

    Args:
        optimizer: None loads the weights alone.
        names: From a stored key to the name of a parameter or buffer; None skips the key. A function
            is asked about every weight but counters, strings and untrained scalars.
        layouts: By stored key or torch name: an order of axes, a function of the array, or None for no
            change. It replaces the layout that the owning module's type gives, for m and v too.
        state: The stored optimizer to use, where several train these weights.
        strict: False lets parameters that nothing is mapped to keep their values.
    """
    if optimizer is not None and not isinstance(optimizer, Adam):
        raise TypeError(f"the optimizer is {type(optimizer)}, but must be a tfadam.torch.Adam, or None.")
    states = [state] if state is not None else [] if optimizer is None else ck.optimizers
    targets = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    problems: list[str] = []
    mapping = _mapping(ck, names, states, targets, strict, problems)
    layouts = layouts or {}
    if unknown := [name for name in layouts if name not in mapping and name not in mapping.values()]:
        problems.append(f"layouts has {listed(unknown)}, which names does not")

    transforms, weights = {}, {}
    for key, name in mapping.items():
        try:
            given = [layouts[each] for each in (key, name) if each in layouts]
            transforms[key] = _transform(given[0] if given else _layout(model, name, targets[name]))
            weights[key] = transforms[key](ck.tensors[key])
        except _LayoutError as error:
            problems.append(f"{key!r} does not fit {name!r}: {error}")
            continue
        if weights[key].shape != targets[name].shape:
            problems.append(
                f"{key!r} has shape {weights[key].shape} in torch's layout, "
                f"but {name!r} has shape {tuple(targets[name].shape)}"
            )

    keys = {id(targets[name]): key for key, name in mapping.items()}
    if optimizer is not None:
        trained = {
            name: keys.get(id(param)) for name, (_, param, _) in _groups.members_by_name(optimizer.param_groups).items()
        }
        chosen = _choose(ck, states, set(trained.values()), problems)
    if problems:
        raise ValueError("\n- ".join([f"{ck.path} does not fit the model. Nothing was changed.", *problems]))

    if optimizer is not None:
        _warn_of_settings(chosen, optimizer)
        optimizer.import_state(_converted(chosen, optimizer, trained, transforms))
    with torch.no_grad():
        for key, name in mapping.items():
            value = _tensors.from_array(np.array(weights[key], order="C"))
            targets[name].copy_(_tensors.placed_like(value, targets[name]))


def _mapping(
    ck: "Checkpoint",
    names: Any,
    states: Sequence[AdamState],
    targets: dict[str, Any],
    strict: bool,
    problems: list[str],
) -> dict[str, str]:
    """The pairs of names that exist on both sides."""
    trained = [key for key in ck.weights if any(key in state.m for state in states)]
    if not isinstance(names, Mapping):
        stored = ck._contents.source.tensors
        names = {
            key: names(key) for key in ck.weights if stored[key].is_float and (stored[key].shape or key in trained)
        }
    named = {key: name for key, name in names.items() if name is not None}
    filled = [id(targets[name]) for name in named.values() if name in targets]
    needed = [
        name
        for name, target in targets.items()
        if isinstance(target, nn.Parameter) or name.endswith(("running_mean", "running_var"))
    ]
    for found, problem in (
        ([key for key in named if key not in ck.tensors], "the checkpoint has no {}"),
        ([name for name in named.values() if name not in targets], "the model has no {}"),
        (
            [key for key in trained if key not in names],
            "names does not place the trained {} (map to None to skip)",
        ),
        (
            [name for name in needed if strict and id(targets[name]) not in filled],
            "nothing is mapped to {} (strict=False allows it)",
        ),
        ([name for name in targets if filled.count(id(targets[name])) > 1], "several keys are mapped to {}"),
    ):
        problems += [problem.format(listed(found, most=len(found)))] * bool(found)
    return {key: name for key, name in named.items() if key in ck.tensors and name in targets}


class _LayoutError(Exception):
    pass


def _layout(model: nn.Module, name: str, target: torch.Tensor) -> _Layout:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    if isinstance(module, _PACKED) and target.ndim > 1:
        raise _LayoutError(f"{type(module).__name__} packs its weights in its own way; give an entry in layouts")
    if attribute != "weight" or not isinstance(module, (nn.Linear, *_CONVOLUTIONS)):
        return None
    axes = (target.ndim - 1, target.ndim - 2, *range(target.ndim - 2))
    if isinstance(module, nn.Linear) or module.transposed or module.groups != module.in_channels:
        return axes
    # Depthwise: TensorFlow's last two axes, (channels, multiplier), are torch's first.
    return lambda kernel: _transform(axes)(kernel.reshape(*kernel.shape[:-2], 1, -1))


def _transform(layout: _Layout) -> Callable[[Array], Array]:
    def transform(array: Array) -> Array:
        try:
            return (
                array if layout is None else np.asarray(layout(array)) if callable(layout) else array.transpose(layout)
            )
        except ValueError as error:
            raise _LayoutError(f"its shape is {array.shape} ({error})") from None

    return transform


def _choose(ck: "Checkpoint", states: Sequence[AdamState], keys: set[Any], problems: list[str]) -> AdamState:
    owners = [state for state in states if keys & set(state.m)] or states
    if ck.unpaired and not (len(owners) == 1 and keys - {None} <= set(owners[0].m)):
        problems.append(" ".join(ck.notes))
    elif not owners:
        problems.append("the checkpoint has no Adam state; pass None as the optimizer to load the weights alone")
    elif len(owners) > 1:
        problems.append(f"{len(owners)} optimizers may own these weights; pass one of ck.optimizers as state")
    return owners[0] if owners else AdamState({}, {})


def _converted(
    state: AdamState, optimizer: Adam, keys: dict[str, Any], transforms: dict[str, Callable[[Array], Array]]
) -> AdamState:
    """`state` under the optimizer's names. What TensorFlow never updated starts from zero."""

    def moments(stored: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: transforms[key](stored[key])
            if (key := keys[name]) in stored
            else np.zeros(*_moments.spec(name, param))
            for name, (_, param, _) in _groups.members_by_name(optimizer.param_groups).items()
        }

    vhat = None if state.vhat is None else moments(state.vhat)
    return AdamState(moments(state.m), moments(state.v), state.beta1_power, state.beta2_power, state.step, vhat)


def _warn_of_settings(state: AdamState, optimizer: Adam) -> None:
    ours = _groups.settings_of(optimizer.param_groups[0])
    for name, value in getattr(state, "settings", {}).items():
        if name in ("beta1", "beta2", "epsilon", "variant") and name not in getattr(state, "assumed", ()):
            own = getattr(ours, name)
            if own != value and (name == "variant" or np.float32(own) != np.float32(value)):
                warnings.warn(
                    f"the checkpoint's run had {name}={value!r}, but the optimizer has {own!r}.", stacklevel=3
                )
