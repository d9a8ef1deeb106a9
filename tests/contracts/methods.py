"""One small problem that every inference method can solve exactly, or nearly so.

A new method joins every contract by an entry in `METHODS`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import conditional, evidence, matern52

import gpjax_lite as gpl

X, NEW = np.random.default_rng(0).uniform(0, 4, 12), np.linspace(0.3, 3.7, 5)
SEEN = np.arange(12) != 3
Y = np.where(SEEN, 10 + np.sin(2 * X), np.nan)
# A lengthscale, a variance, the noise, the mean, and changes to y, x and the new points.
THETA = np.array([1.0, 1.3, 0.05, 9.0, 0.0, 0.0, 0.0])


class InverseState(gpl.AbstractState):
    """A user's state, which fills in only what is required."""

    inverse: jax.Array
    evidence: gpl.Evidence
    jitter: jax.Array
    weights: jax.Array

    def predict(self, model, data, x, full_cov):
        cross = data.masked(model.kernel.evaluate_matrix(data.x, x))
        covariance = model.kernel.evaluate_matrix(x, x) - cross.T @ self.inverse @ cross
        return self.weights @ cross, covariance if full_cov else jnp.diagonal(covariance)


class ByInverse(gpl.AbstractInference):
    """A user's method, from public names alone."""

    def condition(self, model, data):
        gram = model.kernel.evaluate_matrix(data.x, data.x) + jnp.diag(model.noise_variance(data))
        both = data.observed[:, None] & data.observed[None]
        gram = jnp.where(both, gram, jnp.eye(len(gram), dtype=gram.dtype))
        inverse, residual = jnp.linalg.inv(gram), model.residual(data)
        weights = inverse @ residual
        found = gpl.Evidence(residual @ weights, jnp.linalg.slogdet(gram)[1], data.count)
        return InverseState(inverse, found, jnp.zeros((), gram.dtype), weights)


class NormalDensity(gpl.AbstractLikelihood):
    """Gaussian noise that `Laplace` does not recognise, so that it has to search for the mode."""

    variance: float

    def log_prob(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(self.variance))


class Method(NamedTuple):
    inference: gpl.AbstractInference
    error: float = 1e-7  # the most by which it may differ from the dense formulas in float64
    lacks: tuple[str, ...] = ()  # the readings that it refuses
    noise: type = gpl.Gaussian
    # The entries of THETA along which the approximation itself changes, as when rows leave their
    # inducing points. Derivatives there are checked against the method's own differences alone.
    drifts: tuple[int, ...] = ()


LINEAR_IN_Y = ("weights", "smoother", "freedom")
METHODS = {
    "Exact": Method(gpl.Exact()),
    "StateSpace": Method(gpl.StateSpace()),
    "Kronecker": Method(gpl.Kronecker(shape=(11,))),
    "Iterative": Method(gpl.Iterative(), 1e-5),
    "Vecchia": Method(gpl.Vecchia(11)),
    "KISS": Method(gpl.KISS(200), 2e-2, ("loo", "freedom")),
    "RandomFeatures": Method(gpl.RandomFeatures(1024), 2e-2, drifts=(0,)),
    "SGPR": Method(gpl.SGPR(X), 1e-6, drifts=(5,)),
    "FITC": Method(gpl.FITC(X), 1e-6, drifts=(5,)),
    "SVGP": Method(gpl.SVGP(X), 1e-6, drifts=(5,)),
    "Laplace": Method(gpl.Laplace(), 1e-6, LINEAR_IN_Y, NormalDensity),
    "own": Method(ByInverse(), lacks=("loo", "freedom", "terms")),
}


def every_method(*quick, exhaustive=False):
    """Parametrise a test by `name`. If some are named as quick, the rest are slow."""
    slow = [pytest.mark.slow] + [pytest.mark.exhaustive] * exhaustive
    marks = {name: slow if quick and name not in quick else () for name in METHODS}
    return pytest.mark.parametrize("name", [pytest.param(n, marks=m) for n, m in marks.items()])


def model(name, theta=THETA):
    kernel = gpl.Matern52(theta[0], theta[1]) + gpl.Matern52(3.0, 1.0)
    method = METHODS[name]
    return gpl.GP(kernel, gpl.ConstantMean(theta[3]), method.noise(theta[2]), method.inference)


def dataset(theta=THETA):
    """x, y and the new points, in the dtype of `theta`."""
    x, y, new = (values.astype(theta.dtype) for values in (X, Y, NEW))
    # The ends stay in place, because KISS holds the grid between them constant in derivatives.
    return (
        x + theta[5] * (x - x.min()) * (x.max() - x) / 4,
        y + theta[4] * np.cos(x),
        new + theta[6],
    )


def kernel_terms(a, b, theta=THETA):
    return theta[1] * matern52(a, b, theta[0]), matern52(a, b, 3.0)


def gram(a, b, theta=THETA):
    return sum(kernel_terms(a, b, theta))


def dense_summary(theta):
    """The evidence, and the means and variances at the new points, in NumPy."""
    x, y, new = dataset(theta)
    x, residual = x[SEEN], y[SEEN] - theta[3]
    train = gram(x, x, theta) + theta[2] * np.eye(len(x))
    change, covariance = conditional(train, gram(x, new, theta), gram(new, new, theta), residual)
    return np.r_[evidence(train, residual), theta[3] + change, np.diag(covariance)]
