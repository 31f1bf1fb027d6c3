"""A step on Keras's JAX backend."""

from collections.abc import Callable, Sequence

import jax
import keras
from jax.experimental.sparse import JAXSparse

from tfadam._backends.jax import OPS
from tfadam._clock import Clock
from tfadam._gradients import gradient_checks
from tfadam._settings import Settings
from tfadam.keras import _traced
from tfadam.keras._variables import Update, name_of


class Stepper:
    takes_sparse_gradients = False
    clips_while_updating = False

    def needs_keras_loop(self) -> bool:
        return False

    def can_count_the_step(self) -> bool:
        return False

    def run_whole(self, work: Callable[[], object], gradients: Sequence[object]) -> None:
        work()

    def clipped(self, gradients: Sequence[jax.Array], settings: Settings) -> list[jax.Array]:
        return _traced.clipped(OPS, list(map(_dense, gradients)), settings)

    def checked(self, gradient: jax.Array, variable: keras.Variable) -> jax.Array:
        gradient = _dense(gradient)
        gradient_checks.check_dense_shape(name_of(variable), gradient.shape, variable.shape)
        return gradient

    def update(self, updates: Sequence[Update], settings: Settings, clock: Clock, counts: bool = False) -> None:
        _traced.update(OPS, updates, settings, clock)

    def advance(self, power: keras.Variable, beta: float) -> None:
        power.assign(_traced.next_power(power, beta))


def _dense(gradient: jax.Array) -> jax.Array:
    return keras.ops.convert_to_tensor(gradient.todense() if isinstance(gradient, JAXSparse) else gradient)
