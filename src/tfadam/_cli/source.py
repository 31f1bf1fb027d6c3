"""The arguments that name a checkpoint, and supply what it cannot tell."""

import argparse

from tfadam import checkpoint


def add_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help="a checkpoint: its prefix, any of its files, or its folder")
    hints = parser.add_argument_group("what a file may not tell")
    hints.add_argument("--betas", nargs=2, type=float, metavar=("B1", "B2"), help="the optimizer's betas")
    hints.add_argument(
        "--owner", nargs=2, action="append", default=[], metavar=("PREFIX", "OPTIMIZER"),
        help="variables whose keys start so belong to this optimizer; the longest prefix wins; repeatable",
    )  # fmt: skip
    hints.add_argument(
        "--trainable", action="append", metavar="KEY",
        help="each trainable weight, in the model's order, where Keras's moments have no names; repeatable",
    )  # fmt: skip


def read(arguments: argparse.Namespace) -> checkpoint.Checkpoint:
    longest_first = sorted(arguments.owner, key=lambda pair: -len(pair[0]))

    def owner(key: str) -> str | None:
        return next((name for prefix, name in longest_first if key.startswith(prefix)), None)

    return checkpoint.read(
        arguments.source,
        betas=arguments.betas,
        owners=owner if longest_first else None,
        trainable=arguments.trainable,
    )
