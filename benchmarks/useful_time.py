"""How much of its rate a training run keeps while its ranks are being killed, and what safety costs."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import signal
import statistics
import sys
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import programs, report

TARGET_SHARE = 0.95
TARGET_STEP = 1.05
_PROGRAM = "benchmarks.systems.long_run"


def journal(folder: Path, rank: int) -> list[tuple[int, int, float]]:
    """The process, the step and the time of each step that a rank has completed."""
    file = folder / f"rank-{rank}.log"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [(int(pid), int(step), float(at)) for pid, step, at in map(str.split, lines)]


class Killer(threading.Thread):
    """Kills the ranks in turn, by the clock. The first kill comes half a period after the first step."""

    def __init__(self, folder: Path, ranks: int, period_s: float) -> None:
        super().__init__(daemon=True)
        self.folder, self.ranks, self.period_s = folder, ranks, period_s
        self.done = threading.Event()

    def run(self) -> None:
        while not (steps := journal(self.folder, 0)):
            if self.done.wait(0.1):
                return
        due, turn, reached = steps[0][2] + self.period_s / 2, 0, 0
        while not self.done.wait(max(0.05, due - time.monotonic())):
            # The next kill waits until the run is past the last one, so that even a slow machine finishes.
            steps = journal(self.folder, turn % self.ranks)
            if steps and steps[-1][1] > reached:
                reached = steps[-1][1] + 1
                with contextlib.suppress(ProcessLookupError):
                    os.kill(steps[-1][0], signal.SIGKILL)
                due, turn = max(due + self.period_s, time.monotonic() + self.period_s / 2), turn + 1


def timed_run(command: Sequence[object], options: argparse.Namespace, *, kills: bool) -> dict[str, float]:
    """Steps a second, from the first step to the last, and how often the run was set back."""
    with programs.scratch_directory() as folder:
        killer = Killer(folder, options.ranks, options.kill_every)
        if kills:
            killer.start()
        try:
            words = [str(folder if word is Path else word) for word in command]
            programs.run([sys.executable, "-m", *words], folder, 20 * options.seconds + 120)
        finally:
            killer.done.set()
        journals = [journal(folder, rank) for rank in range(options.ranks)]
    first, last = journals[0][0], journals[0][-1]
    return {
        "rate": (last[1] - first[1]) / (last[2] - first[2]),
        "replaced": sum(len({pid for pid, _, _ in steps}) - 1 for steps in journals),
        "repeated": max(0, len(journals[0]) - last[1]),
    }


def step_times(options: argparse.Namespace) -> dict[str, list[float]]:
    with programs.scratch_directory() as folder:
        numbers = map(str, (options.ranks, options.blocks, options.seconds / 9))
        command = [sys.executable, "-m", _PROGRAM, "blocks", str(folder), *numbers]
        programs.run(command, folder, options.blocks * options.seconds + 120)
        return json.loads((folder / "blocks.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run useful_time", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="one thread each (default: 2)")
    parser.add_argument("--seconds", type=float, default=90, help="of a run with no fault (default: 90)")
    parser.add_argument("--kill-every", type=float, default=15, metavar="SECONDS", help="(default: 15)")
    parser.add_argument(
        "--intervals",
        type=float,
        nargs="*",
        default=[0.5, 1, 2],
        metavar="SECONDS",
        help="between torchrun's checkpoints, a run for each (default: 0.5 1 2)",
    )
    parser.add_argument("--blocks", type=int, default=5, help="pairs, for the step's cost (default: 5)")
    parser.add_argument("--json", type=Path, help="also write the figures")
    options = parser.parse_args()
    if options.ranks < 2 or min(options.seconds, options.kill_every, options.blocks, *options.intervals) <= 0:
        parser.error("--ranks must be at least 2, and every other number above 0")

    programs.adopt_descendants()
    load, blocks = os.getloadavg()[0], step_times(options)
    ddp_s = statistics.median(blocks["ddp"])
    steps = max(4, round(options.seconds / ddp_s))
    relit = [_PROGRAM, "relit", Path, options.ranks, steps]
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--max-restarts=1000"]
    torchrun += ["--monitor-interval=0.01", f"--nproc-per-node={options.ranks}"]
    torchrun += ["-m", _PROGRAM, "torchrun", Path, steps]
    runs = {
        "plain DDP, no fault": timed_run([*torchrun, 0], options, kills=False),
        "relit, no fault": timed_run(relit, options, kills=False),
        "relit": timed_run(relit, options, kills=True),
    }
    for interval_s in options.intervals:
        command = [*torchrun, max(1, round(interval_s / ddp_s))]
        runs[f"torchrun, a checkpoint every {interval_s:g} s"] = timed_run(command, options, kills=True)

    rows = [["run", "steps a second", "share of plain DDP's", "processes replaced", "steps repeated"]]
    for name, run in runs.items():
        share = run["rate"] / runs["plain DDP, no fault"]["rate"]
        rows.append([name, f"{run['rate']:.2f}", f"{share:.1%}", str(run["replaced"]), str(run["repeated"])])
    kept = runs["relit"]["rate"] / runs["relit, no fault"]["rate"]
    costs = [ours / theirs for ours, theirs in zip(blocks["relit"], blocks["ddp"], strict=True)]
    cost = statistics.median(costs)
    cores = len(os.sched_getaffinity(0))
    print(f"{options.ranks} gloo ranks on {cores} cores, load {load:.2f} before, {steps} steps a run")
    print(report.table(rows))
    print(
        f"With a kill every {options.kill_every:g} s, relit keeps {kept:.1%} of its fault-free rate. "
        f"At least {TARGET_SHARE:.0%}: {'met' if kept >= TARGET_SHARE else 'MISSED'}."
    )
    print(
        f"A step with StepGuard and TrainState takes {cost:.3f} ({min(costs):.2f}-{max(costs):.2f}) times "
        f"plain DDP's. At most {TARGET_STEP}: {'met' if cost <= TARGET_STEP else 'MISSED'}."
    )
    if options.json:
        options.json.write_text(json.dumps({"runs": runs, "step_seconds": blocks}))


if __name__ == "__main__":
    main()
