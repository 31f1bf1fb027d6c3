"""Running a kernel on several threads.

Kernels claim their work chunk by chunk, so it does not matter how many helpers start, or when.
"""

import contextlib
import ctypes
import functools
import operator
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_chosen_count: int | None = None


def set_num_threads(count: int | None) -> None:
    """Sets how many threads `tfadam.Adam` uses on large work; None restores the default.

    Results never depend on it. `tfadam.torch.Adam` follows `torch.get_num_threads()` instead.
    """
    global _chosen_count
    if count is not None and operator.index(count) < 1:
        raise ValueError(f"the number of threads is {count}, but must be 1 or more, or None.")
    _chosen_count = count


def get_num_threads() -> int:
    """Returns the number that was set; else the CPUs this process may use, capped by OMP_NUM_THREADS."""
    if _chosen_count is not None:
        return _chosen_count
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else (os.cpu_count() or 1)
    cap, _, _nested_levels = os.environ.get("OMP_NUM_THREADS", "").partition(",")
    if cap.strip().isdecimal() and int(cap) > 0:
        return min(cpus, int(cap))
    return cpus


class ThreadPool:
    """The calling thread, and helpers from a standard pool.

    Numba's own threading layers will not do: OpenMP kills a forked child, and workqueue aborts on concurrent calls.
    """

    elements_per_thread = 1 << 17  # less work than this takes no longer than waking a thread

    def size(self) -> int:
        return get_num_threads()

    def threads_for(self, elements: int) -> int:
        worthwhile = elements // self.elements_per_thread
        return min(worthwhile, self.size()) if worthwhile > 1 else 1

    def native_call(
        self, kernel: Callable[[ctypes.c_void_p], None], job: ctypes.c_void_p
    ) -> Callable[[], object] | None:
        """Returns a call that runs the kernel on all threads and no Python code, if this pool has one."""
        return None

    def run(self, kernel: Callable[[ctypes.c_void_p], None], job: ctypes.c_void_p, threads: int) -> None:
        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # once the main thread has ended, executors refuse work
                for _ in range(threads - 1):
                    helpers.append(_executor(os.getpid()).submit(kernel, job))
            kernel(job)
        finally:
            started = [helper for helper in helpers if not helper.cancel()]
            wait(started)


@functools.cache
def _executor(process_id: int) -> ThreadPoolExecutor:
    """Returns this process's executor. A forked child inherits none of its parent's threads."""
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="tfadam")
