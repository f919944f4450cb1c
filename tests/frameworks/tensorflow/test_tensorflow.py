import pytest

from examples.frameworks import train_tensorflow as example
from tests.frameworks import rig


@pytest.fixture(scope="module")
def gang():
    with rig.gang_of(example.train, "tf", memory_limit="768Mi", env_vars=example.KERAS_2) as gang:
        yield gang


def test_out_of_memory_on_one_rank(gang):
    gang.check_out_of_memory({"batch_size": 65536}, keeps_processes=False, steps=2)


def test_calls_that_succeed_keep_their_processes(gang):
    before = gang.pids()
    gang.check_training(steps=1)
    gang.check_training(batch_size=8, steps=2)
    assert gang.pids() == before


def test_killing_the_chief(gang):
    gang.check_kill(0)


def test_preemption_is_noticed(gang):
    gang.check_preemption()


def test_a_rank_that_dies_between_calls_costs_no_call(gang):
    gang.check_loss_between_calls()


def test_find_batch_size(gang):
    gang.check_batch_size(start=2048, most=24576, multiple_of=2048, kwargs={"steps": 50}, steps=2)


def test_the_example_runs():
    assert rig.run_example(example).count("'ranks': 2") == 2
