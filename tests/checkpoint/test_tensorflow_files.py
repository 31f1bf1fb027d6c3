"""Files that TensorFlow writes here, and files of ours that it restores."""

import json

import keras
import numpy as np
import pytest
import scenarios
import tensorflow as tf
import tf_keras
import torch
from oracles import oracle
from support import ODD, assert_same_bits, assert_same_outcome

import tfadam
from tfadam import checkpoint
from tfadam._cli.verify.drivers import run_numpy
from tfadam._cli.verify.problems import Outcome, Problem
from tfadam.checkpoint._read import contents_of

v1 = tf.compat.v1
Adam = v1.train.AdamOptimizer


def variable(name, shape=(200, 3), **options):
    return v1.get_variable(name, shape, initializer=v1.random_normal_initializer(seed=1), **options)


def loss(*variables):
    return sum(tf.reduce_sum(tf.convert_to_tensor(each) ** 2) for each in variables)


def in_session(build, save=None, restore=None, steps=3, meta=False, **saver_options):
    """Build a graph, and return the values of its variables after restoring and training."""
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        train = build()
        saver = v1.train.Saver(**saver_options)
        saver.restore(session, str(restore)) if restore else session.run(v1.global_variables_initializer())
        for _ in range(steps):
            session.run(train)
        if save:
            saver.save(session, str(save), write_meta_graph=meta)
        return session.run({each.op.name: each for each in v1.global_variables()})


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    for key in expected:
        ours, theirs = np.asarray(actual[key]), np.asarray(expected[key])
        if ours.dtype == object:
            assert ours.tolist() == theirs.tolist()
        else:
            assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())


