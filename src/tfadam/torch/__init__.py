"""TensorFlow's Adam for PyTorch."""

from tfadam.torch._optimizer import Adam
from tfadam.torch._restore import restore

__all__ = ["Adam", "restore"]
