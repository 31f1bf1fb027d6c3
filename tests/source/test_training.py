"""What a written file has for training: the loss, penalties, constraints, initializers and augmentations."""

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
import tf_keras
import torch
from layer_table import DATA
from written import arranged, assert_goes_on_as_keras, in_each_keras, keras_outputs, port, saved_run

import tfadam

RANDOM = np.random.default_rng(0)


def losses(k):
    """Each has the last activation, the loss, and the kind of its targets."""
    K = k.losses
    plain = "mae mape msle log_cosh huber cosine_similarity poisson"
    return [
        *(("softplus", name, "positive") for name in plain.split()),
        *(("tanh", name, "one hot") for name in ("hinge", "squared_hinge", "categorical_hinge")),
        ("softmax", "kl_divergence", "one hot"),
        ("softmax", "mse", "one hot"),
        (None, K.mean_squared_error, "positive"),
        (tf.nn.softmax, K.categorical_crossentropy, "one hot"),
        (None, K.Huber(0.3), "positive"),
        (None, K.MeanSquaredError(reduction="sum"), "positive"),
        ("softmax", "categorical_crossentropy", "one hot"),
        ("sigmoid", "categorical_crossentropy", "one hot"),
        ("softplus", K.CategoricalCrossentropy(label_smoothing=0.1), "one hot"),
        (None, K.CategoricalCrossentropy(from_logits=True, label_smoothing=0.2), "one hot"),
        ("softmax", K.CategoricalCrossentropy(from_logits=True, reduction="sum"), "one hot"),
        ("softmax", "sparse_categorical_crossentropy", "classes"),
        ("softplus", "sparse_categorical_crossentropy", "classes"),
        (None, K.SparseCategoricalCrossentropy(from_logits=True, ignore_class=1), "classes"),
        ("sigmoid", "binary_crossentropy", "one hot"),
        ("softmax", "binary_crossentropy", "one hot"),
        ("hard_sigmoid", "binary_crossentropy", "one hot"),
        (None, K.BinaryCrossentropy(from_logits=True, label_smoothing=0.1), "one hot"),
        ("sigmoid", K.BinaryFocalCrossentropy(apply_class_balancing=True, gamma=1.5), "one hot"),
        ("softmax", K.CategoricalFocalCrossentropy(alpha=0.4), "one hot"),
    ]


def targets_of(kind, shape):
    classes = RANDOM.integers(0, 3, shape)
    one_hot = np.eye(3, dtype="f")[classes]
    return {"classes": classes, "one hot": one_hot, "positive": RANDOM.uniform(0.5, 2, one_hot.shape).astype("f")}[kind]


def loss_of_keras(model, inputs, targets):
    with tf.GradientTape() as tape:
        outputs = keras_outputs(model, inputs, training=True)
        loss = model.compute_loss(y=list(map(tf.constant, targets)), y_pred=outputs)
    return loss, tape.gradient(loss, [layer.bias for layer in model.layers if layer.name.startswith("head")])


@in_each_keras
@pytest.mark.parametrize("source", ["vector", "sequence", "image", "ids"])
def test_every_loss_has_the_value_and_the_gradient_of_keras(file, k, source, tmp_path):
    """With ids, a mask reaches each output."""
    table, data = losses(k), [DATA[source]]
    x = given = k.Input(data[0].shape[1:], dtype=data[0].dtype.name)
    x = k.layers.Embedding(6, 4, mask_zero=True)(x) if source == "ids" else x
    heads = [k.layers.Dense(3, last, name=f"head_{n}") for n, (last, _, _) in enumerate(table)]
    model = k.Model(given, [head(x) for head in heads])
    targets = [targets_of(kind, (4, *x.shape[1:-1])) for _, _, kind in table]
    weights = RANDOM.uniform(0.5, 1.5, len(table)).round(2).tolist()
    weights[1] = 0.01  # of a percentage
    saved_run(k, model, data, tmp_path / file, [loss for _, loss, _ in table], targets, loss_weights=weights)

    written = port(tmp_path / file)
    ours, _ = written["load"](accept=["gradients"])
    x = arranged(data[0], written["CHECKS"]["example"].shape)
    value = written["loss"](ours, x, *(arranged(each, (4, 3, 6, 7)) for each in targets))
    value.backward()
    expected, gradients = loss_of_keras(model, data, targets)
    wrong = [
        each
        for each, head, gradient in zip(table, heads, gradients, strict=True)
        if not np.allclose(getattr(ours, head.name).bias.grad, gradient, rtol=2e-4, atol=1e-5)
    ]
    assert wrong == []
    assert value.item() == pytest.approx(float(expected), rel=2e-5)


