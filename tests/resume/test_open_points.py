"""`resume`, `restore` and `save` are right, or they raise with the word that is open."""

import copy
import io
import json
import re

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from flax import linen
from networks import NETWORKS, Net, cells, chain
from resuming import STOP, assert_same_losses, batches, jax_losses, keras_losses, keras_run, session_run, torch_losses
from support import ODD, ROOT
from torch import nn

import tfadam
from tfadam import checkpoint
from tfadam.torch import restore, resume, save

DATA = batches((4,), (2,))
STATED = {"betas": (0.9, 0.999), "eps": 1e-7}
BARE = STATED | {"accept": "unchecked"}  # for a file with no architecture


def source(k, **first):
    return chain(k, (4,), k.layers.Dense(3, "tanh", **first), k.layers.Dense(2))


def port():
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))


def open_words(call, *arguments, message="", **keywords):
    """The words that the error offers. The model must be as it was."""
    model = arguments[0]
    before = copy.deepcopy(model.state_dict()) if isinstance(model, nn.Module) else None
    with pytest.raises(ValueError, match=f"(?s)Nothing was (changed|written).*{message}") as caught:
        call(*arguments, **keywords)
    if before:
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    offer = re.search(r"accept=(\[.*\])$", str(caught.value))
    return json.loads(offer[1]) if offer else []


def test_one_error_lists_every_point_and_its_offer_works(tmp_path):
    model = source(keras, kernel_regularizer=keras.regularizers.L2(0.1), bias_constraint="non_neg")
    keras_run(model, keras.optimizers.AdamW(use_ema=True), DATA[:STOP], path := tmp_path / "m.keras")
    words = open_words(resume, port(), path, message=r"loss \+= sum\(0.1 \* w.square.*'0.weight'.*NonNeg")
    assert words == ["assumed", "regularizers", "constraints", "averages"]
    assert open_words(resume, port(), path, accept=words[1:]) == words
    assert resume(port(), path, accept=[*words, "layers"]).export_state().step == STOP
    assert resume(port(), path, accept=words[1:], exclude_from_weight_decay=[])
    assert "- regularizers: " in str(tfadam.torch.match(port(), path))
    with pytest.raises(ValueError, match="accept has 'regulariser'"):
        resume(port(), path, accept=["regulariser"])


def test_a_keras_port_settles_regularizers_and_constraints_by_having_them(tmp_path):
    def options(k, factor=0.1, limit=0.5):
        return {"kernel_regularizer": k.regularizers.L2(factor), "kernel_constraint": k.constraints.MaxNorm(limit)}

    for name in "m.h5", "saved_model/":
        model = source(tf_keras, **options(tf_keras))
        model.compile("adam", "mse")
        keras_losses(model, model.optimizer, DATA[:1])
        model.save(path := f"{tmp_path}/{name}")
        tfadam.keras.resume(source(keras, **options(keras)), path)
        assert open_words(tfadam.keras.resume, source(keras, **options(keras, factor=0.2)), path) == ["regularizers"]
        assert open_words(tfadam.keras.resume, source(keras, **options(keras, limit=2)), path) == ["constraints"]


def test_safetensors_keeps_what_is_open_and_an_earlier_layout_says_that_it_did_not(tmp_path, command):
    keras_run(source(keras, kernel_regularizer="l1"), keras.optimizers.Adam(), DATA[:STOP], tmp_path / "m.h5")
    command("convert", tmp_path / "m.h5", tmp_path / "m.safetensors", "--state")
    assert open_words(resume, port(), tmp_path / "m.safetensors", message="l1=0.01") == ["unchecked", "regularizers"]
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    assert open_words(resume, model, ROOT / "tests/fixtures/layout-2.safetensors", message="earlier tfadam") == [
        "unchecked",
        "assumed",
    ]


def test_what_a_bare_checkpoint_does_not_state_is_settled_by_giving_it(tmp_path):
    expected = keras_run(source(tf_keras), tf_keras.optimizers.Adam(0.01), DATA, tmp_path / "ck")
    assert open_words(resume, port(), tmp_path / "ck", message="beta1=0.9.*clipping, weight decay") == [
        "unchecked",
        "assumed",
    ]
    assert open_words(resume, port(), tmp_path / "ck", betas=(0.9, 0.999), message="be epsilon=1e-07") == [
        "unchecked",
        "assumed",
    ]
    model = port()
    assert_same_losses(torch_losses(model, resume(model, tmp_path / "ck", **BARE), DATA[STOP:]), expected)


