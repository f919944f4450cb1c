"""NCCL and the CUDA allocator. One GPU is enough for all but the tests of several ranks."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import relit
from tests import support
from tests.contract import work

pytestmark = pytest.mark.gpu


def train(how=None, victim=0, backend="nccl"):
    dist.init_process_group(backend)
    try:
        device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
        model = DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
        for step in range(3):
            if how and step == 2 and dist.get_rank() == victim:
                strike(how, device)
            model(torch.randn(8, 64, device=device)).sum().backward()
        return model.module.weight.grad.sum().item()
    finally:
        dist.destroy_process_group()


def strike(how, device):
    if how == "oom":
        torch.empty(1 << 42, device=device)
    if how == "sticky":
        torch.ones(2, device=device)[torch.tensor([5], device=device)].item()
    work.strike(how)


def ranks_agree(run, **keywords):
    return len(set(run(train, **keywords))) == 1


@pytest.fixture(params=[False, True], ids=["default", "nccl_abort"])
def run(request):
    workers = min(2, support.gpu_count())
    compute = relit.Compute(gpus=1).distribute("pytorch", workers=workers, nccl_abort=request.param)
    with relit.fn(work.run).to(compute) as run:
        yield run


def test_an_out_of_memory_keeps_the_failed_ranks_process(run):
    pids = run(os.getpid)
    with pytest.raises(relit.OutOfMemory, match="CUDA out of memory") as raised:
        run(train, "oom")
    assert isinstance(raised.value, torch.cuda.OutOfMemoryError)
    assert (raised.value.fault.kind, raised.value.fault.rank) == ("device_oom", 0)
    assert ranks_agree(run)
    assert run(os.getpid)[0] == pids[0]


@pytest.mark.parametrize("how", ["SIGKILL", "sticky"])
def test_a_dead_or_poisoned_rank_is_forked_again(run, how):
    with pytest.raises(relit.RemoteError) as raised:
        run(train, how)
    assert raised.value.fault.rank == 0
    assert 0 in raised.value.replaced
    assert ranks_agree(run)


def test_each_rank_is_on_a_gpu_of_its_own():
    def own():
        assert torch.cuda.current_device() == int(os.environ["LOCAL_RANK"])
        return str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)

    with relit.fn(own).to(relit.Compute(gpus=support.gpu_count()).distribute("pytorch")) as remote:
        assert len(set(remote())) == support.gpu_count()


def test_ranks_that_share_a_gpu_are_capped_and_train_over_gloo():
    compute = relit.Compute(gpus=0.25, gpu_memory="1Gi").distribute("pytorch", workers=2)
    with relit.fn(work.run).to(compute) as run:
        with pytest.raises(relit.OutOfMemory):
            run(lambda: len(torch.empty(2 << 30, dtype=torch.uint8, device="cuda")))
        assert ranks_agree(run, backend="gloo")
