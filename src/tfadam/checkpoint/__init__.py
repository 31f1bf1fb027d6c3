"""TensorFlow and Keras checkpoints, and the Adam state in them, without TensorFlow."""

from tfadam.checkpoint._errors import CheckpointError
from tfadam.checkpoint._read import Checkpoint, StoredAdam, read
from tfadam.checkpoint._write import write

__all__ = ["Checkpoint", "CheckpointError", "StoredAdam", "read", "write"]