@pytest.mark.parametrize("name", ["m.h5", "saved_model/"])
@pytest.mark.parametrize("is_legacy", [False, True])
def test_the_whole_configuration_comes_along(name, is_legacy, tmp_path):
    schedule = tf_keras.optimizers.schedules.CosineDecay(0.05, 25)
    options = {"beta_1": 0.5, "epsilon": 0.01, "clipnorm": 0.1}
    optimizers = tf_keras.optimizers
    optimizer = optimizers.legacy.Adam(schedule, **options) if is_legacy else optimizers.AdamW(schedule, 0.3, **options)
    original = source(tf_keras)
    keras_run(original, optimizer, DATA[:STOP])
    original.save(path := f"{tmp_path}/{name}")
    model = port()
    losses = torch_losses(model, resume(model, path, exclude_from_weight_decay=[]), DATA[STOP:])
    assert_same_losses(losses, keras_losses(original, optimizer, DATA[STOP:]))


def test_a_schedule_under_accumulation_counts_batches(tmp_path):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 4, 0.5)
    original = source(keras)
    twice = [batch for batch in DATA for _ in range(2)]
    optimizer = keras.optimizers.Adam(schedule, gradient_accumulation_steps=2)
    expected = keras_run(original, optimizer, twice[: 2 * STOP], tmp_path / "m.keras")[::2]
    model = port()
    assert open_words(resume, model, tmp_path / "m.keras") == ["averages"]
    assert_same_losses(
        torch_losses(model, resume(model, tmp_path / "m.keras", accept="averages"), DATA[5:STOP]), expected
    )
    model = source(keras)
    unaccumulated = tfadam.keras.resume(
        model, tmp_path / "m.keras", gradient_accumulation_steps=None, accept="averages"
    )
    assert_same_losses(keras_losses(model, unaccumulated, DATA[5:STOP]), expected)


@pytest.mark.parametrize("option", [{"use_ema": True}, {"gradient_accumulation_steps": 3}])
def test_averages_are_not_told_from_accumulators_by_their_size(option, tmp_path):
    original = source(keras)
    expected = keras_run(original, keras.optimizers.Adam(0.01, **option), DATA, path := tmp_path / "m.weights.h5")
    assert "step" in checkpoint.read(path).optimizers[0].assumed
    assert open_words(resume, port(), path, message="does not tell which", **STATED) == [
        "unchecked",
        "assumed",
        "averages",
    ]
    model = source(keras)
    optimizer = tfadam.keras.resume(model, path, **BARE, **option)
    assert_same_losses(keras_losses(model, optimizer, DATA[STOP:]), expected)
    for ours, theirs in zip(optimizer.variables[2:6], original.optimizer.variables[2:6]):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), atol=1e-6)


def test_a_search_that_is_too_long_says_so(tmp_path, monkeypatch):
    model = chain(keras, (4,), *(keras.layers.Dense(4, trainable=number > 5) for number in range(12)))
    keras_run(model, keras.optimizers.Adam(), batches((4,), (4,))[:1], tmp_path / "m.weights.h5")
    monkeypatch.setattr("tfadam.checkpoint._optimizers.keras.weight_order._MOST_VISITS", 1)
    assert "search for their order was stopped" in checkpoint.read(tmp_path / "m.weights.h5").notes[0]


def restarted(model, optimizer, build):
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model = build()
    optimizer = tfadam.torch.Adam(model.parameters())
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    return model, optimizer


@pytest.mark.parametrize("network", ["attention", "recurrent"])
def test_clipnorm_stays_with_the_runs_variables_and_frozen_stays_frozen_after_a_restart(network, tmp_path):
    build, build_in_torch, data, prepare = NETWORKS[network]
    optimizer = keras.optimizers.Adam(0.02, epsilon=1e-4, clipnorm=0.002)
    expected = keras_run(build(keras), optimizer, data, tmp_path / "m.keras")
    model = build_in_torch()
    # The run made its embedding's gradient dense before it clipped, which no file shows.
    accept = ["gradients"] if network == "recurrent" else []
    optimizer = resume(model, tmp_path / "m.keras", example=prepare(data[0][0]), accept=accept)
    losses = torch_losses(model, optimizer, data[STOP : STOP + 3])
    second_model, second_optimizer = restarted(model, optimizer, build_in_torch)
    rest = torch_losses(second_model, second_optimizer, data[STOP + 3 :])
    assert rest == torch_losses(model, optimizer, data[STOP + 3 :])
    assert_same_losses(losses + rest, expected)


def test_what_the_user_thaws_stays_thawed(tmp_path):
    keras_run(source(keras, trainable=False), keras.optimizers.Adam(), DATA[:1], tmp_path / "m.keras")
    optimizer = resume(model := port(), tmp_path / "m.keras")
    model[0].bias.requires_grad_(True)
    assert [each.requires_grad for each in restarted(model, optimizer, port)[0].parameters()] == [
        False,
        True,
        True,
        True,
    ]


