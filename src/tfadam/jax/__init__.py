"""TensorFlow's Adam as an optax transformation."""

from tfadam.jax._optimizer import adam
from tfadam.jax._state import State

__all__ = ["State", "adam"]
