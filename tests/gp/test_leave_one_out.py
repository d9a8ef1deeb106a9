"""Leave-one-out predictions and their derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(12, 2)), RNG.normal(size=(5, 2))
STD = RNG.uniform(0.1, 0.5, 12)
Y = np.where(np.isin(np.arange(12), [2, 10]), np.nan, 100 + np.sin(X.sum(1)))
SEEN = ~np.isnan(Y)


def model(lengthscale=0.9):
    """Every kind of noise at once."""
    noise = gpl.Gaussian(0.05, kernel=gpl.Matern12(0.5, 0.1))
    return gpl.GP(gpl.RBF(lengthscale, 1.3) + gpl.White(0.02), gpl.ConstantMean(99.0), noise)


def covariance(lengthscale=0.9):
    r = np.linalg.norm(X[:, None] - X, axis=-1)
    smooth = 1.3 * jnp.exp(-((r / lengthscale) ** 2) / 2) + 0.1 * np.exp(-r / 0.5)
    return smooth + np.diag(0.07 + STD**2)


def held_out(lengthscale=0.9):
    k, moments = covariance(lengthscale), []
    for i in range(12):
        rest = np.flatnonzero(SEEN & (np.arange(12) != i))
        weights = jnp.linalg.solve(k[np.ix_(rest, rest)], k[rest, i])
        moments.append((99 + weights @ (Y[rest] - 99), k[i, i] - weights @ k[rest, i]))
    return jnp.array(moments).T


@pytest.fixture(scope="module")
def whole():
    return model().condition(X, Y, STD)


def test_loo_equals_conditioning_without_each_row(whole):
    loo = whole.loo()
    assert_allclose([loo.mean, loo.variance], held_out(), rtol=1e-10)


def loo_score(lengthscale):
    loo = model(lengthscale).condition(X, Y, STD).loo()
    return loo.log_prob(np.nan_to_num(Y))[SEEN].sum()


def plain_loo_score(lengthscale):
    mean, variance = held_out(lengthscale)[:, SEEN]
    return jax.scipy.stats.norm.logpdf(Y[SEEN], mean, variance**0.5).sum()


def test_loo_gradient_matches_finite_differences():
    expected = (plain_loo_score(0.9 + 1e-6) - plain_loo_score(0.9 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.grad(loo_score))(0.9), expected, rtol=1e-6)


@pytest.mark.slow
def test_loo_has_second_derivatives():
    values = [plain_loo_score(0.9 + step) for step in (-1e-4, 0, 1e-4)]
    assert_allclose(jax.jit(jax.hessian(loo_score))(0.9), np.diff(values, 2)[0] / 1e-8, rtol=1e-4)


@pytest.mark.slow
def test_fitting_by_loo_beats_the_evidence_optimum_at_loo(rng):
    x = np.sort(rng.uniform(0, 10, 40))
    y = np.sign(np.sin(x)) + 0.2 * rng.normal(size=40)
    y[5] = np.nan
    fits = [gpl.fit(gpl.GP(gpl.RBF()), x, y, objective=o) for o in ("loo", "marginal_likelihood")]
    by_loo, by_evidence = (np.nansum(fit.posterior.loo().log_prob(y)) for fit in fits)
    assert by_loo > by_evidence
