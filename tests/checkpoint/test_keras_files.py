"""Files that Keras 3 and tf_keras write here."""

import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from support import ODD, assert_same_bits

import tfadam
from tfadam import checkpoint
from tfadam.checkpoint._for_resuming import h5_weights


def network(k, frozen=False):
    """Equal shapes in different classes of layer, which only their order tells apart."""
    layers, inputs = k.layers, k.Input((5,), dtype="int32")
    x = layers.Conv1D(4, 2)(layers.Embedding(9, 4)(inputs))
    x = layers.Dense(4, use_bias=False, trainable=not frozen)(layers.BatchNormalization()(x))
    x = layers.Bidirectional(layers.GRU(2))(layers.MultiHeadAttention(2, 2)(x, x))
    return k.Model(inputs, k.Sequential([layers.Dense(4), layers.Dense(4)])(x))


def trained(k, optimizer, **options):
    model = network(k, **options)
    model.compile(optimizer, "mse")
    for w in model.weights:
        if "float" in str(w.dtype):
            w.assign(np.random.random(w.shape).astype("f"))
    for _ in range(2):
        gradients = [tf.constant(np.random.standard_normal(w.shape), tf.float32) for w in model.trainable_weights]
        optimizer.apply_gradients(zip(gradients, model.trainable_weights))
    return model


def save(model, path):
    model.save_weights(str(path)) if path.name.endswith(".weights.h5") else model.save(str(path))
    return path


def assert_paired_as_in(model, ck, steps=2):
    optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
    (state,) = ck.optimizers
    moments = getattr(optimizer, "_velocities", None) or [optimizer.get_slot(w, "v") for w in model.trainable_weights]
    expected = {w.numpy().tobytes(): v.numpy().tobytes() for w, v in zip(model.trainable_weights, moments)}
    assert {ck.weights[key].tobytes(): v.tobytes() for key, v in state.v.items()} == expected
    assert (state.step, state.vhat is not None) == (steps, optimizer.amsgrad)


SCHEDULE = keras.optimizers.schedules.CosineDecay(0.1, 10)


@pytest.mark.parametrize(
    ("k", "make", "names"),
    [
        (keras, lambda: keras.optimizers.Adam(epsilon=1e-5), ["m.keras", "m.weights.h5", "m.h5"]),
        (keras, lambda: keras.optimizers.AdamW(SCHEDULE, amsgrad=True), ["m.keras", "m.weights.h5", "m.h5"]),
        (keras, lambda: keras.optimizers.Adam(use_ema=True), ["m.keras", "m.weights.h5"]),
        (keras, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 1.0), ["m.keras"]),
        (tf_keras, lambda: tf_keras.optimizers.Adam(jit_compile=False), ["m.keras", "m.weights.h5", "m.h5"]),
        (tf_keras, lambda: tf_keras.optimizers.legacy.Adam(amsgrad=True), ["m.h5"]),
    ],
)
def test_pairing_and_strip(k, make, names, tmp_path, command):
    model = trained(k, make())
    for name in names:
        ck = checkpoint.read(save(model, tmp_path / name))
        assert_paired_as_in(model, ck)
        state = ck.optimizers[0]
        if name.endswith(".weights.h5"):
            assert ("epsilon" in state.assumed, state.beta1_power) == (True, None)
        else:
            assert state.settings["epsilon"] == getattr(model.optimizer, "inner_optimizer", model.optimizer).epsilon

        command("strip", ck.path, small := tmp_path / f"small-{name}")
        assert checkpoint.read(small).tensors.keys() == ck.weights.keys()
        if name.endswith(".weights.h5"):
            (loaded := network(k)).load_weights(str(small))
        else:
            loaded = k.models.load_model(str(small), compile=not name.endswith(".h5"))
        for ours, theirs in zip(loaded.get_weights(), model.get_weights(), strict=True):
            assert_same_bits(ours, theirs)


def test_frozen_layers_need_the_configuration_or_the_caller(tmp_path):
    model = trained(keras, keras.optimizers.Adam(), frozen=True)
    assert_paired_as_in(model, whole := checkpoint.read(save(model, tmp_path / "m.keras")))

    def twins():
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4, trainable=False), keras.layers.Dense(4)])
        model.compile("adam", "mse")
        model.train_on_batch(np.eye(4), np.eye(4))
        return model

    bare = checkpoint.read(save(model := twins(), tmp_path / "m.weights.h5"))
    assert (len(bare.unpaired), len(bare.weights) >= 4, whole.unpaired) == (4, True, ())
    trainable = ["layers/dense_1/vars/0", "layers/dense_1/vars/1"]
    assert_paired_as_in(model, checkpoint.read(bare.path, trainable=trainable), steps=1)


def test_accumulated_batches_are_not_steps(tmp_path):
    model = trained(keras, keras.optimizers.Adam(gradient_accumulation_steps=2))
    assert_paired_as_in(model, checkpoint.read(save(model, tmp_path / "m.keras")), steps=1)


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_adamax_is_not_adam(name, tmp_path):
    ck = checkpoint.read(save(trained(keras, keras.optimizers.Adamax()), tmp_path / name))
    assert ck.optimizers == []
    assert len(ck.tensors) > 2 * len(ck.weights)


