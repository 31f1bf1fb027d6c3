"""A torch model as pairing sees it."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tfadam._backends.torch.tensors import is_distributed
from tfadam._model.weights.groups import ATTENTION_OUTPUT, Part
from tfadam._model.weights.order import Chained
from tfadam._resume.port import ForwardPass, NotRunError, Port, PortLayer
from tfadam._state import Array
from tfadam.torch._resume import containers, module_layers, unseen_features
from tfadam.torch._resume.host import Torch
from tfadam.torch._resume.passes import no_trace, tracing
from tfadam.torch._resume.passes.features import FeatureOrders
from tfadam.torch._resume.passes.tracing import FirstUse, Trace

_USUAL_LENGTH_BY_RANK = {1: 1024, 2: 224, 3: 32}  # of each axis of an image
_OUTPUT_PROJECTION = 3  # it runs after an attention's query, key and value


class Described(NamedTuple):
    port: Port
    tensors: dict[str, Tensor]  # each parameter and buffer once, under its name without wrappers


def tensors_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Returns each tensor under one name, and that name by every other.

    A head that is tied to an embedding takes its name.
    """
    named = [
        (".".join((*path, attribute)), tensor, isinstance(module, nn.Embedding))
        for path, module, _ in containers.modules_with_positions(model)
        for attribute, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    names: dict[int, str] = {}
    for name, tensor, _ in sorted(named, key=lambda each: not each[2]):
        names.setdefault(id(tensor), name)
    wrapped = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    aliases = {name: names[id(tensor)] for name, tensor in wrapped}
    aliases |= {name: names[id(tensor)] for name, tensor, _ in named}
    return {names[id(tensor)]: tensor for _, tensor, _ in named}, aliases


def describe(model: nn.Module, example: Any = None, needs_whole_example: bool = False) -> Described:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module.")
    is_sharded = any(map(is_distributed, model.parameters()))
    if is_sharded and example is not None:
        raise ValueError(
            "example cannot be run on a sharded model, whose weights are others during a pass. Leave it out, and use "
            "`match` on the model before it is sharded to check the port and to get names. Nothing was changed."
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        if example is None:
            raise ValueError("the model has lazy modules that have not run yet. Pass example, or call the model once.")
        no_trace.build_lazy_modules(containers.unwrapped(model), example)
    tensors, aliases = tensors_of(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    model = containers.unwrapped(model)
    weights = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    traced = None if example is None else _traced_example(model, weights, example, needs_whole_example)
    uses = traced.uses if traced else {}

    @functools.cache
    def with_flattens_followed() -> list[PortLayer]:
        if traced:
            return _layers_of(model, tensors, names, uses, traced.feature_orders)
        unseen = unseen_features.feature_orders(model, names)
        return _layers_of(
            model, tensors, names, uses, unseen if is_sharded else _with_doubts_settled(unseen, model, weights)
        )

    def parts_of(number: int) -> dict[str, list[Part]]:
        return with_flattens_followed()[number].parts

    layers = _layers_of(model, tensors, names, uses, FeatureOrders())
    for number, layer in enumerate(layers):
        layer.follow_flattens = functools.partial(parts_of, number)
    forward = traced.forward if traced else None
    if is_sharded:
        forward = NotRunError("it is sharded", "Check it with `match` before you shard it.")
    port = Port(
        layers=layers,
        shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
        aliases=aliases,
        host=Torch(model),
        forward=forward if isinstance(forward, ForwardPass) else None,
        not_run=forward if isinstance(forward, NotRunError) else None,
        trace=None if forward else functools.partial(_made_up_pass, model, weights),
        how_to_run="" if forward else "Pass example, so that the model can be run.",
        untrainable={name for name, tensor in tensors.items() if not tensor.requires_grad},
    )
    return Described(port, tensors)


def _traced_example(model: nn.Module, weights: Mapping[str, Tensor], example: Any, is_needed_whole: bool) -> Trace:
    try:
        return (tracing.trace if is_needed_whole else tracing.trace_a_few_samples)(model, weights, example)
    except NotRunError as failure:
        raise failure.on_the_example() from failure.__cause__


def _with_doubts_settled(unseen: FeatureOrders, model: nn.Module, weights: Mapping[str, Tensor]) -> FeatureOrders:
    """Runs the model on a usual input, if it takes one. Where it flattens does not depend on the size."""
    matrices = {name for name in unseen.unknown | unseen.unknown_outputs if name in weights and weights[name].ndim == 2}
    for array in _usual_inputs(model) if matrices else ():
        try:
            traced = _made_up_trace(model, weights, [array])
        except NotRunError:  # it was only a guess, so the doubts stay
            continue
        if not isinstance(traced.forward, ForwardPass) or not matrices <= traced.uses.keys():
            continue
        # `view(-1, n)` also takes an image of the wrong size, and makes more samples of it.
        if all(output.shape and output.shape[0] == len(array) for output in traced.forward.outputs):
            return traced.feature_orders
    return unseen


def _usual_inputs(model: nn.Module) -> Iterator[Array]:
    """Yields an image for the model's first convolution, a bare signal, and a sequence of ids."""
    for first in [module for module in model.modules() if isinstance(module, containers.CONVOLUTIONS)][:1]:
        rank = len(first.kernel_size)
        image = np.ones((2, first.in_channels, *[_USUAL_LENGTH_BY_RANK[rank]] * rank), np.float32)
        yield from (image, image[:, 0], np.ones((2, 16), np.int64))


def _made_up_pass(model: nn.Module, weights: Mapping[str, Tensor], arrays: list[Array]) -> ForwardPass:
    forward = _made_up_trace(model, weights, arrays).forward
    if isinstance(forward, NotRunError):
        raise forward
    return forward


def _made_up_trace(model: nn.Module, weights: Mapping[str, Tensor], arrays: list[Array]) -> Trace:
    like = next(iter(weights.values()))
    example = tuple(
        torch.tensor(each, dtype=like.dtype if each.dtype.kind == "f" else None, device=like.device).contiguous()
        for each in arrays
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return tracing.trace(model, weights, example)


def _layers_of(
    model: nn.Module,
    tensors: Mapping[str, Tensor],
    names: Mapping[int, str],
    uses: Mapping[str, FirstUse],
    orders: FeatureOrders,
) -> list[PortLayer]:
    layers: list[PortLayer] = []
    placed: set[str] = set()
    for path, module, position in containers.modules_with_positions(model):
        prefix = "".join(f"{name}." for name in path)
        held = {
            attribute: each
            for attribute, each in module_layers.held_by(module, names).items()
            if each.name.startswith(prefix) and each.name not in placed
        }
        found = module_layers.layers_of(module, held, orders)
        placed.update(name for layer in found.values() for name in layer.all_names())
        is_attention_output = path[-1:] == ("out_proj",) and bool(layers) and layers[-1].words == (*path[:-1], "value")
        for number, (part, layer) in enumerate(found.items()):
            _name(layer, (*path, part) if part else path)
            layer.words += (ATTENTION_OUTPUT,) if is_attention_output else ()
            step = Chained(number) if isinstance(module, nn.RNNBase) else number
            layer.position = (*position[:-1], _OUTPUT_PROJECTION) if is_attention_output else (*position, step)
        layers += found.values()
        for attribute, each in held.items():
            if each.name not in placed and isinstance(tensors[each.name], nn.Parameter):
                layer = module_layers.loose(each, module, uses.get(each.name), orders)
                _name(layer, (*path, attribute))
                layer.position = (*position, attribute)
                layers.append(layer)
                placed.add(each.name)
    return layers


def _name(layer: PortLayer, path: tuple[str, ...]) -> None:
    layer.name = ".".join(path) or layer.tensor_names()[0]
    layer.words = path
