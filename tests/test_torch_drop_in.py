"""Programs that run with `torch.optim.Adam`, which is the oracle here. With no epsilon, the two rules agree."""

import copy
import pickle
import warnings

import pytest
import torch
from support import assert_same_bits
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

from tfadam.torch import Adam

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
    optimizer.param_groups[0]["lr"] = 0.3
    with pytest.warns(UserWarning, match="replaces the function"):
        take_steps(optimizer)
    assert optimizer.param_groups[0]["lr"] == 0.3


def warnings_of(program):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        program()
    return [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({"lr": 1e-3}, True),
        ({"lr": torch.tensor(1e-3), "variant": "keras-legacy"}, True),
        ({"lr": lambda step: 1e-3 * min(step / 100, 1)}, True),
        ({"lr": lambda step: 0.1 * min(step / 100, 1)}, False),
        ({"lr": 0.01}, False),
        ({"lr": 1e-3, "variant": "keras"}, False),
    ],
)
def test_one_warning_where_the_decay_exceeds_the_rate(options, warns):
    groups = [{"params": [torch.ones(1)], "weight_decay": decay} for decay in (0.0, 0.01, 0.01)]
    messages = warnings_of(lambda: take_steps(Adam(groups, **options)))
    assert len(messages) == warns
    assert all("weight_decay" in message and 'variant="keras"' in message for message in messages)


@pytest.mark.parametrize("sparse", [False, True])
def test_one_warning_where_lazy_meets_only_dense_gradients(sparse):
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2, sparse=sparse), torch.nn.Linear(2, 1))
    optimizer = Adam(model.parameters(), lazy=True)
    model(torch.tensor([1])).sum().backward()
    messages = warnings_of(lambda: [optimizer.step() for _ in range(3)])
    assert ["sparse=True" in message for message in messages] == ([] if sparse else [True])
