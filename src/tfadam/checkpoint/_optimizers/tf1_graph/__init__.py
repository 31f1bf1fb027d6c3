"""What a TensorFlow 1 graph says about training: Adam's settings, and all else that shapes the weights."""

from tfadam.checkpoint._optimizers.tf1_graph.training import TrainingGraph

__all__ = ["TrainingGraph"]
