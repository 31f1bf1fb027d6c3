"""Following a finished pairing: into the port, and back to TensorFlow."""
