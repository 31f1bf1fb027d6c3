"""Nothing is lost and nothing leaks: the `checkpoint` file, the names of outputs, and the limits on size."""

import shutil
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
from support import ODD, ROOT, STATE, WEIGHTS, contents

import tfadam
from tfadam import AdamState, checkpoint
from tfadam.checkpoint import CheckpointError

pytestmark = pytest.mark.quick

KERAS = ODD / "schedule-keras3/model.keras"
H5 = ROOT / "examples/run/model.h5"
BUNDLE = ROOT / "examples/run/model.ckpt"


def numbered(prefix, number):
    checkpoint.write(prefix, {"number": np.float32([number])})


def number_in(path):
    return checkpoint.read(path).weights["number"].item()


def name_latest(folder, path):
    (folder / "checkpoint").write_text(f'model_checkpoint_path: "{path}"\n')


@pytest.mark.parametrize("edit", [["strip"], ["convert"], ["reset"], ["rename", "number", "other"]])
def test_no_edit_makes_its_output_the_latest(edit, tmp_path, command):
    for number in 1, 2:
        numbered(tmp_path / f"ckpt-{number}", number)
    before = (tmp_path / "checkpoint").read_bytes()
    assert "not the folder's latest" in command(edit[0], tmp_path / "ckpt-1", tmp_path / "release", *edit[1:])
    assert (tmp_path / "checkpoint").read_bytes() == before
    (tmp_path / "checkpoint").unlink()
    command(edit[0], tmp_path / "ckpt-1", tmp_path / "second", *edit[1:])
    assert not (tmp_path / "checkpoint").exists()
    assert "latest" not in command(edit[0], tmp_path / "ckpt-1", tmp_path / "new/only", *edit[1:])
    assert (tmp_path / "new/checkpoint").read_text().startswith('model_checkpoint_path: "only"')


def test_the_checkpoint_file_is_followed_or_refused(tmp_path):
    run = tmp_path / "run"
    numbered(run / "model.ckpt", 1)
    numbered(run / "best/model.ckpt", 2)
    for path, number in (
        ("best/model.ckpt", 2),
        (run / "best/model.ckpt", 2),
        ("/gone/model.ckpt", 1),
        ("run/model.ckpt", 1),
    ):
        name_latest(run, path)
        assert number_in(run) == number

    numbered(tmp_path / "other/model.ckpt", 3)
    for path, message in [
        ("/gone/best/model.ckpt", r"two different.*best.model.ckpt.*run.model.ckpt"),
        ("../other/model.ckpt", r"two different.*run.model.ckpt.*other.model.ckpt"),
        ("model.ckpt-9", "files are missing. Name another: 'model.ckpt'"),
        ("last/model.ckpt", "files are missing"),
    ]:
        name_latest(run, path)
        with pytest.raises(CheckpointError, match=message):
            checkpoint.read(run)

    shutil.copytree(tmp_path / "other", tmp_path / "copy")
    name_latest(tmp_path / "copy", tmp_path / "other/model.ckpt")
    assert checkpoint.read(tmp_path / "copy").path == tmp_path / "copy/model.ckpt"


@pytest.mark.parametrize("text", [b"", b'model_checkpoint_path: "mod', b"\xff\x00"])
def test_an_unreadable_checkpoint_file_is_an_error(text, tmp_path):
    numbered(tmp_path / "model", 1)
    (tmp_path / "checkpoint").write_bytes(text)
    for action in lambda: checkpoint.read(tmp_path), lambda: numbered(tmp_path / "next", 2):
        with pytest.raises(CheckpointError, match="checkpoint should name the latest"):
            action()
    assert not list(tmp_path.glob("next*"))


def test_a_meta_file_goes_along_and_is_never_another_runs(tmp_path, command):
    command("convert", BUNDLE, out := tmp_path / "out")
    assert checkpoint.read(out).optimizers[0].settings == checkpoint.read(BUNDLE).optimizers[0].settings
    for path in tmp_path.glob("out.[id]*"):
        path.unlink()
    with pytest.raises(FileExistsError, match=r"out\.meta exists, and its settings"):
        checkpoint.write(out, WEIGHTS, STATE)
    checkpoint.write(out, WEIGHTS, STATE, force=True)
    assert "learning_rate" not in checkpoint.read(out).optimizers[0].settings

    for kept_bytes in 0, 1000:
        Path(f"{out}.meta").write_bytes(Path(f"{BUNDLE}.meta").read_bytes()[:kept_bytes])
        assert "out.meta is truncated" in command("inspect", out, fails=True)


def test_a_write_never_changes_the_variant_and_underflowed_powers_need_no_word(tmp_path, command):
    checkpoint.write(tmp_path / "a", WEIGHTS, AdamState(STATE.m, STATE.v, 0.0, 0.0, 100_000))
    with pytest.raises(ValueError, match=r"variant 'keras'.*like.*safetensors"):
        checkpoint.write(tmp_path / "b", WEIGHTS, tfadam.Adam({"w": WEIGHTS["w"]}, variant="keras").export_state())
    assert "NAME.safetensors with --state" in command("convert", H5, tmp_path / "b", fails=True)
    assert not list(tmp_path.glob("b*"))


