"""`tfadam.torch.Adam` inside ordinary torch training scripts."""

import copy
import io
import pickle
import sys

import hypothesis.strategies as st
import ml_dtypes
import numpy as np
import pytest
import scenarios
import torch
from hypothesis import given
from oracles import oracle
from support import ROOT, assert_same_bits, assert_same_outcome, python
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

import tfadam.torch
from tfadam._cli.verify.drivers import run_numpy, run_torch
from tfadam._cli.verify.problems import Outcome, Problem
from tfadam.torch import Adam

both_paths = pytest.mark.parametrize("fused", [None, False], ids=["kernel", "operations"])


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)).to(dtype)


def backward(model):
    model.zero_grad()
    loss = model(torch.eye(4, dtype=model[0].weight.dtype)).sub(1).square().sum()
    loss.backward()
    return loss


def train(model, optimizer, steps=3):
    for _ in range(steps):
        backward(model)
        optimizer.step()
    return outcome(model, optimizer)


def outcome(model, optimizer):
    weights = {name: p.detach().double().numpy().copy() for name, p in model.named_parameters()}
    return Outcome(weights, optimizer.export_state())


def fresh(dtype=torch.float32, **options):
    model = network(dtype)
    return model, Adam(model.named_parameters(), **{"lr": 0.01} | options)


def through_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


LAYOUTS = [
    torch.clone,
    lambda t: t.contiguous(memory_format=torch.channels_last),
    lambda t: t.transpose(0, 3).contiguous().transpose(0, 3),
    lambda t: t.repeat_interleave(2, -1)[..., ::2],
]


@both_paths
@given(st.tuples(*[st.integers(0, 5)] * 4), st.lists(st.sampled_from(LAYOUTS), min_size=4, max_size=4))
def test_any_strides_equal_tensorflow(fused, shape, layouts):
    problem = scenarios.problem({"0": shape}, steps=3)
    w = layouts[0](torch.tensor(problem.weights["0"]))
    optimizer = Adam([w], 0.01, fused=fused)
    for layout, gradients in zip(layouts[1:], problem.gradients):
        w.grad = layout(torch.tensor(gradients["0"]))
        optimizer.step()
        assert_same_bits(w.grad, gradients["0"])
    assert_same_outcome(Outcome({"0": w.numpy()}, optimizer.export_state()), oracle(problem))


@both_paths
def test_large_tensors_on_torchs_threads_equal_tensorflow(fused):
    problem = scenarios.problem({"a": (300_001,), "t": (5001, 63)}, sparse={"t"}, steps=5)
    threads = torch.get_num_threads()
    assert_same_outcome(run_torch(problem, fused=fused), oracle(problem))
    assert torch.get_num_threads() == threads
    assert (torch.full((1 << 20,), sys.float_info.min, dtype=torch.float64) / 2).all()  # no thread still flushes


@both_paths
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_weights_equal_numpys(fused, dtype):
    problem = scenarios.problem(**scenarios.MIXED, dtype=dtype, weight_decay=0.01, clipvalue=0.3)
    assert_same_outcome(run_torch(problem, fused=fused), run_numpy(problem))


@both_paths
def test_complex_weights_mixed_dtypes_and_maximize(fused):
    problem = scenarios.problem({"pairs": (5, 2), "plain": (3,)}, steps=3)
    wide = scenarios.problem({"wide": (3,)}, "float64", steps=3)
    pairs, plain, double = (torch.tensor(w) for w in (*problem.weights.values(), wide.weights["wide"]))
    params = [torch.view_as_complex(pairs), plain, double]
    optimizer = Adam(params, 0.01, maximize=True, fused=fused)
    for narrow_step, wide_step in zip(problem.gradients, wide.gradients):
        g = [-torch.tensor(g) for g in (*narrow_step.values(), wide_step["wide"])]
        params[0].grad = torch.view_as_complex(g[0]).conj().resolve_conj().conj()
        plain.grad, double.grad = g[1:]
        optimizer.step()
    expected = oracle(problem).weights | oracle(wide).weights
    for name, w in ("pairs", pairs), ("plain", plain), ("wide", double):
        assert_same_bits(w, expected[name])


