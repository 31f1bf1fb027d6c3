"""`tfadam.torch.restore`."""

import copy
import re
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
import torch
from support import ROOT, assert_same_bits, python
from torch import nn
from torch.nn.utils import prune

import tfadam.torch
from tfadam import AdamState, checkpoint

random = np.random.default_rng(0)


def stored(path, **shapes):
    weights = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    state = AdamState({k: 2 * w for k, w in weights.items()}, {k: w * w for k, w in weights.items()}, 0.5, 0.25)
    checkpoint.write(path / "ck", weights | {"global_step": np.int64(1)}, state)
    return checkpoint.read(path / "ck")


@pytest.mark.parametrize(
    ("module", "shape", "operation"),
    [
        (nn.Linear(3, 3, False), (3, 3), lambda x, w: x @ w),
        (nn.Conv1d(3, 3, 3, bias=False), (3, 3, 3), lambda x, w: tf.nn.conv1d(x, w, 1, "VALID")),
        (nn.Conv2d(3, 3, 3, bias=False), (3, 3, 3, 3), lambda x, w: tf.nn.conv2d(x, w, 1, "VALID")),
        (nn.Conv3d(3, 3, 3, bias=False), (3,) * 5, lambda x, w: tf.nn.conv3d(x, w, [1] * 5, "VALID")),
        (
            nn.Conv2d(3, 6, 3, groups=3, bias=False),
            (3, 3, 3, 2),
            lambda x, w: tf.nn.depthwise_conv2d(x, w, [1] * 4, "VALID"),
        ),
        (
            nn.ConvTranspose2d(3, 3, 3, bias=False),
            (3,) * 4,
            lambda x, w: tf.nn.conv2d_transpose(x, w, (4, 6, 6, 3), 1, "VALID"),
        ),
    ],
)
def test_modules_compute_what_tensorflow_does_and_moments_follow(module, shape, operation, tmp_path):
    ck, optimizer = stored(tmp_path, kernel=shape), tfadam.torch.Adam(module.parameters())
    tfadam.torch.restore(module, optimizer, ck, lambda key: key.replace("kernel", "weight"))
    x = random.standard_normal((4,) * (len(shape) - 1) + (3,), np.float32)
    ours = module(torch.tensor(x).movedim(-1, 1)).movedim(1, -1).detach()
    np.testing.assert_allclose(ours, operation(x, ck.weights["kernel"]), atol=1e-4)
    state, w = optimizer.export_state(), module.weight.detach()
    assert_same_bits(state.m["0"], 2 * w)
    assert_same_bits(state.v["0"], w * w)
    assert state.beta2_power == 0.25


def test_square_embeddings_stay_and_layouts_override(tmp_path):
    model = nn.ModuleDict(
        {"a": nn.Embedding(3, 3), "b": nn.Linear(3, 3, False), "c": nn.Embedding(3, 3), "new": nn.LayerNorm(3)}
    )
    ck, optimizer = stored(tmp_path, a=(3, 3), b=(3, 3), c=(3, 3)), tfadam.torch.Adam(model.named_parameters())
    layouts = {"b": None, "c.weight": lambda array: array[::-1]}
    tfadam.torch.restore(model, optimizer, ck, lambda key: f"{key}.weight", layouts=layouts, strict=False)
    for name, expected in ("a", ck.weights["a"]), ("b", ck.weights["b"]), ("c", ck.weights["c"][::-1]):
        assert_same_bits(model[name].weight.detach(), expected)
        assert_same_bits(optimizer.export_state().m[f"{name}.weight"], 2 * expected)
    assert not optimizer.export_state().v["new.bias"].any()


def test_every_problem_is_listed_before_anything_changes(tmp_path):
    model = nn.ModuleDict({"fc": nn.Linear(2, 3), "norm": nn.BatchNorm1d(3), "pair": nn.Bilinear(2, 2, 2, False)})
    ck = stored(tmp_path, kernel=(3, 2), bias=(3,), forgotten=(1,), stray=(1,), cube=(2, 2, 2))
    optimizer, before = tfadam.torch.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    names = {
        "kernel": "fc.weight",
        "bias": "fc.bias",
        "typo": "norm.bias",
        "stray": "nowhere",
        "cube": "pair.weight",
    }
    with pytest.raises(ValueError, match="Nothing was changed") as caught:
        tfadam.torch.restore(model, optimizer, ck, names)
    for part in "no 'typo'", "no 'nowhere'", "'forgotten'", "'norm.running_var'", "shape (2, 3)", "Bilinear packs":
        assert part in str(caught.value)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state


