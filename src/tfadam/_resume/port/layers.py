"""A port as a list of layers, each in Keras's terms whatever its own layout."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tfadam._model import Regularizer
from tfadam._model.weights.groups import Part, WeightGroup
from tfadam._resume.open_points import OpenPoint
from tfadam._resume.port.forward_pass import ForwardPass, NotRunError
from tfadam._settings import Settings
from tfadam._state import Array, Shape


@dataclass(eq=False)
class PortLayer(WeightGroup):
    second_bias: str | None = None  # torch's bias_hh, where Keras has one bias
    groups: int | None = None  # of a convolution
    has_dense_gradients: bool | None = None  # of an embedding that can have either kind
    padding_row: int | None = None  # of an embedding
    # Its parts in the order of features that the port's code shows around a flatten. Numbers need no such help.
    follow_flattens: Callable[[], dict[str, list[Part]]] | None = None

    @classmethod
    def of(cls, group: WeightGroup) -> "PortLayer":
        return cls(**vars(group))

    def with_flattens_followed(self) -> "PortLayer":
        if self.follow_flattens is None:
            return self
        return dataclasses.replace(self, parts=self.follow_flattens(), follow_flattens=None)

    def all_names(self) -> list[str]:
        return [*self.tensor_names(), *([self.second_bias] if self.second_bias else [])]


class Share(NamedTuple):
    """Rows of a parameter that belong to one of the run's variables."""

    variable: int  # shares with the same number are clipped by their common norm
    rows: tuple[int, int] | None  # None for all; or, in a parameter with several shares, for some of its columns


class Host:
    """What differs between the frameworks that a run can go on in."""

    is_keras = False
    keywords: Collection[str] = ()  # of its optimizer, beyond the settings of every one
    may_move_axes = False  # whether a port usually takes its input's axes in another order
    has_a_training_mode = True
    how_to_freeze_a_norm = ""
    how_to_train_a_norm = ""
    what_stops_a_gradient = "a stop_gradient"

    def momentum_in_its_terms(self, momentum: float) -> float:
        """Keras's is the share of the old statistic that stays."""
        return momentum

    def penalty_line(self, names: Sequence[str], regularizer: Regularizer) -> str:
        """Returns the code that gives these weights a regularizer."""
        raise NotImplementedError

    def can_clip(self, shares: Sequence[Share]) -> bool:
        """Whether the optimizer can apply `clipnorm` to a parameter that consists of these."""
        return False

    def further_points(self, settings: Settings) -> Iterable[OpenPoint]:
        return ()


class Port(NamedTuple):
    """What a front end tells of the user's model."""

    layers: list[PortLayer]
    shapes: Mapping[str, Shape]  # of everything that can be filled, by name; what is in no layer is optional
    aliases: Mapping[str, str]  # other names that users may give, such as those of tied weights
    host: Host
    forward: ForwardPass | None = None  # on the caller's example
    trace: Callable[[list[Array]], ForwardPass] | None = None  # on a made-up one; it raises NotRunError
    not_run: NotRunError | None = None  # why there is neither
    how_to_run: str = ""  # a sentence for an error, if an example would help
    untrainable: Collection[str] = ()
    penalties: Mapping[str, Regularizer] = {}  # its own, by the weight's name
    constraints: Mapping[str, str] = {}