@both_paths
@pytest.mark.parametrize("lazy", [False, True])
def test_embedding_gradients(fused, lazy):
    from tfadam import IndexedSlices

    table = torch.nn.Embedding(6, 3, sparse=True)
    weights, gradients = {"0": table.weight.detach().numpy().copy()}, []
    optimizer = Adam(table.parameters(), lazy=lazy, fused=fused)
    for rows in [1, 4, 1, 1], [2]:
        table.zero_grad()
        (table(torch.tensor(rows)) * (slices := torch.randn(len(rows), 3))).sum().backward()
        gradients.append({"0": IndexedSlices(slices.numpy(), np.array(rows))})
        optimizer.step()
    expected = (run_numpy if lazy else oracle)(Problem(weights, gradients, {"lazy": True} if lazy else {}))
    assert_same_outcome(Outcome({"0": table.weight.detach().numpy()}, optimizer.export_state()), expected)


@both_paths
def test_gradients_with_two_sparse_axes(fused):
    w, flat = torch.ones(3, 4).t(), torch.ones(12)
    g = torch.eye(4, 3)
    w.grad, flat.grad = g.to_sparse(), g.flatten().to_sparse()
    Adam([w, flat], lazy=True, fused=fused).step()
    assert_same_bits(w.flatten(), flat)
    assert flat[0] < 1


def test_other_devices_never_wait_for_the_host():
    """Meta tensors have no values, so any read of one raises."""
    dense, table, on_cpu = torch.ones(3, device="meta"), torch.ones(5, 2, device="meta"), torch.ones(2)
    dense.grad, on_cpu.grad = torch.ones_like(dense), torch.ones(2)
    indices = torch.zeros(1, 2, dtype=torch.long, device="meta")
    table.grad = torch.sparse_coo_tensor(indices, torch.ones(2, 2, device="meta"), (5, 2), check_invariants=False)
    optimizer = Adam(
        [dense, table],
        torch.tensor(0.1, device="meta"),
        variant="keras",
        global_clipnorm=1.0,
        weight_decay=0.1,
    )
    optimizer.step()
    assert optimizer.state[table]["exp_avg"].is_meta
    Adam([dense, on_cpu], 0.5).step()
    assert on_cpu.tolist() == pytest.approx([0.5, 0.5], abs=1e-4)


@both_paths
@pytest.mark.parametrize(
    "make",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: step * np.cos(0.1)),
    ],
)
@pytest.mark.parametrize("lr", [float, torch.tensor])
def test_schedulers_equal_tensorflow_with_variable_settings(fused, make, lr):
    import tensorflow as tf

    w, variable, rate, beta1 = torch.ones(3), tf.Variable(tf.ones(3)), tf.Variable(0.0), tf.Variable(0.0)
    optimizer, original = Adam([w], lr(0.1), fused=fused), tf.compat.v1.train.AdamOptimizer(rate, beta1)
    scheduler = make(optimizer)
    for _ in range(6):
        w.grad = torch.randn(3)
        rate.assign(float(optimizer.param_groups[0]["lr"]))
        beta1.assign(optimizer.param_groups[0]["betas"][0])
        original.apply_gradients([(w.grad.numpy(), variable)])
        optimizer.step()
        scheduler.step()
    assert_same_bits(w, variable)
    through_file(optimizer.state_dict())


def test_a_group_added_later_joins_the_one_clock():
    problem = scenarios.problem({"0": (3,), "1": (4,)}, steps=5)
    for gradients in problem.gradients[:3]:
        gradients["1"] = None
    params = [torch.tensor(w) for w in problem.weights.values()]
    optimizer = Adam([{"params": params[:1], "note": "kept"}, {"params": []}], 0.01)
    for step, gradients in enumerate(problem.gradients):
        if step == 3:
            optimizer.add_param_group({"params": params[1]})
        for param, g in zip(params, gradients.values()):
            param.grad = None if g is None else torch.tensor(g)
        optimizer.step()
    assert_same_outcome(Outcome(dict(zip("01", params)), optimizer.export_state()), oracle(problem))


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"lr": -1}, "lr"),
        ({"betas": (0.9, 1)}, "beta2"),
        ({"betas": 0.9}, "pair"),
        ({"variant": "x"}, "variant"),
        ({"global_clipnorm": 1.0}, "one limit"),
        ({"fused": True, "foreach": True}, "Keep one"),
    ],
)
def test_groups_are_validated(group, message):
    optimizer = Adam([torch.ones(1)])
    with pytest.raises(ValueError, match=message):
        optimizer.add_param_group({"params": [torch.ones(1)]} | group)
    assert len(optimizer.param_groups) == 1


