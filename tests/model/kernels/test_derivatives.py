"""Observations of gradients."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import conditional, rbf
from scipy.stats import multivariate_normal

import gpjax_lite as gpl


def rbf_with_gradients(a, b, lengthscale):
    """The joint covariance of values and gradients, in the order of `output_rows`."""
    slope = (a[:, None] - b[None]) / lengthscale**2
    left, right = (np.insert(sign * slope, 0, 1, axis=-1) for sign in (-1, 1))
    blocks = left[..., None] * right[..., None, :] + np.diag([0, *lengthscale**-2])
    blocks *= rbf(a, b, lengthscale)[..., None, None]
    return blocks.swapaxes(1, 2).reshape(len(a) * blocks.shape[-1], -1)


def test_gradient_observations_match_numpy_with_the_mean_differentiated(rng):
    x, new, y = rng.normal(size=(5, 2)), rng.normal(size=(3, 2)), rng.normal(size=15)
    lengthscale, noise = np.array([0.7, 1.5]), np.array([0.1, 0.2, 0.3])

    def mean(x):
        return np.column_stack([4 + x[:, 0] ** 2 - x[:, 1], 2 * x[:, 0], -np.ones(len(x))]).ravel()

    kernel = gpl.WithGradients(gpl.RBF(lengthscale) + gpl.White(0.05))
    gp = gpl.GP(kernel, lambda x: 4 + x[0] ** 2 - x[1], gpl.Gaussian(noise))
    covariance = rbf_with_gradients(x, x, lengthscale) + np.diag(np.tile(noise + [0.05, 0, 0], 5))
    evidence = multivariate_normal(mean(x), covariance).logpdf(y)
    np.testing.assert_allclose(gp.log_marginal_likelihood(gpl.output_rows(x, 3), y), evidence)
    cross, prior = (rbf_with_gradients(v, new, lengthscale) for v in (x, new))
    change, spread = conditional(covariance, cross, prior, y - mean(x))
    prediction = gp.condition(gpl.output_rows(x, 3), y).predict_f(gpl.output_rows(new, 3))
    np.testing.assert_allclose(prediction.mean, mean(new) + change)
    np.testing.assert_allclose(prediction.variance, np.diag(spread))


class Cauchy(gpl.AbstractKernel):
    lengthscale: float

    def evaluate(self, x1, x2):
        return 1 / (1 + (((x1 - x2) / self.lengthscale) ** 2).sum())


class OwnMatern(gpl.AbstractStationary):
    def profile(self, r2):
        return (1 + jnp.sqrt(3 * r2)) * jnp.exp(-jnp.sqrt(3 * r2))


class RootMatern(gpl.AbstractKernel):
    lengthscale: float
    floor: float = eqx.field(static=True, default=0)

    def evaluate(self, x1, x2):
        z2 = 5 * (((x1 - x2) / self.lengthscale) ** 2).sum()
        z = jnp.sqrt(jnp.maximum(z2, self.floor) if self.floor else z2)
        return (1 + z + z**2 / 3) * jnp.exp(-z)


@pytest.mark.parametrize(
    ("kernel", "curvature"),
    [
        (gpl.Matern32, 3),
        (gpl.Matern52, 5 / 3),
        (lambda scale: gpl.Periodic(scale, period=2 * np.pi), 1),
        (lambda scale: gpl.SpectralMixture(1, 0.0, scale), 1),
        (lambda scale: OwnMatern(lengthscale=scale), 3),
        (Cauchy, 2),
        (RootMatern, 5 / 3),
    ],
)
def test_the_variance_of_a_derivative_and_its_gradient_are_exact(kernel, curvature):
    rows = gpl.output_rows([[0.0, 3.0]], 3)
    gram = gpl.WithGradients(kernel(2.0))(rows)
    np.testing.assert_allclose(gram, np.diag([1, curvature / 4, curvature / 4]), atol=1e-6)
    slope = jax.grad(lambda scale: gpl.WithGradients(kernel(scale))(rows)[1, 1])(2.0)
    np.testing.assert_allclose(slope, -curvature / 4, rtol=1e-6)


@pytest.mark.slow
def test_the_default_fit_uses_gradients_in_raw_units(rng):
    def truth(x):
        a, b = x[:, 0] / 1e3, x[:, 1] * 10
        slopes = np.cos(a) * np.cos(b) / 1e3, -np.sin(a) * np.sin(b) * 10
        return np.column_stack([5e3 + 100 * np.sin(a) * np.cos(b), *(100 * s for s in slopes)])

    x, new = rng.uniform(0, 4, (2, 25, 2)) * [1e3, 0.1]
    noise = np.array([1, 2e-3, 5])
    y = truth(x) + noise * rng.normal(size=(25, 3))
    fit = gpl.fit(gpl.GP(gpl.WithGradients(gpl.RBF())), gpl.output_rows(x, 3), y.ravel())
    error = fit.posterior.predict_f(gpl.output_rows(new, 3)).mean.reshape(25, 3) - truth(new)
    assert (np.sqrt((error**2).mean(0)) < 0.05 * truth(new).std(0)).all()
    np.testing.assert_allclose(np.sqrt(fit.model.likelihood.variance), noise, rtol=0.5)


@pytest.mark.slow
def test_gradients_alone_give_the_function_up_to_a_constant():
    x = np.linspace(0, 6, 20)
    y = np.column_stack([np.full(20, np.nan), 1e4 * np.cos(x)])
    fit = gpl.fit(gpl.GP(gpl.WithGradients(gpl.RBF())), gpl.output_rows(x, 2), y.ravel())
    values = fit.posterior.predict_f(gpl.output_rows(x, 1)).mean
    np.testing.assert_allclose(values - values[0], 1e4 * np.sin(x), atol=10)


class Laplacian(gpl.AbstractKernel):
    def evaluate(self, x1, x2):
        return jnp.exp(-jnp.abs(x1 - x2).sum())


def test_rough_kernels_are_refused():
    for kernel in gpl.Matern12(), gpl.RBF() + gpl.Brownian().on(0), gpl.PoweredExponential():
        with pytest.raises(ValueError, match="no derivative.*Matern32"):
            gpl.WithGradients(kernel)
    with pytest.raises(ValueError, match="Laplacian have no derivative"):
        gpl.WithGradients(Laplacian())([[0.0, 1]])
    with pytest.raises(ValueError, match="floor on the distance"):
        gpl.WithGradients(RootMatern(1.0, floor=1e-20))([[0.0, 1]])


@pytest.mark.slow
def test_function_draws_have_the_posterior_moments_of_each_kind_of_row(rng):
    key, rows = jax.random.key(0), gpl.output_rows([0.0, 0.6, 1.5], 2)[::-1]
    coregion = gpl.RBF().on(0) * gpl.Coregion(2, 1, [1.0, -0.7], [0.2, 0.1]).on(1)
    for kernel in coregion, gpl.WithGradients(gpl.RBF()):
        posterior = gpl.GP(kernel, gpl.ConstantMean(3.0)).condition(rows[:2], [1.0, 2.0])
        draws, exact = posterior.sample_functions(key, 4000)(rows), posterior.predict_f(rows, True)
        np.testing.assert_allclose(draws.mean(0), exact.mean, atol=0.08)
        np.testing.assert_allclose(np.cov(draws.T), exact.covariance, atol=0.15)


def test_gradient_rows_are_checked():
    kernel = gpl.WithGradients(gpl.RBF())
    with pytest.raises(ValueError, match="needs a further, last column"):
        kernel([1.0, 2.0])
    with pytest.raises(ValueError, match="has 2 in row 0.*from 0 to 1"):
        kernel([[1.0, 2.0]])
    with pytest.raises(ValueError, match="has to enclose all of it"):
        gpl.GP(kernel + gpl.Linear())
