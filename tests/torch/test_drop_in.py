"""Programs that run with `torch.optim.Adam`, which is the oracle here. With no epsilon, the two rules agree."""

import copy
import inspect
import pickle

import pytest
import torch
from support import assert_same_bits
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

import tfadam
from tfadam.torch import Adam, AdamW

both_paths = pytest.mark.parametrize("fused", [None, False], ids=["kernel", "operations"])


def assert_runs_as_with_torchs_adam(program, **options):
    """`program(make_optimizer)` returns tensors."""
    torch.manual_seed(0)
    ours = program(lambda params: Adam(params, 0.1, eps=1e-20, **options))
    torch.manual_seed(0)
    theirs = program(lambda params: torch.optim.Adam(params, 0.1, eps=1e-20, foreach=False))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-5)


def take_steps(optimizer, count=3):
    for _ in range(count):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = torch.randn(param.shape, dtype=param.dtype)
        optimizer.step()


@both_paths
def test_a_gradient_without_storage(fused):
    def program(make):
        w = torch.randn(4, requires_grad=True)
        optimizer = make([w])
        for loss in torch.square, torch.square, torch.sgn, torch.square:
            optimizer.zero_grad()
            loss(w).sum().backward()
            assert w.grad._is_zerotensor() == (loss is torch.sgn)
            optimizer.step()
        return w

    assert_runs_as_with_torchs_adam(program, fused=fused)


