"""`tfadam.jax.adam` against `optax.adam`, under `jit` with donation."""

import jax
import optax
from harness import SHAPES, arrays, compare

import tfadam.jax


def step(optimizer, shapes):
    params, gradients = (list(map(jax.numpy.array, arrays(shapes, seed))) for seed in (0, 1))
    state = optimizer.init(params)

    @jax.jit(donate_argnums=(0, 1))
    def compiled(params, state, gradients):
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    def run():
        nonlocal params, state
        params, state = jax.block_until_ready(compiled(params, state, gradients))

    return run


def rows():
    for work in "small network", "one tensor of 1M", "GPT-2":
        ours, theirs = (step(adam(0.001), SHAPES[work]) for adam in (tfadam.jax.adam, optax.adam))
        yield from compare("JAX", work, ours, {"optax.adam": theirs}, {"optax.adam": 0.95})
