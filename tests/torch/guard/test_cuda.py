"""The CPU tests' ranks again on GPUs, and faults that only the CUDA allocator can give."""

import warnings

import pytest
import torch
import torch.distributed as dist

from relit.torch import Samples, StepGuard
from tests.torch.forked import new_group, run_ranks
from tests.torch.guard import rig, test_ranks
from tests.torch.guard.test_real_memory import MIB, Deep, samples_of

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.device_count(), reason="needs a CUDA device"),
]

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="NCCL needs a GPU for each of two ranks")
every_layout = pytest.mark.parametrize(
    ("backend", "kind"),
    [("gloo", "plain"), ("gloo", "ddp"), *(pytest.param("nccl", kind, marks=two_gpus) for kind in rig.KINDS)],
)


def on_gpus(backend, function, *args, **kwargs):
    """Two ranks. On gloo they share a GPU."""

    def rank_main():
        rig.device = torch.device("cuda", dist.get_rank() if backend == "nccl" else 0)
        torch.cuda.set_device(rig.device)
        new_group(backend)
        return function(*args, **kwargs)

    return run_ranks(rank_main, 2)


@every_layout
def test_faults_at_random_layers_and_ranks(backend, kind):
    assert min(on_gpus(backend, test_ranks.random_faults, kind, seed=2, steps=20, checkpointing="hooks")) > 0


@every_layout
def test_autocast_and_a_scaler(backend, kind):
    assert on_gpus(backend, test_ranks.mixed_precision, kind) == [(2, [1024, 512]), (0, [1024, 512])]


@every_layout
def test_on_unfit_raise_raises_on_every_rank(backend, kind):
    assert [fault.rank for fault in on_gpus(backend, test_ranks.raises, kind)] == [1, 1]


def allow(size_bytes):
    torch.cuda.empty_cache()
    capacity = torch.cuda.get_device_properties(rig.device).total_memory
    fraction = 1.0 if size_bytes is None else (torch.cuda.memory_reserved() + size_bytes) / capacity
    torch.cuda.set_per_process_memory_fraction(fraction)


def under_the_allocators_limit(kind):
    def on_device(*activation_mib):
        return Samples(sample.to(rig.device) for sample in samples_of(*activation_mib))

    model = rig.wrap(Deep().to(rig.device), kind)
    guard = StepGuard(model)
    guard.backward(model, on_device(0.1))  # cuBLAS takes its workspace
    model.zero_grad()
    # Four that fit in pairs, one that fits only with its activations on the host, and one that never does.
    batch = on_device(8, 8, 8, 8, 32, 400) if dist.get_rank() else on_device(1)
    warnings.simplefilter("ignore")
    allow(320 * MIB)
    outcome = guard.backward(model, batch)
    allow(None)
    plain = Deep().to(rig.device).double()
    plain([sample.double() for sample in on_device(1, 8, 8, 8, 8, 32)]).backward()
    rig.assert_close(rig.gradients_of(model), rig.gradients_of(plain), 1e-4)
    rig.assert_same_on_all_ranks(rig.gradients_of(model))
    return outcome


@every_layout
def test_one_rank_splits_offloads_and_drops_under_the_cuda_allocator(backend, kind):
    healthy, struck = on_gpus(backend, under_the_allocators_limit, kind)
    assert (healthy.samples, healthy.dropped, healthy.faults) == (6, 1, [])
    assert struck.dropped_indices == [5]
    assert all("CUDA out of memory" in fault for fault in struck.faults)
