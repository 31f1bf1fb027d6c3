"""Timing in turns, and the workloads that every benchmark shares."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

_BLOCK = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,), (768,), (768,), (768, 3072), (3072,),
          (3072, 768), (768,)]  # fmt: skip
_WIDTHS = [64, 64, 48, 32, 32, 24, 10]

SHAPES = {
    "small network": [shape for a, b in itertools.pairwise(_WIDTHS) for shape in ((a, b), (b,))],
    "500 tensors": [(1024,)] * 500,
    "one tensor of 1M": [(1000, 1000)],
    "GPT-2": [(50257, 768), (1024, 768), *_BLOCK * 12, (768,), (768,)],
}
TABLE = (1_000_000, 64)
BATCH = 4096
MEMORY_LIMIT = "memory limit"


class Row(NamedTuple):
    """One comparison. `floor` is the ratio that the project holds itself to, if there is one."""

    front_end: str
    work: str
    peer: str
    ours: float
    theirs: float
    floor: float | None = None
    unit: str = "s"
    is_like_for_like: bool = True  # whether the peer is another optimizer that does the same work

    @property
    def ratio(self):
        return self.theirs / self.ours


class AfterUntimed(NamedTuple):
    """A step, and what must run before each call of it without being timed."""

    prepare: Callable
    step: Callable


def seconds_of(step):
    if isinstance(step, AfterUntimed):
        step.prepare()
        step = step.step
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def arrays(shapes, seed=0):
    random = np.random.default_rng(seed)
    return [random.random(shape, np.float32) - np.float32(0.5) for shape in shapes]


def batches(rows=TABLE[0], count=16):
    """Sparse gradients with different rows, so that the rows are not in the cache at every step."""
    random = np.random.default_rng(1)
    return [(arrays([(BATCH, TABLE[1])], seed)[0], random.integers(0, rows, BATCH)) for seed in range(count)]


def cycling(step, inputs):
    turns = itertools.cycle(inputs)
    return lambda: step(*next(turns))


def memory_limit(shapes, threads):
    """A loop that only moves Adam's 28 bytes a parameter: it reads four arrays and writes three."""
    import numba

    @numba.njit(nogil=True)
    def move(w, m, v, g):
        for i in range(len(g)):
            x = g[i]
            w[i], m[i], v[i] = w[i] + x, m[i] + x, v[i] + x

    size = sum(map(math.prod, shapes))
    parts = list(zip(*(np.array_split(array, threads) for array in arrays([(size,)] * 4))))
    pool = ThreadPoolExecutor(threads)
    return lambda: list(pool.map(lambda part: move(*part), parts))


def in_turns(steps, rounds=15, turn=0.06):
    """The median seconds of each step function, taking turns so that all meet the same noise."""
    for step in steps.values():
        for _ in range(3):
            seconds_of(step)
    times = {name: [] for name in steps}
    deadline = time.perf_counter() + 10
    for finished in range(rounds):
        if finished >= 5 and time.perf_counter() > deadline:
            break
        for name, step in steps.items():
            time.sleep(0.02)  # the previous contender's threads may still be spinning
            calls = []
            end = time.perf_counter() + turn
            while len(calls) < 2 or time.perf_counter() < end:
                calls.append(seconds_of(step))
            times[name].append(statistics.median(calls))
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def compare(front_end, work, ours, peers, floors=None, is_like_for_like=True, **timing):
    seconds = in_turns({"tfadam": ours, **peers}, **timing)
    floors = floors or {}
    return [
        Row(
            front_end,
            work,
            peer,
            seconds["tfadam"],
            seconds[peer],
            floors.get(peer),
            is_like_for_like=is_like_for_like and peer != MEMORY_LIMIT,
        )
        for peer in peers
    ]
