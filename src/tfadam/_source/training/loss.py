"""The function `loss`: each output's loss with its weight, its mask and its reduction, and the penalties."""

from collections.abc import Sequence
from typing import NamedTuple

from tfadam._model import KerasObject, Loss, LossTerm
from tfadam._source.definitions import NAME, Definitions
from tfadam._source.tensors import Tensor, output_in_words
from tfadam._source.text import lines
from tfadam._source.text.body import Body
from tfadam._source.text.literals import Code, invocation, literal, shown
from tfadam._source.training import losses
from tfadam._source.training.losses import Compared, Losses

NOT_STORED = LossTerm(KerasObject(""))
_MEANS = ("auto", "sum_over_batch_size", "mean", "mean_with_sample_weight")
_SUMS = ("sum", "none", None)  # training on an unreduced loss adds it up


class Output(NamedTuple):
    name: str
    tensor: Tensor  # as the model returns it
    term: LossTerm | None
    is_masked: bool
    without: str  # the stored softmax or sigmoid that the model leaves to the loss

    @property
    def are_logits(self) -> bool:
        return bool(self.without or (self.term and self.term.function.settings.get("from_logits")))

    @property
    def kind(self) -> str:
        return "logits" if self.are_logits else "outputs"


def is_known(term: LossTerm) -> bool:
    function = term.function
    others = [value for name, value in function.settings.items() if name not in losses.KNOWN_SETTINGS]
    has_a_usual_reduction = function.settings.get("reduction", "auto") in (*_MEANS, *_SUMS)
    has_an_axis = isinstance(function.settings.get("axis", -1), int)
    return function.name in losses.WRITERS and has_a_usual_reduction and has_an_axis and not any(others)


class Penalties(NamedTuple):
    of_weights: bool
    of_activity: bool


def function(
    inputs: Sequence[str], outputs: Sequence[Output], loss: Loss | None, penalties: Penalties, definitions: Definitions
) -> list[str]:
    body = Body([*definitions.not_for_variables, "own_loss"], depth=1)
    arguments = [body.parameter(name) for name in inputs]
    has_several = len(outputs) > 1

    def named(output: Output, word: str) -> str:
        return f"{output.name}_{word}" if has_several else word

    results = [body.variable(named(each, each.kind), keeps_its_name=True) for each in outputs]
    masks = {
        n: body.variable(named(each, "mask"), keeps_its_name=True) for n, each in enumerate(outputs) if each.is_masked
    }
    activity = [body.variable("activity_penalty", keeps_its_name=True)] if penalties.of_activity else []
    has_more = bool(masks or activity)
    called = invocation("model", *arguments, for_loss=has_more or None)
    body.assign(", ".join([*results, *masks.values(), *activity]), called)

    terms, about = [], []
    for number, output in enumerate(outputs):
        if output.term:
            word = "labels" if "crossentropy" in output.term.function.name else "targets"
            given = body.parameter(named(output, word))
            compared = _compared(output, results[number], given, loss, body)
            value = _reduced(compared, output, masks.get(number), loss, definitions)
            terms.append(body.variable(named(output, "loss") if has_several else "value", keeps_its_name=True))
            weighted = value if output.term.weight == 1 else f"{literal(output.term.weight)} * {value}"
            body.assign(terms[-1], weighted, is_major=has_several)
            about.append(_described(output, compared, body.parameters[-1]))
    terms += [*activity, *([Code("model.penalty()")] if penalties.of_weights else [])]
    fits_a_line = len(terms) < 5 and sum(len(each.name) for each in outputs if has_several) < 60
    total = " + ".join(terms) if fits_a_line else invocation("sum", terms)
    returned = body.finish(total, is_major=has_several)
    return [
        *lines.signature("loss", ["model", *body.parameters], 0),
        *lines.indented([*lines.docstring([" ".join(about)], 1), *returned]),
    ]


def _compared(output: Output, result: Code, given: Code, loss: Loss | None, body: Body) -> Compared:
    assert output.term
    tensor, function = output.tensor, output.term.function
    axis = function.settings.get("axis", -1) if is_known(output.term) else -1
    dim = axis if tensor.order is None else tensor.dim(axis) % tensor.rank
    return Compared(
        name=function.name,
        settings=function.settings,
        output=result,
        given=given,
        are_logits=output.are_logits,
        dim=dim,
        rank=tensor.type.rank,
        has_one_class=tensor.order is not None and tensor.shape[dim] == 1,
        adds_epsilon_in_logs=bool(loss and loss.adds_epsilon_in_logs),
        body=body,
    )


def _reduced(compared: Compared, output: Output, mask: Code | None, loss: Loss | None, definitions: Definitions) -> str:
    assert output.term
    if is_known(output.term):
        each = losses.WRITERS[compared.name](compared)
    else:
        each = Losses(invocation(_own_loss(output.term, definitions), compared.output, compared.given))
    is_a_mean = compared.settings.get("reduction", "auto") not in _SUMS
    if is_a_mean and not mask and each.mean:
        return each.mean
    of_samples = _losses(compared.body, each.unreduced)
    if is_a_mean and not mask:
        return f"{of_samples}.mean()"
    if each.is_of_each_element:
        of_samples = _losses(compared.body, f"{of_samples}.mean({compared.dim})")
    if not mask:
        return f"{of_samples}.sum()"
    if (ignored := compared.settings.get("ignore_class")) is not None:
        mask = compared.body.once(f"{mask} & ({losses.class_numbers(compared)} != {literal(ignored)})", like=mask)
    if not is_a_mean:
        return f"({of_samples} * {mask}).sum()"
    if loss and not loss.averages_over_unmasked_steps:
        return f"({of_samples} * {mask}).mean()"
    return f"({of_samples} * {mask}).sum() / {mask}.sum().clamp(min=1)"


def _losses(body: Body, expression: str) -> Code:
    variable = body.variable("losses", keeps_its_name=True)
    body.assign(variable, expression)
    return variable


def _own_loss(term: LossTerm, definitions: Definitions) -> Code:
    if term is NOT_STORED:
        about, message = "The file stores no loss.", "The file stores no loss"
    else:
        about, message = (
            f"The run's loss was {shown(term.function)}.",
            "The file does not have the code of the run's loss",
        )
    body = lines.docstring([f"{about} Write it here, and return a value for each sample."], 1)
    body.append(f'raise NotImplementedError("{message}. Write it in this function.")')
    return definitions.define("own_loss", [f"def {NAME}(outputs, targets):", *lines.indented(body)])


def _described(output: Output, compared: Compared, parameter: str) -> str:
    assert output.term
    if not is_known(output.term):
        return f"It raises until you have written the loss for `{parameter}`."
    text = f"{shown(output.term.function).removesuffix('()')}, for {parameter}"
    if output.tensor.order is None:
        return f"{text}."
    if compared.name == "sparse_categorical_crossentropy":
        return f"{text} that are class numbers, as {shown(output_in_words(output.tensor, without=compared.dim))}."
    return f"{text} as {shown(output_in_words(output.tensor))}."
