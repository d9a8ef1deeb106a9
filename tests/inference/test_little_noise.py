"""Nearly singular covariances, where a product with an inverse loses every digit."""

import jax
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from oracles import rbf

import gpjax_lite as gpl


def model(lengthscale, noise):
    return gpl.GP(gpl.RBF(lengthscale, 1.0), gpl.ZeroMean(), gpl.Gaussian(noise))


def factor_of(x, lengthscale, noise):
    return np.linalg.cholesky(rbf(x, x, lengthscale) + noise * np.eye(len(x)))


@pytest.mark.parametrize("n", [150, 600])
def test_small_variances_match_substitution(n, rng):
    x, new = np.sort(rng.uniform(0, 10, (n, 1)), axis=0), np.linspace(0, 10, 300)[:, None]
    white = scipy.linalg.solve_triangular(factor_of(x, 0.5, 1e-10), rbf(x, new, 0.5), lower=True)
    found = model(0.5, 1e-10).condition(x, np.sin(x[:, 0])).predict_f(new).variance
    assert_allclose(found, 1 - (white**2).sum(0), rtol=1e-2)


@pytest.mark.parametrize("n", [170, 250, 600])
def test_the_gradient_matches_differences_of_a_cholesky_evidence(n, rng):
    x = np.sort(rng.uniform(0, 10, (n, 1)), axis=0)
    y = np.sin(x[:, 0])

    def expected(lengthscale):
        factor = factor_of(x, lengthscale, 1e-12)
        white = scipy.linalg.solve_triangular(factor, y, lower=True)
        return -(white @ white + n * np.log(2 * np.pi)) / 2 - np.log(np.diag(factor)).sum()

    evidence = jax.value_and_grad(lambda v: model(v, 1e-12).log_marginal_likelihood(x, y))
    value, slope = evidence(0.5)
    assert_allclose(value, expected(0.5), atol=0.2)
    assert_allclose(slope, (expected(0.51) - expected(0.49)) / 0.02, rtol=0.05)
