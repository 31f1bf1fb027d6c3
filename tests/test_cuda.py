"""The Triton kernel. Its results under the interpreter are in test_scenarios.py."""

import pytest
import scenarios
import torch
from support import ROOT, python

from tfadam._verify.drivers import run_torch

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DENSE = [name for name in scenarios.SCENARIOS if not scenarios.facts(name)["sparse"]]


def test_it_compiles_for_sm_90_with_no_fused_or_approximate_arithmetic():
    assert python(ROOT / "tests/programs/triton_kernel.py", "compile", TRITON_INTERPRET="0") == "ok\n"


def test_edge_cases_under_the_interpreter():
    assert python(ROOT / "tests/programs/triton_kernel.py", "cpu", TRITON_INTERPRET="1") == "ok\n"


@needs_gpu
def test_edge_cases_on_a_gpu():
    assert python(ROOT / "tests/programs/triton_kernel.py", "cuda", TRITON_INTERPRET="0") == "ok\n"


@needs_gpu
def test_scenarios_on_a_gpu():
    for name in DENSE:
        scenarios.check(name, run_torch(scenarios.load(name)[0], "cuda", fused=True))


@needs_gpu
@pytest.mark.parametrize("fused", [None, True])
def test_a_step_does_not_wait_for_the_gpu(fused):
    from tfadam.torch import Adam

    w = torch.ones(5000, device="cuda")
    w.grad = torch.ones_like(w)
    optimizer = Adam([w], torch.tensor(0.5, device="cuda"), global_clipnorm=1.0, fused=fused)
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert w.tolist() == pytest.approx([0.5] * 5000, abs=1e-3)
