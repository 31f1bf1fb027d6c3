"""TensorFlow's own checkpoints, and the graphs beside them."""
