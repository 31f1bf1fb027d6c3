"""Round trips, damaged files, paths, and writes that fail."""

import errno
import io
import json
import struct
import tempfile
from pathlib import Path

import cramjam
import hypothesis.extra.numpy as hnp
import hypothesis.strategies as st
import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf
from hypothesis import given, settings
from support import ROOT, python

from tfadam import AdamState, checkpoint
from tfadam._cli import main
from tfadam.checkpoint._formats import protos, table

WEIGHTS = {"w": np.arange(6, dtype="f").reshape(2, 3), "global_step": np.int64(2)}
STATE = AdamState({"w": WEIGHTS["w"] / 2}, {"w": WEIGHTS["w"] / 4}, 0.7289999127388, 0.9970030784606934)


def contents(tensors):
    return {key: (array.dtype, array.shape, array.tobytes()) for key, array in tensors.items()}


def snapshot(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def prefix(tmp_path):
    checkpoint.write(tmp_path / "model[1].ckpt-7", WEIGHTS, STATE)
    return tmp_path / "model[1].ckpt-7"


names = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)
arrays = hnp.arrays(
    st.sampled_from(["f2", "f4", "f8", "i1", "i8", "u2", "?", "c8"]), hnp.array_shapes(min_dims=0, min_side=0)
)


@given(st.dictionaries(names, arrays.map(np.transpose), min_size=1, max_size=4))
def test_what_we_write_is_what_tensorflow_and_safetensors_read(weights):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(f"{folder}/a", weights)
        reader = tf.train.load_checkpoint(f"{folder}/a")
        assert contents({key: np.asarray(reader.get_tensor(key)) for key in weights}) == contents(weights)
        assert main(["convert", f"{folder}/a", f"{folder}/b.safetensors"]) == 0
        assert contents(safetensors.numpy.load_file(f"{folder}/b.safetensors")) == contents(weights)
        assert main(["convert", f"{folder}/b.safetensors", f"{folder}/c"]) == 0
        assert contents(checkpoint.read(f"{folder}/c").tensors) == contents(weights)


@settings(max_examples=300)
@given(
    st.sampled_from(["a.index", "a.data-00000-of-00001", "b.safetensors"]), st.floats(0, 0.9999), st.integers(0, 255)
)
def test_damage_is_reported_or_harmless(name, where, flip):
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.write(f"{folder}/a", WEIGHTS, STATE)
        main(["convert", f"{folder}/a", f"{folder}/b.safetensors", "--state"])
        path, expected = Path(folder, name), contents(checkpoint.read(f"{folder}/a").tensors)
        data = bytearray(path.read_bytes())
        data[int(where * len(data))] ^= flip
        path.write_bytes(data if flip else data[: int(where * len(data))])
        try:
            found = contents(checkpoint.read(path).tensors)
        except checkpoint.CheckpointError as error:
            assert name in str(error)
        else:
            assert flip
            assert found == expected


def test_many_tensors_fill_several_index_blocks(tmp_path):
    weights = {f"{'layer/' * 20}{i}": np.float32(i) for i in range(5000)} | {"words": np.array(["é", ""])}
    checkpoint.write(tmp_path / "a", weights)
    reader, ours = tf.train.load_checkpoint(str(tmp_path / "a")), checkpoint.read(tmp_path / "a").tensors
    assert all(reader.get_tensor(key) == ours[key] == weights[key] for key in list(weights)[:-1:97])
    assert reader.get_tensor("words").tolist() == ours["words"].tolist() == ["é".encode(), b""]


@pytest.mark.parametrize("entry", [{"size": 1 << 50}, {"offset": -8}, {"shape": {"dim": [{"size": 1 << 50}]}}])
def test_sizes_are_checked_before_anything_is_allocated(prefix, entry):
    records = dict(table.Table(index := Path(f"{prefix}.index")))
    records[b"w"] += protos.new("BundleEntry", **entry).SerializeToString()
    table.write(index, sorted(records.items()))
    with pytest.raises(checkpoint.CheckpointError, match="corrupt"):
        checkpoint.read(prefix)


@pytest.mark.parametrize("excess", [False, True])
def test_snappy_blocks_and_their_limit(tmp_path, monkeypatch, excess):
    prefix, write_raw = tmp_path / "a", table._write_block

    def write_compressed(file, records):
        write_raw(raw := io.BytesIO(), records)
        block = table.varints(1 << 31) if excess else bytes(cramjam.snappy.compress_raw(raw.getvalue()[:-5]))
        handle = table.varints(file.tell(), len(block))
        file.write(block + b"\1" + struct.pack("<I", table.masked(table.crc32c(block + b"\1"))))
        return handle

    monkeypatch.setattr(table, "_write_block", write_compressed)
    checkpoint.write(prefix, WEIGHTS, force=True)
    if excess:
        with pytest.raises(checkpoint.CheckpointError, match="limit"):
            checkpoint.read(prefix)
    else:
        assert tf.train.load_variable(str(prefix), "global_step") == 2
        assert contents(checkpoint.read(prefix).tensors) == contents(WEIGHTS)


