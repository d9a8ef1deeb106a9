"""`Log` and `BoxCox`, against SciPy and the untransformed model."""

import jax
import numpy as np
import pytest
import scipy.integrate
import scipy.special
import scipy.stats
from numpy.testing import assert_allclose
from oracles import evidence, rbf

import gpjax_lite as gpl

slow = pytest.mark.slow
X = np.linspace(0, 6, 20)[:, None]
Y = np.exp(1 + np.sin(X[:, 0]) + np.random.default_rng(0).normal(0, 0.2, 20))
NEW = np.array([0.7, 3.3, 7.0])


def model(transform):
    return gpl.GP(gpl.RBF(1.2, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.05), transform=transform)


@pytest.mark.parametrize("power", [0.0, 1e-6, 0.4, -0.5])
def test_the_evidence_includes_the_jacobian(power):
    covariance = rbf(X, X, 1.2) + 0.05 * np.eye(20)
    expected = evidence(covariance, scipy.special.boxcox(Y, power)) + (power - 1) * np.log(Y).sum()
    gp = model(gpl.BoxCox(power))
    assert_allclose(gp.log_marginal_likelihood(X, Y), expected)
    assert_allclose(gp.condition(X, Y).log_marginal_likelihood, expected)


def test_its_derivative_is_right_at_a_power_of_zero():
    def total(power):
        return model(gpl.BoxCox(power)).log_marginal_likelihood(X, Y)

    assert_allclose(jax.grad(total)(0.0), (total(1e-5) - total(-1e-5)) / 2e-5, rtol=1e-6)


def test_log_predicts_a_log_normal():
    posterior, plain = model(gpl.Log()).condition(X, Y), model(None).condition(X, np.log(Y))
    assert_allclose(posterior.predict_f(NEW).mean, plain.predict_f(NEW).mean)
    pairs = (
        (posterior.predict_y(NEW), plain.predict_y(NEW)),
        (posterior.loo(), plain.loo()),
        (posterior.update([7], [2]).predict_y(NEW), plain.update([7], np.log([2])).predict_y(NEW)),
    )
    for band, normal in pairs:
        oracle = scipy.stats.lognorm(normal.std, scale=np.exp(normal.mean))
        assert_allclose((band.mean, band.variance), oracle.stats())
        assert_allclose(band.interval(0.9), oracle.interval(0.9))
        assert_allclose(band.log_prob(2.5), oracle.logpdf(2.5))
    assert np.all(posterior.predict_y(NEW).log_prob(-1.0) == -np.inf)


def test_a_fit_finds_the_power_in_any_units_and_its_intervals_hold_their_mass(rng, path):
    x = rng.uniform(0, 6, 150)
    y = (4 + 2 * np.sin(x) + rng.normal(0, 0.25, 150)) ** 2
    gp = gpl.GP(gpl.Matern52(), transform=gpl.BoxCox())
    fit, other = gpl.fit(gp, x, y), gpl.fit(gp, x, 1e6 * y)
    assert abs(fit.model.transform.power - 0.5) < 0.12
    assert_allclose(fit.log_marginal_likelihood, fit.model.log_marginal_likelihood(x, y))
    band = fit.predict_y(NEW[:1])
    assert_allclose(np.array(other.predict_y(NEW[:1]).interval()) / 1e6, band.interval(), rtol=1e-5)
    grid = np.linspace(*np.ravel(band.interval(0.9)), 201)
    assert_allclose(scipy.integrate.simpson([np.exp(band.log_prob(v)[0]) for v in grid], grid), 0.9)
    gpl.save(path, fit)
    assert_allclose(gpl.load(path).predict_y(NEW[:1]).mean, band.mean)


@slow
def test_a_batch_equals_single_fits_and_flags_a_dataset_that_is_not_positive():
    gp, x = gpl.GP(gpl.Matern52(), transform=gpl.BoxCox()), X[:, 0]
    with pytest.warns(gpl.ConvergenceWarning, match="BAD_DATA"):
        fits = gpl.fit_many(gp, [x, x[:15], x], [Y, Y[:15], Y - 2])
    band, alone = fits.predict_y([NEW, NEW[:2], NEW]), gpl.fit(gp, x[:15], Y[:15])
    assert_allclose(fits.log_marginal_likelihood[1], alone.log_marginal_likelihood, rtol=1e-6)
    assert_allclose(np.array(band.interval())[:, 1, :2], alone.predict_y(NEW[:2]).interval(), 1e-4)
    assert np.isnan(band.mean[1, 2]) and np.isnan(band.mean[2]).all()
    assert fits[2].status == gpl.Status.BAD_DATA


def test_what_a_transform_cannot_take_is_refused():
    gp = model(gpl.Log())
    with pytest.raises(ValueError, match="y holds 0 .* positive"):
        gp.condition(X, np.r_[0, Y[1:]])
    with pytest.raises(ValueError, match="y holds -1 .* positive"):
        gp.condition(X, Y).update([1], [-1])
    with pytest.raises(gpl.Unsupported, match="y_std"):
        gp.condition(X, Y, 0.1)
    with pytest.raises(gpl.Unsupported, match="full_cov"):
        gp.condition(X, Y).predict_y(NEW, full_cov=True)
    with pytest.raises(gpl.Unsupported, match="counts"):
        gpl.GP(gpl.RBF(), likelihood=gpl.Poisson(), transform=gpl.Log()).condition(X, Y // 1 + 1)
    with pytest.raises(TypeError, match="transform is"):
        model(np.log)
