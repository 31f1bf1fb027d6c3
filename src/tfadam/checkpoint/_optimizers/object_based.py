"""Object-based checkpoints, which `tf.train.Checkpoint` and SavedModel write."""

from collections import defaultdict
from collections.abc import Iterable

from tfadam.checkpoint._formats import bundle
from tfadam.checkpoint._formats.object_graph import ROOT, VARIABLE_SUFFIX, ObjectGraph
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._optimizers import classes
from tfadam.checkpoint._optimizers.classes import Rule
from tfadam.checkpoint._optimizers.inventory import Findings, Found, Hints, SlotKeys, Topic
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


def graph_of(source: Source) -> ObjectGraph:
    return ObjectGraph(source.tensors[bundle.OBJECT_GRAPH], source.tensors, source.path)


def find(source: Source, hints: Hints) -> Findings:
    graph = graph_of(source)
    findings = Findings()
    optimizers = _optimizers(graph)
    for node in optimizers:
        findings.state |= _state_of(graph, node)
        for slot in graph.slots(node):
            findings.variable_of[slot.key] = slot.variable
            if slot.name == "average":
                findings.averages[slot.variable] = slot.key
    for node in graph.nodes():
        if "good_steps" in graph.variables(node):
            findings.state.update(_loss_scale_in(graph, node).values())
        _add_if_sonnet(graph, node, findings)

    wrapper_of = {child: node for node in optimizers for child in graph.children[node].values() if child != node}
    for node in optimizers:
        if not any(child in optimizers and child != node for child in graph.children[node].values()):
            wrappers = _wrappers(node, wrapper_of)
            if found := _add_if_adam(source, graph, node, wrappers, findings, hints):
                _add_wrappers(graph, found, node, wrappers, findings)
    return findings


def _optimizers(graph: ObjectGraph) -> list[int]:
    """Also those that wrap another. A wrapper takes the counter, and leaves its inner optimizer without one."""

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
    """Keras 3 can store the model's weights under `_trainable_variables`, and nowhere else."""
    keys = {slot.key for slot in graph.slots(node)}
    keys |= {*graph.variables(node).values(), *graph.members(node, "_variables")}
    return keys - set(graph.members(node, "_trainable_variables"))


def _loss_scale_in(graph: ObjectGraph, node: int) -> dict[str, str]:
    return {_LOSS_SCALE_ROLES[name]: key for name, key in graph.variables(node).items() if name in _LOSS_SCALE_ROLES}


def _add_if_sonnet(graph: ObjectGraph, node: int, findings: Findings) -> None:
    """Sonnet's optimizers keep lists of variables, named SCOPE/LIST/VARIABLE after the weights that they follow."""
    if "_variables" in graph.children[node]:
        return
    lists = {attribute: graph.members(node, attribute) for attribute in graph.children[node]}
    slots = [
        key
        for attribute, keys in lists.items()
        if keys and all(graph.is_full_name(graph.full_names[key].partition(f"/{attribute}/")[2]) for key in keys)
        for key in keys
    ]
    if slots:
        findings.state.update(slots, graph.variables(node).values())
        findings.not_adam(f"sonnet/{graph.full_names[slots[0]].partition('/')[0]}")


def _wrappers(node: int, wrapper_of: dict[int, int]) -> list[int]:
    """From the innermost out."""
    wrappers: list[int] = []
    while node in wrapper_of and wrapper_of[node] not in wrappers:
        node = wrapper_of[node]
        wrappers.append(node)
    return wrappers


def _add_wrappers(graph: ObjectGraph, found: Found, node: int, wrappers: list[int], findings: Findings) -> None:
    for each in (node, *wrappers):
        holder = graph.children[each].get("loss_scale", each)
        if loss_scale := _loss_scale_in(graph, holder):
            found.loss_scale = loss_scale
            found.lacks(Topic.LOSS_SCALE)
    for wrapper in wrappers:
        if "inner_optimizer" in graph.children[wrapper]:
            found.lacks(Topic.LOSS_SCALE)
        else:
            scopes = [graph.full_names[slot.key].partition("/")[0] for slot in graph.slots(wrapper)]
            optimizer_config.add_wrapper(found, scopes[0] if scopes else "unnamed")
    if findings.averages.keys() & found.slots.keys():
        found.lacks(Topic.AVERAGES)


def _class_name(graph: ObjectGraph, keys: Iterable[str]) -> str:
    """An optimizer's variables are made in a scope of its name, unless a wrapper or the caller makes them."""
    for key in keys:
        for scope in graph.full_names[key].split("/")[:-1]:
            if classes.rule_of(scope) is not Rule.UNKNOWN:
                return scope
    return ""


