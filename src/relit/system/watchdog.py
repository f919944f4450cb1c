"""A deadline that holds even when a thread is stuck in C with the GIL, because the kernel enforces it."""

from __future__ import annotations

import contextlib
import ctypes
import signal
import struct
import time
from collections.abc import Iterator

_SIGEV_SIGNAL = 0


class Watchdog:
    """It aborts the process, so faulthandler leaves the stacks. Without POSIX timers it does nothing."""

    def __init__(self) -> None:
        self._timer = ctypes.c_void_p()
        self._set = None
        event = struct.pack("Pii", 0, signal.SIGABRT, _SIGEV_SIGNAL).ljust(64, b"\0")
        # Before glibc 2.34 the timers are in a library of their own.
        for name in (None, "librt.so.1"):
            with contextlib.suppress(OSError, AttributeError):
                library = ctypes.PyDLL(name)
                if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(self._timer)) == 0:
                    self._set = library.timer_settime
                    return

    @contextlib.contextmanager
    def within(self, seconds: int) -> Iterator[None]:
        self._ring_after(seconds)
        try:
            yield
        finally:
            self._ring_after(0)

    def _ring_after(self, seconds: int) -> None:
        if self._set:
            self._set(self._timer, 0, struct.pack("llll", 0, 0, seconds, 0), None)
