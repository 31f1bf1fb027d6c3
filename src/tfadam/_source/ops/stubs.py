"""A class that raises, for a layer that cannot be written."""

import re
from collections.abc import Sequence

from tfadam._model import Layer, ops
from tfadam._source.call import Call
from tfadam._source.definitions import NAME
from tfadam._source.modules import TAKEN_ATTRIBUTES, Module, Stub
from tfadam._source.parameters import Parameter
from tfadam._source.tensors import Tensor, shape_in_words
from tfadam._source.text import lines
from tfadam._source.text.literals import invocation, literal, shown
from tfadam._source.text.names import Namespace, class_name, identifier

_WITHOUT_EFFECT = ("dtype", "trainable")


def write(call: Call, reason: str, only_in_training: bool = False) -> Tensor | Sequence[Tensor]:
    node, layer = call.node, call.node.layer
    arguments = [call.as_stored(each).code for each in (*call.inputs, *call.named.values())]
    is_placed = any(
        each in call.findings.attribute_of.keys() - call.findings.of_stubs for each in call.weights.values()
    )
    parameters = [] if is_placed else _parameters(layer)
    name = call.findings.definitions.define(
        class_name(layer.kind.rpartition(">")[2], "Layer"), _source(call, reason, parameters, only_in_training)
    )
    if not any(each.class_name == name for each in call.findings.stubs):
        call.findings.stubs.append(Stub(layer.name, name, reason))
    call.findings.of_stubs.update(each.weight for each in parameters)
    holder = Layer(layer.path, layer.op, {} if is_placed else layer.weights, part=layer.part)
    expression = invocation(call.owner.module(holder, Module(f"{name}()", parameters, kind="stub")), *arguments)
    if not node.type.items:
        return call.result(expression, None, is_major=True)
    results = call.step(expression, hint="results", is_major=True)
    return [call.tensor(call.step(f"{results}[{n}]"), type_=each) for n, each in enumerate(node.type.items)]


def _parameters(layer: Layer) -> list[Parameter]:
    """Names each weight by the end of its key, in which they differ."""
    keys = [
        re.sub(r":0$|/\.ATTRIBUTES/.*", "", each.key).replace("/vars/", "/weight_") for each in layer.weights.values()
    ]
    paths = [key.split("/") for key in keys]
    shared = next((n for n, parts in enumerate(zip(*paths)) if len(set(parts)) > 1), -1)
    names = Namespace(TAKEN_ATTRIBUTES)
    return [
        Parameter.as_it_is(weight, names.new(identifier("_".join(path[shared:]), "weight")))
        for weight, path in zip(layer.weights.values(), paths)
    ]


def _source(call: Call, reason: str, parameters: Sequence[Parameter], only_in_training: bool) -> list[str]:
    node = call.all_calls[0] if isinstance(call.node.op, ops.Opaque) else call.node
    takes = " and ".join(_shape(each.type) for each in node.operands)
    gives = " and ".join(map(_shape, node.type.items or [node.type]))
    settings = [
        f"{shown(name)}={shown(repr(value))}"
        for name, value in node.layer.settings.items()
        if name not in _WITHOUT_EFFECT and value not in (None, {}, ())
    ]
    about = [
        f"The layer '{shown(node.name)}' is left for you to write, since {shown(reason)}.",
        f"It takes {takes}, and gives {gives}. Its tensors and its weights have their axes in Keras's order.",
        *([f"Its configuration has {', '.join(settings)}."] if settings else []),
    ]
    body = lines.docstring(about, 1)
    if parameters:
        made = [
            line
            for each in parameters
            for line in lines.statement(f"self.{each.name} = ", f"nn.Parameter(torch.zeros({literal(each.shape)}))", 2)
        ]
        body += ["", "def __init__(self):", *lines.indented(["super().__init__()", *made])]
    count = len(node.operands)
    raising = 'raise NotImplementedError(f"{type(self).__name__} is a stub. Write its forward.")'
    forward = ["if self.training:", f"    {raising}", "return x"] if only_in_training else [raising]
    body += ["", f"def forward(self, {'x' if count == 1 else '*inputs'}):", *lines.indented(forward)]
    return [f"class {NAME}(nn.Module):", *lines.indented(body)]


def _shape(type_: ops.TensorType) -> str:
    return "a tensor of unknown shape" if type_.shape is None else shown(shape_in_words(type_.shape))
