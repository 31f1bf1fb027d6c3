"""A torch model as the matching sees it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from tfadam._resume.layers import Layer, Model
from tfadam._resume.order import Position
from tfadam.torch import _layers, _structure, _tracing
from tfadam.torch._host import Torch
from tfadam.torch._tracing import Use

_OUTPUT_PROJECTION = 3  # it runs after an attention's query, key and value


class Described(NamedTuple):
    model: Model
    tensors: dict[str, Tensor]  # each parameter and buffer once, under its name without wrappers


def tensors_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Each tensor under one name, and that name by every other. A head that is tied to an embedding takes its name."""
    named = [
        (".".join((*path, attribute)), tensor, isinstance(module, nn.Embedding))
        for path, module, _ in _structure.modules_with_positions(model)
        for attribute, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
    ]
    names: dict[int, str] = {}
    for name, tensor, _ in sorted(named, key=lambda each: not each[2]):
        names.setdefault(id(tensor), name)
    wrapped = (*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False))
    aliases = {name: names[id(tensor)] for name, tensor in wrapped}
    aliases |= {name: names[id(tensor)] for name, tensor, _ in named}
    return {names[id(tensor)]: tensor for _, tensor, _ in named}, aliases


def describe(model: nn.Module, example: Any = None) -> Described:
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}, but must be a torch.nn.Module.")
    if any(map(nn.parameter.is_lazy, model.parameters())):
        if example is None:
            raise ValueError("the model has lazy modules that have not run yet. Pass example, or call the model once.")
        _tracing.build_lazy_modules(_structure.unwrapped(model), example)
    tensors, aliases = tensors_of(model)
    names = {id(tensor): name for name, tensor in tensors.items()}
    model = _structure.unwrapped(model)
    if example is None:
        uses, orders = None, _structure.feature_orders(model, names)
    else:
        traced = {
            name: t for name, t in tensors.items() if isinstance(t, nn.Parameter) or name.endswith("running_mean")
        }
        uses, orders = _tracing.trace(model, traced, example)

    layers: list[Layer] = []
    placed: set[str] = set()
    for path, module, position in _structure.modules_with_positions(model):
        prefix = "".join(f"{name}." for name in path)
        held = {
            attribute: each
            for attribute, each in _layers.held_by(module, names).items()
            if each.name.startswith(prefix) and each.name not in placed
        }
        found = _layers.layers_of(module, held, orders)
        placed.update(name for layer in found.values() for name in (*layer.tensor_names(), layer.second_bias or ""))
        is_attention_output = path[-1:] == ("out_proj",) and bool(layers) and layers[-1].words == (*path[:-1], "value")
        for number, (part, layer) in enumerate(found.items()):
            _name(layer, (*path, part) if part else path)
            if is_attention_output:
                _place(layer, position[:-1], _OUTPUT_PROJECTION, uses)
            else:
                _place(layer, position, number, uses)
        layers += found.values()
        for attribute, each in held.items():
            if each.name not in placed and isinstance(tensors[each.name], nn.Parameter):
                layers.append(_layers.loose(each, module, uses.get(each.name) if uses else None, orders))
                _name(layers[-1], (*path, attribute))
                _place(layers[-1], (*position, attribute), 0, uses)
                placed.add(each.name)
    if uses:
        _add_feeders(layers, uses)
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    advice = "With example, the order of the calls may settle it. " if example is None else ""
    untrainable = {name for name, tensor in tensors.items() if not tensor.requires_grad}
    in_eval = {names[id(norm.running_mean)] for norm in _norms_kept_in_eval(model)}
    for layer in layers:
        layer.traits["stops_when_frozen"] = not in_eval.isdisjoint(layer.tensor_names())
    return Described(Model(layers, shapes, aliases, Torch(model), advice, untrainable), tensors)


def _norms_kept_in_eval(model: nn.Module) -> list[nn.Module]:
    """Returns the batch norms that are in eval() while the model trains, or that `train` leaves there."""
    norms = [module for module in model.modules() if getattr(module, "running_mean", None) is not None]
    modes = {module: module.training for module in model.modules()}
    kept = [norm for norm in norms if model.training and not norm.training]
    if norms:
        model.train()
        kept += [norm for norm in norms if not norm.training]
    for module, was_training in modes.items():
        module.training = was_training
    return kept


def _name(layer: Layer, path: tuple[str, ...]) -> None:
    layer.name = ".".join(path) or layer.tensor_names()[0]
    layer.words = path


def _place(layer: Layer, position: Position, number: int, uses: Mapping[str, Use] | None) -> None:
    """`number` orders the layers of one module, which may all run in one operation."""
    if uses is None:
        layer.positions = ((*position, number),)
        layer.mirrored_position = layer.positions[0] if all(type(step) is int for step in position) else None
        return
    own = [uses[name] for name in layer.tensor_names() if name in uses]
    if not own:
        return
    first = min(own, key=lambda use: use.call_rank)
    layer.positions = ((first.call_rank, number),)
    if first.graph_rank is not None and first.mirrored_rank is not None:
        layer.positions += ((first.graph_rank, number),)
        layer.mirrored_position = (first.mirrored_rank, number)


def _add_feeders(layers: list[Layer], uses: Mapping[str, Use]) -> None:
    holder = {name: layer for layer in layers for name in (*layer.tensor_names(), layer.second_bias)}
    for layer in layers:
        follows = next((uses[name].follows for name in layer.tensor_names() if name in uses), None)
        layer.follows = holder.get(follows) if isinstance(follows, str) else follows
