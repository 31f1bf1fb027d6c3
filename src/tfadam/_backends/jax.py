"""The rule's operations in JAX."""

import jax
import jax.numpy as jnp

from tfadam._rule import Ops


def _guard(product: jax.Array) -> jax.Array:
    # XLA does not see through this select, so it cannot fuse the product into a multiply-add.
    return jnp.where(product == product, product, jnp.nan)


def _sqrt(x: jax.Array) -> jax.Array:
    # With epsilon = 0, XLA would turn the division by an unguarded root into a reciprocal root.
    return _guard(jnp.sqrt(x))


OPS = Ops(sqrt=_sqrt, guard=_guard, maximum=jnp.maximum, minimum=jnp.minimum)
