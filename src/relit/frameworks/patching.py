"""Standing between the user's code and a library, in this process only."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

Function = Callable[..., Any]


def only_here(replacement: Function) -> Callable[[Function], Function]:
    """A decorator that calls `replacement(original, ...)`. A forked child gets the original."""
    pid = os.getpid()

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if os.getpid() != pid:
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        return wrapper

    return wrap


def intercept(owner: object, name: str, replacement: Function) -> None:
    setattr(owner, name, only_here(replacement)(getattr(owner, name)))


@contextlib.contextmanager
def intercepted(owner: object, name: str, replacement: Function) -> Iterator[None]:
    original = vars(owner)[name]
    intercept(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


@contextlib.contextmanager
def sigterm_kept() -> Iterator[None]:
    """Take SIGTERM back from a library that claims it, or a pre-emption would go unnoticed."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
