"""SIGTERM without a launcher, and the end of a whole program."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time

import pytest

from relit.faults.errors import Preempted
from relit.torch import TrainState
from relit.torch.state import vote
from tests.torch.forked import run_ranks
from tests.torch.state import loops

N = 6


def sigterm():
    os.kill(os.getpid(), signal.SIGTERM)


def train_until_signalled(path, early, late, steps=40, step=N):
    """Rank `early` is signalled just before the end of a step, and rank `late` just inside the next."""
    reached = []

    def before_commit(state):
        reached.append(state.step)
        if state.step == step and loops.rank() == early:
            sigterm()

    def after_commit(state):
        if state.step == step and loops.rank() == late:
            sigterm()

    with pytest.raises(Preempted) as stop:
        loops.train(
            steps,
            path=path,
            save_every="1000 commits",
            before_commit=before_commit,
            after_commit=after_commit,
        )
    return reached[-1], stop.value.fault, str(stop.value)


@pytest.fixture(scope="module")
def reference():
    return run_ranks(loops.train, 2, 15)[0]["weights"]


@pytest.mark.parametrize(("early", "late"), [(0, 1), (0, None), (1, None), (None, 1)])
def test_sigterm_skew(tmp_path, reference, early, late):
    (last, fault, message), other = run_ranks(train_until_signalled, 2, tmp_path, early, late)
    assert other == (last, fault, message)
    assert N <= last <= N + 2
    assert (fault.kind, fault.rank) == ("preempted", late if early is None else early)
    assert f"stopped at commit {last}, which is saved in {tmp_path}" in message
    assert loops.whole_commits(tmp_path) == [last]
    assert len(list(tmp_path.glob("commit-*"))) == 1

    for resumed in run_ranks(loops.train, 2, 15, path=tmp_path):
        assert (resumed["began"], resumed["weights"]) == (last, reference)


def race_through_commits(path):
    state = TrainState(path=path, step=0)
    with pytest.raises(Preempted):
        for state.step in range(1, 2000):
            if state.step == 1200 and loops.rank() == 2:
                sigterm()
            state.commit()
    return state.step


def test_ranks_stop_together_when_quick_steps_share_a_vote(tmp_path):
    stops = run_ranks(race_through_commits, 3, tmp_path)
    assert stops == loops.whole_commits(tmp_path)[-1:] * 3
    assert 1200 <= stops[0] <= 1217


def take_slow_steps():
    vote._SLOW_STEP_US = 1000
    state = TrainState(step=0)
    with pytest.raises(Preempted, match="not saved, since the TrainState has no path"):
        for state.step in range(1, 20):
            time.sleep(0.002)
            if state.step == N and loops.rank() == 1:
                sigterm()
            state.commit()
    return state.step


def test_after_slow_steps_ranks_stop_at_the_very_next_commit():
    assert run_ranks(take_slow_steps, 2) == [N, N]


def test_the_users_own_handler_still_runs_and_gets_the_signal_back():
    calls = []
    signal.signal(signal.SIGTERM, handler := lambda *_: calls.append(1))
    with TrainState(step=0) as state:
        sigterm()
        with pytest.raises(Preempted):
            state.commit()
        state.commit()  # the notice has been served
    assert calls == [1]
    assert signal.getsignal(signal.SIGTERM) is handler


def be_signalled_after_training(path):
    def train():
        state = TrainState(path=path, step=0)
        for state.step in (1, 2, 3):
            state.commit()

    train()
    sigterm()
    time.sleep(60)


def test_sigterm_after_the_loop_saves_the_last_commit_and_ends_the_process(tmp_path):
    assert run_ranks(be_signalled_after_training, 1, tmp_path, may_die=True) == [-signal.SIGTERM]
    assert loops.whole_commits(tmp_path)[-1] == 3


def terminate_a_forked_child():
    with TrainState(step=0):
        forks = multiprocessing.get_context("fork")
        started = forks.Event()
        child = forks.Process(target=lambda: (started.set(), time.sleep(60)))
        child.start()
        started.wait()
        child.terminate()
        child.join()
    return child.exitcode


def test_a_forked_child_can_still_be_terminated():
    assert run_ranks(terminate_a_forked_child, 1) == [-signal.SIGTERM]


class SlowToSave:
    def state_dict(self):
        time.sleep(0.05)
        return {}

    def load_state_dict(self, state):
        pass


def test_it_warns_beforehand_when_saving_outlasts_the_grace_period(tmp_path, recwarn):
    with TrainState(path=tmp_path / "roomy", grace_period=3600, slow=SlowToSave()) as state:
        state.commit()
        state.commit()
    assert not recwarn
    with TrainState(path=tmp_path / "tight", grace_period=0.04, slow=SlowToSave()) as state:
        state.commit()
        with pytest.warns(RuntimeWarning, match="longer than the grace period of 0.04 s"):
            state.commit()


PROGRAM = """
import os, signal, sys
import torch.distributed as dist
from relit.torch import TrainState
from tests.torch.state import loops

def main(path, steps, stop_at):
    model, optimizer = loops.build()
    state = TrainState(path=path, snapshot_every=100, model=model, optimizer=optimizer, step=0)
    while state.step < steps:
        if state.step == stop_at and "RANK" not in os.environ:
            raise KeyboardInterrupt
        if state.step == stop_at and loops.rank() == 0:
            os.kill(os.getppid(), signal.SIGTERM)
        loops.take_step(model, optimizer)
        state.step += 1
        state.commit()

if "RANK" in os.environ:
    dist.init_process_group("gloo")
try:
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
finally:
    if dist.is_initialized():
        dist.destroy_process_group()
"""
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--nproc-per-node=2",
    "--rdzv-backend=c10d",
    "--local-addr=127.0.0.1",
]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0"]


def run_program(tmp_path, launcher, *arguments):
    (tmp_path / "program.py").write_text(PROGRAM)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, *launcher, tmp_path / "program.py", tmp_path / "run", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=170)


@pytest.mark.slow
def test_an_interrupted_script_saves_its_last_commit_as_it_exits(tmp_path):
    assert "KeyboardInterrupt" in run_program(tmp_path, [], 20, 7).stderr
    assert loops.whole_commits(tmp_path / "run") == [1, 7]


@pytest.mark.slow
def test_under_torchrun_the_last_commit_is_saved_after_the_group_is_destroyed(tmp_path):
    finished = run_program(tmp_path, TORCHRUN, 9, -1)
    assert finished.returncode == 0, finished.stderr
    assert loops.whole_commits(tmp_path / "run") == [1, 9]


@pytest.mark.slow
def test_sigterm_to_torchrun_stops_and_saves_all_ranks(tmp_path):
    stopped = run_program(tmp_path, TORCHRUN, 10**9, 5)
    last = loops.whole_commits(tmp_path / "run")[-1]
    assert last > 5
    assert stopped.stderr.count(f"All ranks stopped at commit {last}, which is saved") >= 2, stopped.stderr