def test_a_reset_that_would_restart_wrongly_is_refused(tmp_path, command):
    checkpoint.write(tmp_path / "a", WEIGHTS, AdamState(STATE.m, STATE.v, 0.5**3, 0.75**3))
    assert "--betas" in command("reset", tmp_path / "a", tmp_path / "b", fails=True)
    command("reset", tmp_path / "a", tmp_path / "b", "--betas", 0.5, 0.75)
    assert "--global-step 0" in command("reset", ODD / "estimator-tf2-keras-adam", tmp_path / "c", fails=True)


@pytest.mark.parametrize(
    ("edit", "source", "name"),
    [
        ("strip", KERAS, "small.h5"),
        ("strip", H5, "small.KERAS"),
        ("strip", H5, "small.weights.h5"),
        ("strip", H5, "small.ckpt"),
        ("strip", BUNDLE, "small.h5"),
        ("reset", BUNDLE, "small.keras"),
        ("convert", BUNDLE, "small.PT"),
        ("convert", BUNDLE, "small.index"),
        ("convert", BUNDLE, "newdir/"),
    ],
)
def test_an_output_that_would_not_be_what_its_name_says_is_refused(edit, source, name, tmp_path, command):
    command(edit, source, f"{tmp_path}/{name}", fails=True)
    assert not list(tmp_path.iterdir())


def test_any_letter_case_and_a_tilde(tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command("convert", BUNDLE, "~W.SAFETENSORS", "--state")
    assert checkpoint.read("~W.SAFETENSORS").format == "safetensors"
    assert str(ROOT).encode() not in Path("~W.SAFETENSORS").read_bytes()


def test_a_keras_file_that_was_zipped_again_with_its_folder(tmp_path, command):
    with zipfile.ZipFile(KERAS) as old, zipfile.ZipFile(tmp_path / "again.keras", "w") as new:
        new.writestr("__MACOSX/model/._model.weights.h5", "")
        for name in old.namelist():
            new.writestr(f"model/{name}", old.read(name))
    assert contents(checkpoint.read(tmp_path / "again.keras").tensors) == contents(checkpoint.read(KERAS).tensors)
    command("strip", tmp_path / "again.keras", tmp_path / "small.keras")
    assert sorted(zipfile.ZipFile(tmp_path / "small.keras").namelist()) == sorted(old.namelist())


def test_the_limit_holds_for_the_whole_file(tmp_path, command, monkeypatch):
    def with_members(count):
        shutil.copy(KERAS, tmp_path / "big.keras")
        with zipfile.ZipFile(tmp_path / "big.keras", "a", zipfile.ZIP_DEFLATED) as archive:
            for number in range(count):
                archive.writestr(f"assets/{number}", bytes(10 << 20))
        return tmp_path / "big.keras"

    monkeypatch.setattr("tfadam.checkpoint._errors._ALWAYS_EXPANDED", 25 << 20)
    assert "the limit" in command("strip", with_members(3), tmp_path / "small.keras", fails=True)
    within_limit = with_members(2)
    tracemalloc.start()
    command("strip", within_limit, tmp_path / "small.keras")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10 << 20

    with h5py.File(tmp_path / "big.h5", "w") as file:
        for number in range(3):
            file.create_dataset(str(number), (10 << 20,), "u1")
    assert "the limit" in command("inspect", tmp_path / "big.h5", fails=True)


def test_work_that_grew_faster_than_its_input(tmp_path, command, monkeypatch):
    with h5py.File(tmp_path / "deep.h5", "w") as file:
        file["/".join("g" * 100)] = 1.0
    assert "64 deep" in command("inspect", tmp_path / "deep.h5", fails=True)

    with h5py.File(tmp_path / "chunk.h5", "w") as file:
        file.create_dataset("w", data=np.ones((2000, 1000), "f"), chunks=(2000, 1000), compression="gzip")
    reads, read = [], h5py.Dataset.__getitem__
    monkeypatch.setattr(h5py.Dataset, "__getitem__", lambda *arguments: reads.append(1) or read(*arguments))
    command("inspect", tmp_path / "chunk.h5")
    assert len(reads) == 1

    for number in range(30):
        (tmp_path / f"runs/{number}").mkdir(parents=True)
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda *arguments: listings.append(1) or glob(*arguments))
    assert "no checkpoint" in command("inspect", tmp_path / "runs", fails=True)
    assert len(listings) < 5


@pytest.mark.parametrize("name", ["out.safetensor", "out.SafeTensor", "out.saftensors", "out.kears", "out.hd5"])
def test_an_ending_that_nearly_spells_a_format_is_refused(name, tmp_path, command):
    checkpoint.write(tmp_path / "in", {"w": np.ones(2, "f")})
    assert "its ending is nearly" in command("convert", tmp_path / "in", tmp_path / name, "--no-state", fails=True)
    for harmless in "out.best", "out.ckpt-100", "keras":
        command("convert", tmp_path / "in", tmp_path / harmless, "--no-state")
