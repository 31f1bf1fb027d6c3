"""The three paths on CUDA against fused Adam and a device copy. It yields nothing without a GPU."""

import math

import torch
from harness import SHAPES, compare
from suites.torch_steps import Adam, parameters


def finished(step):
    def run():
        step()
        torch.cuda.synchronize()

    return run


def device_copy(shapes):
    source = torch.ones(14 * sum(map(math.prod, shapes)), dtype=torch.uint8, device="cuda")  # read and written: 28
    target = torch.empty_like(source)
    return lambda: target.copy_(source)


def rows():
    if not torch.cuda.is_available():
        return
    for work, shapes in SHAPES.items():
        peers = {
            "fused Adam": finished(torch.optim.Adam(parameters(shapes, "cuda"), fused=True).step),
            "device copy": finished(device_copy(shapes)),
        }
        floors = {"fused Adam": 1, "device copy": 0.85 if work == "GPT-2" else None}
        for path, fused in ("default", None), ("Triton", True), ("fused=False", False):
            ours = finished(Adam(parameters(shapes, "cuda"), fused=fused).step)
            yield from compare(f"torch on CUDA, {path}", work, ours, peers, floors if fused else None)
