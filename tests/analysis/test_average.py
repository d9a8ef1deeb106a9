"""Predictions averaged over samples of the parameters."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import rbf
from scipy import stats
from sine_problem import NEW, SEEN_X, SEEN_Y, X, Y, covariance, values, with_priors_and_bounds

import gpjax_lite as gpl
from gpjax_lite.analysis.average import Mixture, average
from gpjax_lite.analysis.log_density import log_density


@pytest.fixture(scope="module")
def averaged():
    declared = with_priors_and_bounds()
    _, start, rebuild = log_density(declared, X, Y)
    rng = np.random.default_rng(2)
    chains = {name: z + 0.4 * rng.normal(size=(2, 3)) for name, z in start.items()}
    means, covariances, noises = [], [], []
    for index in np.ndindex(2, 3):
        *shape, noise, mean = values(rebuild({name: z[index] for name, z in chains.items()}))
        cross = shape[1] * rbf(SEEN_X, NEW, shape[0])
        weights = np.linalg.solve(covariance(*shape, noise), cross)
        means.append(mean + (SEEN_Y - mean) @ weights)
        covariances.append(shape[1] * rbf(NEW, NEW, shape[0]) - cross.T @ weights)
        noises.append(noise)
    return average(declared, chains, X, Y), *map(np.array, (means, covariances, noises))


def test_average_is_the_mixture_of_posteriors(averaged):
    posterior, means, covariances, noises = averaged
    stds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2) + noises[:, None])
    band = posterior.predict_y(NEW)
    np.testing.assert_allclose(band.mean, means.mean(0))
    np.testing.assert_allclose(band.variance, (stds**2 + means**2).mean(0) - means.mean(0) ** 2)
    y = np.array([4.0, 3.0, 9.0])
    np.testing.assert_allclose(band.log_prob(y), np.log(stats.norm.pdf(y, means, stds).mean(0)))
    for end, share in zip(band.interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_allclose(stats.norm.cdf(end, means, stds).mean(0), share, atol=1e-8)


def test_averaged_draws_have_the_joint_moments(averaged):
    posterior, means, covariances, _ = averaged
    expected = covariances.mean(0) + np.cov(means.T, bias=True)
    np.testing.assert_allclose(posterior.predict_f(NEW, True).covariance, expected, atol=1e-9)
    draws, std = posterior.sample(jax.random.key(0), NEW, 2000), np.sqrt(np.diag(expected))
    np.testing.assert_allclose((draws.mean(0) - means.mean(0)) / std, 0, atol=0.1)
    np.testing.assert_allclose((np.cov(draws.T) - expected) / np.outer(std, std), 0, atol=0.15)


def test_average_refuses_other_samples():
    declared = with_priors_and_bounds()
    start = log_density(declared, X, Y)[1]
    with pytest.raises(ValueError, match="dict with the keys"):
        average(declared, {"lengthscale": np.ones(3)}, X, Y)
    with pytest.raises(ValueError, match="as many for every parameter"):
        average(declared, start | {"mean.value": np.ones(3)}, X, Y)
    with pytest.raises(ValueError, match="not all finite"):
        average(declared, start | {"mean.value": np.nan}, X, Y)


@pytest.mark.slow
def test_a_mixture_of_counts_has_the_right_quantiles():
    rates, likelihood = np.array([[2.0], [30.0], [9.0]]), gpl.Poisson()

    def predict(rate):
        return likelihood.predict(gpl.Normal(jnp.log(rate), jnp.full(1, 1e-12)), jnp.zeros((1, 1)))

    mixture = Mixture.of(jax.vmap(predict)(rates))
    cdf = stats.poisson.cdf(np.arange(80), rates).mean(0)
    for share in (0.1, 0.52, 0.9):
        assert mixture.quantile(share) == np.searchsorted(cdf, share)
    np.testing.assert_allclose(
        mixture.log_prob([8]), np.log(stats.poisson.pmf(8, rates).mean()), 1e-6
    )
