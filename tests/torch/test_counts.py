"""The `step` in each entry of the state does what it does in torch, on one clock."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed.checkpoint as distributed
from support import ROOT, assert_same_bits
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

import tfadam
from tfadam import AdamState
from tfadam.torch import Adam, _counts

both_forms = pytest.mark.parametrize("capturable", [False, True])


def weights(count=2):
    return [torch.zeros(3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


def stepped(optimizer, steps):
    for _ in range(steps):
        for group in optimizer.param_groups:
            for param in group["params"]:
                param.grad = 1 + param.detach().cos()
        optimizer.step()
    return optimizer


def load_only_the_state(optimizer, new):
    new.load_state_dict(new.state_dict() | {"state": copy.deepcopy(optimizer.state_dict()["state"])})
    return new


def copy_the_entries(optimizer, new):
    for param, entry in optimizer.state.items():
        new.state[param] = copy.deepcopy(entry)
    return new


def zero_in_place(optimizer, new):
    for entry in optimizer.state.values():
        for tensor in entry.values():
            tensor.data.zero_()
    return optimizer


def write_new_tensors(optimizer, new):
    for entry in optimizer.state.values():
        entry["step"] = torch.tensor(500.0)
    return optimizer


def edit_the_state_dict(optimizer, new):
    saved = copy.deepcopy(optimizer.state_dict())
    for entry in saved["state"].values():
        entry["step"].fill_(2)
    new.load_state_dict(saved)
    return new


def roll_back(optimizer, new):
    earlier = {param: copy.deepcopy(entry) for param, entry in optimizer.state.items()}
    stepped(optimizer, 7).state.update(earlier)
    return optimizer


def load_a_state_dict_that_went_on(optimizer, new):
    saved = optimizer.state_dict()  # its entries are the optimizer's own
    stepped(optimizer, 7)
    new.load_state_dict(saved)
    return new


def pickle_after_zeroing(optimizer, new):
    return pickle.loads(pickle.dumps(zero_in_place(optimizer, new)))


@both_forms
@pytest.mark.parametrize(
    "program",
    [
        load_only_the_state,
        copy_the_entries,
        zero_in_place,
        write_new_tensors,
        edit_the_state_dict,
        roll_back,
        load_a_state_dict_that_went_on,
        pickle_after_zeroing,
    ],
)
def test_a_program_does_what_it_does_with_torchs_adam(program, capturable):
    def outcome(kind, **options):
        params = weights()
        old, new = (kind([{"params": [each]} for each in params], rate, eps=0, **options) for rate in (0.01, 0.003))
        optimizer = stepped(program(stepped(old, 20), new), 5)
        params = [group["params"][0] for group in optimizer.param_groups]
        return params, [optimizer.state[each]["step"] for each in params]

    torch.testing.assert_close(outcome(Adam, capturable=capturable), outcome(torch.optim.Adam), rtol=1e-4, atol=0)


def test_a_step_that_the_user_holds_goes_on_counting_when_entries_come():
    first, late = weights()
    optimizer = stepped(Adam([first]), 2)
    held = optimizer.state[first]["step"]
    optimizer.add_param_group({"params": [late]})
    stepped(optimizer, 1)
    assert held == optimizer.state[late]["step"] == optimizer.param_groups[1]["step"] == 3


@both_forms
@pytest.mark.parametrize("edit", [lambda entry: entry["step"].zero_(), lambda entry: entry.update(step=9)])
def test_a_step_that_was_edited_in_some_entries_raises_and_changes_nothing(edit, capturable):
    params = weights()
    optimizer = stepped(Adam(params, capturable=capturable), 5)
    saved, before = copy.deepcopy((optimizer.state_dict(), params))
    edit(optimizer.state[params[1]])
    for call in optimizer.step, optimizer.state_dict, optimizer.export_state:
        with pytest.raises(ValueError, match="Write the same step to every entry"):
            call()
    torch.testing.assert_close(params, before, rtol=0, atol=0)
    optimizer.load_state_dict(saved)
    edit(saved["state"][0])
    with pytest.raises(ValueError, match="Write the same step to every entry"):
        optimizer.load_state_dict(saved)
    assert stepped(optimizer, 1).export_state().step == 6


@pytest.mark.parametrize("step", [-1, 2.5, float("nan")])
def test_a_step_that_is_no_count_is_refused(step):
    optimizer = stepped(Adam(weights(1)), 1)
    next(iter(optimizer.state.values()))["step"] = step
    with pytest.raises(ValueError, match="whole number"):
        optimizer.step()


def test_new_and_emptied_entries_join_the_clock():
    params = weights(4)
    optimizer = stepped(Adam(params), 5)
    del optimizer.state[params[0]]
    optimizer.state[params[1]].clear()
    optimizer.add_param_group({"params": (added := weights(1))})
    optimizer.state[added[0]] = {key: torch.zeros_like(each) for key, each in optimizer.state[params[2]].items()}
    stepped(optimizer, 1)
    assert [optimizer.state[each]["step"] for each in params + added] == [6] * 5


def test_unequal_steps_of_torchs_load_at_the_largest():
    params = weights()
    stock = stepped(torch.optim.Adam(params), 3)
    params[0].grad = None
    stock.step()
    whole, only_the_state = Adam(params), Adam(params)
    whole.load_state_dict(stock.state_dict())
    load_only_the_state(stock, only_the_state)
    for optimizer in whole, only_the_state:
        assert [entry["step"] for entry in optimizer.state.values()] == [4, 4]


@both_forms
@pytest.mark.parametrize("count", [7, 2**24 + 1, None])
def test_powers_that_do_not_follow_from_the_count_keep_their_bits(count, capturable):
    w, expected = torch.ones(3), torch.ones(3).numpy()
    w.grad = torch.tensor([1.0, -2.0, 3.0])
    moments = {"0": w.grad.abs().numpy()}
    state = AdamState(m=moments, v=moments, beta1_power=0.5, beta2_power=0.25, step=count)
    optimizer, reference = Adam([w], capturable=capturable), tfadam.Adam([expected])
    optimizer.import_state(state)
    reference.import_state(state)
    for _ in range(3):
        optimizer.state[w] = copy.deepcopy(optimizer.state[w])
        optimizer.step()
        reference.step([w.grad.numpy()])
        torch.save(optimizer.state_dict(), file := io.BytesIO())
        optimizer = Adam([w], capturable=capturable)
        optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert_same_bits(w, expected)
    assert optimizer.export_state().step == (count and count + 3)


def test_the_entries_of_an_old_state_dict_are_refused_without_their_groups():
    params = [torch.ones(1), torch.ones(2)]
    old, optimizer = torch.load(ROOT / "tests/fixtures/torch-format-2.pt", weights_only=True), Adam(params)
    with pytest.raises(ValueError, match="moments but no count"):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": old["state"]})


def test_format_3_state_dict_still_opens():
    """The fixture is `stepped(Adam(weights()), 3).state_dict()`."""
    optimizer = Adam(weights())
    optimizer.load_state_dict(torch.load(ROOT / "tests/fixtures/torch-format-3.pt", weights_only=True))
    expected = stepped(Adam(weights()), 3).state_dict()["state"]
    torch.testing.assert_close(optimizer.state_dict()["state"], expected, rtol=0, atol=0)


@both_forms
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_distributed_checkpoint_without_steps_still_opens(capturable, tmp_path):
    model = torch.nn.Linear(2, 1)
    saved = get_optimizer_state_dict(model, stepped(Adam(model.parameters(), capturable=capturable), 3))
    saved["param_groups"][0]["tfadam_format"] = 2
    saved["state"] = {
        name: {key: entry[key] for key in entry.keys() - {"step"}} for name, entry in saved["state"].items()
    }
    distributed.save(saved, checkpoint_id=tmp_path)
    model.zero_grad()
    optimizer = Adam(model.parameters(), capturable=capturable)
    distributed.load(loaded := get_optimizer_state_dict(model, optimizer), checkpoint_id=tmp_path)
    set_optimizer_state_dict(model, optimizer, loaded)
    assert optimizer.state[model.weight]["step"] == 3


def test_a_graph_on_a_device_follows_a_zeroed_state_by_tensor_operations():
    (group,) = stepped(Adam(weights(), capturable=True), 3).param_groups
    storage = _counts._OnADevice(2, torch.device("cpu"))
    storage.showing(group["step"], steps_ahead=0)()
    storage.capture_edits([group])
    assert (group["step"], storage.steps, storage.is_untouched()) == (3, [3, 3], True)
    for step in storage.steps:
        step.zero_()
    storage.capture_edits([group])
    assert (group["step"], group["beta2_power"], storage.is_untouched()) == (0, torch.tensor(0.999), False)


@both_forms
@pytest.mark.parametrize("compiles_the_scheduler", [False, True])
def test_a_compiled_step_is_seen_by_the_scheduler(capturable, compiles_the_scheduler):
    torch._dynamo.reset()
    for _ in range(2):
        (w,) = weights(1)
        w.grad = torch.ones_like(w)
        optimizer = Adam([w], torch.tensor(0.01), capturable=capturable)
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if compiles_the_scheduler:
                torch.compile(lambda o, s: (o.step(), s.step()), backend="eager")(optimizer, scheduler)
            else:
                torch.compile(lambda o: o.step(), backend="eager", fullgraph=capturable)(optimizer)
                scheduler.step()
        assert not [each for each in caught if "before `optimizer.step()`" in str(each.message)]
        assert optimizer.state[w]["step"] == 1


def test_a_compiled_step_follows_a_zeroed_state():
    torch._dynamo.reset()
    (w,) = weights(1)
    optimizer = stepped(Adam([w], 0.5, capturable=True), 3)
    step = torch.compile(optimizer.step, fullgraph=True, backend="aot_eager")
    step()
    zero_in_place(optimizer, None)
    before = w.detach().clone()
    step()
    torch.testing.assert_close(before - w, torch.full_like(w, 0.5), rtol=1e-4, atol=0)
