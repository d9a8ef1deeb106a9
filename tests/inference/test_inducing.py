import os
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import rbf
from scipy.stats import multivariate_normal

import gpjax_lite as gpl
from gpjax_lite.data.reading import read_data
from gpjax_lite.inference.inducing.collapsed import FITC, SGPR
from gpjax_lite.inference.inducing.kmeans import choose_points
from gpjax_lite.inference.inducing.svgp import SVGP

RNG = np.random.default_rng(1)
X, NEW = RNG.normal(size=(40, 2)), RNG.normal(size=(5, 2))
Y = np.sin(X.sum(1)) + 0.2 * RNG.normal(size=40)
Z = RNG.normal(size=(7, 2))
LENGTHSCALE = np.array([0.9, 1.4])


def gram(a, b):
    return 1.3 * rbf(a, b, LENGTHSCALE)


def model(inference, kernel=gpl.RBF):
    return gpl.GP(kernel(LENGTHSCALE, 1.3), gpl.ConstantMean(0.2), gpl.Gaussian(0.1), inference)


def dense(method, x, y, noise, new):
    """The evidence, and the mean and covariance at `new`, from n × n matrices."""

    def low_rank(a, b):
        return gram(a, Z) @ np.linalg.solve(gram(Z, Z), gram(Z, b))

    rest = 1.3 - np.diag(low_rank(x, x))
    covariance = low_rank(x, x) + np.diag(noise + rest * (method is FITC))
    value = multivariate_normal(np.full(len(y), 0.2), covariance).logpdf(y)
    value -= (method is not FITC) * (rest / noise).sum() / 2
    gain = np.linalg.solve(covariance, low_rank(x, new)).T
    return value, 0.2 + gain @ (y - 0.2), gram(new, new) - gain @ low_rank(x, new)


def wave(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 10, n)
    return x, np.sin(x) + 0.1 * rng.normal(size=n)


@pytest.mark.parametrize("method", [SGPR, FITC, SVGP])
def test_equals_the_dense_formulas_with_gaps_and_every_kind_of_noise(method):
    seen, std = np.arange(40) % 5 > 0, np.linspace(0.1, 0.5, 40)
    gp = model(method(Z), lambda *values: gpl.RBF(*values) + gpl.White(0.05))
    posterior = gp.condition(X, np.where(seen, Y, np.nan), np.where(seen, std, np.nan))
    value, mean, covariance = dense(method, X[seen], Y[seen], 0.15 + std[seen] ** 2, NEW)
    np.testing.assert_allclose(posterior.log_marginal_likelihood, value, rtol=1e-10)
    joint = posterior.predict_f(NEW, full_cov=True)
    np.testing.assert_allclose(joint.mean, mean, atol=1e-10)
    np.testing.assert_allclose(joint.covariance, covariance, atol=1e-10)
    np.testing.assert_allclose(posterior.predict_y(NEW, 0.1).variance, np.diag(covariance) + 0.16)
    assert posterior.jitter == 0


@pytest.mark.parametrize("method", [SGPR, FITC])
def test_leave_one_out_equals_deleting_the_row(method):
    held_out = model(method(Z)).condition(X, Y).loo()
    for i in (0, 17):
        _, mean, variance = dense(method, np.delete(X, i, 0), np.delete(Y, i), 0.1, X[i : i + 1])
        np.testing.assert_allclose(held_out.mean[i], mean[0])
        np.testing.assert_allclose(held_out.variance[i], variance[0, 0] + 0.1)


