"""Costs that should stay flat, peak memory, and the time to the first step."""

import os
import statistics
import subprocess
import sys
import tempfile

import numpy as np
import torch
from harness import SHAPES, Row, arrays, compare, in_turns
from suites.torch_steps import Adam, parameters

import tfadam

FIRST_STEP = """
import time
start = time.perf_counter()
import numpy, tfadam
tfadam.Adam([numpy.ones(9, "f")]).step([numpy.ones(9, "f")])
print(time.perf_counter() - start)
"""
PEAK_MEMORY = """
import re, pathlib, harness
from suites.torch_steps import Adam, parameters
status = lambda name: 1024 * int(re.search(name + r":\\s+(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
Adam(parameters([(9,)]), global_clipnorm=1.0).step()
params = parameters(harness.SHAPES["GPT-2"])
pathlib.Path("/proc/self/clear_refs").write_text("5")
before, optimizer = status("VmRSS"), Adam(params, global_clipnorm=1.0)
for _ in range(3):
    optimizer.step()
print(status("VmHWM") - before)
"""


def measured(code, **environment):
    here = os.path.dirname(os.path.dirname(__file__))
    return float(subprocess.check_output([sys.executable, "-c", code], env=os.environ | environment, cwd=here))


def rows():
    for work, peer, many, few in (
        ("124M parameters", "10 times itself on 12.4M", [(1_240_000,)] * 100, [(1_240_000,)] * 10),
        ("5,000 tensors", "10 times itself on 500", [(1024,)] * 5000, [(1024,)] * 500),
    ):
        seconds = in_turns({"many": Adam(parameters(many)).step, "few": Adam(parameters(few)).step})
        yield Row("torch", work, peer, seconds["many"], 10 * seconds["few"], is_like_for_like=False)

    many = [(1024,)] * 5000
    fused = {"fused Adam": torch.optim.Adam(parameters(many), fused=True).step}
    yield from compare("torch", "5,000 tensors", Adam(parameters(many)).step, fused)

    (ordinary,), zeros = arrays([(1_000_000,)]), np.zeros(1_000_000, np.float32)
    fading, steady = tfadam.Adam([ordinary.copy()]), tfadam.Adam([ordinary.copy()])
    for step in range(2000):
        fading.step([zeros if step else ordinary])
    peers = {"itself on ordinary gradients": lambda: steady.step([ordinary])}
    yield from compare(
        "NumPy", "after 2,000 zero gradients", lambda: fading.step([zeros]), peers, is_like_for_like=False
    )

    moments = 8 * sum(np.prod(shape).item() for shape in SHAPES["GPT-2"])
    yield Row(
        "torch",
        "GPT-2, peak memory added",
        "the moments and 5%",
        measured(PEAK_MEMORY),
        1.05 * moments,
        floor=1,
        unit="B",
    )
    with tempfile.TemporaryDirectory() as cache:
        cold, *warm = (measured(FIRST_STEP, NUMBA_CACHE_DIR=cache) for _ in range(6))
    yield Row(
        "NumPy",
        "import to first step, warm",
        "the aim of 1.5 s",
        statistics.median(warm),
        1.5,
        floor=1,
        is_like_for_like=False,
    )
    yield Row(
        "NumPy", "import to first step, cold", "the same, warm", cold, statistics.median(warm), is_like_for_like=False
    )
