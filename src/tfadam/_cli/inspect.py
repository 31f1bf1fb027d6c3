"""`tfadam inspect`."""

import argparse
import json
import math
import sys

from tfadam import _schedules
from tfadam._cli import output, source
from tfadam._cli.output import Commands, finite_or_none
from tfadam._clock import has_underflowed
from tfadam.checkpoint import StoredAdam
from tfadam.checkpoint._for_commands import AdamRecord, Contents, Survey, UpdateGap

_SMALLEST_SHOWN_SHARE = 1e-4


def register(commands: Commands) -> None:
    about = "list a checkpoint's tensors and optimizers, and how much TensorFlow's rule matters to it"
    parser = commands.add_parser("inspect", help=about, description=about)
    source.add_arguments(parser, "PATH")
    source.add_architecture(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument("--model", action="store_true", help="list the stored layers in running order, and the loss")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    contents = source.read(arguments, arguments.architecture)
    if arguments.model:
        _show_the_model(contents, arguments.json)
        return
    with output.progress("Reading", sum(stored.nbytes for stored in contents.source.tensors.values())) as advance:
        survey = Survey(contents, advance)
    if arguments.json:
        json.dump(_as_data(contents, survey), sys.stdout, indent=2, allow_nan=False)
        print()
    else:
        _print(contents, survey)


def _show_the_model(contents: Contents, as_json: bool) -> None:
    from tfadam._cli import architecture

    if as_json:
        print(json.dumps(architecture.as_data(contents), indent=2))
    else:
        architecture.show(contents)


def _role(contents: Contents, key: str) -> str:
    if key in contents.weights:
        return "weight"
    return "state" if key in contents.inventory.state else "bookkeeping"


def _bytes_of(contents: Contents, role: str) -> int:
    return sum(stored.nbytes for key, stored in contents.source.tensors.items() if _role(contents, key) == role)


def _as_data(contents: Contents, survey: Survey) -> dict[str, object]:
    optimizers = zip(contents.optimizers, contents.inventory.optimizers, survey.update_gaps)
    return {
        "path": str(contents.source.path),
        "format": contents.source.format,
        "weight_bytes": _bytes_of(contents, "weight"),
        "state_bytes": _bytes_of(contents, "state"),
        "optimizers": [_optimizer_as_data(state, adam, gap) for state, adam, gap in optimizers],
        "not_finite": survey.not_finite,
        "unpaired": contents.inventory.unpaired,
        "notes": contents.inventory.notes,
        "tensors": [
            {"key": key, "dtype": each.dtype, "shape": each.shape, "bytes": each.nbytes, "role": _role(contents, key)}
            for key, each in contents.source.tensors.items()
        ],
    }


def _optimizer_as_data(state: StoredAdam, adam: AdamRecord, gap: UpdateGap | None) -> dict[str, object]:
    return {
        "name": state.name,
        "step": state.step,
        "beta1_power": finite_or_none(state.beta1_power),
        "beta2_power": finite_or_none(state.beta2_power),
        "settings": {
            name: finite_or_none(value) if isinstance(value, float) else _schedules.to_data(value)
            for name, value in state.settings.items()
        },
        "assumed": state.assumed,
        "unsupported": state.unsupported,
        "variables": {name: dict(zip(keys._fields, keys.all())) for name, keys in adam.slots.items()},
        "next_update_gap": gap and {name: finite_or_none(share) for name, share in gap._asdict().items()},
    }


def _print(contents: Contents, survey: Survey) -> None:
    tensors = contents.source.tensors
    output.print_table(
        ["tensor", "dtype", "shape", "size", "role"],
        (
            [key, each.dtype, list(each.shape), output.size(each.nbytes), _role(contents, key)]
            for key, each in tensors.items()
        ),
    )
    sizes = {role: output.size(_bytes_of(contents, role)) for role in ("weight", "state")}
    lines = [
        "",
        f"{contents.source.path}: {contents.source.format}, {len(tensors)} tensors",
        f"Weights: {sizes['weight']}. Optimizer state: {sizes['state']}.",
    ]
    for state, gap in zip(contents.optimizers, survey.update_gaps):
        lines += ["", *_describe(state, gap)]
    lines.append("" if contents.optimizers else "It has no Adam state.")
    for key, count in survey.not_finite.items():
        lines.append(f"NaN or infinity in the {'weights' if key in contents.weights else 'state'}: {count} in {key}")
    if not survey.not_finite:
        lines.append("Every number is finite.")
    output.print_lines([*lines, *contents.inventory.notes])


def _describe(state: StoredAdam, gap: UpdateGap | None) -> list[str]:
    def marked(name: str, value: object) -> str:
        shown = f"{name} {value:.7g}" if isinstance(value, float) else f"{name} {value}"
        return f"{shown} (assumed)" if name in state.assumed else shown

    settings = {"learning_rate": "not stored"} | dict(state.settings)
    heading = f"Adam {state.name!r}: {len(state.m)} variables"
    lines = [
        f"{heading} (pairing assumed)" if "pairing" in state.assumed else heading,
        f"  step unknown: {_why_the_step_is_unknown(state)}"
        if state.step is None
        else f"  {marked('step', state.step)}",
        f"  {', '.join(marked(name, value) for name, value in settings.items() if value is not False)}",
    ]
    lines += [f"  Unsupported: {sentence}" for sentence in state.unsupported]
    if gap and all(map(math.isfinite, gap)):
        lines.append(
            f"  The next update by torch's or optax's rule would differ by {_percentage(gap.same_epsilon)} "
            f"with this epsilon, and by {_percentage(gap.default_epsilon)} with their default."
        )
    return lines


def _why_the_step_is_unknown(state: StoredAdam) -> str:
    if state.beta1_power is None:
        return "the file has neither powers nor a count of steps"
    if has_underflowed(state.beta1_power) and has_underflowed(state.beta2_power):
        return "the powers have underflowed"
    if "beta2" in state.assumed:
        return "the powers belong to other betas (give them with --betas)"
    return "the powers do not fit the betas"


def _percentage(share: float) -> str:
    if share < _SMALLEST_SHOWN_SHARE:
        return f"less than {_SMALLEST_SHOWN_SHARE:.2%}"
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"
