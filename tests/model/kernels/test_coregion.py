"""Several outputs, gradient observations and correlated noise."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import gpjax_lite as gpl


def rbf(a, b, lengthscale=1.0):
    return np.exp(-cdist(a / lengthscale, b / lengthscale, "sqeuclidean") / 2)


def conditional(covariance, cross, prior, residual):
    gain = np.linalg.solve(covariance, cross).T
    return gain @ residual, prior - gain @ cross


def intrinsic(count=2, rank=1):
    return gpl.RBF().on(0) * gpl.Coregion(count, rank).on(1)


def test_linear_coregionalisation_matches_numpy(rng):
    weights, own = rng.normal(size=(2, 3, 2)), rng.uniform(0.1, 1, (2, 3))
    means, noise = np.array([5.0, -2.0, 0.0]), np.array([0.1, 0.2, 0.3])
    x, new = (np.column_stack([rng.normal(size=n), np.arange(n) % 3]) for n in (14, 6))
    y, (index, new_index) = rng.normal(size=14), (v[:, 1].astype(int) for v in (x, new))

    def oracle(a, b):
        pairs = np.ix_(a[:, 1].astype(int), b[:, 1].astype(int))
        between = [(w @ w.T + np.diag(v))[pairs] for w, v in zip(weights, own, strict=True)]
        return rbf(a[:, :1], b[:, :1]) * between[0] + rbf(a[:, :1], b[:, :1], 2) * between[1]

    terms = (gpl.RBF(i + 1).on(0) * gpl.Coregion(3, 2, weights[i], own[i]).on(1) for i in range(2))
    gp = gpl.GP(sum(terms), gpl.ConstantMean(means), gpl.Gaussian(noise))
    covariance = oracle(x, x) + np.diag(noise[index])
    evidence = multivariate_normal(means[index], covariance).logpdf(y)
    np.testing.assert_allclose(jax.jit(gpl.GP.log_marginal_likelihood)(gp, x, y), evidence)
    change, spread = conditional(covariance, oracle(x, new), oracle(new, new), y - means[index])
    prediction = gp.condition(x, y).predict_y(new)
    np.testing.assert_allclose(prediction.mean, means[new_index] + change)
    np.testing.assert_allclose(prediction.variance, np.diag(spread) + noise[new_index])


def two_outputs(rng, units, offsets):
    """The second output mirrors the first, is noisier, and is seen on the left half only."""
    index = np.repeat([0, 1], 40)
    t = rng.uniform(0, 1, 80) * np.where(index, 5, 10)
    y = np.where(index, -1, 1) * np.sin(2 * t) + np.where(index, 0.15, 0.03) * rng.normal(size=80)
    return np.column_stack([t, index]), np.take(offsets, index) + np.take(units, index) * y


def test_the_default_fit_is_the_same_in_any_units_of_each_output():
    new, evidences = np.column_stack([np.linspace(5, 10, 20), np.ones(20)]), []
    for units, offsets in ((1, 1), (0, 0)), ((1e6, 1e-3), (3e8, -7)), ((1e-4, 1e3), (1, 1e5)):
        fit = gpl.fit(gpl.GP(intrinsic()), *two_outputs(np.random.default_rng(0), units, offsets))
        evidences.append(fit.log_marginal_likelihood + 40 * np.log(units).sum())
        unseen = (fit.posterior.predict_f(new).mean - offsets[1]) / units[1]
        np.testing.assert_allclose(unseen, -np.sin(2 * new[:, 0]), atol=0.2)
        noise = np.sqrt(fit.model.likelihood.variance) / np.array(units)
        np.testing.assert_allclose(noise, [0.03, 0.15], rtol=0.35)
    np.testing.assert_allclose(evidences, evidences[0], atol=0.02)


@pytest.mark.slow
def test_linear_coregionalisation_separates_two_lengthscales(rng):
    t = rng.uniform(0, 10, 150)
    index, units = np.arange(150) % 3, np.array([1, 1e4, 1e-2])
    mixing = np.array([[1, 0.3], [-1, 0.5], [0.2, -1]])
    y = (mixing[index] * np.column_stack([np.sin(t / 1.5), np.sin(6 * t)])).sum(1)
    x, y = np.column_stack([t, index]), units[index] * (50 + y + 0.03 * rng.normal(size=150))
    linear = gpl.fit(gpl.GP(intrinsic(3) + intrinsic(3)), x, y)
    short, long = sorted(term.factors[0].kernel.lengthscale for term in linear.model.kernel.terms)
    assert long > 4 * short
    np.testing.assert_allclose(np.sqrt(linear.model.likelihood.variance) / units, 0.03, rtol=0.4)


@pytest.mark.slow
def test_named_columns_float32_and_an_output_without_data(rng):
    x, y = (v.astype("f4") for v in two_outputs(rng, (100, 0.1), (1000, 0)))
    table = pd.DataFrame({"output": x[:, 1].astype(int), "t": x[:, 0]})
    kernel = gpl.Matern52().on("t") * gpl.Coregion(3).on("output")
    fit = gpl.fit(gpl.GP(kernel), table, y)
    prediction = fit.posterior.predict_y(pd.DataFrame({"t": [7.0, 7.0], "output": [1, 2]}))
    assert prediction.mean.dtype == np.float32
    assert np.isfinite(prediction.variance).all()
    np.testing.assert_allclose(prediction.mean[0], -0.1 * np.sin(14), atol=0.03)
    assert fit.model.sample(jax.random.key(0), table, 2).shape == (2, 80)


def test_given_numbers_stay_shared_and_declarations_are_kept():
    shared = gpl.GP(intrinsic(), gpl.ConstantMean(1.0), gpl.Gaussian(0.1))
    assert (type(shared.mean), type(shared.likelihood)) == (gpl.ConstantMean, gpl.Gaussian)
    bounded = gpl.GP(intrinsic(), likelihood=gpl.Gaussian(gpl.param(bounds=(0.5, 2))))
    assert "left out, bounds (0.5, 2)" in repr(bounded)
    again = gpl.GP(bounded.kernel, bounded.mean, bounded.likelihood)
    assert jax.tree.structure(again) == jax.tree.structure(bounded)
    assert "kernel.factors[0].kernel.variance" not in gpl.unconstrain(shared)[0]


def test_white_times_coregion_is_noise_for_each_output():
    noise = gpl.White() * gpl.Coregion(2, 1, gpl.fixed(0.0), [0.1, 0.2])
    np.testing.assert_allclose(noise([0, 1, 1]), np.diag([0.1, 0.2, 0.2]))


@pytest.mark.parametrize("index", [2, -1, 0.5])
def test_indices_outside_the_outputs_are_refused(index):
    gp, good = gpl.GP(intrinsic()), [[0.0, 0], [1.0, 1]]
    message = f"2 outputs, but the index column of x has {index} in row 1.*from 0 to 1"
    bad = [[0.0, 0], [1.0, index]]
    with pytest.raises(ValueError, match=message):
        gpl.fit(gp, bad, [1, 2])
    with pytest.raises(ValueError, match=message):
        gp.condition(good, [1, 2]).predict_f(bad)


def test_traced_indices_outside_the_outputs_give_nan():
    diagonal = jax.jit(lambda x: gpl.Coregion(2).diag(x))(np.array([-1.0, 0, 1, 2]))
    np.testing.assert_array_equal(diagonal, [np.nan, 2, 2, np.nan])


def test_coregion_refuses_wrong_shapes():
    with pytest.raises(ValueError, match=r"\.on\(column\)"):
        (gpl.RBF() * gpl.Coregion(2))(np.zeros((3, 2)))
    with pytest.raises(ValueError, match=r"weights has shape \(3,\)"):
        gpl.Coregion(2, 1, [1, 2, 3])([0])
    with pytest.raises(ValueError, match="rank is 3"):
        gpl.Coregion(2, 3)
    with pytest.raises(ValueError, match=r"Gaussian.variance has shape \(3,\).*2 outputs"):
        gpl.GP(intrinsic(), likelihood=gpl.Gaussian([1, 2, 3])).condition([[0, 0]], [1])


def test_output_rows_pair_with_a_flattened_table():
    np.testing.assert_array_equal(gpl.output_rows([5, 7], 2), [[5, 0], [5, 1], [7, 0], [7, 1]])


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


def test_correlated_noise_is_in_predict_y_and_not_in_predict_f(rng):
    x, new, y = rng.normal(size=(12, 1)), rng.normal(size=(4, 1)), rng.normal(size=12)
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(0.1, gpl.RBF(0.2, 0.5) + gpl.White(0.05)))

    def both(a, b):
        return rbf(a, b) + 0.5 * rbf(a, b, 0.2)

    y[3] = np.nan
    posterior, evidence = gp.condition(x, y), gp.log_marginal_likelihood(x, y)
    x, y = np.delete(x, 3, axis=0), np.delete(y, 3)
    covariance = both(x, x) + 0.15 * np.eye(11)
    expected = multivariate_normal(cov=covariance).logpdf(y)
    np.testing.assert_allclose([evidence, posterior.log_marginal_likelihood], expected)
    for predict, kernel, noise in (posterior.predict_f, rbf, 0), (posterior.predict_y, both, 0.15):
        prior = kernel(new, new) + noise * np.eye(4)
        mean, spread = conditional(covariance, kernel(x, new), prior, y)
        np.testing.assert_allclose(predict(new, full_cov=True).covariance, spread, atol=1e-12)
        np.testing.assert_allclose(predict(new).mean, mean)
        np.testing.assert_allclose(predict(new).variance, np.diag(spread))


@pytest.mark.slow
def test_the_fit_tells_correlated_noise_from_signal(rng):
    x = np.linspace(0, 30, 200)[:, None]
    noise = rng.multivariate_normal(np.zeros(200), 0.04 * np.exp(-cdist(x, x) / 0.4))
    signal = 3 * np.sin(x[:, 0] / 3)
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(kernel=gpl.Matern12()))
    fit = gpl.fit(gp, x, signal + noise)
    np.testing.assert_allclose(fit.model.likelihood.kernel.lengthscale, 0.4, rtol=0.6)
    assert np.std(fit.posterior.predict_f(x).mean - signal) < 0.6 * noise.std()
