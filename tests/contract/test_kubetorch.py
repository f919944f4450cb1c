"""Programs in the idioms of Kubetorch's users, with only the import changed."""

import asyncio
import json
import os
import secrets
import sys
import tempfile
import textwrap
import threading
import time
from pathlib import Path

import pytest

import relit as kt
from tests.contract import work
from tests.support import run_program


class Trainer:
    """It resumes from whichever worker's own disk has the latest epoch."""

    def __init__(self, run):
        self.checkpoint = Path(tempfile.gettempdir(), f"{run}-{os.environ['POD_NAME']}.json")
        self.epoch = json.loads(self.checkpoint.read_text()) if self.checkpoint.exists() else 0

    def train(self, stall_at=None):
        import torch
        import torch.distributed as dist

        if not dist.is_initialized():
            dist.init_process_group("gloo")
        latest = torch.tensor([self.epoch])
        dist.all_reduce(latest, dist.ReduceOp.MAX)
        self.epoch = int(latest)
        if self.epoch == stall_at:
            print("stalling", flush=True)
            if dist.get_rank() == 1:
                time.sleep(300)
        dist.barrier()
        self.epoch += 1
        return self.epoch, dist.get_world_size()

    def save_checkpoint(self):
        self.checkpoint.write_text(json.dumps(self.epoch))
        return str(self.checkpoint)


@pytest.fixture
def interrupted(site, output, background, tmp_path):
    """Gives a trainer at epoch 2, and takes a worker from it once it stalls there and has saved."""
    trainers = []

    def start(take, **distribution):
        compute = site.compute(env_vars={"TMPDIR": str(tmp_path)}).distribute(
            "pytorch", workers=2, **distribution
        )
        arguments = {"run": secrets.token_hex(4)}
        trainers.append(trainer := kt.cls(Trainer).to(compute, init_args=arguments))
        assert [trainer.train(), trainer.train()] == [[(1, 2)] * 2, [(2, 2)] * 2]

        def strike():
            output.wait_for("stalling", 2)
            assert len(trainer.save_checkpoint(workers="ready")) == 2
            take(trainer, 1)

        return trainer, arguments, background(strike)

    yield start
    for trainer in trainers:
        trainer.teardown()


@pytest.mark.slow
def test_catch_anything_and_call_again_with_restart_procs(site, interrupted):
    trainer, _, striking = interrupted(site.preempt)
    with pytest.raises(kt.PodTerminatedError) as caught:
        trainer.train(stall_at=2)
    striking.result(60)
    assert (caught.value.status_code, caught.value.evicted) == (503, True)
    assert trainer.train(restart_procs=True) == [(3, 2)] * 2


@pytest.mark.slow
def test_count_the_pods_that_are_left_and_distribute_again(site, interrupted):
    trainer, arguments, striking = interrupted(site.lose)
    compute, survivor = trainer.compute, trainer.compute.pod_names()[0]
    with pytest.raises(kt.WorkerMembershipChanged) as caught:
        trainer.train(stall_at=2)
    striking.result(60)
    assert caught.value.is_critical
    compute.distribute("pytorch", workers=len(compute.pod_names()), port=20000 + os.getpid() % 10000)
    trainer = kt.cls(Trainer).to(compute, init_args=arguments)
    assert (trainer.train(), compute.pod_names()) == ([(3, 1)], [survivor])


def test_layout_settings_and_explicit_json(site):
    compute = site.compute(allowed_serialization=["json"]).distribute(workers=2, monitor_members=False)

    with kt.fn(describe).to(compute) as remote:
        (pair, addresses), other = remote((1, 2))
        assert pair == {"1": [1, 2]}
        assert len(addresses) == 2 and addresses == sorted(addresses) == other[1]
        with pytest.raises(ValueError, match="Serialization format 'pickle' not allowed"):
            remote(1, serialization="pickle")
        with pytest.raises(TypeError, match="not JSON serializable"):
            remote(threading.Event)
        with pytest.raises(kt.WorkerLost) as caught:
            remote("exit")
        assert not isinstance(caught.value, kt.WorkerMembershipChanged)


