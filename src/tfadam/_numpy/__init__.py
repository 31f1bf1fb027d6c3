"""The NumPy front end."""

from tfadam._numpy.gradients import IndexedSlices
from tfadam._numpy.optimizer import Adam

__all__ = ["Adam", "IndexedSlices"]
