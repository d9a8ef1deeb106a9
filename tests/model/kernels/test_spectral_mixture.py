"""Spectral mixtures, warps, basis functions and diagnostics."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import gpjax_lite as gpl
from gpjax_lite.model.kernels.feature_map import FeatureMap

GRID = np.linspace(0, 3, 12)


def mixture_formula(a, b, frequency, lengthscale, variance):
    lag = a[:, None, None] - b[None, :, None]
    envelope = np.exp(-((lag / lengthscale) ** 2).sum(-1) / 2)
    return (variance * envelope * np.cos(2 * np.pi * (lag * frequency).sum(-1))).sum(-1)


def random_mixture(rng, d):
    return rng.normal(size=(3, d)), rng.uniform(0.5, 2, (3, d)), rng.uniform(0.1, 2, 3)


@pytest.mark.parametrize("d", [1, 6])
def test_mixture_matches_its_formula(rng, d):
    for _ in range(5):
        values, a, b = random_mixture(rng, d), rng.normal(size=(7, d)), rng.normal(size=(5, d))
        kernel = gpl.SpectralMixture(3, *values)
        np.testing.assert_allclose(kernel(a, b), mixture_formula(a, b, *values), atol=1e-13)
        np.testing.assert_allclose(kernel.diag(a), values[2].sum())


def test_mixture_is_accurate_at_a_large_offset_in_float32(rng):
    values, x = random_mixture(rng, 1), np.arange(33)[:, None] / 32
    gram = gpl.SpectralMixture(3, *values)((x + 50_000).astype("f4"))
    assert gram.dtype == np.float32
    np.testing.assert_allclose(gram, mixture_formula(x, x, *values), atol=1e-5)


def test_mixture_gradient_matches_finite_differences(rng):
    (frequency, *rest), x, y = random_mixture(rng, 2), rng.normal(size=(9, 2)), rng.normal(size=9)
    change = 1e-6 * rng.normal(size=frequency.shape)

    def oracle(frequency):
        covariance = mixture_formula(x, x, frequency, *rest) + np.eye(9)
        return multivariate_normal(cov=covariance).logpdf(y)

    gp = gpl.GP(gpl.SpectralMixture(3, frequency, *rest))
    gradient = jax.grad(lambda gp: gp.log_marginal_likelihood(x, y))(gp).kernel.frequency
    expected = (oracle(frequency + change) - oracle(frequency - change)) / 2
    np.testing.assert_allclose((gradient * change).sum(), expected, rtol=1e-6)


def test_mixture_finds_a_weak_wave_beside_a_strong_one_in_any_units(rng):
    x = rng.uniform(0, 40, 60)
    y = 10 * np.sin(2 * np.pi * x / 5) + np.sin(2 * np.pi * x / 1.3) + 0.1 * rng.normal(size=60)
    x, y = np.append(x, x[:5]), np.append(y, np.full(5, np.nan))
    gp = gpl.GP(gpl.SpectralMixture(2))
    plain, scaled = gpl.fit(gp, x, y), gpl.fit(gp, 55_000 + 100 * x, 1e4 + 1e-3 * y)
    for fit, unit in (plain, 1), (scaled, 100):
        periods = np.sort(1 / np.abs(fit.model.kernel.frequency))
        np.testing.assert_allclose(periods / unit, [1.3, 5], rtol=2e-3)
    expected = plain.log_marginal_likelihood - 60 * np.log(1e-3)
    np.testing.assert_allclose(scaled.log_marginal_likelihood, expected, atol=1e-2)


@pytest.mark.slow
def test_mixture_finds_a_wave_that_follows_no_axis(rng):
    x = rng.uniform(0, 1, (100, 2)) * [1, 1000]
    y = np.sin(2 * np.pi * x @ [3, -0.002]) + 0.05 * rng.normal(size=100)
    frequency = gpl.fit(gpl.GP(gpl.SpectralMixture(1)), x, y).model.kernel.frequency[0]
    np.testing.assert_allclose(frequency * np.sign(frequency[0]), [3, -0.002], rtol=0.02)


@pytest.mark.slow
def test_mixture_finds_the_trend_and_seasons_of_air_passengers(public_data):
    fit = gpl.fit(gpl.GP(gpl.SpectralMixture(3)), *public_data("airline"))
    np.testing.assert_allclose(np.sort(np.abs(fit.model.kernel.frequency)), [0, 1, 2], atol=0.05)


@pytest.mark.slow
def test_mixture_respects_given_shapes_and_bounds(rng):
    x = rng.uniform(0, 40, 90)
    y = 3 * np.sin(2 * np.pi * x / 5) + np.sin(2 * np.pi * x / 1.3) + 0.1 * rng.normal(size=90)
    kernel = gpl.SpectralMixture(1, gpl.param(bounds=(0.5, 1.0)), gpl.param([[30.0]], (20, 99)))
    fitted = gpl.fit(gpl.GP(kernel), x, y).model.kernel
    assert fitted.lengthscale.shape == (1, 1)
    np.testing.assert_allclose(fitted.frequency, 1 / 1.3, rtol=0.02)


def test_a_product_trains_every_variance_of_a_mixture():
    free, _ = gpl.unconstrain(gpl.RBF() * gpl.SpectralMixture(2))
    assert [name for name in free if "variance" in name] == ["factors[1].variance"]


def test_mixture_refuses_the_wrong_number_of_components():
    with pytest.raises(ValueError, match=r"frequency has shape \(2,\).*num_components is 3"):
        gpl.SpectralMixture(frequency=[1, 2])(GRID)
    with pytest.raises(ValueError, match="num_components is 0"):
        gpl.SpectralMixture(0)


class Step(eqx.Module):
    sharpness: jax.Array
    place: jax.Array

    def __call__(self, x):
        return jnp.tanh(self.sharpness * (x - self.place))


def test_warped_is_the_kernel_of_the_warped_inputs(rng):
    network = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    kernel = gpl.Warped(gpl.RBF([0.5, 0.1], 2.0) + gpl.White(0.3), network)
    x, y = rng.normal(size=(8, 3)), rng.normal(size=8)
    features = np.asarray(jax.vmap(network)(x)) / [0.5, 0.1]
    expected = 2 * np.exp(-cdist(features, features, "sqeuclidean") / 2) + 0.3 * np.eye(8)
    np.testing.assert_allclose(kernel(x), expected, rtol=1e-12)
    np.testing.assert_allclose(kernel.diag(x), 2.3)
    assert kernel(x.astype("f4")).dtype == np.float32
    evidence = multivariate_normal(cov=expected + np.eye(8)).logpdf(y)
    np.testing.assert_allclose(gpl.GP(kernel).log_marginal_likelihood(x, y), evidence)


@pytest.mark.slow
def test_a_warp_trains_and_restarts_keep_its_weights(rng):
    x = np.linspace(-1, 1, 60)
    y = 50 * np.tanh(15 * (x - 0.2)) + 0.5 * rng.normal(size=60)
    gp = gpl.GP(gpl.Warped(gpl.RBF(5.0), Step(jnp.array(3.0), jnp.array(0.0))))
    warp = gpl.fit(gp, x, y).model.kernel.warp
    assert warp.sharpness > 6
    np.testing.assert_allclose(warp.place, 0.2, atol=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpjax_lite.ConvergenceWarning")
def test_every_start_has_the_given_network(rng):
    network = eqx.nn.MLP(1, 2, 8, 1, jnp.tanh, key=jax.random.key(0))
    x = np.linspace(-1, 1, 60)
    y = np.sign(x) + 0.05 * rng.normal(size=60)
    gp = gpl.GP(gpl.Warped(gpl.RBF(), network))
    untrained = gpl.fit(gp, x, y, max_steps=0, restarts=3, key=jax.random.key(1))
    assert eqx.tree_equal(untrained.model.kernel.warp, network)
    trained, plain = gpl.fit(gp, x, y, max_steps=100), gpl.fit(gpl.GP(gpl.RBF()), x, y)
    assert trained.log_marginal_likelihood > plain.log_marginal_likelihood + 30


@pytest.mark.slow
def test_a_plain_warp_fits_as_the_warped_data_do(rng):
    x = np.exp(rng.uniform(0, 14, 60))
    y = np.sin(np.log(x)) + 0.1 * rng.normal(size=60)
    warped = gpl.fit(gpl.GP(gpl.Warped(gpl.RBF(), jnp.log)), x, y)
    plain = gpl.fit(gpl.GP(gpl.RBF()), np.log(x), y)
    np.testing.assert_allclose(warped.log_marginal_likelihood, plain.log_marginal_likelihood)


def test_warped_checks_its_inputs():
    with pytest.raises(ValueError, match=r"warp is not finite at \[0.\], in row 0"):
        gpl.Warped(gpl.RBF(), jnp.log)(GRID)
    with pytest.raises(ValueError, match="Brownian starts at time 0"):
        gpl.Warped(gpl.Brownian(), jnp.negative)(GRID)
    with pytest.raises(TypeError, match=r"Warped\(RBF\(\), warp\)"):
        gpl.Warped(jnp.log, gpl.RBF())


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


class Power(gpl.AbstractKernel):
    power: float

    def evaluate(self, x1, x2):
        return jnp.exp(-(jnp.abs(x1 - x2).sum() ** self.power))


@pytest.mark.parametrize(
    ("power", "smallest"), [(1, 0.137778), (2, 2.7e-8), (3, -0.253415), (4, -0.487640)]
)
def test_diagnose_finds_the_powers_that_are_no_covariance(power, smallest):
    diagnosis = gpl.diagnose(Power(power), GRID)
    np.testing.assert_allclose(
        diagnosis.smallest_eigenvalue, smallest, rtol=0.02 if power == 2 else 1e-5
    )
    assert diagnosis.valid == (power <= 2)
    assert "smallest_eigenvalue" in repr(diagnosis)


@pytest.mark.parametrize(
    ("lengthscale", "condition"), [(0.5, 2.0e5), (1, 3.9e11), (2, np.inf), (4, np.inf)]
)
def test_diagnose_gives_the_condition_number(lengthscale, condition):
    diagnosis = gpl.diagnose(gpl.RBF(lengthscale), GRID)
    np.testing.assert_allclose(diagnosis.condition_number, condition, rtol=0.03)
    assert diagnosis.valid


@pytest.mark.parametrize(
    ("kernel", "slopes"),
    [(gpl.RBF, (2, 4)), (gpl.Matern32, (2, 3)), (gpl.Matern12, (1, 1)), (gpl.Brownian, (1, 1))],
)
def test_diagnose_measures_smoothness_in_any_units(kernel, slopes):
    for x in GRID, 1e-4 * GRID, 55_000 + GRID:
        np.testing.assert_allclose(gpl.diagnose(kernel(), x).slopes, slopes, atol=0.02)


def test_diagnose_reports_the_roughest_column_and_skips_categories():
    x = np.column_stack([GRID, GRID[::-1], np.arange(12) % 3])
    kernel = gpl.RBF().on(0) * gpl.Matern32().on(1) * gpl.Coregion(3).on(2)
    np.testing.assert_allclose(gpl.diagnose(kernel, x).smoothness, 1.5, atol=0.02)
    np.testing.assert_allclose(gpl.diagnose(kernel, x.astype("f4")).smoothness, 1.5, atol=0.15)


def test_diagnose_notices_asymmetry():
    class Lopsided(gpl.AbstractKernel):
        def evaluate(self, x1, x2):
            return jnp.exp(-jnp.abs(x1 - x2)) + 0.01 * (x1 - x2)

    assert not gpl.diagnose(Lopsided(), GRID).valid
