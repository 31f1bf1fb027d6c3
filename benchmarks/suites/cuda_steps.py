"""The Triton kernel against fused Adam and a device copy. It yields nothing without a GPU."""

import math

import torch
from harness import SHAPES, compare
from suites.torch_steps import Adam, parameters


def finished(step):
    return lambda: (step(), torch.cuda.synchronize())


def rows():
    for work, shapes in SHAPES.items() if torch.cuda.is_available() else ():
        source = torch.ones(14 * sum(map(math.prod, shapes)), dtype=torch.uint8, device="cuda")  # read and written: 28
        peers = {
            "fused Adam": finished(torch.optim.Adam(parameters(shapes, "cuda"), fused=True).step),
            "device copy": finished(lambda source=source, target=torch.empty_like(source): target.copy_(source)),  # noqa: B008
        }
        floors = {"fused Adam": 1, "device copy": 0.85 if work == "GPT-2" else None}
        yield from compare(
            "torch, Triton", work, finished(Adam(parameters(shapes, "cuda"), fused=True).step), peers, floors
        )
        yield from compare("torch, CUDA ops", work, finished(Adam(parameters(shapes, "cuda")).step), peers)