def test_clipnorm_over_the_gates_of_flaxs_lstm(tmp_path):
    data = batches((3, 4), (4,))
    optimizer = keras.optimizers.Adam(0.02, clipnorm=0.01)
    expected = keras_run(chain(keras, (3, 4), keras.layers.LSTM(4)), optimizer, data, tmp_path / "m.keras")
    rnn = linen.RNN(linen.OptimizedLSTMCell(4))
    resumed = tfadam.jax.resume(rnn.init(jax.random.key(0), data[0][0]), tmp_path / "m.keras", accept="unchecked")
    assert_same_losses(jax_losses(lambda params, x: rnn.apply(params, x)[:, -1], *resumed, data[STOP:]), expected)


def test_keras_gets_the_loss_scale_and_the_mean_of_a_normalization(tmp_path):
    def build():
        keras.config.set_dtype_policy("mixed_float16")
        try:
            return chain(keras, (4,), keras.layers.Normalization(), keras.layers.Dense(2))
        finally:
            keras.config.set_dtype_policy("float32")

    original, model, (x, y) = build(), build(), DATA[0]
    original.layers[0].adapt(3 * x + 5)
    original.compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(), 4.0, dynamic_growth_steps=3), "mse")
    original.fit(x, y, epochs=4, verbose=0)
    original.save(tmp_path / "m.keras")
    optimizer = tfadam.keras.resume(model, tmp_path / "m.keras")
    assert (float(optimizer.dynamic_scale), int(optimizer.step_counter), optimizer.dynamic_growth_steps) == (8, 1, 3)
    np.testing.assert_array_equal(model(x), original(x))


def test_layers_that_would_train_otherwise(tmp_path):
    layers = keras.layers.Embedding(7, 4), keras.layers.Flatten(), keras.layers.BatchNormalization(trainable=False)
    original = chain(keras, (1,), *layers, keras.layers.Dense(2), dtype="int64")
    keras_run(original, keras.optimizers.Adam(), batches((1,), (2,), 7)[:1], path := tmp_path / "m.keras")

    def build(**embedding):
        norm = nn.BatchNorm1d(4, 1e-3, 0.01)
        return nn.Sequential(nn.Embedding(7, 4, **embedding), nn.Flatten(), norm, nn.Linear(4, 2))

    model = build(padding_idx=0)
    model[3].bias.requires_grad_(False)
    assert open_words(resume, model, path, message=r"'2' does. Keep it in eval.*padding_idx.*trained '3.bias'") == [
        "gradients",
        "layers",
    ]
    model = build()
    model[2].eval()
    resume(model, path, accept="gradients")
    assert open_words(resume, model, path, lazy=True, accept="gradients", message="sparse=True") == []


def test_clipping_that_comes_as_a_keyword_is_open_for_a_dense_embedding(tmp_path):
    table = {"table/embeddings": np.ones((7, 4), "f")}
    checkpoint.write(tmp_path / "m", table, tfadam.AdamState(table, table, 0.9**2, 0.999**2))
    given = BARE | {"lr": 0.1, "global_clipnorm": 1.0}
    assert open_words(resume, nn.Embedding(7, 4), tmp_path / "m", **given) == ["unchecked", "gradients"]
    resume(nn.Embedding(7, 4, sparse=True), tmp_path / "m", **given)


def test_a_forget_bias_that_no_graph_shows_is_asked_for(tmp_path):
    data = batches((3, 4), (4,))
    expected, _ = session_run(cells, data, save_to=tmp_path / "model.ckpt")
    (tmp_path / "model.ckpt.meta").unlink()
    model = Net(lambda net, x: net.lstm(x)[0][:, -1], lstm=nn.LSTM(4, 4, 2, batch_first=True))
    stated = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "accept": "unchecked"}
    assert open_words(resume, model, tmp_path, message="forget_bias", **stated) == ["unchecked", "assumed"]
    assert_same_losses(torch_losses(model, resume(model, tmp_path, forget_bias=1.0, **stated), data[STOP:]), expected)


def test_a_copy_that_is_cut_short_says_so(tmp_path, monkeypatch):
    keras_run(source(keras), keras.optimizers.Adam(), DATA[:1], tmp_path / "m.keras")
    for failure, raised in (KeyboardInterrupt(), KeyboardInterrupt), (ValueError("disk"), RuntimeError):

        def fail(*arguments, failure=failure):
            raise failure

        monkeypatch.setattr("tfadam.torch._resume.loading.load_moments", fail)
        with pytest.raises(raised, match="the model has changed"):
            resume(port(), tmp_path / "m.keras")


# restore and save


