"""The exact likelihood and its gradient on large matrices, against NumPy's dense formulas."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import conditional, rbf, rbf_evidence_and_slopes, wave

import gpjax_lite as gpl

slow = pytest.mark.slow
LENGTHSCALE, VARIANCE, NOISE, MEAN = np.array([0.7, 2.5]), 1.3, 0.1, 0.4
GP = gpl.GP(gpl.RBF(LENGTHSCALE, VARIANCE), gpl.ConstantMean(MEAN), gpl.Gaussian(NOISE))
# On a CPU, tiles are updated in one batched product up to 1,408 rows, and then one at a time.
LARGE = 1500


@functools.cache
def problem(n):
    """Data with missing targets, and the evidence and its slopes there."""
    x, y = wave(np.random.default_rng(n), n, 2)
    seen = np.arange(n) % 37 != 5
    value, slopes = rbf_evidence_and_slopes(x[seen], y[seen] - MEAN, LENGTHSCALE, VARIANCE, NOISE)
    for name, whole in {"x": np.zeros_like(x), "y": np.zeros_like(y)}.items():
        whole[seen] = slopes[name]
        slopes[name] = whole
    return x, np.where(seen, y, np.nan), {"value": value} | slopes


def evidence_and_slopes(x, y):
    function = jax.value_and_grad(gpl.GP.log_marginal_likelihood, (0, 1, 2))
    value, (gp, by_x, by_y) = function(GP, x, y)
    return {
        "value": value,
        "lengthscale": gp.kernel.lengthscale,
        "variance": gp.kernel.variance,
        "noise": gp.likelihood.variance,
        "mean": gp.mean.value,
        "x": by_x,
        "y": by_y,
    }


def assert_right(n, function=None):
    x, y, expected = problem(n)
    found = (function or jax.jit(evidence_and_slopes))(x, y)
    for name, value in expected.items():
        assert_allclose(found[name], value, rtol=1e-8, atol=1e-9, err_msg=name)
    assert_allclose(GP.log_marginal_likelihood(x, y), expected["value"], rtol=1e-11)


@pytest.mark.parametrize(
    "n", [700, LARGE, *(pytest.param(n, marks=slow) for n in (1408, 1409, 2048))]
)
def test_value_and_gradient(n):
    assert_right(n)


def test_with_the_compilers_default_optimisations(optimised):
    assert_right(LARGE)


@pytest.mark.parametrize("n", [LARGE, pytest.param(4200, marks=slow)])
def test_with_an_accelerators_thresholds(n, use_thresholds):
    use_thresholds("accelerator")
    assert_right(n)


def test_an_accelerators_algorithm_on_many_tiles(use_thresholds):
    use_thresholds("accelerator", least_tile=320, usual_tile=320)
    assert_right(LARGE)


def test_an_exported_gradient():
    exported = jax.export.export(jax.jit(evidence_and_slopes))(*problem(LARGE)[:2])
    assert "callback" not in exported.mlir_module()
    assert_right(LARGE, exported.call)


def test_forward_mode(rng):
    x, y, expected = problem(LARGE)
    tangents = rng.normal(size=x.shape), rng.normal(size=y.shape)
    found = jax.jit(lambda *data: jax.jvp(GP.log_marginal_likelihood, data, tangents))(x, y)[1]
    assert_allclose(found, np.vdot(expected["x"], tangents[0]) + expected["y"] @ tangents[1], 1e-8)


def test_float32():
    x, y, expected = problem(LARGE)
    found = jax.jit(evidence_and_slopes)(x.astype(np.float32), y.astype(np.float32))
    assert found["value"].dtype == found["x"].dtype == np.float32
    # The condition number, 3,000, times float32's precision.
    for name, value in expected.items():
        size = max(np.abs(value).max(), 1)
        assert_allclose(found[name], value, rtol=0, atol=4e-4 * size, err_msg=name)


@pytest.mark.parametrize("kind", ["cpu", "accelerator"])
def test_predictions(kind, use_thresholds, rng):
    use_thresholds(kind)
    (x, y, expected), new = problem(LARGE), wave(rng, 900, 2)[0]
    posterior, seen = GP.condition(x, y), ~np.isnan(y)

    def k(a, b):
        return VARIANCE * rbf(a, b, LENGTHSCALE)

    train = k(x[seen], x[seen]) + NOISE * np.eye(seen.sum())
    change, covariance = conditional(train, k(x[seen], new), k(new, new), y[seen] - MEAN)
    found = posterior.predict_f(new)
    assert_allclose(posterior.log_marginal_likelihood, expected["value"], rtol=1e-11)
    assert_allclose(found.mean, MEAN + change, rtol=0, atol=1e-10)
    assert_allclose(found.variance, np.diag(covariance), rtol=0, atol=1e-11)
    assert_allclose(posterior.loo().variance[seen], 1 / np.diag(np.linalg.inv(train)), rtol=1e-9)


@slow
def test_a_fit_ends_where_the_dense_gradient_vanishes():
    """A fit also solves for the scale and the mean, which the plain gradient does not."""
    x, y = wave(np.random.default_rng(0), LARGE, 2)
    y += np.cos(x[:, 1])
    fit = gpl.fit(gpl.GP(gpl.RBF()), x, y, progress=False, objective="marginal_likelihood")
    kernel, mean, noise = jax.tree.map(
        np.asarray, (fit.model.kernel, fit.model.mean.value, fit.model.likelihood.variance)
    )
    value, slopes = rbf_evidence_and_slopes(x, y - mean, kernel.lengthscale, kernel.variance, noise)
    assert fit.converged
    assert_allclose(fit.log_marginal_likelihood, value, rtol=1e-9)
    by_scale = slopes["variance"] * kernel.variance + slopes["noise"] * noise
    assert_allclose([slopes["mean"], by_scale], 0, atol=1e-6)
    by_logs = [*slopes["lengthscale"] * kernel.lengthscale, slopes["noise"] * noise]
    assert_allclose(by_logs, 0, atol=0.05)
