"""What every program with warm ranks does, in the same order."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol

from benchmarks import workload
from benchmarks.journal import Sample
from benchmarks.workload import FAULTS

DEADLINE_S = 120.0
SECONDS_FOR_A_MEASURE = 1.0
WARM_UP_CALLS = 100


class Train(Protocol):
    def __call__(self, sample: Sample, fault: str | None = None) -> str | None:
        """Run the workload on all ranks, and name the fault that ended it, if one did."""


def arguments() -> tuple[str, int]:
    journal, ranks = sys.argv[1:]
    return journal, int(ranks)


def measure(journal: str, train: Train, empty_call: Callable[[], object]) -> None:
    def expect(sample: Sample, fault: str | None) -> None:
        if (seen := train(sample, fault)) != fault:
            raise RuntimeError(f"{sample} should have ended with the fault {fault}, not {seen}")

    expect(Sample(journal, "start"), None)
    _measure_empty_call(journal, empty_call)
    Sample(journal, "idle_memory").record(_memory_bytes())
    for sample in _samples(journal, "warm_call", at_most=10):
        sample.begin()
        expect(sample, None)
    for fault in FAULTS:
        for sample in _samples(journal, fault, at_most=10):
            expect(sample, fault)
            expect(sample, None)


def measure_arrays(journal: str, send: Callable[[Any], object], fetch: Callable[[], Any]) -> None:
    """`send` gives an array to every rank, and `fetch` gets one from one rank."""
    array = workload.give()
    for measure, action in (("argument", lambda: send(array)), ("result", lambda: workload.take(fetch()))):
        for _ in range(3):
            action()
        for sample in _samples(journal, measure, at_most=10):
            began = time.perf_counter()
            action()
            sample.record(time.perf_counter() - began)


def _memory_bytes() -> int:
    """The proportional set size of the driver and all that it started, which the harness has adopted."""
    import psutil

    total = 0
    for process in psutil.Process().parent().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def _measure_empty_call(journal: str, call: Callable[[], object]) -> None:
    for _ in range(WARM_UP_CALLS):
        call()
    timings = []
    for sample in _samples(journal, "empty_call", at_most=300):
        began = time.perf_counter()
        call()
        timings.append((sample, time.perf_counter() - began))
    for sample, seconds in timings:
        sample.record(seconds)


def _samples(journal: str, measure: str, at_most: int) -> Iterator[Sample]:
    """As many as fit in the measure's time, and at least one."""
    stop = time.monotonic() + SECONDS_FOR_A_MEASURE
    for number in range(at_most):
        yield Sample(journal, measure, number)
        if time.monotonic() > stop:
            return
