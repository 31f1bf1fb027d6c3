"""Keras's `.h5`, where attributes give the order and the names of the tensors."""

import itertools
import posixpath
import re
from typing import NamedTuple

from tfadam._support import json_values
from tfadam.checkpoint._errors import damaged
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import untrained
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory, SlotKeys
from tfadam.checkpoint._optimizers.keras import optimizer_config, slot_lists, weight_order
from tfadam.checkpoint._optimizers.keras.optimizer_config import Compiled
from tfadam.checkpoint._optimizers.keras.slot_lists import VariableSlots
from tfadam.checkpoint._optimizers.keras.weight_order import LayerWeights

_GROUP = "optimizer_weights"
_COUNTER = re.compile(r"(.*/)?iter(ations?)?(_\d+)?(:0)?")
_OWN_CLOCK = re.compile(r".*/(beta[12]_power|count_is_known)")
_LOSS_SCALE_ROLES = {"dynamic_scale": "scale", "step_counter": "good_steps"}


class H5Weight(NamedTuple):
    key: str
    name: str  # as Keras called it
    layer: str  # of the outermost model


def h5_weights(source: Source) -> list[H5Weight]:
    """Returns the model's weights in Keras's order. A file from `save_weights` has its layers at the root."""
    root = "model_weights/" if "model_weights" in source.attributes else ""
    layers = [*_listed(source, root.removesuffix("/"), "layer_names"), "top_level_model_weights"]
    return [
        H5Weight(_listed_key(source, f"{root}{layer}", name), name, layer)
        for layer in layers
        for name in _listed(source, _key(root, layer), "weight_names")
    ]


def _key(group: str, name: str) -> str:
    """Returns where HDF5 puts a name in a group. It reads `//` as `/`, and a leading `/` as the root."""
    return "/".join(part for part in posixpath.join(group, name).split("/") if part not in ("", "."))


def _listed_key(source: Source, group: str, name: str) -> str:
    key = _key(group, name)
    if key not in source.tensors:
        raise damaged(source.path, f"it lists {key!r}, but lacks it")
    return key


def _listed(source: Source, group: str, attribute: str) -> list[str]:
    """Returns a list of names from a group's attributes. A long list is split over `name0`, `name1`, ..."""
    attributes = source.attributes.get(group, {})
    parts = (attribute, *(f"{attribute}{number}" for number in range(len(attributes))))
    return [str(name) for part in parts for name in json_values.as_list(attributes.get(part))]


def find(source: Source, hints: Hints) -> Inventory:
    compiled = Compiled.of_model(source)
    inventory = Inventory(
        state={key for key in source.tensors if key.startswith(f"{_GROUP}/")},
        groups={_GROUP},
        names_custom_optimizer=compiled.is_custom,
        keeps_averages=bool(compiled.config.get("use_ema")),
    )
    names = {_listed_key(source, _GROUP, name): name for name in _listed(source, _GROUP, "weight_names")}
    if not names:
        return inventory
    if compiled.rule is Rule.OTHER:
        return inventory | Inventory.of_another_rule(compiled.class_name)

    keras_version = source.keras_version
    adam = optimizer_config.new_record(_GROUP, compiled, default_variant="keras-legacy", keras_version=keras_version)
    counters = _add_clock(source, adam, names, compiled)
    for key in names:
        if role := _LOSS_SCALE_ROLES.get(key.rpartition("/")[2]):
            adam.loss_scale[role] = key
    weights = h5_weights(source)
    weight_names = {weight.key: weight.name for weight in weights}
    if rows := slot_lists.named_rows(names):
        is_bare = keras_version.startswith("3") and not any("/" in weight.name for weight in weights)
        paths = {weight.key: f"{weight.layer}/{weight.name}" for weight in weights} if is_bare else weight_names
        variables = slot_lists.variables_by_name(source, rows, paths)
        inventory |= slot_lists.assign(source, adam, rows, variables, hints)
    else:
        keys = [key for key in names if key not in counters]
        inventory |= _assign_by_position(source, adam, keys, compiled, weights, keras_version, hints)
    optimizer_config.add_decay_exclusions(adam, compiled, weight_names)
    return inventory | Inventory.of_adam(adam, is_named_adam=compiled.rule is Rule.ADAM)


def _add_clock(source: Source, adam: AdamRecord, names: dict[str, str], compiled: Compiled) -> list[str]:
    """Returns the keys of all counters."""
    counters = [key for key, name in names.items() if _COUNTER.fullmatch(name)]
    first = next(iter(names))
    if not counters and source.tensors[first].is_scalar:  # Keras 1 gives it no name
        counters = [first]
    if counters:
        adam.counter = counters[-1]  # under a loss scaler, the inner optimizer's comes last
        adam.step = source.count(adam.counter) // compiled.batches_per_step
    slot_lists.add_own_clock(source, adam, [key for key in names if _OWN_CLOCK.fullmatch(key)])
    return counters


def _assign_by_position(
    source: Source,
    adam: AdamRecord,
    keys: list[str],
    compiled: Compiled,
    weights: list[H5Weight],
    keras_version: str,
    hints: Hints,
) -> Inventory:
    rows = _anonymous_rows(source, keys, compiled)
    inventory = Inventory()
    if any(source.tensors[key].shape for key in keys) and not rows:
        inventory = Inventory.of_unknown_order(_GROUP, keys)
    trainable = [weight for weight in weights if not untrained.is_statistic(weight.name)]
    orders = [trainable, sorted(trainable, key=lambda weight: weight.name)]
    if optimizer_config.version_numbers(keras_version) < [2, 0, 7]:  # early versions sorted by name
        orders.reverse()
    model = source.keras_model
    frozen = {layer.name for _, layer in [((), model), *model.walk()] if layer.is_frozen}
    found = [weight_order.find(source, [_chain(each, frozen)], rows) for each in orders]
    order = next((each for each in found if each.is_possible), weight_order.WeightOrder(None, is_possible=False))
    if not keras_version and any(each.is_possible and each.variables != order.variables for each in found):
        order = order._replace(doubt="it follows the layers, but Keras before 2.0.7 followed the alphabet")
    inventory |= weight_order.assign(source, adam, rows, order, hints)
    if rows and "pairing" not in adam.assumed and not slot_lists.fits_the_hint(source, rows, hints):
        adam.assumed.append("pairing")
    return inventory


def _anonymous_rows(source: Source, keys: list[str], compiled: Compiled) -> list[VariableSlots]:
    """Returns all m, then all v; then, in versions that know AMSGrad, all vhat or placeholders for them."""
    for list_count in (3, 2) if "amsgrad" in compiled.config else (2, 3):
        count, remainder = divmod(len(keys), list_count)
        ms, vs, vhats = keys[:count], keys[count : 2 * count], keys[2 * count :]
        if remainder == 0 and source.shapes(ms) == source.shapes(vs):
            columns = [ms, vs, vhats] if compiled.config.get("amsgrad") and vhats else [ms, vs]
            return [VariableSlots(SlotKeys(*moments)) for moments in zip(*columns)]
    return []


def _chain(weights: list[H5Weight], frozen: set[str]) -> list[LayerWeights]:
    def innermost_layer(weight: H5Weight) -> tuple[str, str]:
        return weight.layer, weight.name.rpartition("/")[0]

    return [
        LayerWeights([weight.key for weight in members], is_flagged_frozen=bool(frozen & {layer, *scope.split("/")}))
        for (layer, scope), members in itertools.groupby(weights, innermost_layer)
    ]