@in_each_keras
@pytest.mark.parametrize("last", ["time distributed", "reshape"])
def test_a_crossentropy_clips_where_keras_cannot_find_the_logits(file, k, last, tmp_path):
    L, data = k.layers, [DATA["sequence"] * 30]
    ends = (
        [L.Dense(3, "softmax"), L.Reshape((5, 3))] if last == "reshape" else [L.TimeDistributed(L.Dense(3, "softmax"))]
    )
    model = k.Sequential([k.Input((5, 4)), *ends])
    targets = saved_run(k, model, data, tmp_path / file, "categorical_crossentropy", [targets_of("one hot", (4, 5))])
    assert (model(data[0]).numpy()[targets[0] == 1] < 1e-7).any()
    assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)


@in_each_keras
def test_losses_by_name_and_labels_without_their_last_axis(file, k, tmp_path):
    x, data = k.Input((6,)), [DATA["vector"]]
    model = k.Model(x, [k.layers.Dense(1, name="size")(x), k.layers.Dense(2, name="place")(x)])
    targets = [RANDOM.random(4, "f"), RANDOM.random((4, 2), "f")]
    saved_run(k, model, data, tmp_path / file, {"place": "mae", "size": "mse"}, targets, loss_weights=[3.0, 0.5])
    assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)


def own(targets, outputs):
    return tf.reduce_mean(tf.abs(targets - outputs) ** 3, -1)


@in_each_keras
def test_the_users_own_loss_raises_until_it_is_written(file, k, tmp_path):
    model, data = k.Sequential([k.Input((6,)), k.layers.Dense(3, "sigmoid")]), [DATA["vector"]]
    targets = saved_run(k, model, data, tmp_path / file, own)
    written = port(tmp_path / file)
    assert "`loss` raises until you write `own_loss`" in written["said"]
    with pytest.raises(NotImplementedError, match="code of the run's loss"):
        written["loss"](written["Model"](), torch.ones(2, 6), torch.ones(2, 3))
    written["loss"].__globals__["own_loss"] = lambda outputs, targets: (targets - outputs).abs().pow(3).mean(-1)
    assert_goes_on_as_keras(written, model, data, targets)


@in_each_keras
def test_a_model_that_was_never_compiled(file, k, tmp_path):
    model = k.Sequential([k.Input((6,)), k.layers.Dense(3, "softmax")])
    model.save(str(tmp_path / file))
    written, x = port(tmp_path / file), torch.tensor(DATA["vector"])
    np.testing.assert_allclose(written["load_weights"]()(x).detach(), model(DATA["vector"]), rtol=1e-5)
    with pytest.raises(NotImplementedError, match="stores no loss"):
        written["loss"](written["Model"](), x, x)
    assert "learning rate" in written["said"]
    assert written["load"](lr=0.1)[1].param_groups[0]["lr"] == 0.1


