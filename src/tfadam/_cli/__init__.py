"""The `tfadam` command."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from tfadam._cli import demo, diff, edit, inspect, port
from tfadam._cli.output import printable
from tfadam._cli.verify import command as verify_command

_STATUS_OF_BROKEN_PIPE = 141
_STATUS_OF_INTERRUPT = 130


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tfadam", description="TensorFlow's Adam, bit for bit, and tools for its checkpoints."
    )
    parser.set_defaults(status_of_error=1)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, verify_command, port, inspect, diff, edit):
        module.register(commands)
    arguments = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return arguments.run(arguments) or 0
    except BrokenPipeError:
        return _STATUS_OF_BROKEN_PIPE
    except (ValueError, OSError) as error:
        print(f"tfadam: {printable(str(error))}", file=sys.stderr)
        return arguments.status_of_error
    except KeyboardInterrupt:
        print("tfadam: interrupted", file=sys.stderr)
        return _STATUS_OF_INTERRUPT
