"""What a retry after an out-of-memory costs on Slurm: in relit's warm job, and by submitting again.

The queue is empty, and the new job's clock starts only at sbatch. It runs on the testbed:

    tests/testbeds/slurm.sh exec python -m benchmarks.slurm
"""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import shlex
import statistics
import sys
import tempfile
from pathlib import Path

import relit
from benchmarks import journal, report, workload
from benchmarks.journal import Sample
from tests import support
from tests.slurm import cluster

TARGET = 10
WARM, AGAIN = "retry in relit's warm job", "sbatch again"

# A plain Slurm job: a task for each rank, with no launcher in between.
TASK = """
import os, sys
from benchmarks import journal, workload
os.environ.update(RANK=os.environ["SLURM_PROCID"], WORLD_SIZE=os.environ["SLURM_NTASKS"])
workload.train(journal.Sample(sys.argv[1], sys.argv[2], int(sys.argv[3])))
"""


def retry_warm(path: str, ranks: int, samples: int) -> None:
    """From one rank's fault to the next step of all ranks."""
    backend = relit.Slurm(flags=["--ntasks-per-node=1"], folder=Path(path).parent)
    compute = relit.Compute(cpus=1, memory="1Gi", backend=backend).distribute("pytorch", workers=ranks)
    with relit.fn(workload.train).to(compute) as train:
        train(Sample(f"{path}.warm-up", WARM))
        for number in range(samples):
            sample = Sample(path, WARM, number)
            with contextlib.suppress(relit.OutOfMemory):
                train(sample, "oom")
                raise AssertionError("The fault did not fire.")
            train(sample)


def submit_again(path: str, ranks: int, samples: int) -> None:
    """From sbatch to the first step of all ranks."""
    for number in range(samples):
        support.wait_until(lambda: not cluster.jobs(), "the queue to empty")
        task = shlex.join([sys.executable, "-c", TASK, path, AGAIN, str(number)])
        Sample(path, AGAIN, number).begin()
        cluster.run(
            "sbatch",
            *("--wait", f"--nodes={ranks}", "--ntasks-per-node=1", "--mem=1G", f"--output={path}.log"),
            f"--wrap=MASTER_ADDR=$SLURMD_NODENAME MASTER_PORT=29500 OMP_NUM_THREADS=1 srun {task}",
            cwd=support.ROOT,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=4, choices=range(2, 5), help="one a node (default: 4)")
    parser.add_argument("--samples", type=int, default=20, help="of the warm retry (default: 20)")
    parser.add_argument("--submissions", type=int, default=3, help="default: 3")
    parser.add_argument("--json", type=Path, help="also write every sample, in seconds")
    options = parser.parse_args()
    if min(options.samples, options.submissions) < 1:
        parser.error("--samples and --submissions must be at least 1")
    if not cluster.ON_TESTBED:
        parser.error("run this as: tests/testbeds/slurm.sh exec python -m benchmarks.slurm")

    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory(prefix="relit-bench-") as folder:
        path = os.path.join(folder, "journal")
        retry_warm(path, options.ranks, options.samples)
        submit_again(path, options.ranks, options.submissions)
        seconds = journal.read(Path(path), options.ranks)
    median = {name: statistics.median(taken) for name, taken in seconds.items()}
    print(f"{options.ranks} nodes on {len(os.sched_getaffinity(0))} cores, load {load:.2f} before")
    figures = [[name, f"{1000 * median[name]:,.0f}", str(len(taken))] for name, taken in seconds.items()]
    print(report.table([["to the next step", "median, ms", "samples"], *figures]))
    ratio = median[AGAIN] / median[WARM]
    verdict = "met" if ratio >= TARGET else "MISSED"
    print(f"relit is {ratio:.1f} times faster. The target of {TARGET} is {verdict}.")
    if options.json:
        options.json.write_text(json.dumps({"format": 1, "seconds": seconds}))


if __name__ == "__main__":
    main()
