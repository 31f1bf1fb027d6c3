"""The run's regularizers, as the method `penalty`."""

from collections import defaultdict
from collections.abc import Sequence

from tfadam._model import Regularizer
from tfadam._source.parameters import Parameter
from tfadam._source.text import lines
from tfadam._source.text.literals import Code, literal, shown

_ABOUT = "The run's regularizers on its weights. Adam's weight_decay would be something else."


def term(regularizer: Regularizer, tensor: str) -> str:
    factors = {"abs": regularizer.l1, "square": regularizer.l2}
    return " + ".join(f"{literal(factor)} * {tensor}.{name}().sum()" for name, factor in factors.items() if factor)


def method(parameters: Sequence[Parameter], unknown: Sequence[str]) -> list[str]:
    """Returns nothing if the run had none. `unknown` describes those that cannot be written."""
    tensors: dict[Regularizer, list[Code]] = defaultdict(list)
    for parameter in parameters:
        for each in (each for each in parameter.weight.penalties if not each.description):
            tensors[each].append(Code(f"self.{parameter.name}"))
    if not (tensors or unknown):
        return []
    whole = " + ".join(term(regularizer, each) for regularizer, own in tensors.items() for each in own)
    if not unknown and lines.fits(f"return {whole}", 2):
        body = [f"return {whole}"]
    else:
        body = ["total = 0"] if tensors else []
        for regularizer, own in tensors.items():
            body += lines.statement("weights = ", literal(own), 2)
            body.append(f"total += sum({term(regularizer, 'weight')} for weight in weights)")
        if unknown:
            body += lines.comment(f"The file does not have the code of {'; '.join(map(shown, unknown))}.", 2)
            body.append(
                'raise NotImplementedError("Add the regularizers that tfadam could not write, and return the total.")'
            )
        else:
            body.append("return total")
    return ["def penalty(self):", *lines.indented([*lines.docstring([_ABOUT], 2), *body])]
