"""Every inference method under every JAX transform, against dense NumPy and its differences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from methods import METHODS, THETA, dataset, dense_summary, every_method, model
from numpy.testing import assert_allclose
from oracles import differences

DTYPES = [np.float64, np.float32]
FLOAT32_ERROR = 1e-3


def evidence(name, theta):
    return model(name, theta).log_marginal_likelihood(*dataset(theta)[:2])


def summary(name, theta):
    """What `dense_summary` gives."""
    x, y, new = dataset(theta)
    posterior = model(name, theta).condition(x, y)
    latent = posterior.predict_f(new)
    return jnp.concatenate([posterior.log_marginal_likelihood[None], latent.mean, latent.variance])


@functools.cache
def jitted(name):
    return jax.jit(functools.partial(summary, name))


def assert_near_dense(name, found, expected, floor=0.0):
    """Within the method's error, relative to each row's size where that is above 1."""
    found, expected = np.atleast_2d(found, expected)
    size = np.maximum(np.abs(expected).max(-1, keepdims=True), 1)
    assert_allclose(found / size, expected / size, rtol=0, atol=max(METHODS[name].error, floor))


def steady_entries(name, count):
    return np.setdiff1d(np.arange(count), METHODS[name].drifts)


@pytest.fixture(autouse=True)
def no_rank_promotion():
    with jax.numpy_rank_promotion("raise"):
        yield


@every_method()
def test_jit(name):
    for theta in THETA, THETA + [0.2, -0.3, 0.01, 1, 0.5, 0, 0.1]:
        assert_near_dense(name, jitted(name)(theta)[:, None], dense_summary(theta)[:, None])


@every_method("Exact", "own", exhaustive=True)
def test_plain_calls_equal_jitted_ones(name):
    expected = jitted(name)(THETA)
    assert_allclose(summary(name, THETA), expected, rtol=1e-8)
    assert_allclose(evidence(name, THETA), expected[0], rtol=1e-8)


@every_method()
def test_gradient_of_the_evidence(name):
    value, gradient = jax.jit(jax.value_and_grad(functools.partial(evidence, name)))(THETA)
    assert_allclose(value, jitted(name)(THETA)[0], rtol=1e-8)
    assert_allclose(gradient, differences(jitted(name), THETA)[0], rtol=1e-5, atol=1e-5)
    assert_near_dense(name, gradient, differences(dense_summary, THETA)[0])


@every_method("Exact", "own")
@pytest.mark.parametrize("jacobian", [jax.jacrev, jax.jacfwd], ids=["vjp", "jvp"])
def test_derivatives_of_predictions(name, jacobian):
    found = jax.jit(jacobian(functools.partial(summary, name)))(THETA)
    assert_allclose(found, differences(jitted(name), THETA), rtol=1e-5, atol=1e-5)
    steady = steady_entries(name, 7)
    assert_near_dense(name, found[:, steady], differences(dense_summary, THETA)[:, steady])


@every_method("Exact", "own", exhaustive=True)
def test_hessian_of_the_evidence(name):
    def gradient(values):  # A change in x has no second derivative at an inducing point.
        slopes = jax.grad(lambda v: evidence(name, jnp.concatenate([v, THETA[5:]])))(values)
        return slopes, slopes

    both, at = jax.jit(jax.jacfwd(gradient, has_aux=True)), THETA[:5]
    found, steady = both(at)[0], np.ix_(*[steady_entries(name, 5)] * 2)
    assert_allclose(found, differences(lambda v: both(v)[1], at), rtol=1e-4, atol=1e-4)
    slopes = functools.partial(differences, lambda v: dense_summary(np.r_[v, 0, 0])[0], step=1e-4)
    assert_near_dense(name, found[steady], differences(slopes, at, step=1e-4)[steady], floor=1e-4)


@every_method("Exact", "own", "StateSpace", "SGPR")
def test_vmap(name):
    thetas = THETA + np.array([[0.0], [0.02], [0.3]])
    found = jax.jit(jax.vmap(functools.partial(summary, name)))(thetas)
    assert_allclose(found, [jitted(name)(theta) for theta in thetas], rtol=1e-6)


@every_method("Exact", "own", exhaustive=True)
def test_export(name):
    def results(theta):
        return jax.grad(functools.partial(evidence, name))(theta), summary(name, theta)

    gradient, found = jax.export.export(jax.jit(results))(THETA).call(THETA)
    assert_allclose(found, jitted(name)(THETA), rtol=1e-8)
    assert_allclose(gradient, differences(jitted(name), THETA)[0], rtol=1e-5, atol=1e-5)


@every_method("Exact", "own")
def test_float32(name):
    theta = THETA.astype(np.float32)
    found = jitted(name)(theta)
    gradient = jax.jit(jax.grad(functools.partial(evidence, name)))(theta)
    assert found.dtype == gradient.dtype == np.float32
    assert_near_dense(name, found[:, None], dense_summary(THETA)[:, None], FLOAT32_ERROR)
    assert_near_dense(name, gradient, differences(dense_summary, THETA)[0], FLOAT32_ERROR)


@every_method("Exact", "own")
@pytest.mark.parametrize("dtype", DTYPES)
def test_no_dtype_is_promoted_implicitly(name, dtype):
    def results(theta):
        return summary(name, theta), jax.grad(functools.partial(evidence, name))(theta)

    with jax.numpy_dtype_promotion("strict"):
        found = jax.eval_shape(results, THETA.astype(dtype))
    assert [part.dtype for part in found] == [dtype, dtype]


@every_method("Exact", exhaustive=True)
def test_with_the_compilers_default_optimisations(name, optimised):
    found = jax.jit(functools.partial(summary, name))(THETA)
    gradient = jax.jit(jax.grad(functools.partial(evidence, name)))(THETA)
    assert_near_dense(name, found[:, None], dense_summary(THETA)[:, None])
    assert_near_dense(name, gradient, differences(dense_summary, THETA)[0])


@every_method("Exact", "StateSpace", exhaustive=True)
def test_with_an_accelerators_thresholds(name, use_thresholds):
    use_thresholds("accelerator")
    found = jax.jit(functools.partial(summary, name))(THETA)
    assert_near_dense(name, found[:, None], dense_summary(THETA)[:, None])
