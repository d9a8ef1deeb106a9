import pickle

import optuna
import pytest
from optuna.distributions import FloatDistribution

from gpjax_lite.optuna import Sampler


def objective(trial):
    share = trial.suggest_float("share", 0.1, 0.9, step=0.1)
    width = trial.suggest_int("width", 10, 100, step=10)
    rate = trial.suggest_float("rate", 1e-3, 1e3, log=True)
    kind = trial.suggest_categorical("kind", [None, True, "deep"])
    trial.suggest_int("only", 3, 3)
    if kind is True:
        trial.suggest_float("conditional", 0, 1)
    trial.set_constraint("cost", width - 65)
    if rate > 100:
        raise ArithmeticError
    return width / 100 - (share - 0.3) ** 2 * 4 - (rate**0.1 - 1) ** 2 - (kind is not None)


@pytest.mark.slow
def test_it_finds_the_best_feasible_steps_and_category():
    study = optuna.create_study(direction="maximize", sampler=Sampler(seed=1))
    study.optimize(objective, 35, catch=ArithmeticError)
    best = study.best_params
    assert (best["kind"], best["width"], round(best["share"], 9)) == (None, 60, 0.3)
    assert study.best_value > 0.599


def test_a_seed_repeats_a_study_and_running_trials_get_different_points():
    def asked(sampler):
        study, space = optuna.create_study(sampler=sampler), {"x": FloatDistribution(0, 1)}
        study.tell(study.ask(space), 1.0)
        return [study.ask(space).params["x"] for _ in range(4)]

    points = asked(Sampler(seed=0))
    assert points == asked(pickle.loads(pickle.dumps(Sampler(seed=0)))) != asked(Sampler(seed=1))
    assert min(abs(a - b) for a in points for b in points if a is not b) > 0.05


def test_a_study_goes_on_in_an_exhausted_space_but_refuses_two_objectives():
    study = optuna.create_study(sampler=Sampler(seed=0))
    study.optimize(lambda trial: 0 * trial.suggest_int("n", 0, 2), 5)
    assert {trial.params["n"] for trial in study.trials[:3]} == {0, 1, 2}
    study = optuna.create_study(directions=["minimize"] * 2, sampler=Sampler())
    with pytest.raises(ValueError, match="one objective"):
        study.optimize(lambda trial: (trial.suggest_int("n", 0, 2), 0), 1)


@pytest.mark.filterwarnings("ignore:Fixed parameter")
def test_a_study_survives_odd_values_and_a_changed_range():
    def odd(trial):
        trial.suggest_int("seed", 0, 2**63 - 1)
        trial.suggest_categorical("same", [1, True, None])
        trial.suggest_float("x", 0, 1 + (trial.number > 1))
        return 1e308 if trial.number == 2 else 1.0

    study = optuna.create_study(sampler=Sampler(seed=0))
    study.enqueue_trial({"x": float("inf")})
    study.optimize(odd, 7)
    space = study.sampler.infer_relative_search_space(study, study.trials[-1])
    assert list(space) == ["same", "x"] and space["x"].high == 2