@both_paths
@pytest.mark.parametrize("flaw", ["shape", "dtype", "index"])
def test_a_bad_last_gradient_changes_nothing(fused, flaw):
    model, optimizer = fresh(fused=fused)
    before = train(model, optimizer)
    if flaw == "index":
        model[2].bias.grad = torch.sparse_coo_tensor([[1]], [1.0], (1,), check_invariants=False)
    else:
        model[2].bias.grad.data = torch.ones(2) if flaw == "shape" else torch.ones(1).double()
    with pytest.raises((ValueError, TypeError), match=rf"'2\.bias'.*{flaw}"):
        optimizer.step()
    assert_same_outcome(outcome(model, optimizer), before)


def test_closure_and_hooks():
    (model, optimizer), calls = fresh(), []
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append("after"))
    optimizer.register_load_state_dict_post_hook(lambda o: calls.append(len(o.state[model[0].bias])))
    with torch.no_grad():
        assert optimizer.step(lambda: backward(model)) > 0
    optimizer.load_state_dict(optimizer.state_dict())
    assert calls == ["before", "after", 3]
    assert_same_outcome(outcome(model, optimizer), train(*fresh(), steps=1))


@both_paths
def test_backward_through_a_stale_graph_raises(fused):
    model, optimizer = fresh(fused=fused)
    train(model, optimizer)
    stale = model(torch.eye(4)).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_grad_scaler_skips_an_overflow():
    (model, optimizer), scaler = fresh(), torch.amp.GradScaler("cpu", init_scale=4.0)
    for factor in 1.0, float("inf"), 1.0:
        model.zero_grad()
        scaler.scale(model(torch.eye(4)).sub(1).square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_outcome(outcome(model, optimizer), train(*fresh(), steps=2))


def test_torch_compile_around_the_training_step():
    model, optimizer = fresh()

    @torch.compile(backend="aot_eager")
    def step():
        backward(model)
        optimizer.step()

    for _ in range(3):
        step()
    assert_same_outcome(outcome(model, optimizer), train(*fresh()))


def replace_weights(model, optimizer):
    for param in model.parameters():
        param.data = param.data.clone()


def replace_moments(model, optimizer):
    for state in optimizer.state.values():
        state["exp_avg"], state["exp_avg_sq"].data = state["exp_avg"].double(), state["exp_avg_sq"].clone()


def transpose_storage(model, optimizer):
    model[0].weight.data = model[0].weight.data.t().contiguous().t()


@pytest.mark.parametrize("change", [replace_weights, replace_moments, transpose_storage])
def test_storage_may_be_replaced_between_steps(change):
    (model, optimizer), (expected_model, expected) = fresh(), fresh()
    for step in range(6):
        backward(expected_model)
        for param, source in zip(model.parameters(), expected_model.parameters()):
            param.grad = torch.empty_like(param).copy_(source.grad)
        optimizer.step()
        expected.step()
        if step == 2:
            change(model, optimizer)
    assert_same_outcome(outcome(model, optimizer), outcome(expected_model, expected))


@both_paths
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_a_parameter_listed_twice_is_updated_twice(fused):
    import tensorflow as tf

    w, variable = torch.ones(3), tf.Variable(tf.ones(3))
    w.grad = torch.tensor([1.0, 2.0, 3.0])
    Adam([w, w], fused=fused).step()
    tf.compat.v1.train.AdamOptimizer().apply_gradients([(w.grad.numpy(), variable)] * 2)
    assert_same_bits(w, variable)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"variant": "keras", "amsgrad": True, "weight_decay": scenarios.warm_up},
        {"betas": (np.float64(0.9), 0.99)},
    ],
)
def test_save_load_and_continue(dtype, options):
    expected = train(*fresh(dtype, **options), steps=6)
    model, optimizer = pair = fresh(dtype, **options)
    train(*pair)
    copies = [copy.deepcopy(pair), pickle.loads(pickle.dumps(pair))]
    for carry in through_file, lambda saved: saved, None:
        copies.append(resumed := fresh(dtype, **options))
        train(*resumed, steps=2)
        resumed[0].load_state_dict(model.state_dict())
        if carry:
            resumed[1].load_state_dict(carry(optimizer.state_dict()))
        else:
            resumed[1].import_state(optimizer.export_state())
    for resumed in (*copies, pair):
        assert_same_outcome(train(*resumed), expected)


