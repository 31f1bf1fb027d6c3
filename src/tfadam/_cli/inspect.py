"""`tfadam inspect`."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tfadam._cli import output, source
from tfadam._state import Array, replay_power
from tfadam._variants import VARIANTS
from tfadam.checkpoint import Checkpoint, StoredAdam

_TORCH_EPSILON = 1e-8  # optax's default too
_PIECE = 1 << 18


def register(commands: Any) -> None:
    about = "list a checkpoint's tensors and optimizers, and how much TensorFlow's rule matters to it"
    parser = commands.add_parser("inspect", help=about, description=about)
    source.add_arguments(parser, "PATH")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    report = _report(source.read(arguments))
    if arguments.json:
        print(json.dumps(report, indent=2, allow_nan=False))
    else:
        _print(report)


def _report(ck: Checkpoint) -> dict[str, Any]:
    stored = ck._source.tensors
    state_keys = [key for key in stored if key not in ck.weights]
    state_bytes = sum(stored[key].nbytes for key in state_keys)
    not_finite: dict[str, int] = {}
    unread = set(state_keys)
    with output.progress("Reading the state", state_bytes) as advance:

        def load(key: str) -> Array:
            array = ck.tensors[key]
            if stored[key].is_float and (count := array.size - np.count_nonzero(np.isfinite(array))):
                not_finite[key] = int(count)
            unread.discard(key)
            advance(stored[key].nbytes)
            return array

        optimizers = [
            _optimizer(state, found.slots, load) for state, found in zip(ck._optimizers, ck._findings.optimizers)
        ]
        for key in sorted(unread):
            load(key)
    tensors = [
        {
            "key": key,
            "dtype": t.dtype,
            "shape": t.shape,
            "bytes": t.nbytes,
            "role": "weight" if key in ck.weights else "state",
        }
        for key, t in stored.items()
    ]
    return {
        "path": str(ck.path),
        "format": ck.format,
        "weight_bytes": sum(stored[key].nbytes for key in ck.weights),
        "state_bytes": state_bytes,
        "optimizers": optimizers,
        "not_finite": not_finite,
        "unpaired": ck.unpaired,
        "notes": ck.notes,
        "tensors": tensors,
    }


def _optimizer(state: StoredAdam, slots: dict[str, list[str]], load: Callable[[str], Array]) -> dict[str, Any]:
    return {
        "name": state.name,
        "step": state.step,
        "beta1_power": _finite(state.beta1_power),
        "beta2_power": _finite(state.beta2_power),
        "settings": {name: _finite(x) if isinstance(x, float) else x for name, x in state.settings.items()},
        "assumed": state.assumed,
        "variables": {name: dict(zip(("m", "v", "vhat"), keys)) for name, keys in slots.items()},
        "next_update_gap": _gaps(state, slots, load),
    }


def _finite(value: Any) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def _gaps(state: StoredAdam, slots: dict[str, list[str]], load: Callable[[str], Array]) -> dict[str, Any] | None:
    """How far torch's or optax's next update would be from TensorFlow's, as a share of its length.

    Their step is TensorFlow's with epsilon multiplied by sqrt(1 - beta2 ** t); all else cancels.
    """
    power, epsilon = state.beta2_power, state.settings["epsilon"]
    if power is None and state.step is not None and 0 <= np.float32(state.settings["beta2"]) < 1:
        power = replay_power(state.settings["beta2"], state.step)
    if power is None or not 0 <= power < 1 or VARIANTS[state.settings["variant"]].correction == "none":
        return None
    theirs = [each * math.sqrt(1 - power) for each in (epsilon, _TORCH_EPSILON)]
    length, gaps = 0.0, np.zeros(2)
    with np.errstate(all="ignore"):
        for keys in slots.values():
            ms, vs = load(keys[0]).ravel(), load(keys[-1]).ravel()
            for start in range(0, min(ms.size, vs.size), _PIECE):
                m, v = (np.abs(moment[start : start + _PIECE]).astype(np.float64) for moment in (ms, vs))
                update = m / ((root := np.sqrt(v)) + epsilon)
                length += np.square(update).sum()
                gaps += [np.square(m / (root + other) - update).sum() for other in theirs]
        if not length:
            return None
        return dict(zip(("same_epsilon", "default_epsilon"), map(_finite, np.sqrt(gaps / length))))


def _print(report: dict[str, Any]) -> None:
    rows = [[t["key"], t["dtype"], list(t["shape"]), output.size(t["bytes"]), t["role"]] for t in report["tensors"]]
    output.print_table(["tensor", "dtype", "shape", "size", "role"], rows)
    lines = [
        "",
        f"{report['path']}: {report['format']}, {len(rows)} tensors",
        f"Weights: {output.size(report['weight_bytes'])}. Optimizer state: {output.size(report['state_bytes'])}.",
    ]
    for optimizer in report["optimizers"]:
        lines += ["", *_describe(optimizer)]
    lines.append("" if report["optimizers"] else "It has no Adam state.")
    lines += [f"NaN or infinity in the state: {count} in {key}" for key, count in report["not_finite"].items()]
    if report["state_bytes"] and not report["not_finite"]:
        lines.append("Every number in the state is finite.")
    for line in lines + list(report["notes"]):
        print(output.printable(line))


def _describe(optimizer: dict[str, Any]) -> list[str]:
    def marked(name: str, value: Any) -> str:
        shown = f"{value:.7g}" if isinstance(value, float) else value
        return f"{name} {shown}{' (assumed)' * (name in optimizer['assumed'])}"

    step, gap = optimizer["step"], optimizer["next_update_gap"]
    lost = "step unknown: the powers have underflowed, or belong to other betas (--betas)"
    settings = {"learning_rate": "not stored"} | optimizer["settings"]
    guessed = " (pairing assumed)" if "pairing" in optimizer["assumed"] else ""
    lines = [
        f"Adam {optimizer['name']!r}: {len(optimizer['variables'])} variables{guessed}",
        f"  {lost if step is None else marked('step', step)}",
        f"  {', '.join(marked(name, value) for name, value in settings.items() if value is not False)}",
    ]
    if gap and None not in gap.values():
        lines.append(
            f"  The next update by torch's or optax's rule would differ by {100 * gap['same_epsilon']:.2g}% "
            f"with this epsilon, and by {100 * gap['default_epsilon']:.2g}% with their default."
        )
    return lines
