import os
import signal

import psutil
import pytest
import torch
import wandb
from torch.optim.optimizer import register_optimizer_step_post_hook

import relit
from examples.frameworks import train_wandb as example
from tests.frameworks import rig


@pytest.fixture(scope="module")
def gang():
    with rig.gang_of(
        example.train, "pytorch", memory_limit="384Mi", preload=["torch._dynamo", "wandb"]
    ) as gang:
        yield gang


def killed_once(victim, **kwargs):
    steps = []

    def count(*_):
        steps.append(None)
        if (len(steps), relit.context().rank, relit.context().attempt) == (4, victim, 0):
            os.kill(os.getpid(), signal.SIGKILL)

    with register_optimizer_step_post_hook(count):
        return example.train(**kwargs)


def leave_run_open(folder, **options):
    run = wandb.init(dir=folder, **options)
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    for number in loader:
        run.log({"number": int(number)})
    return run.id


def runs_in(folder):
    """The id of each offline folder, which `wandb sync` joins into runs by."""
    # A second folder of one run in the same second has a number after the id.
    return [path.name.split("-")[3] for path in sorted(folder.glob("wandb/offline-run-*"))]


def test_out_of_memory_on_one_rank(gang, tmp_path):
    gang.check_out_of_memory({"batch_size": 32768}, keeps_processes=True, steps=2, folder=str(tmp_path))
    assert len(set(runs_in(tmp_path))) == 3


@pytest.mark.parametrize("victim", [0, 1], ids=["the logging rank", "its peer"])
def test_a_recovered_call_continues_one_run(gang, tmp_path, victim):
    remote = relit.fn(killed_once).to(gang.compute, recovery=relit.Recovery(restarts=1))
    results = remote(victim, steps=6, folder=str(tmp_path))
    assert [attempt.fault and attempt.fault.rank for attempt in remote.attempts] == [victim, None]
    assert set(runs_in(tmp_path)) == {results[0]["run"]}
    rig.check_synchronised(results)


def test_each_call_and_rank_has_a_run_of_its_own_and_may_fork(gang, tmp_path):
    first, second = (gang.apply(leave_run_open, str(tmp_path)) for _ in range(2))
    assert len({*first, *second}) == 4


def test_an_id_that_the_code_gives_is_kept(gang, tmp_path):
    assert gang.apply(leave_run_open, str(tmp_path), id="mine", on_rank_1={"id": "yours"}) == [
        "mine",
        "yours",
    ]


def test_find_batch_size_leaves_no_runs(gang, tmp_path):
    gang.check_batch_size(start=1024, most=12288, multiple_of=1024, kwargs={"folder": str(tmp_path)})
    assert len(runs_in(tmp_path)) == 1


def test_its_helper_ends_with_the_gang(tmp_path):
    with rig.gang_of(leave_run_open, "spmd", workers=1) as gang:
        gang.train(str(tmp_path))
        helpers = psutil.Process(gang.pids()[0]).children()
        assert any("wandb-core" in helper.name() for helper in helpers)
    assert not any(helper.is_running() for helper in helpers)


def test_the_example_runs():
    assert rig.run_example(example).count("'ranks': 2") == 2
