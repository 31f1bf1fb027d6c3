"""The checks of a finished pairing.

Each returns open points: none if it has passed, a finding if it has failed, and `unchecked` if it could not be run.
"""
