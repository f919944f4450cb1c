"""Short two-rank DDP trials, two at a time: relit.sweep beside Ray Tune."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from pathlib import Path

from benchmarks import programs, report
from benchmarks.report import FASTEST_PEER, Measure
from benchmarks.systems.trials import SYSTEMS

MEASURES = (Measure("sweep", "program start to the last result", "s", {FASTEST_PEER: 3}),)
MAX_TRIALS = 64


def run_program(system: str, trials: int) -> tuple[float, list[float]]:
    """The seconds that one fresh program took, and its trials' losses."""
    with programs.scratch_directory() as scratch:
        file, began = scratch / "results.json", time.monotonic()
        command = [sys.executable, "-m", "benchmarks.systems.trials", system, str(trials), str(file)]
        programs.run(command, scratch, deadline_s=180 + 60 * trials)
        results = json.loads(file.read_text())
    return results["at"] - began, results["losses"]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks/run sweep", description=__doc__)
    parser.add_argument("--trials", type=int, default=16, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=1, help="programs for each system; default: 1")
    parser.add_argument("--only", choices=SYSTEMS)
    parser.add_argument("--json", type=argparse.FileType("a"), metavar="FILE", help="also write every sample")
    options = parser.parse_args()
    if not 1 <= options.trials <= MAX_TRIALS or options.rounds < 1:
        parser.error(f"--trials must be from 1 to {MAX_TRIALS}, and --rounds at least 1")
    return options


def main() -> None:
    options = parse_options()
    programs.require_only_loopback()
    programs.adopt_descendants()
    setting = {"trials": options.trials, "rounds": options.rounds, **report.machine()}
    systems = [options.only] if options.only else list(SYSTEMS)
    samples: dict[str, dict[str, list[float]]] = {system: {"sweep": []} for system in systems}
    expected = None
    for turn in range(options.rounds):
        for system in reversed(systems) if turn % 2 else systems:
            try:
                seconds, losses = run_program(system, options.trials)
            except programs.ProgramFailed as error:
                sys.exit(f"{system} failed: {error}")
            expected = expected or losses
            if not all(math.isclose(a, b, rel_tol=1e-4) for a, b in zip(losses, expected, strict=True)):
                sys.exit(f"{system} trained something else: its losses are {losses}, not {expected}")
            samples[system]["sweep"].append(seconds)
            print(f"{system} in round {turn + 1} took {seconds:.0f} s", file=sys.stderr)

    print(f"\n{report.as_text(MEASURES, samples)}\n")
    print("; ".join(f"{name}: {value}" for name, value in setting.items()))
    if options.json:
        data = {"format": 1, **setting, **report.as_data(MEASURES, samples)}
        Path(options.json.name).write_text(json.dumps(data, indent=1) + "\n")


if __name__ == "__main__":
    main()
