"""The default path on an accelerator. Meta tensors show what it would move, and CPU tensors what it computes."""

import sys

import ml_dtypes
import numpy as np
import pytest
import scenarios
import torch
from support import ROOT, assert_same_bits, assert_same_outcome
from torch.optim import lr_scheduler

from tfadam._backends.torch import dispatch, fused, operations
from tfadam._verify.drivers import run_numpy, run_torch
from tfadam._verify.machine import ROUNDING_ON_A_DEVICE
from tfadam._verify.problems import Outcome
from tfadam.torch import Adam

sys.path.append(str(ROOT / "benchmarks"))
from traffic import CASES, measure, meta_parameters


@pytest.mark.parametrize("case", CASES)
def test_bytes_and_operations_of_the_default_step(case):
    options, most_bytes = CASES[case]
    params = meta_parameters([(1000, 1000)] * 40)
    traffic = measure(Adam(params, **options))
    assert 28 <= traffic.bytes / 40e6 <= most_bytes + 0.01
    assert 1 <= traffic.large_operations <= 6


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "options", [{}, {"global_clipnorm": 1.0}, {"clipvalue": 1.0, "nesterov": True}, {"clipvalue": 1.0}]
)
def test_temporaries_stay_small_whatever_the_model(fused, dtype, options):
    params = meta_parameters([(1_000_000, 128), (1, 3, 40_000_000)], dtype)
    assert measure(Adam(params, fused=fused, **options)).peak_temporary_bytes <= 256e6


def test_temporaries_of_a_sparse_table_stay_small():
    (table,) = meta_parameters([(2_000_000, 128)])
    indices, values = torch.zeros(1, 4096, dtype=torch.long, device="meta"), torch.ones(4096, 128, device="meta")
    table.grad = torch.sparse_coo_tensor(indices, values, table.shape, check_invariants=False)
    assert 0 < measure(Adam([table])).peak_temporary_bytes <= 256e6


@pytest.fixture
def as_on_a_device(monkeypatch):
    calls = []
    kernel = torch._fused_adam_
    monkeypatch.setattr(dispatch, "runs_fused_adam", lambda tensor: True)
    monkeypatch.setattr(
        torch, "_fused_adam_", lambda *arguments, **options: calls.append(kernel(*arguments, **options))
    )
    return calls


def is_comparable(facts):
    """With no epsilon, subnormal moments decide, and the kernel does not flush them."""
    return not facts["sparse"] and facts["steps"] <= 300 and (facts.get("epsilon") != 0 or facts["variant"] != "tf1")


@pytest.mark.parametrize("name", [name for name in scenarios.SCENARIOS if is_comparable(scenarios.facts(name))])
def test_torchs_fused_kernel_computes_each_scenario(name, as_on_a_device):
    problem, expected = scenarios.load(name)
    ours = run_torch(problem)
    assert bool(as_on_a_device) != problem.settings.get("nesterov", False)
    for key, start in problem.weights.items():
        moved = np.linalg.norm(expected.weights[key] - start)
        assert np.linalg.norm(ours.weights[key] - expected.weights[key]) <= 2e-5 * moved


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("clipping", [{"global_clipnorm": 0.5}, {"clipnorm": 0.5}, {"clipvalue": 0.5}])
def test_small_pieces_change_nothing(dtype, clipping, as_on_a_device, monkeypatch):
    problem = scenarios.problem(dtype=dtype, steps=3, tiny=False, variant="keras", weight_decay=0.1, **clipping)
    whole, exact = run_torch(problem), run_torch(problem, fused=False)
    monkeypatch.setattr(fused, "_TEMPORARY_BYTES", 128)
    monkeypatch.setattr(operations, "_BATCH_BYTES", 32)
    assert_same_outcome(run_torch(problem), whole, tolerance=2)
    assert_same_outcome(run_torch(problem, fused=False), exact, tolerance=2)
    assert_same_outcome(whole._replace(weights={}), run_numpy(problem)._replace(weights={}), ROUNDING_ON_A_DEVICE)


def test_gradients_stay_as_they_are(as_on_a_device):
    w = torch.zeros(5)
    w.grad = torch.arange(5.0)
    for options in {"global_clipnorm": 1.0}, {"maximize": True}:
        Adam([w], **options).step()
    assert w.grad.tolist() == [0, 1, 2, 3, 4]
    assert w.abs().max() < 1e-6


def halving(step):
    return 0.1 * 0.5**step


@pytest.mark.parametrize("options", [{}, {"variant": "keras", "amsgrad": True, "global_clipnorm": 0.1, "lr": halving}])
def test_a_capturable_step_compiles_whole_and_once_with_the_eager_bits(options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    def train(capturable):
        torch.manual_seed(0)
        params = {"a": torch.randn(5, 3, requires_grad=True), "b": torch.randn(4, requires_grad=True)}
        optimizer = Adam([{"params": [item]} for item in params.items()], capturable=capturable, **options)
        scheduler = None if "lr" in options else lr_scheduler.LambdaLR(optimizer, lambda step: 0.5**step)
        step = (
            torch.compile(lambda: optimizer.step(), fullgraph=True, backend=backend) if capturable else optimizer.step
        )
        for _ in range(6):
            for param in params.values():
                param.grad = torch.randn_like(param)
            step()
            if scheduler:
                scheduler.step()
        return Outcome({name: param.detach() for name, param in params.items()}, optimizer.export_state())

    torch._dynamo.reset()
    compiled = train(capturable=True)
    assert_same_outcome(compiled, train(capturable=False))
    assert (len(graphs), compiled.state.step) == (1, 6)


def test_state_moves_between_capturable_and_ordinary_optimizers():
    w, expected = torch.ones(3), torch.ones(3)
    w.grad = expected.grad = torch.tensor([1.0, 2.0, 3.0])
    reference, previous = Adam([expected], 0.1), None
    for capturable in True, False, True:
        optimizer = Adam([w], 0.1, capturable=capturable)
        if previous:
            optimizer.load_state_dict(previous.state_dict())
        assert torch.is_tensor(optimizer.param_groups[0]["step"]) == capturable
        optimizer.step()
        reference.step()
        previous = optimizer
    assert_same_bits(w, expected)
    optimizer.state.clear()
    assert optimizer.export_state().step == 0


@pytest.mark.parametrize("variant", ["tf1", "keras", "transformers"])
def test_a_capturable_step_on_a_device_reads_nothing_back(variant):
    """A meta tensor has no value, so any read of one raises."""
    optimizer = Adam(meta_parameters([(5,)]), 0.1, weight_decay=0.01, variant=variant, capturable=True)
    optimizer.step()
    assert optimizer.param_groups[0]["lr"].is_meta


def test_graph_capture_is_refused_without_capturable(monkeypatch):
    optimizer = Adam([torch.ones(1)])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        optimizer.step()
