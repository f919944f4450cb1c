"""first_format_checkpoint/, which two ranks saved in format 1. Every later release must open it.

It was made by `save`. Never make it again: add a fixture for a new format beside it.
"""

import pathlib
import random

import numpy
import torch
import torch.distributed as dist

from relit.torch import ResumableSampler, TrainState

FIXTURE = pathlib.Path(__file__).parent / "first_format_checkpoint"


def _state(path):
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    return TrainState(path=path, model=model, optimizer=optimizer, sampler=ResumableSampler(10, 4), mine=None)


def save(path):
    with _state(path) as state:
        state.model.weight.data = torch.tensor([[1.0, 2.0]])
        state.model.weight.grad = torch.tensor([[4.0, 8.0]])
        state.optimizer.step()
        next(iter(state.sampler))
        state.mine = {"rank": torch.tensor(dist.get_rank())}
        for seed in (random.seed, numpy.random.seed, torch.manual_seed):
            seed(dist.get_rank())
        state.commit()


def resume(path):
    with _state(path) as state:
        return {
            "weight": state.model.weight.tolist(),
            "momentum": state.optimizer.state[state.model.weight]["momentum_buffer"].tolist(),
            "position": state.sampler.position,
            "mine": state.mine["rank"].item(),
            "draws": (random.random(), numpy.random.random(), torch.rand(1).item()),
        }


def expected(rank):
    drawn = torch.rand(1, generator=torch.Generator().manual_seed(rank)).item()
    return {
        "weight": [[-1.0, -2.0]],
        "momentum": [[4.0, 8.0]],
        "position": 4,
        "mine": rank,
        "draws": (random.Random(rank).random(), numpy.random.RandomState(rank).random_sample(), drawn),
    }