def describe(value):
    if value == "exit":
        work.strike_one("exit")
    return {1: value}, kt.distributed.pod_ips()


def test_decorated_definitions_are_deployed_by_one_program_and_called_by_another(site, tmp_path):
    suffix = secrets.token_hex(3)
    (tmp_path / "services.py").write_text(
        textwrap.dedent(f"""
        import os
        import relit as kt

        @kt.compute(cpus=0.25, name="ranks-{suffix}", secrets=[kt.secret(provider="openai")])
        @kt.distribute("spmd", workers=2)
        def ranks():
            return int(os.environ["RANK"]), type(ranks).__name__, os.environ["OPENAI_API_KEY"]

        @kt.compute(cpus=0.25, name="tally-{suffix}")
        @kt.autoscale(min_scale=1, max_scale=5)
        @kt.async_
        class Tally:
            total = 0

            def add(self, amount):
                self.total += amount
                return self.total
        """)
    )
    deploy = """
    import services
    from relit.api.decorators import declared_in

    try:
        services.ranks()
    except ValueError as error:
        print("before:", error)
    print("deployed:", [name for name, handle in declared_in(services).items() if handle.deploy()])
    """
    call = """
    import asyncio
    from services import Tally, ranks

    with ranks, Tally:
        print(ranks(), [asyncio.run(Tally.add(2)) for _ in range(2)])
    """
    environment = {**site.environment, "OPENAI_API_KEY": "k"}
    deployed = run_program(tmp_path, deploy, env=environment)
    assert "[(0, 'function', 'k'), (1, 'function', 'k')] [2, 4]" in run_program(
        tmp_path, call, env=environment
    )
    assert "before: There is no running gang" in deployed
    assert "deployed: ['ranks', 'Tally']" in deployed


@pytest.mark.slow
def test_freeze_keeps_the_code_and_the_image_that_a_gang_has(site, tmp_path):
    (tmp_path / "model.py").write_text(
        "class Model:\n def __init__(s, n): s.n = n\n def get(s): return 'old', s.n"
    )
    program = """
    import pathlib
    import relit as kt
    from model import Model

    compute = kt.Compute(cpus=0.25, image=kt.Image().run_bash("echo step-$((0+1))"))
    kt.cls(Model).to(compute, init_args={"n": 1})
    file = pathlib.Path("model.py")
    file.write_text(file.read_text().replace("old", "newer"))
    compute.image.run_bash("echo step-$((1+1))")
    compute.freeze = True
    print("frozen:", kt.cls(Model).to(compute, init_args={"n": 2}).get(), flush=True)
    compute.freeze = False
    print("thawed:", kt.cls(Model).to(compute, init_args={"n": 3}).get())
    """
    output = run_program(tmp_path, program, env=site.environment)
    events = ["step-1", "frozen: ('old', 2)", "step-2", "thawed: ('newer', 3)"]
    assert [event for line in output.splitlines() for event in events if event in line] == events


def test_remote_dir_runs_code_that_is_on_the_worker_already(site, tmp_path, monkeypatch):
    for folder, answer in (("here", "client"), ("baked", "worker")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"{folder}_code.py").write_text(f"def where(): return {answer!r}")
    monkeypatch.syspath_prepend(tmp_path / "here")
    from here_code import where

    compute = site.compute(image=kt.Image().copy(tmp_path / "baked"))
    try:
        with kt.fn(work.run).to(compute) as run:
            folder = os.path.join(run(os.getenv, "RELIT_FILES"), "baked")
            remote = kt.fn(where, remote_dir=folder, remote_import_path="baked_code")
            assert asyncio.run(remote.to_async(compute))() == "worker"
    finally:
        del sys.modules["here_code"]
