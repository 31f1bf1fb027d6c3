"""A model's modules under their plain names, without the wrappers of torch.compile and of distributed training."""

from collections.abc import Iterator

from torch import nn

from tfadam._backends.torch import compat
from tfadam._model.weights.order import Assumed, Chained, Position

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def unwrapped(module: nn.Module) -> nn.Module:
    """Returns the module from inside torch.compile, DistributedDataParallel and their like."""
    while True:
        inner = [child for name, child in module.named_children() if name in compat.WRAPPED_ATTRIBUTES]
        if isinstance(module, _DATA_PARALLEL):
            inner = [module.module]
        if not inner:
            return module
        module = inner[0]


def modules_with_positions(
    module: nn.Module, path: tuple[str, ...] = (), position: Position = ()
) -> Iterator[tuple[tuple[str, ...], nn.Module, Position]]:
    """Yields each module under the name that it has without wrappers. A shared one comes more than once."""
    module = unwrapped(module)
    yield path, module, position
    for number, (name, child) in enumerate(module.named_children()):
        step: int | str = name
        if is_chain(module):
            step = Chained(number)
        elif isinstance(module, (nn.ModuleList, nn.Sequential)):
            step = Assumed(number)
        yield from modules_with_positions(child, (*path, name), (*position, step))


def is_chain(module: nn.Module) -> bool:
    """Returns whether each child is known to take the output of the one before."""
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
