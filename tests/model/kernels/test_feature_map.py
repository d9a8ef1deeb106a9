import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.model.kernels.feature_map import FeatureMap

X = np.random.default_rng(0).uniform(0, 2, (10, 2))
SEED = np.array([0, 1], np.uint32)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@eqx.filter_jit
def features(kernel, x, count, seed=SEED):
    return FeatureMap(seed, x[0], count)(kernel, x)


def error(kernel, x, count):
    """The largest error in a correlation."""
    phi, gram = np.asarray(features(kernel, x, count)), np.asarray(kernel(x, x))
    std = np.sqrt(np.diag(gram))
    return np.abs((phi @ phi.T - gram) / std / std[:, None]).max()


@pytest.mark.parametrize(
    "kernel",
    [
        gpl.RBF([0.5, 2.0], 3.0),
        gpl.Matern32(0.7).on(1) + 2 * gpl.Linear(origin=0.5) + gpl.White(),
        gpl.Periodic(0.9, 2.0, 1.3).on(0) * (gpl.Constant(3.0) + gpl.Matern12().on(1)),
        slow(gpl.Matern12(0.7)),
        slow(gpl.Matern52([0.5, 2.0])),
        slow(gpl.RationalQuadratic(0.6, alpha=0.1)),
        slow(gpl.RationalQuadratic(0.6, alpha=300.0)),
        slow(gpl.PoweredExponential(0.8, power=0.6)),
        slow(gpl.PoweredExponential(0.8, power=2.0)),
        slow(gpl.Periodic([0.9, 2.0], 2.0, [1.3, 0.4])),
        slow(gpl.Brownian(2.0)),
        slow(gpl.Polynomial(3, [0.5, 2.0], 0.3) * gpl.RBF()),
    ],
    ids=lambda kernel: kernel.short_name(),
)
def test_features_reproduce_the_kernel(kernel):
    assert error(kernel, X, 2**18) < 0.02


@pytest.mark.parametrize(("d", "most"), [(1, 1e-4), (2, 0.01), slow(3, 0.02), slow(7, 0.06)])
def test_a_thousand_features_beat_plain_sampling(rng, d, most):
    """Independent frequencies would err by about 0.08 somewhere in this matrix."""
    assert error(gpl.RBF(d**0.5), rng.uniform(0, 3, (10, d)), 1024) < most


@pytest.mark.slow
def test_few_features_are_right_on_average():
    kernel = gpl.RBF(0.8) * gpl.Linear() + gpl.Matern32()
    seeds = jax.random.bits(jax.random.key(0), (20_000, 2), "u4")
    phi = jax.vmap(lambda seed: features(kernel, X, 32, seed))(seeds)
    assert_allclose(np.einsum("snf,smf->nm", phi, phi) / len(phi), kernel(X), rtol=0.02, atol=0.03)


def test_the_far_tail_of_the_spectrum_is_sampled():
    """The variance of a second derivative lies at frequencies that few plain draws reach."""
    draw = eqx.filter_jit(lambda kernel, *arguments: kernel.sample_spectrum(*arguments))
    frequencies, variances = draw(gpl.Matern52(), jax.random.key(0), 256, X[:, :1])
    assert_allclose(variances @ frequencies[:, 0] ** 4, 25, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make", [lambda v: gpl.RationalQuadratic(alpha=v), lambda v: gpl.PoweredExponential(power=v)]
)
def test_features_are_smooth_in_a_shape_parameter(make):
    total = jax.jit(lambda value: (features(make(value), X, 64).sum(0) ** 2).sum())
    expected = (total(1.5 + 1e-9) - total(1.5 - 1e-9)) / 2e-9
    assert_allclose(jax.grad(total)(1.5), expected, rtol=1e-4)


def test_an_offset_costs_no_accuracy_in_float32():
    x, kernel = np.arange(9, dtype="f4")[:, None] / 64, gpl.RBF(np.float32(0.05), np.float32(1))
    near, far = (features(kernel, x + np.float32(offset), 64) for offset in (0, 50_000))
    assert near.dtype == np.float32
    assert_allclose(near, far, atol=1e-7)


def test_a_kernel_may_bring_its_own_spectrum():
    class Cosine(gpl.AbstractKernel):
        def evaluate(self, x1, x2):
            return jnp.cos((x1 - x2).sum())

        def sample_spectrum(self, key, count, x):
            return jnp.ones((count, x.shape[1])), jnp.full(count, 1 / count)

    assert error(Cosine(), X, 4) < 1e-12


@pytest.mark.parametrize(
    "kernel",
    [
        gpl.Matern32(0.7).on(1) * gpl.Periodic(0.9, 2.0, [1.3, 0.8]) + gpl.Constant(0.5),
        slow(3 * gpl.RBF([0.5, 2.0]) * gpl.SpectralMixture(1, [[0.3, 0.2]], [[2.0, 1.0]], [1.0])),
        slow(gpl.SpectralMixture(3, [0.1, 0.5, 1], [1, 2, 3], [1, 2, 3]).on(0) + gpl.Matern12()),
    ],
    ids=lambda kernel: kernel.short_name(),
)
def test_a_sample_of_the_spectrum_averages_to_the_kernel(kernel):
    frequencies, variances = gpl.sample_spectrum(kernel, jax.random.key(0), 100_000, 2)
    assert frequencies.shape == (100_000, 2)
    found, expected = np.cos((X - X[0]) @ frequencies.T) @ variances, kernel(X)[0]
    assert_allclose(found, expected, atol=0.02 * expected[0])


def test_a_kernel_without_a_spectrum_is_refused():
    class Cauchy(gpl.AbstractStationary):
        def profile(self, r2):
            return 1 / (1 + r2)

    with pytest.raises(ValueError, match="Cauchy has no known spectrum.*sample_spectrum"):
        features(Cauchy(), X, 4)


GRID = np.linspace(0, 3, 12)


def quadratic(x):
    return [1, x, x**2]


@pytest.mark.parametrize(
    ("kernel", "tolerance"),
    [
        (gpl.SpectralMixture(2, [0.2, 1.1], [2.0, 0.7], [0.7, 0.3]), 0.02),
        (gpl.Warped(gpl.RBF(), jnp.square), 0.02),
        (gpl.BasisFunctions(quadratic, [1, 2, 0]), 1e-9),
        (gpl.BasisFunctions(quadratic, 2, np.ones((3, 3))), 1e-9),
    ],
)
def test_features_reproduce_the_gram_matrix(kernel, tolerance):
    feature_map = FeatureMap(jnp.zeros(2, "u4"), jnp.ones(1), 50_000)
    features = eqx.filter_jit(feature_map)(kernel, GRID[:, None])
    np.testing.assert_allclose(features @ features.T, kernel(GRID), atol=tolerance)
