"""Holding back signals during a step, so that it counts wholly or not at all."""

import _signal  # the public functions convert each handler to an enum, which would take a tenth of a small step
import signal
import threading
from collections.abc import Callable
from types import FrameType

# Ctrl-C, and those by which a cluster or a timer asks a program to stop or to save.
_SIGNALS = [int(getattr(signal, name)) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1") if hasattr(signal, name)]


class Deferred:
    """Inside this context, a signal's Python handler does not run. It runs when the context ends."""

    __slots__ = ("_handlers", "_received")

    def __enter__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self._received: dict[int, FrameType | None] = {}
        if threading.current_thread() is not threading.main_thread():  # only that one runs handlers
            return
        try:
            for number in _SIGNALS:
                handler = _signal.getsignal(number)
                if callable(handler):
                    self._handlers[number] = handler
                    _signal.signal(number, self._received.__setitem__)
        except BaseException:  # from a handler that was still in place
            self.__exit__()
            raise

    def __exit__(self, *failure: object) -> None:
        try:
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
        except BaseException:  # from a handler that is back in place already
            for number, handler in self._handlers.items():
                _signal.signal(number, handler)
            raise
        for number, frame in self._received.items():
            self._handlers[number](number, frame)
