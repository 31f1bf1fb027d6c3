"""`tfadam port` on the command line: its files, its refusals, its stubs, and text that must stay text."""

import ast
import json
import runpy
import shutil
import sys
import zipfile

import h5py
import hypothesis
import hypothesis.strategies as st
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
import torch
from layer_table import DATA
from support import ROOT, python
from written import assert_goes_on_as_keras, assert_is_clean, in_each_keras, port, saved_run

from tfadam import checkpoint
from tfadam._cli import main
from tfadam._source.modules import TAKEN_ATTRIBUTES

SAMPLE = ROOT / "examples/run/model.h5"
WITHOUT_FRAMEWORKS = "import sys; sys.modules.update(dict.fromkeys(['tensorflow', 'keras', 'tf_keras', 'jax', {}]))\n"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copy(SAMPLE, "run.h5")


def test_the_three_lines_need_no_tensorflow_and_follow_the_run(run, tmp_path):
    code = "from tfadam._cli import main; sys.exit(main(['port', 'run.h5', '-o', 'ported/model.py']))"
    assert "Checked: " in python(code=WITHOUT_FRAMEWORKS.format("") + code, cwd=tmp_path)
    code = "from model import load, loss; print(load()[1].export_state().step)"
    assert python(code=WITHOUT_FRAMEWORKS.format("") + code, cwd=tmp_path / "ported").split() == ["10"]


def test_without_torch_it_writes_and_says_that_nothing_was_checked(run, tmp_path):
    code = "from tfadam._cli import main; sys.exit(main(['port', 'run.h5', '-o', 'model.py']))"
    assert "is unchecked" in python(code=WITHOUT_FRAMEWORKS.format("'torch'") + code, cwd=tmp_path)
    assert runpy.run_path("model.py")["load"]()


def test_the_model_itself_needs_no_tfadam(run, tmp_path, command):
    command("port", run, "-o", "model.py")
    code = "import torch, model; print(*model.Model()(torch.ones(2, 1, 8, 8)).shape)"
    assert python(code=WITHOUT_FRAMEWORKS.format("'tfadam'") + code, cwd=tmp_path).split() == ["2", "3"]


def test_without_an_output_it_prints_only_the_source(run, tmp_path, capsys):
    assert main(["port", run]) == 0
    printed = capsys.readouterr()
    assert [each.name for each in tmp_path.iterdir()] == [run]
    assert "Checked: " in printed.err
    (tmp_path / "model.py").write_text(printed.out)
    assert_is_clean(tmp_path / "model.py")
    assert runpy.run_path("model.py")["load"]()


def test_it_replaces_a_file_only_by_force(run, tmp_path, command):
    (tmp_path / "model.py").write_text("mine")
    assert "--force" in command("port", run, "-o", "model.py", fails=True)
    assert "does not end in .py" in command("port", run, "-o", run, "--force", fails=True)
    assert (tmp_path / "model.py").read_text() == "mine"
    assert (tmp_path / run).read_bytes() == SAMPLE.read_bytes()
    command("port", run, "-o", "model.py", "--force")
    assert "def load" in (tmp_path / "model.py").read_text()


def test_a_tensorflow_1_graph_is_refused(run, tmp_path, command):
    assert "inspect --model" in command("port", SAMPLE.with_name("model.ckpt"), "-o", "model.py", fails=True)
    assert not (tmp_path / "model.py").exists()


def small_model(k, *layers):
    return k.Sequential([k.Input((6,)), k.layers.Dense(5), *layers, k.layers.Dense(2)])


def test_a_weights_file_needs_its_architecture(tmp_path, command):
    model, weights, architecture = small_model(tf_keras), tmp_path / "weights.h5", tmp_path / "model.json"
    model.save_weights(weights)
    architecture.write_text(model.to_json())
    assert "--architecture" in command("port", weights, "-o", tmp_path / "weights.py", fails=True)
    assert not (tmp_path / "weights.py").exists()
    ours = port(weights, "--architecture", architecture)["load_weights"]()
    np.testing.assert_allclose(ours(torch.tensor(DATA["vector"])).detach(), model(DATA["vector"]), atol=1e-6)


