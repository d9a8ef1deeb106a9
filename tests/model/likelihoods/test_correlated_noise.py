"""Gaussian noise with a kernel."""

import numpy as np
import pytest
from oracles import conditional, rbf
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import gpjax_lite as gpl


def test_correlated_noise_is_in_predict_y_and_not_in_predict_f(rng):
    x, new, y = rng.normal(size=(12, 1)), rng.normal(size=(4, 1)), rng.normal(size=12)
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(0.1, gpl.RBF(0.2, 0.5) + gpl.White(0.05)))

    def both(a, b):
        return rbf(a, b) + 0.5 * rbf(a, b, 0.2)

    y[3] = np.nan
    posterior, evidence = gp.condition(x, y), gp.log_marginal_likelihood(x, y)
    x, y = np.delete(x, 3, axis=0), np.delete(y, 3)
    covariance = both(x, x) + 0.15 * np.eye(11)
    expected = multivariate_normal(cov=covariance).logpdf(y)
    np.testing.assert_allclose([evidence, posterior.log_marginal_likelihood], expected)
    for predict, kernel, noise in (posterior.predict_f, rbf, 0), (posterior.predict_y, both, 0.15):
        prior = kernel(new, new) + noise * np.eye(4)
        mean, spread = conditional(covariance, kernel(x, new), prior, y)
        np.testing.assert_allclose(predict(new, full_cov=True).covariance, spread, atol=1e-12)
        np.testing.assert_allclose(predict(new).mean, mean)
        np.testing.assert_allclose(predict(new).variance, np.diag(spread))


@pytest.mark.slow
def test_the_fit_tells_correlated_noise_from_signal(rng):
    x = np.linspace(0, 30, 200)[:, None]
    noise = rng.multivariate_normal(np.zeros(200), 0.04 * np.exp(-cdist(x, x) / 0.4))
    signal = 3 * np.sin(x[:, 0] / 3)
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(kernel=gpl.Matern12()))
    fit = gpl.fit(gp, x, signal + noise)
    np.testing.assert_allclose(fit.model.likelihood.kernel.lengthscale, 0.4, rtol=0.6)
    assert np.std(fit.posterior.predict_f(x).mean - signal) < 0.6 * noise.std()
