"""The default path on an accelerator. Meta tensors show what it would move, and CPU tensors what it computes."""

import sys

import devices
import ml_dtypes
import numpy as np
import pytest
import scenarios
import torch
from support import ROOT, assert_same_bits, assert_same_outcome
from torch.optim import lr_scheduler

from tfadam._backends.torch import dispatch, tensors
from tfadam._backends.torch.executors import fused, operations, trial
from tfadam._cli.verify import machine
from tfadam._cli.verify.drivers import run_numpy, run_torch
from tfadam._cli.verify.problems import Outcome, Problem, recorded_names, recording
from tfadam._support.ulp import ROUNDING, ulps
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
    """Sends CPU tensors the way of an accelerator's. It lists the kernel's calls, of which the trial is the first."""
    calls = []
    monkeypatch.setattr(dispatch, "runs_fused_adam", lambda tensor: True)
    monkeypatch.setattr(trial, "_faults", {})
    monkeypatch.setattr(
        torch, "_fused_adam_", lambda *tensors, **options: calls.append(devices.fused_adam(*tensors, **options))
    )
    return calls


@pytest.mark.parametrize("name", [name for name in devices.SCENARIOS if not scenarios.facts(name)["sparse"]])
def test_the_default_path_of_a_device_computes_each_scenario(name, as_on_a_device):
    problem, _ = scenarios.load(name)
    devices.check(name, run_torch(problem), rounds_betas=True)
    assert (len(as_on_a_device) > 1) != problem.settings.get("nesterov", False)


@pytest.mark.parametrize(
    ("variant", "beta2", "bias"), [("tf1", 0.999, 0), ("keras", 0.999, 216), ("bert", 0.9999, 2784)]
)
def test_the_bias_of_float32_betas_is_as_the_manual_states(variant, beta2, bias, as_on_a_device):
    gradients = [{"w": np.linspace(1, 2, 1000, dtype="f")}]
    problem = Problem({"w": np.zeros(1000, "f")}, gradients, {"variant": variant, "beta2": beta2})
    assert round(machine.bias_of_rounded_betas(problem)) == bias
    assert 0.9 * bias <= ulps(run_torch(problem).state.v["w"], run_numpy(problem).state.v["w"]) <= bias + 2


def test_verify_allows_that_bias_and_no_more(as_on_a_device):
    def broken_promises(**front_end):
        device = machine.FrontEnd("device", run_torch, promises_bits=False, **front_end)
        return [name for name in recorded_names() if not machine.check(device, recording(name)).keeps_promise]

    assert broken_promises(rounds_betas=True) == []
    assert "keras" in broken_promises()


@pytest.mark.parametrize("options", [{}, {"global_clipnorm": 1.0}, {"clipvalue": 0.5, "amsgrad": True}])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("axes", [(1, 0, 2), (2, 1, 0), (2, 0, 1)])
def test_large_weights_are_cut_in_the_order_of_their_memory(axes, dtype, options, as_on_a_device, monkeypatch):
    def stepped():
        torch.manual_seed(0)
        w = torch.randn(7, 30, 11).to(dtype).permute(axes)
        w.grad = torch.randn_like(w)
        Adam([w], 0.1, variant="keras", weight_decay=0.1, **options).step()
        return w

    whole = stepped()
    monkeypatch.setattr(fused, "_TEMPORARY_BYTES", 800)
    assert torch.equal(stepped(), whole)


def test_addresses_of_buffer_objects_do_not_look_like_shared_memory(as_on_a_device, monkeypatch):
    """As on MPS, where the objects of two large buffers may lie a few bytes apart."""
    params = [torch.ones(100_000) for _ in range(3)]
    objects = {}
    real_address = torch.UntypedStorage.data_ptr

    def buffer_object(storage):
        return objects.setdefault(real_address(storage), 64 * (len(objects) + 1))

    monkeypatch.setattr(torch.UntypedStorage, "data_ptr", buffer_object)
    monkeypatch.setattr(tensors, "address", lambda x: buffer_object(x.untyped_storage()) + 4 * x.storage_offset())
    monkeypatch.setattr(tensors, "has_real_address", lambda tensor: False, raising=False)

    def kernel_calls(params):
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer = Adam(params)
        optimizer.step()
        as_on_a_device.clear()
        optimizer.step()
        return len(as_on_a_device)

    assert kernel_calls(params) == 1
    assert kernel_calls([params[0][:500], params[0][500:]]) == 1
    assert kernel_calls([params[0][:501], params[0][500:]]) == 2  # in turn, since they do share an element


