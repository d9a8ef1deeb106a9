"""The coverage of 95% intervals, on data from the prior: `python -m bench.coverage`."""

import jax
import numpy as np

import gpjax_lite as gpl
from bench.methods import METHODS, problem

EXACT = ("Exact", "StateSpace", "Kronecker", "Iterative")


def from_prior(gp, x, count):
    """Targets at `x`, 20 new inputs, and targets there, drawn with NumPy."""
    rng = np.random.default_rng(0)
    new = rng.uniform(x.min(0), x.max(0), (20, x.shape[1]))
    gram = gp.kernel(np.vstack([x, new])) + gp.likelihood.variance * np.eye(len(x) + 20)
    y = rng.multivariate_normal(np.zeros(len(gram)), gram, count, method="cholesky")
    return y[:, :-20], new, y[:, -20:]


def share_within(band, y):
    lower, upper = band.interval(0.95)
    return float(np.mean((lower < y) & (y < upper)))


def known(name, count=500):
    """With the true hyperparameters."""
    gp, x, _ = problem(name, np.float64)
    ys, new, held_out = from_prior(gp, x, count)
    return share_within(jax.lax.map(lambda y: gp.condition(x, y).predict_y(new), ys), held_out)


def fitted(rows, count=500):
    """With hyperparameters fitted to each draw."""
    gp, x = problem("Exact", np.float64)[0], np.linspace(0, 6, rows)[:, None]
    ys, new, held_out = from_prior(gp, x, count)
    fits = gpl.fit_many(gpl.GP(gpl.Matern52()), x, ys, progress=False)
    return share_within(fits.predict_y(new), held_out)


if __name__ == "__main__":
    for name in (name for name in METHODS if name != "Laplace"):
        print(f"{name:<24}{known(name):.3f}", flush=True)
    for rows in (10, 30, 100):
        print(f"{f'fitted, n = {rows}':<24}{fitted(rows):.3f}", flush=True)