def test_the_resume_example():
    printed = python(ROOT / "examples" / "resume_in_torch.py")
    assert float(re.search(r"tfadam: (\S+)", printed)[1]) < 1e-5
    assert float(re.search(r"weights only: (\S+)", printed)[1]) > 1e-3


@pytest.mark.parametrize(
    "wrap",
    [
        nn.utils.spectral_norm,
        nn.utils.parametrizations.spectral_norm,
        lambda linear: prune.identity(linear, "weight"),
        lambda linear: torch.compile(linear),
        nn.DataParallel,
    ],
)
def test_wrapped_and_parametrized_modules_get_the_layout_of_what_is_inside(wrap, tmp_path):
    ck = stored(tmp_path, kernel=(3, 3))
    restored, resumed = wrap(nn.Linear(3, 3, False)), torch.compile(nn.Sequential(wrap(nn.Linear(3, 3, False))))
    ((name, _),) = restored.named_parameters()
    optimizer = tfadam.torch.Adam(restored.parameters())
    tfadam.torch.restore(restored, optimizer, ck, {"kernel": name.removeprefix("module.").removeprefix("_orig_mod.")})
    tfadam.torch.resume(resumed, ck, lr=0.1, eps=1e-8, betas=(0.5, 0.25), example=torch.ones(1, 3), accept="unchecked")
    for model in restored, resumed:
        assert_same_bits(next(model.parameters()).detach(), ck.weights["kernel"].T)


def test_accelerates_wrapper(tmp_path):
    from accelerate import Accelerator

    model = nn.Linear(3, 3, False)
    adam = tfadam.torch.Adam(model.parameters())
    model, wrapper = Accelerator(cpu=True).prepare(model, adam)
    tfadam.torch.restore(model, wrapper, stored(tmp_path, kernel=(3, 3)), {"kernel": "weight"})
    assert adam.export_state().beta2_power == 0.25


def test_recurrent_layers_and_attention_by_name(tmp_path):
    shapes = {"lstm/kernel": (2, 8), "lstm/recurrent_kernel": (2, 8), "lstm/bias": (8,)}
    shapes |= {f"mha/{part}/kernel": (2, 1, 2) for part in ("value", "query", "key")}
    ck = stored(tmp_path, **shapes)
    model = nn.ModuleDict({"lstm": nn.LSTM(2, 2), "mha": nn.MultiheadAttention(2, 1, bias=False)})
    names = dict(
        zip(shapes, ["lstm.weight_ih_l0", "lstm.weight_hh_l0", "lstm.bias_ih_l0", *["mha.in_proj_weight"] * 3])
    )
    tfadam.torch.restore(model, None, ck, names, strict=False)
    packed = np.concatenate([ck.weights[f"mha/{part}/kernel"][:, 0].T for part in ("query", "key", "value")])
    assert_same_bits(model["mha"].in_proj_weight.detach(), packed)
    assert_same_bits(model["lstm"].weight_hh_l0.detach(), ck.weights["lstm/recurrent_kernel"].T)
    assert (model["lstm"].bias_hh_l0.any(), model["lstm"].bias_hh_l0.requires_grad) == (False, False)


def test_resume_holds_one_tensor_at_a_time(tmp_path):
    ck = stored(tmp_path, **{f"dense_{number}/kernel": (1000, 1000) for number in range(4)})
    model = nn.Sequential(*(nn.Linear(1000, 1000, False) for _ in range(4)))
    tracemalloc.start()
    tfadam.torch.resume(model, ck, lr=0.1, eps=1e-8, betas=(0.5, 0.25), accept=["order", "unchecked"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4e6 + 2.5e6  # and the chunks that are being read
