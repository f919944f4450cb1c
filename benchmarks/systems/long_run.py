"""One long training run, under relit or under torchrun. `benchmarks.useful_time` starts and disturbs it."""

from __future__ import annotations

import json
import os
import sys
import time
import traceback
from pathlib import Path

#: Six of these make a model of 25 MB. Its momentum is as large again.
WIDTH = 1024


class Job:
    def __init__(self, *, guarded: bool) -> None:
        import torch
        import torch.distributed as dist
        from torch import nn

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        self.rank = dist.get_rank()
        torch.manual_seed(self.rank)
        layers = [layer for _ in range(6) for layer in (nn.Linear(WIDTH, WIDTH), nn.ReLU())]
        self.model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-3, momentum=0.9)
        self.batch = torch.randn(32, WIDTH)
        self.guard = self.state = None
        if guarded:
            from relit.torch import StepGuard, TrainState

            self.guard = StepGuard(self.model)
            self.state = TrainState(model=self.model, optimizer=self.optimizer, guard=self.guard, step=0)

    def loss(self, batch):
        return (self.model(batch) - batch).square().mean()

    def step(self) -> None:
        self.optimizer.zero_grad()
        if self.guard:
            self.guard.backward(self.loss, self.batch)
        else:
            self.loss(self.batch).backward()
        self.optimizer.step()
        if self.state:
            self.state.step += 1
            self.state.commit()

    def note(self, folder: str, step: int) -> None:
        with open(f"{folder}/rank-{self.rank}.log", "a") as journal:
            journal.write(f"{os.getpid()} {step} {time.monotonic()}\n")


def train_with_state(folder: str, steps: int) -> None:
    job = Job(guarded=True)
    while job.state.step < steps:
        job.step()
        job.note(folder, job.state.step)


def train_with_checkpoints(folder: str, steps: int, every: int) -> None:
    """Rank 0 saves to the page cache, with no fsync, which is as quick as a checkpoint can be."""
    import torch

    job, file, step = Job(guarded=False), Path(folder, "checkpoint.pt"), 0
    if file.exists():
        saved = torch.load(file, mmap=True)
        job.model.load_state_dict(saved["model"])
        job.optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    while step < steps:
        job.step()
        step += 1
        if job.rank == 0 and every and step % every == 0:
            saved = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict(), "step": step}
            torch.save(saved, file.with_suffix(".partial"))
            file.with_suffix(".partial").replace(file)
        job.note(folder, step)
    torch.distributed.barrier()


def time_blocks(blocks: int, block_s: float) -> dict[str, list[float]]:
    """Mean seconds a step, in blocks that are long enough to hold their share of snapshots."""
    import torch
    import torch.distributed as dist

    jobs = {"ddp": Job(guarded=False), "relit": Job(guarded=True)}

    def mean_s(job: Job, steps: int) -> float:
        dist.barrier()
        began = time.perf_counter()
        for _ in range(steps):
            job.step()
        seconds = torch.tensor(time.perf_counter() - began)
        dist.all_reduce(seconds, dist.ReduceOp.MAX)
        return seconds.item() / steps

    for job in jobs.values():
        mean_s(job, 3)
    steps = max(2, round(block_s / mean_s(jobs["ddp"], 5)))
    means: dict[str, list[float]] = {name: [] for name in jobs}
    for block in range(blocks):
        for name in sorted(jobs, reverse=bool(block % 2)):
            means[name].append(mean_s(jobs[name], steps))
    return means


def on_gang(function, ranks: int, *arguments):
    import relit

    compute = relit.Compute(cpus=1, backend="local").distribute("pytorch", workers=ranks)
    with relit.fn(function).to(compute, recovery=relit.Recovery(restarts=1000)) as remote:
        return remote(*arguments)[0]


def run_as_torchrun_rank(folder: str, steps: int, every: int) -> None:
    from benchmarks.systems import tuning

    # torchrun acts only once a rank has gone, and the interpreter's own shutdown is slow with torch.
    try:
        tuning.import_torch()
        train_with_checkpoints(folder, steps, every)
    except Exception:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


if __name__ == "__main__":
    role, folder, *numbers = sys.argv[1:]
    if role == "torchrun":
        run_as_torchrun_rank(folder, *map(int, numbers))
    elif role == "relit":
        on_gang(train_with_state, int(numbers[0]), folder, int(numbers[1]))
    else:
        means = on_gang(time_blocks, int(numbers[0]), int(numbers[1]), float(numbers[2]))
        Path(folder, "blocks.json").write_text(json.dumps(means))
