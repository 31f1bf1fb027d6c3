"""Bytes that a step moves for each parameter on an accelerator, counted on meta tensors."""

import torch
from harness import Row
from traffic import CASES, measure, meta_parameters

from tfadam.torch import Adam

SHAPES = [(1000, 1000)] * 40


def bytes_per_parameter(optimizer):
    return measure(optimizer).bytes / 40e6


def rows():
    fused = 28  # it reads w, m, v and the gradient, and writes the first three
    for case, (options, most) in CASES.items():
        ours = round(bytes_per_parameter(Adam(meta_parameters(SHAPES), **options)), 2)
        yield Row("torch on a device", case, "plain fused Adam", ours, fused, floor=fused / most, unit="B/parameter")
    exact = bytes_per_parameter(Adam(meta_parameters(SHAPES), fused=False))
    foreach = bytes_per_parameter(torch.optim.Adam(meta_parameters(SHAPES), foreach=True))
    yield Row("torch on a device", "plain, fused=False", "foreach Adam", exact, foreach, unit="B/parameter")
