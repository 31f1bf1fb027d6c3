"""What checking a port costs: `load_weights` checks inference, and `match` training too. They take turns.

The memory is what `match` allocates in NumPy.

Usage: python benchmarks/proof.py
"""

import functools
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


def text():
    layers = keras.layers
    memory = layers.Bidirectional(layers.LSTM(128))
    body = layers.Embedding(20_000, 128), layers.SpatialDropout1D(0.2), memory, layers.Dropout(0.5), layers.Dense(1)
    return keras.Sequential([keras.Input((200,), dtype="int32"), *body]), Text(), torch.ones(1, 200, dtype=torch.long)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(20_000, 128), nn.Linear(256, 1)
        self.memory = nn.LSTM(128, 128, batch_first=True, bidirectional=True)

    def forward(self, ids):
        _, (last, _) = self.memory(nn.functional.dropout1d(self.table(ids).mT, 0.2, self.training).mT)
        return self.head(nn.functional.dropout(torch.cat([*last], 1), 0.5, self.training))


def seconds_of(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def measure(name, source, port, example):
    with tempfile.TemporaryDirectory() as folder:
        source.save(path := Path(folder, "model.keras"))
        all_checks = functools.partial(tfadam.torch.match, port, path, example=example, lr=0.1)
        inference = functools.partial(tfadam.torch.load_weights, port, path, example=example)
        turns = [(seconds_of(inference), seconds_of(all_checks)) for _ in range(REPEATS)]
        tracemalloc.start()
        table = all_checks()
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert not table.open_points, table.open_points
    assert {row.evidence for row in table if row.source} == {"outputs agree"}
    alone, together = map(statistics.median, zip(*turns))
    print(f"| {name} | {alone:.1f} s | {together:.1f} s | {together / alone:.2f} | {peak / 1e6:.0f} MB |", flush=True)


if __name__ == "__main__":
    print("| Model | Inference alone | All checks | Ratio | Memory |\n|---|--:|--:|--:|--:|")
    measure("MobileNetV2 at 224 pixels", *mobilenet())
    measure("A bidirectional LSTM on 200 words", *text())
    for depth in 20, 60, 200:
        measure(f"{depth} convolutions with batch norms", *stack(depth))
