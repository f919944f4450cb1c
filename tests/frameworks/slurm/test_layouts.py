"""One Compute gives every framework the same ranks and GPUs. The testbed's GPUs have no driver."""

import os

import pytest

import relit
from tests.slurm import cluster


def own_gpu(local_rank):
    return os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"].split(",")[local_rank]


def in_pytorch():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    place = dist.get_rank(), dist.get_world_size(), own_gpu(int(os.environ["LOCAL_RANK"]))
    dist.destroy_process_group()
    return place


def in_horovod():
    import horovod.torch as hvd
    import torch

    hvd.init()
    return hvd.rank(), int(hvd.allreduce(torch.ones(1), op=hvd.Sum)), own_gpu(hvd.local_rank())


def in_tensorflow():
    import tensorflow as tf

    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    size = int(strategy.reduce("SUM", strategy.run(lambda: tf.constant(1.0)), axis=None))
    return strategy.cluster_resolver.task_id, size, own_gpu(int(os.environ["LOCAL_RANK"]))


@pytest.mark.timeout(400)
@pytest.mark.parametrize("framework", ["horovod", "tensorflow"])
def test_the_same_ranks_and_gpus_as_pytorch(framework):
    cluster.require()
    function = {"horovod": in_horovod, "tensorflow": in_tensorflow}[framework]
    compute = relit.Compute(cpus=2, gpus=2, backend=relit.Slurm(flags=["--ntasks-per-node=1"]))
    with relit.fn(in_pytorch).to(compute.distribute("pytorch", workers=2)) as remote:
        places = remote()
        assert [place[:2] for place in places] == [(rank, 4) for rank in range(4)]
        assert len({gpu for *_, gpu in places}) == 4
        assert len({node for *_, (node, _) in places}) == 2
        with relit.fn(function).to(compute.distribute(framework, workers=2)) as other:
            assert other() == places
