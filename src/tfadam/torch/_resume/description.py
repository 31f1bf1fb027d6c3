"""A torch model as the matching sees it."""

import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tfadam._backends.torch.tensors import is_distributed
from tfadam._resume import ATTENTION_OUTPUT, Chained, ForwardPass, Layer, Model, NotRunError
from tfadam._state import Array
from tfadam.torch._resume import containers, module_layers, tracing, trial, unseen_features
from tfadam.torch._resume.features import FeatureOrders
from tfadam.torch._resume.host import Torch
from tfadam.torch._resume.tracing import Trace

_USUAL_LENGTH_BY_RANK = {1: 1024, 2: 224, 3: 32}  # of each axis of an image
_OUTPUT_PROJECTION = 3  # it runs after an attention's query, key and value


class Described(NamedTuple):
    model: Model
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
        trial.build_lazy_modules(containers.unwrapped(model), example)
    tensors, aliases = tensors_of(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    model = containers.unwrapped(model)
    weights = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    if example is None:
        without_a_pass = (
            NotRunError("it is sharded", "Check it with `match` before you shard it.") if is_sharded else None
        )
        traced = Trace(without_a_pass, {}, unseen_features.feature_orders(model, names))
        if not is_sharded:
            traced = _with_doubts_settled(traced, model, weights)
    else:
        try:
            traced = (tracing.trace if needs_whole_example else tracing.trace_a_few_samples)(model, weights, example)
        except NotRunError as failure:
            raise failure.on_the_example() from failure.__cause__
    layers = _layers_of(model, tensors, names, traced)
    in_eval = {names[id(norm.running_mean)] for norm in _norms_kept_in_eval(model)}
    for layer in layers:
        layer.traits["stops_when_frozen"] = not in_eval.isdisjoint(layer.tensor_names())
    described = Model(
        layers=layers,
        shapes={name: tuple(tensor.shape) for name, tensor in tensors.items()},
        aliases=aliases,
        host=Torch(model),
        forward=traced.forward if isinstance(traced.forward, ForwardPass) else None,
        not_run=traced.forward if isinstance(traced.forward, NotRunError) else None,
        trace=None if example is not None or is_sharded else functools.partial(_made_up_pass, model, weights),
        how_to_run="Pass example, so that the model can be run." if example is None and not is_sharded else "",
        untrainable={name for name, tensor in tensors.items() if not tensor.requires_grad},
    )
    return Described(described, tensors)


def _with_doubts_settled(unseen: Trace, model: nn.Module, weights: Mapping[str, Tensor]) -> Trace:
    """Runs the model on a usual input, if it takes one. Where it flattens does not depend on the size."""
    doubts = unseen.feature_orders.unknown | unseen.feature_orders.unknown_outputs
    matrices = {name for name in doubts if name in weights and weights[name].ndim == 2}
    for array in _usual_inputs(model) if matrices else ():
        try:
            traced = _made_up_trace(model, weights, [array])
        except NotRunError:  # it was only a guess, so the doubts stay
            continue
        if not isinstance(traced.forward, ForwardPass) or not matrices <= traced.uses.keys():
            continue
        # `view(-1, n)` also takes an image of the wrong size, and makes more samples of it.
        if all(output.shape and output.shape[0] == len(array) for output in traced.forward.outputs):
            return traced._replace(forward=None)
    return unseen


def _usual_inputs(model: nn.Module) -> Iterator[Array]:
    """Yields an image for the model's first convolution, a bare signal, and a sequence of ids."""
    for first in [module for module in model.modules() if isinstance(module, containers.CONVOLUTIONS)][:1]:
        rank = len(first.kernel_size)
        image = np.ones((2, first.in_channels, *[_USUAL_LENGTH_BY_RANK[rank]] * rank), np.float32)
        yield from (image, image[:, 0], np.ones((2, 16), np.int64))


def _made_up_pass(model: nn.Module, weights: Mapping[str, Tensor], arrays: list[Array]) -> ForwardPass:
    forward = _made_up_trace(model, weights, arrays).forward
    assert forward is not None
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


def _layers_of(model: nn.Module, tensors: Mapping[str, Tensor], names: Mapping[int, str], traced: Trace) -> list[Layer]:
    layers: list[Layer] = []
    placed: set[str] = set()
    for path, module, position in containers.modules_with_positions(model):
        prefix = "".join(f"{name}." for name in path)
        held = {
            attribute: each
            for attribute, each in module_layers.held_by(module, names).items()
            if each.name.startswith(prefix) and each.name not in placed
        }
        found = module_layers.layers_of(module, held, traced.feature_orders)
        plain = module_layers.layers_of(module, held, FeatureOrders())
        placed.update(name for layer in found.values() for name in (*layer.tensor_names(), layer.second_bias or ""))
        is_attention_output = path[-1:] == ("out_proj",) and bool(layers) and layers[-1].words == (*path[:-1], "value")
        for number, (part, layer) in enumerate(found.items()):
            _name(layer, (*path, part) if part else path)
            layer.words += (ATTENTION_OUTPUT,) if is_attention_output else ()
            layer.plain_parts = plain[part].parts
            step = Chained(number) if isinstance(module, nn.RNNBase) else number
            layer.position = (*position[:-1], _OUTPUT_PROJECTION) if is_attention_output else (*position, step)
        layers += found.values()
        for attribute, each in held.items():
            if each.name not in placed and isinstance(tensors[each.name], nn.Parameter):
                use = traced.uses.get(each.name)
                layer = module_layers.loose(each, module, use, traced.feature_orders)
                layer.plain_parts = module_layers.loose(each, module, use, FeatureOrders()).parts
                _name(layer, (*path, attribute))
                layer.position = (*position, attribute)
                layers.append(layer)
                placed.add(each.name)
    return layers


def _norms_kept_in_eval(model: nn.Module) -> list[nn.Module]:
    """Returns the batch norms that are in eval() while the model trains, or that `train` leaves there."""
    norms = [module for module in model.modules() if getattr(module, "running_mean", None) is not None]
    kept = [norm for norm in norms if model.training and not norm.training]
    if norms:
        with trial.leaving_no_trace(model):
            model.train()
            kept += [norm for norm in norms if not norm.training]
    return kept


def _name(layer: Layer, path: tuple[str, ...]) -> None:
    layer.name = ".".join(path) or layer.tensor_names()[0]
    layer.words = path
