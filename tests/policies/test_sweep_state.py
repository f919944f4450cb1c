"""A TrainState belongs to its trial."""

import pytest

import relit

pytestmark = pytest.mark.slow


def count(steps, checkpoints, fail_once=None):
    """Each state's step at the start. The names and paths are the same in every trial."""
    here = relit.context()
    states = [
        relit.torch.TrainState(name="run", step=0),
        relit.torch.TrainState(path=checkpoints, step=0),
        *([relit.torch.TrainState(path=here.trial_path / "own", step=0)] if here.trial_path else []),
    ]
    began_at = [state.step for state in states]
    for state in states:
        state.step += steps
        state.save()
    if fail_once and not fail_once.exists():
        fail_once.touch()
        raise RuntimeError("the first run fails")
    return began_at


@pytest.fixture
def compute():
    return relit.Compute().distribute("pytorch", workers=1)


def test_no_trial_resumes_another_even_one_of_an_earlier_sweep(compute, tmp_path):
    configs = [{"steps": 5, "checkpoints": tmp_path}] * 2
    trials = relit.sweep(count, configs, compute) + relit.sweep(count, configs[:1], compute)
    assert [trial.error or trial.result for trial in trials] == [[[0, 0]]] * 3
    assert {folder.name for folder in tmp_path.iterdir()} == {trial.id for trial in trials}


def test_a_rerun_resumes_an_unfinished_trial_from_its_own_checkpoints(compute, tmp_path):
    shared = {"checkpoints": tmp_path / "checkpoints"}
    configs = [{"steps": 5, "fail_once": tmp_path / "failed", **shared}, {"steps": 7, **shared}]
    first, second = (relit.sweep(count, configs, compute, path=tmp_path / "runs") for _ in range(2))
    assert "the first run fails" in str(first[0].error)
    assert [trial.result for trial in second] == [[[0, 5, 5]], [[0, 0, 0]]]
    assert list((second[0].path / "own").glob("commit-*"))
