"""Pairing without numbers, of only what kinds, shapes, names and order force."""
