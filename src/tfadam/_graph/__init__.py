"""The stored model: one graph of operations, read from Keras or TensorFlow 1 and run in NumPy.

No code that a file holds is executed. A layer or an op that is not in the tables here becomes an unknown node.
"""

from tfadam._graph.evaluation import Evaluation
from tfadam._graph.from_keras import read_keras
from tfadam._graph.from_tensorflow import read_tensorflow
from tfadam._graph.graph import Graph, KerasWeight, Listed, Node, UnreadableError, inputs_first
from tfadam._graph.operations import OPERATIONS
from tfadam._graph.operations.recurrent import from_cudnn
from tfadam._graph.padding import padding_of

__all__ = [
    "OPERATIONS",
    "Evaluation",
    "Graph",
    "KerasWeight",
    "Listed",
    "Node",
    "UnreadableError",
    "from_cudnn",
    "inputs_first",
    "padding_of",
    "read_keras",
    "read_tensorflow",
]  # fmt: skip