def test_restore_takes_a_plain_cnn_with_global_pooling_and_an_example_for_a_flatten():
    weights = {"a/kernel": np.ones((1, 1, 3, 2), "f"), "b/kernel": np.ones((1, 1, 2, 4), "f")}
    weights["c/kernel"] = np.arange(8, dtype="f").reshape(4, 2)
    modules = {"a": nn.Conv2d(3, 2, 1, bias=False), "b": nn.Conv2d(2, 4, 1, bias=False), "c": nn.Linear(4, 2, False)}
    model = Net(lambda net, x: net.c(net.b(net.a(x)).mean((2, 3))), **modules)
    restore(model, None, written(weights), lambda key: key.replace("/kernel", ".weight"))
    assert model.c.weight.tolist() == weights["c/kernel"].T.tolist()

    ck = checkpoint.read(ROOT / "examples/run/model.ckpt")
    model = Net(
        lambda net, x: net.dense(net.conv(x).relu().flatten(1)), conv=nn.Conv2d(1, 4, 3), dense=nn.Linear(144, 3)
    )
    names = lambda key: key.replace("/kernel", ".weight").replace("/", ".")
    checkpoint.write("bare", ck.weights)  # without the graph, which shows the flatten
    bare = checkpoint.read("bare")
    assert open_words(restore, model, None, bare, names, message="Pass example") == []
    restore(model, None, bare, names, example=torch.ones(1, 1, 8, 8))
    assert model.dense.weight[0, 1] == ck.weights["dense/kernel"][4, 0]


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def written(weights):
    checkpoint.write("written", weights)
    return checkpoint.read("written")


def test_restore_does_not_guess_the_layout_of_a_square_parameter():
    ck = written({"w": np.float32([[1, 2], [3, 4]])})
    model = Net(lambda net, x: nn.functional.linear(x, net.w), w=nn.Parameter(torch.zeros(2, 2)))
    assert open_words(restore, model, None, ck, {"w": "w"}, message="square") == []
    restore(model, None, ck, {"w": "w"}, example=torch.ones(1, 2))
    assert model.w.tolist() == [[1, 3], [2, 4]]


def test_restore_names_the_settings_that_differ_and_what_stays_behind():
    def words(case, message, **options):
        model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
        arguments = model, tfadam.torch.Adam(model.parameters(), **options), checkpoint.read(ODD / case), names
        offered = open_words(restore, *arguments, message=message)
        restore(*arguments, accept=offered)
        return offered

    def names(key):
        return None if "Average" in key else f"{2 * int('out/' in key)}.{'weight' if 'kernel' in key else 'bias'}"

    differing = "learning_rate=ExponentialDecay.*weight_decay=0.0.*clipnorm=None"
    assert words("schedule-h5", differing, lr=0.01, weight_decay=1e-4, clipnorm=1.0, variant="keras-legacy") == [
        "settings"
    ]
    assert words("tf1-ema", "moving averages", lr=0.01) == ["averages"]


def test_save_writes_the_rate_and_the_betas_and_refuses_what_it_cannot_write(tmp_path):
    original, legacy = source(tf_keras), tf_keras.optimizers.legacy.Adam(0.01)
    keras_run(original, legacy, DATA[:STOP], like := tmp_path / "ck")
    optimizer = resume(model := port(), like, lr=0.03, betas=(0.5, 0.75), eps=1e-7, accept="unchecked")
    torch_losses(model, optimizer, DATA[STOP : STOP + 2])
    save(model, optimizer, tmp_path / "back", like=like)
    tf.train.Checkpoint(model=original, optimizer=legacy).read(str(tmp_path / "back")).assert_consumed()
    assert_same_losses(keras_losses(original, legacy, DATA[-5:]), torch_losses(model, optimizer, DATA[-5:]))

    optimizer.param_groups[0]["lr"] = lambda step: 0.1 / (step + 1)
    assert open_words(save, model, optimizer, tmp_path / "refused", like=like, message="learning_rate") == ["settings"]
    assert not list(tmp_path.glob("refused*"))


def test_save_refuses_stale_averages_and_moments_without_a_slot(tmp_path):
    keras_run(
        source(tf_keras, trainable=False), tf_keras.optimizers.Adam(use_ema=True), DATA[:2], like := tmp_path / "ck"
    )
    optimizer = resume(model := port(), like, accept=["unchecked", "averages"], **STATED)
    model.requires_grad_(True)
    torch_losses(model, optimizer, DATA[:1])
    words = open_words(save, model, optimizer, tmp_path / "back", like=like)
    assert words == ["optimizer", "averages"]
    save(model, optimizer, tmp_path / "back", like=like, accept=words)
    assert checkpoint.read(tmp_path / "back").optimizers[0].step == 3
