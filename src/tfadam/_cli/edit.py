"""`tfadam convert`, `strip` and `reset`."""

import argparse
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfadam._cli import output, source
from tfadam.checkpoint import Checkpoint, _edit, _output


def register(commands: Any) -> None:
    def add(name: str, about: str, destination: str, plan: Callable[[Checkpoint, Any], _edit.Plan]) -> Any:
        parser = commands.add_parser(name, help=about, description=f"{about}. The source is never changed.")
        source.add_arguments(parser, "SRC")
        parser.add_argument("destination", metavar="DST", type=Path, help=destination)
        parser.add_argument("--force", action="store_true", help="replace DST if it exists")
        parser.set_defaults(run=_run, plan=plan)
        return parser

    convert = add(
        "convert",
        "write any checkpoint as safetensors, or as a name-based bundle",
        "NAME.safetensors; any other name is a bundle's prefix",
        lambda ck, given: _edit.convert(ck, given.destination, given.state),
    )
    convert.add_argument(
        "--state", action=argparse.BooleanOptionalAction,
        help="keep the optimizer's state (default: in a bundle, but not in safetensors)",
    )  # fmt: skip
    add(
        "strip",
        "keep only the weights, in the same kind of checkpoint",
        "a prefix for a bundle, else a file name",
        lambda ck, given: _edit.strip(ck, given.destination),
    )
    reset = add(
        "reset",
        "give a name-based checkpoint fresh Adam slots and powers, also if it has none",
        "the new bundle's prefix",
        lambda ck, given: _edit.reset(ck, given.variables, given.betas, given.scope),
    )
    reset.add_argument(
        "--variables", nargs="+", action="extend", default=[], metavar="PATTERN",
        help="names or shell patterns; other variables keep what they have "
        "(default: those that have slots, or else all floating-point weights)",
    )  # fmt: skip
    reset.add_argument("--scope", default="", help="the variable scope in which the graph calls minimize")


def _run(arguments: argparse.Namespace) -> None:
    ck = source.read(arguments)
    plan = arguments.plan(ck, arguments)
    total = sum(stored.nbytes for stored in plan.tensors.values())
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it, too, cleans up
    try:
        with (
            _output.staged(arguments.destination, arguments.force, ck._source.files) as staging,
            output.progress("Writing", total) as advance,
        ):
            plan.write(staging, advance)
    except OSError as error:
        if error.strerror is None:
            raise
        raise OSError(f"{arguments.destination} was not written: {error.strerror}.") from None
    finally:
        signal.signal(signal.SIGTERM, previous)
    before = sum(stored.nbytes for stored in ck._source.tensors.values())
    done = f"Wrote {arguments.destination}: {len(plan.tensors)} tensors, {output.size(total)}"
    for line in (f"{done} (the source has {len(ck.tensors)}, {output.size(before)}).", *plan.notes):
        print(output.printable(line))
