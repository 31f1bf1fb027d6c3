"""`tfadam verify`."""

import argparse

from tfadam._cli.output import Commands, print_table, progress
from tfadam._cli.verify import machine
from tfadam._cli.verify.problems import recorded_names, recording
from tfadam._support.ulp import ROUNDING


def register(commands: Commands) -> None:
    about = "replay recordings of the real optimizers through every installed front end and device"
    commands.add_parser("verify", help=about, description=about).set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> None:
    front_ends = list(machine.front_ends())
    names = sorted(recorded_names(), key=lambda name: not name.startswith("tf1"))  # the default variant first
    rows = []
    broken = 0
    with progress("Replaying", len(names), is_long=True) as advance:
        for name in names:
            results = [machine.check(front_end, recording(name)) for front_end in front_ends]
            broken += sum(not result.keeps_promise for result in results if result)
            rows.append([name.removesuffix("-float32"), *map(_cell, results)])
            advance(1)
    print_table(["recording", *(front_end.name for front_end in front_ends)], rows)
    print("\nWeights, moments and powers after 40 steps. A dash: it has no meaning there.")
    print(f"Distances are in ULP of the largest element; where only rounding is promised, {ROUNDING} pass.")
    if any(front_end.tolerance != ROUNDING for front_end in front_ends):
        print(f"For TensorFlow and JAX on an accelerator, whose pow differs, {machine.ROUNDING_ON_A_DEVICE} pass.")
    if any(front_end.rounds_betas for front_end in front_ends):
        print("torch's kernel on an accelerator takes 1 - beta in float32, and may be off by that bias as well.")
    if broken:
        raise ValueError(f"{broken} promises are broken on this machine. Please report this table.")
    print("Every promise holds.")


def _cell(result: machine.Result | None) -> str:
    if result is None:
        return "-"
    if result.is_identical:
        return "identical"
    distance = f"{result.ulps:.2g} ULP"
    return distance if result.keeps_promise else f"{distance} BROKEN"
