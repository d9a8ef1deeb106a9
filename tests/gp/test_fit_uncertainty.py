"""The posterior of a default fit carries the uncertainty of what was fitted."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose
from oracles import matern52

import gpjax_lite as gpl
from gpjax_lite import fixed

slow = pytest.mark.slow
KEY = jax.random.key(0)
X = np.sort(np.random.default_rng(0).uniform(0, 6, 24))
Y = np.sin(X) + 0.3 * X + np.random.default_rng(1).normal(0, 0.2, 24)
NEW = np.array([1.0, 5.5, 7.0, 15.0])


@pytest.fixture(scope="module")
def fit():
    return gpl.fit(gpl.GP(gpl.Matern52(), gpl.LinearMean()), X, Y)


def known_covariance(inference):
    kernel = gpl.Matern52(fixed(1.5), fixed(1.0))
    return gpl.GP(kernel, gpl.LinearMean(), gpl.Gaussian(fixed(0.04)), inference)


def universal_kriging(x, y, new):
    """The mean and covariance under a flat prior on a line."""
    x, new = x[:, None], new[:, None]
    inverse = np.linalg.inv(matern52(x, x, 1.5) + 0.04 * np.eye(len(x)))
    basis, cross = np.c_[np.ones(len(x)), x], matern52(new, x, 1.5)
    slopes = np.c_[np.ones(len(new)), new] - cross @ inverse @ basis
    coefficients = np.linalg.inv(basis.T @ inverse @ basis)
    mean = cross @ inverse @ y + slopes @ coefficients @ basis.T @ inverse @ y
    plain = matern52(new, new, 1.5) - cross @ inverse @ cross.T
    return mean, plain + slopes @ coefficients @ slopes.T


@pytest.mark.parametrize(
    "inference",
    [
        gpl.Exact(),
        pytest.param(gpl.StateSpace(), marks=slow),
        pytest.param(gpl.Iterative(), marks=slow),
        pytest.param(gpl.Kronecker(), marks=slow),
        pytest.param(gpl.SGPR(fixed(X)), marks=slow),
    ],
    ids=lambda inference: type(inference).__name__,
)
def test_a_fitted_line_gives_universal_kriging(inference):
    found = gpl.fit(known_covariance(inference), X, Y).predict_f(NEW, full_cov=True)
    mean, covariance = universal_kriging(X, Y, NEW)
    assert_allclose(found.mean, mean, atol=1e-2)
    assert_allclose(found.covariance, covariance, rtol=1e-3, atol=1e-4)


def test_so_do_its_updates_and_leave_one_out():
    posterior = gpl.fit(known_covariance(gpl.Exact()), X, Y).posterior
    later = posterior.update([12.0], [-4.0])
    x, y = np.r_[X, 12], np.r_[Y, -4]
    mean, covariance = universal_kriging(x, y, NEW)
    assert_allclose(later.predict_f(NEW).mean, mean, atol=1e-2)
    assert_allclose(later.predict_f(NEW).variance, np.diag(covariance), rtol=1e-3)
    rest = [universal_kriging(np.delete(x, i), np.delete(y, i), x[i : i + 1]) for i in range(25)]
    assert_allclose(later.loo().mean, [mean[0] for mean, _ in rest], atol=1e-2)
    assert_allclose(later.loo().variance, [c[0, 0] + 0.04 for _, c in rest], rtol=1e-3)


@slow
def test_with_many_rows_a_line_is_still_uncertain(rng):
    x = np.linspace(0, 6, 2100)
    y = 0.3 * x + rng.normal(0, 0.2, len(x))
    found = gpl.fit(known_covariance(gpl.StateSpace()), x, y).predict_f(NEW)
    assert_allclose(found.variance, np.diag(universal_kriging(x, y, NEW)[1]), rtol=1e-2)


def test_it_is_wider_than_at_the_fitted_values_and_has_their_mean(fit):
    band, certain = fit.predict_y(NEW), fit.model.condition(X, Y).predict_y(NEW)
    assert_allclose(band.mean, certain.mean)
    assert np.all(band.std > certain.std) and band.std[3] > 2 * certain.std[3]


def test_intervals_and_densities_are_those_of_a_student_t(fit):
    band = fit.predict_y(NEW)
    oracle = scipy.stats.t(band.df, band.mean, band.std * np.sqrt(1 - 2 / band.df))
    assert_allclose(band.interval(0.95), oracle.interval(0.95), rtol=1e-9)
    assert_allclose(band.log_prob(NEW), oracle.logpdf(NEW))
    assert_allclose(band.variance, oracle.var())


@pytest.mark.parametrize("df", [3.0, 7.5, 499.0, 501.0, 1e6])
def test_quantiles_hold_far_into_the_tails(df):
    levels = np.array([1e-9, 1e-3, 0.3, 0.5, 0.975])
    student = gpl.Student(np.zeros(5), np.full(5, df / (df - 2)), None, np.array(df))
    assert_allclose(student.quantile(levels), scipy.stats.t.ppf(levels, df), rtol=1e-5, atol=1e-12)
    assert_allclose(student.log_prob(levels), scipy.stats.t.logpdf(levels, df), rtol=1e-8)


def test_known_noise_adds_its_own_variance(fit):
    assert_allclose(fit.predict_y(NEW, 0.5).variance, fit.predict_y(NEW).variance + 0.25)


@pytest.mark.parametrize("kind", ["sample", pytest.param("functions", marks=slow)])
def test_draws_have_the_predicted_moments_and_tails(fit, kind):
    joint = fit.predict_f(NEW, full_cov=True)
    assert_allclose(joint.variance, fit.predict_f(NEW).variance)
    if kind == "sample":
        draws = fit.sample(KEY, NEW, 20_000)
    else:
        draws = fit.posterior.sample_functions(KEY, 20_000, num_features=256)(NEW)
    scale = np.outer(joint.std, joint.std)
    assert_allclose((draws.mean(0) - joint.mean) / joint.std, 0, atol=0.03)
    assert_allclose(np.cov(draws.T) / scale, joint.covariance / scale, atol=0.08)
    lower, upper = joint.interval(0.99)
    assert_allclose(np.mean((lower < draws) & (draws < upper)), 0.99, atol=0.003)


def test_an_update_conditions_the_joint_prediction(fit):
    joint = fit.predict_y(np.r_[9.0, 10.0, NEW], full_cov=True).condition([0, 1], [6.0, 5.0])
    later = fit.posterior.update([9.0], [6.0]).update([10.0], [5.0]).predict_y(NEW)
    for name in ("mean", "variance", "df"):
        assert_allclose(getattr(later, name), getattr(joint, name), rtol=1e-7)


def test_gradients_are_those_of_the_predictions(fit):
    gradient, step = fit.posterior.predict_gradient(NEW[2:3]), 1e-3
    pair = fit.predict_f(NEW[2] + np.array([-step, step]), full_cov=True)
    weights = np.array([-1, 1]) / (2 * step)
    assert_allclose(gradient.mean[0, 0], weights @ pair.mean, rtol=1e-4)
    assert_allclose(gradient.variance[0, 0], weights @ pair.covariance @ weights, rtol=1e-3)


def test_a_saved_fit_keeps_it(fit, path):
    gpl.save(path, fit)
    assert_allclose(gpl.load(path).predict_y(NEW).interval(), fit.predict_y(NEW).interval())


@slow
def test_on_few_rows_intervals_are_honest_and_leave_one_out_does_not_flatter(rng):
    x = rng.uniform(0, 1, (300, 42, 3))
    y = np.sin(5 * x[..., 0]) + x[..., 1] + rng.normal(0, 0.3, x.shape[:2])
    fits = gpl.fit_many(gpl.GP(gpl.Matern52()), list(x[:, :12]), y[:, :12], progress=False)
    band, truth = fits.predict_y(list(x[:, 12:])), y[:, 12:]
    assert 0.92 < gpl.metrics.coverage(band, truth).mean() < 0.98
    assert fits.loo().log_prob(y[:, :12]).mean() < band.log_prob(truth).mean() + 0.05
    assert_allclose(fits[7].predict_y(x[7, 12:]).interval(), np.array(band.interval())[:, 7])
