import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import conditional, evidence, matern52, rbf, wave
from scipy.stats import norm
from sklearn.kernel_ridge import KernelRidge

import gpjax_lite as gpl

KEY = jax.random.key(0)


def model(d=2):
    kernel = gpl.Matern52(np.linspace(1, 2, d) * d**0.5, 1.3)
    return gpl.GP(kernel, gpl.ConstantMean(0.4), gpl.Gaussian(0.1))


def plain_evidence(gp, x, y):
    """The same model by ordinary autodiff through a Cholesky factor."""
    squares = (((x[:, None] - x) / gp.kernel.lengthscale) ** 2).sum(-1)
    r = jnp.where(squares > 0, jnp.sqrt(5 * jnp.where(squares > 0, squares, 1)), 0)
    gram = gp.kernel.variance * (1 + r + r**2 / 3) * jnp.exp(-r)
    gram += gp.likelihood.variance * jnp.eye(len(x))
    return jax.scipy.stats.multivariate_normal.logpdf(y, gp.mean.value * jnp.ones_like(y), gram)


def assert_trees_close(found, expected, **tolerance):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, **tolerance)


def test_two_point_example():
    gp = gpl.GP(gpl.RBF(1, 1), gpl.ZeroMean(), gpl.Gaussian(0.1))
    posterior = gp.condition([-1, 1], [0.5, -0.3])
    latent = posterior.predict_f([0])
    assert_allclose([latent.mean[0], latent.variance[0]], [0.0981969, 0.4044055], atol=1e-7)
    assert_allclose(posterior.log_marginal_likelihood, -2.0995166, atol=1e-7)
    assert_allclose(gp.log_marginal_likelihood([-1, 1], [0.5, -0.3]), -2.0995166, atol=1e-7)
    assert posterior.jitter == 0


