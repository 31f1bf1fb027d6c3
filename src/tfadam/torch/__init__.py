"""TensorFlow's Adam for PyTorch."""

from tfadam.torch._optimizer import Adam

__all__ = ["Adam"]
