"""What StepGuard costs when nothing goes wrong: a guarded step beside plain DDP's, in the same ranks."""

from __future__ import annotations

import argparse
import copy
import gc
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch._dynamo  # DDP would otherwise import it in every rank
import torch.distributed as dist
import torch.distributed.nn.functional  # its default arguments would otherwise hold the group for ever
import torch.multiprocessing
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks import report
from relit.torch import StepGuard

TARGET = 1.03
WARM_UP_STEPS = 3
MAX_RANKS = 64

Workload = tuple[nn.Module, tuple[torch.Tensor, torch.Tensor]]


def mlp() -> Workload:
    hidden = [layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())]
    return nn.Sequential(*hidden, nn.Linear(1024, 10)), (torch.randn(64, 1024), torch.randint(10, (64,)))


class Residual(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = after // before
        self.path = nn.Sequential(*normed(before, after, 3, stride), nn.ReLU(), *normed(after, after, 3, 1))
        self.shortcut = nn.Identity() if stride == 1 else nn.Sequential(*normed(before, after, 1, stride))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(images) + self.shortcut(images))


def normed(before: int, after: int, kernel: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(before, after, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(after)]


def resnet() -> Workload:
    """ResNet-20, for 32 by 32 images."""
    widths = [16] * 4 + [32] * 3 + [64] * 3
    blocks = map(Residual, widths, widths[1:])
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)]
    model = nn.Sequential(*normed(3, 16, 3, 1), nn.ReLU(), *blocks, *head)
    return model, (torch.randn(16, 3, 32, 32), torch.randint(10, (16,)))


def transformer() -> Workload:
    layers = [nn.TransformerEncoderLayer(192, 4, 768, dropout=0, batch_first=True) for _ in range(4)]
    model = nn.Sequential(nn.Embedding(1000, 192), *layers, nn.Linear(192, 1000))
    return model, (torch.randint(1000, (8, 48)), torch.randint(1000, (8, 48)))


WORKLOADS = {"mlp": mlp, "resnet": resnet, "transformer": transformer}


def stepper(module: nn.Module, batch: tuple[torch.Tensor, ...], *, guarded: bool) -> Callable[[], None]:
    model = DistributedDataParallel(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    guard = StepGuard(model) if guarded else None

    def loss_fn(piece: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return nn.functional.cross_entropy(model(piece[0]).flatten(0, -2), piece[1].flatten())

    def step() -> None:
        optimizer.zero_grad()
        if guard is None:
            loss_fn(batch).backward()
        else:
            guard.backward(loss_fn, batch)
        optimizer.step()

    return step


def measure(name: str, steps: int) -> dict[str, dict[str, list[float]]]:
    """Seconds for each step, by system: the slowest rank's on the clock, and all ranks' of CPU."""
    module, batch = WORKLOADS[name]()
    modules = {"ddp": module, "guard": copy.deepcopy(module)}
    steppers = [stepper(each, batch, guarded=system == "guard") for system, each in modules.items()]
    wall, cpu = torch.zeros(2, 2, WARM_UP_STEPS + steps, dtype=torch.float64)
    for step in range(WARM_UP_STEPS + steps):
        for system in (step % 2, 1 - step % 2):
            dist.barrier()
            began, cpu_began = time.perf_counter(), time.process_time()
            steppers[system]()
            wall[system, step], cpu[system, step] = (
                time.perf_counter() - began,
                time.process_time() - cpu_began,
            )
        if step == 0:  # later, rounding may take the two apart
            for ours, theirs in zip(modules["guard"].parameters(), module.parameters(), strict=True):
                torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-4, atol=1e-6)
    dist.all_reduce(wall, dist.ReduceOp.MAX)
    dist.all_reduce(cpu)
    return {
        clock: dict(zip(modules, seconds[:, WARM_UP_STEPS:].tolist(), strict=True))
        for clock, seconds in (("wall", wall), ("cpu", cpu))
    }


def rank_main(rank: int, options: argparse.Namespace, directory: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gc.freeze()
    torch.set_num_threads(1)
    torch.manual_seed(rank)
    store = dist.FileStore(str(directory / "store"), options.ranks)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=options.ranks)
    results = {name: measure(name, options.steps) for name in options.models}
    if rank == 0:
        (directory / "results.json").write_text(json.dumps(results))
    dist.barrier()


def ratios(seconds: dict[str, list[float]]) -> list[float]:
    """The quartiles of guard / DDP over neighbouring steps, which share the machine's mood."""
    pairs = zip(seconds["guard"], seconds["ddp"], strict=True)
    return statistics.quantiles([ours / theirs for ours, theirs in pairs], method="inclusive")


def main() -> None:
    parser = argparse.ArgumentParser(prog="benchmarks/run step_guard", description=__doc__)
    parser.add_argument("--ranks", type=int, default=2, help="one thread each (default: 2)")
    parser.add_argument("--steps", type=int, default=200, help="for each system and model (default: 200)")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--json", type=Path, help="also write every sample, in seconds")
    options = parser.parse_args()
    if not 2 <= options.ranks <= MAX_RANKS or options.steps < 2:
        parser.error(f"--ranks must be from 2 to {MAX_RANKS}, and --steps at least 2")

    load = os.getloadavg()[0]
    with tempfile.TemporaryDirectory(prefix="relit-bench-") as directory:
        torch.multiprocessing.start_processes(
            rank_main, (options, Path(directory)), options.ranks, daemon=True, start_method="fork"
        )
        results = json.loads((Path(directory) / "results.json").read_text())

    rows = [["model", "DDP, ms", "guard, ms", "guard / DDP (quartiles)", "in CPU time", f"at most {TARGET}"]]
    for name, seconds in results.items():
        low, median, high = ratios(seconds["wall"])
        times = [f"{1000 * statistics.median(each):.1f}" for each in seconds["wall"].values()]
        figures = [f"{median:.3f} ({low:.2f}-{high:.2f})", f"{ratios(seconds['cpu'])[1]:.3f}"]
        rows.append([name, *times, *figures, "met" if median <= TARGET else "MISSED"])
    cores = len(os.sched_getaffinity(0))
    print(f"{options.ranks} gloo ranks on {cores} cores, load {load:.2f} before, torch {torch.__version__}")
    print(report.table(rows))
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
