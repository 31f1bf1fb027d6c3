"""`resume`, `match` and `load_weights`: a TensorFlow or Keras run into a torch model, in one call."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from tfadam._resume import Accept, Layouts, Names, Report, Run, RunPath, prepare_run, prepare_weights
from tfadam.torch import _frozen
from tfadam.torch._groups import Group
from tfadam.torch._optimizer import Adam, continue_from
from tfadam.torch._resume import containers, loading, restart
from tfadam.torch._resume.description import describe
from tfadam.torch._resume.passes import no_trace

_Module = TypeVar("_Module", bound=nn.Module)
_TORCH_SPELLING = {"learning_rate": "lr", "epsilon": "eps"}


def resume(
    model: nn.Module,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> Adam:
    """Loads a run's weights into `model`, and returns an optimizer that continues it as it would have gone on.

    What the run did not train is frozen. If the run may go on differently, one ValueError lists every open point,
    and nothing changes.

    >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    >>> optimizer = resume(model, "examples/run/model.h5")
    >>> optimizer.export_state().step
    10

    Args:
        path: Anything that `tfadam.checkpoint.read` takes, its result, or one of that result's optimizers.
        example: An input, or a tuple or dict of inputs, for one forward pass that changes nothing. The port
            is checked against the stored architecture on inputs of its shape. By default it has the stored shape.
        expected: The old program's output on `example` in inference, or a list of them in the order of the model's
            outputs. It checks the result and chooses among pairings, also where the file has no architecture.
        accept: The words of the open points in spite of which to go on. The error ends with the list to paste.
        names: Corrections, from a stored key to a parameter's name. None skips a key, or lets a parameter stay.
        layouts: Corrections, by key or by name: an order of axes, a function of the array, or None for no change.
            For a partitioned embedding, "mod" or "div".
        settings: Keywords of `Adam` or of `tfadam.Adam`, which override those in the file; and `step` and
            `forget_bias`, where the file does not state them.
    """
    with no_trace.lazy_again(model, unless_it_succeeds=True):
        described = describe(model, example, needs_whole_example=expected is not None)
        prepared = prepare_run(
            path, described.port, expected=expected, accept=accept, names=names, layouts=layouts, keywords=settings
        )
        loading.check_can_be_filled(described.tensors, prepared.pairing)
        prepared.check()
        optimizer = Adam(_groups(model, described.tensors, prepared), **_keywords(prepared.settings))
    overwritten = restart.sample(containers.unwrapped(model).named_parameters())

    with prepared.changing_the_model():
        loading.fill_weights(model, described.tensors, prepared.pairing, prepared.weights)
        _frozen.freeze([described.tensors[name] for name in prepared.frozen], optimizer.param_groups)
        if prepared.settings.get("clipnorm") is not None:
            loading.set_clipnorm_shares(optimizer, described, prepared.clipnorm_shares())
        if prepared.state is not None:
            loading.load_moments(optimizer, described.tensors, prepared.trained_links(), prepared.moments())
            continue_from(optimizer, prepared.clock)
    restart.guard(optimizer, overwritten)
    return optimizer


def match(
    model: nn.Module,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
    **settings: Any,
) -> Report:
    """Returns the table that `resume` would follow, and changes nothing. It takes the same arguments.

    The table is a sequence of rows with `source`, `target`, `layout` and `evidence`. It prints with what is
    unchecked, and with the open points, for which it does not raise.

    >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    >>> for row in match(model, "examples/run/model.ckpt"):
    ...     print(f"{row.source} -> {row.target}: {row.evidence}")
    conv/kernel -> 0.weight: outputs agree
    conv/bias -> 0.bias: outputs agree
    dense/kernel -> 3.weight: outputs agree
    dense/bias -> 3.bias: outputs agree
    """
    with no_trace.lazy_again(model, unless_it_succeeds=False):
        described = describe(model, example, needs_whole_example=expected is not None)
        return prepare_run(
            path, described.port, expected=expected, accept=accept, names=names, layouts=layouts, keywords=settings
        ).report()


def load_weights(
    model: _Module,
    path: RunPath,
    *,
    example: Any = None,
    expected: Any = None,
    accept: Accept = (),
    names: Names | None = None,
    layouts: Layouts | None = None,
) -> _Module:
    """Fills `model` with a file's weights, and returns it. The arguments are those of `resume`.

    It pairs the layers and checks inference as `resume` does, and asks nothing about training. Its open points are
    `outputs`, `order`, `unchecked`, and `inputs` for a rescaling. The model may leave out a last softmax or sigmoid.

    >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    >>> load_weights(model, "examples/run/model.h5").eval()(torch.ones(1, 1, 8, 8)).shape
    torch.Size([1, 3])
    """
    with no_trace.lazy_again(model, unless_it_succeeds=True):
        described = describe(model, example, needs_whole_example=expected is not None)
        transfer = prepare_weights(path, described.port, expected=expected, accept=accept, names=names, layouts=layouts)
        loading.check_can_be_filled(described.tensors, transfer.pairing)
        transfer.check()
    with transfer.changing_the_model():
        loading.fill_weights(model, described.tensors, transfer.pairing, transfer.weights)
    return model


def _keywords(settings: Mapping[str, Any]) -> dict[str, Any]:
    keywords = {_TORCH_SPELLING.get(name, name): value for name, value in settings.items()}
    keywords["betas"] = (keywords.pop("beta1", 0.9), keywords.pop("beta2", 0.999))
    return keywords


def _groups(model: nn.Module, tensors: Mapping[str, Tensor], prepared: Run) -> list[Group]:
    """Returns every parameter, frozen or not, so that the state dict fits `Adam(model.parameters())`."""
    named = list(containers.unwrapped(model).named_parameters())
    excluded = {id(tensors[name]) for name in prepared.not_decayed}
    decaying = [(name, param) for name, param in named if id(param) not in excluded]
    others = [(name, param) for name, param in named if id(param) in excluded]
    groups: list[Group] = [{"params": decaying}, {"params": others, "weight_decay": 0.0}]
    return [group for group in groups if group["params"]]
