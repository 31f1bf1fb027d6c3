"""Values as source. All that comes from a file enters the source through this module or through `names`."""

import math
import re
from collections.abc import Mapping

import numpy as np

_LONGEST_SHOWN = 90  # characters


class Code(str):
    """An expression. Any other string is data, and `literal` puts it in quotes."""


def literal(value: object) -> Code:
    if isinstance(value, Code):
        return value
    if isinstance(value, str):
        quote = "'" if value.count('"') > value.count("'") else '"'
        return Code(quote + value.encode("unicode_escape").decode().replace(quote, f"\\{quote}") + quote)
    if value is None or isinstance(value, (bool, int)):
        return Code(repr(value))
    if isinstance(value, float):
        return Code(_number(value))
    if isinstance(value, tuple):
        return Code(f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})")
    if isinstance(value, list):
        return Code(f"[{', '.join(map(literal, value))}]")
    if isinstance(value, Mapping):
        return Code(f"{{{', '.join(f'{literal(key)}: {literal(each)}' for key, each in value.items())}}}")
    raise TypeError(f"a {type(value).__name__} has no literal")


def _number(value: float) -> str:
    """Returns the shortest text that gives the same float32, which is what the user typed before Keras rounded it."""
    if math.isnan(value):
        return "torch.nan"
    if abs(value) > float(np.finfo(np.float32).max):
        return "torch.inf" if value > 0 else "-torch.inf"
    if value == 0 or 0.01 <= abs(value) < 1e6:
        return np.format_float_positional(np.float32(value), trim="0")
    return re.sub(r"\.(?=e)|\+", "", np.format_float_scientific(np.float32(value), exp_digits=1))


def invocation(function: str, *arguments: object, **keywords: object) -> Code:
    """Returns a call. A keyword that is None is left out."""
    named = [f"{name}={literal(value)}" for name, value in keywords.items() if value is not None]
    return Code(f"{function}({', '.join([*map(literal, arguments), *named])})")


def unless(value: object, default: object) -> object:
    """Returns None for a keyword that is at torch's default."""
    return None if value == default else value


def compact(sizes: tuple[int, ...]) -> int | tuple[int, ...]:
    """Returns one number for all axes, where they have the same."""
    return sizes[0] if len(set(sizes)) == 1 else sizes


def shown(text: object) -> str:
    """Returns a file's text for a docstring or a comment: escaped, on one line, and cut short."""
    escaped = ""
    for character in str(text):
        if len(escaped) > _LONGEST_SHOWN:
            return f"{escaped}..."
        escaped += character.encode("unicode_escape").decode().replace('"', '\\"')
    return escaped
