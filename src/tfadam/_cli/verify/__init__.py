"""Replaying recordings of the real frameworks through front ends and users' own optimizers."""