def test_with_every_row_as_a_point_values_and_gradients_are_exact():
    def results(inference):
        function = jax.value_and_grad(lambda gp, y: gp.log_marginal_likelihood(X, y), (0, 1))
        value, (slope, y_slope) = jax.jit(function)(model(inference, gpl.Matern52), Y)
        return jax.tree.leaves((value, slope.kernel, slope.mean, slope.likelihood, y_slope))

    exact = results(gpl.Exact())
    for inference in (SGPR(X), FITC(1000)):
        for found, expected in zip(results(inference), exact, strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-8, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("method", [SGPR, FITC])
def test_streamed_derivatives_equal_finite_differences(method):
    x, y = wave(9000)
    z, y = np.linspace(0, 10, 64), np.where(np.arange(9000) % 7, y, np.nan)

    def bound(t):
        kernel, noise = gpl.Matern32(1 + t, 2 - t), gpl.Gaussian(0.02 + t / 100)
        gp = gpl.GP(kernel, gpl.ConstantMean(t), noise, method(z + t * np.cos(z)))
        return gp.log_marginal_likelihood(x + t * np.sin(x) / 50, y + t * np.cos(x))

    first = jax.jit(jax.value_and_grad(bound))
    (low, low_slope), (high, high_slope), slope = first(-1e-5), first(1e-5), first(0.0)[1]
    np.testing.assert_allclose(slope, (high - low) / 2e-5, rtol=1e-6)
    np.testing.assert_allclose(jax.jit(jax.jacfwd(bound))(0.0), slope, rtol=1e-9)
    curvature = jax.jit(jax.hessian(bound))(0.0)
    np.testing.assert_allclose(curvature, (high_slope - low_slope) / 2e-5, rtol=1e-5)


@pytest.mark.parametrize("method", [SGPR, FITC])
def test_a_gradient_on_a_million_rows_stores_no_features(method):
    gp = gpl.GP(gpl.Matern52(), inference=method(np.linspace(0, 1, 256)))
    rows = jax.ShapeDtypeStruct((10**6,), float)
    gradient = jax.jit(jax.grad(lambda gp, x, y: gp.log_marginal_likelihood(x, y)))
    memory = gradient.lower(gp, rows, rows).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * 20 * 10**6  # The features alone are 256 numbers a row.


@pytest.mark.parametrize("dtype, noise, slack", [("f8", 1e-8, 0.01), ("f4", 1e-2, 0.5)])
def test_crowded_points_neither_break_the_bound_nor_loosen_it(dtype, noise, slack):
    x = np.sort(wave(300)[0])
    y = np.sin(x) + noise**0.5 * np.random.default_rng(0).normal(size=300)
    covariance = np.exp(-((x[:, None] - x) ** 2) / 2) + noise * np.eye(300)
    factor = np.linalg.cholesky(covariance)
    exact = -(np.linalg.solve(factor, y) ** 2).sum() / 2
    exact -= np.log(np.diag(factor) * np.sqrt(2 * np.pi)).sum()
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(noise), inference=SGPR(x[::3]))
    bound = gp.log_marginal_likelihood(x.astype(dtype), y.astype(dtype))
    assert bound.dtype == dtype and abs(bound - exact) < slack


def test_noise_free_data_are_interpolated():
    gp = gpl.GP(gpl.Matern52(), likelihood=gpl.Gaussian(gpl.fixed(0.0)), inference=SGPR(X))
    posterior = gp.condition(X, Y)
    at_data = posterior.predict_f(X)
    np.testing.assert_allclose(at_data.mean, Y, atol=1e-5)
    assert 0 < posterior.jitter < 1e-9 and np.all(
        (at_data.variance >= 0) & (at_data.variance < 1e-9)
    )


def test_no_rows_give_the_prior():
    posterior = model(SGPR(5)).condition(X[:0], Y[:0])
    np.testing.assert_allclose(
        posterior.predict_f(NEW, True).covariance, gram(NEW, NEW), atol=1e-12
    )
    assert posterior.log_marginal_likelihood == 0


@pytest.mark.parametrize("side", [12, pytest.param(60, marks=pytest.mark.slow)])
def test_chosen_points_follow_the_units_and_ignore_unobserved_rows(side):
    grid = np.indices((side, side)).reshape(2, -1).T.astype(float)  # full of ties
    points = np.asarray(choose_points(read_data(grid, grid[:, 0]), 16))
    assert len(np.unique(points, axis=0)) == 16 and np.isin(points, grid).all()
    assert np.linalg.norm(grid[:, None] - points, axis=-1).min(1).mean() < side / 9
    x = np.repeat(grid * [1e-3, 70.0] + [5.0, 5e4], 2, axis=0)
    x[::2], y = -1e6, np.tile([np.nan, 1.0], len(grid))
    np.testing.assert_allclose(choose_points(read_data(x, y), 16), points * [1e-3, 70] + [5, 5e4])


def test_a_table_of_points_is_matched_by_name():
    x, z = pd.DataFrame(X, columns=["a", "b"]), pd.DataFrame(Z, columns=["a", "b"])
    value = model(SGPR(z[["b", "a"]])).log_marginal_likelihood(x, Y)
    np.testing.assert_allclose(value, dense(SGPR, X, Y, 0.1, NEW)[0])
    with pytest.raises(ValueError, match=r"inducing lacks the columns \['b'\]"):
        model(SGPR(z[["a"]])).condition(x, Y)


@pytest.mark.parametrize("inducing", [0, -3, 2.5, None, [], [[np.nan]], np.zeros((2, 2, 2))])
def test_bad_points_are_refused(inducing):
    with pytest.raises(ValueError, match="inducing"):
        SGPR(inducing)


