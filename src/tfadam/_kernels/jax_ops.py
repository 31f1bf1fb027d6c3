"""The rule's operations in JAX."""

import jax.numpy as jnp

from tfadam._rule import Number, Ops


def _guard(product: Number) -> Number:
    # XLA does not see through this select, so it cannot fuse the product into an FMA.
    return jnp.where(product == product, product, jnp.nan)


# With epsilon = 0, XLA would turn the division by an unguarded root into a reciprocal root.
OPS = Ops(lambda x: _guard(jnp.sqrt(x)), _guard, jnp.maximum, jnp.minimum)
