"""The order of a model's trainable weights, which `.keras` and `.weights.h5` do not record.

Groups are named by class, and numbered in the model's order: `dense`, `conv2d`, `dense_1`. So the
layers of each class form a *chain* whose order is known; a configuration joins the chains into one.
The model's order is an interleaving of the chains that has the shapes of the optimizer's moments.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, TypeAlias

from tfadam.checkpoint._pairing.keras_common import shapes
from tfadam.checkpoint._stored import Source

Chain: TypeAlias = list[list[str]]  # layers, each as the keys of its trainable weights

_SUBLAYERS = ("query_dense", "key_dense", "value_dense", "output_dense", "forward_layer", "backward_layer")
_MOST_STATES = 200_000


def variable_groups(source: Source) -> dict[str, list[str]]:
    groups: dict[str, dict[int, str]] = defaultdict(dict)
    for key in source.tensors:
        if match := re.fullmatch(r"(?:(.*)/)?vars/(\d+)", key):
            groups[match[1] or ""][int(match[2])] = key
    return {group: [keys[index] for index in sorted(keys)] for group, keys in groups.items()}


def chains(source: Source, groups: dict[str, list[str]]) -> list[Chain]:
    layers: dict[tuple[Any, ...], list[tuple[int, list[str]]]] = defaultdict(list)
    for group, keys in groups.items():
        path = _path(group)
        names = [name for name, _ in path]
        keys = [key for key in keys if source.tensors[key].is_float]
        keys = keys[:-2] if names[-1].endswith("batchnormalization") else keys  # the moving statistics
        if not keys or names[-1] == "normalization" or any("metric" in name for name in names):
            continue
        known = [
            (depth, rank)
            for depth, name in enumerate(names)
            for rank, sublayer in enumerate(_SUBLAYERS)
            if name == _plain(sublayer)
        ]
        depth, rank = known[0] if known else (len(path), 0)
        layers[path[:depth]].append((rank, keys))
    units = {path: [key for _, keys in sorted(parts) for key in keys] for path, parts in layers.items()}

    places = dict(_configured(source.details.get("config", {}), ()))
    by_class = defaultdict(list)
    for path in sorted(units):
        holders = [path[:depth] for depth in range(len(path) + 1) if path[:depth] in places]
        if all(places[holder] for holder in holders):
            by_class[tuple(name for name, _ in path)].append((holders[-1] if holders else None, units[path]))
    listed = [item for chain in by_class.values() for item in chain]
    if all(holder for holder, _ in listed) and len(dict(listed)) == len(listed):
        held = dict(listed)
        return [[held[path] for path in places if path in held]]
    return [[keys for _, keys in chain] for chain in by_class.values()]


def _plain(name: str) -> str:
    return name.replace("_", "").lower()


def _path(group: str) -> tuple[tuple[str, int], ...]:
    """`layers/dense_2` as (("layers", 0), ("dense", 2)). Keras 2 on Windows wrote backslashes."""
    parts, path = re.split(r"[/\\]", group), []
    for parent, part in zip(["", *parts], parts):
        numbered = re.fullmatch(r"(.+)_(\d+)", part) if parent == "layers" else None
        path.append((_plain(numbered[1]), int(numbered[2])) if numbered else (_plain(part), 0))
    return tuple(path)


def _configured(model: dict[str, Any], parent: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], bool]]:
    """The path of each layer in the model's order, and whether it is trainable."""
    seen: Counter[str] = Counter()
    for layer in model.get("config", {}).get("layers", ()):
        name = _plain(layer["class_name"])
        path = (*parent, ("layers", 0), (name, seen[name]))
        seen[name] += 1
        yield path, layer["config"].get("trainable", True)
        yield from _configured(layer, path)


def orders(source: Source, chains: list[Chain], wanted: list[tuple[int, ...]]) -> list[list[str]]:
    """Up to two orders of weights with the `wanted` shapes. Layers may be left out, as frozen."""
    # For each number of weights placed: {how far each chain has got: the orders that lead there}.
    reached: list[dict[tuple[int, ...], list[list[str]]]] = [defaultdict(list) for _ in range(len(wanted) + 1)]
    reached[0][(0,) * len(chains)].append([])
    sizes = [[0, *itertools.accumulate(map(len, chain))] for chain in chains]
    spare, visits = sum(size[-1] for size in sizes) - len(wanted), 0
    for placed, states in enumerate(reached[:-1]):
        for progress, prefixes in states.items():
            skipped = sum(size[index] for size, index in zip(sizes, progress)) - placed
            for which, (chain, start) in enumerate(zip(chains, progress)):
                for index in range(start, len(chain)):
                    if skipped + sizes[which][index] - sizes[which][start] > spare:
                        break
                    if (visits := visits + 1) > _MOST_STATES:
                        return []
                    keys = chain[index]
                    if shapes(source, keys) == wanted[placed : placed + len(keys)]:
                        found = reached[placed + len(keys)][(*progress[:which], index + 1, *progress[which + 1 :])]
                        found[:] = (found + [prefix + keys for prefix in prefixes])[:2]
    return [order for found in reached[-1].values() for order in found][:2]