def test_what_cannot_be_served_is_refused():
    with pytest.raises(ValueError, match=r"inducing has shape \(7,\).*\(40, 2\)"):
        model(SGPR(Z[:, 0])).condition(X, Y)
    with pytest.raises(ValueError, match="SVGP"):
        gpl.GP(gpl.RBF(), likelihood=gpl.Bernoulli(), inference=FITC(5)).condition(X, Y > 0)
    with pytest.raises(ValueError, match="Exact"):
        gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(kernel=gpl.RBF()), inference=SVGP(5)).condition(
            X, Y
        )
    with pytest.raises(ValueError, match="SVGP"):
        gpl.fit(model(SGPR(5)), X, Y, batch_size=8)
    with pytest.raises(MemoryError, match="500,000 inducing points"):
        gpl.GP(gpl.RBF(), inference=SGPR(500_000)).condition(*wave(500_000))


def test_a_fit_reaches_titsias_s_bound_in_any_units(public_data):
    x, y = public_data("snelson")
    gp, y = gpl.GP(gpl.RBF(), gpl.ZeroMean(), inference=SGPR(15)), y - y.mean()
    fit, other = (
        gpl.fit(gp, x, y, objective="marginal_likelihood"),
        gpl.fit(gp, 5e4 + 300 * x, y * 1e4, objective="marginal_likelihood"),
    )
    np.testing.assert_allclose(fit.log_marginal_likelihood, -55.5708, atol=1e-4)
    np.testing.assert_allclose(
        other.log_marginal_likelihood + 200 * np.log(1e4), -55.5708, atol=1e-4
    )
    points = (other.model.inference.inducing - 5e4) / 300
    np.testing.assert_allclose(points, fit.model.inference.inducing, atol=1e-3)


@pytest.mark.slow
def test_fixed_points_stay_and_a_fixed_count_is_only_chosen():
    x, y = wave(100)
    chosen = choose_points(read_data(x, y), 9)
    by_count = gpl.fit(gpl.GP(gpl.RBF(), inference=FITC(gpl.fixed(9))), x, y)
    by_points = gpl.fit(gpl.GP(gpl.RBF(), inference=FITC(gpl.fixed(chosen))), x, y)
    for fit in (by_count, by_points):
        np.testing.assert_array_equal(fit.model.inference.inducing, chosen)
    draws = by_count.posterior.sample(jax.random.key(0), x[:4], 4000)
    np.testing.assert_allclose(draws.mean(0), np.sin(x[:4]), atol=0.1)
    np.testing.assert_allclose(draws.std(0), by_count.posterior.predict_f(x[:4]).std, rtol=0.05)


@pytest.mark.slow
def test_points_on_kinks_do_not_keep_the_kernel_from_its_optimum():
    x, y = wave(100)
    fitted = gpl.fit(
        gpl.GP(gpl.Matern12(), inference=SGPR(12)), x, y, objective="marginal_likelihood"
    ).model
    slope = jax.grad(lambda gp: gp.log_marginal_likelihood(x, y))(fitted)
    assert abs(slope.kernel.lengthscale * fitted.kernel.lengthscale) < 0.01


@pytest.mark.slow
def test_a_batch_equals_single_fits():
    xs, ys = zip(*(wave(n, n) for n in (80, 50, 6)), strict=True)
    gp = gpl.GP(gpl.RBF(), inference=SGPR(8))
    fits = gpl.fit_many(gp, xs, ys)
    assert np.all(fits.converged)
    single = gpl.fit(gp, xs[1], ys[1])
    np.testing.assert_allclose(
        fits[1].log_marginal_likelihood, single.log_marginal_likelihood, atol=1e-3
    )
    np.testing.assert_allclose(
        fits[1].posterior.predict_y(xs[1]).mean, single.posterior.predict_y(xs[1]).mean, atol=1e-3
    )
    exact = gpl.fit(gpl.GP(gpl.RBF()), xs[2], ys[2])  # It has fewer rows than points.
    np.testing.assert_allclose(
        fits[2].log_marginal_likelihood, exact.log_marginal_likelihood, atol=0.01
    )


ON_DEVICES = """
import jax, numpy as np, gpjax_lite as gpl

x = np.random.default_rng(0).uniform(0, 30, 17_000)
for likelihood, method in ((gpl.Gaussian(), gpl.SGPR), (gpl.Poisson(), gpl.SVGP)):
    gp = gpl.GP(gpl.Matern32(), likelihood=likelihood, inference=method(x[:64]))
    function = jax.value_and_grad(lambda gp: gp.log_marginal_likelihood(x, np.floor(x % 3)))
    program = jax.jit(function).lower(gp).compile()
    print(int("all-reduce" in program.as_text()), *np.hstack(jax.tree.leaves(program(gp))))
"""


@pytest.mark.slow
def test_rows_split_over_devices_give_the_same_values_and_gradients():
    def run(devices):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [sys.executable, "-c", ON_DEVICES]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return [np.array(line.split(), float) for line in done.stdout.splitlines()]

    for one, three in zip(run(1), run(3), strict=True):
        assert (one[0], three[0]) == (0, 1)
        np.testing.assert_allclose(three[1:], one[1:], rtol=1e-5, atol=1e-5)
