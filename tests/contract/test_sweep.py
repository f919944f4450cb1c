import os

import pytest

import relit
from tests.contract import work
from tests.support import ROOT, run_program


def look_and_litter(how=None):
    """What a trial finds of those before it. Then it leaves as much behind as it can."""
    found = (getattr(work, "litter", None), os.environ.get("LITTER"))
    work.litter = os.environ["LITTER"] = "left over"
    if how and relit.context().attempt == 0:
        work.strike_one(how)
    return {"found": found, "worker": os.environ["POD_NAME"], "agent": os.getppid(), "at": relit.context()}


def test_trials_share_warm_gangs_and_nothing_else(site):
    compute = site.compute(memory_limit="128Mi").distribute("spmd", workers=2)
    hows = [None, "raise", "allocate", None, "SIGKILL", None, None, None]
    trials = relit.sweep(look_and_litter, [{"how": how} for how in hows], compute, parallel=2)

    assert [trial.config["how"] for trial in trials] == hows
    kinds = [trial.error and trial.error.fault.kind for trial in trials]
    assert kinds == [None, "other", "host_oom", None, "crash", None, None, None]
    assert isinstance(trials[1].error, ValueError)
    assert all((trial.result is None) == (trial.error is not None) for trial in trials)
    seen = [(trial, each) for trial in trials for each in trial.result or ()]
    assert {each["found"] for _, each in seen} == {(None, None)}
    assert all(each["at"].trial == trial.id for trial, each in seen)
    assert len({trial.id for trial in trials}) == len(trials)
    # No worker and no template was started a second time.
    assert len({(each["worker"], each["agent"]) for _, each in seen}) <= 4
    assert not compute.is_up()


def test_each_trial_has_all_the_restarts_of_its_recovery(site):
    compute = site.compute().distribute("spmd", workers=2)
    trials = relit.sweep(
        look_and_litter, [{"how": "SIGKILL"}] * 3, compute, recovery=relit.Recovery(restarts=1)
    )
    assert [[each["at"].attempt for each in trial.result] for trial in trials] == [[1, 1]] * 3
    assert [[each.fault and each.fault.kind for each in trial.attempts] for trial in trials] == [
        ["crash", None]
    ] * 3


def test_trials_run_side_by_side_and_a_lost_host_fails_only_its_own(site, background, output):
    def trial(wait):
        if wait:
            work.announce_and_wait()
        return work.rank()

    compute = site.compute().distribute("spmd", workers=2)
    configs = [{"wait": wait} for wait in (True, True, False, False)]
    sweeping = background(relit.sweep, trial, configs, compute, parallel=2)
    output.wait_for("waiting", 4)
    remotes = handles_of_gangs("trial-")
    assert len(remotes) == 2
    site.lose(remotes[0], 1)
    site.lose(remotes[1], 0)
    trials = sweeping.result(150)
    assert [type(each.error).__name__ for each in trials] == ["WorkerLost"] * 2 + ["NoneType"] * 2
    assert sorted(each.error.fault.worker for each in trials[:2]) == [0, 1]
    assert [each.result for each in trials[2:]] == [[0, 1]] * 2


def handles_of_gangs(prefix):
    from relit.api import gangs

    bindings = [
        user for gang in gangs.running() for user in gangs.users_of(gang) if user.name.startswith(prefix)
    ]
    handles = [relit.fn(print) for _ in bindings]
    for handle, binding in zip(handles, bindings, strict=True):
        handle._binding = binding
    return handles


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_example_runs_unchanged(site, tmp_path):
    (tmp_path / "requirements.txt").touch()
    source = (ROOT / "examples" / "parallel_trials.py").read_text()
    output = run_program(tmp_path, source, env=site.environment, timeout_s=360)
    assert output.count("failed: FloatingPointError") == 2
    assert "4 finished, 2 failed" in output
    assert "best: lr=0.1" in output
