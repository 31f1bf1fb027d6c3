"""Real runs that stop after 10 steps and go on, to compare a resumed run with."""

import jax
import numpy as np
import optax
import tensorflow as tf
import torch

STOP = 10
BATCH = 8


def batches(input_shape, output_shape, vocabulary=None):
    random = np.random.default_rng(0)

    def inputs():
        if vocabulary:
            return random.integers(0, vocabulary, (BATCH, *input_shape))
        return random.standard_normal((BATCH, *input_shape), np.float32)

    return [(inputs(), random.standard_normal((BATCH, *output_shape), np.float32)) for _ in range(2 * STOP)]


def save(model, optimizer, path):
    if path.name.endswith(".weights.h5"):
        model.save_weights(str(path))
    elif path.suffix:
        model.save(str(path))
    else:
        tf.train.Checkpoint(model=model, optimizer=optimizer).write(str(path))


def keras_losses(model, optimizer, data):
    """For Keras 3 and tf_keras alike. Eager, since tracing would take longer than the steps."""
    losses = []
    for x, y in data:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
        gradients = [tf.convert_to_tensor(g) for g in tape.gradient(loss, model.trainable_variables)]
        optimizer.apply_gradients(zip(gradients, model.trainable_variables))
        losses.append(float(loss))
    return losses


def keras_run(model, optimizer, data, *paths, stop=STOP):
    """Saves halfway, and returns the losses after that."""
    model.compile(optimizer, "mse")
    keras_losses(model, optimizer, data[:stop])
    for path in paths:
        save(model, optimizer, path)
    return keras_losses(model, optimizer, data[stop:])


def session_run(predict, data, save_to=None, restore=None, make_optimizer=None):
    """A TensorFlow 1 program. It returns the losses after it has saved or restored, and its last variables."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        v1.set_random_seed(0)
        x, y = (v1.placeholder(array.dtype, array.shape) for array in data[0])
        loss = tf.reduce_mean((predict(x) - y) ** 2)
        optimizer = make_optimizer() if make_optimizer else v1.train.AdamOptimizer(0.01)
        train = optimizer.minimize(loss, v1.train.get_or_create_global_step())
        saver = v1.train.Saver()
        if restore:
            saver.restore(session, str(restore))
        else:
            session.run(v1.global_variables_initializer())
        losses = []
        for step, batch in enumerate(data):
            if save_to and step == STOP:
                saver.save(session, str(save_to))
                losses.clear()
            losses.append(session.run(loss, dict(zip((x, y), batch))))
            session.run(train, dict(zip((x, y), batch)))
        return losses, session.run({variable.op.name: variable for variable in v1.global_variables()})


def torch_losses(model, optimizer, data, prepare=torch.tensor):
    losses = []
    for x, y in data:
        optimizer.zero_grad()
        loss = (model(prepare(x)) - torch.tensor(y)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def jax_losses(predict, params, adam, state, data):
    @jax.jit
    def step(params, state, x, y):
        loss, gradients = jax.value_and_grad(lambda params: ((predict(params, x) - y) ** 2).mean())(params)
        updates, state = adam.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    losses = []
    for x, y in data:
        params, state, loss = step(params, state, x, y)
        losses.append(float(loss))
    return losses


def channels_first(array):
    return torch.tensor(array).movedim(-1, 1)


def assert_same_losses(ours, theirs):
    """A fresh optimizer, or moments in a wrong layout, are off by about 1e-2."""
    assert len(ours) == len(theirs) > 0
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=2e-5)
