"""Writing a stored Keras model as the source of a PyTorch one. It imports no torch."""

from tfadam._source.loading import Location, Origin
from tfadam._source.writing import Written, write

__all__ = ["Location", "Origin", "Written", "write"]
