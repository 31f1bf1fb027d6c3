"""Comparisons and small helpers that many tests share."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

from tfadam import AdamState
from tfadam._cli.verify import problems
from tfadam._support.ulp import scaled_ulps, ulps

ROOT = Path(__file__).parents[2]
ODD = ROOT / "tests/fixtures/odd-checkpoints"
WEIGHTS = {"w": np.arange(6, dtype="f").reshape(2, 3), "global_step": np.int64(2)}
STATE = AdamState({"w": WEIGHTS["w"] / 2}, {"w": WEIGHTS["w"] / 4}, 0.7289999127388, 0.9970030784606934)


def contents(tensors):
    """For comparing tensors byte for byte. The bytes of an array of strings are only addresses."""
    return {
        key: (array.dtype, array.shape, array.tolist() if array.dtype == object else array.tobytes())
        for key, array in tensors.items()
    }


def recording(name):
    """The wheel has those that `tfadam verify` replays, and the others are here."""
    is_shipped = name in problems.recorded_names()
    return problems.recording(name) if is_shipped else problems.recording(name, ROOT / "tests/recordings")


def assert_same_bits(actual, expected):
    assert ulps(np.asarray(actual), np.asarray(expected)) == 0


def assert_same_outcome(actual, expected, tolerance=0):
    """Every array that the oracle has; `tolerance` is in ULP of an array's largest element."""
    ours, theirs = actual.arrays(), expected.arrays()
    distance = scaled_ulps if tolerance else ulps
    distances = {name: distance(ours[name], array) for name, array in theirs.items()}
    assert {name: gap for name, gap in distances.items() if not gap <= tolerance} == {}


def python(*arguments, code=None, cwd=None, **environment):
    """Run a fresh interpreter that can import the tests' helpers, and return what it prints."""
    command = [sys.executable, *(["-c", textwrap.dedent(code)] if code else []), *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/helpers")} | environment
    result = subprocess.run(command, capture_output=True, text=True, env=environment, cwd=cwd, timeout=500)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-5000:]
    return result.stdout
