"""A small seeded training run, and ways to look at what it saved."""

import contextlib
import json
import logging
import pathlib
import random
import time

import numpy
import torch
import torch.distributed as dist
from torch import nn

from relit.torch import TrainState


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def build(width=8, dropout=0.3, wrap="ddp", norm=False):
    torch.manual_seed(0)
    middle = [nn.BatchNorm1d(width)] if norm else []
    model = nn.Sequential(nn.Linear(4, width), *middle, nn.Dropout(dropout), nn.Tanh(), nn.Linear(width, 1))
    if dist.is_initialized() and wrap == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    elif wrap == "fsdp":
        from torch.distributed.fsdp import fully_shard

        fully_shard(model[0])
        fully_shard(model)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(100 + rank())
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def take_step(model, optimizer):
    """A step that draws on all three global generators."""
    inputs = torch.randn(6, 4) * random.uniform(0.5, 1.5) + numpy.random.normal()
    optimizer.zero_grad()
    (model(inputs) - inputs.sum(1, keepdim=True)).square().mean().backward()
    optimizer.step()


def weights(model):
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in whole]).tolist()


def train(steps, *, before_commit=None, after_commit=None, model_options=None, **options):
    """Train up to `steps`, and return the step that it began at, the weights and what was logged."""
    model, optimizer = build(**model_options or {})
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.7)
    with (
        messages() as said,
        TrainState(model=model, optimizer=optimizer, schedule=schedule, step=0, **options) as state,
    ):
        began = state.step
        while state.step < steps:
            take_step(model, optimizer)
            schedule.step()
            state.step += 1
            if before_commit:
                before_commit(state)
            state.commit()
            if after_commit:
                after_commit(state)
    return {"began": began, "weights": weights(model), "said": "\n".join(said)}


@contextlib.contextmanager
def messages():
    said = []
    handler = logging.Handler()
    handler.emit = lambda record: said.append(record.getMessage())
    logging.getLogger("relit").addHandler(handler)
    try:
        yield said
    finally:
        logging.getLogger("relit").removeHandler(handler)


def whole_commits(path):
    return sorted(
        json.loads(file.read_text())["commit"] for file in pathlib.Path(path).glob("*/manifest.json")
    )


def checkpoint_at(path, commit):
    (directory,) = pathlib.Path(path).glob(f"commit-{commit:09}-*")
    return directory


def contents(path):
    return {file: file.read_bytes() for file in pathlib.Path(path).rglob("*") if file.is_file()}


def wait_for(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.005)
