"""Two ranks of one Slurm node. Run it on the testbed's head, as .ci/parts/frameworks does."""

import os

import pytest

import relit
from examples.frameworks import train_fastai as example
from tests import support
from tests.frameworks import rig
from tests.slurm import cluster


def job():
    return os.environ["SLURM_JOB_ID"], os.uname().nodename


@pytest.mark.timeout(400)
def test_an_out_of_memory_and_the_retry_stay_in_one_job():
    cluster.require()
    compute = relit.Compute(cpus=2, memory_limit="1Gi", backend="slurm").distribute("pytorch", num_proc=2)
    gang = rig.Gang(example.train, compute)
    with gang.train:
        [(number, node)] = set(gang.apply(job))
        assert node in cluster.NODES
        gang.check_training()
        gang.check_out_of_memory({"size": 1024}, keeps_processes=True, steps=1, rate=2e-3)
        assert set(gang.apply(job)) == {(number, node)}
        gang.apply.teardown()
    support.wait_until(lambda: not cluster.leftovers(), "the job to end")
