"""The caller's `names` and `layouts`, which settle single entries."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tfadam._resume import layouts
from tfadam._resume.layers import Layer, Model
from tfadam._resume.layouts import GivenLayout, Layout
from tfadam._resume.links import Link, shape_at
from tfadam._state import Shape
from tfadam._support.messages import listed
from tfadam.checkpoint._for_resuming import VARIABLE_SUFFIX

Names: TypeAlias = Mapping[str, str | None] | Callable[[str], str | None]
Layouts: TypeAlias = Mapping[str, GivenLayout]


class Corrections(NamedTuple):
    tensors: dict[str, str]  # from a key to a name in the model
    layers: dict[Layer, Layer]
    skipped_keys: set[str]
    kept_names: set[str]  # parameters that keep their values
    layouts: dict[str, Layout]  # by key or by name in the model
    mentioned: set[str]  # every entry of names, whether it is right or not
    problems: list[str]
    strategies: dict[str, str]  # "mod" or "div", as `layouts` is keyed
    forget_bias: float | None


def read(
    names: Names | None,
    given_layouts: Layouts | None,
    stored: Sequence[Layer],
    stored_shapes: Mapping[str, Shape],
    model: Model,
    forget_bias: float | None = None,
) -> Corrections:
    if callable(names):
        names = {key: names(key) for layer in stored for key in layer.tensor_names()}
    found = Corrections(
        tensors={},
        layers={},
        skipped_keys=set(),
        kept_names=set(),
        layouts={},
        mentioned={_whole_key(entry, stored_shapes) for entry in names or ()},
        problems=[],
        strategies={},
        forget_bias=forget_bias,
    )
    stored_layers = {layer.name: layer for layer in stored}
    model_layers = {layer.name: layer for layer in model.layers}
    unknown_keys = []
    unknown_names = []
    for entry, given in (names or {}).items():
        key = _whole_key(entry, stored_shapes)
        name = None if given is None else model.aliases.get(given, given)
        if name is None:
            if not _skip(key, stored, stored_shapes, model, found):
                unknown_keys.append(key)
        elif key in stored_shapes and name in model.shapes:
            found.tensors[key] = name
        elif key in stored_layers and name in model_layers:
            found.layers[stored_layers[key]] = model_layers[name]
        elif key in stored_shapes or key in stored_layers:
            unknown_names.append(name)
        else:
            unknown_keys.append(key)
    if unknown_keys:
        found.problems.append(f"the checkpoint has no {listed(unknown_keys, most=None)}")
    if unknown_names:
        found.problems.append(f"the model has no {listed(unknown_names, most=None)}")

    for entry, layout in (given_layouts or {}).items():
        key = _whole_key(entry, stored_shapes)
        key_or_name = key if key in stored_shapes else model.aliases.get(entry, entry)
        if isinstance(layout, str) and layout in ("mod", "div"):
            found.strategies[key_or_name] = layout
        else:
            found.layouts[key_or_name] = layouts.from_user(layout)
    return found


def _whole_key(entry: str, stored_shapes: Mapping[str, Shape]) -> str:
    """Returns the entry as a key. The suffix that every key of an object-based checkpoint has may be left out."""
    return entry + VARIABLE_SUFFIX if entry + VARIABLE_SUFFIX in stored_shapes else entry


def _skip(
    entry: str, stored: Sequence[Layer], stored_shapes: Mapping[str, Shape], model: Model, found: Corrections
) -> bool:
    """Leaves out a tensor, a layer or a scope, of either side. Returns False if the entry names nothing."""

    def tensors_under(layers: Sequence[Layer]) -> list[str]:
        within = [layer for layer in layers if layer.name == entry or layer.name.startswith((f"{entry}/", f"{entry}."))]
        return [name for layer in within for name in layer.tensor_names()]

    name = model.aliases.get(entry, entry)
    if entry in stored_shapes:
        found.skipped_keys.add(entry)
    elif name in model.shapes:
        found.kept_names.add(name)
    elif keys := tensors_under(stored):
        found.skipped_keys.update(keys)
    elif names := tensors_under(model.layers):
        found.kept_names.update(names)
    else:
        return False
    return True


def direct_links(
    tensors: Mapping[str, str], corrections: Corrections, stored_shapes: Mapping[str, Shape], model: Model
) -> list[Link]:
    """Returns links for entries that no pair of layers explains.

    Several keys for one parameter fill its rows in turn.
    """
    usual: dict[str, list[Link]] = defaultdict(list)
    for layer in model.layers:
        for role, parts in layer.parts.items():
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
        if len(keys) > 1 and (first_row,) != model.shapes[name][:1]:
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


def misfit(link: Link, stored_shapes: Mapping[str, Shape], model_shapes: Mapping[str, Shape]) -> str | None:
    """Returns why the link cannot be followed, if it cannot."""
    if link.doubt:
        return f"the layout from {link.key!r} to {link.name!r} cannot be told: {link.doubt}. Give it in layouts"
    shape = stored_shapes[link.key]
    try:
        result = link.layout.shape_of_result(shape)
    except (ValueError, IndexError) as error:
        return f"{link.key!r} does not fit {link.name!r}: its shape is {shape} ({error})"
    wanted = shape_at(model_shapes[link.name], link.where)
    if result != wanted:
        return f"{link.key!r} has shape {result} in the model's layout, but {link.name!r} has shape {wanted}"
    return None
