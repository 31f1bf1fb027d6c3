"""TensorFlow's Adam as an optax transformation, and the way for a whole run from TensorFlow."""

import typing as _typing

from tfadam._support import lazy as _lazy
from tfadam.jax._optimizer import adam, adamw
from tfadam.jax._state import State

if _typing.TYPE_CHECKING:
    from tfadam.jax._resume.nnx import resume_nnx as resume_nnx
    from tfadam.jax._resume.resume import load_weights, match, resume
else:
    __getattr__ = _lazy.getter(
        __name__,
        load_weights="_resume.resume",
        match="_resume.resume",
        resume="_resume.resume",
        resume_nnx="_resume.nnx",
    )

# `resume_nnx` is left out, so that a star import needs no flax.
__all__ = ["State", "adam", "adamw", "load_weights", "match", "resume"]
