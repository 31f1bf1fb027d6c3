"""What checking a port costs: the time of `match`, and the memory that it allocates in NumPy.

Usage: python benchmarks/proof.py
"""

import statistics
import tempfile
import time
import tracemalloc
from pathlib import Path

import keras
import torch
from torch import nn

import tfadam

REPEATS = 3
# Expansion, channels, blocks and stride, from table 2 of Sandler et al., 2018.
MOBILENET_STAGES = [
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
]


def convolution(inputs, outputs, size=1, stride=1, groups=1, activates=True):
    return nn.Sequential(
        nn.ZeroPad2d((0, 1, 0, 1) if stride == 2 else size // 2),
        nn.Conv2d(inputs, outputs, size, stride, groups=groups, bias=False),
        nn.BatchNorm2d(outputs, eps=1e-3, momentum=0.001),
        nn.ReLU6() if activates else nn.Identity(),
    )


class InvertedResidual(nn.Module):
    def __init__(self, inputs, outputs, expansion, stride):
        super().__init__()
        wide = inputs * expansion
        self.adds_its_input = stride == 1 and inputs == outputs
        self.body = nn.Sequential(
            convolution(inputs, wide) if expansion > 1 else nn.Identity(),
            convolution(wide, wide, 3, stride, groups=wide),
            convolution(wide, outputs, activates=False),
        )

    def forward(self, x):
        return x + self.body(x) if self.adds_its_input else self.body(x)


def mobilenet():
    blocks, width = [convolution(3, 32, 3, 2)], 32
    for expansion, channels, count, stride in MOBILENET_STAGES:
        for number in range(count):
            blocks.append(InvertedResidual(width, channels, expansion, 1 if number else stride))
            width = channels
    head = convolution(width, 1280), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000)
    return keras.applications.MobileNetV2(weights=None), nn.Sequential(*blocks, *head), torch.zeros(1, 3, 224, 224)


def stack(depth):
    def block():
        return [keras.layers.Conv2D(32, 3, padding="same"), keras.layers.BatchNormalization(), keras.layers.ReLU()]

    def block_in_torch():
        return nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32, 1e-3, 0.01), nn.ReLU())

    source = keras.Sequential([keras.Input((32, 32, 32)), *(layer for _ in range(depth) for layer in block())])
    return source, nn.Sequential(*(block_in_torch() for _ in range(depth))), torch.zeros(1, 32, 32, 32)


def measure(name, source, port, example):
    with tempfile.TemporaryDirectory() as folder:
        source.save(path := Path(folder, "model.keras"))
        seconds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            table = tfadam.torch.match(port, path, example=example, lr=0.1)
            seconds.append(time.perf_counter() - start)
        assert not table.open_points, table.open_points
        assert {row.evidence for row in table} == {"outputs agree"}
        tracemalloc.start()
        tfadam.torch.match(port, path, example=example, lr=0.1)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    print(f"| {name} | {statistics.median(seconds):.1f} s | {peak / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    print("| Model | Time | Memory |\n|---|--:|--:|")
    measure("MobileNetV2 at 224 pixels", *mobilenet())
    for depth in 20, 60, 200:
        measure(f"{depth} convolutions with batch norms", *stack(depth))
