"""Checkpoints that other people published, in the folder that TFADAM_CORPUS names."""

import hashlib
import json
import os
from pathlib import Path

import pytest

from tfadam import checkpoint

if not os.environ.get("TFADAM_CORPUS"):
    pytest.skip("TFADAM_CORPUS does not name the folder of public checkpoints", allow_module_level=True)
CORPUS = Path(os.environ["TFADAM_CORPUS"])
MANIFEST = {entry["name"]: entry for entry in json.loads((CORPUS / "manifest.json").read_text())["checkpoints"]}
every_file = pytest.mark.parametrize("name", MANIFEST)


def described(tensors):
    def describe(array):
        is_text = array.dtype == object
        digest = hashlib.sha256(b"".join(array.ravel()) if is_text else array.tobytes()).hexdigest()
        return {"dtype": "string" if is_text else array.dtype.name, "shape": list(array.shape), "sha256": digest}

    return {key: describe(array) for key, array in tensors.items()}


def expected_tensors(name):
    return json.loads((CORPUS / name / "expected.json").read_text())["tensors"]


def adams(name):
    return [optimizer for optimizer in MANIFEST[name]["optimizers"] if optimizer["kind"] == "adam"]


@every_file
def test_hashes_by_path_and_by_folder(name):
    for path in CORPUS / name / MANIFEST[name]["open"], CORPUS / name:
        assert described(checkpoint.read(path).tensors) == expected_tensors(name)


@every_file
def test_pairings_steps_and_settings(name):
    owners = {slot["variable"]: adam.get("beta1_power_key") for adam in adams(name) for slot in adam["variables"]}
    ck = checkpoint.read(CORPUS / name, owners=owners if name == "tf1-ddpg-doubled" else None)
    tensors = expected_tensors(name)
    assert len(ck.optimizers) == len(adams(name))
    for state, adam in zip(ck.optimizers, adams(name)):
        for slot in "mv":
            assert described(getattr(state, slot)) == {v["variable"]: tensors[v[slot]] for v in adam["variables"]}
            assert not {v[slot] for v in adam["variables"]} & ck.weights.keys()
        assert state.m.keys() <= ck.weights.keys()
        assert state.step == adam.get("iterations", adam.get("steps_from_beta2_power"))
        if "hyper_from_graph" in adam:
            assert (state.beta1_power, state.beta2_power) == (adam["beta1_power"], adam["beta2_power"])
            if list(ck.path.parent.glob("*.meta")):
                assert [state.settings[key] for key in ("learning_rate", "beta1", "beta2", "epsilon")] == list(
                    adam["hyper_from_graph"].values()
                )
                assert state.assumed == ()
            else:
                assert {"beta1", "beta2", "epsilon"} <= set(state.assumed)


def test_ambiguous_ownership_is_reported(command):
    ck = checkpoint.read(CORPUS / "tf1-ddpg-doubled")
    with pytest.warns(UserWarning, match="ambiguous"):
        assert [len(state.m) for state in ck.optimizers] == [0, 0]
    assert len(ck.unpaired) == 40
    settled = command("inspect", ck.path, "--json", "--owner", "", "cnn_window_3_no_batch_norm/beta1_power")
    assert json.loads(settled)["unpaired"] == []


@every_file
@pytest.mark.filterwarnings("ignore:.*ambiguous")
def test_strip_and_convert(name, tmp_path, command):
    def numeric(tensors):
        return {key: value for key, value in described(tensors).items() if value["dtype"] != "string"}

    ck = checkpoint.read(CORPUS / name)
    command("strip", ck.path, tmp_path / "stripped")
    stripped = checkpoint.read(tmp_path / "stripped")
    assert (stripped.format, numeric(stripped.tensors)) == (ck.format, numeric(ck.weights))
    assert not any(state.m for state in stripped.optimizers)

    command("convert", ck.path, tmp_path / "all.safetensors", "--state")
    converted = checkpoint.read(tmp_path / "all.safetensors")
    assert (numeric(converted.weights), converted.unpaired) == (numeric(ck.weights), ck.unpaired)
    summary = lambda state: (described(state.v), state.step, state.beta2_power, state.settings, state.assumed)
    assert list(map(summary, converted.optimizers)) == list(map(summary, ck.optimizers))
