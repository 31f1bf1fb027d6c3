"""The table of operations. Each takes arrays with the channels last, and its attributes as keywords."""

from tfadam._graph.operations import arithmetic, layers, recurrent, shapes, windows  # noqa: F401  (they fill the table)
from tfadam._graph.operations.registry import OPERATIONS

__all__ = ["OPERATIONS"]