def with_its_own_correction(weights, gradients, ms, vs, vhats, steps, **options):
    devices.fused_adam(weights, gradients, ms, vs, vhats, [torch.ones(())] * len(steps), **options)


def with_another_signature(*tensors):
    pass


@pytest.mark.parametrize("kernel", [with_its_own_correction, with_another_signature, lambda *tensors, **options: None])
def test_a_kernel_that_fails_its_trial_is_not_used(kernel, as_on_a_device, monkeypatch):
    monkeypatch.setattr(torch, "_fused_adam_", kernel)
    scenarios.check("tf1 amsgrad", run_torch(scenarios.load("tf1 amsgrad")[0]))


def test_fused_true_raises_if_its_kernel_fails_the_trial(as_on_a_device, monkeypatch):
    monkeypatch.setattr(torch, "_fused_adam_", with_its_own_correction)
    monkeypatch.setattr(dispatch, "runs_triton", lambda tensor: True)
    monkeypatch.setattr(dispatch, "_triton_kernel", lambda: fused.FusedBatch)
    w = torch.ones(3)
    w.grad = torch.ones(3)
    optimizer = Adam([w], fused=True)
    with pytest.raises(RuntimeError, match=r"trial step on cpu: it disagrees.*Leave fused unset"):
        optimizer.step()
    assert (w.tolist(), optimizer.export_state().step) == ([1, 1, 1], 0)


def test_the_trial_runs_once_and_never_inside_a_capture(as_on_a_device, monkeypatch):
    w = torch.ones(3)
    w.grad = torch.ones(3)
    with monkeypatch.context() as capture:
        capture.setattr(trial, "is_capturing", lambda device: True)
        Adam([w]).step()
    assert len(as_on_a_device) == 0
    Adam([w]).step()
    Adam([w]).step()
    assert len(as_on_a_device) == 3


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("clipping", [{"global_clipnorm": 0.5}, {"clipnorm": 0.5}, {"clipvalue": 0.5}])
def test_small_pieces_change_nothing(dtype, clipping, as_on_a_device, monkeypatch):
    problem = scenarios.problem(dtype=dtype, steps=3, tiny=False, variant="keras", weight_decay=0.1, **clipping)
    whole, exact = run_torch(problem), run_torch(problem, fused=False)
    monkeypatch.setattr(fused, "_TEMPORARY_BYTES", 128)
    monkeypatch.setattr(operations, "_BATCH_BYTES", 32)
    assert_same_outcome(run_torch(problem), whole, tolerance=2)
    assert_same_outcome(run_torch(problem, fused=False), exact, tolerance=2)
    tolerance = ROUNDING + machine.bias_of_rounded_betas(problem)
    assert_same_outcome(whole._replace(weights={}), run_numpy(problem)._replace(weights={}), tolerance)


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
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(RuntimeError, match="capturable=True"):
        optimizer.step()


@pytest.mark.parametrize("lr", [0.1, halving, torch.tensor(0.1)])
def test_a_capturable_clock_follows_a_model_that_moves(lr, monkeypatch):
    w = torch.ones(3, requires_grad=True)
    optimizer = Adam([{"params": [w]}, {"params": []}], lr, capturable=True)
    rate = optimizer.param_groups[0]["lr"]
    torch.utils.swap_tensors(w, torch.ones(3, device="meta", requires_grad=True))
    w.grad = torch.ones_like(w)
    with monkeypatch.context() as capture:
        capture.setattr(torch.cuda, "is_initialized", lambda: True)
        capture.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        with pytest.raises(RuntimeError, match="one ordinary step before the capture"):
            optimizer.step()
    optimizer.step()
    assert all(group[key].is_meta for group in optimizer.param_groups for key in ("step", "beta2_power", "lr"))
    assert optimizer.param_groups[0]["lr"] is rate
