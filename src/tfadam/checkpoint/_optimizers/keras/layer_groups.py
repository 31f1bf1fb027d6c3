"""The layers of a `.keras` or `.weights.h5` file.

Their groups are named by class, and numbered in the model's order: `dense`, `conv2d`, `dense_1`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeAlias

from tfadam.checkpoint._formats.keras.keras_config import KerasLayer, LayerName
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import untrained
from tfadam.checkpoint._optimizers.keras.weight_order import Chain, LayerWeights

# The parts of Keras's own layers, in the order of their weights.
_SUBLAYERS = ("querydense", "keydense", "valuedense", "outputdense", "forwardlayer", "backwardlayer")


class PathPart(NamedTuple):
    """One part of a group's path: `dense_2` in a list of layers is ("dense", 2)."""

    name: str  # in lower case, without underscores
    number: int = 0


LayerPath: TypeAlias = tuple[PathPart, ...]
_LAYERS = PathPart("layers")


class Configured(NamedTuple):
    stage: int  # its place among all layers
    layer: KerasLayer


def variable_groups(tensor_keys: Mapping[str, object]) -> dict[str, list[str]]:
    """Returns the keys in each group of `vars`, in order."""
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for key in tensor_keys:
        if match := re.fullmatch(r"(?:(?P<group>.*)/)?vars/(?P<position>\d{1,9})", key):
            groups[match["group"] or ""][int(match["position"])] = key
    return {group: [keys[position] for position in sorted(keys)] for group, keys in groups.items()}


def _path_of(group: str) -> LayerPath:
    parts = re.split(r"[/\\]", group.replace("_layer_checkpoint_dependencies", "layers"))  # as older Keras wrote them
    path = []
    for parent, part in zip(["", *parts], parts):
        numbered = re.fullmatch(r"(.+)_(\d{1,9})", part) if parent == "layers" else None
        path.append(PathPart(_plain(numbered[1]), int(numbered[2])) if numbered else PathPart(_plain(part)))
    return tuple(path)


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _configured_layers(model: KerasLayer) -> dict[LayerPath, Configured]:
    """Returns the layers of the configuration, by the path that each has among the groups."""
    return {path: Configured(stage, layer) for stage, (path, layer) in enumerate(_walk(model, ()))}


def _walk(model: KerasLayer, parent: LayerPath) -> Iterator[tuple[LayerPath, KerasLayer]]:
    seen: Counter[str] = Counter()
    for layer in model.layers:
        name = _plain(layer.class_name.rpartition(">")[2])
        path = (*parent, _LAYERS, PathPart(name, seen[name]))
        seen[name] += 1
        yield path, layer
        yield from _walk(layer, (*path, PathPart("layer")) if layer.class_name == "TimeDistributed" else path)


def _holders(path: LayerPath, configured: Mapping[LayerPath, Configured]) -> list[Configured]:
    """Returns the configured layers that contain this path, from the outermost in."""
    return [configured[path[:depth]] for depth in range(len(path) + 1) if path[:depth] in configured]


def layer_names_of(groups: Iterable[str], model: KerasLayer) -> dict[str, LayerName]:
    """Returns, for each group, the name of the innermost configured layer that it belongs to."""
    configured = _configured_layers(model)
    return {group: tuple(each.layer.name for each in _holders(_path_of(group), configured)) for group in groups}


class Chains(NamedTuple):
    known: list[Chain]
    # In a layer of the user's own, the groups have the names of attributes, which tell no order.
    by_names: list[Chain]  # there, these have all layers of one shape in the order of their names


def chains(source: Source, groups: Mapping[str, list[str]]) -> Chains:
    return Chains(_chains(source, groups, orders_by_names=False), _chains(source, groups, orders_by_names=True))


def _in_natural_order(path: LayerPath) -> list[tuple[str, int, int]]:
    """Puts `dense10` after `dense9`."""
    stems = [re.fullmatch(r"(.*?)(\d{0,9})", step.name, re.DOTALL) for step in path]
    return [(stem[1], int(stem[2] or 0), step.number) for stem, step in zip(stems, path) if stem]


def _chains(source: Source, groups: Mapping[str, list[str]], orders_by_names: bool) -> list[Chain]:
    """Returns a chain for each class of layer."""
    configured = _configured_layers(source.keras_model)
    by_class: dict[Hashable, Chain] = defaultdict(list)
    keys_by_layer = _trainable_keys_by_layer(source, groups, configured)
    for path in sorted(keys_by_layer, key=_in_natural_order):
        keys = keys_by_layer[path]
        around = _holders(path, configured)
        is_frozen = bool(around) and around[-1].layer.is_frozen
        label: Hashable = tuple(step.name for step in path)
        if orders_by_names and around and not around[-1].layer.is_keras_own:
            label = (around[-1].stage, *source.shapes(keys))
        by_class[label].append(LayerWeights(keys, is_frozen, around[-1].stage if around else None))
    return [
        chain if all(layer.stage is not None for layer in chain) else [layer._replace(stage=None) for layer in chain]
        for chain in by_class.values()
    ]


def _trainable_keys_by_layer(
    source: Source, groups: Mapping[str, list[str]], configured: Mapping[LayerPath, Configured]
) -> dict[LayerPath, list[str]]:
    parts: dict[LayerPath, list[tuple[int, list[str]]]] = defaultdict(list)
    for group, all_keys in groups.items():
        path = _path_of(group)
        names = [step.name for step in path]
        keys = [key for key in all_keys if source.tensors[key].is_float]
        wrapped = configured[path[:-1]].layer.wrapped if path[:-1] in configured else None
        classes = [*names, _plain(wrapped.class_name)] if wrapped else names
        keys = keys[: len(keys) - untrained.untrained_at_the_end(classes, len(keys))]
        if not keys:
            continue
        depth = next((depth for depth, name in enumerate(names) if name in _SUBLAYERS), len(path))
        rank = _SUBLAYERS.index(names[depth]) if depth < len(path) else 0
        parts[path[:depth]].append((rank, keys))
    return {path: [key for _, keys in sorted(ranked) for key in keys] for path, ranked in parts.items()}
