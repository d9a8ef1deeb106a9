"""Iterative and KISS through the public interface, against Exact."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.inference.matrix_free.iterative import Iterative
from gpjax_lite.inference.matrix_free.kiss import KISS

slow = pytest.mark.slow

# The ranks are far below the number of rows, so that the solves have work to do.
METHODS = {"iterative": Iterative(rank=24, neighbours=12), "kiss": KISS((60, 50), rank=128)}
RNG = np.random.default_rng(0)
X = RNG.uniform(-2, 2, (400, 2)) + [5e4, 0]
Y = 1e3 + np.sin(2 * X[:, 0]) * np.cos(X[:, 1]) + 0.1 * RNG.normal(size=400)
Y[::13] = np.nan
STD = RNG.uniform(0, 0.1, 400)
NEW = np.vstack([X[:10], RNG.uniform(-3, 3, (29, 2)) + [5e4, 0], [[1e12, 0]]])


def model(inference, kernel=None, noise=0.01):
    kernel = kernel or gpl.Matern52([1.0, 1.5], 1.3) + gpl.White(0.002)
    return gpl.GP(kernel, gpl.ConstantMean(1e3), gpl.Gaussian(noise), inference)


def evidence_and_slopes(inference):
    """With respect to the log of each parameter."""
    gp = model(inference)
    value, gradient = jax.jit(jax.value_and_grad(lambda gp: gp.log_marginal_likelihood(X, Y, STD)))(
        gp
    )
    slopes = jax.tree.map(jnp.multiply, gp, gradient)
    return value, ravel_pytree((slopes.kernel, gradient.mean, slopes.likelihood))[0]


@pytest.fixture(scope="module")
def exact():
    return model(gpl.Exact()).condition(X, Y, STD)


@pytest.fixture(scope="module", params=METHODS)
def posterior(request):
    return model(METHODS[request.param]).condition(X, Y, STD)


def test_evidence_is_within_its_stated_error(posterior, exact):
    state = posterior.state
    assert state.converged and state.iterations > 2 and state.jitter == 0
    assert 0 < state.evidence.error < 1
    difference = posterior.log_marginal_likelihood - exact.log_marginal_likelihood
    assert abs(difference) < 3 * state.evidence.error


def test_predictions_inside_and_outside_the_data(posterior, exact):
    found, expected = posterior.predict_f(NEW), exact.predict_f(NEW)
    ratio = found.variance / expected.variance
    if isinstance(posterior.model.inference, Iterative):
        assert_allclose(found.mean, expected.mean, rtol=0, atol=1e-5)
        assert ratio.min() > 1 - 1e-9 and ratio.max() < 1.005
    else:
        assert_allclose(found.mean, expected.mean, rtol=0, atol=2e-3)
        assert_allclose(ratio, 1, atol=0.02)


@slow
def test_joint_predictions_and_draws(posterior, exact):
    found, expected = (p.predict_y(NEW, 0.1, full_cov=True) for p in (posterior, exact))
    scale = np.outer(expected.std, expected.std)
    assert_allclose(found.covariance / scale, expected.covariance / scale, atol=0.005)
    draws, latent = posterior.sample(jax.random.key(0), NEW, 4000), exact.predict_f(NEW)
    assert_allclose((draws.mean(0) - latent.mean) / latent.std, 0, atol=0.08)
    assert_allclose(draws.std(0), latent.std, rtol=0.06)


@pytest.mark.parametrize("name", ["iterative", pytest.param("kiss", marks=slow)])
def test_gradient(name):
    found, expected = (evidence_and_slopes(method) for method in (METHODS[name], gpl.Exact()))
    assert_allclose(found[1], expected[1], atol=0.03 * np.abs(expected[1]).max())


def test_unobserved_rows_have_no_effect(posterior):
    seen = ~np.isnan(Y)
    order = np.argsort(~seen, stable=True)
    moved = np.where(seen[:, None], X, -1e9)[order]
    other = posterior.model.condition(moved, Y[order], STD[order])
    assert_allclose(other.log_marginal_likelihood, posterior.log_marginal_likelihood, rtol=1e-9)
    assert_allclose(other.predict_f(NEW).mean, posterior.predict_f(NEW).mean, rtol=1e-12)


def test_no_observations_give_the_prior(posterior):
    prior = posterior.model.condition(X, np.nan * Y, STD)
    assert abs(prior.log_marginal_likelihood) < 1e-9
    assert_allclose(prior.predict_f(NEW).mean, 1e3)
    assert_allclose(prior.predict_f(NEW).variance, 1.3, rtol=1e-3)


def test_one_observation(posterior):
    y = np.where(np.arange(400) == 1, Y, np.nan)
    found, expected = (gp.condition(X, y, STD) for gp in (posterior.model, model(gpl.Exact())))
    assert_allclose(found.log_marginal_likelihood, expected.log_marginal_likelihood, rtol=1e-6)
    assert_allclose(found.predict_f(NEW).variance, expected.predict_f(NEW).variance, rtol=1e-4)


@slow
def test_estimates_over_keys_are_unbiased_and_scatter_as_stated(exact):
    def estimate(key):
        state = model(Iterative(rank=8, neighbours=4, key=key)).condition(X, Y, STD).state
        return state.evidence.total(), state.evidence.error

    values, errors = jax.jit(jax.vmap(estimate))(jax.random.split(jax.random.key(0), 32))
    assert abs(values.mean() - exact.log_marginal_likelihood) < 3 * errors.mean() / 32**0.5
    assert 0.6 < values.std() / errors.mean() < 1.5


@slow
def test_noise_free_data_are_interpolated(posterior):
    smooth = 1e3 + np.sin(X[:, 1]) + np.cos(X[:, 0]) + 0 * Y
    gp = model(posterior.model.inference, gpl.Matern52([3.0, 3.0], 1.3) + gpl.White(0.0), 0.0)
    found, seen = gp.condition(X, smooth, 0 * STD), ~np.isnan(Y)
    at_data = found.predict_f(X[seen][:40])
    assert_allclose(at_data.mean, smooth[seen][:40], rtol=0, atol=1e-5)
    assert found.converged and (at_data.variance >= 0).all()
    if isinstance(gp.inference, KISS):  # Its floor on the noise is all that remains unknown.
        assert_allclose(found.jitter, 1.3 * np.finfo(float).eps ** 0.5)
        assert at_data.variance.max() < 1.01 * found.jitter
    else:
        assert 0 < found.jitter < 1e-12 and at_data.variance.max() < 1e-8


@slow
@pytest.mark.parametrize("method", [Iterative(neighbours=4), KISS(200)], ids=METHODS)
def test_first_and_second_derivatives_where_the_preconditioner_is_exact(method):
    x, y = X[:40, 1], Y[:40]

    def outputs(z, inference):
        posterior = model(inference, gpl.RBF(z[0])).condition(x, y + z[1] * x)
        prediction = posterior.predict_f(z[2:])
        return posterior.log_marginal_likelihood / 100 + prediction.mean[0] + prediction.std[0]

    def derivatives(inference):
        gradient = jax.grad(lambda z: outputs(z, inference))
        return jax.jit(lambda z: jax.jvp(gradient, (z,), (z,)))(np.array([0.8, 0.1, 2.3]))

    assert_allclose(derivatives(method), derivatives(gpl.Exact()), rtol=2e-3)


@slow
@pytest.mark.parametrize("name", METHODS)
def test_float32(name, exact):
    shift = np.array([5e4, 0])
    x, y, std, new = (v.astype(np.float32) for v in (X - shift, Y, STD, NEW - shift))
    posterior = model(METHODS[name]).condition(x, y, std)
    found, expected = posterior.predict_f(new), exact.predict_f(NEW)
    assert {v.dtype for v in jax.tree.leaves(posterior.state)} == {
        np.dtype("f4"),
        np.dtype("i4"),
    } | {posterior.state.order.dtype}
    assert_allclose(posterior.log_marginal_likelihood, exact.log_marginal_likelihood, atol=2)
    assert_allclose(found.mean, expected.mean, rtol=0, atol=3e-3)
    assert_allclose(found.variance, expected.variance, rtol=0.02)


@slow
@pytest.mark.parametrize("name", METHODS)
def test_the_default_fit_reaches_the_exact_optimum(name):
    fit = gpl.fit(gpl.GP(gpl.Matern52(), inference=METHODS[name]), X, Y)
    best, found = gpl.fit(gpl.GP(gpl.Matern52()), X, Y), fit.model
    reached = gpl.GP(found.kernel, found.mean, found.likelihood).log_marginal_likelihood(X, Y)
    assert fit.converged and reached > best.log_marginal_likelihood - 0.1


@slow
def test_iterative_takes_any_kernel_and_correlated_noise():
    kernel = gpl.Linear(0.3) + gpl.Periodic(period=1.5) * gpl.Matern12(4.0)
    noise = gpl.Gaussian(0.01, kernel=gpl.RBF(0.1, 0.05))
    found, expected = (
        gpl.GP(kernel, gpl.ConstantMean(1e3), noise, inference).condition(X[:, 1], Y)
        for inference in (METHODS["iterative"], gpl.Exact())
    )
    seen = ~np.isnan(Y)
    for read in (
        lambda p: p.predict_y(NEW[:, 1]),
        lambda p: jax.tree.map(lambda v: v[seen], p.loo()),
    ):
        a, b = read(found), read(expected)
        assert_allclose(a.mean, b.mean, rtol=0, atol=3e-3)
        assert_allclose(a.variance, b.variance, rtol=3e-3)


@pytest.mark.parametrize("method", [Iterative(), KISS(30)], ids=METHODS)
def test_no_array_is_n_by_n_and_nothing_calls_the_host(method):
    n, gp = 30_000, model(method)
    x, y = jax.ShapeDtypeStruct((n, 2), float), jax.ShapeDtypeStruct((n,), float)
    traced = jax.jit(jax.grad(gpl.GP.log_marginal_likelihood)).trace(gp, x, y)
    shapes = re.findall(r"[fiu]\d+\[([\d,]+)\]", str(traced.jaxpr))
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in set(shapes)) < n * n / 50
    assert "callback" not in traced.lower(lowering_platforms=("cuda",)).as_text()


@slow
def test_rows_split_over_devices():
    script = (
        "import jax; jax.config.update('jax_disable_most_optimizations', True);"
        "from test_iterative import *; assert jax.device_count() == 3;"
        "print(*np.hstack(evidence_and_slopes(METHODS['iterative'])))"
    )
    here = os.path.dirname(__file__)
    environment = {"JAX_NUM_CPU_DEVICES": "3", "JAX_PLATFORMS": "cpu"}
    environment["PYTHONPATH"] = os.pathsep.join([here, *sys.path])
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | environment)
    expected = np.hstack(evidence_and_slopes(METHODS["iterative"]))
    assert_allclose(np.array(output.split(), float), expected, rtol=1e-5)


class Growing(gpl.AbstractKernel):
    def evaluate(self, x1, x2):
        return (1 + x1 @ x2) * jnp.exp(-((x1 - x2) ** 2).sum())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: KISS(3), ValueError, "grid_size is 3"),
        (lambda: KISS((10, 2.5)), ValueError, "grid_size is 2.5"),
        (lambda: Iterative(tolerance=0), ValueError, "tolerance is 0"),
        (lambda: Iterative(probes=1), ValueError, "probes is 1"),
        (lambda: Iterative(key=3), TypeError, "key is 3"),
        (lambda: model(KISS((9, 9, 9))).condition(X, Y), ValueError, "2 column"),
        (lambda: model(KISS(9)).condition(np.tile(X, 2), Y), ValueError, "Iterative"),
        (lambda: model(KISS(10**6)).condition(X, Y), MemoryError, "grid_size"),
        (
            lambda: model(KISS(9), gpl.RBF() * gpl.Linear()).condition(X, Y),
            ValueError,
            "stationary",
        ),
        (lambda: model(KISS(9), Growing()).condition(X, Y), ValueError, "stationary"),
    ],
)
def test_refusals(make, error, message):
    with pytest.raises(error, match=message):
        make()