@in_each_keras
def test_penalties_and_constraints(file, k, tmp_path):
    L, C, R, data = k.layers, k.constraints, k.regularizers, [DATA["image"]]
    model = k.Sequential([
        k.Input((6, 7, 4)),
        L.Conv2D(3, 2, kernel_constraint=C.MaxNorm(0.8, [0, 1, 2]), activity_regularizer=R.L1(0.01)),
        L.DepthwiseConv2D(2, depth_multiplier=2, depthwise_constraint=C.UnitNorm(1), bias_constraint="non_neg"),
        L.BatchNormalization(gamma_regularizer=R.L1L2(0.1, 0.2), beta_constraint=C.MaxNorm(0.2)),
        L.Reshape((4, 30)),
        L.GRU(3, recurrent_constraint=C.MinMaxNorm(0.2, 0.5, 0.7), bias_regularizer="l2", return_sequences=True),
        L.LSTM(3, kernel_constraint=C.MaxNorm(0.3, 1), recurrent_regularizer="l1", bias_regularizer="l2"),
        L.Dense(2, kernel_constraint=C.UnitNorm(), kernel_regularizer="l2"),
    ])  # fmt: skip
    targets = saved_run(k, model, data, tmp_path / file)
    assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)


@in_each_keras
def test_a_constraint_on_the_layer_after_a_flatten(file, k, tmp_path):
    L, data = k.layers, [DATA["image"]]
    dense = L.Dense(3, kernel_constraint=k.constraints.MaxNorm(0.5, axis=1))
    model = k.Sequential([k.Input((6, 7, 4)), L.Conv2D(2, 3), L.Flatten(), dense])
    targets = saved_run(k, model, data, tmp_path / file)
    assert_goes_on_as_keras(port(tmp_path / file), model, data, targets)


@in_each_keras
@pytest.mark.parametrize(("kind", "word"), [("regularizer", "regularizers"), ("constraint", "constraints")])
def test_the_users_own_penalty_or_constraint_stays_open(file, k, kind, word, tmp_path):
    class Own(k.regularizers.Regularizer if kind == "regularizer" else k.constraints.Constraint):
        def __call__(self, weight):
            return tf.reduce_sum(weight**4) if kind == "regularizer" else weight / 2

        def get_config(self):
            return {}

    model = k.Sequential([k.Input((6,)), k.layers.Dense(3, **{f"kernel_{kind}": Own()})])
    saved_run(k, model, [DATA["vector"]], tmp_path / file)
    written = port(tmp_path / file)
    assert f'accept=["{word}"]' in written["said"]
    with pytest.raises(ValueError, match=f"- {word}: "):
        written["load"]()
    ours, optimizer = written["load"](accept=[word])
    with pytest.raises(NotImplementedError, match=word):
        written["loss"](ours, torch.ones(2, 6), torch.ones(2, 3)).backward()
        optimizer.step()


def test_a_clipped_table_gets_sparse_gradients(tmp_path):
    L, ids, y = tf_keras.layers, DATA["ids"], RANDOM.random((4, 2), "f")
    model = tf_keras.Sequential([tf_keras.Input((5,)), L.Embedding(6, 3), L.Flatten(), L.Dense(2)])
    model.compile(tf_keras.optimizers.legacy.Adam(0.05, clipnorm=0.01), "mse")
    model.train_on_batch(ids, y)
    model.save(tmp_path / "run.h5")
    written = port(tmp_path / "run.h5")
    ours, optimizer = written["load"]()
    for _ in range(10):
        optimizer.zero_grad()
        loss = written["loss"](ours, torch.tensor(ids), torch.tensor(y))
        loss.backward()
        optimizer.step()
        assert loss.item() == pytest.approx(model.train_on_batch(ids, y), rel=1e-4)


