"""Keras's files, and the configurations in them."""
