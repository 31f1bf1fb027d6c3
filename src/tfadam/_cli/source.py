"""The arguments that name a checkpoint, and supply what it cannot tell."""

import argparse
from typing import Any

from tfadam import checkpoint
from tfadam.checkpoint._for_commands import Contents, contents_of

HELP = "a checkpoint: its prefix, any of its files, or its folder"


def add_arguments(parser: argparse.ArgumentParser, metavar: str) -> None:
    parser.add_argument("source", metavar=metavar, help=HELP)
    hints = parser.add_argument_group("what a file may not tell")
    hints.add_argument("--betas", nargs=2, type=float, metavar=("B1", "B2"), help="the optimizer's betas")
    hints.add_argument(
        "--owner",
        nargs=2,
        action="append",
        default=[],
        metavar=("PREFIX", "OPTIMIZER"),
        help="variables whose keys start so belong to this optimizer; the longest prefix wins; repeatable",
    )
    add_trainable(hints)


def add_trainable(parser: "argparse._ActionsContainer") -> None:
    parser.add_argument(
        "--trainable",
        action="append",
        metavar="KEY",
        help="each trainable weight, in the model's order, where Keras's moments have no names; repeatable",
    )


def add_architecture(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--architecture", metavar="JSON", help="the text of Keras's to_json, for a weights file")


def read(arguments: argparse.Namespace, architecture: str | None = None) -> Contents:
    owner_by_prefix = dict(arguments.owner)

    def owner(key: str) -> str | None:
        prefixes = [prefix for prefix in owner_by_prefix if key.startswith(prefix)]
        return owner_by_prefix[max(prefixes, key=len)] if prefixes else None

    owners = owner if owner_by_prefix else None
    return open_checkpoint(
        arguments.source, architecture=architecture, betas=arguments.betas, owners=owners, trainable=arguments.trainable
    )


def open_checkpoint(path: str, **hints: Any) -> Contents:
    return contents_of(checkpoint.read(path, **hints))
