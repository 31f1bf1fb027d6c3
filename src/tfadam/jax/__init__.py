"""TensorFlow's Adam as an optax transformation, and the way for a whole run from TensorFlow."""

from tfadam.jax._optimizer import adam, adamw
from tfadam.jax._resume import match, resume
from tfadam.jax._state import State

__all__ = ["State", "adam", "adamw", "match", "resume"]
