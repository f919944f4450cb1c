import jax
import pytest

from examples.frameworks import train_jax as example
from tests.frameworks import rig


@pytest.fixture(scope="module")
def gang():
    # JAX would take its rank from these, and they describe the agent.
    slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_NODELIST": "node1", "SLURM_NTASKS": "1"}
    slurm |= {"SLURM_PROCID": "0", "SLURM_LOCALID": "0"}
    with rig.gang_of(example.train, "jax", memory_limit="768Mi", env_vars=slurm) as gang:
        yield gang


def train_and_shut_down():
    try:
        return example.train()
    finally:
        jax.distributed.shutdown()


def test_out_of_memory_on_one_rank(gang):
    gang.check_out_of_memory({"batch_size": 65536}, keeps_processes=False, steps=2)


def test_every_call_may_initialise_and_shut_down(gang):
    before = gang.pids()
    for _ in range(2):
        rig.check_synchronised(gang.apply(train_and_shut_down))
    assert gang.pids() == before


def test_it_listens_only_on_loopback(gang):
    gang.check_training()
    assert rig.listening_addresses(gang.pids()) == {"127.0.0.1"}


@pytest.mark.parametrize("rank", [0, 1], ids=["the coordinator", "its peer"])
def test_killing_a_rank(gang, rank):
    gang.check_kill(rank)


def test_preemption_is_noticed(gang):
    gang.check_preemption()


def test_a_rank_that_dies_between_calls_costs_no_call(gang):
    gang.check_loss_between_calls()


def test_find_batch_size(gang):
    gang.check_batch_size(start=1024, most=24576, multiple_of=1024, kwargs={"steps": 2})


def test_the_example_runs():
    assert rig.run_example(example).count("'ranks': 2") == 2
