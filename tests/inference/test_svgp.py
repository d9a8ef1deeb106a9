import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import rbf
from scipy import optimize, special, stats

import gpjax_lite as gpl
from gpjax_lite.inference.inducing.collapsed import SGPR
from gpjax_lite.inference.inducing.svgp import SVGP

RNG = np.random.default_rng(2)
X, Z, NEW = RNG.uniform(0, 6, 30), np.linspace(0.5, 5.5, 4), np.array([1.0, 2.2, 7.0])
Y = np.sin(X) + 0.3 * RNG.normal(size=30)
COUNTS = RNG.poisson(np.exp(1 + np.sin(X))).astype(float)


class PlainNormal(gpl.AbstractLikelihood):
    """Gaussian noise that SVGP cannot tell from any other likelihood."""

    variance: float

    def log_prob(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(self.variance))


def gram(a, b):
    return 1.5 * rbf(a, b)


def model(likelihood, inference, lengthscale=1.0):
    return gpl.GP(gpl.RBF(lengthscale, 1.5), gpl.ConstantMean(0.3), likelihood, inference)


def best_poisson_bound(x, y):
    """The bound, not whitened, maximised by SciPy; and the marginals at NEW."""

    def marginals(p, x):
        gain, root = np.linalg.solve(gram(Z, Z), gram(Z, x)).T, np.tril(p[4:].reshape(4, 4))
        return 0.3 + gain @ p[:4], 1.5 - (gain * gram(x, Z)).sum(1) + ((gain @ root) ** 2).sum(1)

    def loss(p):
        (mean, variance), root = marginals(p, x), np.tril(p[4:].reshape(4, 4))
        relative = np.linalg.solve(gram(Z, Z), root @ root.T)
        divergence = np.trace(relative) - np.linalg.slogdet(relative)[1] - 4
        divergence += p[:4] @ np.linalg.solve(gram(Z, Z), p[:4])
        expected = y * mean - np.exp(mean + variance / 2) - special.gammaln(y + 1)
        return divergence / 2 - expected.sum()

    best = optimize.minimize(loss, np.r_[np.zeros(4), 0.3 * np.eye(4).ravel()], jac="3-point")
    return -best.fun, *marginals(best.x, NEW)


@pytest.mark.parametrize("factor", [1, 300])
def test_natural_gradients_find_the_best_bound(factor):
    seen = np.arange(30) % 6 > 0
    posterior = model(gpl.Poisson(), SVGP(Z)).condition(X, np.where(seen, factor * COUNTS, np.nan))
    value, mean, variance = best_poisson_bound(X[seen], factor * COUNTS[seen])
    np.testing.assert_allclose(posterior.log_marginal_likelihood, value, rtol=1e-8)
    np.testing.assert_allclose(posterior.predict_f(NEW).mean, mean, atol=1e-4)
    np.testing.assert_allclose(posterior.predict_f(NEW).variance, variance, atol=1e-4)


def test_gaussian_noise_at_every_row_gives_exact_values_and_gradients():
    def results(likelihood, inference):
        gp = gpl.GP(gpl.Matern32(1.2, 1.5), gpl.ConstantMean(0.3), likelihood, inference)
        value, slope = jax.jit(jax.value_and_grad(lambda gp: gp.log_marginal_likelihood(X, Y)))(gp)
        return np.hstack(jax.tree.leaves((value, slope.kernel, slope.mean, slope.likelihood)))

    exact = results(gpl.Gaussian(0.1), gpl.Exact())
    np.testing.assert_allclose(results(PlainNormal(0.1), SVGP(X)), exact, rtol=1e-6)


@pytest.mark.slow
def test_derivatives_through_the_posterior_equal_finite_differences():
    def posterior(t):
        return model(gpl.Poisson(), SVGP(Z + t), 1 + t).condition(X, COUNTS)

    def upper(t):
        return posterior(t).predict_f(NEW).interval(0.9)[1].sum()

    def evidence(t):
        return model(gpl.Poisson(), SVGP(Z + t), 1 + t).log_marginal_likelihood(X, COUNTS)

    for function in (upper, jax.grad(evidence)):
        both = jax.jit(jax.value_and_grad(function))
        difference = (both(1e-3)[0] - both(-1e-3)[0]) / 2e-3
        np.testing.assert_allclose(both(0.0)[1], difference, rtol=1e-3)


