"""`tfadam.keras.Adam` against Keras 3's, on one backend, as `fit` would run the step there."""

import os

from harness import SHAPES, arrays, compare

PEER = "Keras Adam"


def dense_step(optimizer, shapes):
    import keras

    variables = [keras.Variable(w) for w in arrays(shapes)]
    gradients = [keras.ops.convert_to_tensor(g) for g in arrays(shapes, seed=1)]
    optimizer.build(variables)
    return STEPS[keras.backend.backend()](optimizer, variables, gradients)


def in_a_tf_function(optimizer, variables, gradients):
    import tensorflow as tf

    step = tf.function(lambda gradients: optimizer.apply(gradients, variables))
    return lambda: step(gradients)


def in_torch(optimizer, variables, gradients):
    import torch

    return torch.no_grad()(lambda: optimizer.apply(gradients, variables))


def under_jit(optimizer, variables, gradients):
    import jax

    @jax.jit(donate_argnums=(0, 1))  # in the order of the results, so that each buffer is updated in place
    def compiled(weights, state, gradients):
        return optimizer.stateless_apply(state, gradients, weights)

    weights = [variable.value for variable in variables]
    state = [variable.value for variable in optimizer.variables]

    def step():
        nonlocal weights, state
        weights, state = jax.block_until_ready(compiled(weights, state, gradients))

    return step


STEPS = {"tensorflow": in_a_tf_function, "torch": in_torch, "jax": under_jit}


def dense_rows(backend, title, floors):
    """It chooses the backend, so it must come first in its process."""
    os.environ["KERAS_BACKEND"] = backend
    import keras

    import tfadam.keras

    for work, floor in floors.items():
        ours = dense_step(tfadam.keras.Adam(), SHAPES[work])
        theirs = dense_step(keras.optimizers.Adam(), SHAPES[work])
        yield from compare(title, work, ours, {PEER: theirs}, {PEER: floor})
        del ours, theirs
