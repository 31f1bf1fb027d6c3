"""Running the port itself, with its own modes and autograd, on weights and random numbers that we give it."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from tfadam._model import ops
from tfadam._state import Array

NumbersFor: TypeAlias = Callable[[ops.Draw], Array]
# What to multiply each tensor by before all are added up: an output by its number, and a layer's by a weight's name.
Cotangents: TypeAlias = Mapping[int | str, Array]


class TrialSetup(NamedTuple):
    weight: Callable[[str], Array]  # by name, in float32
    frozen: Collection[str] = ()  # as `resume` would freeze them
    watched: Collection[str] = ()  # the weights whose first use to report


class LayerUse(NamedTuple):
    """The first step in which a weight meets the data."""

    operation: str
    input: Array
    output: Array


@dataclass
class TrialPass:
    """One batch. What it has done to the port's state holds for the next, until the trial ends."""

    outputs: list[Array]  # as in the recorded pass
    uses: Mapping[str, LayerUse]
    weight_after: Callable[[str], Array]
    gradient: Callable[[Cotangents, Collection[str]], Mapping[str, Array]]  # of these weights; one may have none
    tolerance: float = 0.0  # where the port could not be kept from rounding more than float32 does
    # Only Keras tells these.
    output_masks: Sequence[Array | None] | None = None
    added_loss: float | None = None  # apart from the regularizers of weights


class Trial(Protocol):
    """It runs in float32 on the CPU, inside a context that leaves no trace in the port."""

    def run(self, inputs: Sequence[Array], *, training: bool, numbers_for: NumbersFor) -> TrialPass: ...
