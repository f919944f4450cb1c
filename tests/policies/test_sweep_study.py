import optuna
import pytest
from optuna.trial import TrialState

import relit


def score(x, outcome="number"):
    if outcome == "prune":
        import optuna

        raise optuna.TrialPruned
    if outcome == "raise":
        raise KeyError(x)
    value = (x - 2) ** 2 + 100 * relit.context().rank
    return {"number": value, "pair": (value, x), "dict": {"loss": value}, "nan": float("nan")}[outcome]


def test_a_study_is_told_rank_0s_result_and_a_rerun_goes_on_from_the_folder(tmp_path):
    compute = relit.Compute().distribute("spmd", workers=2)
    space = {"x": optuna.distributions.FloatDistribution(0, 4), "outcome": "pair"}
    first, second = (optuna.create_study(directions=["minimize", "maximize"]) for _ in range(2))

    def run(study, n_trials):
        return relit.sweep(score, study, compute, parallel=2, space=space, n_trials=n_trials, path=tmp_path)

    earlier, later = run(first, 3), run(second, 4)
    assert [each.values for each in first.trials] == [list(trial.result[0]) for trial in earlier]
    assert [each.params["x"] for each in second.trials] == [trial.config["x"] for trial in later]
    assert [trial.result for trial in later if trial.skipped] == [trial.result for trial in earlier]
    assert len(run(second, 4)) == len(second.trials) == 4


def test_each_outcome_has_its_state_and_an_exhausted_grid_ends_the_sweep():
    outcomes = ["number", "prune", "raise", "dict", "nan"]
    study = optuna.create_study(sampler=optuna.samplers.GridSampler({"outcome": outcomes}))

    def space(trial):
        return {"x": 5, "outcome": trial.suggest_categorical("outcome", outcomes)}

    trials = relit.sweep(score, study, relit.Compute(), space=space, n_trials=50)
    assert len(trials) == 5
    assert {each.params["outcome"]: each.state for each in study.trials} == {
        "number": TrialState.COMPLETE,
        "prune": TrialState.PRUNED,
        **dict.fromkeys(["raise", "dict", "nan"], TrialState.FAIL),
    }
    assert study.best_value == 9
    unusable = next(trial for trial in trials if trial.config["outcome"] == "dict")
    assert unusable.result == {"loss": 9}
    assert "needs a number from rank 0" in str(unusable.error)


def test_a_space_that_is_missing_or_wrong_is_named_and_leaves_no_trial_running():
    study = optuna.create_study()
    with pytest.raises(TypeError, match="needs n_trials= and space="):
        relit.sweep(score, study, relit.Compute())
    with pytest.raises(TypeError, match=r"Config 0 .* 'y'"):
        relit.sweep(score, study, relit.Compute(), space={"y": 1}, n_trials=2)
    assert [each.state for each in study.trials] == [TrialState.FAIL]
