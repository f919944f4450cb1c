import pytest
import torch

import relit
from examples.frameworks import train_fastai as example
from tests.frameworks import rig


@pytest.fixture(scope="module")
def gang():
    with rig.gang_of(example.train, "pytorch", workers=1, num_proc=2, cpus=2, memory_limit="1Gi") as gang:
        yield gang


def device_of_loaders():
    return example.pictures(batch_size=2, steps=1, size=8).one_batch()[0].device.index


def test_lr_find_then_fine_tune(gang):
    gang.check_training()


def test_out_of_memory_on_one_rank(gang):
    gang.check_out_of_memory({"size": 1024}, keeps_processes=True, steps=1, rate=2e-3)


# Each probe fills a GiB with a ResNet's activations, on the CPU.
@pytest.mark.timeout(400)
def test_find_batch_size(gang):
    kwargs = {"size": 128, "steps": 4, "rate": 2e-3}
    gang.check_batch_size(start=8, most=256, multiple_of=8, steps=2, kwargs=kwargs)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_loaders_built_before_distrib_ctx_land_on_the_ranks_own_gpu():
    with relit.fn(device_of_loaders).to(relit.Compute(gpus=2).distribute("pytorch")) as remote:
        assert remote() == [0, 1]