class Doubling(torch.Tensor):
    """Its memory holds half of what it stands for."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        def plain(value):
            if isinstance(value, list):
                return list(map(plain, value))
            return 2 * value.as_subclass(torch.Tensor) if isinstance(value, cls) else value

        with torch._C.DisableTorchFunctionSubclass():
            return func(*map(plain, args), **(kwargs or {}))


@both_paths
@pytest.mark.parametrize("view", [torch._neg_view, lambda g: g.as_subclass(Doubling)], ids=["negated", "subclass"])
def test_a_gradient_whose_memory_holds_other_numbers(fused, view):
    def program(make):
        w = torch.randn(4)
        optimizer = make([w])
        take_steps(optimizer)
        w.grad = view(torch.randn(4))
        optimizer.step()
        return w

    assert_runs_as_with_torchs_adam(program, fused=fused)


@both_paths
def test_weights_that_are_negated_conjugated_or_wrapped(fused):
    real, pairs, gradient = torch.randn(4), torch.randn(4, dtype=torch.complex64), torch.randn(4, dtype=torch.complex64)
    plain = [real.clone(), pairs.clone(), real.clone()]
    views = [torch._neg_view(-real), pairs.conj().resolve_conj().conj(), TwoTensor(real.clone(), real.clone())]
    for params in plain, views:
        params[0].grad, params[1].grad = gradient.real.clone(), gradient.clone()
        params[2].grad = gradient.real.clone() if params is plain else TwoTensor(*[gradient.real.clone()] * 2)
        optimizer = Adam(params, 0.1, fused=fused)
        optimizer.step()
        optimizer.step()
    torch.testing.assert_close([views[0].resolve_neg(), views[1].resolve_conj(), views[2].b], plain, rtol=0, atol=0)


def test_freed_storage_is_refused():
    w = torch.ones(1000)
    optimizer = Adam([("w", w)])
    take_steps(optimizer)
    w.grad.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"'w'.*freed"):
        optimizer.step()


@pytest.mark.parametrize(
    "clear", [lambda optimizer: optimizer.state.clear(), lambda o: setattr(o, "state", type(o.state)(dict))]
)
def test_clearing_the_state_starts_afresh(clear):
    def program(make):
        w = torch.randn(4)
        optimizer = make([w])
        take_steps(optimizer, 20)
        clear(optimizer)
        optimizer.load_state_dict(optimizer.state_dict())
        take_steps(optimizer)
        clear(optimizer)
        take_steps(optimizer)
        return w

    assert_runs_as_with_torchs_adam(program)


@pytest.mark.parametrize("in_one_group", [True, False])
def test_parameters_over_one_storage_are_updated_in_turn(in_one_group):
    def program(make):
        storage = torch.randn(400_000)
        params = [torch.nn.Parameter(part) for part in (storage, storage[1000:300_000], storage.view(800, 500).t())]
        take_steps(make(params if in_one_group else [{"params": [param]} for param in params]))
        return storage

    assert_runs_as_with_torchs_adam(program)
    results = []
    threads = torch.get_num_threads()
    for fused, count in (None, 1), (None, 4), (False, 1):
        torch.manual_seed(0)
        torch.set_num_threads(count)
        results.append(program(lambda params, fused=fused: Adam(params, 0.1, fused=fused)))
    torch.set_num_threads(threads)
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_weights_that_are_tied_after_the_first_step():
    def program(make):
        encoder, decoder = torch.nn.Parameter(torch.randn(100_000)), torch.nn.Parameter(torch.randn(100_000))
        optimizer = make([encoder, decoder])
        take_steps(optimizer)
        decoder.data = encoder.data
        take_steps(optimizer)
        return encoder

    assert_runs_as_with_torchs_adam(program)


def halving(step):
    return 0.5**step


def test_a_function_as_lr_reads_as_the_number_of_the_next_step():
    optimizer = Adam([torch.ones(2)], halving)
    assert optimizer.param_groups[0]["lr"] == 1.0
    take_steps(optimizer, 2)
    loaded = Adam([torch.ones(2)], halving)
    loaded.load_state_dict(optimizer.state_dict())
    for each in copy.deepcopy(optimizer), pickle.loads(pickle.dumps(optimizer)), loaded, optimizer:
        assert type(each.param_groups[0]["lr"]) is float
        assert each.param_groups[0]["lr"] == 0.25
        take_steps(each, 1)
        assert each.param_groups[0]["lr"] == 0.125
    optimizer.reset()
    assert optimizer.param_groups[0]["lr"] == 1.0


def test_a_schedule_may_end_with_the_run():
    optimizer = Adam([torch.ones(2)], [0.1, 0.2].__getitem__)
    take_steps(optimizer, 2)
    assert optimizer.state_dict()["param_groups"][0]["step"] == 2
    with pytest.raises(IndexError):
        optimizer.step()


def test_a_scheduler_on_top_of_a_function():
    optimizer = Adam([torch.ones(2)], halving)
    lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(ValueError, match="a scheduler sets it too"):
        take_steps(optimizer)
    optimizer = Adam([torch.ones(2)], halving)
    plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    for _ in range(2):
        take_steps(optimizer, 1)
        plateau.step(1.0)
    with pytest.raises(ValueError, match="a scheduler sets it too"):
        take_steps(optimizer)
    assert optimizer.export_state().step == 2


@pytest.mark.parametrize("decay", [1e-3, torch.tensor(1e-3), halving])
def test_a_decay_needs_a_variant_wherever_it_is_given(decay):
    def set_later():
        optimizer = Adam([torch.ones(1)])
        take_steps(optimizer)
        optimizer.param_groups[0]["weight_decay"] = decay
        take_steps(optimizer)

    for program in (
        lambda: Adam([torch.ones(1)], weight_decay=decay),
        lambda: Adam([{"params": [torch.ones(1)], "weight_decay": decay}]),
        lambda: Adam([torch.ones(1)]).add_param_group({"params": [torch.ones(1)], "weight_decay": decay}),
        set_later,
    ):
        with pytest.raises(ValueError, match=r'variant="keras".*variant="tf1"'):
            program()
    take_steps(Adam([torch.ones(1)], weight_decay=decay, variant="tf1"))


def test_adamw_has_torchs_signature_and_decay():
    def defaults(function):
        return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]

    assert defaults(AdamW) == defaults(torch.optim.AdamW)
    weights = [torch.ones(3), torch.ones(3)]
    for w, optimizer_class in zip(weights, (AdamW, torch.optim.AdamW)):
        torch.manual_seed(0)
        take_steps(optimizer_class([w], 0.01, weight_decay=0.5), 50)
    torch.testing.assert_close(*weights, rtol=1e-4, atol=0)
    assert type(pickle.loads(pickle.dumps(AdamW([torch.ones(1)])))) is AdamW


def test_foreach_means_the_default_path(monkeypatch):
    monkeypatch.delattr("tfadam._backends.torch.executors.operations.DenseBatch")
    take_steps(optimizer := Adam([torch.ones(1)], foreach=True), 1)
    assert optimizer.export_state().step == 1


def test_lazy_with_only_dense_gradients_is_refused():
    def optimizer_for(sparse):
        model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=sparse), torch.nn.Linear(2, 1))
        model(torch.tensor([1])).sum().backward()
        return Adam(model.parameters(), lazy=True)

    optimizer_for(sparse=True).step()
    optimizer = optimizer_for(sparse=False)
    for _ in range(2):
        with pytest.raises(ValueError, match="sparse=True"):
            optimizer.step()
    assert optimizer.export_state().step == 0


def test_the_keywords_of_torchs_adam_for_decay():
    w = torch.ones(3)
    with pytest.raises(ValueError, match=r"In torch\.optim\.Adam it is an L2 penalty.*to your loss"):
        tfadam.torch.Adam([w], weight_decay=0.1)
    with pytest.raises(ValueError, match="not the decay of variant='tf1'"):
        tfadam.torch.Adam([w], weight_decay=0.1, variant="tf1", decoupled_weight_decay=True)
    results = []
    for kind in torch.optim.Adam, tfadam.torch.Adam:
        results.append(torch.ones(3))
        results[-1].grad = torch.tensor([1.0, -2.0, 3.0])
        kind(results[-1:], 0.1, weight_decay=0.3, decoupled_weight_decay=True, differentiable=False).step()
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)


def test_a_rate_function_without_an_argument_is_refused_at_once():
    for build in (
        lambda rate: tfadam.torch.Adam([torch.ones(1)], rate),
        lambda rate: tfadam.Adam([torch.ones(1).numpy()], rate),
        tfadam.jax.adam,
    ):
        with pytest.raises(TypeError, match="must take one argument"):
            build(lambda: 0.1)
