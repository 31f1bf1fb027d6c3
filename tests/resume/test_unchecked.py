"""Silence means checked: whatever was not compared is the open point `unchecked`."""

import jax
import keras
import numpy as np
import pytest
import tf_keras
import torch
from flax import nnx
from networks import Net, chain
from support import ROOT
from torch import nn

import tfadam
from tfadam._model.ops.activations import ACTIVATIONS
from tfadam._resume.pairing.by_numbers.search import Search
from tfadam.torch import match, restore, resume

K = keras.layers
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def source(k=keras):
    return chain(k, (4,), k.layers.Dense(6, "tanh"), k.layers.Dense(2))


def port(activation=nn.Tanh):
    return nn.Sequential(nn.Linear(4, 6), activation(), nn.Linear(6, 2))


def refusal(call, *arguments, word="unchecked", **keywords):
    with pytest.raises(ValueError, match=f"(?s)Nothing was changed.*- {word}: ") as caught:
        call(*arguments, learning_rate=0.1, **keywords)
    return caught.value


def in_nnx():
    return nnx.Sequential(nnx.Linear(4, 6, rngs=nnx.Rngs(0)), nnx.tanh, nnx.Linear(6, 2, rngs=nnx.Rngs(0)))


def in_jax(params, *arguments, **keywords):
    graph, state = nnx.split(params)
    return tfadam.jax.resume(state, *arguments, apply=lambda state, x: nnx.merge(graph, state)(x), **keywords)


@pytest.mark.parametrize(
    ("call", "build", "example"),
    [
        (resume, port, torch.tensor(X)),
        (tfadam.keras.resume, source, X),
        (tfadam.jax.resume_nnx, in_nnx, X),
        (in_jax, in_nnx, X),
    ],
    ids=["torch", "keras", "nnx", "jax"],
)
def test_a_weights_file_needs_the_expected_output_on_a_varied_example(call, build, example, tmp_path):
    (original := source()).save_weights(path := tmp_path / "m.weights.h5")
    assert "no architecture" in str(refusal(call, build(), path))
    on_zeros = {"example": 0 * example, "expected": original(0 * X).numpy()}
    assert "one number throughout" in str(refusal(call, build(), path, **on_zeros))
    call(build(), path, learning_rate=0.1, example=example, expected=original(X).numpy())
    call(build(), path, learning_rate=0.1, accept=["unchecked"])


def test_expected_vouches_for_inference_and_only_for_what_leads_to_it(tmp_path):
    x = keras.Input((4,))
    original = keras.Model(x, [K.Dense(2)(x), K.Dense(3)(x)])
    original.save_weights(path := tmp_path / "m.weights.h5")
    model = Net(lambda net, x: (net.a(x), net.b(x)), a=nn.Linear(4, 2), b=nn.Linear(4, 3))
    expected, example = [each.numpy() for each in original(X)], torch.tensor(X)
    assert "not depend on 'b.weight'" in str(refusal(resume, model, path, example=example, expected=expected[0]))
    assert "in inference only" in str(match(model, path, example=example, expected=expected))


def test_a_model_that_fails_shows_its_own_error():
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    error = refusal(resume, model, ROOT / "examples/run/model.h5")
    assert "(2, 1, 8, 8) it raised RuntimeError: mat1 and mat2" in str(error)
    assert isinstance(error.__cause__, RuntimeError)
    assert "example" not in str(error).partition("\n")[2]
    with pytest.raises(ValueError, match=r"does not run on example.*mat1 and mat2"):
        resume(model, ROOT / "examples/run/model.h5", example=torch.ones(1, 1, 8, 8), accept="unchecked")


