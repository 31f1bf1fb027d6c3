"""`tfadam.torch.resume` and `save`: a real run stops after 10 steps, and goes on from one call."""

import copy
import io

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from networks import (
    KERAS_2,
    KERAS_3,
    NETWORKS,
    Net,
    cells,
    chain,
    eleven_layers,
    square_layers,
    square_layers_out_of_order,
)
from resuming import (
    STOP,
    assert_same_losses,
    batches,
    keras_losses,
    keras_run,
    session_run,
    torch_losses,
)
from torch import nn

import tfadam
from tfadam.torch import resume, save


@pytest.mark.parametrize("writer", [KERAS_3, KERAS_2], ids=["keras 3", "keras 2"])
@pytest.mark.parametrize("network", NETWORKS)
def test_every_layout_from_every_format(network, writer, tmp_path):
    k, make_optimizer, names = writer
    build, build_in_torch, data, prepare = NETWORKS[network]
    if network == "residual":  # only the files with a graph can tell its two branches apart
        names = [name for name in names if name in ("m.keras", "m.h5")]
    if network == "attention":  # without a configuration, the moments of its equal layers have no owner
        names = [name for name in names if name != "m.weights.h5"]
    expected = keras_run(build(k), make_optimizer(), data, *(tmp_path / name for name in names))
    for name in names:
        model = build_in_torch()
        example = None if isinstance(model, nn.Sequential) else prepare(data[0][0])
        is_whole = name in ("m.keras", "m.h5")
        unstored = {} if is_whole else {"eps": 1e-4, "betas": (0.9, 0.999)}
        accept = [] if is_whole else ["order", "unchecked"]
        # The run made its embedding's gradient dense, which no file shows.
        accept += ["gradients"] if network == "recurrent" and k is keras else []
        optimizer = resume(model, tmp_path / name, example=example, accept=accept, **unstored)
        assert_same_losses(torch_losses(model, optimizer, data[STOP:], prepare), expected)


DATA = batches((4,), (4,))


def test_the_settings_come_whole_and_survive_the_state_dict(tmp_path):
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 15, warmup_target=0.02, warmup_steps=12)
    optimizer = keras.optimizers.AdamW(schedule, 0.5, 0.8, 0.9, 1e-3, amsgrad=True, global_clipnorm=0.3)
    source = chain(keras, (4,), keras.layers.Dense(5, "tanh", trainable=False), keras.layers.Dense(4))
    expected = keras_run(source, optimizer, DATA, tmp_path / "m.keras")
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
    optimizer = resume(model, tmp_path / "m.keras", exclude_from_weight_decay=[])
    assert [param.requires_grad for param in model.parameters()] == [False, False, True, True]

    losses = torch_losses(model, optimizer, DATA[STOP : STOP + 3])
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    loaded = tfadam.torch.Adam(model.parameters())
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_losses(losses + torch_losses(model, loaded, DATA[STOP + 3 :]), expected)


def test_a_faithful_resume_says_nothing_and_a_norm_that_differs_is_named(tmp_path):
    source = chain(keras, (4,), keras.layers.BatchNormalization(), keras.layers.Dense(4))
    keras_run(source, keras.optimizers.Adam(), DATA, tmp_path / "m.keras")
    resume(nn.Sequential(nn.BatchNorm1d(4, 1e-3, 0.01), nn.Linear(4, 4)), tmp_path / "m.keras")
    differences = r"(?s)outputs: .*epsilon 1e-05, but the run had 0.001.*layers: .*momentum 0.1, but the run had 0.01"
    assert_refused(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 4)), tmp_path / "m.keras", differences)


@pytest.mark.parametrize(
    ("predict", "build", "data"),
    [
        (eleven_layers, lambda: nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(11))), DATA),
        (
            cells,
            lambda: Net(lambda net, x: net.lstm(x)[0][:, -1], lstm=nn.LSTM(4, 4, 2, batch_first=True)),
            batches((3, 4), (4,)),
        ),
    ],
    ids=["dense_10 follows dense_9", "LSTM cells"],
)
def test_from_a_session_to_torch_and_back(predict, build, data, tmp_path):
    expected, last_values = session_run(predict, data, save_to=tmp_path / "model.ckpt")
    model = build()
    optimizer = resume(model, tmp_path, accept="assumed")
    losses = torch_losses(model, optimizer, data[STOP : STOP + 5])
    save(model, optimizer, tmp_path / "back/model.ckpt", like=tmp_path)
    rest, values = session_run(predict, data[STOP + 5 :], restore=tf.train.latest_checkpoint(tmp_path / "back"))
    assert_same_losses(losses + rest, expected)
    for name in "global_step", "beta1_power", "beta2_power":
        assert values[name] == last_values[name]


