import numpy as np
import pytest
import torch

import tfadam
from tfadam import _rule
from tfadam._cli import main
from tfadam._cli.verify import machine
from tfadam._variants import VARIANTS


def test_every_installed_front_end_keeps_its_promises(capsys):
    assert main(["verify"]) == 0
    header, _, first, *_ = capsys.readouterr().out.splitlines()
    assert header.split()[1:] == ["NumPy", "TensorFlow", "torch", "torch", "ops", "JAX", "Keras"]
    assert first.split() == ["tf1", *["identical"] * 6]


def regrouped_step_size(ops, rate, bias_correction1, bias_correction2, regrouped):
    return rate / bias_correction1 * ops.sqrt(bias_correction2)


def test_it_fails_on_a_rule_that_only_rounds_differently(capsys, monkeypatch):
    monkeypatch.setattr(_rule, "step_size", regrouped_step_size)
    numpy_alone = [next(machine.front_ends())]
    monkeypatch.setattr(machine, "front_ends", lambda: numpy_alone)
    assert main(["verify"]) == 1
    printed = capsys.readouterr()
    assert "ULP BROKEN" in printed.out
    assert "promises are broken" in printed.err


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_step_function_is_identified(variant):
    def step(w, g, optimizer, learning_rate):
        optimizer = optimizer or tfadam.Adam([w], learning_rate, variant=variant)
        optimizer.step([g])
        return w, optimizer

    assert [name for name, agreement in tfadam.verify(step).items() if agreement.matches] == [variant]


def test_torchs_adam_departs_from_all_and_a_late_slip_is_found():
    def torch_step(w, g, optimizer, learning_rate):
        optimizer = optimizer or torch.optim.Adam([torch.from_numpy(w)], learning_rate)
        optimizer.param_groups[0]["params"][0].grad = torch.from_numpy(g)
        optimizer.step()
        return w, optimizer

    def slips(w, g, optimizer, learning_rate):
        optimizer = optimizer or tfadam.Adam([w], learning_rate)
        optimizer.step([g])
        return np.nextafter(w, np.float32(9)) if optimizer.export_state().step == 7 else w, optimizer

    assert [agreement.departs_at for agreement in tfadam.verify(torch_step).values()] == [1] * 5
    assert tfadam.verify(slips)["tf1"].departs_at == 7
    with pytest.raises(TypeError, match="must return"):
        tfadam.verify(lambda w, g, state, learning_rate: w)
