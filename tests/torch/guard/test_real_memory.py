"""Allocations that really fail, under relit's limit on a process's memory."""

import os
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from relit.rank import memory
from relit.torch import Samples, StepGuard
from tests.torch.forked import run_ranks
from tests.torch.guard import rig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory limit needs Linux")

MIB = 2**20
DEPTH = 12


class Deep(nn.Module):
    """A sample of `rows` rows saves `DEPTH` activations of `rows / 8192` MiB each."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(DEPTH))

    def forward(self, samples):
        hidden = torch.cat([sample.expand(-1, 32) for sample in samples])
        for layer in self.layers:
            hidden = layer(hidden)
        parts = hidden.square().mean(1).split([len(sample) for sample in samples])
        return torch.stack([part.mean() for part in parts]).mean()


def samples_of(*activation_mib):
    return Samples(torch.linspace(-1, mib, int(mib * 8192))[:, None] for mib in activation_mib)


def limited_steps(kind, batches_by_step, directory):
    rank = dist.get_rank()
    model = rig.wrap(Deep(), kind)
    guard = StepGuard(model, offload_dir=directory)
    guard.backward(model, samples_of(0.01))
    warnings.simplefilter("ignore")
    reports = []
    for sizes in batches_by_step:
        model.zero_grad()
        batch = samples_of(*sizes[rank])
        memory.set_limit(32 * MIB)
        outcome = guard.backward(model, batch)
        memory.set_limit(None)
        plain = Deep().double()
        kept = [mib for each in sizes for mib in each if mib < 20]
        plain([sample.double() for sample in samples_of(*kept)]).backward()
        rig.assert_close(rig.gradients_of(model), rig.gradients_of(plain), 1e-4)
        assert outcome.samples == len(kept)
        assert all("can't allocate memory" in fault for fault in outcome.faults)
        reports.append((outcome.pieces, len(outcome.faults), outcome.dropped_indices))
    return reports


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_split_then_offload_then_drop(kind, tmp_path):
    small = [0.1, 0.1]
    steps = [
        (small, [0.7] * 4),  # 34 MiB of activations
        (small, [0.7] * 4),
        (small, [0.1] * 4),
        ([3.5], small),  # 42 MiB in one sample
        ([0.1, 40], small),  # not even one activation fits
    ]
    first, second = run_ranks(limited_steps, 2, kind, steps, tmp_path)
    assert first == [(1, 0, [])] * 3 + [(1, 1, []), (1, 2, [1])]
    assert second == [(2, 1, []), (2, 0, [])] + [(1, 0, [])] * 3
    assert os.listdir(tmp_path) == []


def freed_after_backward_fails():
    weight = nn.ParameterList([torch.ones(())])
    used = []

    def fail(gradient):
        raise rig.out_of_memory()

    def loss_fn(piece):
        used.append(memory.used_bytes())
        waiting = (weight[0] * torch.ones(4 * MIB)).exp().mean()
        failing = weight[0] * 2
        if len(piece) > 1:
            failing.register_hook(fail)
        return waiting + failing

    guard = StepGuard(weight)
    memory.set_limit(256 * MIB)
    guard.backward(loss_fn, torch.ones(2))
    return used[1] - used[0]


def test_a_branch_that_backward_never_reached_is_freed_before_the_retry():
    [kept_bytes] = run_ranks(freed_after_backward_fails, 1, group=False)
    assert kept_bytes < 8 * MIB


def disk_is_full():
    import resource

    model = Deep()
    guard = StepGuard(model)
    resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB))
    memory.set_limit(32 * MIB)
    with pytest.warns(UserWarning, match="no room on disk.*offload_dir="):
        return guard.backward(model, samples_of(0.1, 3.5)).dropped_indices


def test_a_full_disk_drops_the_sample_and_says_why():
    assert run_ranks(disk_is_full, 1, group=False) == [[1]]


def on_a_gpu():
    model = Deep().cuda()
    guard = StepGuard(model)
    batch = Samples(sample.cuda() for sample in samples_of(8, 8, 8, 8, 32))
    model(batch).backward()
    expected = rig.gradients_of(model)
    model.zero_grad()
    torch.cuda.empty_cache()
    capacity = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 320 * MIB) / capacity)
    outcome = guard.backward(model, batch)
    rig.assert_close(rig.gradients_of(model), expected, 1e-4)
    return outcome


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_split_and_offload_under_the_cuda_allocator():
    [outcome] = run_ranks(on_a_gpu, 1, group=False)
    assert (outcome.samples, outcome.dropped) == (5, 0)
    assert "CUDA out of memory" in outcome.faults[-1]