@pytest.mark.parametrize(("n", "d"), [(20, 2), (301, 7), (270, 20)])
def test_value_and_gradient_equal_plain_autodiff(n, d, rng):
    arguments = model(d), *wave(rng, n, d)
    found, expected = (
        jax.jit(jax.value_and_grad(function, (0, 1, 2)))(*arguments)
        for function in (gpl.GP.log_marginal_likelihood, plain_evidence)
    )
    assert_trees_close(found, expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize("n", [12, pytest.param(260, marks=pytest.mark.slow)])
def test_hessian_equals_plain_autodiff(n, rng):
    arguments = model(), *wave(rng, n, 2)
    found, expected = (
        jax.jit(jax.hessian(function))(*arguments)
        for function in (gpl.GP.log_marginal_likelihood, plain_evidence)
    )
    assert_trees_close(found, expected, rtol=1e-7, atol=1e-9)


@pytest.mark.slow
def test_a_root_in_a_users_kernel_has_second_derivatives_in_tiles(rng):
    class Own(gpl.AbstractKernel):
        lengthscale: float

        def evaluate(self, x1, x2):
            r = 3**0.5 * jnp.linalg.norm(x1 - x2) / self.lengthscale
            return (1 + r) * jnp.exp(-r)

    def curvature(kind):
        return jax.hessian(lambda t: gpl.GP(kind(t)).log_marginal_likelihood(x / t**0.5, y))(1.3)

    x, y = wave(rng, 260, 2)
    assert_allclose(curvature(Own), curvature(gpl.Matern32), rtol=1e-6, equal_nan=False)


@pytest.mark.parametrize(("n", "m"), [(20, 7), (600, 2000)])
def test_predictions_with_known_noise_and_missing_targets(n, m, rng):
    (x, y), new, std = wave(rng, n, 2), wave(rng, m, 2)[0], rng.uniform(0, 0.5, n)
    seen = rng.random(n) > 0.2
    gp = gpl.GP(model().kernel + gpl.White(0.02), gpl.LinearMean([1, -1], 2), gpl.Gaussian(0.1))
    arguments = x, np.where(seen, y, np.nan), np.where(seen, std, np.nan)
    posterior = gp.condition(*arguments)

    def k(a, b):
        return 1.3 * matern52(a, b, np.array([1, 2]) * 2**0.5)

    x, residual = x[seen], y[seen] - 2 - x[seen] @ [1, -1]
    train = k(x, x) + np.diag(0.12 + std[seen] ** 2)
    mean, covariance = conditional(train, k(x, new), k(new, new), residual)
    mean, variance = mean + 2 + new @ [1, -1], np.diag(covariance) + 0.12 + 0.09
    assert_allclose(posterior.log_marginal_likelihood, evidence(train, residual))
    assert_allclose(gp.log_marginal_likelihood(*arguments), evidence(train, residual))
    assert_allclose(posterior.predict_f(new, full_cov=True).covariance, covariance, atol=1e-11)
    observed, expected = posterior.predict_y(new, y_std=0.3), norm(mean, variance**0.5)
    assert_allclose(observed.interval(0.9), expected.interval(0.9), atol=1e-10)
    assert_allclose(observed.log_prob(new[:, :1]), expected.logpdf(new[:, 0]))
    with pytest.raises(ValueError, match="trained with y_std"):
        posterior.predict_y(new)


def test_mean_is_kernel_ridge_and_variance_ignores_y(rng):
    (x, y), new = wave(rng, 20, 2), wave(rng, 7, 2)[0]
    gp = gpl.GP(gpl.RBF(), gpl.ZeroMean(), gpl.Gaussian(0.3))
    both = jax.jit(jax.vmap(lambda y: gp.condition(x, y).predict_f(new)))(np.stack([y, y**2]))
    ridge = KernelRidge(0.3, kernel="rbf", gamma=0.5).fit(x, y)
    assert_allclose(both.mean[0], ridge.predict(new))
    assert_allclose(both.variance[0], both.variance[1])


def test_prediction_gradient_at_a_training_point(rng):
    x, y = wave(rng, 20, 2)

    @jax.jit
    def output(gp, point):
        prediction = gp.condition(x, y).predict_y(point)
        return (prediction.mean + prediction.std)[0]

    arguments = model(), x[:1]
    tangents = jax.tree.map(jnp.ones_like, arguments)
    up, down = (output(*jax.tree.map(lambda v, h=h: v + h, arguments)) for h in (1e-6, -1e-6))
    assert_allclose(jax.jvp(output, arguments, tangents)[1], (up - down) / 2e-6, rtol=1e-6)


@pytest.mark.parametrize("lengthscale", [0.5, 2, 4])
def test_noise_free_data_are_interpolated(lengthscale):
    x = np.linspace(0, 3, 12)
    gp = gpl.GP(gpl.RBF(lengthscale), gpl.ZeroMean(), gpl.Gaussian(gpl.fixed(0.0)))
    posterior = gp.condition(x, np.sin(x))
    latent = posterior.predict_f(x)
    assert_allclose(latent.mean, np.sin(x), atol=1e-5)
    assert (latent.variance >= 0).all() and latent.variance.max() < 1e-10
    assert posterior.jitter < 1e-11 and (lengthscale > 1 or posterior.jitter == 0)
    assert_allclose(posterior.sample(KEY, x, 3), np.tile(np.sin(x), (3, 1)), atol=1e-4)


def test_brownian_bridge():
    gp = gpl.GP(gpl.Brownian(), gpl.ZeroMean(), gpl.Gaussian(gpl.fixed(0)))
    t = np.linspace(0, 1, 6)
    bridge = gp.condition([1], [0]).predict_f(t, full_cov=True).covariance
    assert_allclose(bridge, np.minimum.outer(t, t) - np.outer(t, t), atol=1e-14)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_prior_draws_at_dense_points(dtype):
    x = np.linspace(0, 5, 1000, dtype=dtype)
    draws = gpl.GP(gpl.RBF(), gpl.ConstantMean(2)).sample(KEY, x, 3000)
    assert draws.shape == (3000, 1000) and draws.dtype == dtype
    assert_allclose(draws.mean(0), 2, atol=0.08)
    assert_allclose(np.cov(draws[:, ::100].T), rbf(x[::100], x[::100]), atol=0.1)


def test_posterior_draws_have_the_posterior_moments(rng):
    posterior, new = model().condition(*wave(rng, 20, 2)), wave(rng, 7, 2)[0]
    draws = jax.vmap(lambda key: posterior.sample(key, new, 100))(jax.random.split(KEY, 200))
    draws, latent = np.reshape(draws, (-1, 7)), posterior.predict_f(new, full_cov=True)
    assert_allclose(draws.mean(0), latent.mean, atol=0.02)
    assert_allclose(np.cov(draws.T), latent.covariance, atol=0.015)


def test_replicates_and_no_points():
    gp = gpl.GP(gpl.RBF(), gpl.ZeroMean(), gpl.Gaussian(0.4))
    replicates = gp.condition([1, 1, 1, 1], [1, 2, 3, 4]).predict_f([1])
    assert_allclose([replicates.mean[0], replicates.variance[0]], [2.5 / 1.1, 0.1 / 1.1])
    nothing = gp.condition([], [])
    assert nothing.log_marginal_likelihood == 0
    assert_allclose(nothing.predict_f([1, 2], full_cov=True).covariance, rbf([1, 2], [1, 2]))


def test_a_function_that_is_no_covariance_is_named():
    class Cubic(gpl.AbstractStationary):
        def profile(self, r2):
            return jnp.exp(-(r2**1.5))

    x = np.linspace(0, 3, 12)
    with pytest.raises(FloatingPointError, match="not positive semi-definite"):
        gpl.GP(Cubic(), likelihood=gpl.Gaussian(0.01)).condition(x, x)


def temporary_entries(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes / 8


def test_gradient_memory_does_not_grow_with_columns(rng, on_cpu):
    gradient = jax.grad(gpl.GP.log_marginal_likelihood)
    assert temporary_entries(gradient, model(50), *wave(rng, 4000, 50)) < 3 * 4000**2


def test_variances_at_a_million_points_are_chunked(rng, on_cpu):
    posterior = model().condition(*wave(rng, 600, 2))
    entries = temporary_entries(lambda p, x: p.predict_f(x), posterior, np.zeros((10**6, 2)))
    assert entries < 20 * 10**6


def test_models_of_one_shape_compile_once(rng):
    traces = []

    class Counted(gpl.AbstractStationary):
        def profile(self, r2):
            traces.append(1)
            return jnp.exp(-r2)

    x, y = wave(rng, 5)
    gpl.GP(Counted(lengthscale=1)).log_marginal_likelihood(x, y)
    first = len(traces)
    for lengthscale in (2, 0.5, np.float64(3), jnp.array(4.0), *range(1, 200)):
        gpl.GP(Counted(lengthscale=lengthscale)).log_marginal_likelihood(x + 1, y)
    assert len(traces) == first


@pytest.mark.slow
def test_published_mauna_loa_evidence(public_data):
    x, y = public_data("co2_rw_1958_2003")
    kernel = (
        gpl.RBF(67, 66**2)
        + gpl.RBF(90, 2.4**2) * gpl.Periodic(1.3, period=1)
        + gpl.RationalQuadratic(1.2, 0.66**2, alpha=0.78)
        + gpl.RBF(1.6 / 12, 0.18**2)
    )
    gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(0.19**2))
    assert_allclose(gp.log_marginal_likelihood(x, y - y.mean()), -108.6330, atol=1e-4)
    assert (
        gpl.fit(gp, x, y - y.mean(), objective="marginal_likelihood").log_marginal_likelihood
        > -108.55
    )


def test_a_covariance_that_is_built_in_overlapping_chunks_is_numpys(rng):
    x, y = rng.normal(size=(701, 3)), np.where(np.arange(701) % 50, rng.normal(size=701), np.nan)
    state = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.5)).condition(x, y).state
    seen = ~np.isnan(y)
    gram = np.exp(-((x[:, None] - x[None]) ** 2).sum(-1) / 2) + 0.5 * np.eye(701)
    expected = np.where(seen[:, None] & seen[None], gram, np.eye(701))
    np.testing.assert_allclose(state.factor, np.linalg.cholesky(expected), atol=1e-12)
