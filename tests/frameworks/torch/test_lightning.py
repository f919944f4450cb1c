import lightning
import psutil
import pytest

from examples.frameworks import train_lightning as example
from tests.frameworks import rig

# What a rank inherits from an agent that is the third of four Slurm tasks.
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NAME": "relit",
    "SLURM_NTASKS": "4",
    "SLURM_NNODES": "4",
    "SLURM_PROCID": "2",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "0",
    "SLURM_NODELIST": "node[1-4]",
}


@pytest.fixture(scope="module")
def gang():
    # Lightning reads the rank when it is imported, so preloading it is the harder case.
    resources = {"memory_limit": "384Mi", "env_vars": SLURM, "preload": ["lightning"]}
    with rig.gang_of(example.train, "pytorch", **resources) as gang:
        yield gang


class Children(lightning.Callback):
    def on_train_batch_end(self, *_):
        assert not psutil.Process().children()


def is_rank_zero():
    return bool(lightning.pytorch.utilities.rank_zero_only(lambda: True)())


def fabric_mean():
    fabric = lightning.Fabric()
    fabric.launch()
    return float(fabric.all_reduce(float(fabric.global_rank)))


def test_slurm_variables_do_not_decide_who_is_rank_zero(gang):
    assert gang.apply(is_rank_zero) == [True, False]


def test_out_of_memory_on_one_rank(gang):
    gang.check_out_of_memory({"batch_size": 32768}, keeps_processes=True, steps=2)


@pytest.mark.parametrize("options", [{}, {"strategy": "ddp", "devices": 2}, {"devices": 1, "num_nodes": 2}])
def test_it_starts_no_processes_of_its_own(gang, options):
    gang.check_training(callbacks=[Children()], **options)


def test_fabric_spans_the_gang(gang):
    assert gang.apply(fabric_mean) == [0.5, 0.5]


def test_preemption_is_noticed(gang):
    gang.check_preemption(enable_progress_bar=False, enable_model_summary=False)


def test_find_batch_size(gang):
    gang.check_batch_size(start=1024, most=12288, multiple_of=1024, kwargs={"steps": 4})


def test_the_example_runs():
    assert rig.run_example(example).count("'ranks': 2") == 2
