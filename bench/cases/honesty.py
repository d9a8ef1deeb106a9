"""Held-out predictions from few rows, and the price of the default priors on simulators."""

import warnings

import numpy as np

from bench.harness import OURS, Case, load_table

TABLES = (
    *("uci_wine", "uci_autos", "uci_concreteslump", "uciraw_concrete"),
    *("uciraw_yacht", "meuse", "mcycle", "snelson"),
)
SEEDS = 6


def splits(n, tables):
    """For each table and seed: n training rows and up to 100 test rows. y has variance 1."""
    for table in map(load_table, tables):
        x, y = table[:, :-1], table[:, -1] / table[:, -1].std()
        for seed in range(SEEDS):
            order = np.random.default_rng(seed).permutation(len(y))
            train, test = order[:n], order[n : n + 100]
            yield x[train], y[train], x[test], y[test]


def scored(predict, n, tables):
    """`predict` gives the mean, the 95% interval and the log density of the test targets."""
    problems = list(splits(n, tables))

    def scores(x, y, new, truth):
        mean, (lower, upper), density = predict(x, y, new, truth)
        covered = (lower < truth) & (truth < upper)
        return -np.mean(density), np.sqrt(np.mean((mean - truth) ** 2)), np.mean(covered)

    def work():
        found = np.mean([scores(*problem) for problem in problems], axis=0)
        return dict(zip(("NLPD", "RMSE", "coverage"), found, strict=True))

    return work


def gaussian(mean, std, truth):
    from scipy.stats import norm

    return mean, norm.interval(0.95, mean, std), norm.logpdf(truth, mean, std)


def few_ours(n, tables, objective="posterior"):
    import gpjax_lite as gpl

    def predict(x, y, new, truth):
        fit = gpl.fit(gpl.GP(gpl.Matern52()), x, y, objective=objective, progress=False)
        band = fit.predict_y(new)
        return band.mean, band.interval(0.95), band.log_prob(truth)

    return scored(predict, n, tables)


def few_sklearn(n, tables):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    warnings.simplefilter("ignore")

    def predict(x, y, new, truth):
        kernel = kernels.ConstantKernel() * kernels.Matern(nu=2.5) + kernels.WhiteKernel()
        model = make_pipeline(StandardScaler(), GaussianProcessRegressor(kernel, normalize_y=True))
        return gaussian(*model.fit(x, y).predict(new, return_std=True), truth)

    return scored(predict, n, tables)


def few_botorch(n, tables):
    import torch
    from botorch.fit import fit_gpytorch_mll
    from botorch.models import SingleTaskGP
    from botorch.models.transforms import Normalize
    from gpytorch.mlls import ExactMarginalLogLikelihood

    warnings.simplefilter("ignore")

    def predict(x, y, new, truth):
        x, y, new = map(torch.as_tensor, (x, y[:, None], new))
        model = SingleTaskGP(x, y, input_transform=Normalize(x.shape[1]))
        fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        with torch.no_grad():
            found = model.posterior(new, observation_noise=True)
            return gaussian(found.mean[:, 0].numpy(), found.variance[:, 0].sqrt().numpy(), truth)

    return scored(predict, n, tables)


def friedman(x):
    return 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2 + x[:, 3:5] @ [10, 5]


def branin(x):
    a, b = 15 * x[:, 0] - 5, 15 * x[:, 1]
    return (b - 5.1 * (a / 2 / np.pi) ** 2 + 5 * a / np.pi - 6) ** 2 + 9.602 * np.cos(a)


SIMULATORS = {  # a function, its columns with any inert ones, and the rows
    "Friedman": (friedman, 5, 40),
    "Friedman with 5 inert columns": (friedman, 10, 80),
    "sine": (lambda x: np.sin(9 * x[:, 0]), 1, 15),
    "Branin": (branin, 2, 20),
    "Branin with 4 inert columns": (branin, 6, 30),
}


def simulator(name):
    """The mean RMSE of the default fit over that of plain maximum likelihood, on eight designs."""
    import gpjax_lite as gpl

    function, d, n = SIMULATORS[name]
    x = np.random.default_rng(0).random((8, n + 500, d))
    y = np.array([function(design) for design in x])

    def predict(objective):
        gp = gpl.GP(gpl.Matern52())
        fits = gpl.fit_many(gp, list(x[:, :n]), y[:, :n], objective=objective, progress=False)
        return fits.predict_y(list(x[:, n:]))

    def work():
        ours, plain = predict("posterior"), predict("marginal_likelihood")
        errors = (gpl.metrics.rmse(band, y[:, n:]).mean() for band in (ours, plain))
        return {
            "RMSE ratio": np.divide(*errors),
            "coverage": gpl.metrics.coverage(ours, y[:, n:]).mean(),
        }

    return work


FEW = {OURS: few_ours, "sklearn": few_sklearn, "botorch": few_botorch}
CASES = [
    *(
        Case(f"few rows n={n}", FEW, {"n": n, "tables": TABLES}, required=None, cold=True)
        for n in (10, 20, 50)
    ),
    *(
        Case(f"simulator {name}", {OURS: simulator}, {"name": name}, cold=True)
        for name in SIMULATORS
    ),
]
