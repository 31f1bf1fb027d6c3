"""Reading the model out of a TensorFlow 1 graph, which also holds its input pipeline, its loss and its training."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tfadam._model import ops
from tfadam._model.records import MOST_NODES, Graph, Layer, Loss, Node, UnreadableError, Weight
from tfadam._model.tf1 import batch_size, boundaries, modes
from tfadam._model.tf1.modes import MERGES, SWITCHES, Modes
from tfadam._model.tf1.ops import WITH_SEVERAL_OUTPUTS, build, node_of
from tfadam._support.graphs import inputs_first
from tfadam.checkpoint._for_resuming import VARIABLE_OPS, Backpropagation, GraphDef, NodeDef, Output, StoredTensor

_PASSING_OPS = (
    "Identity", "ReadVariableOp", "CheckNumerics", "Print", "EnsureShape", "Snapshot", "PlaceholderWithDefault",
    "PreventGradient", *SWITCHES,
)  # fmt: skip
_ENTERING_A_LOOP = ("Enter", "RefEnter")
_NO_PART_OF_A_MODEL = re.compile(r"Assign|Save|Restore|Summary|Apply|Scatter|Initialized|Assert|NoOp|ArgM|TopK")


def read(
    graph: GraphDef, tensors: Mapping[str, StoredTensor], weights: Mapping[str, Weight]
) -> tuple[Graph, Loss | None]:
    if len(graph.nodes) > 20 * MOST_NODES:
        raise UnreadableError(f"it has more than {MOST_NODES:,} operations")
    try:
        last_nodes = _GraphDefReader(graph, tensors, weights).last_nodes()
    except (TypeError, ValueError, LookupError) as error:
        raise UnreadableError(f"its graph is not one that TensorFlow writes ({error!r:.80})") from None
    boundaries.make_inputs(last_nodes)
    batch_size.set_free(last_nodes)
    return boundaries.model_and_loss(last_nodes)


class _GraphDefReader:
    def __init__(self, graph: GraphDef, tensors: Mapping[str, StoredTensor], weights: Mapping[str, Weight]) -> None:
        self._graph = graph
        self._tensors = tensors
        self._weights = weights
        self._modes = Modes(graph)
        self._averages = self._modes.moving_averages
        self._built: dict[Output, Node] = {}
        self._variables: dict[str, Node] = {}
        self._from_weights = graph.computed_from(lambda node: node.op in VARIABLE_OPS and node.key in weights)
        self._loop_inputs = defaultdict(list)  # by the loop's name
        for node in graph.nodes.values():
            if node.op in _ENTERING_A_LOOP:
                self._loop_inputs[node.attributes.get("frame_name")].append(node.inputs[0])

    def last_nodes(self) -> list[Node]:
        """Returns the nodes that were differentiated, and all that the other weights lead to."""
        graph = self._graph
        backpropagation = Backpropagation(graph, trained=set())
        differentiated = backpropagation.differentiated()
        # No gradient leads through a target network, or through any network of a graph that is only for inference.
        reached = set(inputs_first([*differentiated], lambda name: [each.node for each in graph.nodes[name].inputs]))
        reached.update(each.variable.node for each in self._averages.values())
        of_other_weights = graph.computed_from(
            lambda node: node.op in VARIABLE_OPS and node.key in self._weights and node.name not in reached
        )
        of_training = graph.computed_from(
            lambda node: backpropagation.holds(node) or bool(_NO_PART_OF_A_MODEL.search(node.op))
        )
        names = (differentiated | (of_other_weights - of_training)) - self._inside_loops()
        ends = [Output(name) for name in graph.nodes if name in names and len(self._modes.of(Output(name))) == 2]
        for tensor in inputs_first(ends, self._needs):
            self._built[tensor] = self._build(tensor)
        return [self._built[tensor] for tensor in ends]

    def _inside_loops(self) -> set[str]:
        entered = [node for node in self._graph.nodes.values() if node.op in _ENTERING_A_LOOP]
        consumers = self._graph.consumers
        inside = inputs_first(entered, lambda node: [each for each in consumers[node.name] if each.op != "Exit"])
        return {node.name for node in inside}

    def _needs(self, tensor: Output) -> Sequence[Output]:
        average = self._averages.get(tensor)
        return [*self._operands(tensor), *([average.variable] if average else [])]

    def _operands(self, tensor: Output) -> Sequence[Output]:
        node = self._graph.nodes[tensor.node]
        if self._is_source(node):
            return []
        if node.op in SWITCHES:
            return node.inputs[:1]
        if node.op in MERGES:
            return [each for each in node.inputs if self._modes.of(each)]
        if tensor.number:
            return [Output(node.name)]
        if dropout := modes.dropout(self._graph, node):
            return [dropout.x]
        if node.op == "Exit":  # of a Switch, of a Merge, of the loop's Enter
            entry = self._graph.nodes[self._graph.maker(node.inputs[0]).inputs[0].node]
            return self._loop_inputs[entry.attributes.get("frame_name")]
        if modes.is_a_training_norm(node):
            averages = [self._averages.get(Output(node.name, number)) for number in (1, 2)]
            return [*node.inputs[:3], *(each.variable for each in averages if each)]
        return node.inputs

    def _is_source(self, node: NodeDef) -> bool:
        """Whether data comes from here. What a pipeline does before that is the loader's work."""
        if node.op == "PlaceholderWithDefault":
            return node.attributes.get("shape") != () and node.name not in self._from_weights
        return bool(re.match("Placeholder|IteratorGetNext|QueueDequeue|Unstage", node.op))

    def _build(self, tensor: Output) -> Node:
        stored = self._graph.nodes[tensor.node]
        operands = [self._built[each] for each in self._operands(tensor)]
        node = self._node(stored, tensor.number, operands)
        if node not in operands and node.type is ops.UNKNOWN:
            node.type = _type_of(stored, tensor.number)
        if "_gradient_op_type" in stored.attributes:
            node = node_of(stored, ops.UnknownInTraining("has a gradient of the program's own"), node)
        if average := self._averages.get(tensor):
            statistic = node
            node = node_of(stored, ops.MovingStatistic(average.momentum), moving=self._built[average.variable])
            node.inputs_in_training = [statistic]
        return node

    def _node(self, stored: NodeDef, number: int, operands: list[Node]) -> Node:
        if self._is_source(stored):
            return node_of(stored, ops.Input())
        if stored.op in VARIABLE_OPS:
            return self._variable(stored)
        if stored.op in _PASSING_OPS:
            return operands[0]
        if stored.op in MERGES:
            return self._branch(stored)
        if number and isinstance(operands[0].op, ops.Item) and operands[0].name == stored.name:
            return node_of(stored, ops.Item(number), *operands[0].inputs)
        if number:
            return node_of(stored, ops.Opaque(f"it is output {number} of a {stored.op}"), *operands)
        if dropout := modes.dropout(self._graph, stored):
            return node_of(stored, ops.Dropout(dropout.rate, dropout.shared_axes), *operands)
        if (constant := stored.constant()) is not None:
            return node_of(stored, ops.Constant(constant))
        if stored.op == "StopGradient":
            return node_of(stored, ops.StopGradient(), *operands)
        if stored.op == "Exit":
            return node_of(stored, ops.Opaque("it is a loop"), *operands)
        if modes.is_a_training_norm(stored):
            return self._training_norm(stored, operands)
        node = build(stored, operands)
        is_one_of_several = stored.op in WITH_SEVERAL_OUTPUTS and not isinstance(node.op, ops.Opaque)
        return node_of(stored, ops.Item(0), node) if is_one_of_several else node

    def _branch(self, stored: NodeDef) -> Node:
        in_inference, in_training = (
            [self._built[each] for each in stored.inputs if mode in self._modes.of(each)] for mode in (False, True)
        )
        if len(in_inference) > 1 or len(in_training) > 1:
            return node_of(stored, ops.Opaque("it is a cond that depends on the data"), *in_inference or in_training)
        if in_inference == in_training or not (in_inference and in_training):
            return (in_inference or in_training)[0]
        node = node_of(stored, ops.Branch(), *in_inference)
        node.inputs_in_training = in_training
        return node

    def _training_norm(self, stored: NodeDef, operands: list[Node]) -> Node:
        average = self._averages.get(Output(stored.name, 1))
        if len(operands) < 5 and isinstance(operands[1].op, ops.ReadVariable):
            return node_of(stored, ops.Opaque("it is a batch norm whose statistics nothing follows"), *operands)
        node = build(stored, operands, average.momentum if average else None)
        if average and average.momentum is None:
            return node_of(stored, ops.UnknownInTraining("is a batch norm whose momentum is no constant"), node)
        return node

    def _variable(self, stored: NodeDef) -> Node:
        tensor, weight = self._tensors.get(stored.key), self._weights.get(stored.key)
        if tensor is not None and tensor.is_scalar and weight is None:
            return node_of(stored, ops.Constant(tensor.load()))
        if tensor is None or weight is None:
            return node_of(stored, ops.Opaque("it is a variable that the checkpoint lacks"))
        layer = Layer((weight.key,), ops.ReadVariable(), {"value": weight}, kind=stored.op)
        whole = self._variables.setdefault(weight.key, Node(layer, type=ops.TensorType(weight.shape)))
        if stored.name == weight.key or (not tensor.part_rows and stored.attributes.get("shape") == tensor.shape):
            return whole
        if not tensor.part_rows:
            return node_of(stored, ops.Opaque("it is a part of a variable"), whole)
        number = int(re.findall(r"/part_(\d+)", stored.name)[-1])
        first = sum(tensor.part_rows[:number])
        rows = slice(first, first + tensor.part_rows[number])
        return node_of(stored, ops.Primitive("subscript", {"index": [rows]}), whole)


def _type_of(stored: NodeDef, number: int) -> ops.TensorType:
    shapes = stored.output_shapes()
    shape = shapes[number] if number < len(shapes) else stored.attributes.get("shape")
    dtype = stored.attributes.get("dtype")
    return ops.TensorType(
        shape=tuple(None if size < 0 else size for size in shape) if isinstance(shape, tuple) else None,
        dtype=dtype if isinstance(dtype, str) and "float" not in dtype else "float32",
    )
