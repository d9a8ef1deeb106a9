"""Kernels of explicit basis functions."""

import jax.numpy as jnp
import numpy as np
import pytest

import gpjax_lite as gpl

GRID = np.linspace(0, 3, 12)


def quadratic(x):
    return [1, x, x**2]


def test_basis_functions_predict_as_bayesian_linear_regression(rng):
    root, y, new = rng.normal(size=(3, 3)), rng.normal(size=12), rng.normal(size=4)
    prior, design, at = root @ root.T, np.vander(GRID, 3, True), np.vander(new, 3, True)
    gp = gpl.GP(gpl.BasisFunctions(quadratic, covariance=prior), likelihood=gpl.Gaussian(0.2))
    covariance = np.linalg.inv(design.T @ design / 0.2 + np.linalg.inv(prior))
    prediction = gp.condition(GRID, y).predict_f(new)
    np.testing.assert_allclose(prediction.mean, at @ covariance @ design.T @ y / 0.2)
    np.testing.assert_allclose(prediction.variance, np.diag(at @ covariance @ at.T))
    assert list(gpl.unconstrain(gp.kernel)[0]) == ["variance"]


def test_basis_functions_scale_each_feature():
    design, scale = np.vander(GRID, 3, True), np.array([1.0, 2.0, 3.0])
    correlation = 0.5 + 0.5 * np.eye(3)
    for given, prior in (None, np.eye(3)), (correlation, correlation):
        expected = (design * scale) @ prior @ (design * scale).T
        np.testing.assert_allclose(gpl.BasisFunctions(quadratic, scale**2, given)(GRID), expected)


def test_dense_gaussian_bumps_become_an_rbf():
    width, variance, spacing = 0.4, 1.7, 0.05
    centres = np.arange(-4, 7, spacing)
    bumps = gpl.BasisFunctions(
        lambda x: jnp.exp(-(((x - centres) / width) ** 2) / 2), variance * spacing
    )
    rbf = gpl.RBF(np.sqrt(2) * width, variance * width * np.sqrt(np.pi))
    np.testing.assert_allclose(bumps(GRID), rbf(GRID), atol=1e-12)


@pytest.mark.slow
def test_basis_functions_fit_in_any_units(rng):
    y = 1e6 * (1 + GRID - GRID**2 + 0.01 * rng.normal(size=12))
    fit = gpl.fit(gpl.GP(gpl.BasisFunctions(quadratic)), GRID, y)
    np.testing.assert_allclose(fit.posterior.predict_f([4.0]).mean, -11e6, rtol=0.01)


def test_basis_functions_refuse_a_bad_prior():
    for options, message in [
        ({"variance": [1, 2]}, r"variance has shape \(2,\), but there are 3 features"),
        ({"covariance": np.eye(2)}, r"covariance has shape \(2, 2\)"),
        ({"covariance": np.diag([1, -1, 1])}, "eigenvalue -1"),
        ({"covariance": gpl.param(np.eye(3))}, "never trained"),
    ]:
        with pytest.raises(ValueError, match=message):
            gpl.BasisFunctions(quadratic, **options)(GRID)