def test_load_keeps_the_trainable_weights_that_the_command_was_given(tmp_path):
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(6), keras.layers.Dense(6)])
    targets = saved_run(keras, model, [DATA["vector"]], tmp_path / "run.h5")
    keys = [
        key
        for layer in model.layers
        for key in checkpoint.read(tmp_path / "run.h5").weights
        if f"/{layer.name}/" in key
    ]
    keys = sorted(keys[:2], reverse=True) + sorted(keys[2:], reverse=True)
    written = port(tmp_path / "run.h5", *(word for key in keys for word in ("--trainable", key)))
    assert written["TRAINABLE"] == keys
    assert_goes_on_as_keras(written, model, [DATA["vector"]], targets)


def scaling_layer(k):
    class Scale(k.layers.Layer):
        def __init__(self, power=2, **keywords):
            super().__init__(**keywords)
            self.power = power

        def build(self, shape):
            self.gain = self.add_weight(name="gain", shape=shape[-1:])

        def call(self, x):
            return x * self.gain**self.power

        def get_config(self):
            return super().get_config() | {"power": self.power}

    return Scale(name="scaling")


@in_each_keras
def test_an_opaque_layer_is_a_stub_that_raises_until_it_is_written(file, k, tmp_path):
    model, data = small_model(k, scaling_layer(k), k.layers.Lambda(lambda x: x / 2, name="half")), [DATA["vector"]]
    targets = saved_run(k, model, data, tmp_path / file)
    written = port(tmp_path / file, fails=True)
    assert "- Scale, for the layer 'scaling'" in written["said"]
    assert "- Lambda, for the layer 'half'" in written["said"]
    assert "power=2" in written["Scale"].__doc__
    assert "(batch, 5)" in written["Scale"].__doc__
    with pytest.raises(NotImplementedError, match="Scale is a stub"):
        written["Model"]()(torch.ones(2, 6))
    for function in "load", "load_weights":
        with pytest.raises(ValueError, match="is a stub"):
            written[function]()

    written["Scale"].forward = lambda self, x: x * next(self.parameters()) ** 2
    written["Lambda"].forward = lambda self, x: x / 2
    with pytest.raises(ValueError, match="- unchecked: "):
        written["load"]()
    checks = {"example": torch.tensor(data[0]), "expected": np.asarray(model(data[0]))}
    assert_goes_on_as_keras(written, model, data, targets, **checks)


def test_the_layers_behind_a_stub_of_unknown_shape_are_written(tmp_path):
    L, data = tf_keras.layers, [DATA["image"]]
    after = [L.Conv2D(3, 3, 2, "same"), L.BatchNormalization(), L.MaxPooling2D(), L.Flatten(), L.Dense(2)]
    model = tf_keras.Sequential([tf_keras.Input((6, 7, 4)), L.Lambda(lambda x: x / 2 - 1), *after])
    targets = saved_run(tf_keras, model, data, tmp_path / "run.h5")
    written = port(tmp_path / "run.h5", fails=True)
    assert written["said"].count("for the layer") == 1
    written["Lambda"].forward = lambda self, x: x / 2 - 1
    checks = {"example": torch.tensor(data[0]).movedim(-1, 1), "expected": np.asarray(model(data[0]))}
    assert_goes_on_as_keras(written, model, data, targets, **checks)


