"""The place in the data: the resumable sampler, and torchdata's loader."""

import itertools
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from relit.torch import ResumableSampler, StateMismatch, TrainState
from tests.torch.forked import run_ranks
from tests.torch.state import loops


def as_rank(rank, world_size):
    return mock.patch.dict(os.environ, RANK=str(rank), WORLD_SIZE=str(world_size))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 40), st.integers(1, 12), st.lists(st.integers(1, 7), min_size=1), st.booleans())
def test_the_global_batches_do_not_depend_on_the_world_size(length, batch_size, world_sizes, drop_last):
    drop_last = drop_last and length >= batch_size
    alone = ResumableSampler(length, batch_size, drop_last=drop_last)
    saved = alone.state_dict()
    expected = list(alone)
    assert len(expected) == len(alone)
    seen = list(itertools.chain(*expected))
    assert len(set(seen)) == len(seen) == (length - length % batch_size if drop_last else length)

    for batch, world_size in zip(expected, itertools.cycle(world_sizes)):
        shares, weights = [], []
        for rank in range(world_size):
            sampler = ResumableSampler(length, batch_size, drop_last=drop_last)
            sampler.load_state_dict(saved)
            with as_rank(rank, world_size):
                shares.append(next(iter(sampler)))
            weights.append(sampler.weight)
        saved = sampler.state_dict()
        assert list(itertools.chain(*shares)) == batch
        assert max(map(len, shares)) - min(map(len, shares)) <= 1
        assert sum(weights) == pytest.approx(world_size)
    assert (list(sampler), sampler.epoch) == ([], 1)
    assert list(sampler) == list(alone)


def test_each_epoch_has_its_own_order_and_set_epoch_keeps_a_resumed_place():
    sampler = ResumableSampler(30, 10, seed=1)
    first, second = list(sampler), list(sampler)
    assert first != second != list(ResumableSampler(30, 10, seed=2))
    sampler.set_epoch(1)
    next(iter(sampler))
    sampler.set_epoch(1)
    assert list(sampler) == second[1:]
    assert list(ResumableSampler(5, 3, shuffle=False)) == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: ResumableSampler(0, 1), "make no batch"),
        (lambda: ResumableSampler(3, 4, drop_last=True), "make no batch"),
        (lambda: ResumableSampler(3, 0), "batch_size must be"),
        (lambda: ResumableSampler(iter([]), 1), "a data set with a length"),
        (lambda: ResumableSampler(3, 1).loader([1]), "the data set has 1"),
        (
            lambda: ResumableSampler(3, 1).load_state_dict(ResumableSampler(4, 1).state_dict()),
            "over 4 samples",
        ),
    ],
)
def test_bad_input_is_refused(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        make()


def test_a_rank_left_without_samples_gets_an_empty_batch():
    data = [{"x": torch.ones(3), "pair": (1, "text")}] * 5
    with as_rank(1, 2):
        full, empty = ResumableSampler(data, 4).loader(data)
    assert (full["x"].shape, empty["x"].shape) == ((2, 3), (0, 3))
    assert [len(field) for field in empty["pair"]] == [0, 0]


def read_with_workers():
    data = list(range(40))
    expected = list(ResumableSampler(data, 4))
    sampler = ResumableSampler(data, 4)
    generator_before = torch.get_rng_state()
    assert [batch.tolist() for batch in itertools.islice(sampler.loader(data, num_workers=2), 3)] == expected[
        :3
    ]
    assert sampler.position == 12
    assert [batch.tolist() for batch in sampler.loader(data, num_workers=1)] == expected[3:]
    assert torch.equal(torch.get_rng_state(), generator_before)

    assert len(list(DataLoader(data, batch_sampler=sampler))) == 10
    with pytest.raises(RuntimeError, match=r"reads ahead.*sampler\.loader"):
        iter(DataLoader(data, batch_sampler=sampler, num_workers=1))


def with_forked_workers(function, *args):
    torch.multiprocessing.set_start_method("fork", force=True)
    return function(*args)


def test_batches_read_ahead_are_not_counted_as_seen():
    run_ranks(with_forked_workers, 1, read_with_workers)


class Stream(IterableDataset):
    """Each of a rank's workers reads a shard of its own, and keeps its place in it."""

    def __init__(self, rank):
        self.rank, self.read = rank, 0

    def __iter__(self):
        worker = get_worker_info()
        while True:
            self.read += 1
            yield torch.tensor([self.rank, worker.id if worker else 0, self.read, 1.0])

    def state_dict(self):
        return {"read": self.read}

    def load_state_dict(self, state):
        self.read = state["read"]


def train_on_stream(path, steps, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, optimizer = loops.build()
    loader, seen = StatefulDataLoader(Stream(loops.rank()), batch_size=3, num_workers=workers), []
    with TrainState(path=path, model=model, optimizer=optimizer, loader=loader, step=0) as state:
        for batch in loader:
            if state.step == steps:
                break
            seen.append(batch.tolist())
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()
            state.step += 1
            state.commit()
    return seen, loops.weights(model)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_over_a_stream_resumes_at_each_ranks_own_place(tmp_path, workers):
    pytest.importorskip("torchdata")

    def interrupted_and_not():
        first, _ = train_on_stream(tmp_path, 5, workers)
        dist.barrier()
        rest, weights = train_on_stream(tmp_path, 9, workers)
        return (first + rest, weights), train_on_stream(None, 9, workers)

    for resumed, reference in run_ranks(with_forked_workers, 2, interrupted_and_not):
        assert resumed == reference
    with pytest.raises(StateMismatch, match="'loader' is a position in one rank's share"):
        train_on_stream(tmp_path, 12, 0)


def test_a_stateful_loader_with_the_sampler_resumes_at_another_world_size(tmp_path):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")

    def read(batches):
        data = list(range(30))
        loader = loaders.StatefulDataLoader(data, batch_sampler=ResumableSampler(data, 6), num_workers=1)
        with TrainState(path=tmp_path, loader=loader) as state:
            return [state.commit() or batch.tolist() for batch in itertools.islice(loader, batches)]

    halves = run_ranks(with_forked_workers, 2, read, 2)
    [rest] = run_ranks(with_forked_workers, 1, read, 10)
    assert [a + b for a, b in zip(*halves, strict=True)] + rest == list(ResumableSampler(30, 6))
