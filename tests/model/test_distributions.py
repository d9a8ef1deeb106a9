"""Finite Gaussians."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.analysis.linear_regression import linear_regression

RNG = np.random.default_rng(0)
ROOT, MEAN = RNG.normal(size=(5, 5)), RNG.normal(size=5)
COVARIANCE = ROOT @ ROOT.T
JOINT = gpl.Normal(MEAN, covariance=COVARIANCE)
FEATURES, NEW, Y = RNG.normal(size=(30, 5)), RNG.normal(size=(4, 5)), RNG.normal(size=30)


def test_the_bivariate_case_by_hand():
    given = gpl.Normal([0, 0], covariance=[[1, 0.85], [0.85, 1]]).condition(1, 1.6)
    assert_allclose([given.mean, given.variance], [[1.36], [0.2775]])


def test_conditioning_matches_the_precision_matrix():
    given, rest = JOINT.condition([3, 0], [0.5, -1.0]), [1, 2, 4]
    precision = np.linalg.inv(COVARIANCE)
    covariance = np.linalg.inv(precision[np.ix_(rest, rest)])
    change = covariance @ precision[np.ix_(rest, [3, 0])] @ ([0.5, -1.0] - MEAN[[3, 0]])
    assert_allclose(given.covariance, covariance)
    assert_allclose(given.mean, MEAN[rest] - change)


def test_a_value_of_nan_was_not_observed():
    given, expected = JOINT.condition([3, 0], [0.5, np.nan]), JOINT.marginal(slice(1, 5))
    assert_allclose(given.covariance, expected.condition(2, 0.5).covariance)


@pytest.mark.parametrize("indices", [[1, -1], (1, 4), slice(1, 5, 3), np.arange(5) % 3 == 1])
def test_marginals(indices):
    part = JOINT.marginal(indices)
    assert_allclose(part.mean, MEAN[[1, 4]])
    assert_allclose(part.covariance, COVARIANCE[np.ix_([1, 4], [1, 4])])


def test_a_gp_is_a_finite_gaussian_conditioned():
    x, kernel = np.linspace(0, 3, 5), gpl.Matern32()
    given = gpl.Normal(0.0, covariance=kernel(x)).condition([3, 0], [0.5, -1.0])
    posterior = gpl.GP(kernel, likelihood=gpl.Gaussian(0.0)).condition(x[[3, 0]], [0.5, -1.0])
    assert_allclose(given.covariance, posterior.predict_f(x[[1, 2, 4]], True).covariance)


def test_a_singular_gaussian_conditions_and_samples():
    same = gpl.Normal(0.0, covariance=np.ones((3, 3)))
    given = same.condition([0, 1], [2.0, 2.0])
    assert_allclose([given.mean[0], given.variance[0]], [2, 0], atol=1e-9)
    draws = same.sample(jax.random.key(0), 4000)
    assert_allclose(draws[:, 0], draws[:, 2], atol=1e-6)
    assert_allclose(draws.std(), 1, atol=0.05)


def test_conditioning_is_ordinary_jax():
    def mean(rho):
        return gpl.Normal(0.0, covariance=rho + (1 - rho) * np.eye(2)).condition(1, 1.6).mean[0]

    assert_allclose(jax.jit(jax.vmap(jax.grad(mean)))(np.array([0.2, 0.85])), 1.6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gpl.Normal(MEAN, COVARIANCE), "covariance=matrix"),
        (lambda: gpl.Normal(MEAN[:3], covariance=COVARIANCE), r"mean has shape \(3,\)"),
        (lambda: gpl.Normal(0.0, covariance=[[1, 2], [2, 1]]), "not a covariance"),
        (lambda: gpl.Normal(0.0, covariance=[[1, 0.5], [0, 1]]), "not a covariance"),
        (lambda: JOINT.marginal([5]), "must pick from 5"),
        (lambda: JOINT.condition([1, 1], [0, 0]), "repeats"),
        (lambda: JOINT.condition([1, 2], [0.0]), "values has shape"),
        (lambda: JOINT.condition(1, np.inf), "values has inf"),
        (lambda: gpl.Normal(MEAN, MEAN**2).condition(0, 1.0), "full_cov=True"),
        (lambda: linear_regression(FEATURES, Y, 0.0, 1.0), "noise_variance is 0"),
        (lambda: linear_regression(FEATURES, Y, 1.0, np.ones(3)), "there are 5 features"),
        (lambda: linear_regression(FEATURES, Y, 1.0, -1.0), "prior_covariance is not a"),
        (lambda: linear_regression(FEATURES[:, [0, 1, 2, 3, 0]], Y, 1.0, np.inf), "dependent"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
