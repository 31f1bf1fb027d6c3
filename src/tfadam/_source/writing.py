"""From a stored model to the whole file."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from tfadam._model import Graph, LossTerm, Node, Regularizer, StoredModel, ops
from tfadam._source import classes, ends, fused, loading, nesting, simplifying
from tfadam._source.call import arranged, variable_name
from tfadam._source.ends import ModelInput
from tfadam._source.loading import Origin
from tfadam._source.modules import Findings, ModelClass, Stub
from tfadam._source.tensors import Tensor, output_in_words, shape_in_words
from tfadam._source.text import lines
from tfadam._source.text.body import Body
from tfadam._source.text.literals import Code, invocation, shown
from tfadam._source.text.names import class_name
from tfadam._source.training import constraints, loss, penalties
from tfadam._source.training.loss import Output
from tfadam._support.messages import listed

_DEFAULT_NAME = re.compile(r"((sequential|functional|model)(_\d+)?)?")


class Written(NamedTuple):
    source: str
    class_name: str
    accepted: list[str]  # the open points that `load` accepts
    stubs: list[Stub]
    notes: list[str]  # on what else is left to the user


class _Ends(NamedTuple):
    """The nodes whose values leave the model."""

    outputs: list[Node]
    masks: list[Node]
    activity_penalties: list[Node]

    def all(self) -> list[Node]:
        return [*self.outputs, *self.masks, *self.activity_penalties]


def write(model: StoredModel, graph: Graph, origin: Origin) -> Written:
    terms = [model.loss.terms.get(each) if model.loss else loss.NOT_STORED for each in graph.outputs]
    leaving = _simplified_ends(graph, terms)
    findings = Findings(leaving.all(), origin.has_sparse_tables)
    name = findings.definitions.new_name(class_name("" if _DEFAULT_NAME.fullmatch(graph.name) else graph.name, "Model"))
    outermost = ModelClass(name, path=(), prefix="", findings=findings)
    input_nodes = _simplified_inputs(graph, findings)
    inputs = [ends.model_input(node, findings.wiring) for node in input_nodes]
    is_double = graph.dtype_policy == "float64"
    parameters, tensors = _add_forward(outermost, inputs, input_nodes, leaving, is_double)
    outputs = [
        Output(
            variable_name(node), tensor, term, bool(term) and node in graph.output_masks, _left_to_the_loss(node, term)
        )
        for node, tensor, term in zip(graph.outputs, tensors, terms)
    ]

    unknown_penalties = _unknown_penalties(model, graph, findings)
    of_no_parameter = [f"{each.description} on {'/'.join(each.layer)}" for each in model.other_constraints]
    constrain, unknown_constraints = constraints.written(findings.parameters, of_no_parameter)
    penalty = penalties.method(findings.parameters, unknown_penalties)
    methods = {"penalty": penalty, "constrain": constrain, "reset_states": _reset_states(findings.states)}
    outermost.methods |= {name: method for name, method in methods.items() if method}

    settled = {}
    if any(isinstance(node.op, ops.Augmentation) for node in findings.wiring.nodes) and not findings.stubs:
        settled["inputs"] = "the model has the augmentations"
    if leaving.masks and not any(term and term.is_in_doubt for term in terms):
        settled["loss"] = "`loss` leaves the masked steps out"
    if (penalty or leaving.activity_penalties) and not unknown_penalties:
        settled["regularizers"] = "`loss` has them"
    if constrain and not unknown_constraints:
        settled["constraints"] = "the hook applies them"

    has_penalties = loss.Penalties(of_weights=bool(penalty), of_activity=bool(leaving.activity_penalties))
    first, *others = outermost.with_those_inside()
    source = findings.definitions.whole_file(
        heading=_heading(origin, graph, parameters, inputs, outputs),
        constants=loading.constants(origin, ends.example(inputs, graph.inputs, graph.in_inference), model, findings),
        main=[
            first.source(["self.double()"] if is_double else []),
            *(each.source() for each in others),
            loss.function(parameters, outputs, model.loss, has_penalties, findings.definitions),
            *loading.functions(name, origin, settled, has_constraints=bool(constrain)),
        ],
    )
    notes = _notes(terms, [*unknown_penalties, *unknown_constraints], findings)
    return Written(source, name, list(settled), findings.stubs, notes)


def _left_to_the_loss(output: Node, term: LossTerm | None) -> str:
    return output.op.name if term and term.finds_the_logits and loss.is_known(term) else ""


def _simplified_ends(graph: Graph, terms: Sequence[LossTerm | None]) -> _Ends:
    with_terms = list(zip(graph.outputs, terms))
    stored = _Ends(
        outputs=[node.inputs[0] if _left_to_the_loss(node, term) else node for node, term in with_terms],
        masks=[graph.output_masks[node] for node, term in with_terms if term and node in graph.output_masks],
        activity_penalties=[
            simplifying.beside(node, fused.ActivityPenalty(regularizer, is_divided), [node], ops.TensorType(()))
            for node, regularizer, is_divided in graph.activity_penalties
            if not regularizer.description
        ],
    )
    new = iter(simplifying.simplified(stored.all()))
    return _Ends(*([next(new) for _ in nodes] for nodes in stored))


def _simplified_inputs(graph: Graph, findings: Findings) -> list[Node]:
    by_name = {node.name: node for node in findings.wiring.nodes if isinstance(node.op, ops.Input)}
    return [by_name.get(node.name, node) for node in graph.inputs]


def _add_forward(
    owner: ModelClass, inputs: Sequence[ModelInput], nodes: Sequence[Node], leaving: _Ends, is_double: bool
) -> tuple[list[str], list[Tensor]]:
    """Returns the names of its parameters, and its outputs."""
    body = classes.new_body(owner)
    taken = [Tensor(body.parameter(each.name), each.type, each.order) for each in inputs]
    if is_double:
        taken = [
            each._replace(code=body.once(f"{each.code}.double()", each.code)) if each.type.is_float else each
            for each in taken
        ]
    results = classes.outputs_of(nesting.nested(nodes, leaving.all()), taken, owner, body)
    tensor_of = dict(zip(leaving.all(), results))
    outputs = [
        arranged(body, tensor_of[node], ends.order_of_output(node, tensor_of[node], owner.findings.wiring))
        for node in leaving.outputs
    ]
    for_the_loss = [arranged(body, tensor_of[node], order=None).code for node in leaving.masks]
    for_the_loss += _total(body, [tensor_of[node].code for node in leaving.activity_penalties])

    result = ", ".join(each.code for each in outputs)
    parameters = ["self", *body.parameters]
    if for_the_loss:
        parameters.append("for_loss=False")
        body.return_if("for_loss", ", ".join([result, *for_the_loss]))
    signature = lines.signature("forward", parameters, depth=1)
    returned = body.finish(result, is_major=len(outputs) > 1 or bool(for_the_loss))
    owner.methods["forward"] = [*signature, *lines.indented(returned)]
    return body.parameters, outputs


def _total(body: Body, terms: Sequence[Code]) -> list[Code]:
    if len(terms) < 2:
        return list(terms)
    total = body.variable("penalty", keeps_its_name=True)
    body.assign(total, invocation("sum", list(terms)), is_major=True)
    return [total]


def _reset_states(states: Sequence[str]) -> list[str]:
    body = [
        '"""Forgets what the stateful layers kept from the last batch."""',
        *(f"self.{each} = None" for each in states),
    ]
    return ["def reset_states(self):", *lines.indented(body)] if states else []


def _unknown_penalties(model: StoredModel, graph: Graph, findings: Findings) -> list[str]:
    return [
        *(
            f"{each} on {weight.key}"
            for weight in model.weights.values()
            for each in weight.penalties
            if each.description or weight not in findings.attribute_of
        ),
        *(
            f"{each.regularizer} on the output of {each.node.name}"
            for each in graph.activity_penalties
            if each.regularizer.description
        ),
        *(f"{Regularizer.of(each)} in {'/'.join(each.layer)}" for each in model.other_penalties),
    ]


def _heading(
    origin: Origin, graph: Graph, names: Sequence[str], inputs: Sequence[ModelInput], outputs: Sequence[Output]
) -> list[str]:
    takes = [
        f"{name} as Keras did"
        if each.order is None
        else f"{name} as {shown(shape_in_words(each.shape, each.open_axes))}"
        for name, each in zip(names, inputs)
    ]
    returns = []
    for output in outputs:
        words = f"the {output.kind} of {output.name}" if len(outputs) > 1 else output.kind
        returns.append(words if output.tensor.order is None else f"{words} as {shown(output_in_words(output.tensor))}")
    paragraphs = [
        f"The model in {shown(PurePath(origin.weights.path).name)}, for PyTorch.",
        f"It takes {_joined(takes)}, and returns {_joined(returns)}.",
    ]
    if without := dict.fromkeys(each.without for each in outputs if each.without):
        paragraphs[-1] += f" It leaves Keras's last {_joined(list(without))} to the loss."
    if "16" in graph.dtype_policy:
        paragraphs.append(f"The run computed in {shown(graph.dtype_policy)}. For that, use torch.autocast.")
    return lines.docstring(paragraphs, 0)


def _joined(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _notes(terms: Sequence[LossTerm | None], unknown: Sequence[str], findings: Findings) -> list[str]:
    notes = []
    if loss.NOT_STORED in terms:
        notes.append("The file stores no loss, so `loss` raises until you write `own_loss`.")
    elif own := [str(term.function) for term in terms if term and not loss.is_known(term)]:
        notes.append(
            f"The file does not have the code of {listed(own, 4)}, so `loss` raises until you write `own_loss`."
        )
    if unknown:
        notes.append(f"The file does not have the code of {listed(unknown, 4)}, so training raises until you add it.")
    if findings.not_initialized:
        notes.append(f"A new instance starts {listed(findings.not_initialized, 4)} otherwise than Keras did.")
    return notes
