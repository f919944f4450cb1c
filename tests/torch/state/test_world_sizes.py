"""Sharded state, and loading at a world size other than the one that saved."""

import random
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from relit.torch import ResumableSampler, StateMismatch, StepGuard, TrainState
from tests.torch.forked import run_ranks
from tests.torch.state import loops

pytestmark = pytest.mark.slow

FSDP = {"wrap": "fsdp", "width": 7}


def test_sharded_state_resumes_bit_identically_and_torch_can_read_it(tmp_path):
    def interrupted_and_not():
        loops.train(4, path=tmp_path, model_options=FSDP)
        dist.barrier()
        return loops.train(9, path=tmp_path, model_options=FSDP), loops.train(9, model_options=FSDP)

    for resumed, reference in run_ranks(interrupted_and_not, 2):
        assert (resumed["began"], resumed["weights"]) == (4, reference["weights"])
    model, _ = loops.build(width=7)
    dcp.load({"model": model.state_dict()}, checkpoint_id=loops.checkpoint_at(tmp_path, 9), no_dist=True)
    assert loops.weights(model) == reference["weights"]


def train_on_global_batches(path, steps, wrap):
    data = torch.randn(50, 4, generator=torch.Generator().manual_seed(1))
    model, optimizer = loops.build(width=7, dropout=0, wrap=wrap)
    sampler = ResumableSampler(data, 11, seed=3)
    with TrainState(path=path, model=model, optimizer=optimizer, sampler=sampler, step=0) as state:
        began = state.step
        while state.step < steps:
            for indices in sampler:
                optimizer.zero_grad()
                loss = (model(data[indices]) - data[indices, :1]).square().mean()
                (loss * sampler.weight).backward()
                optimizer.step()
                state.step += 1
                state.commit()
                if state.step == steps:
                    break
    return began, loops.weights(model)


@pytest.mark.parametrize(
    "stages",
    [
        pytest.param([(3, "ddp"), (2, "ddp"), (4, "ddp")], marks=pytest.mark.slow),
        [(2, "fsdp"), (3, "fsdp"), (2, "ddp")],
        pytest.param([(1, "ddp"), (3, "fsdp"), (1, "fsdp")], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_run_that_shrinks_and_grows_matches_one_that_does_not(tmp_path, stages):
    for stage, (world_size, wrap) in enumerate(stages):
        results = run_ranks(train_on_global_batches, world_size, tmp_path, 4 * (stage + 1), wrap)
        assert [began for began, _ in results] == [4 * stage] * world_size
    assert results[-1][1] == pytest.approx(train_on_global_batches(None, 12, None)[1], abs=1e-5)


def resume_with_batch_norm(path):
    model, optimizer = loops.build(norm=True)
    random.seed(5)  # the same on all ranks, unlike torch's
    with TrainState(path=path, model=model, optimizer=optimizer) as state:
        if not state.resumed:
            loops.take_step(model, optimizer)
            state.commit()
        return model.module[1].running_mean.tolist(), torch.rand(1).item(), random.random()


def test_new_ranks_get_rank_0s_buffers_and_generators_as_alike_as_the_old_ones(tmp_path):
    means, own, shared = zip(*run_ranks(resume_with_batch_norm, 2, tmp_path), strict=True)
    new_means, new_own, new_shared = zip(*run_ranks(resume_with_batch_norm, 4, tmp_path), strict=True)
    assert means[0] != means[1] and new_means == means[:1] * 4
    assert new_own[:2] == own and len(set(new_own)) == 4
    assert new_shared == shared[:1] * 4


class Tally:
    count = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]

    def reshard_state_dict(self, states, rank, world_size):
        return {"count": sum(state["count"] for state in states[rank::world_size])}


def parts_that_differ(rank):
    torch.manual_seed(rank)
    tally = Tally()
    tally.count = 10 + rank
    guard = StepGuard(torch.nn.Linear(2, 2))
    guard.load_state_dict({**guard.state_dict(), "split_from": 4 + rank})
    text = "same"
    # Equal, but the two pickle differently.
    return {
        "loss": 0.1 * rank,
        "local": torch.nn.Linear(2, 2),
        "tally": tally,
        "guard": guard,
        "equal": [text, text if rank else "".join(text)],
    }


@pytest.fixture(scope="module")
def saved_by_two(tmp_path_factory):
    def save_each():
        for name, part in parts_that_differ(dist.get_rank()).items():
            TrainState(path=root / name, **{name: part}).save()

    root = tmp_path_factory.mktemp("two")
    run_ranks(save_each, 2)
    return root


@pytest.mark.parametrize(("name", "words"), [("loss", ""), ("local", r" \(in weight\)")])
def test_a_part_that_differs_by_rank_cannot_be_resharded(saved_by_two, name, words):
    before = loops.contents(saved_by_two)
    with pytest.raises(StateMismatch, match=f"'{name}' differs between ranks 0 and 1{words}, .* by 2 ranks"):
        TrainState(path=saved_by_two / name, **{name: parts_that_differ(0)[name]})
    assert loops.contents(saved_by_two) == before


def test_a_part_is_resharded_if_it_is_equal_everywhere_or_says_how(saved_by_two, tmp_path):
    shutil.copytree(saved_by_two, tmp_path, dirs_exist_ok=True)
    assert TrainState(path=tmp_path / "tally", tally=Tally()).tally.count == 21
    guard = TrainState(path=tmp_path / "guard", guard=StepGuard(torch.nn.Linear(2, 2))).guard
    assert guard.state_dict()["split_from"] == 4
    assert TrainState(path=tmp_path / "equal", equal=None).equal == ["same", "same"]
