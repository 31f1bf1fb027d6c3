"""`tfadam verify`."""

import argparse
from typing import Any

from tfadam._cli.output import print_table, progress
from tfadam._verify import machine
from tfadam._verify.problems import ROUNDING, recording


def register(commands: Any) -> None:
    about = "replay recordings of the real optimizers through every installed front end and device"
    commands.add_parser("verify", help=about, description=about).set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    front_ends, rows, broken = list(machine.front_ends()), [], 0
    with progress("Replaying", len(machine.RECORDED), is_long=True) as advance:
        for name in machine.RECORDED:
            recorded = recording(name)
            results = [machine.check(front_end, recorded) for front_end in front_ends]
            broken += sum(not result.keeps_promise for result in results if result)
            rows.append([name.removesuffix("-float32"), *map(_cell, results)])
            advance(1)
    print_table(["recording", *(front_end.name for front_end in front_ends)], rows, may_wrap=False)
    print("\nWeights, moments and powers after 40 steps. A dash: it has no meaning there.")
    print(f"Distances are in ULP of the largest element; where only rounding is promised, {ROUNDING} pass.")
    if broken:
        raise ValueError(f"{broken} promises are broken on this machine. Please report this table.")
    print("Every promise holds.")


def _cell(result: machine.Result | None) -> str:
    if result is None:
        return "-"
    return "identical" if result.is_identical else f"{result.ulps:.2g} ULP{'' if result.keeps_promise else ' BROKEN'}"
