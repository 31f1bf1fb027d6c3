"""`tfadam diff`."""

import argparse
import json

from tfadam._cli import output, source
from tfadam._cli.output import Commands
from tfadam.checkpoint._for_commands import Difference, Gap, difference


def register(commands: Commands) -> None:
    about = "compare two checkpoints, tensor by tensor"
    parser = commands.add_parser(
        "diff", help=about, description=f"{about}. The status is 1 if they differ, 2 on an error."
    )
    parser.add_argument("a", metavar="A", help=source.HELP)
    parser.add_argument("b", metavar="B", help="another, in any format")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.set_defaults(run=_run, status_of_error=2)


def _run(arguments: argparse.Namespace) -> int:
    a = source.open_checkpoint(arguments.a).source.tensors
    b = source.open_checkpoint(arguments.b).source.tensors
    with output.progress("Comparing", sum(stored.nbytes for stored in a.values())) as advance:
        found = difference(a, b, advance)
    if arguments.json:
        print(json.dumps(_as_data(found), indent=2, allow_nan=False))
    else:
        _print(found)
    return 1 if found.exists else 0


def _as_data(found: Difference) -> dict[str, object]:
    different = {
        key: {"max_abs": output.finite_or_none(gap.largest), "max_ulp": gap.largest_ulps, "mismatch": gap.mismatch}
        for key, gap in found.gaps.items()
    }
    return {
        "only_in_a": found.only_in_a,
        "only_in_b": found.only_in_b,
        "different": different,
        "identical": found.identical,
    }


def _print(found: Difference) -> None:
    if not found.exists:
        print(f"All {found.identical} tensors are identical.")
        return
    rows = [[key, "", "", "only in A"] for key in found.only_in_a]
    rows += [[key, "", "", "only in B"] for key in found.only_in_b]
    rows += [[key, *_cells(gap)] for key, gap in found.gaps.items()]
    output.print_table(["tensor", "largest gap", "in ULP", "note"], rows)
    print(
        f"\nDifferent: {len(found.gaps)}. Only in A: {len(found.only_in_a)}. Only in B: {len(found.only_in_b)}. "
        f"Identical: {found.identical}."
    )


def _cells(gap: Gap) -> list[str]:
    return [
        "" if gap.largest is None else f"{gap.largest:.3g}",
        "" if gap.largest_ulps is None else str(gap.largest_ulps),
        gap.mismatch or "",
    ]
