"""`tfadam.torch.restore`."""

import copy
import re

import numpy as np
import pytest
import tensorflow as tf
import torch
from support import ROOT, assert_same_bits, python
from torch import nn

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
    assert float(re.search(r"with the state: (\S+)", printed)[1]) < 1e-5
    assert float(re.search(r"fresh optimizer: (\S+)", printed)[1]) > 1e-3
