"""Spectral mixtures."""

import jax
import numpy as np
import pytest
from scipy.stats import multivariate_normal

import gpjax_lite as gpl

GRID = np.linspace(0, 3, 12)


def mixture_formula(a, b, frequency, lengthscale, variance):
    lag = a[:, None, None] - b[None, :, None]
    envelope = np.exp(-((lag / lengthscale) ** 2).sum(-1) / 2)
    return (variance * envelope * np.cos(2 * np.pi * (lag * frequency).sum(-1))).sum(-1)


def random_mixture(rng, d):
    return rng.normal(size=(3, d)), rng.uniform(0.5, 2, (3, d)), rng.uniform(0.1, 2, 3)


@pytest.mark.parametrize("d", [1, 6])
def test_mixture_matches_its_formula(rng, d):
    for _ in range(5):
        values, a, b = random_mixture(rng, d), rng.normal(size=(7, d)), rng.normal(size=(5, d))
        kernel = gpl.SpectralMixture(3, *values)
        np.testing.assert_allclose(kernel(a, b), mixture_formula(a, b, *values), atol=1e-13)
        np.testing.assert_allclose(kernel.diag(a), values[2].sum())


def test_mixture_is_accurate_at_a_large_offset_in_float32(rng):
    values, x = random_mixture(rng, 1), np.arange(33)[:, None] / 32
    gram = gpl.SpectralMixture(3, *values)((x + 50_000).astype("f4"))
    assert gram.dtype == np.float32
    np.testing.assert_allclose(gram, mixture_formula(x, x, *values), atol=1e-5)


def test_mixture_gradient_matches_finite_differences(rng):
    (frequency, *rest), x, y = random_mixture(rng, 2), rng.normal(size=(9, 2)), rng.normal(size=9)
    change = 1e-6 * rng.normal(size=frequency.shape)

    def oracle(frequency):
        covariance = mixture_formula(x, x, frequency, *rest) + np.eye(9)
        return multivariate_normal(cov=covariance).logpdf(y)

    gp = gpl.GP(gpl.SpectralMixture(3, frequency, *rest))
    gradient = jax.grad(lambda gp: gp.log_marginal_likelihood(x, y))(gp).kernel.frequency
    expected = (oracle(frequency + change) - oracle(frequency - change)) / 2
    np.testing.assert_allclose((gradient * change).sum(), expected, rtol=1e-6)


@pytest.mark.slow
def test_mixture_finds_a_weak_wave_beside_a_strong_one_in_any_units(rng):
    x = rng.uniform(0, 40, 60)
    y = 10 * np.sin(2 * np.pi * x / 5) + np.sin(2 * np.pi * x / 1.3) + 0.1 * rng.normal(size=60)
    x, y = np.append(x, x[:5]), np.append(y, np.full(5, np.nan))
    gp = gpl.GP(gpl.SpectralMixture(2))
    plain, scaled = gpl.fit(gp, x, y), gpl.fit(gp, 55_000 + 100 * x, 1e4 + 1e-3 * y)
    for fit, unit in (plain, 1), (scaled, 100):
        periods = np.sort(1 / np.abs(fit.model.kernel.frequency))
        np.testing.assert_allclose(periods / unit, [1.3, 5], rtol=2e-3)
    expected = plain.log_marginal_likelihood - 60 * np.log(1e-3)
    np.testing.assert_allclose(scaled.log_marginal_likelihood, expected, atol=1e-2)


@pytest.mark.slow
def test_mixture_finds_a_wave_that_follows_no_axis(rng):
    x = rng.uniform(0, 1, (100, 2)) * [1, 1000]
    y = np.sin(2 * np.pi * x @ [3, -0.002]) + 0.05 * rng.normal(size=100)
    frequency = gpl.fit(gpl.GP(gpl.SpectralMixture(1)), x, y).model.kernel.frequency[0]
    np.testing.assert_allclose(frequency * np.sign(frequency[0]), [3, -0.002], rtol=0.02)


@pytest.mark.slow
def test_mixture_finds_the_trend_and_seasons_of_air_passengers(public_data):
    fit = gpl.fit(gpl.GP(gpl.SpectralMixture(3)), *public_data("airline"))
    np.testing.assert_allclose(np.sort(np.abs(fit.model.kernel.frequency)), [0, 1, 2], atol=0.05)


@pytest.mark.slow
def test_mixture_respects_given_shapes_and_bounds(rng):
    x = rng.uniform(0, 40, 90)
    y = 3 * np.sin(2 * np.pi * x / 5) + np.sin(2 * np.pi * x / 1.3) + 0.1 * rng.normal(size=90)
    kernel = gpl.SpectralMixture(1, gpl.param(bounds=(0.5, 1.0)), gpl.param([[30.0]], (20, 99)))
    fitted = gpl.fit(gpl.GP(kernel), x, y).model.kernel
    assert fitted.lengthscale.shape == (1, 1)
    np.testing.assert_allclose(fitted.frequency, 1 / 1.3, rtol=0.02)


def test_a_product_trains_every_variance_of_a_mixture():
    free, _ = gpl.unconstrain(gpl.RBF() * gpl.SpectralMixture(2))
    assert [name for name in free if "variance" in name] == ["factors[1].variance"]


def test_mixture_refuses_the_wrong_number_of_components():
    with pytest.raises(ValueError, match=r"frequency has shape \(2,\).*num_components is 3"):
        gpl.SpectralMixture(frequency=[1, 2])(GRID)
    with pytest.raises(ValueError, match="num_components is 0"):
        gpl.SpectralMixture(0)
