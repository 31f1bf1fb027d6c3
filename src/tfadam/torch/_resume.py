"""`resume` and `match`: a TensorFlow or Keras run into a torch model, in one call."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from tfadam._messages import listed
from tfadam.checkpoint._matching import owner, run
from tfadam.checkpoint._matching.corrections import Layouts, Names
from tfadam.checkpoint._matching.run import Path, Run
from tfadam.checkpoint._matching.table import Table
from tfadam.torch import _load, _structure
from tfadam.torch._describe import describe
from tfadam.torch._groups import Group
from tfadam.torch._optimizer import Adam, continue_from

_TORCH_SPELLING = {"learning_rate": "lr", "epsilon": "eps"}


def resume(
    model: nn.Module,
    path: Path,
    *,
    example: Any = None,
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> Adam:
    """Load a run's weights into `model`, and return an optimizer that continues it.

    What the run did not train is frozen. Whatever had to be assumed is told in one warning. If the file and the
    model do not match beyond doubt, the error says why, and nothing changes.

    Args:
        path: Anything that `tfadam.checkpoint.read` takes, its result, or one of that result's optimizers.
        example: An input, or a tuple or dict of inputs, for one forward pass that changes nothing. It shows the
            order of the layers, and where the model flattens.
        names: Corrections, from a stored key to a parameter's name. None skips a key, or lets a parameter stay.
        layouts: Corrections, by key or by name: an order of axes, a function of the array, or None for no change.
        settings: Keywords of `Adam` or of `tfadam.Adam`. They override those in the file.
    """
    described = describe(model, example)
    prepared = run.prepare(path, described.model, names, layouts, settings)
    _load.check_can_be_filled(described.tensors, prepared.match)
    optimizer = Adam(_groups(model, described.tensors, prepared), **_keywords(prepared.settings))
    prepared.remarks.extend(_remarks_on(model, described.tensors, prepared))
    prepared.warn(stacklevel=2)

    _load.load_weights(model, described.tensors, prepared.match, prepared.weights)
    for name in prepared.frozen:
        described.tensors[name].requires_grad_(False)
        described.tensors[name].grad = None
    if prepared.state is not None:
        _load.load_moments(optimizer, described.tensors, prepared.trained_links(), prepared.moments())
        continue_from(optimizer, prepared.clock)
    return optimizer


def match(
    model: nn.Module, path: Path, *, example: Any = None, names: Names | None = None, layouts: Layouts | None = None
) -> Table:
    """The table of source, target and layout that `resume` would follow. It changes nothing."""
    found = owner.resolve(*run.open_run(path), describe(model, example).model, names, layouts).match
    return Table(found.links, found.constants)


def _keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {_TORCH_SPELLING.get(name, name): value for name, value in settings.items()}
    keywords["betas"] = (keywords.pop("beta1", 0.9), keywords.pop("beta2", 0.999))
    return keywords


def _groups(model: nn.Module, tensors: Mapping[str, Tensor], prepared: Run) -> list[Group]:
    """Every parameter, frozen or not, so that the state dict fits `Adam(model.parameters())`."""
    named = list(_structure.unwrapped(model).named_parameters())
    excluded = {id(tensors[name]) for name in prepared.not_decayed}
    decaying = [(name, param) for name, param in named if id(param) not in excluded]
    others = [(name, param) for name, param in named if id(param) in excluded]
    groups: list[Group] = [{"params": decaying}, {"params": others, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]


def _remarks_on(model: nn.Module, tensors: Mapping[str, Tensor], prepared: Run) -> list[str]:
    remarks = []
    if idle := [name for name in prepared.trained_links() if not tensors[name].requires_grad]:
        remarks.append(f"The run trained {listed(idle)}, which the model does not.")
    frozen = {id(tensors[name]) for name in prepared.frozen}
    frozen_norms = [
        name
        for name, module in model.named_modules()
        if getattr(module, "running_mean", None) is not None and {id(module.weight), id(module.bias)} <= frozen
    ]
    if frozen_norms:
        remarks.append(f"Keras runs a frozen batch norm in inference mode. Keep {listed(frozen_norms)} in eval().")
    activation = getattr(getattr(model, "config", None), "hidden_act", None)
    if prepared.settings.get("variant") == "bert" and activation == "gelu":
        remarks.append('BERT computes GELU by its tanh formula. Set hidden_act="gelu_new" in the model\'s config.')
    return remarks
