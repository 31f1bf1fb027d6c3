"""Grouping tensors into layers by their names and shapes, with or without an architecture."""