@pytest.mark.parametrize(
    ("network", "writer"),
    [("square layers", KERAS_3), ("convolutions", KERAS_3), ("recurrent", KERAS_2), ("attention", KERAS_2)],
    ids=["square layers", "convolutions", "recurrent", "attention"],
)
def test_from_an_object_based_checkpoint_to_torch_and_back(network, writer, tmp_path):
    k, make_optimizer, _ = writer
    build, build_in_torch, data, prepare = NETWORKS[network]
    source, original = build(k), make_optimizer()
    expected = keras_run(source, original, data[: STOP + 4], tmp_path / "ck")
    model = build_in_torch()
    optimizer = resume(
        model, tmp_path / "ck", example=prepare(data[0][0]), eps=1e-4, betas=(0.9, 0.999), accept=["order", "unchecked"]
    )
    losses = torch_losses(model, optimizer, data[STOP : STOP + 2], prepare)
    save(model, optimizer, tmp_path / "back", like=tmp_path / "ck")
    tf.train.Checkpoint(model=source, optimizer=original).read(str(tmp_path / "back")).assert_consumed()
    assert int(original.iterations.numpy()) == STOP + 2
    assert_same_losses(losses + keras_losses(source, original, data[STOP + 2 : STOP + 4]), expected)


def test_save_refuses_keras_files_by_name(tmp_path):
    keras_run(square_layers(keras), keras.optimizers.Adam(), DATA, tmp_path / "m.keras")
    model = square_layers_out_of_order()
    optimizer = resume(model, tmp_path / "m.keras", example=torch.ones(1, 4))
    with pytest.raises(ValueError, match=r"Keras \.keras file, which save does not write"):
        save(model, optimizer, tmp_path / "back", like=tmp_path / "m.keras")


