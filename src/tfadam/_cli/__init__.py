"""The `tfadam` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from tfadam._cli import demo, edit, inspect, verify
from tfadam._cli.output import printable


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="tfadam", description="TensorFlow's Adam, bit for bit, and tools for its checkpoints."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (demo, verify, inspect, edit):
        module.register(commands)
    arguments = parser.parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    try:
        return arguments.run(arguments) or 0
    except BrokenPipeError:
        return 141
    except (ValueError, OSError) as error:
        print(f"tfadam: {printable(str(error))}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("tfadam: interrupted", file=sys.stderr)
        return 130
