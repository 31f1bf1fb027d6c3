"""Writing each call of a model as a method of its class."""

import re
from collections.abc import Mapping, Sequence

from tfadam._model import Node, ops
from tfadam._source import ops as writers
from tfadam._source.call import Call, variable_name
from tfadam._source.modules import ModelClass
from tfadam._source.nesting import ModelCall
from tfadam._source.tensors import Tensor
from tfadam._source.text import lines
from tfadam._source.text.body import Body
from tfadam._source.text.literals import invocation
from tfadam._source.text.names import class_name


def new_body(owner: ModelClass) -> Body:
    return Body(owner.findings.definitions.not_for_variables, depth=2)


def outputs_of(model: ModelCall, inputs: Sequence[Tensor], owner: ModelClass, body: Body) -> list[Tensor]:
    """Adds the steps of a model's members to the body."""
    values = dict(zip(model.inputs, inputs))
    several: dict[Node, Sequence[Tensor]] = {}
    for member in model.members:
        if isinstance(member, ModelCall):
            values |= zip(member.outputs, _call_of_inner_model(member, values, owner, body))
        elif isinstance(member.op, ops.Item):
            values[member] = several[member.inputs[0]][member.op.number]
        else:
            named = {name: values[each] for name, each in member.named.items()}
            result = writers.write(Call(member, [values[each] for each in member.inputs], named, owner, body))
            if isinstance(result, Tensor):
                values[member] = result
            else:
                several[member] = result
    return [values[each] for each in model.outputs]


def _call_of_inner_model(
    model: ModelCall, values: Mapping[Node, Tensor], owner: ModelClass, body: Body
) -> list[Tensor]:
    attribute, inner = owner.inner_model(model.path[-1], class_name(model.path[-1], "Model"))
    inner_body, arguments = new_body(inner), [values[each] for each in model.inputs]
    has_one_tensor = sum(each.type.dtype != "bool" for each in model.inputs) == 1
    parameters = [
        tensor._replace(code=inner_body.parameter("x" if has_one_tensor and not number else variable_name(node)))
        for number, (node, tensor) in enumerate(zip(model.inputs, arguments))
    ]
    outputs = outputs_of(model, parameters, inner, inner_body)
    returned = inner_body.finish(", ".join(each.code for each in outputs), is_major=len(outputs) > 1)
    method = _method(inner, ["self", *inner_body.parameters], returned)

    variables = [
        body.variable(variable_name(node), keeps_its_name=len(outputs) > 1 and bool(number or node.type.is_float))
        for number, node in enumerate(model.outputs)
    ]
    function = attribute if method == "forward" else f"{attribute}.{method}"
    body.assign(", ".join(variables), invocation(function, *(each.code for each in arguments)), is_major=True)
    return [output._replace(code=variable) for output, variable in zip(outputs, variables)]


def _method(owner: ModelClass, parameters: Sequence[str], body: Sequence[str]) -> str:
    """Returns the name of the method with this body. A model that is called in another way gets a further one."""

    def defined_as(name: str) -> list[str]:
        return [*lines.signature(name, parameters, 1), *lines.indented(body)]

    def without_shapes(method: Sequence[str]) -> list[str]:
        return [re.sub(r"  # \([\d, ]+\)$", "", line) for line in method]

    for name, method in owner.methods.items():
        if without_shapes(method) == without_shapes(defined_as(name)):
            return name
    name = owner.names.new("forward_again") if owner.methods else "forward"
    owner.methods[name] = defined_as(name)
    return name