def _add_if_adam(
    source: Source, graph: ObjectGraph, node: int, wrappers: list[int], findings: Findings, hints: Hints
) -> Found | None:
    own = {name: key for name, key in graph.variables(node).items() if source.tensors[key].is_scalar}
    first_key = own.get("iter") or own.get("_iterations") or min(own.values(), default="")
    name = first_key.removesuffix(VARIABLE_SUFFIX).rpartition("/")[0] or "optimizer"
    slots: dict[str, dict[str, str]] = defaultdict(dict)
    for slot in graph.slots(node):
        slots[slot.variable][slot.name] = slot.key

    is_the_models = graph.children[ROOT].get("optimizer") in (node, *wrappers)
    compiled = Compiled.of_model(source) if is_the_models else Compiled()
    if "_iterations" in own:
        return _add_keras(source, graph, node, name, compiled, findings, hints)
    if set(_POWERS) <= own.keys():
        return _add_tensorflow_1(graph, name, own, slots, findings)
    counters = [graph.variables(each)["iter"] for each in (node, *wrappers) if "iter" in graph.variables(each)]
    if counters:
        own["iter"] = counters[0]
    class_name = _class_name(graph, own.values())
    found = optimizer_v2.adam(source, findings, name, class_name, own, slots, compiled if compiled.config else None)
    if found:
        optimizer_config.add_decay_exclusions(found, compiled, graph.full_names)
    return found


def _add_tensorflow_1(
    graph: ObjectGraph, name: str, own: dict[str, str], slots: dict[str, dict[str, str]], findings: Findings
) -> Found | None:
    """Its slots' names end in the optimizer's."""
    families = {graph.full_names[key].rpartition("/")[2] for kinds in slots.values() for key in kinds.values()}
    others = [
        family for family in families if classes.rule_of(family) is Rule.OTHER and classes.plain(family) != "nadam"
    ]
    if others or own.keys() != set(_POWERS) or any(kinds.keys() != {"m", "v"} for kinds in slots.values()):
        findings.not_adam(min(others, default=name))
        return None
    found = Found(name, {"variant": "tf1"}, powers=[own[power] for power in _POWERS])
    found.slots = {variable: SlotKeys(kinds["m"], kinds["v"]) for variable, kinds in slots.items()}
    for family in families:
        slot_lists.note_unrecorded_decay(found, family)
    findings.add(found, is_named_adam=True)
    return found


def _add_keras(
    source: Source, graph: ObjectGraph, node: int, name: str, compiled: Compiled, findings: Findings, hints: Hints
) -> Found | None:
    """Keras 2.11 and later keep all their variables in one list."""
    own = graph.variables(node)
    listed = graph.members(node, "_variables")
    rows = slot_lists.named_rows({key: graph.full_names[key] for key in listed})
    class_name = compiled.class_name or _class_name(
        graph, [own["_iterations"], *listed[:2], *(row.moments.m for row in rows[:1])]
    )
    has_taken_no_step = len(listed) <= 2 and classes.rule_of(class_name) is Rule.ADAM
    is_other = classes.rule_of(class_name) is Rule.OTHER or _ATTRIBUTES_OF_OTHER_RULES & graph.children[node].keys()
    if is_other or not (rows or has_taken_no_step):
        findings.not_adam(class_name or name)
        return None

    found = optimizer_config.new_found(name, compiled, default_variant="keras")
    found.counter = own["_iterations"]
    found.step = source.count(found.counter)
    if "_learning_rate" in own:
        found.settings["learning_rate"] = source.number(own["_learning_rate"])
        found.setting_keys["learning_rate"] = own["_learning_rate"]
    elif "learning_rate" not in found.settings:
        found.lacks(Topic.RATE, "The learning rate came from a schedule or a function, which is not stored.")
    if "_count_is_known" in own:
        slot_lists.add_own_clock(source, found, listed)
        found.assumed.append("variant")
    if any(row.accumulator for row in rows):
        found.step = None
        findings.notes.append(f"{name!r} accumulates gradients, so its counter is not the number of updates.")
    if not compiled.config:
        slot_lists.note_unrecorded_decay(found, class_name)
    weight_names = {key: full_name for key, full_name in graph.full_names.items() if key not in findings.state}
    variables = slot_lists.variables_by_name(source, rows, weight_names, graph.members(node, "_trainable_variables"))
    slot_lists.record(source, findings, found, rows, variables, hints)
    findings.add(found, is_named_adam=classes.rule_of(class_name) is Rule.ADAM)
    return found
