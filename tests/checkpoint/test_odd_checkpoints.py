"""Files of the kinds that are easy to misread. The library that wrote each also wrote its `expected.json`."""

import json
import pickle
import shutil

import h5py
import numpy as np
import pytest
from support import ODD, contents

from tfadam import checkpoint

pytestmark = pytest.mark.quick

CASES = sorted(path.name for path in ODD.iterdir() if path.is_dir())
every_case = pytest.mark.parametrize("case", CASES)

# A word of what `unsupported` must say. It is empty for all other cases.
UNSUPPORTED = {
    "estimator-contrib-combined-adam": "learning rate",
    "estimator-dnn-adam": "learning rate",
    "keras-bert-adamwarmup": "AdamWarmup",
    "loss-scale-tf1": "scaled its loss",
    "loss-scale-tf2": "scaled its loss",
    "loss-scale-tf2-new-optimizer": "scaled its loss",
    "strip-h5-custom-optimizer": "Cautious",
    "strip-keras-custom-optimizer": "Gentle",
    "tf1-ema": "moving averages",
    "tfa-lookahead": "Lookahead",
    "tfa-moving-average": "MovingAverage",
}


def expected_of(case):
    return json.loads((ODD / case / "expected.json").read_text())


def variant_of_the_writer(expected):
    """For the cases that do not state one. They are from TensorFlow 1, with or without Keras on top."""
    assert expected["written_by"]["tensorflow"].startswith("1.")
    return "keras-legacy" if "keras" in expected["written_by"] else "tf1"


def path_of(case):
    return f"{ODD / case}/{expected_of(case)['open']}"


def test_all_cases_are_here():
    assert len(CASES) == 29


@every_case
def test_weights_state_and_optimizers(case):
    expected, ck = expected_of(case), checkpoint.read(path_of(case))
    assert ck.tensors.keys() == {*expected["weights"], *expected["state"], *expected["other"]}
    assert ck.weights.keys() - set(expected["other"]) == set(expected["weights"])
    assert "_CHECKPOINTABLE_OBJECT_GRAPH" not in ck.weights
    adams = [adam for adam in expected["adam"] if "rule" not in adam]  # Sonnet's has another rule
    for state, adam in zip(ck.optimizers, adams, strict=True):
        for position, moments in enumerate((state.m, state.v)):
            assert contents(moments) == contents(
                {name: ck.tensors[keys[position]] for name, keys in adam["slots"].items()}
            )
        assert state.step == adam["step"]
        assert state.settings["variant"] == (adam.get("variant") or variant_of_the_writer(expected))
        rate = state.settings.get("learning_rate")
        if adam["next_learning_rate"] is None:
            assert rate is None
        else:
            assert (rate(state.step) if callable(rate) else rate) == pytest.approx(adam["next_learning_rate"], rel=1e-7)
        if "next_weight_decay_share" in adam:
            assert state.settings["weight_decay"](state.step) == pytest.approx(
                adam["next_weight_decay_share"], rel=1e-5
            )
        assert UNSUPPORTED[case] in " ".join(state.unsupported) if case in UNSUPPORTED else state.unsupported == ()


@every_case
def test_strip_keeps_the_weights_and_convert_keeps_everything(case, tmp_path, command):
    ck = checkpoint.read(path_of(case))
    command("strip", path_of(case), small := tmp_path / (ck.path.name if "Keras" in ck.format else "small"))
    stripped = checkpoint.read(small)
    assert (stripped.format, contents(stripped.weights), stripped.optimizers) == (ck.format, contents(ck.weights), [])
    assert len(stripped.tensors) <= len(ck.weights) + 1

    command("convert", path_of(case), tmp_path / "all.safetensors", "--state")
    summary = lambda state: (contents(state.v), state.step, state.settings, state.assumed, state.unsupported)
    assert list(map(summary, checkpoint.read(tmp_path / "all.safetensors").optimizers)) == list(
        map(summary, ck.optimizers)
    )
    assert json.loads(command("inspect", path_of(case), "--json"))["not_finite"] == {}


