"""Running a kernel on several threads.

Kernels claim their work piece by piece, so it does not matter how many helpers start, or when.
"""

import contextlib
import ctypes
import functools
import operator
import os
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

_chosen: int | None = None


def set_num_threads(count: int | None) -> None:
    """Set how many threads `tfadam.Adam` uses on large work; None restores the default.

    Results never depend on it. `tfadam.torch.Adam` follows `torch.get_num_threads()` instead.
    """
    global _chosen
    if count is not None and operator.index(count) < 1:
        raise ValueError(f"the number of threads is {count}, but must be 1 or more, or None.")
    _chosen = count


def get_num_threads() -> int:
    """The number that was set; else the CPUs this process may use, capped by OMP_NUM_THREADS."""
    if _chosen is not None:
        return _chosen
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cap = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(cpus, int(cap) or cpus) if cap.isdecimal() else cpus


class Team:
    """The calling thread, and helpers from a standard pool.

    Numba's own layers will not do: OpenMP kills a forked child, workqueue aborts on concurrent calls.
    """

    elements_per_thread = 1 << 17  # less work than this takes no longer than waking a thread

    def size(self) -> int:
        return get_num_threads()

    def run(self, kernel: Any, job: ctypes.c_char, threads: int) -> None:
        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # once the main thread has ended, pools refuse work
                for _ in range(threads - 1):
                    helpers.append(_pool(os.getpid()).submit(kernel, ctypes.byref(job)))
            kernel(ctypes.byref(job))
        finally:
            wait([helper for helper in helpers if not helper.cancel()])


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool a process, since a forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tfadam")
