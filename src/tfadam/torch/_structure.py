"""What a model's containers alone tell: its names, its order, and where it flattens."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor, nn

from tfadam._resume.layouts import positions_when_channels_first
from tfadam._resume.order import Assumed, Chained, Position
from tfadam.torch._features import FeatureOrders

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_DATA_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_WRAPPED_ATTRIBUTES = re.compile(r"_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module")


def unwrapped(module: nn.Module) -> nn.Module:
    """From inside torch.compile, DistributedDataParallel and their like."""
    while True:
        inner = [child for name, child in module.named_children() if _WRAPPED_ATTRIBUTES.fullmatch(name)]
        if isinstance(module, _DATA_PARALLEL):
            inner = [module.module]
        if not inner:
            return module
        module = inner[0]


def modules_with_positions(
    module: nn.Module, path: tuple[str, ...] = (), position: Position = ()
) -> Iterator[tuple[tuple[str, ...], nn.Module, Position]]:
    """Each module under the name that it has without wrappers. A shared one comes more than once."""
    module = unwrapped(module)
    yield path, module, position
    for number, (name, child) in enumerate(module.named_children()):
        step: int | str = name
        if _is_chain(module):
            step = Chained(number)
        elif isinstance(module, (nn.ModuleList, nn.Sequential)):
            step = Assumed(number)
        yield from modules_with_positions(child, (*path, name), (*position, step))


def _is_chain(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward


def _leaves(module: nn.Module) -> list[nn.Module]:
    """The modules of a chain, in the order in which they run."""
    module = unwrapped(module)
    return (
        [leaf for child in module for leaf in _leaves(child)]
        if isinstance(module, nn.Sequential) and _is_chain(module)
        else [module]
    )


def feature_orders(model: nn.Module, names: Mapping[int, str]) -> FeatureOrders:
    """Without an example. Only torch's own modules in a chain can be followed; other dense layers may be in doubt."""
    orders = FeatureOrders()

    def names_in(*modules: nn.Module) -> list[str]:
        tensors: list[Tensor] = [each for module in modules for each in (*module.parameters(), *module.buffers())]
        return [names[id(tensor)] for tensor in tensors if id(tensor) in names]

    settled: set[nn.Module] = set()
    followed: set[nn.Module] = set()  # dense layers of which it is known what becomes of their outputs
    chains = [module for _, module, _ in modules_with_positions(model) if _is_chain(module)]
    for chain in chains:
        channels = None  # of the latest image; 0 after a dense layer; None if unknown
        is_flat = False
        since_dense: list[nn.Module] = []
        for module in _leaves(chain):
            if not type(module).__module__.startswith("torch.nn"):
                channels, is_flat, since_dense = None, False, []
            elif isinstance(module, CONVOLUTIONS):
                channels, is_flat, since_dense = module.out_channels, False, []
            elif isinstance(module, nn.Flatten):
                is_flat = True
            elif isinstance(module, nn.Unflatten) and since_dense and len(module.unflattened_size) > 1:
                first, *space = module.unflattened_size
                positions = positions_when_channels_first(int(first), math.prod(map(int, space)))
                orders.of_outputs |= dict.fromkeys(names_in(*since_dense), positions)
                followed.update(since_dense)
            elif width := _input_width(module):
                if channels and is_flat and width > channels and width % channels == 0:
                    positions = positions_when_channels_first(channels, width // channels)
                    orders.of_inputs |= dict.fromkeys(names_in(module), positions)
                if is_flat and channels is None and width % 3 == 0 and math.isqrt(width // 3) ** 2 == width // 3 > 1:
                    orders.unknown.update(names_in(module))  # it may take a colour image
                if isinstance(module, nn.Linear):
                    if channels is not None:
                        settled.add(module)
                    followed.update(since_dense)
                    channels, is_flat, since_dense = 0, False, [module]
                elif since_dense:
                    since_dense.append(module)
        if chain is model:
            followed.update(since_dense)
    _note_pixel_shuffles(model, orders)
    orders.unknown_outputs.update(names_in(*[dense for dense in _may_make_an_image(model) if dense not in followed]))
    orders.unknown.update(names_in(*[dense for dense in _may_take_an_image(model) if dense not in settled]))
    return orders


def _input_width(module: nn.Module) -> int | None:
    if isinstance(module, nn.Linear):
        return module.in_features
    if isinstance(module, nn.BatchNorm1d):
        return module.num_features
    return module.normalized_shape[-1] if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) else None


def _note_pixel_shuffles(model: nn.Module, orders: FeatureOrders) -> None:
    convolutions = [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]

    def with_several_channels(widths: Iterable[int], factor: int) -> list[int]:
        return [width for width in widths if width % factor**2 == 0 and width > factor**2]

    for module in model.modules():
        if isinstance(module, nn.PixelShuffle):
            orders.shuffled_widths.update(
                with_several_channels((each.out_channels for each in convolutions), module.upscale_factor)
            )
        elif isinstance(module, nn.PixelUnshuffle):
            orders.unshuffled_widths.update(
                with_several_channels((each.in_channels for each in convolutions), module.downscale_factor)
            )


def _may_make_an_image(model: nn.Module) -> list[nn.Linear]:
    """Returns the dense layers whose outputs no other takes, and which a convolution could take in several places."""
    counts = {module.in_channels for module in model.modules() if isinstance(module, CONVOLUTIONS)} - {1}
    dense = [module for module in model.modules() if isinstance(module, nn.Linear)]
    widths = {each.in_features for each in dense}
    return [
        each
        for each in dense
        if each.out_features not in widths
        and any(each.out_features % count == 0 and each.out_features >= 4 * count for count in counts)
    ]


def _may_take_an_image(model: nn.Module) -> list[nn.Linear]:
    """A dense layer as wide as another's output is taken to follow that one, if a third can follow the image."""
    convolutions = [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]
    channel_counts = {each.out_channels for each in convolutions} - {1}
    # A dense layer as wide as the channels that no convolution takes has a global pooling before it.
    last_counts = Counter(each.out_channels for each in convolutions) - Counter(
        each.in_channels for each in convolutions
    )
    dense = [module for module in model.modules() if isinstance(module, nn.Linear)]
    wide = [each for each in dense if any(each.in_features % channels == 0 for channels in channel_counts)]
    unexplained = [
        each
        for each in wide
        if not any(other.out_features == each.in_features and other is not each for other in dense)
    ]
    return [
        each
        for each in unexplained or wide
        if last_counts.keys() != {each.in_features}
        and any(each.in_features > channels and each.in_features % channels == 0 for channels in channel_counts)
    ]
