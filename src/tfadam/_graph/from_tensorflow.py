"""Reading the model out of a TensorFlow 1 graph, which also holds its input pipeline, its loss and its training."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tfadam._graph import boundaries, inference, tensorflow_ops
from tfadam._graph.graph import MOST_NODES, Graph, Listed, Node, UnreadableError, inputs_first, leading_to
from tfadam.checkpoint._for_resuming import VARIABLE_OPS, Backpropagation, GraphDef, NodeDef, Output, StoredTensor

_PASSING_OPS = (
    "Identity",
    "ReadVariableOp",
    "StopGradient",
    "CheckNumerics",
    "Print",
    "EnsureShape",
    "Snapshot",
    "PlaceholderWithDefault",
    "PreventGradient",
)
_NO_PART_OF_A_MODEL = re.compile(r"Assign|Save|Restore|Summary|Apply|Scatter|Initialized|Assert|NoOp|ArgM|TopK")


def read_tensorflow(graph: GraphDef, tensors: Mapping[str, StoredTensor], weight_keys: set[str]) -> Graph:
    if len(graph.nodes) > 20 * MOST_NODES:
        raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
    try:
        reader = _GraphDefReader(graph, tensors, weight_keys)
        nodes = leading_to(reader.last_nodes())
    except (TypeError, ValueError, LookupError):
        raise UnreadableError("its graph is not one that TensorFlow writes") from None
    boundaries.make_inputs(nodes)
    _free_the_batch_size(nodes)
    outputs, loss = boundaries.outputs_and_loss(Graph(leading_to(nodes), outputs=[], declares_outputs=False))
    if not outputs:
        raise UnreadableError("its graph does not lead from an input through the weights")
    model = Graph(leading_to(outputs), outputs, declares_outputs=False, loss=loss, traits=reader.traits)
    hides_a_rate = any(node.op == "unknown" or (node.op == "dropout" and not node.attributes) for node in model.nodes)
    model.shows_dropout = not (reader.has_branches or hides_a_rate)
    model.listing = [_listed(node, model) for node in model.nodes if node in model.from_inputs]
    return model


def _free_the_batch_size(nodes: Sequence[Node]) -> None:
    """Lets Keras 2's layer norm take any batch. Where the run's was fixed, TensorFlow stored `Shape` as a constant."""
    for norm in nodes:
        if norm.op != "norm_of_this_batch" or norm.inputs[0].op != "move_axis":
            continue
        reshape = norm.inputs[0].inputs[0]
        if reshape.op != "reshape":
            continue
        for node in inputs_first(reshape.inputs[1:], lambda each: [] if each.op == "shape" else each.operands):
            if node.op == "constant" and node.name.endswith("/Shape"):
                node.op = "shape"
                node.inputs = reshape.inputs[:1]
                node.attributes = {}


def _listed(node: Node, model: Graph) -> Listed:
    constants = [each.attributes["value"] for each in node.operands if each.op == "constant"]
    settings = [f"{name}={value}" for name, value in node.attributes.items() if value and name not in ("kind", "shape")]
    settings += [str(value.tolist()) for value in constants if value.size <= 8]
    takes = [each.name for each in node.operands if each in model.from_inputs or each.op == "weight"]
    return Listed(node.name, node.attributes.get("kind", node.op), ", ".join(settings), takes, node)


class _GraphDefReader:
    def __init__(self, graph: GraphDef, tensors: Mapping[str, StoredTensor], weight_keys: set[str]) -> None:
        self._graph = graph
        self._tensors = tensors
        self._weight_keys = weight_keys
        self._averages = inference.moving_averages(graph)
        self._built: dict[Output, Node | None] = {}  # None for a tensor in a branch that inference does not take
        self._weights: dict[str, Node] = {}
        self._from_weights = graph.computed_from(lambda node: node.op in VARIABLE_OPS and node.key in weight_keys)
        self._entries = defaultdict(list)  # the tensors that enter each loop
        for node in graph.nodes.values():
            if node.op in ("Enter", "RefEnter"):
                self._entries[node.attributes.get("frame_name")].append(node.inputs[0])
        self.traits: dict[str, dict[str, object]] = {}
        self.has_branches = False

    def last_nodes(self) -> list[Node]:
        """Returns the nodes that were differentiated, and all that the other weights lead to."""
        graph = self._graph
        backpropagation = Backpropagation(graph, trained=set())
        names = backpropagation.differentiated()
        # No gradient leads through a target network, or through any network of a graph that is only for inference.
        with_gradients = set(
            inputs_first(
                list(names), lambda name: [each.node for each in graph.nodes[name].inputs if each.node in graph.nodes]
            )
        )
        statistics = {each.variable.node for each in self._averages.values()}
        of_other_weights = graph.computed_from(
            lambda node: (
                node.op in VARIABLE_OPS
                and node.key in self._weight_keys
                and node.name not in with_gradients
                and node.name not in statistics
            )
        )
        of_training = graph.computed_from(
            lambda node: backpropagation.holds(node) or bool(_NO_PART_OF_A_MODEL.search(node.op))
        )
        names = {*names, *(of_other_weights - of_training)}
        inside_loops = self._inside_loops()
        ends = [Output(name) for name in graph.nodes if name in names and name not in inside_loops]
        for tensor in inputs_first(ends, self._needs):
            self._built[tensor] = self._build(tensor)
        return [node for tensor in ends if (node := self._built[tensor])]

    def _inside_loops(self) -> set[str]:
        entered = [node for node in self._graph.nodes.values() if node.op in ("Enter", "RefEnter")]
        inside = inputs_first(
            entered, lambda node: [each for each in self._graph.consumers[node.name] if each.op != "Exit"]
        )
        return {node.name for node in inside}

    def _needs(self, tensor: Output) -> Sequence[Output]:
        node = self._graph.nodes[tensor.node]
        if average := self._averages.get(tensor):
            return [average.variable]
        if dropout := inference.dropout(self._graph, node):
            return [dropout.x]
        if node.op == "Exit":  # of a Switch, of a Merge, of the loop's Enter
            entry = self._graph.nodes[self._graph.maker(node.inputs[0]).inputs[0].node]
            return self._entries[entry.attributes.get("frame_name")]
        if node.op.startswith("FusedBatchNorm") and node.attributes.get("is_training", True):
            statistics = [self._averages.get(Output(node.name, number)) for number in (1, 2)]
            return [*node.inputs[:3], *(each.variable for each in statistics if each)]
        if self._is_source(node):
            return []
        pivots = [name for name in node.waits_for if self._is_pivot(name)]
        return [
            *([Output(node.name)] if tensor.number and node.op not in ("Switch", "RefSwitch") else node.inputs),
            *map(Output, pivots),
        ]

    def _is_pivot(self, name: str) -> bool:
        """Whether an op that waits for this one belongs to one branch of a `cond`."""
        node = self._graph.nodes.get(name)
        return node is not None and node.op == "Identity" and self._graph.nodes[node.inputs[0].node].op == "Switch"

    def _is_source(self, node: NodeDef) -> bool:
        """Whether data comes from here. What a pipeline does before that is the loader's work."""
        if node.op == "PlaceholderWithDefault":
            return node.attributes.get("shape") != () and node.name not in self._from_weights
        return bool(re.match("Placeholder|IteratorGetNext|QueueDequeue|Unstage", node.op))

    def _build(self, tensor: Output) -> Node | None:
        node = self._graph.nodes[tensor.node]
        needed = [self._built.get(each) for each in self._needs(tensor)]
        live = [each for each in needed if each]
        if node.op in ("Merge", "RefMerge"):
            self.has_branches = True
            return live[0] if len(live) == 1 else Node.of(node.name, "unknown", *live, kind="cond") if live else None
        if len(live) < len(needed):
            return None
        inputs = live[: len(node.inputs)]
        if average := self._averages.get(tensor):
            self._note_momentum(average)
            return live[0]
        if dropout := inference.dropout(self._graph, node):
            return Node.of(node.name, "dropout", live[0], rate=dropout.rate)
        if node.op in ("Switch", "RefSwitch"):
            return inputs[0] if inference.flag(self._graph, node.inputs[1]) in (None, bool(tensor.number)) else None
        if self._is_source(node):
            return self._source(node, tensor.number)
        if node.op in VARIABLE_OPS:
            return self._variable(node)
        if node.op in _PASSING_OPS:
            return inputs[0]
        if tensor.number:
            first = live[0]
            is_one_of_several = first.op == "item" and first.name == node.name
            return (
                Node.of(node.name, "item", *first.inputs, number=tensor.number)
                if is_one_of_several
                else Node.of(node.name, "unknown", first, kind=node.op)
            )
        return self._operation(node, live if node.op == "Exit" else inputs)

    def _operation(self, node: NodeDef, inputs: list[Node]) -> Node:
        if (constant := node.constant()) is not None:
            return Node.of(node.name, "constant", value=constant)
        if node.op.startswith("FusedBatchNorm") and len(inputs) == 5:
            if average := self._averages.get(Output(node.name, 1)):
                self._note_momentum(average)
            elif inputs[3].op == "weight" and not any(self._is_pivot(name) for name in node.waits_for):
                is_in_a_branch = self._graph.nodes[node.inputs[0].node].op == "Switch"
                is_followed = any(each.variable.node == inputs[3].name for each in self._averages.values())
                self.traits[inputs[3].name] = {"uses_moving_statistics": not (is_in_a_branch or is_followed)}
        built = tensorflow_ops.build(node.name, node.op, inputs, node.attributes)
        lacks_its_statistics = node.op.startswith("FusedBatchNorm") and len(inputs) < 5 and inputs[1].op == "weight"
        if built is None or lacks_its_statistics:
            kind = "a loop" if node.op == "Exit" else node.op
            return Node.of(node.name, "unknown", *inputs, kind=kind, shape=self._shape(node, 0))
        translation = tensorflow_ops.TRANSLATIONS.get(node.op)
        return Node.of(node.name, "item", built, number=0) if translation and translation.has_several_outputs else built

    def _note_momentum(self, average: inference.MovingAverage) -> None:
        if average.momentum is not None:
            self.traits[average.variable.node] = {"momentum": average.momentum}

    def _shape(self, node: NodeDef, number: int) -> tuple[int | None, ...] | None:
        shapes = node.output_shapes()
        shape = shapes[number] if number < len(shapes) else node.attributes.get("shape")
        return tuple(None if size < 0 else size for size in shape) if isinstance(shape, tuple) else None

    def _source(self, node: NodeDef, number: int) -> Node:
        dtype = node.attributes.get("dtype")
        return Node.of(
            node.name, "input", shape=self._shape(node, number), dtype=dtype if isinstance(dtype, str) else "float32"
        )

    def _variable(self, node: NodeDef) -> Node:
        stored = self._tensors.get(node.key)
        if stored is not None and stored.is_scalar and node.key not in self._weight_keys:
            return Node.of(node.name, "constant", value=stored.load())
        if stored is None or node.key not in self._weight_keys:
            return Node.of(node.name, "unknown", kind="a variable", shape=self._shape(node, 0))
        weight = self._weights.setdefault(node.key, Node.of(node.key, "weight", key=node.key))
        if node.name == node.key:
            return weight
        number = int(re.findall(r"/part_(\d+)", node.name)[-1])
        if not stored.part_rows:
            return (
                weight
                if node.attributes.get("shape") == stored.shape
                else Node.of(node.name, "unknown", weight, kind="a part")
            )
        first = sum(stored.part_rows[:number])
        return Node.of(node.name, "subscript", weight, index=[slice(first, first + stored.part_rows[number])])
