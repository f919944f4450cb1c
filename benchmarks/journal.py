"""The file of timestamps that a program's processes share, and the samples that it holds.

A sample is named by its measure and a number. It runs from its one `begin` to the latest `step` of all
ranks. time.monotonic() is one clock for all the processes of a machine.
"""

from __future__ import annotations

import json
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path


class IncompleteSample(Exception):
    """A fault did not fire exactly once, or some rank did not complete exactly one step after it."""


@dataclass(frozen=True)
class Sample:
    journal: str
    measure: str
    number: int = 0

    def begin(self) -> None:
        self._append(event="begin", at=time.monotonic())

    def step_completed(self, rank: int) -> None:
        self._append(event="step", at=time.monotonic(), rank=rank)

    def record(self, seconds: float) -> None:
        """A whole sample, for a measure that one process can time alone."""
        self._append(event="timed", seconds=seconds)

    def _append(self, **fields: object) -> None:
        # One unbuffered append: lines never mix, and a SIGKILL straight afterwards loses nothing.
        line = json.dumps({"measure": self.measure, "number": self.number, **fields}) + "\n"
        with open(self.journal, "ab", buffering=0) as file:
            file.write(line.encode())


def read(journal: Path, ranks: int) -> dict[str, list[float]]:
    """The seconds that each sample took, by measure."""
    seconds: dict[str, list[float]] = defaultdict(list)
    spans = defaultdict(list)
    for entry in map(json.loads, journal.read_text().splitlines()):
        if entry["event"] == "timed":
            seconds[entry["measure"]].append(entry["seconds"])
        else:
            spans[entry["measure"], entry["number"]].append(entry)
    for (measure, number), entries in spans.items():
        begins = [entry["at"] for entry in entries if entry["event"] == "begin"]
        steps = [entry for entry in entries if entry["event"] == "step"]
        stepped = sorted(step["rank"] for step in steps)
        if len(begins) != 1 or stepped != list(range(ranks)):
            raise IncompleteSample(
                f"{measure} sample {number} began {len(begins)} times, and of {ranks} ranks "
                f"these completed a step: {stepped}"
            )
        seconds[measure].append(max(step["at"] for step in steps) - begins[0])
    return dict(seconds)
