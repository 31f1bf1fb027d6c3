"""Damaged files, paths, and writes that fail."""

import errno
import json
import os
import shutil
import signal
import tempfile
import tracemalloc
from pathlib import Path

import h5py
import hypothesis.strategies as st
import numpy as np
import pytest
from hypothesis import given, settings
from support import ODD, ROOT, STATE, WEIGHTS, contents, python

from tfadam import AdamState, checkpoint
from tfadam._cli import main
from tfadam.checkpoint._formats.tensorflow import protos, sorted_table

pytestmark = pytest.mark.quick


def snapshot(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def prefix(tmp_path):
    checkpoint.write(tmp_path / "model[1].ckpt-7", WEIGHTS, STATE)
    return tmp_path / "model[1].ckpt-7"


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


@pytest.mark.parametrize("entry", [{"size": 1 << 50}, {"offset": -8}, {"shape": {"dim": [{"size": 1 << 50}]}}])
def test_sizes_are_checked_before_anything_is_allocated(prefix, entry):
    records = dict(sorted_table.SortedTable(index := Path(f"{prefix}.index")))
    records[b"w"] += protos.new("BundleEntry", **entry).SerializeToString()
    sorted_table.write(index, sorted(records.items()))
    with pytest.raises(checkpoint.CheckpointError, match="corrupt"):
        checkpoint.read(prefix)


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
        monkeypatch.setattr(sorted_table, "write", fail)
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


def test_layout_2_still_opens():
    """The fixture is `convert --state` of the odd checkpoint decay-tf2-h5."""
    (state,) = checkpoint.read(ROOT / "tests/fixtures/layout-2.safetensors").optimizers
    (original,) = checkpoint.read(ODD / "decay-tf2-h5").optimizers
    assert (contents(state.m), state.step, state.settings) == (contents(original.m), 4, original.settings)
    assert state.settings["learning_rate"](4) == np.float32(0.01) / np.float32(1.4)


@settings(max_examples=150)
@given(
    st.sampled_from(
        ["schedule-keras3/model.keras", "keras1-adam/model.h5", "tf1-ema/model.ckpt.meta", "tfa-lookahead/ckpt.index"]
    ),
    st.floats(0, 0.9999),
    st.integers(0, 255),
)
def test_damage_to_other_formats_ends_in_a_checkpoint_error_or_is_harmless(name, where, flip):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, name)
        shutil.copytree((ODD / name).parent, path.parent)
        data = bytearray(path.read_bytes())
        data[int(where * len(data))] ^= flip
        path.write_bytes(data if flip else data[: int(where * len(data))])
        try:
            found = contents(checkpoint.read(path).tensors)
        except checkpoint.CheckpointError as error:
            assert path.name in str(error)
        else:  # a bare HDF5 file has no checksum, so there h5py says what it now holds
            assert found == contents(datasets_in(path) if path.suffix == ".h5" else checkpoint.read(ODD / name).tensors)


def test_a_damaged_type_is_an_error_and_a_ragged_attribute_is_not(tmp_path):
    path = shutil.copy(ODD / "keras1-adam/model.h5", tmp_path)
    with h5py.File(path, "r+") as file:
        file.attrs.create("own", np.array([np.ones(1), np.ones(2)], object), dtype=h5py.vlen_dtype("f8"))
    assert checkpoint.read(path).optimizers
    data = Path(path).read_bytes()
    Path(path).write_bytes(data.replace(b"training_config\0\x19\x01", b"training_config\0\x19\x05"))
    with pytest.raises(checkpoint.CheckpointError, match="'training_config' has an impossible type"):
        checkpoint.read(path)


def datasets_in(path):
    with h5py.File(path) as file:
        keys = []
        file.visit_links(keys.append)
        arrays = {key: np.asarray(file[key]) for key in keys if isinstance(file[key], h5py.Dataset)}
    return {key: array.astype(array.dtype.newbyteorder("=")) for key, array in arrays.items()}


def test_a_bug_of_ours_is_not_blamed_on_the_file(prefix, monkeypatch):
    monkeypatch.setattr("tfadam.checkpoint._optimizers.name_based._assign", lambda *arguments: {}["bug"])
    with pytest.raises(KeyError, match="bug"):
        checkpoint.read(prefix)


