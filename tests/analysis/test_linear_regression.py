"""Bayesian linear regression."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.analysis.linear_regression import linear_regression

RNG = np.random.default_rng(0)
ROOT, MEAN = RNG.normal(size=(5, 5)), RNG.normal(size=5)
COVARIANCE = ROOT @ ROOT.T
FEATURES, NEW, Y = RNG.normal(size=(30, 5)), RNG.normal(size=(4, 5)), RNG.normal(size=30)


def test_the_posterior_of_the_weights():
    weights = linear_regression(FEATURES, Y, 0.3, COVARIANCE).weights
    covariance = np.linalg.inv(FEATURES.T @ FEATURES / 0.3 + np.linalg.inv(COVARIANCE))
    assert_allclose(weights.covariance, covariance)
    assert_allclose(weights.mean, covariance @ FEATURES.T @ Y / 0.3)


def test_weight_space_equals_function_space():
    y, noise = np.where(np.arange(30) == 7, np.nan, Y), RNG.uniform(0.1, 1, 30)
    linear = linear_regression(FEATURES, y, noise, COVARIANCE, MEAN)
    kernel = gpl.BasisFunctions(lambda row: row, covariance=COVARIANCE)
    gp = gpl.GP(kernel, gpl.LinearMean(MEAN), gpl.Gaussian(0.0)).condition(FEATURES, y, noise**0.5)
    assert_allclose(linear.log_marginal_likelihood, gp.log_marginal_likelihood)
    for name in ("mean", "covariance"):
        assert_allclose(*(getattr(p.predict_f(NEW, True), name) for p in (linear, gp)))


def test_a_flat_prior_gives_least_squares_even_with_an_offset():
    t = RNG.uniform(0, 10, 30)
    line = linear_regression(np.c_[np.ones(30), 1e8 + t], 2 * t + Y, 1.0, np.inf)
    expected = np.polyval(np.polyfit(t, 2 * t + Y, 1), [0, 10])
    assert_allclose(line.predict_f([[1, 1e8], [1, 1e8 + 10]]).mean, expected, atol=1e-6)
    assert line.log_marginal_likelihood == -np.inf


def test_a_prior_may_be_flat_in_some_weights_and_certain_in_others():
    found = linear_regression(FEATURES, Y, 1.0, [np.inf, 2, 2, 2, 0]).weights.mean
    used = FEATURES[:, :4]
    expected = np.linalg.solve(used.T @ used + np.diag([0, 0.5, 0.5, 0.5]), used.T @ Y)
    assert_allclose(found, [*expected, 0], atol=1e-12)


@pytest.mark.slow
def test_the_evidence_of_a_linear_model_has_a_gradient():
    evidence = jax.jit(lambda v: linear_regression(FEATURES, Y, v, v).log_marginal_likelihood)
    expected = (evidence(0.5 + 1e-6) - evidence(0.5 - 1e-6)) / 2e-6
    assert_allclose(jax.grad(evidence)(0.5), expected, rtol=1e-6)