def test_reset_gives_a_new_optimizer():
    model, optimizer = fresh()
    train(model, optimizer)
    model.load_state_dict(network().state_dict())
    optimizer.reset()
    assert_same_outcome(train(model, optimizer), train(*fresh()))


def test_bad_state_dicts_change_nothing():
    model, optimizer = fresh()
    before = train(model, optimizer)
    transposed, newer = copy.deepcopy(optimizer.state_dict()), optimizer.state_dict()
    transposed["state"][0]["exp_avg"].t_()
    newer["param_groups"][0]["tfadam_format"] = 4
    for saved, message in (
        (transposed, r"'0\.weight' has shape \(8, 4\), but its exp_avg has shape \(4, 8\)"),
        (newer, "Upgrade"),
        (torch.optim.SGD(model.parameters()).state_dict(), "not Adam's"),
        (Adam([torch.ones(1)]).state_dict(), "same groups"),
        (fresh(weight_decay=scenarios.warm_up, variant="tf1")[1].state_dict(), "schedule"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
    assert_same_outcome(outcome(model, optimizer), before)


def test_a_run_switches_from_torchs_adam():
    model, optimizer = fresh(lr=1.0)
    stock = torch.optim.Adam(model.parameters(), 0.01, eps=0, amsgrad=True, foreach=True)
    for _ in range(5):
        stock.step(lambda: backward(model))
    twin_model, twin = copy.deepcopy((model, stock))
    optimizer.load_state_dict(stock.state_dict())
    assert (optimizer.export_state().step, optimizer.param_groups[0]["foreach"]) == (5, None)
    train(model, optimizer, steps=1)
    twin.step(lambda: backward(twin_model))
    torch.testing.assert_close(model.state_dict(), twin_model.state_dict(), rtol=0, atol=2e-7)


@pytest.mark.parametrize("ours", [Adam, tfadam.torch.AdamW])
def test_torchs_adamw_goes_on_with_its_decay(ours):
    w, expected = torch.ones(3), torch.ones(3)
    w.grad = expected.grad = torch.tensor([1.0, -2.0, 3.0])
    stock = torch.optim.AdamW([expected], 0.1, weight_decay=0.3)
    stock.step()
    w.copy_(expected)
    optimizer = ours([w])
    optimizer.load_state_dict(stock.state_dict())
    for _ in range(5):
        optimizer.step()
        stock.step()
    torch.testing.assert_close(w, expected, rtol=0, atol=1e-5)  # without the decay, they are 0.1 apart


def test_a_decay_of_torchs_that_means_something_else_is_refused():
    w = torch.ones(3)
    with pytest.raises(ValueError, match="adds that decay to the gradient"):
        tfadam.torch.AdamW([w]).load_state_dict(torch.optim.Adam([w], weight_decay=0.01).state_dict())
    with pytest.raises(ValueError, match="not the decay of variant='tf1'"):
        Adam([w], variant="tf1").load_state_dict(torch.optim.AdamW([w]).state_dict())
    before_2_7 = torch.optim.AdamW([w]).state_dict()
    del before_2_7["param_groups"][0]["decoupled_weight_decay"]
    tfadam.torch.AdamW([w]).load_state_dict(before_2_7)
    with pytest.raises(ValueError, match="does not say that it is AdamW's"):
        Adam([w]).load_state_dict(before_2_7)


def test_format_2_state_dict_still_opens():
    """The fixture has one step with clipnorm=1, of a frozen parameter and of one that joins two variables."""
    frozen, joined = torch.ones(1, requires_grad=True), torch.ones(2, requires_grad=True)
    optimizer = Adam([frozen, joined])
    optimizer.load_state_dict(torch.load(ROOT / "tests/fixtures/torch-format-2.pt", weights_only=True))
    joined.grad = torch.tensor([3.0, 4.0])
    optimizer.step()
    assert (frozen.requires_grad, optimizer.export_state().step) == (False, 2)
    assert optimizer.export_state().m["1"] == pytest.approx([0.19, 0.19])


def test_format_1_state_dict_still_opens():
    """The fixture is `state_dict()` after the first 3 steps of this problem."""
    problem = scenarios.problem({"w": (5,)}, steps=6)
    w = torch.tensor(oracle(problem._replace(gradients=problem.gradients[:3])).weights["w"])
    optimizer = Adam([("w", w)])
    optimizer.load_state_dict(torch.load(ROOT / "tests/fixtures/torch-format-1.pt", weights_only=True))
    for gradients in problem.gradients[3:]:
        w.grad = torch.tensor(gradients["w"])
        optimizer.step()
    assert_same_outcome(Outcome({"w": w}, optimizer.export_state()), oracle(problem))


def test_a_forked_child_can_step():
    code = """
    import os, torch, tfadam.torch
    torch.set_num_threads(2)
    w = torch.ones(1 << 20)
    w.grad = torch.ones_like(w)
    optimizer = tfadam.torch.Adam([w])
    optimizer.step()
    if (child := os.fork()) == 0:
        optimizer.step()
        os._exit(0)
    print(os.waitpid(child, 0)[1])
    """
    assert python(code=code) == "0\n"


def test_hugging_face_trainer_saves_and_resumes(tmp_path):
    assert python(ROOT / "tests/programs/trainer.py", tmp_path).endswith("resumed exactly\n")


def test_two_processes(tmp_path):
    printed = python(ROOT / "tests/programs/distributed.py", tmp_path, GLOO_SOCKET_IFNAME="lo")
    assert printed.split() == ["ddp", "zero", "fsdp", "fsdp_clipping", "distributed_checkpoint"]


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}, {"clipnorm": 0.5}])
def test_a_new_subset_of_gradients_at_each_step_has_the_bits_of_the_exact_operations(options):
    def run(fused):
        random = np.random.default_rng(0)
        shapes = [(3,), (4, 5), (70_000,), (2, 2), (), (6,), (5, 4)]
        params = [torch.tensor(random.standard_normal(shape, np.float32), requires_grad=True) for shape in shapes]
        params.append(torch.ones(4, dtype=torch.float64, requires_grad=True))
        optimizer = tfadam.torch.Adam(params, 0.1, fused=fused, **options)
        for step in range(30):
            if step == 20:
                params[1].data = params[1].data.clone()
            for number, param in enumerate(params):
                gradient = torch.tensor(np.sign(random.standard_normal(param.shape)), dtype=param.dtype)
                is_used = random.random() < 0.5 or step == 25
                param.grad = gradient if is_used and (number or step > 10) else None
            optimizer.step()
        return [param.detach() for param in params]

    for ours, exact in zip(run(None), run(False)):
        assert_same_bits(ours, exact)


