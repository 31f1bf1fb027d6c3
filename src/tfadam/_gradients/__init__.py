"""Checking, clipping and ordering gradients, for every front end."""
