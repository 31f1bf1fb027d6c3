"""TensorFlow's Adam for PyTorch, and the way for a whole run from TensorFlow and back."""

import typing as _typing

from tfadam._support import lazy as _lazy
from tfadam.torch._hand_over import hand_over
from tfadam.torch._optimizer import Adam, AdamW
from tfadam.torch._scheduler import scheduler

if _typing.TYPE_CHECKING:
    from tfadam.torch._resume.restore import restore
    from tfadam.torch._resume.resume import load_weights, match, resume
    from tfadam.torch._resume.save import save
else:
    __getattr__ = _lazy.getter(
        __name__,
        load_weights="_resume.resume",
        match="_resume.resume",
        restore="_resume.restore",
        resume="_resume.resume",
        save="_resume.save",
    )

__all__ = ["Adam", "AdamW", "hand_over", "load_weights", "match", "restore", "resume", "save", "scheduler"]