def test_global_hooks_and_the_profiler_see_the_step():
    w = torch.ones(1)
    w.grad = torch.ones(1)
    optimizer = Adam([w])
    optimizer.step()
    seen = []
    with (
        register_optimizer_step_pre_hook(lambda *_: seen.append("before")),
        register_optimizer_step_post_hook(lambda *_: seen.append("after")),
    ):
        optimizer.step()
    assert seen == ["before", "after"]
    with torch.profiler.profile() as profile:
        optimizer.step()
    assert "Optimizer.step#Adam.step" in [event.name for event in profile.events()]


def test_a_parameter_that_changed_while_it_had_no_gradient_is_looked_at_again():
    def train(fused):
        torch.manual_seed(0)
        params = [torch.randn(4, 4) for _ in range(3)]
        optimizer = Adam(params, 0.1, fused=fused)
        for step, idle in enumerate([(), (0,), (1,), (0, 1, 2), (2,), (), (0,), ()]):
            for number, param in enumerate(params):
                param.grad = None if number in idle else torch.randn(4, 4)
            if step == 2:
                params[1].data = params[1].data.T
            if step == 4:
                params[2].data = params[2].data.clone()
            optimizer.step()
        return torch.stack(params)

    assert_same_bits(train(fused=None), train(fused=False))
