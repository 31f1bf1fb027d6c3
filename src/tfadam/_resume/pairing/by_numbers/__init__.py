"""Pairing by numbers: both sides run in step, and a layer's partner is the one whose output agrees."""
