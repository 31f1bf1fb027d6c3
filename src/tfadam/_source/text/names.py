"""Identifiers that are as close to a file's names as Python allows."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Iterable

_LONGEST = 40  # characters
OF_PYTHON = frozenset({*dir(builtins), "self", "l"})  # a linter takes the last for a 1


def identifier(text: str, fallback: str) -> str:
    """Returns a name that does not begin with an underscore, since those are torch's and ours."""
    in_ascii = "".join(each for each in unicodedata.normalize("NFKD", text) if not unicodedata.combining(each))
    name = re.sub(r"[^A-Za-z0-9]+", "_", in_ascii)[-_LONGEST:].strip("_")
    return f"{fallback}_{name}".rstrip("_") if not name or name[0].isdigit() else name


def class_name(text: str, fallback: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in identifier(text, fallback).split("_"))


class Namespace:
    """It gives out each name once."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._reserved = {*keyword.kwlist, *reserved}
        self.taken: set[str] = set()

    def new(self, wanted: str) -> str:
        name = f"{wanted}_" if wanted in self._reserved else wanted
        separator = "" if wanted[0].isupper() and not wanted[-1].isdigit() else "_"
        number = 1
        while name in self.taken or name in self._reserved:
            number += 1
            name = f"{wanted}{separator}{number}"
        self.taken.add(name)
        return name