def test_its_error_comes_before_the_layers_that_it_leaves_ambiguous(tmp_path):
    chain(keras, (4,), K.Dense(4), K.Dense(4)).save(tmp_path / "m.keras")
    model = Net(lambda net, x: net.a(net.b(x["words"])), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    with pytest.raises(ValueError, match=r"changed.\n- The port is unchecked.*raised \w+Error.*pass example") as caught:
        resume(model, tmp_path / "m.keras", lr=0.1)
    assert caught.value.__cause__ is not None


def test_a_function_or_a_keras_model_that_fails_shows_its_own_error(tmp_path):
    class Fussy(keras.Model):
        def __init__(self):
            super().__init__()
            self.inner = source()

        def call(self, x, mask=None):
            return self.inner(x) * mask

    source().save(path := tmp_path / "m.keras")
    (model := Fussy())(X, mask=1.0)
    assert refusal(tfadam.keras.resume, model, path).__cause__ is not None
    params = nnx.state(in_nnx())
    assert isinstance(
        refusal(tfadam.jax.resume, params, path, apply=lambda params, x: 1 / 0).__cause__, ArithmeticError
    )
    assert "Pass apply" in str(refusal(tfadam.jax.resume, params, path))


def test_a_model_that_cannot_be_followed_is_not_asked_for_an_example(tmp_path):
    def forward(net, x):
        hidden = net.a(x)
        hidden[:, :3].tanh_()
        return net.b(hidden)

    source().save(path := tmp_path / "m.keras")
    message = str(refusal(resume, Net(forward, a=nn.Linear(4, 6), b=nn.Linear(6, 2)), path))
    assert ("through a view" in message, "example" in message.partition("\n")[2]) == (True, False)


def test_a_weight_that_no_output_shows(tmp_path):
    source().save(path := tmp_path / "m.keras")
    outside = lambda net, x: net.body[2](torch.from_numpy(net.body[0](x).tanh().numpy()))
    refusal(resume, Net(outside, body=port()), path, word="(unchecked|outputs)")


def test_an_operation_of_ours_that_raises(tmp_path, monkeypatch):
    source().save(path := tmp_path / "m.keras")
    monkeypatch.setitem(ACTIVATIONS, "tanh", lambda x, op: [][0])
    refusal(resume, port(nn.ReLU), path, word="(unchecked|outputs)")


def test_a_search_for_a_rival_that_reaches_its_limit(tmp_path, monkeypatch):
    x = keras.Input((4,))
    keras.Model(x, [K.Dense(2, "tanh")(x), K.Dense(2)(x)]).save(path := tmp_path / "m.keras")
    model = Net(lambda net, x: (net.a(x).tanh(), net.b(x)), a=nn.Linear(4, 2), b=nn.Linear(4, 2))
    resume(model, path, lr=0.1)
    original = Search.run

    def cut_short(search):
        search._tries = 10**6 * bool(search._rules.allowed)
        return original(search)

    monkeypatch.setattr(Search, "run", cut_short)
    assert "reached its limit" in str(refusal(resume, model, path))


def test_not_a_number_is_a_difference_and_no_agreement(tmp_path):
    def forward(net, ids):
        kept = (ids != 0)[..., None]
        return (net.table(ids) / kept * kept).sum(1) / kept.sum(1)

    K2 = tf_keras.layers
    chain(tf_keras, (5,), K2.Embedding(9, 3, mask_zero=True), K2.GlobalAveragePooling1D()).save(tmp_path / "m.h5")
    refusal(resume, Net(forward, table=nn.Embedding(9, 3)), tmp_path / "m.h5", word="outputs")
    x = keras.Input((40,))
    keras.Model(x, K.Dense(2)(keras.ops.log(x))).save(tmp_path / "m.keras")
    assert "not finite" in str(
        refusal(resume, Net(lambda net, x: net.a(x.sqrt()), a=nn.Linear(40, 2)), tmp_path / "m.keras")
    )


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
@pytest.mark.parametrize("writer", ["keras 3", "keras 2", "ours"])
def test_a_table_that_keras_3_trained_opens_gradients(writer, name, tmp_path):
    k = tf_keras if writer == "keras 2" else keras
    original = chain(k, (2,), k.layers.Embedding(3, 4))
    original.compile(tfadam.keras.Adam(variant="keras") if writer == "ours" else k.optimizers.Adam(), "mse")
    original.train_on_batch(np.ones((2, 2)), np.ones((2, 2, 4)))
    (original.save_weights if "weights" in name else original.save)(str(tmp_path / name))
    assert ("- gradients: Keras 3" in str(match(nn.Embedding(3, 4), tmp_path / name))) == (writer == "keras 3")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"exmaple": 1}, "Did you mean 'example'"),
        ({"accept": True}, "accept is True"),
        ({"names": ["a"]}, "names is"),
        ({"names": {"a": 1}}, "entry of names"),
        ({"layouts": [(1, 0)]}, "layouts is"),
        ({"layouts": {"a": 1}}, "entry of layouts"),
        ({"betas": 0.9}, "must be a pair"),
        ({"learning_rate": lambda: 0.1}, "must take one argument"),
        ({"step": 1.5}, "step is 1.5"),
        ({"exclude_from_weight_decay": True}, "exclude_from_weight_decay is True"),
    ],
)
def test_a_wrong_argument_is_named(keywords, message, tmp_path):
    source().save(path := tmp_path / "m.keras")
    calls = [(match, port()), (resume, port()), (tfadam.keras.match, source()), (tfadam.jax.resume_nnx, in_nnx())]
    for call, model in [*calls, (tfadam.jax.match, jax.tree.map(np.asarray, nnx.state(in_nnx())))]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(model, path, **keywords)


def test_restore_takes_a_path_and_only_the_models_own_optimizer(tmp_path):
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 3))
    path, names = ROOT / "examples/run/model.ckpt", {"conv": "0", "dense": "3"}
    foreign = tfadam.torch.Adam(port().parameters(), 0.01)
    with pytest.raises(ValueError, match="none of this model's parameters"):
        restore(model, foreign, path, names)
    with pytest.raises(ValueError, match="none of this model's parameters"):
        tfadam.torch.save(model, foreign, tmp_path / "back", like=path)
    with pytest.raises(ValueError, match=r"trained '0\.weight', '0\.bias', which the optimizer lacks"):
        restore(model, tfadam.torch.Adam(model[3].parameters(), 0.01), path, names)
    restore(model, optimizer := tfadam.torch.Adam(model.parameters(), 0.01), path, names)
    assert optimizer.state[model[0].bias]["step"] == 10
