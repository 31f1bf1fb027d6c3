"""One forward pass of the user's model, recorded so that any part of it can run again on other weights."""

import functools
import operator
import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from tfadam._model import ops
from tfadam._resume.port.trial import Trial, TrialSetup
from tfadam._state import Array, Shape
from tfadam._support.graphs import inputs_first

_Result = TypeVar("_Result")
_LIBRARIES = ("tfadam", "torch", "keras", "jax", "flax", "contextlib", "functools")
_LONGEST_ERROR = 400  # characters


@dataclass(eq=False)
class Value:
    """A tensor in the pass: `compute(*operands)` in float32, on NumPy arrays. An input or a weight has no `compute`."""

    name: str  # of the operation, or of the weight
    shape: Shape | None  # None for the tuple of an operation that has several results
    operands: Sequence["Value"] = ()
    compute: Callable[..., Any] | None = None
    is_weight: bool = False
    line: str = ""  # in the user's code, as "model.py:31"
    settings: dict[str, object] = field(default_factory=dict)

    def item(self, number: int, shape: Shape) -> "Value":
        return Value("", shape, [self], lambda results: results[number], line=self.line)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value}" for name, value in self.settings.items())
        return f"{self.name}({shown})" if shown else self.name


class NotRunError(Exception):
    """The port cannot be run or followed. The message says why, and the cause is what the port raised, if it did."""

    def __init__(self, reason: str, remedy: str = "", steps_taken: int = 0) -> None:
        super().__init__(reason)
        self.remedy = remedy
        self.steps_taken = steps_taken  # of several attempts, the one that got furthest tells most

    @classmethod
    def raised_on(cls, shapes: Sequence[Shape], error: Exception, remedy: str, steps_taken: int = 0) -> "NotRunError":
        said = " ".join(str(error).split())
        said = said if len(said) <= _LONGEST_ERROR else f"{said[:_LONGEST_ERROR]}..."
        inputs = f"an input of shape {shapes[0]}" if len(shapes) == 1 else f"inputs of the shapes {list(shapes)}"
        failure = cls(f"on {inputs} it raised {type(error).__name__}: {said.rstrip('.')}", remedy, steps_taken)
        failure.__cause__ = error
        return failure

    def on_the_example(self) -> ValueError:
        """Returns the error for a port that fails on the caller's own example, which nothing can settle."""
        return ValueError(f"the model does not run on example: {self}. Mend one of the two. Nothing was changed.")


class UsePosition(NamedTuple):
    rank: int  # among the pass's uses of weights
    upstream: int  # a bit for the rank of each use that leads to it


@dataclass
class ForwardPass:
    inputs: list[Value]
    example: list[Array]
    outputs: list[Value]
    own_weight: Callable[[str], Array]  # what the model holds now
    start_trial: Callable[[TrialSetup], AbstractContextManager[Trial]]  # on inputs of the same structure
    augmentations: Sequence[ops.Augmentation] = ()  # those of its layers that are Keras's own

    @functools.cached_property
    def values(self) -> list[Value]:
        """The values that lead to the outputs, each after its operands."""
        return inputs_first([*self.inputs, *self.outputs], lambda value: value.operands)

    @functools.cached_property
    def from_inputs(self) -> set[Value]:
        found = set(self.inputs)
        for value in self.values:
            if not found.isdisjoint(value.operands):
                found.add(value)
        return found

    @functools.cached_property
    def uses(self) -> dict[Value, list[str]]:
        """The weights that meet the data at each value, in running order."""
        uses = {}
        for value in self.values:
            if value in self.from_inputs:
                others = [each for each in value.operands if each not in self.from_inputs]
                if names := [each.name for each in inputs_first(others, lambda each: each.operands) if each.is_weight]:
                    uses[value] = names
        return uses

    @functools.cached_property
    def first_uses(self) -> dict[str, UsePosition]:
        ranks = {value: rank for rank, value in enumerate(self.uses)}
        upstream: dict[Value, int] = {}
        found: dict[str, UsePosition] = {}
        for value in self.values:
            upstream[value] = functools.reduce(operator.or_, (upstream[each] for each in value.operands), 0)
            for name in self.uses.get(value, ()):
                found.setdefault(name, UsePosition(ranks[value], upstream[value]))
            if value in ranks:
                upstream[value] |= 1 << ranks[value]
        return found

    def run(self, weight: Callable[[str], Array], inputs: Sequence[Array]) -> list[Array]:
        """Returns the outputs. It holds each value only while that is needed."""
        takers = Counter(operand for value in self.values for operand in value.operands) + Counter(self.outputs)
        arrays: dict[Value, Any] = dict(zip(self.inputs, inputs))
        for value in self.values:
            if value.is_weight:
                arrays[value] = weight(value.name)
            elif value.compute is not None:
                arrays[value] = value.compute(*(arrays[each] for each in value.operands))
            for operand in value.operands:
                takers[operand] -= 1
                if not takers[operand]:
                    del arrays[operand]
        return [arrays[value] for value in self.outputs]


def call_the_port(function: Callable[..., _Result], /, *args: object, **kwargs: object) -> _Result:
    """Marks the place on the stack at which the user's model begins."""
    return function(*args, **kwargs)


def user_line() -> str:
    """Returns the innermost line of the running model that is in no framework, if it has one."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        if frame.f_code is call_the_port.__code__:
            break
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES:
            return f"{os.path.basename(frame.f_code.co_filename)}:{line}"
    return ""