@pytest.mark.parametrize("case", ["estimator-dnn-adam", "estimator-contrib-combined-adam", "estimator-tf2-keras-adam"])
def test_reset_zeroes_an_estimators_moments_and_adds_nothing(case, tmp_path, command):
    if "keras" not in case:  # Keras's optimizer counts in global_step
        assert "global_step stays at 4" in command("reset", path_of(case), tmp_path / "kept")
    command("reset", path_of(case), tmp_path / "fresh", "--global-step", 0)
    fresh = checkpoint.read(tmp_path / "fresh")
    (state,) = fresh.optimizers
    assert fresh.tensors.keys() == checkpoint.read(path_of(case)).tensors.keys()
    assert (state.step, fresh.tensors["global_step"]) == (0, 0)
    assert not any(moment.any() for moment in (*state.m.values(), *state.v.values()))


def test_a_stored_schedule_is_data(command):
    (state,) = checkpoint.read(path_of("schedule-h5")).optimizers
    schedule = state.settings["learning_rate"]
    assert pickle.loads(pickle.dumps(schedule)) == schedule
    assert "ExponentialDecay(initial_learning_rate=0.01, decay_steps=2" in command("inspect", path_of("schedule-h5"))


@pytest.mark.parametrize("number", [0, 1, 2])
def test_a_shard_opens_its_model_or_is_refused_alone(number, tmp_path):
    shard = ODD / f"keras3-sharded-weights/model_0000{number}.weights.h5"
    assert len(checkpoint.read(shard).tensors) == len(checkpoint.read(shard.parent).tensors) == 14
    with pytest.raises(checkpoint.CheckpointError, match="one shard"):
        checkpoint.read(shutil.copy(shard, tmp_path))


def test_the_index_of_a_prefix_that_ends_in_a_slash():
    assert len(checkpoint.read(ODD / "slash-prefix-tf1/run/.index").tensors) == 15


@pytest.mark.parametrize(
    ("version", "clipping", "expected", "is_unsupported"),
    [
        ("2.2.4", {"clipnorm": 1.0}, {"global_clipnorm": 1.0}, False),
        ("2.3.1", {"clipnorm": 1.0, "clipvalue": 0.5}, {"global_clipnorm": 1.0, "clipvalue": 0.5}, True),
        ("2.2.4-tf", {"clipnorm": 1.0}, {"clipnorm": 1.0}, True),
        ("2.3.0-tf", {"clipnorm": 1.0}, {"clipnorm": 1.0}, True),
        ("2.4.0", {"clipnorm": 1.0, "clipvalue": 0.5}, {"clipnorm": 1.0, "clipvalue": 0.5}, True),
        ("2.11.0", {"clipnorm": 1.0, "clipvalue": 0.5}, {"clipnorm": 1.0, "clipvalue": 0.5}, False),
    ],
)
def test_clipping_means_what_it_meant_in_that_version(version, clipping, expected, is_unsupported, tmp_path):
    with h5py.File(shutil.copy(path_of("decay-tf2-h5"), tmp_path), "r+") as file:
        config = json.loads(file.attrs["training_config"])
        config["optimizer_config"]["config"] |= clipping
        file.attrs.update(keras_version=version, training_config=json.dumps(config))
    (state,) = checkpoint.read(tmp_path).optimizers
    assert {name: value for name, value in state.settings.items() if "clip" in name} == expected
    assert bool(state.unsupported) == is_unsupported


@pytest.mark.parametrize("case", ["tf1-ema", "tfa-moving-average"])
@pytest.mark.parametrize("name", ["bundle", "weights.safetensors"])
def test_convert_writes_the_moving_averages_as_the_weights(case, name, tmp_path, command):
    ck = checkpoint.read(path_of(case))
    command("convert", path_of(case), tmp_path / name, "--ema")
    averaged = checkpoint.read(tmp_path / name).weights
    for key in expected_of(case)["weights"]:
        variable = key.removesuffix("/.ATTRIBUTES/VARIABLE_VALUE")
        (shadow,) = (other for other in ck.tensors if other.startswith(variable) and "average" in other.lower())
        assert np.array_equal(averaged[key], ck.tensors[shadow])
    assert "no moving averages" in command("convert", path_of("schedule-h5"), tmp_path / "no", "--ema", fails=True)


def test_strip_says_when_it_drops_moving_averages(tmp_path, command):
    assert "--ema" in command("strip", path_of("tfa-moving-average"), tmp_path / "a")
    assert "--ema" not in command("strip", path_of("tf1-ema"), tmp_path / "b")