def test_classes_stay_in_float32_and_predict_jointly():
    x, labels = X.astype("f4"), (X // 2).astype("f4")
    posterior = model(gpl.Categorical(), SVGP(8)).condition(x, labels)
    new = np.array([1, 3, 5], "f4")
    chances = posterior.predict_y(new).mean
    assert chances.dtype == np.float32 and np.all(np.diag(chances) > 0.6)
    joint = posterior.predict_f(new, full_cov=True)
    np.testing.assert_allclose(joint.variance, posterior.predict_f(new).variance, rtol=1e-4)
    assert joint.covariance.shape == (3, 3, 3)


@pytest.mark.slow
def test_a_default_fit_recovers_class_probabilities(rng):
    x = rng.uniform(-3, 3, 400)
    truth = special.softmax(np.stack([2 * x, -2 * x, 2 - x**2], axis=1), axis=1)
    labels = (rng.uniform(size=(400, 1)) > truth.cumsum(1)).sum(1)
    fit = gpl.fit(gpl.GP(gpl.RBF(), likelihood=gpl.Categorical(), inference=SVGP(8)), x, labels)
    assert np.abs(fit.posterior.predict_y(x).mean - truth).mean() < 0.03


@pytest.mark.slow
def test_a_default_fit_ignores_outliers(rng):
    x = rng.uniform(0, 6, 150)
    y = np.sin(x) + np.where(np.arange(150) % 10, 0.1 * rng.normal(size=150), 20)
    fit = gpl.fit(gpl.GP(gpl.RBF(), likelihood=gpl.StudentT(), inference=SVGP(8)), x, y)
    assert np.abs(fit.posterior.predict_f(x).mean - np.sin(x)).max() < 0.1


@pytest.mark.slow
def test_a_default_fit_learns_noise_that_varies(rng):
    x = rng.uniform(0, 6, 300)
    std = 10 * np.exp(x / 2)
    y = 1e4 + 100 * np.sin(x) + std * rng.normal(size=300)
    fit = gpl.fit(gpl.GP(gpl.RBF(), likelihood=gpl.Heteroscedastic(), inference=SVGP(8)), x, y)
    np.testing.assert_allclose(fit.posterior.predict_y(x).std, std, rtol=0.3)


@pytest.mark.slow
def test_minibatches_come_close_to_the_full_fit_and_skip_gaps(rng):
    x = np.sort(rng.uniform(0, 10, 2000))
    y = np.sin(x) + 0.2 * rng.normal(size=2000)
    y[::3] = np.nan
    gp = gpl.GP(gpl.RBF(), inference=SVGP(12))
    fit, seen = gpl.fit(gp, x, y, batch_size=64), ~np.isnan(y)
    oracle = stats.norm(np.sin(x[seen]), 0.2).logpdf(y[seen]).sum()
    assert oracle - 40 < fit.log_marginal_likelihood < oracle
    np.testing.assert_allclose(fit.history[-200:].mean(), fit.log_marginal_likelihood, atol=30)
    same = gpl.GP(
        fit.model.kernel, fit.model.mean, fit.model.likelihood, SGPR(fit.model.inference.points)
    )
    np.testing.assert_allclose(same.log_marginal_likelihood(x, y), fit.log_marginal_likelihood)


@pytest.mark.slow
def test_minibatches_serve_classes_and_a_short_run_warns(rng):
    x = rng.uniform(-3, 3, (3000, 2))
    truth = special.expit(3 * np.sin(x[:, 0]) + x[:, 1])
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Bernoulli(), inference=SVGP(16))
    fit = gpl.fit(gp, x, rng.uniform(size=3000) < truth, batch_size=128)
    assert np.abs(fit.posterior.predict_y(x).mean - truth).mean() < 0.03
    far = gpl.GP(gpl.RBF(1.0, 1.0), likelihood=gpl.Gaussian(100.0), inference=SVGP(16))
    with pytest.warns(gpl.ConvergenceWarning):
        gpl.fit(far, x, truth, batch_size=128, max_steps=5)


@pytest.mark.slow
def test_a_batch_equals_single_fits():
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Poisson(), inference=SVGP(4))
    fits, single = (
        gpl.fit_many(gp, [X, X[:20]], [COUNTS, COUNTS[:20]]),
        gpl.fit(gp, X[:20], COUNTS[:20]),
    )
    assert np.all(fits.converged)
    np.testing.assert_allclose(
        fits.log_marginal_likelihood[1], single.log_marginal_likelihood, atol=1e-3
    )


def test_huge_counts_under_a_wide_prior():
    """Under the prior itself, the expected rate overflows."""
    x = np.linspace(0, 10, 12)
    y = np.round(1e8 * np.exp(np.sin(x)))
    gp = gpl.GP(gpl.Matern52(3.0, 5e3), gpl.ConstantMean(20.0), gpl.Poisson(), gpl.SVGP(x))
    np.testing.assert_allclose(gp.condition(x, y).predict_y(x).mean, y, rtol=1e-4)
