"""Keras's optimizers: a module for each kind of file, and those that they share."""
