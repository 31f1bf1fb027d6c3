"""`tfadam inspect --model`: the stored layers in running order, for those whose old code is lost."""

from tfadam._cli import output
from tfadam._model import NoGraph, Outline, outline_of, read
from tfadam.checkpoint._for_commands import Contents


def _outline(contents: Contents) -> Outline:
    model = read(contents)
    if isinstance(model.graph, NoGraph):
        raise ValueError(f"{contents.source.path} has no architecture to show: {model.graph.reason}.")
    return outline_of(model, model.graph)


def as_data(contents: Contents) -> dict[str, object]:
    found = _outline(contents)
    return found._asdict() | {"layers": [each._asdict() for each in found.layers]}


def show(contents: Contents) -> None:
    found = _outline(contents)
    rows = [(each.name, each.kind, _shape(each.shape), ", ".join(each.takes), each.settings) for each in found.layers]
    output.print_table(("layer", "kind", "output", "takes", "settings"), rows)
    lines = ["", f"Outputs: {', '.join(found.outputs)}", f"Loss: {found.loss or 'not stored'}"]
    lines += [f"Regularizer: {each}" for each in found.regularizers]
    lines += [f"Constraint: {each}" for each in found.constraints]
    if found.unknown:
        lines.append(f"tfadam cannot run: {', '.join(found.unknown)}")
    output.print_lines(lines)


def _shape(shape: tuple[int | None, ...] | None) -> str:
    return "?" if shape is None else str(shape)
