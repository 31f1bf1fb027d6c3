"""The reader of TensorFlow 1 graphs."""
