"""`Recovery` where nothing commits. test_train_state.py has the rest."""

import importlib
import time

import pytest

import relit
from tests.contract import work
from tests.support import wait_until


@pytest.fixture(scope="module")
def compute(site):
    compute = site.compute(memory_limit="64Mi", grace_period=5).distribute("spmd", workers=2)
    with relit.fn(work.process).to(compute):
        yield compute


def kinds(remote):
    return [attempt.fault and attempt.fault.kind for attempt in remote.attempts]


def send(compute, **recovery):
    return relit.fn(work.follow).to(compute, recovery=relit.Recovery(**recovery))


def test_a_crash_runs_the_same_call_again_and_a_preemption_spends_no_restart(compute):
    remote = send(compute, restarts=2)
    results = remote(["SIGKILL", "SIGTERM", "SIGTERM", "SIGTERM", "segfault"])
    assert [each.attempt for each in results] == [5, 5]
    assert kinds(remote) == ["crash", "preempted", "preempted", "preempted", "crash", None]


def test_giving_up_raises_the_last_fault_with_every_attempt(compute):
    remote = send(compute, restarts=1)
    with pytest.raises(relit.WorkerLost, match=r"(?s)code 3.*gave up.*1\. .*SIGKILL.*2\. .*code 3"):
        remote(["SIGKILL", "exit", "exit"])
    assert kinds(remote) == ["crash", "crash"]


def test_other_errors_are_raised_at_once_unless_named(compute):
    remote = send(compute)
    with pytest.raises(ValueError, match="struck"):
        remote(["raise"])
    assert kinds(remote) == ["other"]
    assert send(compute, retry_on=ValueError)(["raise", "raise"])[0].attempt == 2


def test_variants_are_laid_over_this_call_only(compute):
    recovery = relit.Recovery(variants=[{"mib": 100}, {"mib": 10}, {"mib": 1}])
    remote = relit.fn(work.allocate).to(compute, recovery=recovery)
    assert remote(200, label="kept") == [(10, "kept")] * 2
    assert kinds(remote) == ["host_oom", "host_oom", None]
    assert remote(mib=20) == [(20, None)] * 2


@pytest.mark.parametrize("as_function", [False, True])
def test_larger_compute_follows_the_variants_and_later_calls_stay_there(site, as_function):
    small, medium, large = (site.compute(memory_limit=f"{mib}Mi") for mib in (32, 64, 256))
    steps = {small: medium, medium: large}
    larger = (lambda fault, current: steps.get(current)) if as_function else [medium, large]
    with relit.fn(work.allocate).to(
        small, recovery=relit.Recovery(variants=[{"mib": 50}], larger=larger)
    ) as remote:
        assert remote(mib=100) == (100, None)
        tried = [(attempt.kwargs["mib"], attempt.compute) for attempt in remote.attempts]
        assert tried == [(100, small), (50, small), (100, medium), (100, large)]
        assert [each.is_up() for each in (small, medium, large)] == [False, False, True]
        assert (remote(mib=150), kinds(remote), remote.compute) == ((150, None), [None], large)


@pytest.mark.slow
def test_larger_compute_gets_what_was_added_to_the_running_gang(site, tmp_path):
    def use_lantern(mib):
        return importlib.import_module("lantern").LIGHT, work.allocate(mib)[0]

    (tmp_path / "lantern.py").write_text("LIGHT = 'lit'")
    small, large = (site.compute(memory_limit=limit) for limit in ("32Mi", "256Mi"))
    with relit.fn(use_lantern).to(small, recovery=relit.Recovery(larger=[large])) as remote:
        small.sync_package(tmp_path / "lantern.py")
        assert (remote(100), remote.compute) == (("lit", 100), large)


@pytest.mark.slow
def test_larger_compute_on_which_the_class_cannot_be_built_is_passed_over(site):
    small, large = (site.compute(memory_limit=limit) for limit in ("32Mi", "256Mi"))
    medium = site.compute(memory_limit="64Mi", env_vars={"BUILDING_MIB": 100})
    with relit.cls(work.Greedy).to(small, recovery=relit.Recovery(larger=[medium, large])) as greedy:
        assert (greedy.allocate(100), greedy.compute) == ((100, None), large)


def test_a_stopped_rank_is_named_and_replaced(compute):
    remote = send(compute, hang_timeout=2)
    assert remote(["SIGSTOP"])[0].attempt == 1
    assert (kinds(remote), remote.attempts[0].fault.rank) == (["hang", None], 1)


@pytest.mark.parametrize("sign", ["heartbeat", "output"])
def test_a_long_quiet_stretch_with_signs_of_life_is_left_alone(compute, sign):
    def evaluate():
        for _ in range(30 if work.rank() else 0):
            relit.context().heartbeat() if sign == "heartbeat" else print(".")
            time.sleep(0.1)

    remote = relit.fn(evaluate).to(compute, recovery=relit.Recovery(restarts=0, hang_timeout=2))
    assert (remote(), kinds(remote)) == ([None, None], [None])


def test_a_pause_of_the_lead_is_not_a_hang_of_the_ranks(site, background, output):
    def chatter():
        for _ in range(40):
            print("alive")
            time.sleep(0.1)

    recovery = relit.Recovery(restarts=0, hang_timeout=1.5)
    with relit.fn(chatter).to(site.compute().distribute("spmd", workers=1), recovery=recovery) as remote:
        lead, running = site.agent_of(remote, 0), background(remote)
        output.wait_for("alive")
        lead.suspend()
        time.sleep(2.5)
        lead.resume()
        assert running.result(60) == [None]


def test_a_class_is_rebuilt_only_where_nothing_is_lost(compute):
    counter = relit.cls(work.Counter).to(compute, recovery=relit.Recovery())
    assert counter.run(work.follow, ["SIGKILL"])[0].attempt == 1
    assert counter.add() == [1, 1]
    with pytest.raises(relit.WorkerLost, match="lost its instance"):
        counter.run(work.follow, ["SIGKILL"])
    with pytest.raises(relit.StateLost):
        counter.add()


@pytest.mark.parametrize(("how", "kind"), [("lose", "crash"), ("preempt", "preempted")])
def test_a_call_outlasts_its_lead(site, compute, background, output, how, kind):
    remote = send(compute, restarts=int(how == "lose"))
    running = background(remote, ["wait"])
    output.wait_for("waiting")
    getattr(site, how)(remote, 0)
    assert [each.attempt for each in running.result(170)] == [1, 1]
    assert kinds(remote) == [kind, None]
    wait_until(compute.is_up, "the gang to be whole")