def as_tensorflow_reads(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def pairings(ck):
    optimizers = contents_of(ck).inventory.optimizers
    return {found.name: {name: keys.m for name, keys in found.slots.items()} for found in optimizers}


def plain():
    return Adam(0.01).minimize(loss(variable("w"), variable("Adam/Adam", (2,))), v1.train.get_or_create_global_step())


def scoped():
    with v1.variable_scope("s"):
        inner = Adam().minimize(loss(variable("w")))
    outer = loss(variable("u"))
    with v1.variable_scope("train"):
        return inner, Adam(name="Opt").minimize(outer)


def twice():
    both = loss(variable("w"))
    return Adam().minimize(both), Adam(0.5, 0.6, 0.7, 0.8).minimize(both)


def apart():
    return Adam().minimize(loss(variable("w"))), Adam(0.5, 0.6, 0.7, 0.8).minimize(
        loss(variable("u", use_resource=False))
    )


def partitioned():
    return Adam().minimize(loss(variable("w", partitioner=v1.fixed_size_partitioner(3))))


def partitioned_in_a_scope():
    with v1.variable_scope("s"):
        return partitioned()


def look_alikes():
    w = variable("w")
    average = tf.train.ExponentialMovingAverage(0.9).apply([w])
    return v1.train.RMSPropOptimizer(0.1).minimize(loss(w)), v1.train.FtrlOptimizer(0.1).minimize(loss(w)), average


@pytest.mark.parametrize(
    ("build", "expected"),
    [
        (plain, {"beta1_power": {"w": "w/Adam", "Adam/Adam": "Adam/Adam/Adam"}}),
        (scoped, {"s/beta1_power": {"s/w": "s/s/w/Adam"}, "train/beta1_power": {"u": "train/u/Opt"}}),
        (twice, {"beta1_power": {"w": "w/Adam"}, "beta1_power_1": {"w": "w/Adam_2"}}),
        (partitioned, {"beta1_power": {"w": "w/Adam"}}),
        (partitioned_in_a_scope, {"s/beta1_power": {"s/w": "s/w/0/Adam"}}),
        (look_alikes, {}),
    ],
)
def test_name_based_pairing_and_reset(build, expected, tmp_path, command):
    values = in_session(build, tmp_path / "model", write_version=1 if build is partitioned else 2)
    ck = checkpoint.read(tmp_path / "model")
    assert pairings(ck) == expected
    assert not any(key.endswith(("RMSProp_1", "Ftrl", "_power")) for key in ck.weights)
    if build in (partitioned, partitioned_in_a_scope):
        for ours, suffix in (ck.weights, "/part_"), (ck.optimizers[0].v, "/Adam_1"):
            parts = [value for key, value in values.items() if suffix in key and ("Adam" in key) == ("Adam" in suffix)]
            assert_same_bits(next(iter(ours.values())), np.concatenate(parts))
    else:
        assert_same_tensors(ck.tensors, values)

    if build is twice:  # its second Adam has other betas, and no .meta tells them
        assert "--betas" in command("reset", ck.path, tmp_path / "fresh", fails=True)
        return
    command("reset", ck.path, tmp_path / "fresh")
    restored = in_session(build, restore=tmp_path / "fresh", steps=0)
    for key, value in restored.items():
        if key.endswith(("w/Adam", "Adam_1", "Adam_3", "Opt_1")):
            assert not value.any()
        elif key.endswith(("/w", "global_step", "part_1")):
            assert_same_tensors({key: value}, {key: values[key]})


def test_the_graph_or_the_caller_settles_ownership_and_settings(tmp_path):
    expected = {"beta1_power": {"w": "w/Adam"}, "beta1_power_1": {"u": "u/Adam"}}
    in_session(apart, tmp_path / "bare")
    assert len(checkpoint.read(tmp_path / "bare").unpaired) == 4
    ck = checkpoint.read(tmp_path / "bare", owners={"w": "beta1_power", "u": "beta1_power_1"})
    assert (pairings(ck), [state.step for state in ck.optimizers]) == (expected, [3, None])
    assert contents_of(checkpoint.read(ck.path, betas=(0.6, 0.7))).optimizers[1].step == 3

    in_session(apart, tmp_path / "full", meta=True)
    ck = checkpoint.read(tmp_path / "full")
    second = ck.optimizers[1]
    assert (pairings(ck), second.step, second.assumed) == (expected, 3, ())
    assert [second.settings[key] for key in ("learning_rate", "beta1", "epsilon")] == list(np.float32([0.5, 0.6, 0.8]))


@pytest.mark.parametrize("version", [1, 2])
def test_shards_dtypes_and_strip(version, tmp_path, command):
    def weights():
        for index, dtype in enumerate(["float64", "float16", "int32", "int64", "bool", "complex64", "int8"]):
            with tf.device(f"CPU:{index % 2}"):
                v1.Variable(np.arange(6).reshape(2, 3).astype(dtype), name=dtype, trainable=False)
        v1.Variable(["a", "", "x" * 300], name="words", trainable=False)
        return variable("w", (70_000, 1))

    train = lambda: Adam().minimize(loss(weights()))
    values = in_session(train, tmp_path / "model", sharded=True, write_version=version)
    assert list(tmp_path.glob("*-00001-of-0000?"))
    assert_same_tensors(checkpoint.read(tmp_path).tensors, values)
    command("strip", tmp_path, tmp_path / "small")
    restored = in_session(weights, restore=tmp_path / "small", steps=0)
    assert_same_tensors(restored, {key: values[key] for key in restored})
    sizes = [sum(path.stat().st_size for path in tmp_path.glob(f"{name}*")) for name in ("small", "model")]
    assert sizes[0] < 0.34 * sizes[1]


def test_reset_completes_a_weights_only_checkpoint(tmp_path, command):
    def train():
        w, _ = variable("w"), variable("frozen")
        with v1.variable_scope("train"):
            return Adam(0.01, 0.5, 0.75).minimize(loss(w))

    in_session(lambda: (variable("w"), variable("frozen")), tmp_path / "weights", steps=0)
    with pytest.raises(tf.errors.NotFoundError):
        in_session(train, restore=tmp_path / "weights")
    command(
        "reset", tmp_path / "weights", tmp_path / "fresh", "--betas", 0.5, 0.75, "--variables", "w*", "--scope", "train"
    )
    assert_same_tensors(in_session(train, restore=tmp_path / "fresh"), in_session(train))
    assert "frozen/Adam" not in checkpoint.read(tmp_path / "fresh").tensors
    assert "no variable matches 'x'" in command(
        "reset", tmp_path / "weights", tmp_path / "x", "--variables", "x", fails=True
    )


def test_an_integer_beta_gives_an_integer_power(tmp_path):
    train = lambda: Adam(beta1=0).minimize(loss(variable("w")))
    values = in_session(train, tmp_path / "model")
    ck = checkpoint.read(tmp_path / "model")
    (stored,) = ck.optimizers
    assert (stored.step, stored.settings["beta1"]) == (3, 0)
    checkpoint.write(tmp_path / "ours", *run_numpy(Problem(ck.weights, [], stored.settings, stored)), like=stored)
    assert_same_tensors(in_session(train, restore=tmp_path / "ours", steps=0), values)


def test_through_safetensors_and_back(tmp_path, command):
    values = in_session(scoped, tmp_path / "model")
    command("convert", tmp_path / "model", tmp_path / "all.safetensors", "--state")
    command("convert", tmp_path / "all.safetensors", tmp_path / "back")
    assert_same_tensors(in_session(scoped, restore=tmp_path / "back", steps=0), values)


@pytest.mark.parametrize("front_end", ["numpy", "torch"])
def test_900_steps_in_tensorflow_50_here_and_50_there(front_end, tmp_path):
    problem = scenarios.problem({"fc/kernel": (7, 5), "fc/bias": (5,)}, steps=1000)

    def tensorflow(gradients, restore=None):
        with tf.Graph().as_default(), v1.Session() as session:
            variables = {name: v1.get_variable(name, initializer=w) for name, w in problem.weights.items()}
            fed = {name: v1.placeholder(w.dtype, w.shape) for name, w in problem.weights.items()}
            with v1.variable_scope("train"):
                train = Adam(0.01).apply_gradients([(fed[name], variables[name]) for name in fed])
            saver = v1.train.Saver()
            saver.restore(session, str(restore)) if restore else session.run(v1.global_variables_initializer())
            for step in gradients:
                session.run(train, {fed[name]: step[name] for name in fed})
            return checkpoint.read(saver.save(session, str(tmp_path / f"after-{len(gradients)}")))

    ck, middle = tensorflow(problem.gradients[:900]), problem.gradients[900:950]
    (stored,) = ck.optimizers
    assert (stored.step, stored.beta1_power) == (900, 0)
    if front_end == "numpy":
        weights, state = run_numpy(Problem(ck.weights, middle, stored.settings, stored))
    else:
        model = torch.nn.Linear(7, 5)
        optimizer = tfadam.torch.Adam(model.named_parameters(), 0.01)
        tfadam.torch.restore(
            model, optimizer, ck, {"fc/kernel": "weight", "fc/bias": "bias"}, accept="gradients"
        )  # they were fed
        for step in middle:
            model.weight.grad, model.bias.grad = torch.tensor(step["fc/kernel"]).T, torch.tensor(step["fc/bias"])
            optimizer.step()
        back = lambda arrays: {"fc/kernel": np.asarray(arrays["weight"]).T, "fc/bias": np.asarray(arrays["bias"])}
        weights, state = back(model.state_dict()), optimizer.export_state()
        state.m, state.v = back(state.m), back(state.v)
    checkpoint.write(tmp_path / "ours", weights, state, like=stored)
    end = tensorflow(problem.gradients[950:], restore=tmp_path / "ours")
    assert_same_outcome(Outcome(end.weights, end.optimizers[0]), oracle(problem))


@pytest.mark.parametrize(
    ("library", "make", "variant"),
    [
        (tf_keras, lambda k: Adam(), "tf1"),
        (tf_keras, lambda k: k.optimizers.legacy.Adam(amsgrad=True), "keras-legacy"),
        (tf_keras, lambda k: k.optimizers.Adam(jit_compile=False), "keras"),
        (keras, lambda k: k.optimizers.AdamW(amsgrad=True), "keras"),
        (tf_keras, lambda k: k.optimizers.legacy.Adamax(), None),
        (tf_keras, lambda k: k.optimizers.Nadam(jit_compile=False), None),
        (keras, lambda k: k.optimizers.Adamax(), None),
        (keras, lambda k: k.optimizers.Lamb(), None),
        (keras, lambda k: k.optimizers.RMSprop(momentum=0.9), None),
    ],
)
def test_object_based(library, make, variant, tmp_path, command):
    def build():
        layers = library.layers
        model = library.Sequential([layers.Input((3,)), *(layers.Dense(3, bias_initializer="uniform") for _ in "ab")])
        return model, make(library)

    def step(model, optimizer):
        gradients = [np.random.standard_normal(w.shape).astype("f") for w in model.trainable_weights]
        optimizer.apply_gradients(zip(map(tf.constant, gradients), model.trainable_weights))
        return list(zip(model.get_weights(), gradients))

    model, optimizer = build()
    expected = step(model, optimizer)
    path = tf.train.Checkpoint(model=model, optimizer=optimizer, iter=tf.Variable(5)).write(str(tmp_path / "ck"))
    ck = checkpoint.read(path)
    assert_same_tensors(ck.tensors, as_tensorflow_reads(path))
    assert len(ck.weights) == 5  # with the user's counter
    found = [(state.settings["variant"], state.step, len(state.m)) for state in ck.optimizers]
    assert found == ([(variant, 1, 4)] if variant else [])
    for state in ck.optimizers:
        for key, m in state.m.items():  # after one step, m is a tenth of the gradient
            (gradient,) = (g for w, g in expected if w.tobytes() == ck.weights[key].tobytes())
            np.testing.assert_allclose(m, gradient / 10, rtol=1e-5)

    command("strip", path, tmp_path / "small")
    new_model, new_optimizer = build()
    step(new_model, new_optimizer)
    tf.train.Checkpoint(model=new_model, optimizer=new_optimizer).read(str(tmp_path / "small")).expect_partial()
    assert_same_tensors(dict(enumerate(new_model.get_weights())), dict(enumerate(model.get_weights())))
    tf.train.Checkpoint(model=build()[0], iter=tf.Variable(0)).read(str(tmp_path / "small")).assert_consumed()


def test_sliced_variables_and_saved_models(tmp_path, command):
    module = tf.Module()
    module.w = tf.Variable(tf.cast(tf.random.normal((300, 40)), tf.bfloat16))
    policy = tf.train.experimental.MaxShardSizePolicy(max_shard_size=5000)
    tf.saved_model.save(
        module, str(tmp_path / "m"), options=tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    )
    for path in tmp_path / "m", tmp_path / "m/saved_model.pb", tmp_path / "m/variables":
        assert_same_bits(checkpoint.read(path).weights["w/.ATTRIBUTES/VARIABLE_VALUE"], module.w.numpy())
    assert "tfadam convert" in command("strip", tmp_path / "m", tmp_path / "small", fails=True)


def test_inspect_predicts_the_gap_to_torchs_next_update(tmp_path, command):
    m, v = np.float64([1e-6, 2e-3]), np.float64([1e-14, 1e-6])
    state = tfadam.AdamState({"w": m}, {"w": v}, np.float32(0.9) ** 3, np.float32(0.999) ** 3)
    checkpoint.write(tmp_path / "ck", {"w": np.zeros(2)}, state)
    (reported,) = json.loads(command("inspect", "--json", tmp_path / "ck"))["optimizers"]

    ours, theirs = np.zeros(2), torch.zeros(2, dtype=torch.float64)
    optimizer, stock = tfadam.Adam({"w": ours}), torch.optim.Adam([theirs])
    optimizer.import_state(state)
    stock.state[theirs] = {"step": torch.tensor(2.0), "exp_avg": torch.tensor(m), "exp_avg_sq": torch.tensor(v)}
    theirs.grad = torch.tensor(v).sqrt()  # leaves v as it is
    optimizer.step([theirs.grad.numpy()])
    stock.step()
    gap = np.linalg.norm(theirs.numpy() - ours) / np.linalg.norm(ours)
    assert (reported["step"], reported["next_update_gap"]["same_epsilon"]) == (2, pytest.approx(gap, rel=0.1))


@pytest.mark.parametrize("scope", ["s", "a_much_longer_scope/than_the_name"])
def test_twelve_partitions_under_any_scope(scope, tmp_path, command):
    def build(name="w"):
        w = variable(name, (24, 3), partitioner=v1.fixed_size_partitioner(12))
        with v1.variable_scope(scope):
            return Adam().minimize(loss(w))

    values = in_session(build, tmp_path / "model")
    ck = checkpoint.read(tmp_path / "model")
    assert list(ck.weights) == ["w"]
    assert_same_bits(ck.optimizers[0].m["w"], np.concatenate([values[f"{scope}/w/part_{k}/Adam"] for k in range(12)]))
    command("rename", ck.path, tmp_path / "renamed", "^w$", "table")
    restored = in_session(lambda: build("table"), restore=tmp_path / "renamed", steps=0)
    assert_same_bits(restored[f"{scope}/table/part_11/Adam_1"], values[f"{scope}/w/part_11/Adam_1"])


@pytest.mark.parametrize("version", [1, 2])
def test_a_renamed_scope_restores_into_the_renamed_graph(version, tmp_path, command):
    def build(scope):
        with v1.variable_scope(scope):
            return Adam().minimize(loss(variable("w")))

    values = in_session(lambda: build("old"), tmp_path / "model", write_version=version)
    command("rename", tmp_path / "model", tmp_path / "renamed", "^old/", "new/")
    restored = in_session(lambda: build("new"), restore=tmp_path / "renamed", steps=0)
    assert_same_tensors(restored, {key.replace("old", "new"): value for key, value in values.items()})


def test_a_renamed_attribute_restores_into_the_renamed_object(tmp_path, command):
    w, optimizer = tf.Variable([1.0]), tf_keras.optimizers.legacy.Adam()
    optimizer.apply_gradients([(tf.ones(1), w)])
    tf.train.Checkpoint(net=tf.train.Checkpoint(w=w), optimizer=optimizer).write(str(tmp_path / "ck"))
    command("rename", tmp_path / "ck", tmp_path / "renamed", "^net/", "model/")
    fresh, fresh_optimizer = tf.Variable([0.0]), tf_keras.optimizers.legacy.Adam()
    fresh_optimizer.apply_gradients([(tf.zeros(1), fresh)])
    root = tf.train.Checkpoint(model=tf.train.Checkpoint(w=fresh), optimizer=fresh_optimizer)
    root.read(str(tmp_path / "renamed")).assert_consumed()
    assert_same_bits(fresh_optimizer.get_slot(fresh, "m"), optimizer.get_slot(w, "m"))
    assert "not move" in command("rename", tmp_path / "ck", tmp_path / "moved", "^net/", "a/b/", fails=True)


@pytest.mark.parametrize("part", ["tensors", "weights", "weights and state"])
def test_write_keeps_the_object_graph(part, tmp_path):
    ck = checkpoint.read(ODD / "write-object-graph")
    if part == "weights and state":
        checkpoint.write(
            tmp_path / "ck",
            *run_numpy(Problem(ck.weights, [], ck.optimizers[0].settings, ck.optimizers[0])),
            like=ck.optimizers[0],
        )
        assert checkpoint.read(tmp_path / "ck").tensors.keys() == ck.tensors.keys()
    else:
        checkpoint.write(tmp_path / "ck", getattr(ck, part))
    model = tf_keras.Sequential([tf_keras.Input((3,)), tf_keras.layers.Dense(4), tf_keras.layers.Dense(2)])
    tf.train.Checkpoint(model=model).read(str(tmp_path / "ck")).expect_partial()
    assert_same_bits(model.weights[0], ck.weights["model/layer_with_weights-0/kernel/.ATTRIBUTES/VARIABLE_VALUE"])


def test_a_written_bundle_joins_the_folders_list(tmp_path):
    manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=tf.Variable(1.0)), str(tmp_path), max_to_keep=5)
    earlier = [manager.save(), manager.save()]
    checkpoint.write(tmp_path / "ours", {"w": np.ones(1)})
    assert tf.train.latest_checkpoint(tmp_path) == str(tmp_path / "ours")
    again = tf.train.CheckpointManager(manager.checkpoint, str(tmp_path), max_to_keep=5)
    assert again.checkpoints == [*earlier, str(tmp_path / "ours")]


