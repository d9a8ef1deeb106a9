"""One small problem for each inference method, for the checks that cover them all."""

import jax
import numpy as np

import gpjax_lite as gpl

METHODS = {
    "Exact": gpl.Exact(),
    "StateSpace": gpl.StateSpace(parallel=True),
    "Kronecker": gpl.Kronecker(shape=(20, 15)),
    "Iterative": gpl.Iterative(),
    "SGPR": gpl.SGPR(np.linspace(0, 6, 12)),
    "FITC": gpl.FITC(np.linspace(0, 6, 12)),
    "SVGP": gpl.SVGP(np.linspace(0, 6, 12)),
    "RandomFeatures": gpl.RandomFeatures(64),
    "Vecchia": gpl.Vecchia(10),
    "KISS": gpl.KISS(64),
    "Laplace": gpl.Laplace(),
}


def problem(name, dtype, rows=300):
    """A model, its inputs and its targets."""
    x = np.linspace(0, 6, rows)[:, None]
    if name == "Kronecker":
        x = np.stack(np.meshgrid(np.linspace(0, 6, 20), np.linspace(0, 4, 15)), -1).reshape(-1, 2)
    y = np.sin(x.sum(1)) + np.random.default_rng(0).normal(0, 0.3, len(x))
    kernel = gpl.RBF(1.2, 0.9) if name == "Kronecker" else gpl.Matern52(1.2, 0.9)
    likelihood, y = (gpl.Bernoulli(), y > 0) if name == "Laplace" else (gpl.Gaussian(0.1), y)
    gp = gpl.GP(kernel, likelihood=likelihood, inference=METHODS[name])
    return gp, x.astype(dtype), y.astype(dtype)


def results(gp, x, y):
    """The evidence, its slope in the lengthscale, and predictions."""
    evidence, gradient = jax.value_and_grad(gpl.GP.log_marginal_likelihood)(gp, x, y)
    band = gp.condition(x, y).predict_y(x[:: len(x) // 10] + 0.1)
    slope = gradient.kernel.lengthscale
    return {"evidence": evidence, "slope": slope, "mean": band.mean, "variance": band.variance}
