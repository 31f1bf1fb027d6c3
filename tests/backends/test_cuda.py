"""The Triton kernel, and all three paths on a real GPU. test_torch_devices.py has what a stand-in can show."""

import devices
import pytest
import scenarios
import torch
from support import ROOT, assert_same_outcome, python

from tfadam._backends.torch import dispatch
from tfadam._backends.torch.executors import trial
from tfadam._cli.verify.drivers import run_torch
from tfadam._schedules import CosineDecay
from tfadam.torch import Adam

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
DENSE = [name for name in scenarios.SCENARIOS if not any(map(scenarios.facts(name).get, ("sparse", "lazy")))]


def test_it_compiles_for_sm_90_with_no_fused_or_approximate_arithmetic():
    assert python(ROOT / "tests/programs/triton_kernel.py", "compile", TRITON_INTERPRET="0") == "ok\n"


def test_edge_cases_under_the_interpreter():
    assert python(ROOT / "tests/programs/triton_kernel.py", "cpu", TRITON_INTERPRET="1") == "ok\n"


@needs_gpu
def test_edge_cases_on_a_gpu():
    assert python(ROOT / "tests/programs/triton_kernel.py", "cuda", TRITON_INTERPRET="0") == "ok\n"


@needs_gpu
@pytest.mark.parametrize("name", DENSE)
def test_the_triton_kernel_gives_the_oracles_bits(name):
    scenarios.check(name, run_torch(scenarios.load(name)[0], "cuda", fused=True))


@needs_gpu
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("name", devices.SCENARIOS)
def test_the_other_paths_agree_to_rounding(name, fused):
    devices.check(name, run_torch(scenarios.load(name)[0], "cuda", fused=fused), rounds_betas=fused is None)


@needs_gpu
@pytest.mark.parametrize("settings", [{}, {"variant": "keras", "amsgrad": True}])
def test_the_stand_in_has_the_bits_of_the_real_kernel(settings, monkeypatch):
    problem = scenarios.problem(tiny=False, **settings)
    real = run_torch(problem, "cuda")
    monkeypatch.setattr(dispatch, "runs_fused_adam", lambda tensor: True)
    monkeypatch.setattr(trial, "_faults", {})
    monkeypatch.setattr(torch, "_fused_adam_", devices.fused_adam)
    assert_same_outcome(run_torch(problem), real)


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_large_transposed_weight(dtype):
    def stepped(layout):
        torch.manual_seed(0)
        w, g = (layout(torch.randn(2304, 30522, dtype=dtype, device="cuda").T) for _ in range(2))
        w.grad = g
        Adam([w], 0.1, variant="keras", weight_decay=0.1, clipvalue=1.0).step()
        return w

    assert torch.equal(stepped(lambda tensor: tensor), stepped(torch.Tensor.contiguous))


@needs_gpu
@pytest.mark.parametrize("fused", [None, False, True])
@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("lr", ["tensor", CosineDecay(0.5, 1000)])
def test_only_the_first_step_waits_for_the_gpu(lr, capturable, fused):
    w = torch.ones(5000, device="cuda")
    w.grad = torch.ones_like(w)
    lr = torch.tensor(0.5, device="cuda") if lr == "tensor" else lr
    optimizer = Adam([w], lr, global_clipnorm=1.0, fused=fused, capturable=capturable)
    optimizer.step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert w.tolist() == pytest.approx([0] * 5000, abs=1e-3)


def captured(step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


@needs_gpu
@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("made_on", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "options", [{"lr": 0.1}, {"lr": CosineDecay(0.1, 12), "variant": "keras", "weight_decay": 0.1}]
)
@pytest.mark.parametrize("hold", [captured, lambda step: torch.compile(step, fullgraph=True)], ids=["graph", "compile"])
def test_a_held_step_follows_the_eager_run(hold, options, made_on, fused):
    def train(capturable):
        torch.manual_seed(0)
        model = torch.nn.Linear(5, 3).to(made_on)
        optimizer = Adam(model.parameters(), capturable=capturable, fused=fused, **options)
        model.cuda()(torch.ones(5, device="cuda")).sum().backward()
        optimizer.step()
        step = hold(lambda: optimizer.step()) if capturable else optimizer.step
        for _ in range(9):
            model.weight.grad.normal_()
            step()
        assert optimizer.export_state().step == 10
        return model.weight

    torch._dynamo.reset()
    torch.testing.assert_close(train(capturable=True), train(capturable=False), rtol=0, atol=1e-5)