def assert_refused(model, path, message, **options):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message) as caught:
        resume(model, path, **options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(param.requires_grad for param in model.parameters())
    return str(caught.value)


def test_an_ambiguity_lists_the_candidates_and_offers_no_guess(tmp_path):
    expected = keras_run(square_layers(keras), keras.optimizers.Adam(0.01), DATA, path := tmp_path / "object")
    model = square_layers_out_of_order()
    message = assert_refused(model, path, "ambiguous.*'last', 'first', 'middle'")
    assert "names={'" not in message
    first_key = next(
        row.source for row in tfadam.torch.match(model, path, example=torch.ones(1, 4)) if row.target == "first.weight"
    )
    names = {first_key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE"): "first.weight"}
    assert_refused(model, path, "ambiguous.*the model's 'last', 'middle'", names=names)
    optimizer = resume(model, path, example=torch.ones(1, 4), accept=["unchecked", "assumed"])
    assert_same_losses(torch_losses(model, optimizer, DATA[STOP:]), expected)


def test_towers_are_paired_whole_although_keras_lists_them_by_depth(tmp_path):
    inputs = keras.Input((4,))
    towers = [keras.layers.Dense(4)(keras.layers.Dense(4, activation)(inputs)) for activation in ("tanh", "relu")]
    source = keras.Model(inputs, keras.layers.Concatenate()(towers))
    data = batches((4,), (8,))
    expected = keras_run(source, keras.optimizers.Adam(0.01), data, tmp_path / "m.keras")
    run = lambda net, x: torch.cat([net.b(net.a(x).tanh()), net.d(net.c(x).relu())], dim=1)
    model = Net(run, **{name: nn.Linear(4, 4) for name in "dcba"})
    assert_same_losses(
        torch_losses(model, resume(model, tmp_path / "m.keras", example=torch.ones(1, 4)), data[STOP:]), expected
    )


@pytest.mark.parametrize(
    ("layers", "build", "message"),
    [
        (lambda: [keras.layers.GRU(4, reset_after=False)], lambda: nn.GRU(4, 4), "reset_after=False"),
        (lambda: [keras.layers.LSTM(4, recurrent_activation="hard_sigmoid")], lambda: nn.LSTM(4, 4), "hard_sigmoid"),
        (lambda: [keras.layers.SimpleRNN(4), keras.layers.Dense(4)], lambda: nn.RNN(4, 4), "stored.*dense.*left over"),
        (
            lambda: [keras.layers.SimpleRNN(4)],
            lambda: nn.Sequential(nn.RNN(4, 4), nn.Linear(4, 2)),
            "model's '1'.*left over.*Mend the model",
        ),
        (
            lambda: [keras.layers.Conv1D(2, 2), keras.layers.Flatten(), keras.layers.Dense(4)],
            lambda: Net(None, conv=nn.Conv1d(4, 2, 2), head=nn.Linear(4, 4)),
            "may follow a flatten.*Pass example",
        ),
    ],
)
def test_what_has_no_equal_or_no_place_is_refused(layers, build, message, tmp_path):
    source = chain(keras, (3, 4), *layers())
    source.compile("adam", "mse")
    source.save(tmp_path / "m.keras")
    assert_refused(build(), tmp_path / "m.keras", message)


def test_the_example_changes_nothing(tmp_path):
    source = chain(keras, (4,), keras.layers.BatchNormalization())
    source.save(tmp_path / "m.keras")
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout())
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    tfadam.torch.match(model, tmp_path / "m.keras", example=torch.ones(3, 4))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model[0].training
    assert torch.equal(torch.get_rng_state(), random_state)


def test_a_file_without_state_starts_afresh_and_an_unknown_rate_is_asked_for(tmp_path):
    weights = {"d/kernel": np.float32([[1, 2], [3, 4]])}
    tfadam.checkpoint.write(tmp_path / "bare", weights)
    model = nn.Linear(2, 2, bias=False)
    assert_refused(model, tmp_path / "bare", "To start Adam afresh")
    optimizer = resume(model, tmp_path / "bare", lr=0.5, accept="unchecked")
    assert (model.weight.tolist(), optimizer.param_groups[0]["lr"], model.weight.requires_grad) == (
        [[1, 3], [2, 4]],
        0.5,
        True,
    )

    tfadam.checkpoint.write(tmp_path / "run", weights, tfadam.AdamState(weights, weights, 0.5**4, 0.75**4))
    assert_refused(nn.Linear(2, 2, bias=False), tmp_path / "run", "learning rate")
    assert_refused(nn.Linear(2, 2, bias=False), tmp_path / "run", "do not fit 0.9 and 0.999", lr=0.1)
    assert (
        resume(model, tmp_path / "run", lr=0.1, betas=(0.5, 0.75), eps=1e-8, accept="unchecked").export_state().step
        == 3
    )


def test_each_network_of_a_gan_takes_its_own_optimizer(tmp_path):
    networks = {
        "generator": chain(tf_keras, (4,), tf_keras.layers.Dense(4)),
        "critic": chain(tf_keras, (4,), tf_keras.layers.Dense(1)),
    }
    optimizers = {
        "generator": tf_keras.optimizers.legacy.Adam(0.01, 0.5),
        "critic": tf_keras.optimizers.legacy.Adam(0.03),
    }
    data = {"generator": DATA, "critic": batches((4,), (1,))}
    for steps, name in enumerate(networks, start=3):
        keras_losses(networks[name], optimizers[name], data[name][:steps])
    tf.train.Checkpoint(**networks, **{f"{name}_adam": each for name, each in optimizers.items()}).write(
        str(tmp_path / "ck")
    )
    for name, model in ("generator", nn.Linear(4, 4)), ("critic", nn.Linear(4, 1)):
        expected = keras_losses(networks[name], optimizers[name], data[name][STOP:])
        assert_same_losses(
            torch_losses(model, resume(model, tmp_path / "ck", eps=1e-7, accept="unchecked"), data[name][STOP:]),
            expected,
        )


def test_a_damaged_moment_is_met_before_anything_changes(tmp_path):
    weights = {"d/kernel": np.ones((2, 2), "f")}
    tfadam.checkpoint.write(tmp_path / "run", weights, tfadam.Adam(weights).export_state())
    data = tmp_path / "run.data-00000-of-00001"
    data.write_bytes(data.read_bytes()[:-1] + b"\1")
    assert_refused(nn.Linear(2, 2, bias=False), tmp_path / "run", "checksum", lr=0.1, accept=["unchecked", "assumed"])
