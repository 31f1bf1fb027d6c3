"""Open points: the ways in which a resumed run may differ, and which only the user can settle."""

import enum
import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from tfadam._support.messages import listed

Accept: TypeAlias = str | Iterable[str]

PASS_EXPECTED = "Pass a real batch as example, and the old program's output on it as expected."
_MOST_FOR_A_WORD = 4
_MOST_PROBLEMS = 5


class Word(str, enum.Enum):
    """What `accept` takes, in the order in which an error lists them."""

    OUTPUTS = "outputs"
    ORDER = "order"
    UNCHECKED = "unchecked"
    INPUTS = "inputs"
    ASSUMED = "assumed"
    OPTIMIZER = "optimizer"
    GRADIENTS = "gradients"
    LOSS = "loss"
    REGULARIZERS = "regularizers"
    CONSTRAINTS = "constraints"
    AVERAGES = "averages"
    LAYERS = "layers"
    SETTINGS = "settings"


class OpenPoint(NamedTuple):
    word: Word | None  # None if it cannot be accepted, since there is nothing to go on with
    text: str  # with its remedy
    cause: BaseException | None = None  # what the model raised


def accepted_words(accept: Accept) -> frozenset[Word]:
    if not isinstance(accept, Iterable):
        raise TypeError(
            f'accept is {accept!r}, but must be a list of words, such as ["unchecked"]. Call without it: '
            "the error ends with the list to paste. Nothing was changed."
        )
    given = [accept] if isinstance(accept, str) else list(accept)
    known = [word.value for word in Word]
    if unknown := [each for each in given if each not in known]:
        raise ValueError(f"accept has {listed(unknown)}, but takes only {', '.join(known)}. Nothing was changed.")
    return frozenset(map(Word, given))


def lines(points: Sequence[OpenPoint]) -> list[str]:
    """Returns a line for each point. Where one word has many, the rest are counted."""
    texts: dict[Word | None, list[str]] = defaultdict(list)
    for word, text in dict.fromkeys((point.word, point.text) for point in points):
        texts[word].append(text)
    shown = [f"- {text}" for text in texts[None]]
    for word in Word:
        shown += [f"- {word.value}: {text}" for text in texts[word][:_MOST_FOR_A_WORD]]
        if len(texts[word]) > _MOST_FOR_A_WORD:
            shown.append(f"- {word.value}: There are {len(texts[word]) - _MOST_FOR_A_WORD} more of this kind.")
    return shown


def check(points: Sequence[OpenPoint], accepted: frozenset[Word], heading: str) -> None:
    """Raises one error for all points that are not accepted. It ends with the list to paste."""
    remaining = [point for point in points if point.word not in accepted]
    if not remaining:
        return
    message = [heading, *lines(remaining)]
    if any(point.word for point in remaining):
        words = [word.value for word in Word if any(point.word is word for point in points)]
        message.append(f"Settle each point, or go on in spite of them with accept={json.dumps(words)}")
    raise ValueError("\n".join(message)) from cause_of(remaining)


def cause_of(points: Iterable[OpenPoint]) -> BaseException | None:
    return next((point.cause for point in points if point.cause), None)


def misfit_error(path: object, problems: Sequence[str]) -> ValueError:
    """Returns the error for problems that nothing can accept, cut down to fit on one screen."""
    lines = [f"- {problem.removesuffix('.')}." for problem in dict.fromkeys(problems)]
    if len(lines) > _MOST_PROBLEMS + 1:
        lines[_MOST_PROBLEMS:] = [f"- There are {len(lines) - _MOST_PROBLEMS} more."]
    return ValueError("\n".join([f"{path} does not fit the model. Nothing was changed.", *lines]))
