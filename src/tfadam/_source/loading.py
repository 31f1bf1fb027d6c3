"""The functions `load` and `load_weights`, and the constants that they use."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from tfadam._model import Node, StoredModel, Weight
from tfadam._source.modules import Findings
from tfadam._source.text import lines
from tfadam._source.text.literals import Code, invocation, literal


class Location(NamedTuple):
    """Where the written file finds one of the run's."""

    path: str
    is_from_its_own_folder: bool = False  # otherwise it is absolute, or from the working folder


class Origin(NamedTuple):
    weights: Location
    architecture: Location | None = None
    trainable: list[str] | None = None  # keys, for moments that have no names
    has_sparse_tables: bool = False  # whether the optimizer treats a sparse gradient otherwise than a dense one


def constants(origin: Origin, example: Code | None, model: StoredModel, findings: Findings) -> list[str]:
    written = _path("FILE", origin.weights)
    written += _path("ARCHITECTURE", origin.architecture) if origin.architecture else []
    written += lines.statement("TRAINABLE = ", literal(origin.trainable), 0) if origin.trainable else []
    of_stubs = {each.weight.key: each.name for each in findings.parameters if each.weight in findings.of_stubs}
    unused = [each for each in model.weights.values() if each not in findings.attribute_of]
    names = {**_names_of_twins(model, findings), **of_stubs, **dict.fromkeys(each.key for each in unused)}
    checks = {"example": example, "names": names, "layouts": dict.fromkeys(of_stubs)}
    about = "What tfadam checks the model on whenever it loads it."
    if names:
        about += " The names settle what numbers cannot tell apart."
    given = literal({keyword: value for keyword, value in checks.items() if value})
    return [*written, *lines.comment(about, 0), *lines.statement("CHECKS = ", given, 0)]


def _path(name: str, location: Location) -> list[str]:
    if location.is_from_its_own_folder:
        short = f"Path(__file__).parent / {literal(location.path)}"
        long = invocation("Path", Code("Path(__file__).parent"), location.path)
    else:
        short, long = literal(location.path), invocation("Path", location.path)
    return lines.statement(f"{name} = ", short if lines.fits(f"{name} = {short}", 0) else long, 0)


def _names_of_twins(model: StoredModel, findings: Findings) -> dict[str, str]:
    """Returns the attribute of each layer that has a twin of its shapes, equally far from the inputs.

    Two such layers may give the same outputs when they are exchanged, and yet be trained or used in different ways.
    """
    depths: dict[Node, int] = {}
    alike: dict[Hashable, dict[Weight, Node]] = defaultdict(dict)
    for node in findings.wiring.nodes:
        weights = list(node.layer.weights.values())
        depths[node] = max((depths[each] for each in node.operands), default=0) + bool(weights)
        if weights and weights[0] in findings.attribute_of.keys() - findings.of_stubs:
            alike[depths[node], tuple(each.shape for each in weights)][weights[0]] = node
    groups = {key: group.name for group in model.groups for key in group.tensor_names()}
    return {
        groups[weight.key] if node.layer.part else node.name: findings.attribute_of[weight]
        for twins in alike.values()
        if len({node.name for node in twins.values()}) > 1
        for weight, node in twins.items()
    }


def functions(model: str, origin: Origin, settled: Mapping[str, str], has_constraints: bool) -> list[list[str]]:
    """`settled` has the open points that the written file settles, each with the reason."""
    opening = ["import tfadam", ""]
    hints = {name: Code(name.upper()) for name in ("architecture", "trainable") if getattr(origin, name)}
    if hints:
        opening.append(f"path = {invocation('tfadam.checkpoint.read', Code('path'), **hints)}")
    load = [
        '"""Returns the model with the run\'s weights, and the Adam that goes on from its last step."""',
        *opening,
        f"model = {model}()",
        *(f"accept = [{literal(word)}, *accept]  # {reason}" for word, reason in settled.items()),
    ]
    resumed = "tfadam.torch.resume(model, path, accept=accept, **(CHECKS | settings))"
    if has_constraints:
        hook = "optimizer.register_step_post_hook(lambda *_: model.constrain())"
        load += [f"optimizer = {resumed}", hook, "return model, optimizer"]
    else:
        load.append(f"return model, {resumed}")
    load_weights = [
        '"""Returns the model with the run\'s weights, for inference."""',
        *opening,
        f"return tfadam.torch.load_weights({model}(), path, **(CHECKS | checks)).eval()",
    ]
    return [
        ["def load(path=FILE, accept=(), **settings):", *lines.indented(load)],
        ["def load_weights(path=FILE, **checks):", *lines.indented(load_weights)],
    ]
