"""Turns samples into tables: each system's figures, and relit's ratios beside their targets."""

from __future__ import annotations

import os
import platform
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import psutil

# Seconds, or bytes, by system and then by measure.
Samples = Mapping[str, Mapping[str, Sequence[float]]]

FASTEST_PEER = "fastest peer"
_NOT_PEERS = ("relit", "floor")
_SCALES = {"s": 1, "ms": 1e3, "µs": 1e6, "MiB": 2**-20}


@dataclass(frozen=True)
class Measure:
    name: str
    title: str
    unit: str
    # How many times faster relit should be than FASTEST_PEER, or than a system named.
    targets: Mapping[str, float]


@dataclass(frozen=True)
class Ratio:
    measure: str
    against: str
    system: str
    times_faster: float
    target: float | None

    @property
    def verdict(self) -> str:
        if self.target is None:
            return ""
        return "met" if self.times_faster >= self.target else "MISSED"


def ratios(measure: Measure, samples: Samples) -> list[Ratio]:
    """relit against the fastest of the peers that ran, and against torchrun."""
    medians = {
        system: statistics.median(taken[measure.name])
        for system, taken in samples.items()
        if taken.get(measure.name)
    }
    peers = [system for system in medians if system not in _NOT_PEERS]
    if "relit" not in medians or not peers:
        return []
    opponents = {FASTEST_PEER: min(peers, key=medians.__getitem__), "torchrun": "torchrun"}
    return [
        Ratio(measure.name, against, system, medians[system] / medians["relit"], measure.targets.get(against))
        for against, system in opponents.items()
        if system in medians
    ]


def machine() -> dict[str, str]:
    """The hardware and versions. Call it before measuring, so that the load is other programs' own."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "processor": next(models, platform.machine()),
        "cores": str(len(os.sched_getaffinity(0))),
        "memory": f"{psutil.virtual_memory().total / 2**30:.0f} GiB",
        "load before the run": f"{os.getloadavg()[0]:.2f}",
        "Linux": platform.release(),
        "Python": platform.python_version(),
        **{package: metadata.version(package) for package in ("torch", "ray", "torchmonarch")},
    }


def as_text(measures: Sequence[Measure], samples: Samples) -> str:
    figures = [["median (quartiles)", *samples]]
    comparisons = [["measure", "against", "relit is, times better", "target", ""]]
    for measure in measures:
        cells = [_summary(taken.get(measure.name, ()), measure.unit) for taken in samples.values()]
        figures.append([f"{measure.title}, {measure.unit}", *cells])
        for ratio in ratios(measure, samples):
            against = f"{ratio.against} ({ratio.system})" if ratio.against == FASTEST_PEER else ratio.system
            target = "" if ratio.target is None else f"{ratio.target:.2f}"
            comparisons.append([measure.title, against, f"{ratio.times_faster:.2f}", target, ratio.verdict])
    return "\n\n".join(table(rows) for rows in (figures, comparisons) if len(rows) > 1)


def as_data(measures: Sequence[Measure], samples: Samples) -> dict[str, object]:
    compared = [asdict(ratio) for measure in measures for ratio in ratios(measure, samples)]
    return {"ratios": compared, "seconds": samples}


def table(rows: Sequence[Sequence[str]]) -> str:
    """Markdown, aligned so that it reads in a terminal too. The first row is the heading."""
    widths = [max(1, *map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled)


def _summary(seconds: Sequence[float], unit: str) -> str:
    values = [value * _SCALES[unit] for value in seconds]
    if len(values) < 2:
        return "".join(map(_figure, values))
    low, median, high = map(_figure, statistics.quantiles(values, method="inclusive"))
    return f"{median} ({low}-{high})"


def _figure(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
