"""`tfadam port`: its arguments. The work is in `porting`, which takes longer to import."""

import argparse

from tfadam._cli import source
from tfadam._cli.output import Commands


def register(commands: Commands) -> None:
    about = "write the PyTorch model of a Keras file, with its loss and a function that resumes the run"
    parser = commands.add_parser("port", help=about, description=about)
    parser.add_argument("source", metavar="FILE", help="an .h5, a .keras or a SavedModel")
    parser.add_argument(
        "-o", "--output", metavar="MODEL.py", help="the file to write; by default the source is printed"
    )
    source.add_architecture(parser)
    source.add_trainable(parser)
    parser.add_argument("--force", action="store_true", help="replace MODEL.py if it exists")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from tfadam._cli import porting

    return porting.port(
        arguments.source, arguments.output, arguments.architecture, arguments.trainable, arguments.force
    )
