"""Failures from public reports, each recast as a small run that must match its fault-free reference."""

import json
import weakref

import pytest
import torch
import torch.distributed as dist

from tests.torch.forked import run_ranks
from tests.torch.guard import rig


def train(updates, count, *, before_step=None, kind="ddp", saved=None, stop=None):
    """Two ranks train with a rate that falls to zero, and compare themselves with one unguarded process."""
    rank = dist.get_rank()
    net, model, guard = rig.guarded(kind)
    plain = rig.Net()
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (model, plain)]
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, lambda at: 1 - at / updates) for each in optimizers]
    first = 0
    if saved is not None:
        first = saved["step"]
        net.load_state_dict(saved["model"])
        optimizers[0].load_state_dict(saved["optimizer"])
        schedules[0].load_state_dict(saved["schedule"])
        guard.load_state_dict(json.loads(saved["guard"]))
    outcomes, rates, expected_rates = [], [], []
    for step in range(stop or updates):
        batches = [rig.data(10 * step + each, count) for each in range(2)]
        for optimizer in optimizers:
            optimizer.zero_grad()
        if step >= first:
            if before_step:
                before_step(net.trap, rank, step)
            outcomes.append(guard.backward(rig.loss_of(model), batches[rank]))
            if outcomes[-1].should_step:
                rates.append(schedules[0].get_last_lr()[0])
                optimizers[0].step()
                schedules[0].step()
            expected_rates.append(schedules[1].get_last_lr()[0])
        rig.loss_of(plain)(rig.joined(batches)).backward()
        optimizers[1].step()
        schedules[1].step()
    weights = rig.weights_of(model)
    rig.assert_close(weights, rig.weights_of(plain))
    rig.assert_same_on_all_ranks(weights)
    assert rates == expected_rates
    assert [outcome.samples for outcome in outcomes] == [2 * count] * len(rates)
    return {
        "fired": net.trap.fired,
        "pieces": [outcome.pieces for outcome in outcomes],
        "rates": rates,
        "weights": [each.tolist() for each in weights],
        "step": stop,
        "model": net.state_dict() if stop else None,
        "optimizer": optimizers[0].state_dict() if stop else None,
        "schedule": schedules[0].state_dict() if stop else None,
        "guard": json.dumps(guard.state_dict()),
    }


def test_lone_oom_forward():
    def fault(trap, rank, step):
        trap.set(4 if (rank, step) == (1, 3) else 8, layer=2)

    healthy, struck = run_ranks(train, 2, 5, 8, before_step=fault)
    assert (healthy["fired"], healthy["pieces"]) == (0, [1] * 5)
    assert (struck["fired"], struck["pieces"][:4]) == (1, [1, 1, 1, 2])


def lone_oom_backward():
    sent, sent_at_fault = rig.count_all_reduces(), []

    def fault(trap, rank, step):
        sent.clear()
        trap.set(4 if (rank, step) == (1, 3) else 8, layer=1, phase="backward")
        trap.fire = lambda gradient: (sent_at_fault.append(len(sent)), rig.Trap.fire(trap))

    return len(train(5, 8, before_step=fault)["rates"]), sent_at_fault


def test_lone_oom_backward():
    assert run_ranks(lone_oom_backward, 2) == [(5, []), (5, [2])]


def traceback_holds_memory(chained):
    _, model, guard = rig.guarded("ddp")
    references, kept = [], []

    def hog():
        activations = torch.ones(1000)
        references.append(weakref.ref(activations))
        raise rig.out_of_memory()

    def loss_fn(piece):
        if dist.get_rank() == 1 and (not references or references[-1]() is not None):
            try:
                hog()
            except torch.OutOfMemoryError as error:
                kept.append(error)
                if chained:
                    raise RuntimeError("the encoder failed") from error
                raise
        return rig.loss_of(model)(piece)

    batches = [rig.data(rank, 8) for rank in range(2)]
    outcome = guard.backward(loss_fn, batches[dist.get_rank()])
    rig.assert_step(model, outcome, batches)
    return outcome


@pytest.mark.parametrize("chained", [False, True])
def test_traceback_holds_memory(chained):
    _, outcome = run_ranks(traceback_holds_memory, 2, chained)
    assert outcome.pieces == 2
    [report] = outcome.faults
    assert "in hog" in report
    assert "CUDA out of memory" in report


def reprobe_out_of_step(kind):
    rank = dist.get_rank()
    net, model, guard = rig.guarded(kind)
    shares = [rig.data(0, 45), rig.data(1, 19)]
    seen = []

    def loss_fn(piece):
        loss = rig.loss_of(model)(piece)
        seen.extend(piece[2].tolist())
        return loss

    for start in range(0, 45, 8):
        if (rank, start) == (0, 16):
            net.trap.set(3)
        model.zero_grad()
        batches = [tuple(field[start : start + 8] for field in share) for share in shares]
        numbers = torch.arange(len(shares[rank][0]))[start : start + 8]
        rig.assert_step(model, guard.backward(loss_fn, (*batches[rank], numbers)), batches)
    return net.trap.fired, seen


@pytest.mark.parametrize("kind", ["plain", "ddp"])
def test_reprobe_out_of_step(kind):
    assert run_ranks(reprobe_out_of_step, 2, kind) == [(2, list(range(45))), (0, list(range(19)))]


@pytest.mark.parametrize("count", [32, 30])
def test_effective_batch_kept(count):
    for result in run_ranks(train, 2, 4, count, before_step=lambda trap, rank, step: trap.set(8)):
        assert (result["fired"], result["pieces"]) == (2, [4] * 4)


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp", marks=pytest.mark.slow)])
def test_schedule_survives_shrink(kind):
    def halve_each_epoch(trap, rank, step):
        trap.set(8 >> (step // 3), layer=1, phase="backward")

    for result in run_ranks(train, 2, 9, 16, before_step=halve_each_epoch, kind=kind):
        assert (result["fired"], result["pieces"]) == (3, [2] * 3 + [4] * 3 + [8] * 3)
        assert result["rates"] == pytest.approx([0.5 * (1 - step / 9) for step in range(9)])


def test_resume_keeps_size():
    def run(saved=None, stop=None):
        saved = saved and saved[dist.get_rank()]
        return train(7, 8, before_step=lambda trap, rank, step: trap.set(2), saved=saved, stop=stop)

    first = run_ranks(run, 2, stop=3)
    assert [result["fired"] for result in first] == [2, 2]
    for resumed, unbroken in zip(run_ranks(run, 2, first), run_ranks(run, 2), strict=True):
        assert (resumed["fired"], resumed["pieces"]) == (0, [4] * 4)
        assert resumed["weights"] == unbroken["weights"]
