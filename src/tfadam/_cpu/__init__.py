"""The rule as a CPU kernel. Only `threads` and `memory` can be imported without loading Numba."""
