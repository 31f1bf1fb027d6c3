"""Making a step count wholly or not at all, whenever a signal arrives, without touching any handler.

Python runs a handler only on the main thread, and only between two instructions of Python code. So the main thread
runs none from a step's first write to its last.
"""

import contextvars
import ctypes
import functools
import operator
import os
import queue
import threading
from collections.abc import Callable, Iterable

NativeCall = Callable[[], object]  # a `functools.partial` of a function that is written in C

_call = operator.methodcaller("__call__")
# Unlike those of `threading`, these locks do not wake for a signal.
_new_lock = ctypes.CFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_release = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(("PyThread_release_lock", ctypes.pythonapi))


def at_once(calls: Iterable[NativeCall]) -> None:
    """Makes the calls in turn from a loop in C. Give a list, since a generator is Python code."""
    list(map(_call, calls))


def aside(work: Callable[[], object]) -> None:
    """Runs Python code on a helper thread, while the main thread waits in C."""
    if threading.current_thread() is not threading.main_thread():
        work()
        return
    try:
        helper = _helper(os.getpid())
    except RuntimeError:  # the interpreter is shutting down, and starts no threads
        work()
        return
    failures: list[BaseException] = []
    task = (functools.partial(contextvars.copy_context().run, work), failures)
    at_once([functools.partial(helper.tasks.put, task), functools.partial(_acquire, helper.is_done, 1)])
    if failures:
        raise failures.pop()


class _Helper:
    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[tuple[Callable[[], object], list[BaseException]]] = queue.SimpleQueue()
        self.is_done = _new_lock()
        _acquire(self.is_done, 1)
        threading.Thread(target=self._serve, name="tfadam-step", daemon=True).start()

    def _serve(self) -> None:
        while True:
            work, failures = self.tasks.get()
            try:
                work()
            except BaseException as failure:
                failures.append(failure)
            del work, failures  # they would keep the step's tensors alive
            _release(self.is_done)


@functools.cache
def _helper(process_id: int) -> _Helper:
    """Returns this process's helper. A forked child inherits none of its parent's threads."""
    return _Helper()
