"""The orders of features in a model that has not been run.

A `Sequential` of torch's own modules can be followed. Any other layer that may border on an image is in doubt.
"""

import math
from collections.abc import Iterable, Mapping

from torch import nn

from tfadam._model.weights.layouts import positions_when_channels_first
from tfadam.torch._resume.containers import CONVOLUTIONS, is_chain, unwrapped
from tfadam.torch._resume.passes.features import FeatureOrders


def feature_orders(model: nn.Module, names: Mapping[int, str]) -> FeatureOrders:
    """Returns the orders that the chains force, and the doubts. `names` has each tensor's name by its identity."""
    chains = _Chains(names)
    for module in filter(is_chain, model.modules()):
        chains.follow(module, ends_the_model=module is model)

    orders = chains.orders
    convolutions = [module for module in model.modules() if isinstance(module, CONVOLUTIONS)]
    channels_in = {each.in_channels for each in convolutions}
    channels_out = {each.out_channels for each in convolutions}
    for module in model.modules():
        if isinstance(module, nn.Linear):
            if module not in chains.with_known_inputs and _may_be_an_image(module.in_features, channels_out):
                orders.unknown.update(chains.names_in([module]))
            if module not in chains.with_known_outputs and _may_be_an_image(module.out_features, channels_in):
                orders.unknown_outputs.update(chains.names_in([module]))
        elif isinstance(module, nn.PixelShuffle):
            orders.shuffled_widths |= {n for n in channels_out if _may_be_an_image(n, [module.upscale_factor**2])}
        elif isinstance(module, nn.PixelUnshuffle):
            orders.unshuffled_widths |= {n for n in channels_in if _may_be_an_image(n, [module.downscale_factor**2])}
    return orders


def _may_be_an_image(width: int, factors: Iterable[int]) -> bool:
    """Returns whether the width splits into several channels in several places, with one of these as either count."""
    return any(1 < factor < width and width % factor == 0 for factor in factors)


class _Chains:
    """What following the chains has shown so far."""

    def __init__(self, names: Mapping[int, str]) -> None:
        self._names = names
        self.orders = FeatureOrders()
        self.with_known_inputs: set[nn.Module] = set()
        self.with_known_outputs: set[nn.Module] = set()

    def names_in(self, modules: Iterable[nn.Module]) -> list[str]:
        tensors = [each for module in modules for each in (*module.parameters(), *module.buffers())]
        return [self._names[id(tensor)] for tensor in tensors if id(tensor) in self._names]

    def follow(self, chain: nn.Module, ends_the_model: bool) -> None:
        channels = None  # of the latest image; 1 after a dense layer; None if unknown
        is_flat = False
        since_dense: list[nn.Module] = []  # the latest dense layer, and the norms after it
        for module in _leaves(chain):
            if not type(module).__module__.startswith("torch.nn"):
                channels, is_flat, since_dense = None, False, []
            elif isinstance(module, CONVOLUTIONS):
                channels, is_flat, since_dense = module.out_channels, False, []
            elif isinstance(module, nn.Flatten):
                is_flat = True
            elif isinstance(module, nn.Unflatten) and since_dense and len(module.unflattened_size) > 1:
                self._note_unflatten(since_dense, [int(size) for size in module.unflattened_size])
            elif width := _input_width(module):
                if is_flat:
                    self._note_flatten(module, width, channels)
                if isinstance(module, nn.Linear):
                    if channels is not None:
                        self.with_known_inputs.add(module)
                    self.with_known_outputs.update(since_dense)
                    channels, is_flat, since_dense = 1, False, [module]
                elif since_dense:
                    since_dense.append(module)
        if ends_the_model:
            self.with_known_outputs.update(since_dense)

    def _note_flatten(self, module: nn.Module, width: int, channels: int | None) -> None:
        if channels is None:
            if width % 3 == 0 and math.isqrt(width // 3) ** 2 == width // 3 > 1:  # it may take a colour image
                self.orders.unknown.update(self.names_in([module]))
        elif _may_be_an_image(width, [channels]):
            positions = positions_when_channels_first(channels, width // channels)
            self.orders.of_inputs |= dict.fromkeys(self.names_in([module]), positions)

    def _note_unflatten(self, modules: list[nn.Module], sizes: list[int]) -> None:
        channels, *space = sizes
        positions = positions_when_channels_first(channels, math.prod(space))
        self.orders.of_outputs |= dict.fromkeys(self.names_in(modules), positions)
        self.with_known_outputs.update(modules)


def _leaves(module: nn.Module) -> list[nn.Module]:
    """Returns the modules of a chain, in the order in which they run."""
    module = unwrapped(module)
    if isinstance(module, nn.Sequential) and is_chain(module):
        return [leaf for child in module for leaf in _leaves(child)]
    return [module]


def _input_width(module: nn.Module) -> int | None:
    if isinstance(module, nn.Linear):
        return module.in_features
    if isinstance(module, nn.BatchNorm1d):
        return module.num_features
    return module.normalized_shape[-1] if isinstance(module, (nn.LayerNorm, nn.RMSNorm)) else None
