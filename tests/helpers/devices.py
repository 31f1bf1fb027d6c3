"""A stand-in for torch's fused Adam kernel on an accelerator, and what the real one and the stand-in are held to."""

import math

import numpy as np
import scenarios
import torch

from tfadam._cli.verify.machine import bias_of_rounded_betas
from tfadam._support.ulp import ROUNDING


def fused_adam(weights, gradients, ms, vs, vhats, steps, *, lr, beta1, beta2, weight_decay, eps, amsgrad, maximize):
    """The checks and the arithmetic of the CUDA kernel, on CPU tensors. A test on a GPU compares the two."""
    columns = [weights, gradients, ms, vs, *([vhats] if amsgrad else [])]
    dtype = weights[0].dtype
    for w, *others in zip(*columns, strict=True):
        for tensor in w, *others:
            if tensor.dtype != dtype or not is_dense(tensor) or strides(tensor) != strides(w):
                raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    assert weight_decay == 0 and len(steps) == len(weights)
    assert not torch.is_tensor(lr) or lr.dtype == torch.float32
    lr, beta1, beta2, eps = (torch.as_tensor(scalar, dtype=dtype) for scalar in (lr, beta1, beta2, eps))
    for step, w, g, m, v, *vhat in zip(steps, *columns):
        g = -g if maximize else g
        m.copy_(fma(beta1, m, fma(-beta1, g, g)))
        v.copy_(fma(beta2, v, fma(-beta2, g * g, g * g)))
        if amsgrad:
            v = vhat[0].copy_(torch.maximum(vhat[0], v))
        w -= lr / (1 - beta1**step) * m / (sqrt(v) / sqrt(1 - beta2**step) + eps)


def fma(a, b, c):
    wide = [tensor.detach().numpy().astype(np.longdouble) for tensor in (a, b, c)]
    return torch.as_tensor(np.asarray(wide[0] * wide[1] + wide[2], c.detach().numpy().dtype))


def sqrt(tensor):
    return torch.as_tensor(np.sqrt(tensor.numpy()))  # torch's root on the CPU is not correctly rounded


def strides(tensor):
    return [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape) if size != 1]


def is_dense(tensor):
    filled = 1
    for stride, size in sorted(strides(tensor)):
        if stride != filled:
            return False
        filled *= size
    return True


def keeps_subnormals_harmless(facts):
    """With no epsilon, subnormal moments decide the step, and only the Triton kernel flushes them on a device."""
    return facts.get("epsilon") != 0 or facts["variant"] != "tf1"


SCENARIOS = [
    name
    for name in scenarios.SCENARIOS
    if keeps_subnormals_harmless(scenarios.facts(name)) and not scenarios.is_lazy_in_vain(scenarios.facts(name))
]


def check(name, outcome, rounds_betas):
    """w, m, v and vhat against the oracle, each in ULP of its largest element in any variable."""
    problem, expected = scenarios.load(name)
    # The manual's bound is for 40 steps, and roundings add up as a random walk.
    tolerance = ROUNDING * math.sqrt(max(len(problem.gradients) / 40, 1))
    if rounds_betas:
        tolerance += bias_of_rounded_betas(problem)
    ours, theirs = outcome.arrays(), expected.arrays()
    for slot in {key.partition("[")[0] for key in theirs}:
        keys = [key for key in theirs if key.partition("[")[0] == slot]
        actual, wanted = (np.concatenate([arrays[key].ravel() for key in keys]) for arrays in (ours, theirs))
        assert np.abs(actual - wanted).max() <= tolerance * np.spacing(np.abs(wanted).max()), slot
