"""Bayesian optimisation, beside Optuna's `GPSampler`, BoTorch and random search.

Every library runs in an Optuna study, at its own defaults. The regret is that of the feasible run
with the lowest observed value, without its noise.
"""

import warnings

import numpy as np

from bench.harness import OURS, Case
from bench.objectives import PROBLEMS

SEEDS = 8


def regrets(problem, sampler, seed):
    """After each evaluation."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    rng, found = np.random.default_rng(seed), [(np.inf, np.inf)]

    def observe(trial):
        value = problem.objective(trial)
        observed = value + problem.noise * rng.normal()
        feasible = np.isfinite(value) and all(c <= 0 for c in trial.constraints.values())
        found.append(min(found[-1], (observed, value - problem.least)) if feasible else found[-1])
        return observed

    optuna.create_study(sampler=sampler).optimize(observe, problem.evaluations)
    return [regret for _, regret in found[1:]]


def studies(name, sampler):
    def work():
        curves = np.array([regrets(PROBLEMS[name], sampler(seed), seed) for seed in range(SEEDS)])
        medians = np.median(curves, axis=0)
        return {
            "median regret": medians[-1],
            "worst": curves[:, -1].max(),
            "median at half the budget": medians[len(medians) // 2 - 1],
        }

    return work


def ours(name):
    from gpjax_lite.optuna import Sampler

    return studies(name, Sampler)


def gp_sampler(name):
    import torch  # noqa: F401
    from optuna.samplers import GPSampler

    return studies(name, lambda seed: GPSampler(seed=seed))


def random_search(name):
    from optuna.samplers import RandomSampler

    return studies(name, RandomSampler)


def botorch(name):
    import torch
    from botorch.acquisition import LogExpectedImprovement
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.optim import optimize_acqf
    from gpytorch.mlls import ExactMarginalLogLikelihood
    from optuna.samplers import RandomSampler

    warnings.simplefilter("ignore")

    class Sampler(RandomSampler):
        def infer_relative_search_space(self, study, trial):
            torch.manual_seed(trial.number)
            return study.trials[0].distributions if trial.number >= 10 else {}

        def sample_relative(self, study, trial, search_space):
            if not search_space:
                return {}
            done = study.get_trials(deepcopy=False)[:-1]
            x = torch.tensor([list(t.params.values()) for t in done], dtype=torch.float64)
            model = SingleTaskGP(x, torch.tensor([[-t.value] for t in done], dtype=x.dtype))
            fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
            score = LogExpectedImprovement(model, model.posterior(x).mean.max().item())
            box = torch.tensor([[0], [1]], dtype=x.dtype).repeat(1, x.shape[1])
            point = optimize_acqf(score, box, q=1, num_restarts=10, raw_samples=512)[0]
            return dict(zip(search_space, point[0].tolist(), strict=True))

    return studies(name, Sampler)


CASES = [
    Case(
        f"optimisation of {name}, {SEEDS} runs of {problem.evaluations} evaluations",
        {OURS: ours, "optuna GPSampler": gp_sampler, "optuna random": random_search}
        | ({"botorch": botorch} if problem.columns else {}),
        {"name": name},
        cold=True,
        rivals=("optuna GPSampler", "botorch"),
    )
    for name, problem in PROBLEMS.items()
]
