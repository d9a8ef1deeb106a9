import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW = RNG.uniform(0, 5, (20, 1)), np.linspace(-1, 6, 9)[:, None]
Y = np.where(np.arange(20) == 3, np.nan, 10 + np.sin(X[:, 0]))


def assert_moments(posterior, x=NEW, count=4000):
    """Within five standard errors of sampling, relative to the posterior's own spread."""
    draws = np.asarray(posterior.sample_functions(KEY, count)(x), float)
    exact = posterior.predict_f(x, full_cov=True)
    assert draws.shape == (count, len(x))
    scaled = (draws - exact.mean) / exact.std
    correlation = exact.covariance / np.outer(exact.std, exact.std)
    assert_allclose(scaled.mean(0), 0, atol=5 / count**0.5)
    assert_allclose(np.cov(scaled.T), correlation, atol=5 * (2 / count) ** 0.5)


@pytest.fixture(scope="module")
def functions():
    return (
        gpl.GP(gpl.Matern52(), likelihood=gpl.Gaussian(0.01))
        .condition(X, Y)
        .sample_functions(KEY, 3)
    )


def test_moments_with_every_kind_of_noise():
    noise = gpl.Gaussian(0.02, kernel=gpl.Matern12(1.0, 0.05))
    gp = gpl.GP(gpl.RBF(1.0, 2.0) + gpl.White(0.03), gpl.ConstantMean(9.0), noise)
    assert_moments(gp.condition(X, Y, RNG.uniform(0, 0.4, 20)))


def test_moments_where_the_data_leave_a_millionth_of_the_variance():
    x = np.linspace(0, 5, 60)
    gp = gpl.GP(gpl.Matern52(3.0), likelihood=gpl.Gaussian(0.0))
    assert_moments(gp.condition(x, np.sin(x)), (x[1::7] + x[:-1:7]) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        gpl.RBF(3.0) * gpl.Periodic(period=1.5) + gpl.RationalQuadratic(0.5, 0.3),
        gpl.Matern12() * gpl.Linear() + gpl.Constant(),
        gpl.Brownian(),
    ],
    ids=lambda kernel: kernel.short_name(),
)
def test_moments_of_composite_kernels(kernel):
    assert_moments(gpl.GP(kernel, likelihood=gpl.Gaussian(0.01)).condition(X, Y), NEW + 1.1)


@pytest.mark.slow
def test_moments_in_float32_far_from_the_origin():
    gp = gpl.GP(gpl.Matern32(), gpl.ConstantMean(10.0), gpl.Gaussian(0.01))
    posterior = gp.condition((X + 5000).astype("f4"), Y.astype("f4"))
    assert_moments(posterior, NEW + 5000)
    assert posterior.sample_functions(KEY, 4000)(NEW + 5000).dtype == np.float32


@pytest.mark.slow
def test_no_data_gives_the_prior():
    assert_moments(gpl.GP(gpl.RBF()).condition(np.zeros((0, 1)), []))


def test_a_draw_is_one_function(functions):
    many = np.concatenate([NEW, RNG.normal(size=(1500, 1))])
    assert_allclose(functions(many)[:, :9], functions(NEW), atol=1e-12)


def test_draws_are_ordinary_jax(functions):
    assert_allclose(jax.jit(functions)(NEW), jax.jit(lambda f: f(NEW))(functions))
    slopes = jax.vmap(jax.grad(lambda x: functions(x)[1, 0]))(NEW[:, 0])
    assert_allclose(slopes, (functions(NEW + 1e-6) - functions(NEW - 1e-6))[1] / 2e-6, atol=1e-7)


@pytest.mark.slow
def test_draws_are_differentiable_in_the_parameters():
    @jax.jit
    def value(lengthscale):
        posterior = gpl.GP(gpl.RBF(lengthscale)).condition(X, Y)
        return posterior.sample_functions(KEY, 1, num_features=64)(NEW).sum()

    assert_allclose(jax.grad(value)(0.8), (value(0.8 + 1e-6) - value(0.8 - 1e-6)) / 2e-6, rtol=1e-6)


@pytest.mark.slow
def test_columns_are_matched_by_name():
    table = pd.DataFrame({"a": X[:, 0], "b": X[::-1, 0]})
    functions = gpl.GP(gpl.RBF().on("b")).condition(table, Y).sample_functions(KEY, 2)
    assert_allclose(functions(table[["b", "a"]].assign(a=0.0)), functions(table))


def test_bad_input_is_refused(functions):
    with pytest.raises(ValueError, match=r"x has shape \(4, 2\)"):
        functions(np.zeros((4, 2)))
    posterior = gpl.GP(gpl.Matern52(), likelihood=gpl.Gaussian(0.01)).condition(X, Y)
    with pytest.raises(ValueError, match="num_features is 0"):
        posterior.sample_functions(KEY, 1, num_features=0)
    with pytest.raises(MemoryError, match="Lower num_samples"):
        posterior.sample_functions(KEY, 10**9)
