import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.analysis.linear_regression import linear_regression
from gpjax_lite.linalg.products import lower_times, outer_sum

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


def test_products_by_blocks_equal_plain_ones(rng):
    lower, columns = np.tril(rng.normal(size=(803, 803))), rng.normal(size=(803, 5))
    np.testing.assert_allclose(jax.jit(outer_sum)(columns), columns @ columns.T, atol=1e-12)
    np.testing.assert_allclose(jax.jit(lower_times)(lower, columns), lower @ columns, atol=1e-11)
