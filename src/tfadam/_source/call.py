"""One node of the graph, as the function that writes it sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tfadam._model import Node, Weight
from tfadam._model.ops import TensorType
from tfadam._source import tensors
from tfadam._source.modules import Findings, ModelClass, Module
from tfadam._source.tensors import Order, Tensor
from tfadam._source.text.body import Body
from tfadam._source.text.literals import Code, literal, shown
from tfadam._source.text.names import identifier


def variable_name(node: Node) -> str:
    """Returns what to call the node's value, if it needs a name of its own."""
    if node.type.dtype == "bool":
        return "mask"
    return "penalty" if node.op.name == "ActivityPenalty" else identifier(node.layer.path[-1], "value").lower()


def arranged(body: Body, tensor: Tensor, order: Order | None) -> Tensor:
    """Returns the tensor with its axes in this order. None is the stored order, at any rank."""
    if tensor.order is None and order is None:
        return tensor
    order = tensors.as_stored(tensor.rank) if order is None else order
    current = tensors.as_stored(len(order)) if tensor.order is None else tensor.order
    expression = tensors.rearranged(tensor.code, current, order)
    code = tensor.code if expression == tensor.code else body.once(expression, like=tensor.code)
    return Tensor(code, TensorType(tensor.type.sizes(len(order)), tensor.type.dtype), order)


@dataclass
class Call:
    node: Node
    inputs: Sequence[Tensor]
    named: Mapping[str, Tensor]
    owner: ModelClass
    body: Body

    @property
    def findings(self) -> Findings:
        return self.owner.findings

    @property
    def weights(self) -> Mapping[str, Weight]:
        return self.node.layer.weights

    @property
    def all_calls(self) -> Sequence[Node]:
        """Every call of this layer, which must all do with one module."""
        return self.findings.calls[tuple(self.weights.values())] if self.weights else [self.node]

    # Its inputs

    @property
    def x(self) -> Tensor:
        """The first input, in floats."""
        return self.in_floats(self.inputs[0])

    def in_floats(self, tensor: Tensor) -> Tensor:
        if tensor.type.is_float:
            return tensor
        code = self.body.once(f"{tensor.code}.float()", like=tensor.code)
        return Tensor(code, TensorType(tensor.type.shape), tensor.order)

    def mask(self, name: str = "mask") -> Code | None:
        if name not in self.named:
            return None
        mask = self.as_stored(self.named[name])
        return mask.code if mask.type.dtype == "bool" else self.body.once(f"{mask.code}.bool()", like=mask.code)

    def arranged(self, tensor: Tensor, order: Order | None) -> Tensor:
        return arranged(self.body, tensor, order)

    def as_stored(self, tensor: Tensor) -> Tensor:
        return self.arranged(tensor, None)

    def channels_first(self, tensor: Tensor, rank: int) -> Tensor:
        return self.arranged(tensor, tensors.channels_first(rank))

    def whole(self, tensor: Tensor) -> Tensor:
        """Returns the tensor with all of its axes, in whichever order."""
        return tensor if tensor.is_whole else self.as_stored(tensor)

    # What it adds

    def module(self, module: Module, suffix: str = "") -> Code:
        return self.owner.module(self.node.layer, module, suffix)

    def step(self, expression: str, hint: str = "", remark: str = "", is_major: bool = False) -> Code:
        """Adds a step on the way to the result. With a hint, its variable always has that name."""
        variable = self.body.variable(hint or variable_name(self.node), keeps_its_name=bool(hint))
        self.body.assign(variable, expression, remark, is_major=is_major)
        return variable

    def result(self, expression: str, order: Order | None, remark: str = "", is_major: bool = False) -> Tensor:
        """Adds the last step. An order of None is the stored one."""
        type_ = self.node.type
        result = self.tensor(self.new_variable(), order)
        shape = result.shape[1:] if type_.rank and type_.is_float and result.is_whole else ()
        aside = shown(literal(shape)) if len(shape) > 1 and None not in shape else ""
        self.body.assign(
            result.code,
            expression,
            remark,
            aside,
            is_major or len(self.all_calls) > 1,
            leads=self.node.op.name == "pad",
        )
        return result

    def new_variable(self) -> Code:
        node, consumers = self.node, self.findings.wiring.consumers[self.node]
        is_one_of_several = len(self.findings.ends) > 1 and node in self.findings.ends
        is_a_branch = is_one_of_several or any(
            each.op.name == "concatenate" and len(each.inputs) > 2 for each in consumers
        )
        is_no_data = node.type.dtype == "bool" or node.type.shape == ()
        return self.body.variable(variable_name(node), keeps_its_name=is_a_branch or is_no_data)

    def tensor(self, code: Code, order: Order | None = None, type_: TensorType | None = None) -> Tensor:
        type_ = type_ or self.node.type
        if order is None:
            return Tensor(code, type_, None if type_.rank is None else tensors.as_stored(type_.rank))
        return Tensor(code, type_ if type_.rank is not None else TensorType((None,) * len(order), type_.dtype), order)
