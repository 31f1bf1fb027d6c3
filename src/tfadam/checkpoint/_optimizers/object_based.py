"""Object-based checkpoints, which `tf.train.Checkpoint` and SavedModel write."""

from collections import defaultdict
from collections.abc import Iterable

from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._formats.tensorflow.object_graph import ROOT, VARIABLE_SUFFIX, ObjectGraph
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Hints, Inventory, SlotKeys, Topic
from tfadam.checkpoint._optimizers.keras import optimizer_config, optimizer_v2, slot_lists
from tfadam.checkpoint._optimizers.keras.optimizer_config import Compiled

_ATTRIBUTES_OF_OTHER_RULES = {"_u_product", "_average_gradients", "momentum_cache", "_m_cache", "rho"}
_POWERS = ("beta1_power", "beta2_power")
_LOSS_SCALE_ROLES = {
    "current_loss_scale": "scale",
    "dynamic_scale": "scale",
    "good_steps": "good_steps",
    "step_counter": "good_steps",
}


def find(source: Source, hints: Hints) -> Inventory:
    graph = source.object_graph
    optimizers = _optimizers(graph)
    slots = [slot for node in optimizers for slot in graph.slots(node)]
    inventory = Inventory(
        state={key for node in optimizers for key in _state_of(graph, node)},
        variable_of={slot.key: slot.variable for slot in slots},
        averages={slot.variable: slot.key for slot in slots if slot.name == "average"},
    )
    for node in graph.nodes():
        if "good_steps" in graph.variables(node):
            inventory |= Inventory(state=set(_loss_scale_in(graph, node).values()))
        if of_sonnet := _of_sonnet(graph, node):
            inventory |= of_sonnet

    wrapper_of = {child: node for node in optimizers for child in graph.children[node].values() if child != node}
    for node in optimizers:
        if any(child in optimizers and child != node for child in graph.children[node].values()):
            continue  # it is a wrapper
        wrappers = _wrappers(node, wrapper_of)
        own = _optimizer(source, node, wrappers, inventory.state, hints)
        inventory |= own
        for adam in own.optimizers:
            _add_wrappers(graph, adam, node, wrappers)
            if inventory.averages.keys() & adam.slots.keys():
                adam.lacks(Topic.AVERAGES)
    return inventory


def _optimizers(graph: ObjectGraph) -> list[int]:
    """Returns the nodes of all optimizers, wrappers too. A wrapper takes the counter from its inner optimizer."""

    def is_optimizer(node: int) -> bool:
        own = graph.variables(node).keys()
        is_keras_2_11_or_later = "_iterations" in own and "_variables" in graph.children[node]
        return bool(graph.slots(node)) or is_keras_2_11_or_later or {"iter", "decay"} <= own or set(_POWERS) <= own

    found = dict.fromkeys(filter(is_optimizer, graph.nodes()))
    for node in list(found):
        for child in graph.children[node].values():
            if {"decay", "learning_rate"} <= graph.variables(child).keys():
                found[child] = None
    return list(found)


def _state_of(graph: ObjectGraph, node: int) -> set[str]:
    """Returns the keys of an optimizer's own variables.

    Keras 3 can store the model's weights under `_trainable_variables`, and nowhere else.
    """
    keys = {slot.key for slot in graph.slots(node)}
    keys |= {*graph.variables(node).values(), *graph.members(node, "_variables")}
    return keys - set(graph.members(node, "_trainable_variables"))


def _loss_scale_in(graph: ObjectGraph, node: int) -> dict[str, str]:
    return {_LOSS_SCALE_ROLES[name]: key for name, key in graph.variables(node).items() if name in _LOSS_SCALE_ROLES}


def _of_sonnet(graph: ObjectGraph, node: int) -> Inventory | None:
    """Returns the state of a Sonnet optimizer, if the node is one.

    Sonnet's optimizers keep lists of variables, named SCOPE/LIST/VARIABLE after the weights that they follow.
    """
    if "_variables" in graph.children[node]:
        return None
    lists = {attribute: graph.members(node, attribute) for attribute in graph.children[node]}
    slots = [
        key
        for attribute, keys in lists.items()
        if keys and all(graph.is_full_name(graph.full_names[key].partition(f"/{attribute}/")[2]) for key in keys)
        for key in keys
    ]
    if not slots:
        return None
    name = f"sonnet/{graph.full_names[slots[0]].partition('/')[0]}"
    return Inventory(state={*slots, *graph.variables(node).values()}) | Inventory.of_another_rule(name)


def _wrappers(node: int, wrapper_of: dict[int, int]) -> list[int]:
    """Returns the optimizers around this one, from the innermost out."""
    wrappers: list[int] = []
    while node in wrapper_of and wrapper_of[node] not in wrappers:
        node = wrapper_of[node]
        wrappers.append(node)
    return wrappers


def _add_wrappers(graph: ObjectGraph, adam: AdamRecord, node: int, wrappers: list[int]) -> None:
    for each in (node, *wrappers):
        holder = graph.children[each].get("loss_scale", each)
        if loss_scale := _loss_scale_in(graph, holder):
            adam.loss_scale = loss_scale
            adam.lacks(Topic.LOSS_SCALE)
    for wrapper in wrappers:
        if "inner_optimizer" in graph.children[wrapper]:
            adam.lacks(Topic.LOSS_SCALE)
        else:
            scopes = [graph.full_names[slot.key].partition("/")[0] for slot in graph.slots(wrapper)]
            optimizer_config.add_wrapper(adam, scopes[0] if scopes else "unnamed")