@pytest.mark.parametrize("suffix", [".index", ".data-00000-of-00001"])
def test_a_git_lfs_pointer_in_a_bundle_or_a_folder_is_named(prefix, suffix, command):
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"
    Path(f"{prefix}{suffix}").write_text(pointer)
    assert "git lfs pull" in command("inspect", prefix.parent, fails=True)
    (folder := prefix.parent / "other").mkdir()
    (folder / "model.h5").write_text(pointer)
    assert "git lfs pull" in command("inspect", folder, fails=True)


def test_an_unreadable_neighbour_does_not_fail_a_sound_file(prefix, monkeypatch):
    open_file = Path.open

    def refuse_neighbours(path, *arguments, **options):
        if path.suffix in (".meta", ".log"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return open_file(path, *arguments, **options)

    (prefix.parent / "checkpoint").rename(prefix.parent / "train.log")
    monkeypatch.setattr(Path, "open", refuse_neighbours)
    assert checkpoint.read(prefix.parent).path == prefix
    Path(f"{prefix}.meta").touch()
    with pytest.raises(checkpoint.CheckpointError, match=r"\.meta cannot be read"):
        checkpoint.read(prefix)


@pytest.mark.parametrize("name", ["model[1].ckpt-7.meta", "checkpoint", "pipe.safetensors"])
def test_force_replaces_only_the_outputs_own_files(prefix, name, command):
    shutil.copy(ODD / "tf1-ema/model.ckpt.meta", f"{prefix}.meta")
    if name.startswith("pipe"):
        getattr(os, "mkfifo", os.mkdir)(prefix.parent / name)
    before = snapshot(prefix.parent)
    command("convert", prefix, prefix.parent / name, "--force", fails=True)
    assert snapshot(prefix.parent) == before


def test_a_single_file_is_replaced_in_one_rename(prefix, command, monkeypatch):
    command("convert", prefix, out := prefix.with_name("out.safetensors"))
    targets, replace = [], Path.replace
    monkeypatch.setattr(Path, "replace", lambda path, target: targets.append(target) or replace(path, target))
    command("convert", prefix, out, "--force")
    assert targets == [out]


@pytest.mark.skipif(not hasattr(signal, "SIGHUP"), reason="Windows has no SIGHUP")
def test_a_hangup_leaves_nothing_behind(prefix, command, monkeypatch):
    before = snapshot(prefix.parent)
    monkeypatch.setattr(sorted_table, "write", lambda *arguments: signal.raise_signal(signal.SIGHUP))
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert "interrupted" in command("strip", prefix, prefix.with_name("out"), fails=True)
    finally:
        signal.signal(signal.SIGHUP, previous)
    assert snapshot(prefix.parent) == before


def test_a_name_that_stdout_cannot_encode(tmp_path):
    checkpoint.write(tmp_path / "a", {"\u6743\u91cd": np.ones(1)})
    assert r"\u6743\u91cd" in python("-m", "tfadam", "inspect", tmp_path / "a", PYTHONIOENCODING="ascii")


def test_inspect_holds_no_whole_tensor(tmp_path, command):
    w = np.ones((2000, 4000), "f")
    checkpoint.write(tmp_path / "a", {"w": w}, AdamState({"w": w}, {"w": w}, 0.5**3, 0.75**3))
    command("inspect", tmp_path / "a")  # what it imports does not count
    tracemalloc.start()
    printed = command("inspect", tmp_path / "a")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < w.nbytes / 3
    assert "the powers belong to other betas" in printed
    assert "differ by less than 0.01%" in printed


def test_layout_2_gets_the_variant_that_its_writer_mistook():
    """The fixture is `convert --state` of an .h5 with the AdamW of Keras 2.11 and later."""
    (state,) = checkpoint.read(ROOT / "tests/fixtures/layout-2-adamw.safetensors").optimizers
    assert (state.settings["variant"], state.settings["weight_decay"], state.step) == ("keras", 0.004, 3)


def test_layout_3_still_opens():
    """The fixture is `convert --state` of the same .h5, which also has a regularizer and a loss scale."""
    ck = checkpoint.read(ROOT / "tests/fixtures/layout-3.safetensors")
    assert contents(ck.tensors) == contents(checkpoint.read(ROOT / "tests/fixtures/layout-2-adamw.safetensors").tensors)
    findings = ck._contents.inventory
    assert [(each.layer, each.weight, each.l2) for each in findings.penalties] == [(("dense",), "kernel", 0.01)]
    assert findings.optimizers[0].loss_scale_options == {"initial_scale": 64, "dynamic_growth_steps": 7}
