"""Everything in a graph that writes to a variable, sorted into Adam, other optimizers, and constraints."""

import re
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from tfadam._state import Array
from tfadam.checkpoint._formats.source import Source
from tfadam.checkpoint._formats.tensorflow.graph_def import VARIABLE_OPS, GraphDef, NodeDef, Output
from tfadam.checkpoint._optimizers.inventory import AdamRecord, Constraint, Inventory, Penalty, Topic
from tfadam.checkpoint._optimizers.tf1_graph import updates
from tfadam.checkpoint._optimizers.tf1_graph.arithmetic import constant_number
from tfadam.checkpoint._optimizers.tf1_graph.gradients import Backpropagation
from tfadam.checkpoint._optimizers.tf1_graph.updates import AdamUpdate, DecayShare

_OPTIMIZER_OP = re.compile(r"(Resource)?(Sparse)?Apply(?P<rule>\w+)")
_WRITING_OP = re.compile(r"Assign\w*|(Resource)?(Scatter\w+|StridedSliceAssign|(Sparse)?Apply\w+)")
_SETTINGS = ("learning_rate", "beta1", "beta2", "epsilon")


class TrainingGraph:
    def __init__(self, source: Source, graph: GraphDef) -> None:
        self._source = source
        self._graph = graph
        self._writers = self._writers_by_variable()
        self.slots: set[str] = set()  # what any optimizer's op takes after its variable
        self.owners: dict[str, str] = {}  # from the key of each m to that of its beta1_power
        self._updates: dict[str, list[AdamUpdate]] = defaultdict(list)  # by the key of m

        every_writer = [writer for writers in self._writers.values() for writer in writers]
        self._positions = {name: number for number, name in enumerate(graph.nodes)}
        by_scope = defaultdict(list)
        for writer in sorted(every_writer, key=lambda writer: self._positions[writer.name]):
            by_scope[writer.name.rpartition("/")[0]].append(writer)
        for writer in every_writer:
            if _OPTIMIZER_OP.fullmatch(writer.op):
                self.slots.update(graph.maker(each).key for each in writer.inputs[1:])
            if update := updates.adam_update(graph, writer, by_scope[writer.name.rpartition("/")[0]]):
                m = graph.maker(update.tensors["m"]).key
                self.owners[m] = update.tensors["beta1_power"].node
                self._updates[m].append(update)
        trained = {update.variable.key for own in self._updates.values() for update in own}
        self._backpropagation = Backpropagation(graph, trained)

    def _writers_by_variable(self) -> dict[str, list[NodeDef]]:
        """Leaves out those that initialize, restore or load a variable, which do not run at each step."""
        graph = self._graph
        from_variables = graph.computed_from(lambda node: node.op in VARIABLE_OPS)
        writers = defaultdict(list)
        for node in graph.nodes.values():
            if not (_WRITING_OP.fullmatch(node.op) and len(node.inputs) > 1):
                continue
            variable = graph.maker(node.inputs[0])
            overwrites = node.op in ("Assign", "AssignVariableOp")
            is_loading = node.inputs[1].node not in from_variables or node.name == f"{variable.name}/Assign"
            if variable.op in VARIABLE_OPS and not (overwrites and is_loading):
                writers[variable.key].append(node)
        return writers

    def complete(self, inventory: Inventory) -> Inventory:
        """Adds the graph's settings to each Adam, whose moments have their variables. Returns the rest."""
        penalties: list[Penalty] = []
        constraints: list[Constraint] = []
        for adam in inventory.optimizers:
            own = [update for variable, keys in adam.slots.items() for update in self._updates_of(variable, keys.m)]
            if adam.powers:
                self._add_settings(adam, own)
            if own:
                self._add_gradients(adam, own)
                found = [each for update in own for each in self._backpropagation.penalties(update)]
                is_partitioned = any(update.variable.name != update.variable.key for update in own)
                penalties += dict.fromkeys(found) if is_partitioned else found
            constraints += self._sort_other_writers(adam, own)
        return Inventory(penalties=penalties, constraints=constraints, trained_otherwise=self._other_rules(inventory))

    def _updates_of(self, variable: str, m: str) -> list[AdamUpdate]:
        """Returns Adam's updates of a variable.

        Under a scope, the slots of a partitioned variable have other names in the graph than in the checkpoint.
        """
        if m in self._updates or not self._source.tensors[variable].part_rows:
            return self._updates.get(m, [])
        return [update for own in self._updates.values() for update in own if update.variable.key == variable]

    def _add_settings(self, adam: AdamRecord, own: Sequence[AdamUpdate]) -> None:
        for beta, key in zip(("beta1", "beta2"), adam.powers):  # a power starts at its beta
            for name in (f"{key}/initial_value", f"{key}/Initializer/initial_value"):
                if name in self._graph.nodes and (value := self._value(Output(name))) is not None:
                    adam.settings[beta] = value
        if not own:
            return
        for setting in _SETTINGS:
            self._add_setting(adam, setting, {update.tensors[setting] for update in own})
        for option in ("nesterov", "lazy"):
            if any(getattr(update, option) for update in own):
                adam.settings[option] = True
        if (calls := len(self._writers[adam.powers[0]])) > 1:
            adam.lacks(
                Topic.REPEATED,
                f"The graph calls minimize or apply_gradients {calls} times on one Adam, and each call advances its "
                "clock. tfadam advances it once a step.",
            )

    def _add_setting(self, adam: AdamRecord, setting: str, tensors: set[Output]) -> None:
        values = set(map(self._value, tensors))
        name = min(tensors).node
        if len(values) == 1 and None not in values:
            (adam.settings[setting],) = values
            if name in self._source.tensors:
                adam.setting_keys[setting] = name
        else:
            topic = {"learning_rate": Topic.RATE, "weight_decay": Topic.DECAY}.get(setting, Topic.SETTING)
            adam.lacks(topic, f"The graph computes {setting} in {name!r}, or is fed it, so it is not stored.")

    def _value(self, tensor: Output) -> float | None:
        """Returns the value of a stored scalar variable, or of what is computed from constants alone."""
        stored = self._source.tensors.get(tensor.node)
        if stored is not None and stored.is_scalar:
            return float(self._source.number(tensor.node))
        return constant_number(self._graph, tensor)

    def _add_gradients(self, adam: AdamRecord, own: Sequence[AdamUpdate]) -> None:
        adam.sparse_variables = list(dict.fromkeys(update.variable.key for update in own if update.is_sparse))
        ranks = [len(self._source.tensors[update.variable.key].shape) for update in own]
        # A loss scale cancels: the loss is multiplied by it, and then the gradients are divided.
        known: dict[Output, Array] = {Output(key): np.array(1.0) for key in adam.loss_scale.values()}
        clipping = self._backpropagation.clipping(own, ranks, known)
        if clipping is not None:
            adam.settings |= clipping
            return
        last_nodes = [self._graph.maker(update.tensors["gradient"]) for update in own]
        last = next((node for node in last_nodes if not self._backpropagation.holds(node)), last_nodes[0])
        if last.op == "Placeholder":
            adam.lacks(Topic.GRADIENTS, f"The gradients were fed to Adam in {last.name!r}, and may have been changed.")
        adam.lacks(
            Topic.GRADIENTS,
            f"The graph changes the gradients on their way to Adam, last in {last.name!r} ({last.op}), and not by "
            "one of the three standard clips.",
        )

    def _sort_other_writers(self, adam: AdamRecord, own: Sequence[AdamUpdate]) -> list[Constraint]:
        """Adds a weight decay to the settings, and returns whatever else writes to Adam's variables."""
        constraints = []
        by_adam = {update.writer for every in self._updates.values() for update in every}
        by_variable = {update.variable.name: update for update in own}
        decays: dict[str, DecayShare] = {}
        for variable, keys in adam.slots.items():
            for writer in self._writers.get(variable, ()):
                if writer in by_adam or _OPTIMIZER_OP.fullmatch(writer.op):
                    continue
                update = by_variable.get(self._graph.maker(writer.inputs[0]).name)
                comes_first = update is not None and self._positions[writer.name] < self._positions[update.writer.name]
                decay = (
                    updates.decay_in(self._graph, writer, update) if update and comes_first and adam.powers else None
                )
                if decay:
                    decays[variable] = decay
                elif update or not self._reads(writer, keys.m):
                    constraints.append(Constraint((), variable, f"the assignment {writer.name!r} ({writer.op})"))
                elif adam.powers:
                    adam.lacks(Topic.CLASS, f"The graph updates {variable!r} by other operations than Adam's.")
        if decays:
            adam.unsupported.pop(Topic.DECAY, None)
            self._add_setting(adam, "weight_decay", {decay.share for decay in decays.values()})
            if "weight_decay" in adam.settings:
                adam.settings["weight_decay"] *= next(iter(decays.values())).sign
            if excluded := [variable for variable in adam.slots if variable not in decays]:
                adam.settings["exclude_from_weight_decay"] = excluded
        return constraints

    def _reads(self, writer: NodeDef, m: str) -> bool:
        return any(self._graph.nodes[each.node].key == m for each in self._graph.ancestors(writer.inputs[-1], most=200))

    def _other_rules(self, inventory: Inventory) -> dict[str, str]:
        """Returns, by variable, what trains it apart from Adam."""
        rules = {}
        with_moments = {variable for adam in inventory.optimizers for variable in adam.slots}
        from_gradients = self._graph.computed_from(self._backpropagation.holds)
        for variable, writers in self._writers.items():
            if variable in inventory.state:
                continue
            for writer in writers:
                rule = _OPTIMIZER_OP.fullmatch(writer.op)
                if rule and not rule["rule"].startswith("Adam"):
                    rules[variable] = rule["rule"].replace("GradientDescent", "SGD")
                elif not rule and variable not in with_moments and writer.inputs[-1].node in from_gradients:
                    rules[variable] = f"SGD or the like, in {writer.name!r}"
        return rules

    def lookup_strategy(self, key: str) -> str | None:
        """Returns how `embedding_lookup` spreads ids over the parts of a variable. None if it does so in both ways."""
        graph = self._graph
        strategies = set()
        for node in graph.nodes.values():
            if node.op in ("Gather", "GatherV2", "ResourceGather") and len(node.inputs) > 1:
                ids = graph.maker(node.inputs[1])
                if graph.maker(node.inputs[0]).key == key and ids.op == "DynamicPartition" and len(ids.inputs) > 1:
                    strategies.add("mod" if graph.maker(ids.inputs[1]).op in ("FloorMod", "Mod") else "div")
        return None if len(strategies) > 1 else next(iter(strategies), "div")