def test_a_rate_that_the_graph_computes_is_unsupported_and_its_clipping_is_read(tmp_path):
    def build():
        w = variable("w")
        rate = v1.train.exponential_decay(0.1, v1.train.get_or_create_global_step(), 2, 0.5)
        gradients, _ = tf.clip_by_global_norm(tf.gradients(loss(w), [w]), 1.0)
        return Adam(rate).apply_gradients(zip(gradients, [w]))

    in_session(build, tmp_path / "model", meta=True)
    (state,) = checkpoint.read(tmp_path / "model").optimizers
    assert "learning_rate" not in state.settings
    (rate,) = state.unsupported
    assert "computes learning_rate" in rate
    assert state.settings["global_clipnorm"] == 1.0


def test_a_v1_file_with_quantized_numbers(tmp_path, command):
    values = np.int8([-3, 0, 5])
    tf.raw_ops.Save(filename=str(tmp_path / "v1"), tensor_names=["q"], data=[tf.constant(values, tf.qint8)])
    assert checkpoint.read(tmp_path / "v1").tensors["q"].tolist() == values.tolist()
    command("convert", tmp_path / "v1", tmp_path / "bundle")
    assert tf.train.load_checkpoint(str(tmp_path / "bundle")).get_variable_to_dtype_map() == {"q": tf.qint8}
