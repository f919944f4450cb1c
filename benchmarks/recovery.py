"""What a fault, a start and a call cost: relit beside its peers, and the floor."""

from __future__ import annotations

import argparse
import json
import sys
import time
from pathlib import Path

from benchmarks import journal, programs, report, workload
from benchmarks.report import FASTEST_PEER, Measure

MEASURES = (
    Measure("oom", "out-of-memory to the next step", "ms", {FASTEST_PEER: 1, "torchrun": 75}),
    Measure("sigkill", "SIGKILL to the next step", "ms", {FASTEST_PEER: 20}),
    Measure("start", "program start to the first step", "s", {FASTEST_PEER: 1.5}),
    Measure("empty_call", "empty call", "µs", {FASTEST_PEER: 4}),
    Measure("warm_call", "call with no fault to its step", "ms", {}),
    Measure("argument", "256 MB argument to all ranks", "ms", {FASTEST_PEER: 1}),
    Measure("result", "256 MB result", "ms", {FASTEST_PEER: 1}),
    Measure("idle_memory", "memory when idle", "MiB", {FASTEST_PEER: 2}),
)

# Each system's module in benchmarks.systems.
SYSTEMS = {
    "relit": "relit_gang",
    "torchrun": "torchrun_worker",
    "ray-train": "ray_train",
    "ray": "ray_actors",
    "monarch": "monarch_actors",
    "floor": "floor",
}

MAX_RANKS = 64


def command(system: str, journal_path: Path, ranks: int) -> list[str]:
    launcher = [sys.executable]
    if system == "torchrun":
        launcher += ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher += [f"--nproc-per-node={ranks}", f"--max-restarts={len(workload.FAULTS)}"]
        launcher += ["--monitor-interval=0.01"]
    return [*launcher, "-m", f"benchmarks.systems.{SYSTEMS[system]}", str(journal_path), str(ranks)]


def run_program(system: str, ranks: int) -> dict[str, list[float]]:
    """One fresh program of that system, and the samples that it took."""
    with programs.scratch_directory() as scratch:
        path = scratch / "journal.jsonl"
        journal.Sample(str(path), "start").begin()
        programs.run(command(system, path, ranks), scratch, deadline_s=60 + 30 * ranks)
        return journal.read(path, ranks)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run recovery", description=__doc__)
    parser.add_argument("--ranks", type=int, default=4, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3, help="programs for each system; default: 3")
    parser.add_argument("--only", nargs="+", metavar="SYSTEM", help=f"any of {', '.join(SYSTEMS)}")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample to this file")
    options = parser.parse_args()
    if not 2 <= options.ranks <= MAX_RANKS:
        parser.error(f"--ranks must be from 2 (one to fail, one to wait for it) to {MAX_RANKS}")
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = ",".join(options.only or SYSTEMS).split(",")
    if unknown := [name for name in chosen if name not in SYSTEMS]:
        parser.error(f"--only takes any of {', '.join(SYSTEMS)}, not {unknown[0]!r}")
    options.only = [system for system in SYSTEMS if system in chosen]
    if options.json:
        try:
            options.json.open("a").close()  # fail now, not after minutes of measuring
        except OSError as error:
            parser.error(f"--json cannot write {options.json}: {error.strerror}")
    return options


def main() -> None:
    options = parse_options()
    programs.require_only_loopback()
    programs.adopt_descendants()
    machine = report.machine()
    samples: dict[str, dict[str, list[float]]] = {system: {} for system in options.only}
    failures = []
    for turn in range(options.rounds):
        # The order rotates, so that no system always runs first or last.
        first = turn % len(options.only)
        for system in options.only[first:] + options.only[:first]:
            name = f"{system} in round {turn + 1}"
            began = time.monotonic()
            try:
                taken = run_program(system, options.ranks)
            except (programs.ProgramFailed, journal.IncompleteSample) as error:
                failures.append(name)
                print(f"{name} FAILED: {error}", file=sys.stderr)
                continue
            for measure, seconds in taken.items():
                samples[system].setdefault(measure, []).extend(seconds)
            print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)

    setting = {"ranks": options.ranks, "rounds": options.rounds}
    print(f"\n{report.as_text(MEASURES, samples)}\n")
    print("; ".join(f"{name}: {value}" for name, value in (setting | machine).items()))
    if options.json:
        data = {"format": 1, **setting, "machine": machine, "failures": failures}
        options.json.write_text(json.dumps(data | report.as_data(MEASURES, samples), indent=1) + "\n")
    if failures:
        sys.exit(f"These programs failed, and the figures leave them out: {', '.join(failures)}")


if __name__ == "__main__":
    main()
