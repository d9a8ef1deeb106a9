import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.kernel_ridge import KernelRidge

import gpjax_lite as gpl

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(12, 2)), RNG.normal(size=(5, 2))
NEW[0] = X[0]
Y = np.where(np.arange(12) == 3, np.nan, 10 + np.sin(X.sum(1)))
SEEN = ~np.isnan(Y)
TERMS = gpl.RBF([0.8, 1.5], 1.3), gpl.Matern32(2.0, 0.4).on(1), gpl.White(0.02)
MEAN = gpl.LinearMean([0.3, -0.2], 9.0)
GP = gpl.GP(sum(TERMS), MEAN, gpl.Gaussian(0.05))


def prior_mean(x):
    return 9 + x @ [0.3, -0.2]


@pytest.fixture(scope="module")
def posterior():
    return GP.condition(X, Y)


@pytest.fixture(scope="module")
def inverse():
    """K⁻¹, with zeros for the missing row."""
    k, inverse = np.asarray(GP.kernel(X)) + 0.05 * np.eye(12), np.zeros((12, 12))
    inverse[np.ix_(SEEN, SEEN)] = np.linalg.inv(k[np.ix_(SEEN, SEEN)])
    return inverse


def test_two_points_by_hand():
    gp = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.1))
    posterior = gp.condition([-1, 1], [0.5, -0.3])
    assert_allclose(posterior.weights, [0.495602, -0.333702], atol=1e-6)
    assert_allclose(posterior.degrees_of_freedom, 1.8153874, atol=1e-7)
    assert_allclose(sum(posterior.evidence_parts), -2.0995166, atol=1e-7)
    assert_allclose(posterior.smoother_weights([0.0]) @ np.array([0.5, -0.3]), 0.0981969, atol=1e-7)


def test_the_mean_is_kernel_ridge_regression_and_the_variance_ignores_y():
    gp, y = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.1)), np.nan_to_num(Y)
    ridge, posterior = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5).fit(X, y), gp.condition(X, y)
    assert_allclose(posterior.predict_f(NEW).mean, ridge.predict(NEW))
    other = gp.condition(X, y**2)
    assert (other.predict_f(NEW).variance == posterior.predict_f(NEW).variance).all()


def test_the_parts_of_the_evidence(posterior, inverse):
    residual, parts = np.nan_to_num(Y - prior_mean(X)), posterior.evidence_parts
    assert_allclose(parts.data_fit, -residual @ inverse @ residual / 2)
    assert_allclose(parts.complexity, np.linalg.slogdet(inverse[np.ix_(SEEN, SEEN)])[1] / 2)
    assert_allclose([parts.constant, parts.correction], [-11 * np.log(2 * np.pi) / 2, 0])


def test_weights_smoother_and_degrees_of_freedom(posterior, inverse):
    assert_allclose(posterior.weights, inverse @ np.nan_to_num(Y - prior_mean(X)), atol=1e-12)
    assert_allclose(posterior.smoother_weights(NEW), GP.kernel(NEW, X) @ inverse, atol=1e-12)
    assert_allclose(posterior.degrees_of_freedom, np.trace(GP.kernel(X, X) @ inverse))


def test_correlated_noise_takes_no_degrees_of_freedom():
    signal, noise = gpl.RBF(), gpl.Matern12(0.3, 0.5)
    posterior = gpl.GP(signal, likelihood=gpl.Gaussian(0.1, noise)).condition(X, X[:, 0])
    smoother = np.linalg.solve(signal(X) + noise(X) + 0.1 * np.eye(12), signal(X))
    assert_allclose(posterior.degrees_of_freedom, np.trace(smoother))


def test_the_terms_of_a_sum(posterior, inverse):
    terms = posterior.terms(NEW, full_cov=True)
    for term, kernel in zip(terms, TERMS, strict=True):
        cross = kernel(NEW, X)
        assert_allclose(term.mean, cross @ posterior.weights, atol=1e-12)
        assert_allclose(term.covariance, kernel(NEW, NEW) - cross @ inverse @ cross.T, atol=1e-12)
    assert_allclose(prior_mean(NEW) + sum(t.mean for t in terms), posterior.predict_f(NEW).mean)


def test_a_scaled_sum_on_columns_has_terms_too():
    posterior = gpl.GP(2 * (gpl.RBF() + gpl.Linear()).on(0)).condition(X, Y)
    _, line = posterior.terms(NEW)
    assert_allclose(line.mean, 2 * (1 + NEW[:, :1] @ X[:, :1].T) @ posterior.weights)


def test_the_gradient_is_the_limit_of_differences(posterior):
    gradient, step = posterior.predict_gradient(NEW), 1e-4
    offsets, difference = step * np.vstack([np.eye(2), -np.eye(2)]), np.kron([1, -1], np.eye(2))
    for i, point in enumerate(NEW):
        joint, slope = posterior.predict_f(point + offsets, full_cov=True), difference / (2 * step)
        assert_allclose(gradient.mean[i], slope @ joint.mean, atol=1e-7)
        assert_allclose(gradient.covariance[i], slope @ joint.covariance @ slope.T, atol=1e-4)
    assert_allclose(gradient.variance, np.einsum("mii->mi", gradient.covariance))


@pytest.mark.parametrize("rough", [gpl.Matern12(), gpl.Brownian()], ids=lambda k: k.short_name())
def test_a_rough_function_has_no_gradient(rough):
    with pytest.raises(ValueError, match="no derivative, so their gradient has no posterior"):
        gpl.GP(gpl.RBF() * rough).condition([1, 2], [0, 1]).predict_gradient([1.5])


@pytest.mark.slow
def test_readings_are_ordinary_jax_in_float32(posterior):
    def read(y):
        fitted = GP.condition(X.astype(y.dtype), y)
        gradient, terms = fitted.predict_gradient(NEW), fitted.terms(NEW)
        return fitted.weights, fitted.degrees_of_freedom, fitted.loo(), gradient, terms

    single = jax.jit(jax.vmap(read))(np.stack([Y, Y]).astype("f4"))
    for found, expected in zip(*map(jax.tree.leaves, (single, read(Y))), strict=True):
        assert found.dtype == np.float32
        assert_allclose(found[1], expected, atol=2e-4)


@pytest.mark.slow
def test_co2_splits_into_trend_season_and_residual(public_data):
    x, y = public_data("co2_rw_1958_2003")
    season = gpl.RBF(90.0, 2.4**2) * gpl.Periodic(1.3, 1.0, 1.0)
    weather = gpl.RationalQuadratic(1.2, 0.66**2, 0.78) + gpl.RBF(1.6 / 12, 0.18**2)
    gp = gpl.GP(gpl.RBF(67.0, 66.0**2) + season + weather, gpl.ZeroMean(), gpl.Gaussian(0.19**2))
    posterior = gp.condition(x, y - y.mean())
    assert_allclose(sum(posterior.evidence_parts), -108.6330, atol=1e-3)
    trend, season, *rest = (np.asarray(term.mean) for term in posterior.terms(x))
    assert (np.diff(trend) > 0).all()
    assert 5 < np.ptp(season[-12:]) < 7.5
    assert np.abs(np.diff(season[-24:].reshape(2, 12), axis=0)).max() < 0.1
    assert sum(rest).std() < 1