def test_every_way_to_name_a_checkpoint(prefix, command):
    folder = prefix.parent
    for path in prefix, f"{prefix}.index", f"{prefix}.data-00000-of-00001", folder:
        assert checkpoint.read(path).path == prefix
    checkpoint.write(folder / "é", WEIGHTS)
    (folder / "checkpoint").unlink()
    assert "'model[1].ckpt-7', 'é'" in command("inspect", folder, fails=True)
    for line in r'"/elsewhere/\303\251"', r'"C:\\runs\\é"':
        (folder / "checkpoint").write_text(f"model_checkpoint_path: {line}\r\nother: 1\r\n", "utf-8-sig")
        assert checkpoint.read(folder / "checkpoint").path == folder / "é"
    (folder / "pointer.h5").write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in command("inspect", folder / "pointer.h5", fails=True)
    assert "no checkpoint at" in command("inspect", folder / "nothing", fails=True)
    Path(f"{prefix}.data-00000-of-00001").unlink()
    assert "data-00000-of-00001 is missing" in command("inspect", prefix, fails=True)


@pytest.mark.parametrize("name", ["strip", "convert", "reset"])
def test_nothing_is_overwritten_without_force_and_the_source_never(prefix, name, command):
    command(name, prefix, out := prefix.with_name("out"))
    before = snapshot(prefix.parent)
    assert "--force" in command(name, prefix, out, fails=True)
    for same in prefix, f"{prefix}.index":
        assert "is the source" in command(name, prefix, same, "--force", fails=True)
    command(name, prefix, out, "--force")
    assert snapshot(prefix.parent) == before


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
@pytest.mark.parametrize("moment", ["writing", "moving"])
def test_a_failed_write_leaves_the_old_output(prefix, failure, moment, command, monkeypatch):
    checkpoint.write(out := prefix.with_name("out"), {"old": np.ones(1)})
    before, rename = snapshot(prefix.parent), Path.replace

    def fail(*arguments):
        raise failure

    if moment == "writing":
        monkeypatch.setattr(table, "write", fail)
    else:
        last = lambda path: path.match("new/*.index")
        monkeypatch.setattr(Path, "replace", lambda path, target: fail() if last(path) else rename(path, target))
    command("strip", prefix, out, "--force", fails=True)
    assert snapshot(prefix.parent) == before


def test_write_refuses_state_that_does_not_fit(tmp_path):
    with pytest.raises(ValueError, match=r"'w' has shape \(3, 2\)"):
        checkpoint.write(tmp_path / "a", {"w": WEIGHTS["w"].T}, STATE)
    with pytest.raises(ValueError, match="Python objects"):
        checkpoint.write(tmp_path / "a", {"w": [None]})
    assert snapshot(tmp_path) == {}


def test_inspect_shows_names_as_text_and_finds_nan(tmp_path, command):
    name, nan = "[bold]:smile:\x1b[2J\n", np.float32([np.nan, np.inf, 1])
    checkpoint.write(tmp_path / "a", {name: nan}, AdamState({name: nan}, {name: np.ones(3)}, 0.0, 0.0))
    printed = command("inspect", tmp_path / "a")
    assert r"NaN or infinity in the state: 2 in [bold]:smile:\x1b[2J\n/Adam" in printed
    assert "step unknown: the powers have underflowed" in printed
    assert printed.count(r"[bold]:smile:\x1b[2J\n") == 5
    report = json.loads(command("inspect", "--json", tmp_path / "a"))
    assert (report["weight_bytes"], report["state_bytes"]) == (12, 32)
    assert report["not_finite"] == {name: 2, f"{name}/Adam": 2}


def test_layout_1_still_opens():
    """The fixture is `convert --state` of WEIGHTS and STATE."""
    ck = checkpoint.read(ROOT / "tests/fixtures/layout-1.safetensors")
    (state,) = ck.optimizers
    assert (contents(ck.weights), contents(state.v), state.step) == (contents(WEIGHTS), contents(STATE.v), 2)


def test_no_framework_is_imported(prefix):
    code = "import sys, tfadam._cli; tfadam._cli.main(['inspect', sys.argv[1]]); print(*sys.modules)"
    assert not {"tensorflow", "keras", "torch", "numba"} & set(python(prefix, code=code).split())
