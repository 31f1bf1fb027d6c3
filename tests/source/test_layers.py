"""The written model of every case in the table, and of random networks, against real Keras 2 and 3."""

import collections
import random

import keras
import numpy as np
import pytest
import tf_keras
import torch
from layer_table import DATA, WITH_A_MODE, cases, input_names, symbols
from written import assert_goes_on_as_keras, in_each_keras, port, random_targets, saved_run

SHARES = 4
NOT_TRAINED_BY_KERAS = ("masked softmax",)  # its mask does not fit the loss


def models_of(k, share):
    """Returns the cases for each model. The cases of one model have the same inputs."""
    by_inputs = collections.defaultdict(dict)
    for number, (name, case) in enumerate(cases(k).items()):
        if number % SHARES == share and name not in NOT_TRAINED_BY_KERAS:
            by_inputs[tuple(input_names(case)), name in WITH_A_MODE and name][name] = case
    return by_inputs


@in_each_keras
@pytest.mark.parametrize("share", range(SHARES))
def test_the_table(file, k, share, tmp_path):
    k.backend.clear_session()
    for (names, _), chosen in models_of(k, share).items():
        inputs = [*symbols(k, names).values()]
        outputs = [k.layers.Dense(2)(case(*inputs)) for case in chosen.values()]
        model = k.Model(inputs if len(inputs) > 1 else inputs[0], outputs if len(outputs) > 1 else outputs[0])
        data = [DATA[name] for name in names]
        targets = saved_run(k, model, data, tmp_path / file, ["mse"] * len(outputs) if len(outputs) > 1 else "mse")
        written = port(tmp_path / file)
        assert "Checked" in written["said"], list(chosen)
        assert_goes_on_as_keras(written, model, data, targets, names=list(chosen), tolerance=3e-4, steps=3)


def random_block(L, x, pick):
    """Its layers want the axes of an image in different orders."""
    height, width, channels = x.shape[1:]
    blocks = [
        lambda: L.Conv2D(3, pick([2, 3]), pick([1, 2]), "same", activation="tanh")(x),
        lambda: L.Conv2DTranspose(2, pick([2, 3]), 2, "same")(x),
        lambda: L.Dense(3)(x),
        lambda: L.BatchNormalization(axis=pick([-1, 1]))(x),
        lambda: L.LayerNormalization()(L.Dense(4)(x)),
        lambda: L.Permute(pick([(2, 1, 3), (3, 1, 2)]))(x),
        lambda: L.Reshape((width, channels, height))(x),
        lambda: L.AveragePooling2D(2, padding="same")(x),
        lambda: L.Concatenate(pick([1, 3]))([x, L.DepthwiseConv2D(3, padding="same")(x)]),
        lambda: L.Multiply()([x, L.Dense(channels, "sigmoid")(L.GlobalAveragePooling2D()(x))]),
        lambda: L.Add()([L.Dense(channels)(x), L.Conv2D(channels, 1)(x)]),
        lambda: L.SpatialDropout2D(0.25)(x),
    ]
    return pick(blocks)()


@pytest.mark.parametrize("seed", range(10))
def test_a_random_network(seed, tmp_path):
    k, file = [(tf_keras, "a.h5"), (keras, "a.keras"), (tf_keras, "a.keras"), (keras, "a.h5"), (tf_keras, "a")][
        seed % 5
    ]
    L, pick = k.layers, random.Random(seed).choice
    x = images = k.Input(DATA["image"].shape[1:])
    for _ in range(6):
        x = random_block(L, x, pick)
    x = pick([L.Flatten(), L.GlobalMaxPooling2D(), lambda x: L.GRU(3)(L.Reshape((x.shape[1], -1))(x))])(x)
    model = k.Model(images, L.Dense(2)(x))
    targets = saved_run(k, model, [DATA["image"]], tmp_path / file)
    assert_goes_on_as_keras(port(tmp_path / file), model, [DATA["image"]], targets, tolerance=1e-3)


@in_each_keras
def test_a_stateful_layer_keeps_its_state_until_it_is_reset(file, k, tmp_path):
    x = k.Input(batch_shape=DATA["sequence"].shape)
    layers = [k.layers.LSTM(3, stateful=True, return_sequences=True), k.layers.GRU(2, "relu", stateful=True)]
    model, data = k.Model(x, layers[1](layers[0](x))), [DATA["sequence"]]
    targets = saved_run(k, model, data, tmp_path / file)
    for layer in layers:
        layer.reset_states()
    ours = assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)
    states = [name for name in vars(ours) if name.endswith("_state")]
    assert len(states) == 2
    ours.reset_states()
    assert [getattr(ours, name) for name in states] == [None, None]