def test_a_zip_that_was_packed_again_and_safetensors_from_it(tmp_path, command):
    model = trained(keras, keras.optimizers.Adam())
    with zipfile.ZipFile(save(model, tmp_path / "m.keras")) as old, zipfile.ZipFile(tmp_path / "m.zip", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    command("convert", tmp_path / "m.zip", tmp_path / "m.safetensors", "--state")
    assert_paired_as_in(model, checkpoint.read(tmp_path / "m.safetensors"))


@pytest.mark.parametrize("kind", ["link", "external storage", "virtual", "bomb"])
def test_hdf5_that_reaches_outside_or_explodes_is_refused(kind, tmp_path):
    with h5py.File(other := tmp_path / "other.h5", "w") as file:
        file["x"] = np.ones(4, "f")
    with h5py.File(tmp_path / "m.h5", "w") as file:
        if kind == "link":
            file["layers/w"] = h5py.ExternalLink(str(other), "x")
        elif kind == "external storage":
            file.create_dataset("w", (4,), "f", external=[(str(other), 0, 16)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((4,), "f")
            layout[:] = h5py.VirtualSource(str(other), "x", (4,))
            file.create_virtual_dataset("w", layout)
        else:
            file.create_dataset("w", (1 << 40,), "f", chunks=(1024,), compression="gzip")
    with pytest.raises(checkpoint.CheckpointError, match=r"m\.h5.*(another file|limit)"):
        checkpoint.read(tmp_path / "m.h5")


def twins(bias_initializer):
    """Trained with the first frozen."""
    layers = [keras.layers.Dense(4, bias_initializer=bias_initializer, trainable=trains) for trains in (False, True)]
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile("adam", "mse")
    model.optimizer.apply([tf.ones_like(w) for w in model.trainable_weights], model.trainable_weights)
    return model


@pytest.mark.parametrize("bias_initializer", ["zeros", "ones"])
def test_flags_that_changed_after_compile_make_the_pairing_ambiguous(bias_initializer, tmp_path):
    model = twins(bias_initializer)
    model.layers[0].trainable, model.layers[1].trainable = True, False
    ck = checkpoint.read(save(model, tmp_path / "m.keras"))
    with pytest.warns(UserWarning, match="ambiguous"):
        assert "ambiguous" in ck.optimizers[0].unsupported[0]


def test_a_frozen_layer_that_never_moved_confirms_its_flag(tmp_path):
    model = twins("zeros")
    ck = checkpoint.read(save(model, tmp_path / "m.keras"))
    assert_paired_as_in(model, ck, steps=1)
    assert ck.optimizers[0].unsupported == ()


@pytest.mark.parametrize(
    ("k", "path"),
    [(tf_keras, "strip-h5-custom-optimizer/model.h5"), (keras, "strip-keras-custom-optimizer/model.keras")],
)
def test_a_stripped_file_loads_without_its_optimizers_class(k, path, tmp_path, command):
    command("strip", ODD / path, small := tmp_path / path)
    assert len(k.models.load_model(str(small)).weights) == 4


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5", "m.h5"])
def test_keras_loads_the_moving_averages_as_the_weights(name, tmp_path, command):
    model = trained(keras, keras.optimizers.Adam(use_ema=True))
    command("convert", save(model, tmp_path / name), averaged := tmp_path / f"averaged-{name}", "--ema")
    model.optimizer.finalize_variable_values(model.trainable_weights)
    loaded = network(keras)
    loaded.load_weights(str(averaged))
    for ours, theirs in zip(loaded.get_weights(), model.get_weights(), strict=True):
        assert_same_bits(ours, theirs)


@pytest.mark.parametrize("name", ["small.weights.h5", "small.weights.json"])
def test_keras_loads_stripped_shards(name, tmp_path, command):
    def build():
        return keras.Sequential([keras.Input((300,)), keras.layers.Dense(1000), keras.layers.Dense(300)])

    model, loaded = build(), build()
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    model.save_weights(str(tmp_path / "m.weights.json"), max_shard_size=0.002)
    command("strip", tmp_path / "m.weights.json", tmp_path / name)
    loaded.load_weights(str(tmp_path / name))
    assert_same_bits(loaded.get_weights()[2], model.get_weights()[2])


@pytest.mark.parametrize("saves_whole", [False, True])
def test_two_slashes_in_a_weights_name(saves_whole, tmp_path):
    class Block(tf_keras.Model):
        def __init__(self, inner, name):
            super().__init__(name=name)
            self.inner = inner

        def call(self, x):
            return self.inner(x)

        def get_config(self):
            return {}

    x = tf_keras.Input((4,))
    model = tf_keras.Model(x, tf_keras.layers.Dense(1)(Block(Block(tf_keras.layers.Dense(3), ""), "outer")(x)))
    model.compile(tf_keras.optimizers.legacy.Adam(), "mse")
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 1)))
    (model.save if saves_whole else model.save_weights)(str(tmp_path / "m.h5"))
    assert any("//" in each.name for each in model.weights)
    ck = checkpoint.read(tmp_path / "m.h5")
    assert len(h5_weights(ck._contents.source)) == 4
    assert [len(each.m) for each in ck.optimizers] == [4] * saves_whole


def test_a_metric_in_a_file_from_windows_is_no_layer(tmp_path):
    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(1, "sigmoid")])
    model.compile("adam", "binary_crossentropy", metrics=[tf_keras.metrics.Precision()])
    model.train_on_batch(np.ones((2, 3)), np.ones((2, 1)))
    model.save_weights(str(path := tmp_path / "m.weights.h5"))
    with h5py.File(path, "r+") as file:
        for group in "layers", "metrics":
            for name in list(file[group]):
                file.move(f"{group}/{name}", f"{group}\\{name}")
    params = {"kernel": np.zeros((3, 1), "f"), "bias": np.zeros(1, "f")}
    assert len(tfadam.jax.match(params, path)) == 2