def model_with_every_initializer(k):
    L, given = k.layers, k.initializers
    names = "he_normal he_uniform lecun_normal lecun_uniform glorot_normal random_normal random_uniform orthogonal"
    others = [
        given.TruncatedNormal(0.1, 0.3), given.Constant(0.25), given.Orthogonal(2.0), given.Identity(), "ones",
        given.VarianceScaling(3.0, "fan_out", "untruncated_normal"), given.RandomUniform(0.1, 0.4),
    ]  # fmt: skip
    images, ids = k.Input((6, 6, 24)), k.Input((3,), dtype="int32")
    of_images = [
        L.Conv2D(40, 3), L.Conv2D(48, 3, groups=4, kernel_initializer="he_normal"), L.Conv2DTranspose(56, 2),
        L.Conv2DTranspose(50, 2, kernel_initializer="he_uniform"), L.DepthwiseConv2D(5, depth_multiplier=3),
        L.SeparableConv2D(70, 5, depthwise_initializer="he_normal"), L.Conv2D(30, 2, kernel_initializer="orthogonal"),
        L.BatchNormalization(gamma_initializer="zeros", beta_initializer="ones"), L.LayerNormalization(), L.PReLU(),
    ]  # fmt: skip
    of_sequences = [
        *(L.Dense(41 + n, kernel_initializer=each) for n, each in enumerate([*names.split(), *others])),
        L.Dense(600, bias_initializer="random_normal"), L.LSTM(30), L.GRU(31), L.SimpleRNN(32), L.LSTM(33, "relu"),
        L.GRU(34, reset_after=False), L.Bidirectional(L.LSTM(35, unit_forget_bias=False)), L.Conv1D(36, 2),
        L.EinsumDense("abc,cde->abde", (3, 5, 9), bias_axes="e"),
        lambda x: L.MultiHeadAttention(4, 16)(x, x), lambda x: L.MultiHeadAttention(3, 7, 11)(x, x),
    ]  # fmt: skip
    x = L.Embedding(50, 64)(ids)
    return k.Model([images, ids], [*(each(images) for each in of_images), *(each(x) for each in of_sequences)])


@in_each_keras
def test_a_new_instance_starts_as_keras_does(file, k, tmp_path):
    """The file has Keras's own first weights, so the loaded model has a sample of each tensor in torch's layout."""
    k.utils.set_random_seed(0)
    torch.manual_seed(0)
    model_with_every_initializer(k).save(str(tmp_path / file))
    written = port(tmp_path / file)
    assert "otherwise than Keras" not in written["said"]
    theirs, ours, wrong = written["load_weights"]().state_dict(), written["Model"]().state_dict(), []
    for name, expected in theirs.items():
        if len(expected.unique()) < 3:
            agrees = torch.equal(ours[name], expected)
        else:
            agrees = scipy.stats.ks_2samp(ours[name].ravel(), expected.ravel()).pvalue > 1e-4
            agrees = agrees and abs(ours[name].std() / expected.std() - 1) < 4 / expected.numel() ** 0.5
        if agrees and expected.ndim == 2:  # orthogonal matrices have equal singular values
            spreads = [torch.linalg.svdvals(each).std() < 1e-4 for each in (ours[name], expected)]
            agrees = spreads[0] == spreads[1]
        wrong += [] if agrees else [name]
    assert wrong == []
    assert len(theirs) > 90


def test_the_users_own_initializer_is_named(tmp_path):
    class Own(keras.initializers.Initializer):
        def __call__(self, shape, dtype=None):
            return tf.ones(shape) / 7

    keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, kernel_initializer=Own())]).save(tmp_path / "a.keras")
    written = port(tmp_path / "a.keras")
    assert "otherwise than Keras did" in written["said"]
    assert "# Keras started it by Own" in written["source"]


def augmented(k, layer, tmp_path, file, images, batches=1):
    """Returns what Keras and the written model make of the images in training."""
    k.utils.set_random_seed(0)
    torch.manual_seed(0)
    model = k.Sequential([k.Input(images.shape[1:]), layer, k.layers.Conv2D(1, 1)])
    saved_run(k, model, [images[:2]], tmp_path / file)
    ours, _ = port(tmp_path / file)["load"]()
    module, x = getattr(ours, layer.name), torch.tensor(images).movedim(-1, 1)
    assert torch.equal(module.eval()(x), x)
    both = [(module.train()(x).movedim(1, -1), layer(images, training=True)) for _ in range(batches)]
    return [np.concatenate(each) for each in zip(*both)]


IMAGE = RANDOM.uniform(20, 230, (1, 7, 10, 2)).astype("f")


