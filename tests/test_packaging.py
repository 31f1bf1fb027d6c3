"""The wheel, and what earlier releases stored."""

import pickle
import zipfile

import numpy as np
from support import ROOT, python

import tfadam


def test_the_wheel_runs_outside_the_checkout_with_no_framework(tmp_path):
    python("-m", "pip", "wheel", "--quiet", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    code = """
    import sys
    sys.modules.update(dict.fromkeys(["tensorflow", "torch", "jax", "keras"]))
    import tfadam._cli
    print(tfadam.__file__)
    sys.exit(tfadam._cli.main(["demo"]) or tfadam._cli.main(["verify"]))
    """
    printed = python(code=code, cwd=tmp_path)
    assert printed.startswith(str(tmp_path))
    assert "recorded from version" in printed
    assert (tmp_path / "tfadam" / "py.typed").exists()


def test_pickles_of_format_1_still_open():
    """Each holds one step with a gradient of 1 on a weight named "0"."""
    state, in_numpy, in_torch, in_jax = pickle.loads((ROOT / "tests/fixtures/pickles-1.pickle").read_bytes())
    for each in state, in_numpy.export_state(), in_torch.export_state(), tfadam.jax.adam(0.1).export_state(in_jax):
        assert (each.step, each.m["0"], each.beta1_power) == (1, 1 - np.float32(0.9), np.float32(0.9) * np.float32(0.9))
    in_numpy.step([np.ones(1, "f")])
    in_torch.step()
    assert in_numpy.export_state().step == in_torch.export_state().step == 2