def test_a_model_of_the_users_own_class_is_refused(tmp_path, command):
    class Own(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(2)

        def call(self, x):
            return self.dense(x)

    model = Own()
    model(tf.ones((1, 3)))
    model.save(tmp_path / "run.keras")
    assert "by hand" in command("port", tmp_path / "run.keras", fails=True)


def test_no_attribute_of_a_module_can_be_overwritten():
    """In a process of its own, since other libraries add attributes."""
    names = python(code="import torch; print(*dir(torch.nn.Module()))").split()
    assert {name for name in names if not name.startswith("_")} <= set(TAKEN_ATTRIBUTES)


HARMFUL = "\"\"\"\n'''\\\r\nraise SystemExit(13)  # {1 % 0}\u2028\x0c"
NAMES = [
    ["class", "a-b", "a_b", "forward", "training"],
    [HARMFUL, "self", "torch", "F", "x"],
    ["1st", "名前", "__init__", "_v0", "_NAME_"],
    ["loss", "Model", "nn", "model", "None"],
    ["long" * 60, "long" * 61, "l", "é", "for_loss"],
]


@pytest.mark.parametrize("names", NAMES, ids=lambda names: repr(names[-1]))
@pytest.mark.parametrize("turn", range(5))
def test_names_stay_text(names, turn, tmp_path):
    """Each is in turn the name of the model, an input, a nested model, a layer and an output."""
    of_model, of_input, of_inner, of_layer, of_output = names[turn:] + names[:turn]
    L, x = keras.layers, keras.Input((6,), name="given")
    x._keras_history.operation.name = of_input
    inner = keras.Sequential([keras.Input((6,)), L.Dense(4, name="inner_layer")])
    layer, last = L.Dense(3, activity_regularizer="l2"), L.Dense(2, kernel_regularizer="l2")
    inner.name, layer.name, last.name = of_inner, of_layer, of_output
    hidden = layer(inner(x))
    model = keras.Model(x, [last(hidden), hidden])
    model.name = of_model
    path = tmp_path / 'it\'s "a" \\run.keras'
    targets = saved_run(keras, model, [DATA["vector"]], path, ["mse", "mae"])
    assert_goes_on_as_keras(port(path), model, [DATA["vector"]], targets, steps=2)


def leaves(config):
    """Yields each list or dict with each of its keys that holds a plain value."""
    for key, value in config.items() if isinstance(config, dict) else enumerate(config):
        if isinstance(value, (dict, list)):
            yield from leaves(value)
        else:
            yield config, key


@pytest.fixture(scope="module")
def varied_run(tmp_path_factory):
    L, path = keras.layers, tmp_path_factory.mktemp("varied") / "run.keras"
    model = keras.Sequential([
        keras.Input((6, 7, 4)), L.RandomRotation(0.1), L.Rescaling(0.5, 1.0), L.ZeroPadding2D(), L.UpSampling2D(),
        L.Conv2D(2, 3, 2, "same", kernel_constraint="max_norm", kernel_regularizer="l2"), L.BatchNormalization(),
        L.LeakyReLU(), L.MaxPooling2D(), L.Dropout(0.1), L.Reshape((4, 8)), L.GRU(3, dropout=0.1, reset_after=False),
        L.EinsumDense("ab,bc->ac", 3), L.GaussianNoise(0.1), L.Softmax(),
    ])  # fmt: skip
    model.compile("adam", keras.losses.CategoricalCrossentropy(label_smoothing=0.1), loss_weights=[2.0])
    model.save(path)
    return path


def test_no_value_of_a_configuration_becomes_code(varied_run, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tfadam.torch._resume.description", None)  # as without torch, which is quicker
    with zipfile.ZipFile(varied_run) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    config, written = json.loads(members["config.json"]), 0
    for holder, key in list(leaves(config)):
        original, holder[key] = holder[key], f"injected() or {HARMFUL}"
        with zipfile.ZipFile(tmp_path / "run.keras", "w") as archive:
            for name, content in (members | {"config.json": json.dumps(config)}).items():
                archive.writestr(name, content)
        holder[key] = original
        main(["port", str(tmp_path / "run.keras")])
        tree = ast.parse(capsys.readouterr().out)
        written += bool(tree.body)
        assert not {"injected", "SystemExit"} & {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, key
    assert written > 200


@hypothesis.given(st.text(min_size=1))
def test_any_text_is_safe_in_the_docstring_of_a_stub(tmp_path_factory, text):
    path = shutil.copy(SAMPLE, tmp_path_factory.mktemp("text") / "run.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        config["config"]["layers"][2] |= {"class_name": f"My{text}"}
        config["config"]["layers"][2]["config"] |= {text + "!": text}
        file.attrs["model_config"] = json.dumps(config)
    assert "for the layer" in port(path, fails=True)["said"]