def _class_name(graph: ObjectGraph, keys: Iterable[str]) -> str:
    """Returns the optimizer's class, if its variables' names tell it.

    An optimizer's variables are made in a scope of its name, unless a wrapper or the caller makes them.
    """
    for key in keys:
        for scope in graph.full_names[key].split("/")[:-1]:
            if classes.rule_of(scope) is not Rule.UNKNOWN:
                return scope
    return ""


def _optimizer(source: Source, node: int, wrappers: list[int], state_keys: set[str], hints: Hints) -> Inventory:
    graph = source.object_graph
    own = {name: key for name, key in graph.variables(node).items() if source.tensors[key].is_scalar}
    first_key = own.get("iter") or own.get("_iterations") or min(own.values(), default="")
    name = first_key.removesuffix(VARIABLE_SUFFIX).rpartition("/")[0] or "optimizer"
    slots: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in graph.slots(node):
        slots[slot.variable][slot.name] = slot.key

    is_the_models = graph.children[ROOT].get("optimizer") in (node, *wrappers)
    compiled = Compiled.of_model(source) if is_the_models else Compiled()
    if "_iterations" in own:
        return _of_keras(source, node, name, compiled, state_keys, hints)
    if set(_POWERS) <= own.keys():
        return _of_tensorflow_1(graph, name, own, slots)
    counters = [graph.variables(each)["iter"] for each in (node, *wrappers) if "iter" in graph.variables(each)]
    if counters:
        own["iter"] = counters[0]
    class_name = _class_name(graph, own.values())
    inventory = optimizer_v2.find(source, name, class_name, own, slots, compiled if compiled.config else None)
    for adam in inventory.optimizers:
        optimizer_config.add_decay_exclusions(adam, compiled, graph.full_names)
    return inventory


def _of_tensorflow_1(graph: ObjectGraph, name: str, own: dict[str, str], slots: dict[str, dict[str, str]]) -> Inventory:
    """Returns the inventory of a `tf.train` optimizer. Its slots' names end in its own."""
    families = {graph.full_names[key].rpartition("/")[2] for kinds in slots.values() for key in kinds.values()}
    others = [
        family for family in families if classes.rule_of(family) is Rule.OTHER and classes.plain(family) != "nadam"
    ]
    if others or own.keys() != set(_POWERS) or any(kinds.keys() != {"m", "v"} for kinds in slots.values()):
        return Inventory.of_another_rule(min(others, default=name))
    adam = AdamRecord(name, {"variant": "tf1"}, powers=[own[power] for power in _POWERS])
    adam.slots = {variable: SlotKeys(kinds["m"], kinds["v"]) for variable, kinds in slots.items()}
    for family in families:
        slot_lists.note_unrecorded_decay(adam, family)
    return Inventory(optimizers=[adam])


def _of_keras(
    source: Source, node: int, name: str, compiled: Compiled, state_keys: set[str], hints: Hints
) -> Inventory:
    """Returns the inventory of an optimizer of Keras 2.11 or later, which keeps all its variables in one list."""
    graph = source.object_graph
    own = graph.variables(node)
    listed = graph.members(node, "_variables")
    rows = slot_lists.named_rows({key: graph.full_names[key] for key in listed})
    class_name = compiled.class_name or _class_name(
        graph, [own["_iterations"], *listed[:2], *(row.moments.m for row in rows[:1])]
    )
    has_taken_no_step = len(listed) <= 2 and classes.rule_of(class_name) is Rule.ADAM
    is_other = classes.rule_of(class_name) is Rule.OTHER or _ATTRIBUTES_OF_OTHER_RULES & graph.children[node].keys()
    if is_other or not (rows or has_taken_no_step):
        return Inventory.of_another_rule(class_name or name)

    adam = optimizer_config.new_record(name, compiled, default_variant="keras")
    adam.counter = own["_iterations"]
    adam.step = source.count(adam.counter)
    if "_learning_rate" in own:
        adam.settings["learning_rate"] = source.number(own["_learning_rate"])
        adam.setting_keys["learning_rate"] = own["_learning_rate"]
    elif "learning_rate" not in adam.settings:
        adam.lacks(Topic.RATE, "The learning rate came from a schedule or a function, which is not stored.")
    if "_count_is_known" in own:
        slot_lists.add_own_clock(source, adam, listed)
        adam.assumed.append("variant")
    notes = []
    if any(row.accumulator for row in rows):
        adam.step = None
        notes.append(f"{name!r} accumulates gradients, so its counter is not the number of updates.")
    if not compiled.config:
        slot_lists.note_unrecorded_decay(adam, class_name)
    weight_names = {key: full_name for key, full_name in graph.full_names.items() if key not in state_keys}
    variables = slot_lists.variables_by_name(source, rows, weight_names, graph.members(node, "_trainable_variables"))
    inventory = Inventory(notes=notes) | slot_lists.assign(source, adam, rows, variables, hints)
    return inventory | Inventory.of_adam(adam, is_named_adam=classes.rule_of(class_name) is Rule.ADAM)
