"""`tfadam convert`, `strip`, `reset` and `rename`."""

import argparse
import contextlib
import functools
import signal
from collections.abc import Callable, Iterator

from tfadam._cli import output, source
from tfadam._cli.output import Commands
from tfadam.checkpoint._for_commands import Contents, Edited, convert, new_keys, parse_destination, rename, reset, strip

_BUNDLE_OR_SAFETENSORS = "NAME.safetensors; any other name is a bundle's prefix"


def register(commands: Commands) -> None:
    def add(
        name: str, run: Callable[[argparse.Namespace], None], about: str, destination: str
    ) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=about, description=f"{about}. The source is never changed.")
        source.add_arguments(parser, "SRC")
        parser.add_argument("destination", metavar="DST", help=destination)
        parser.add_argument("--force", action="store_true", help="replace DST if it exists")
        parser.set_defaults(run=functools.partial(_with_destination, run))
        return parser

    parser = add(
        "convert", _convert, "write any checkpoint as safetensors, or as a name-based bundle", _BUNDLE_OR_SAFETENSORS
    )
    parser.add_argument(
        "--state",
        action=argparse.BooleanOptionalAction,
        help="keep the optimizer's state (default: in a bundle, but not in safetensors)",
    )
    parser.add_argument(
        "--ema",
        action="store_true",
        help="write the moving averages as the weights; DST may then also be a Keras file of the source's kind",
    )

    add(
        "strip",
        _strip,
        "keep only the weights, in the same kind of checkpoint",
        "a prefix for a bundle, else a file name",
    )

    about = "give a name-based checkpoint fresh Adam slots and powers, also if it has none"
    parser = add("reset", _reset, about, _BUNDLE_OR_SAFETENSORS)
    parser.add_argument(
        "--variables",
        nargs="+",
        action="extend",
        default=[],
        metavar="PATTERN",
        help="names or shell patterns; other variables keep what they have "
        "(default: those that have slots, or else all floating-point weights)",
    )
    parser.add_argument("--scope", default="", help="the variable scope in which the graph calls minimize")
    parser.add_argument("--global-step", type=int, metavar="N", help="also set global_step (default: it stays)")

    parser = add("rename", _rename, "rename variables; their slots follow them", _BUNDLE_OR_SAFETENSORS)
    parser.add_argument("pattern", metavar="PATTERN", help="a regular expression, as Python's re.sub takes it")
    parser.add_argument("replacement", metavar="REPLACEMENT", help=r"what each match becomes; \1 is its first group")
    parser.add_argument("--dry-run", action="store_true", help="list the new names, and write nothing")


def _with_destination(run: Callable[[argparse.Namespace], None], arguments: argparse.Namespace) -> None:
    arguments.destination = parse_destination(arguments.destination)
    run(arguments)


def _convert(arguments: argparse.Namespace) -> None:
    contents = source.read(arguments)
    _write(arguments, contents, convert(contents, arguments.destination, arguments.state, arguments.ema))


def _strip(arguments: argparse.Namespace) -> None:
    contents = source.read(arguments)
    _write(arguments, contents, strip(contents))


def _reset(arguments: argparse.Namespace) -> None:
    contents = source.read(arguments)
    result = reset(
        contents,
        arguments.destination,
        patterns=arguments.variables,
        betas=arguments.betas,
        scope=arguments.scope,
        global_step=arguments.global_step,
    )
    _write(arguments, contents, result)


def _rename(arguments: argparse.Namespace) -> None:
    contents = source.read(arguments)
    changes = new_keys(contents, arguments.pattern, arguments.replacement)
    result = rename(contents, arguments.destination, changes)
    output.print_table(["tensor", "new name"], sorted(changes.items()))
    if arguments.dry_run:
        print(f"{len(changes)} tensors would be renamed. Nothing was written.")
    else:
        _write(arguments, contents, result)


def _write(arguments: argparse.Namespace, contents: Contents, result: Edited) -> None:
    destination = arguments.destination
    tensors = result.draft.tensors
    total = sum(stored.nbytes for stored in tensors.values())
    try:
        with _cleaning_up_when_killed(), output.progress("Writing", total) as advance:
            notes = result.write(destination, contents.source, arguments.force, advance)
    except OSError as error:
        if error.strerror is None:
            raise
        raise OSError(f"{destination} was not written: {error.strerror}.") from None
    original = contents.source.tensors
    before = f"{len(original)}, {output.size(sum(stored.nbytes for stored in original.values()))}"
    summary = f"Wrote {destination}: {len(tensors)} tensors, {output.size(total)} (the source has {before})."
    output.print_lines([summary, *notes])


@contextlib.contextmanager
def _cleaning_up_when_killed() -> Iterator[None]:
    """Makes the signals that end a process unwind the stack, as Ctrl-C does. One that is ignored stays so."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP", "SIGQUIT") if hasattr(signal, name)]
    with contextlib.ExitStack() as restore:
        for number in numbers:
            if signal.getsignal(number) is signal.SIG_DFL:
                restore.callback(signal.signal, number, signal.signal(number, signal.default_int_handler))
        yield
