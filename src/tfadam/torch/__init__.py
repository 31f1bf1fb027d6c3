"""TensorFlow's Adam for PyTorch, and the way for a whole run from TensorFlow and back."""

from tfadam.torch._optimizer import Adam, AdamW
from tfadam.torch._restore import restore
from tfadam.torch._resume import match, resume
from tfadam.torch._save import save

__all__ = ["Adam", "AdamW", "match", "restore", "resume", "save"]