@in_each_keras
def test_open_sizes_stay_open(file, k, tmp_path):
    L = k.layers
    images = k.Input((None, None, 4))
    small = L.AveragePooling2D(3, 2, "same")(L.MaxPooling2D(2, padding="same")(L.Conv2D(3, 3, 2, "same")(images)))
    model = k.Model(images, L.GlobalAveragePooling2D()(L.Conv2DTranspose(2, 3, 2, "same")(small)))
    data = [np.random.default_rng(0).random((3, 13, 22, 4), np.float32)]
    targets = saved_run(k, model, data, tmp_path / file)
    assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)


@in_each_keras
@pytest.mark.parametrize("application", ["resnet50", "mobilenet_v2", "densenet"])
def test_the_preprocessing_of_an_application(file, k, application, tmp_path):
    images = k.Input((5, 6, 3))
    prepared = getattr(k.applications, application).preprocess_input(images)
    model = k.Model(images, k.layers.GlobalAveragePooling2D()(k.layers.Conv2D(2, 2)(prepared)))
    data = [np.random.default_rng(0).random((3, 5, 6, 3), np.float32) * 255]
    targets = saved_run(k, model, data, tmp_path / file)
    assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)


def test_a_sequential_that_starts_with_an_adapted_normalization(tmp_path):
    """Keras 2 stores its input as (None, None)."""
    normalization = tf_keras.layers.Normalization()
    normalization.adapt(DATA["vector"])
    model = tf_keras.Sequential([normalization, tf_keras.layers.Dense(2)])
    targets = saved_run(tf_keras, model, [DATA["vector"]], tmp_path / "run.h5")
    written = port(tmp_path / "run.h5")
    assert "(batch, 6)" in written["__doc__"]
    assert_goes_on_as_keras(written, model, [DATA["vector"]], targets)


@pytest.mark.parametrize(
    ("k", "file"), [(keras, "run.keras"), (keras, "run.h5"), (tf_keras, "run.h5"), (tf_keras, "run")], ids=range(4)
)
def test_a_layer_that_two_nested_models_share_stays_one(k, file, tmp_path):
    shared, x, data = k.layers.Dense(6, "tanh"), k.Input((6,)), [DATA["vector"]]
    first, second = (k.Model(own := k.Input((6,)), k.layers.Dense(size)(shared(own))) for size in (6, 2))
    model = k.Model(x, second(first(x)))
    model.compile(k.optimizers.Adam(0.01), "mse")
    model.save(str(tmp_path / file))
    ours = assert_goes_on_as_keras(port(tmp_path / file), model, data, random_targets(model, data), lr=0.01)
    assert len(list(ours.parameters())) == 6


def test_a_layer_without_weights_is_not_taken_for_its_namesake_in_another_model(tmp_path):
    def nested(has_weights):
        x, norm = keras.Input((6,)), keras.layers.LayerNormalization(name="norm", center=has_weights, scale=has_weights)
        return keras.Model(x, keras.layers.Dense(6)(norm(x)))

    x, data = keras.Input((6,)), [DATA["vector"]]
    model = keras.Model(x, nested(has_weights=False)(nested(has_weights=True)(x)))
    targets = saved_run(keras, model, data, tmp_path / "run.keras")
    assert_goes_on_as_keras(port(tmp_path / "run.keras"), model, data, targets)


def test_two_activations_of_one_tensor_that_are_close_on_large_inputs(tmp_path):
    x, data = keras.Input((6,)), [DATA["vector"]]
    heads = [keras.layers.Dense(2)(keras.layers.Activation(name)(x)) for name in ("relu", "gelu", "softplus", "elu")]
    model = keras.Model(x, heads)
    targets = saved_run(keras, model, data, tmp_path / "run.keras", ["mse"] * 4)
    assert_goes_on_as_keras(port(tmp_path / "run.keras"), model, data, targets)


def test_a_strided_convolution_of_one_pixel_trains_on_permuted_images(tmp_path):
    """Without a copy, oneDNN ends the process. It does so in TensorFlow too, so this run has not trained."""
    keras.Sequential([keras.Input((60, 60, 3)), keras.layers.Conv2D(4, 1, 2)]).save(tmp_path / "run.keras")
    model, images = port(tmp_path / "run.keras")["Model"](), torch.rand(4, 60, 60, 3).permute(0, 3, 1, 2)
    for _ in range(20):
        model(images).mean().backward()
    expected = images[..., ::2, ::2].mean((0, 2, 3)).expand(4, 3) * 20 / 4
    torch.testing.assert_close(next(model.parameters()).grad[..., 0, 0], expected, rtol=1e-4, atol=0)
