"""Targets of shape (n, p): outputs that share one correlation."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats

import gpjax_lite as gpl

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(0, 3, (24, 2)), RNG.uniform(0, 3, (40, 2))
GIVEN = gpl.GP(gpl.RBF(1.2, 2.0), gpl.ConstantMean(0.3), gpl.Gaussian(0.05))


def simulator(x, count=3):
    phases = np.linspace(0, 2, count)[None]
    return np.sin(x[:, :1] * 1.5 + phases) * np.geomspace(1e-3, 1e4, count) + 7 * phases


Y = simulator(X) + RNG.normal(0, 0.03, (24, 3)) * np.geomspace(1e-3, 1e4, 3)


@pytest.fixture(scope="module")
def fit():
    table = pd.DataFrame(X, columns=["speed", "inert"])
    return gpl.fit(gpl.GP(gpl.Matern52()), table, pd.DataFrame(Y, columns=list("abc")))


@pytest.mark.parametrize("gaps", [False, True])
def test_a_given_model_treats_each_column_as_it_would_alone(gaps):
    y = RNG.normal(size=(24, 3))
    y[3], y[5, : 2 * gaps] = np.nan, np.nan
    posterior = GIVEN.condition(X[:20], y[:20]).update(X[20:], y[20:])
    alone = [GIVEN.condition(X, column) for column in y.T]
    total = sum(p.log_marginal_likelihood for p in alone)
    np.testing.assert_allclose(posterior.log_marginal_likelihood, total)
    np.testing.assert_allclose(GIVEN.log_marginal_likelihood(X, y), total)
    band, each = (
        posterior.predict_y(NEW, full_cov=True),
        [p.predict_y(NEW, None, True) for p in alone],
    )
    np.testing.assert_allclose(band.mean.T, [p.mean for p in each])
    np.testing.assert_allclose(band.covariance, [p.covariance for p in each], atol=1e-12)
    np.testing.assert_allclose(posterior.loo().variance.T, [p.loo().variance for p in alone])


def test_maximum_likelihood_matches_numpy():
    def profile(z):
        distance = ((X[:, None] - X[None]) ** 2).sum(-1) / np.exp(2 * z[0])
        matrix = np.exp(-distance / 2) + np.exp(z[1]) * np.eye(24)
        inverse = np.linalg.inv(matrix)
        residual = Y - inverse.sum(0) @ Y / inverse.sum()
        scales = (residual * (inverse @ residual)).mean(0)
        densities = (scipy.stats.multivariate_normal(cov=s * matrix) for s in scales)
        return -sum(d.logpdf(r) for d, r in zip(densities, residual.T, strict=True))

    found = gpl.fit(gpl.GP(gpl.RBF(1.0)), X, Y, objective="marginal_likelihood")
    best = scipy.optimize.minimize(profile, [0.5, -5.0], method="Nelder-Mead")
    np.testing.assert_allclose(found.log_marginal_likelihood, -best.fun, atol=1e-3)
    np.testing.assert_allclose(found.model.log_marginal_likelihood(X, Y), -best.fun, atol=1e-3)


def test_each_output_is_predicted_in_its_own_units_from_one_factor(fit, path):
    gpl.save(path, fit)
    band = gpl.load(path).predict_f(NEW)
    error = np.abs(band.mean - simulator(NEW))
    assert (error.mean(0) < 0.05 * Y.std(0)).all() and (error < 2 * band.std).mean() > 0.85
    assert fit.posterior.parts[0][0].factor.shape == (24, 24)
    draws = fit.sample(jax.random.key(0), NEW[:3], 4000)
    np.testing.assert_allclose(draws.std(0), band.std[:3], rtol=0.1)
    table = fit.predict_table(pd.DataFrame(NEW, columns=["speed", "inert"]))
    np.testing.assert_allclose(table["mean[c]"], band.mean[:, 2])


def test_a_fit_says_which_inputs_matter(fit):
    shares = fit.importance()
    assert list(shares) == ["speed", "inert"] and shares["speed"] > 0.9 > 0.01 > shares["inert"]
    assert "importance: speed" in repr(fit)


def test_an_emulator_is_calibrated_by_gradient(fit):
    target = simulator(np.array([[1.3, 0.0]]))

    @jax.jit
    @jax.value_and_grad
    def misfit(speed):
        mean = fit.predict_f(jnp.array([[speed[0], 1.5]])).mean
        return (((mean - target) / Y.std(0)) ** 2).sum()

    assert abs(scipy.optimize.minimize(misfit, [1.0], jac=True).x[0] - 1.3) < 0.03


def test_many_outputs_may_include_a_constant():
    y = np.column_stack([np.full(24, 5.0), simulator(X, 30)])
    band = gpl.fit(gpl.GP(gpl.RBF()), X, y).predict_f(NEW)
    np.testing.assert_allclose(band.mean[:, 0], 5)
    assert band.std[:, 0].max() < 1e-4 and gpl.metrics.crps(band, band.mean).shape == (31,)
    assert (np.abs(band.mean[:, 1:] - simulator(NEW, 30)).mean(0) < 2e-3 * y[:, 1:].std(0)).all()


def test_what_cannot_share_a_correlation_is_refused():
    with pytest.raises(ValueError, match=r"as with y\.T"):
        GIVEN.condition(X, Y.T)
    with pytest.raises(ValueError, match="Use fit_many"):
        GIVEN.condition(X, Y, 0.1)
    with pytest.raises(gpl.Unsupported, match="add Linear"):
        gpl.fit(gpl.GP(gpl.RBF(), gpl.LinearMean()), X, Y)
    with pytest.raises(gpl.Unsupported, match="Gaussian likelihood"):
        gpl.fit(gpl.GP(gpl.RBF(), likelihood=gpl.StudentT(), inference=gpl.Laplace()), X, Y)
