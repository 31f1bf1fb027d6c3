import json

import ml_dtypes
import numpy as np
import pytest
from support import ODD, STATE, WEIGHTS, contents

from tfadam import checkpoint
from tfadam._cli import main

pytestmark = pytest.mark.quick


def diff(capsys, a, b, *flags):
    capsys.readouterr()
    status = main(["diff", str(a), str(b), *flags])
    return status, capsys.readouterr().out


def test_diff_finds_every_kind_of_difference(tmp_path, capsys):
    large = np.ones(200_000, "f")
    moved = large.copy()
    moved[-1] += 3 * np.finfo("f").eps
    pairs = {
        "large": (large, moved),
        "nan": (np.float32([np.nan, 1]), np.float32([np.nan, 1])),
        "became nan": (np.float32([1]), np.float32([np.nan])),
        "zero": (np.float32(0), np.float32(-0.0)),
        "count": (np.int64(2**62), np.int64(2**62 + 1)),
        "half": (np.array([1], ml_dtypes.bfloat16), np.array([1 + 2**-7], ml_dtypes.bfloat16)),
        "shape": (np.ones(2), np.ones(3)),
        "dtype": (np.float32([1]), np.float64([1.5])),
        "text": (np.array("a"), np.array("b")),
    }
    checkpoint.write(tmp_path / "a", {key: a for key, (a, _) in pairs.items()} | {"left": large})
    checkpoint.write(tmp_path / "b", {key: b for key, (_, b) in pairs.items()} | {"right": large})
    status, printed = diff(capsys, tmp_path / "a", tmp_path / "b", "--json")
    report = json.loads(printed)
    assert (status, report["only_in_a"], report["only_in_b"], report["identical"]) == (1, ["left"], ["right"], 1)
    gaps = {key: (gap["max_abs"], gap["max_ulp"]) for key, gap in report["different"].items()}
    assert gaps.pop("became nan")[0] is None
    assert gaps == {
        "large": (3 * 2**-23, 3),
        "zero": (0, 1),
        "count": (1, None),
        "half": (2**-7, 1),
        "shape": (None, None),
        "dtype": (0.5, None),
        "text": (None, None),
    }
    assert "shape [2] against [3]" in diff(capsys, tmp_path / "a", tmp_path / "b")[1]


def test_diff_across_formats_and_its_statuses(tmp_path, capsys, command):
    checkpoint.write(tmp_path / "a", WEIGHTS, STATE)
    command("convert", tmp_path / "a", tmp_path / "a.safetensors", "--state")
    assert diff(capsys, tmp_path / "a", tmp_path / "a.safetensors") == (0, "All 6 tensors are identical.\n")
    assert diff(capsys, tmp_path / "a", tmp_path / "missing")[0] == 2


@pytest.mark.parametrize("case", ["tf1-ema", "estimator-dnn-adam", "estimator-tf2-keras-adam", "tfa-lookahead"])
@pytest.mark.parametrize("name", ["bundle", "all.safetensors"])
def test_slots_follow_their_variable(case, name, tmp_path, command):
    original = checkpoint.read(ODD / case)
    command("rename", original.path, tmp_path / name, r"(kernel|bias)$", r"my_\1")
    renamed = checkpoint.read(tmp_path / name)
    new = lambda key: key.replace("kernel", "my_kernel").replace("bias", "my_bias")
    (before,), (after,) = original.optimizers, renamed.optimizers
    assert contents(after.v) == {new(key): value for key, value in contents(before.v).items()}
    assert renamed.weights.keys() == set(map(new, original.weights))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("nothing", "x", "no variable matches"),
        ("hidden", "out", "collide"),
        ("(", "", "regular expression"),
        ("out", r"\2", "regular expression"),
    ],
)
def test_a_collision_or_no_match_writes_nothing(pattern, replacement, message, tmp_path, command):
    assert message in command("rename", ODD / "tf1-ema", tmp_path / "out", pattern, replacement, fails=True)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_lists_the_names_and_keras_files_are_refused(tmp_path, command):
    printed = command("rename", ODD / "tf1-ema", tmp_path / "out", "^out", "head", "--dry-run")
    assert "head/kernel/ExponentialMovingAverage" in printed
    assert "NAME.safetensors" in command("rename", ODD / "schedule-h5", tmp_path / "out.h5", "out", "head", fails=True)
    assert not list(tmp_path.iterdir())


def test_write_refuses_weights_without_their_object_graph(tmp_path):
    with pytest.raises(ValueError, match="object graph is missing"):
        checkpoint.write(tmp_path / "a", dict(checkpoint.read(ODD / "write-object-graph").weights))


@pytest.mark.parametrize("replacement", ["new/$1", "${1}", "$&", r"\bnew", r"\0", r"a\tb"])
def test_a_replacement_in_another_tools_spelling_is_refused(replacement, tmp_path, command):
    checkpoint.write(tmp_path / "in", {"old/w": np.ones(2, "f")})
    assert r"Write \1" in command("rename", tmp_path / "in", tmp_path / "out", "old/(.*)", replacement, fails=True)
    command("rename", tmp_path / "in", tmp_path / "out", "old/(.*)", r"new/\1_\g<1>")
    assert list(checkpoint.read(tmp_path / "out").weights) == ["new/w_w"]
