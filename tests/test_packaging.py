"""The wheel, and what earlier releases stored."""

import pickle
import shutil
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
    sys.exit(tfadam._cli.main(["demo"]) or tfadam._cli.main(["verify"]) or tfadam._cli.main(["port", "run.h5"]))
    """
    shutil.copy(ROOT / "tests/fixtures/old-keras/2.2.4-clipped_text.h5", tmp_path / "run.h5")
    printed = python(code=code, cwd=tmp_path)
    assert "def hard_sigmoid" in printed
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


def test_stored_schedules_of_format_1_still_open():
    """Each kind of schedule, after 3 steps with gradients of 1. The pickle also has the weights 3 steps later."""
    import torch

    fixtures = ROOT / "tests/fixtures"
    pickled, in_numpy, later, later_in_numpy = pickle.loads((fixtures / "pickles-schedules-1.pickle").read_bytes())
    loaded = tfadam.torch.Adam([{"params": [group["params"][0].clone()]} for group in pickled.param_groups])
    loaded.load_state_dict(torch.load(fixtures / "torch-schedules-1.pt", weights_only=True))
    for optimizer in pickled, loaded:
        weights = [group["params"][0] for group in optimizer.param_groups]
        for w in weights:
            w.grad = torch.ones(1)
        for _ in range(3):
            optimizer.step()
        assert [w.item() for w in weights] == later
    for _ in range(3):
        in_numpy.step([np.ones(1, "f")])
    assert in_numpy._params["0"].item() == later_in_numpy


USERS_PROGRAM = """
import numpy as np
import torch

import tfadam

reveal_type(tfadam.checkpoint.read("model").optimizers[0].unsupported)
reveal_type(tfadam.torch.Adam([torch.ones(1)]).export_state())
reveal_type(tfadam.jax.adam(0.1, variant="keras").export_state)
reveal_type(tfadam.keras.Adam().export_state())
reveal_type(tfadam.__version__)
tfadam.Adam([np.ones(1)], variant="kears")
tfadam.torch.Adam([torch.ones(1)], variant="kears")
"""


def test_mypy_knows_every_module_and_rejects_a_misspelled_variant(tmp_path):
    from mypy import api

    (tmp_path / "program.py").write_text(USERS_PROGRAM)
    report, _, _ = api.run(["--config-file", str(ROOT / "pyproject.toml"), str(tmp_path / "program.py")])
    lines = [line for line in report.splitlines() if "program.py" in line]
    assert [line.count('"variant"') for line in lines if "error" in line] == [1, 1]
    revealed = [line for line in lines if "Revealed" in line]
    assert len(revealed) == 5
    assert not any(line.endswith('"Any"') for line in revealed)


def test_resuming_loads_only_when_it_is_called():
    loaded = "print(any(name.startswith(('tfadam._resume', 'tfadam._model')) for name in sys.modules))"
    printed = python(code=f"import sys, tfadam.torch, tfadam.jax; {loaded}; tfadam.torch.resume; {loaded}")
    assert printed.split() == ["False", "True"]
