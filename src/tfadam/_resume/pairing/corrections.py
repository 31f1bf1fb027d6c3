"""The caller's `names` and `layouts`, which settle single entries."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from tfadam._model import StoredModel
from tfadam._model.weights import layouts
from tfadam._model.weights.groups import WeightGroup
from tfadam._model.weights.layouts import GivenLayout, Layout
from tfadam._resume.port import Port, PortLayer
from tfadam._resume.port.filling import Link, shape_at
from tfadam._state import Shape
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import VARIABLE_SUFFIX

Names: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
Layouts: TypeAlias = Mapping[str, GivenLayout]
_Group = TypeVar("_Group", bound=WeightGroup)


class NamedPair(NamedTuple):
    """The layers that one entry pairs. A bidirectional layer, an attention or a nested model has several."""

    stored: list[WeightGroup]
    in_port: list[PortLayer]

    @property
    def keys(self) -> list[str]:
        return [key for group in self.stored for key in group.tensor_names()]


@dataclass
class Corrections:
    tensors: dict[str, str] = field(default_factory=dict)  # from a key to a name in the port
    layers: list[NamedPair] = field(default_factory=list)
    skipped_keys: set[str] = field(default_factory=set)
    kept_names: set[str] = field(default_factory=set)  # parameters that keep their values
    layouts: dict[str, Layout] = field(default_factory=dict)  # by key or by name in the port
    strategies: dict[str, str] = field(default_factory=dict)  # "mod" or "div", as `layouts` is keyed
    mentioned: set[str] = field(default_factory=set)  # every entry of names, whether it is right or not
    problems: list[str] = field(default_factory=list)
    forget_bias: float | None = None

    @property
    def named_keys(self) -> set[str]:
        return {*self.tensors, *(key for pair in self.layers for key in pair.keys)}


def read(
    names: Names | None,
    given_layouts: Layouts | None,
    stored: StoredModel,
    port: Port,
    forget_bias: float | None = None,
) -> Corrections:
    if callable(names):
        names = {key: names(key) for group in stored.groups for key in group.tensor_names()}
    found = Corrections(mentioned={_whole_key(entry, stored) for entry in names or ()}, forget_bias=forget_bias)
    unknown_keys = []
    unknown_names = []
    for entry, given in (names or {}).items():
        key = _whole_key(entry, stored)
        name = None if given is None else port.aliases.get(given, given)
        if name is None:
            unknown_keys += [] if _skip(key, stored, port, found) else [key]
        elif key in stored.shapes and name in port.shapes:
            found.tensors[key] = name
        elif (groups := _stored_under(key, stored)) and (layers := _named_or_under(name, port.layers)):
            found.layers.append(NamedPair(groups, layers))
        elif key in stored.shapes or groups:
            unknown_names.append(name)
        else:
            unknown_keys.append(key)
    if unknown_keys:
        found.problems.append(f"the checkpoint has no {listed(unknown_keys, most=None)}")
    if unknown_names:
        found.problems.append(f"the model has no {listed(unknown_names, most=None)}")

    for entry, layout in (given_layouts or {}).items():
        key = _whole_key(entry, stored)
        key_or_name = key if key in stored.shapes else port.aliases.get(entry, entry)
        if isinstance(layout, str) and layout in ("mod", "div"):
            found.strategies[key_or_name] = layout
        else:
            found.layouts[key_or_name] = layouts.from_user(layout)
    return found


def _whole_key(entry: str, stored: StoredModel) -> str:
    """Returns the entry as a key. The suffix that every key of an object-based checkpoint has may be left out."""
    return entry + VARIABLE_SUFFIX if entry + VARIABLE_SUFFIX in stored.shapes else entry


def _is_under(name: str, scope: str) -> bool:
    return name == scope or name.startswith((f"{scope}/", f"{scope}."))


def _named_or_under(entry: str, groups: Sequence[_Group]) -> list[_Group]:
    return [each for each in groups if each.name == entry] or [each for each in groups if _is_under(each.name, entry)]


def _stored_under(entry: str, stored: StoredModel) -> list[WeightGroup]:
    """An entry may be as the keys have it, or as `inspect --model` shows it."""
    layers = [each for each in stored.layers if each.name == entry and each.weights]
    layers = layers or [each for each in stored.layers if _is_under(each.name, entry)]
    keys = {weight.key for layer in layers for weight in layer.weights.values()}
    return _named_or_under(entry, stored.groups) or [each for each in stored.groups if each.tensor_names()[0] in keys]


def _skip(entry: str, stored: StoredModel, port: Port, found: Corrections) -> bool:
    """Leaves out a tensor, a layer or a scope, of either side. Returns False if the entry names nothing."""
    name = port.aliases.get(entry, entry)
    groups = [each for each in stored.groups if _is_under(each.name, entry)] or _stored_under(entry, stored)
    if entry in stored.shapes:
        found.skipped_keys.add(entry)
    elif name in port.shapes:
        found.kept_names.add(name)
    elif groups:
        found.skipped_keys.update(key for group in groups for key in group.tensor_names())
    elif layers := [each for each in port.layers if _is_under(each.name, entry)]:
        found.kept_names.update(name for layer in layers for name in layer.tensor_names())
    else:
        return False
    return True


def direct_links(
    tensors: Mapping[str, str], corrections: Corrections, stored_shapes: Mapping[str, Shape], port: Port
) -> list[Link]:
    """Returns links for entries that no pair of layers explains.

    Several keys for one parameter fill its rows in turn.
    """
    named = set(tensors.values())
    usual: dict[str, list[Link]] = defaultdict(list)
    for layer in port.layers:
        is_named = not named.isdisjoint(layer.tensor_names())
        for role, parts in layer.with_flattens_followed().parts.items() if is_named else ():
            for part in parts:
                usual[part.name].append(
                    Link("", part.name, role, part.layout, part.where, part.doubt, part.reorders_features)
                )
    keys_by_name = defaultdict(list)
    for key, name in tensors.items():
        keys_by_name[name].append(key)

    links = []
    for name, keys in keys_by_name.items():
        template = usual[name][0] if usual[name] else Link("", name, role="", layout=layouts.AS_IS)
        if len(usual[name]) > 1 or (template.where and len(keys) > 1):
            template = template._replace(where=(), doubt="it packs several tensors" if len(keys) == 1 else "")
        first_row = 0
        for key in keys:
            link = with_given_layout(template._replace(key=key), corrections, keeps_place=False)
            if len(keys) > 1:
                rows = _rows_of(link, stored_shapes[key])
                link = link._replace(where=(slice(first_row, first_row + rows),))
                first_row += rows
            links.append(link)
        if len(keys) > 1 and (first_row,) != port.shapes[name][:1]:
            corrections.problems.append(f"several keys are mapped to {name!r}, and do not add up to it: {listed(keys)}")
    return links


def _rows_of(link: Link, shape: Shape) -> int:
    try:
        return link.layout.shape_of_result(shape)[0]
    except (ValueError, IndexError):
        return 0


def with_given_layout(link: Link, corrections: Corrections, keeps_place: bool) -> Link:
    """Returns the link under the caller's layout. With `keeps_place`, it goes on filling only its own rows."""
    is_named_otherwise = corrections.tensors.get(link.key, link.name) != link.name  # one key may fill several
    layout = (None if is_named_otherwise else corrections.layouts.get(link.key)) or corrections.layouts.get(link.name)
    if layout is None:
        return link
    return link._replace(layout=layout, where=link.where if keeps_place else (), doubt="", reorders_features=False)


def misfit(link: Link, stored_shapes: Mapping[str, Shape], port_shapes: Mapping[str, Shape]) -> str | None:
    """Returns why the link cannot be followed, if it cannot."""
    if link.doubt:
        return f"the layout from {link.key!r} to {link.name!r} cannot be told: {link.doubt}. Give it in layouts"
    shape = stored_shapes[link.key]
    try:
        result = link.layout.shape_of_result(shape)
    except (ValueError, IndexError) as error:
        return f"{link.key!r} does not fit {link.name!r}: its shape is {shape} ({error})"
    wanted = shape_at(port_shapes[link.name], link.where)
    if result != wanted:
        return f"{link.key!r} has shape {result} in the model's layout, but {link.name!r} has shape {wanted}"
    return None
