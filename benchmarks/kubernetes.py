"""What warm pods save on Kubernetes, beside this machine and beside making the pods again.

It runs on the testbed, whose pods share this machine's clock and files:

    tests/testbeds/kubernetes.sh exec python -m benchmarks.kubernetes
"""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import relit
from benchmarks import journal, report, workload
from benchmarks.journal import Sample
from tests.kubernetes import cluster, work
from tests.kubernetes.relay import Relay

MAX_PODS = 16
EDITED = "def version():\n    return {}\n"


def out_of_memory(compute: relit.Compute, path: str, measure: str, samples: int, *, recreate: bool) -> None:
    """From one rank's fault to the next step of all ranks."""
    with relit.fn(workload.train).to(compute) as train:
        train(Sample(f"{path}.warm-up", measure))
        for number in range(samples):
            sample = Sample(path, measure, number)
            with contextlib.suppress(relit.OutOfMemory):
                train(sample, "oom")
                raise AssertionError("The fault did not fire.")
            if recreate:
                # Not waiting for the old pods to go favours this side.
                cluster.kubectl("delete", "jobs", "--all", "--wait=false", "-n", str(compute.namespace))
                train.to(compute.replace(labels={"generation": str(number)}))
            train(sample)


def launch_and_edit(compute: relit.Compute, folder: Path, samples: int) -> dict[str, list[float]]:
    """From `.to()` to the result, with no pods and then after an edit to one file."""
    source = folder / "edited.py"
    source.write_text(EDITED.format(0))
    sys.path.insert(0, str(folder))
    version = importlib.import_module("edited").version
    seconds = []
    with relit.fn(version) as remote:
        for number in range(samples + 1):
            source.write_text(EDITED.format(number))
            began = time.perf_counter()
            results = remote.to(compute)()
            seconds.append(time.perf_counter() - began)
            assert set(results) == {number}, results
    return {"cold launch": seconds[:1], "edit": seconds[1:]}


def crossings(compute: relit.Compute, relay: Relay, size: int) -> tuple[float, float]:
    """How many times an argument crosses the client's link, and the seconds that its call takes."""
    data = os.urandom(size)
    with relit.fn(work.length).to(compute) as length:
        before, began = relay.sent_bytes, time.perf_counter()
        assert set(length(data)) == {size}
        return (relay.sent_bytes - before) / size, time.perf_counter() - began


def measure(options: argparse.Namespace, folder: Path) -> tuple[dict[str, list[float]], float]:
    namespace, path = cluster.Namespace(folder), str(folder / "journal")
    cpus = min(1, len(os.sched_getaffinity(0)) / options.pods)

    def compute(backend: object, **keywords: object) -> relit.Compute:
        return relit.Compute(cpus, backend=backend, **keywords).distribute("pytorch", workers=options.pods)

    with contextlib.closing(namespace), contextlib.closing(Relay(namespace)) as relay:
        volumes = [*namespace.options()["volumes"], {"host_path": str(folder)}]
        pods = compute(namespace.backend(volumes=volumes), namespace=namespace.name)
        out_of_memory(compute("local"), path, "out of memory, local", options.samples, recreate=False)
        out_of_memory(pods, path, "out of memory, warm pods", options.samples, recreate=False)
        out_of_memory(pods, path, "out of memory, new pods", min(2, options.samples), recreate=True)
        seconds = journal.read(Path(path), options.pods)
        (project := folder / "project").mkdir()
        seconds |= launch_and_edit(pods, project, options.samples)
        relayed = compute(namespace.backend(kubeconfig_path=relay.kubeconfig), preload=[])
        times, taken_s = crossings(relayed, relay, options.megabytes * 10**6)
    return {**seconds, f"call with {options.megabytes} MB": [taken_s]}, times


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pods", type=int, default=4, help="one rank each (default: 4)")
    parser.add_argument("--samples", type=int, default=20, help="of each warm measure (default: 20)")
    parser.add_argument("--megabytes", type=int, default=256, help="the argument's size (default: 256)")
    parser.add_argument("--json", type=Path, help="also write every sample, in seconds")
    options = parser.parse_args()
    if not (2 <= options.pods <= MAX_PODS and options.samples >= 1 and 1 <= options.megabytes <= 2000):
        parser.error(f"--pods must be from 2 to {MAX_PODS}, --samples at least 1, and --megabytes 1 to 2000")
    if not cluster.ON_TESTBED:
        parser.error("run this as: tests/testbeds/kubernetes.sh exec python -m benchmarks.kubernetes")

    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory(prefix="relit-bench-") as folder:
        seconds, times = measure(options, Path(folder))
    median = {name: statistics.median(taken) for name, taken in seconds.items()}
    warm = median["out of memory, warm pods"]
    ratios = [
        ("out of memory: warm pods / local", warm / median["out of memory, local"], 2.0),
        ("out of memory: warm pods / new pods", warm / median["out of memory, new pods"], 0.1),
        ("edit / cold launch", median["edit"] / median["cold launch"], 0.1),
        ("bytes on the client's link / the argument's", times, 1.05),
    ]
    print(f"{options.pods} pods on {len(os.sched_getaffinity(0))} cores, load {load:.2f} before")
    figures = [[name, f"{1000 * median[name]:,.0f}", str(len(taken))] for name, taken in seconds.items()]
    print(report.table([["measure", "median, ms", "samples"], *figures]), end="\n\n")
    rows = [
        [name, f"{ratio:.3f}", str(most), "met" if ratio <= most else "MISSED"]
        for name, ratio, most in ratios
    ]
    print(report.table([["ratio", "measured", "at most", ""], *rows]))
    if options.json:
        options.json.write_text(json.dumps({"seconds": seconds, "crossings": times}))


if __name__ == "__main__":
    main()
