"""`tfadam.keras.Adam`."""

import dataclasses
import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import ROOT, assert_same_bits, python

import tfadam
from tfadam import checkpoint
from tfadam.keras import Adam, AdamW


@pytest.mark.parametrize("backend", ["tensorflow", "jax", "torch"])
def test_fit_save_load_and_continue(backend, tmp_path):
    printed = python(ROOT / "tests/programs/keras_training.py", tmp_path, KERAS_BACKEND=backend)
    assert printed.endswith(f"trained on {backend}\n")


def table(optimizer, **options):
    model = keras.Sequential(
        [keras.Input((), dtype="int32"), keras.layers.Embedding(6, 2, "ones", name="e")], name="net"
    )
    model.compile(optimizer, "mse", **options)
    return model


def train(model, rows):
    model.train_on_batch(np.array(rows), np.zeros((len(rows), 2)))
    return model.get_weights()[0]


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("lazy", [False, True])
def test_lazy_touches_only_the_rows_of_the_batch(lazy, jit_compile):
    model = table(Adam(0.1, lazy=lazy, global_clipnorm=1.0), jit_compile=jit_compile)
    before, after = train(model, [0, 1]), train(model, [2, 2])
    assert (before != after).any(axis=1).tolist() == [not lazy, not lazy, True, False, False, False]


def test_mirrored_strategy_advances_the_powers_once():
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())
    with strategy.scope():
        w, optimizer = keras.Variable([1.0, 2.0]), Adam(0.1)
        optimizer.build([w])
    step = tf.function(lambda: strategy.run(lambda: optimizer.apply([tf.constant([0.5, -1.0])], [w])))
    alone, original = tf.Variable([1.0, 2.0]), tf.compat.v1.train.AdamOptimizer(0.1)
    for _ in range(3):
        step()
        original.apply_gradients([([1.0, -2.0], alone)])
    for copy in strategy.experimental_local_results(w.value):
        assert_same_bits(copy, alone)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5", "object"])
def test_an_unknown_count_stays_unknown_in_every_file(name, tmp_path):
    train(model := table(Adam()), [0])
    lost = dataclasses.replace(model.optimizer.export_state(), step=None, beta1_power=0.0, beta2_power=0.0)
    for step in 1, None:
        path = str(tmp_path / name)
        save = (
            tf.train.Checkpoint(model).write
            if name == "object"
            else model.save_weights
            if "weights" in name
            else model.save
        )
        save(path)
        (stored,) = checkpoint.read(path).optimizers
        assert (stored.step, model.optimizer.export_state().step, len(stored.m)) == (step, step, 1)
        model.optimizer.import_state(lost)
        train(model, [0])


def test_format_1_still_opens():
    """The fixture is this model after its first batch."""
    model = table(Adam(0.1, amsgrad=True))
    train(model, [0, 1])
    loaded = keras.models.load_model(ROOT / "tests/fixtures/keras-format-1.keras")
    assert_same_bits(train(loaded, [1, 2]), train(model, [1, 2]))


def test_bad_input_changes_nothing():
    first, last, optimizer = keras.Variable([1.0]), keras.Variable([1.0, 1.0], name="last"), Adam()
    with pytest.raises(ValueError, match="no variables yet"):
        optimizer.export_state()
    for gradient in tf.ones(1), tf.IndexedSlices(tf.ones(1), tf.constant([2])):
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="last"):
            optimizer.apply([tf.ones(1), gradient], [first, last])
    assert (first.numpy(), optimizer.export_state().step) == (1, 0)
    with pytest.raises(ValueError, match="Keep one"):
        Adam(lazy=True, gradient_accumulation_steps=2)


def test_imported_state_starts_the_moving_averages_from_the_weights():
    train(source := table(Adam(0.001)), [0])
    model = table(Adam(0.001, use_ema=True))
    model.optimizer.build(model.trainable_variables)
    model.optimizer.import_state(source.optimizer.export_state())
    model.fit(np.array([0]), np.zeros((1, 2)), verbose=0)
    np.testing.assert_allclose(model.get_weights()[0], 1, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 0.5}])
def test_slices_with_a_list_of_indices(options):
    def trained(optimizer):
        w = keras.Variable(np.ones((3, 2), "f"))
        for size in 4.0, 0.1:  # a first step does not depend on the gradient's scale
            optimizer.apply([tf.IndexedSlices(tf.fill((2, 2), size), [0, 2], (3, 2))], [w])
        return w.numpy()

    ours, theirs = trained(Adam(0.1, variant="keras", **options)), trained(keras.optimizers.Adam(0.1, **options))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)
    assert np.allclose(ours, trained(Adam(0.1, variant="keras"))) == (not options)


def test_a_subclass_may_wrap_update_step():
    class Halving(Adam):
        def update_step(self, gradient, variable, learning_rate):
            super().update_step(gradient, variable, learning_rate)
            self.assign(variable, variable / 2)

    assert_same_bits(train(table(Halving(0.1)), [0]), train(table(Adam(0.1)), [0]) / 2)


def test_a_decay_needs_a_variant():
    with pytest.raises(ValueError, match=r'variant="keras".*variant="tf1"'):
        Adam(1e-3, weight_decay=0.01)
    optimizer = Adam()
    optimizer.weight_decay = 0.01
    with pytest.raises(ValueError, match="needs a variant"):
        optimizer.apply([keras.ops.ones(2)], [keras.Variable([1.0, 1.0])])


def test_adamw_is_kerass_own_in_bits_and_reloads(tmp_path):
    def defaults(function):
        return [(each.name, each.default) for each in inspect.signature(function).parameters.values()]

    def trained(optimizer):
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(3, kernel_initializer="ones")])
        model.compile(optimizer, "mse")
        for step in range(3):
            optimizer.apply([w * (step + 0.3) + 1 for w in model.weights], model.weights)
        return model

    assert defaults(AdamW) == defaults(keras.optimizers.AdamW)
    ours, theirs = trained(AdamW()), trained(keras.optimizers.AdamW())
    assert_same_bits(ours.get_weights()[0], theirs.get_weights()[0])
    ours.save(tmp_path / "m.keras")
    assert type(keras.models.load_model(tmp_path / "m.keras").optimizer) is AdamW
    ours.save_weights(tmp_path / "m.weights.h5")
    for name in "m.keras", "m.weights.h5":
        (stored,) = tfadam.checkpoint.read(tmp_path / name).optimizers
        assert (stored.step, stored.settings["variant"], len(stored.m)) == (3, "keras", 2)


def test_optimizers_are_numbered_as_keras_numbers_its_own():
    keras.backend.clear_session()
    names = [kind().name for kind in (tfadam.keras.Adam, tfadam.keras.Adam, tfadam.keras.AdamW, tfadam.keras.AdamW)]
    assert names == ["tfadam", "tfadam_1", "adamw", "adamw_1"]