@in_each_keras
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RandomRotation", {"factor": (0.07, 0.07)}),
        ("RandomRotation", {"factor": (0.07, 0.07), "fill_mode": "constant", "fill_value": 9.0}),
        ("RandomZoom", {"height_factor": (0.3, 0.3), "width_factor": (-0.2, -0.2), "fill_mode": "nearest"}),
        ("RandomZoom", {"height_factor": (-0.3, -0.3), "interpolation": "nearest"}),
        ("RandomTranslation", {"height_factor": (0.2, 0.2), "width_factor": (-0.33, -0.33)}),
        ("RandomTranslation", {"height_factor": (2 / 7, 2 / 7), "width_factor": (-0.3, -0.3), "fill_mode": "wrap"}),
        ("RandomBrightness", {"factor": (0.2, 0.2)}),
    ],
    ids=str,
)
def test_an_augmentation_by_a_fixed_amount_gives_the_pixels_of_keras(file, k, kind, arguments, tmp_path):
    ours, theirs = augmented(k, getattr(k.layers, kind)(**arguments), tmp_path, file, IMAGE.repeat(2, 0))
    np.testing.assert_allclose(ours, theirs, atol=0.01)


@in_each_keras
@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("RandomFlip", []),
        ("RandomFlip", ["horizontal"]),
        ("RandomRotation", [0.1]),
        ("RandomZoom", [0.3]),
        ("RandomTranslation", [0.1, 0.2]),
        ("RandomBrightness", [0.3]),
    ],
    ids=str,
)
def test_an_augmentation_has_the_distribution_of_keras(file, k, kind, arguments, tmp_path):
    ours, theirs = augmented(k, getattr(k.layers, kind)(*arguments), tmp_path, file, IMAGE.repeat(2000, 0))
    for pixel in [(0, 0, 0), (2, 3, 1), (6, 5, 0)]:
        samples = (each[(slice(None), *pixel)].round(1) for each in (ours, theirs))
        assert scipy.stats.ks_2samp(*samples).pvalue > 1e-4, pixel


@in_each_keras
def test_a_run_in_float64(file, k, tmp_path):
    k.backend.set_floatx("float64")
    try:
        x = k.Input((6,), dtype="float64")
        model = k.Model(x, k.layers.Dense(2, dtype="float64")(k.layers.Dense(3, "tanh", dtype="float64")(x)))
        data = [DATA["vector"].astype("d")]
        targets = saved_run(k, model, data, tmp_path / file)
        ours = assert_goes_on_as_keras(port(tmp_path / file), model, data, targets, tolerance=1e-6)
    finally:
        k.backend.set_floatx("float32")
    assert {each.dtype for each in ours.parameters()} == {torch.float64}


def test_a_float16_policy_is_left_to_autocast(tmp_path):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, dtype="mixed_float16")])
    model.save(tmp_path / "run.keras")
    assert "mixed_float16. For that, use torch.autocast" in port(tmp_path / "run.keras")["__doc__"]


def test_the_optimizer_is_ours_and_takes_settings(tmp_path):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(3)])
    saved_run(keras, model, [DATA["vector"]], tmp_path / "run.keras")
    _, optimizer = port(tmp_path / "run.keras")["load"](lr=0.5)
    assert isinstance(optimizer, tfadam.torch.Adam)
    assert (optimizer.param_groups[0]["lr"], optimizer.export_state().step) == (0.5, 2)


@in_each_keras
def test_a_contrast_is_drawn_for_each_image_or_batch_as_in_keras(file, k, tmp_path):
    layer, images = k.layers.RandomContrast(0.4), (100 + IMAGE / 4).repeat(3, 0)
    both = augmented(k, layer, tmp_path, file, images, batches=300)
    factors = [each.reshape(300, *images.shape).std((2, 3)) / images.std((1, 2)) for each in both]
    assert scipy.stats.ks_2samp(*(each[:, 0, 0] for each in factors)).pvalue > 1e-4
    assert [np.ptp(each, axis=1).max() < 1e-3 for each in factors] == [k is tf_keras] * 2
