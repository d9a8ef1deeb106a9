"""Fit 64% of the rows of public data sets, and score the last 20% on standardised targets."""

import functools
import warnings

import numpy as np

from bench.harness import OURS, Case, load_table

INDUCING = 512
SUBSET = 2000  # rows that give Iterative its hyperparameters, where it is not fitted itself
SOLVED = 500  # test rows for Iterative's log density, each of whose variances takes a solve


def split(name):
    table = np.random.default_rng(0).permutation(load_table(name))
    train, test = table[: int(0.64 * len(table))], table[int(0.8 * len(table)) :]
    y, truth = ((part[:, -1] - train[:, -1].mean()) / train[:, -1].std() for part in (train, test))
    return train[:, :-1], y, test[:, :-1], truth


def fitted(inference, x, y, **options):
    import gpjax_lite as gpl

    gp = gpl.GP(gpl.Matern32(), inference=inference)
    with warnings.catch_warnings(action="ignore", category=gpl.ConvergenceWarning):
        return gpl.fit(gp, x, y, restarts=0, progress=False, **options)


def scores(fit, posterior, new, truth, rows=None):
    import jax

    mean = jax.jit(lambda posterior, new: posterior.predict_y(new).mean)(posterior, new)
    return {
        "rmse": np.sqrt(np.mean((mean - truth) ** 2)),
        "log density": posterior.predict_y(new[:rows]).log_prob(truth[:rows]).mean(),
        "evidence": fit.log_marginal_likelihood,
        "steps": fit.steps,
        "converged": fit.converged,
    }


def sparse(name, method, **options):
    import gpjax_lite as gpl

    x, y, *test = split(name)

    def work():
        fit = fitted(getattr(gpl, method)(INDUCING), x, y, **options)
        return scores(fit, fit.posterior, *test)

    return work


def vecchia(name):
    """With every default."""
    import gpjax_lite as gpl

    x, y, new, truth = split(name)

    def work():
        fit = gpl.fit(gpl.GP(gpl.Matern32(), inference=gpl.Vecchia()), x, y, progress=False)
        band = fit.predict_y(new)
        found = {"rmse": gpl.metrics.rmse(band, truth), "log density": band.log_prob(truth).mean()}
        return found | {"steps": fit.steps, "converged": fit.converged}

    return work


def iterative(name, subset):
    import gpjax_lite as gpl

    x, y, *test = split(name)

    def on_subset():
        fit = fitted(gpl.Exact(), x[:SUBSET], y[:SUBSET], max_steps=50)
        gp = gpl.GP(fit.model.kernel, fit.model.mean, fit.model.likelihood, gpl.Iterative())
        return scores(fit, gp.condition(x, y), *test, SOLVED)

    def on_all():
        fit = fitted(gpl.Iterative(), x, y, max_steps=50)
        return scores(fit, fit.posterior, *test, SOLVED)

    return on_subset if subset else on_all


METHODS = {
    f"{OURS} Vecchia": vecchia,
    f"{OURS} Iterative": functools.partial(iterative, subset=True),
    f"{OURS} SGPR": functools.partial(sparse, method="SGPR", max_steps=100),
    f"{OURS} FITC": functools.partial(sparse, method="FITC", max_steps=50),
    f"{OURS} SVGP": functools.partial(sparse, method="SVGP", batch_size=1024, max_steps=500),
}
CASES = [
    *(
        Case(f"accuracy on {name}", METHODS, {"name": name}, cold=True)
        for name in ("uci_pol", "uci_elevators", "uci_kin40k")
    ),
    Case(
        "Iterative fit of uci_pol",
        {OURS: iterative},
        {"name": "uci_pol", "subset": False},
        cold=True,
    ),
]
