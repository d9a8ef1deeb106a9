"""Log densities and predictive distributions, against SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import integrate, special, stats

import gpjax_lite as gpl

X = np.zeros((4, 1))
MEAN, VARIANCE = np.array([0.3, -2.0, 4.0, 1.0]), np.array([0.5, 4.0, 1e-4, 0.0])
LATENT = gpl.Normal(jnp.array(MEAN), jnp.array(VARIANCE))


class Own(gpl.AbstractLikelihood):
    """A likelihood of which only the log density is known."""

    density: object

    def log_prob(self, y, f):
        return self.density(y, f)


def average(function, mean, variance):
    """Over a Gaussian, by brute force."""
    z = np.linspace(-14, 14, 28_001)
    return (function(mean + variance**0.5 * z) * special.softmax(-(z**2) / 2)).sum()


def each_point(function, y):
    return np.vectorize(lambda v, *at: average(lambda f: function(v, f), *at))(y, MEAN, VARIANCE)


def check(prediction, given, y, discrete, tolerance):
    """Compare with `given(f)`, the SciPy distribution of y."""
    density = each_point(lambda v, f: (given(f).pmf if discrete else given(f).pdf)(v), y)
    np.testing.assert_allclose(prediction.log_prob(y), np.log(density), atol=1e-4)
    mean = each_point(lambda _, f: given(f).mean(), y)
    variance = each_point(lambda m, f: given(f).var() + (given(f).mean() - m) ** 2, mean)
    np.testing.assert_allclose(prediction.mean, mean, rtol=tolerance)
    np.testing.assert_allclose(prediction.variance, variance, rtol=10 * tolerance)
    for level, end in zip((0.05, 0.95), np.asarray(prediction.interval(0.9)), strict=True):
        below = each_point(lambda v, f: given(f).cdf(v), end)
        if discrete:
            assert (below >= level).all()
            assert (each_point(lambda v, f: given(f).cdf(v), end - 1) < level).all()
        else:
            np.testing.assert_allclose(below, level, atol=tolerance)


@pytest.mark.parametrize(
    ("likelihood", "given", "y", "discrete"),
    [
        (gpl.Bernoulli(), lambda f: stats.bernoulli(special.expit(f)), [1, 1, 0, 0], True),
        (gpl.Poisson(), lambda f: stats.poisson(np.exp(f)), [0, 300, 60, 2], True),
        (gpl.StudentT(3.5, 0.05), lambda f: stats.t(3.5, f, 0.05), [0, 40, 4.1, 2], False),
    ],
    ids=["Bernoulli", "Poisson", "StudentT"],
)
def test_predictive_distribution(likelihood, given, y, discrete):
    check(likelihood.predict(LATENT, X), given, np.array(y, float), discrete, 1e-5)


OWN = {
    "probit": (
        lambda y, f: jax.scipy.special.log_ndtr((2 * y - 1) * f),
        lambda f: stats.bernoulli(special.ndtr(f)),
        [1, 1, 0, 0],
    ),
    "counts": (
        lambda y, f: jax.scipy.stats.poisson.logpmf(y, jnp.exp(f)),
        lambda f: stats.poisson(np.exp(f)),
        [0, 300, 60, 2],
    ),
    "positive": (
        lambda y, f: -f - y * jnp.exp(-f),
        lambda f: stats.expon(scale=np.exp(f)),
        [0.1, 30.0, 60.0, 2.0],
    ),
    "narrow": (
        lambda y, f: jax.scipy.stats.logistic.logpdf(y, f, 0.02),
        lambda f: stats.logistic(f, 0.02),
        [0.1, 3.0, 4.1, 1.0],
    ),
}


@pytest.mark.parametrize(
    "name", ["probit", *(pytest.param(n, marks=pytest.mark.slow) for n in list(OWN)[1:])]
)
def test_a_log_density_alone_gives_the_predictive_distribution(name):
    density, given, y = OWN[name]
    discrete = isinstance(y[0], int)
    check(Own(density).predict(LATENT, X), given, np.array(y, float), discrete, 2e-3)


@pytest.mark.slow
def test_own_signs_shares_and_a_missing_constant():
    signs = Own(lambda y, f: jax.scipy.special.log_ndtr(y * f)).predict(LATENT, X)
    chance = special.ndtr(MEAN / np.sqrt(1 + VARIANCE))
    np.testing.assert_allclose(signs.mean, 2 * chance - 1, atol=1e-4)
    np.testing.assert_array_equal(signs.quantile(0.5), np.sign(MEAN))

    def beta(y, f):
        return jax.scipy.stats.beta.logpdf(y, 1 + 9 * jax.nn.sigmoid(f), 1 + 9 * jax.nn.sigmoid(-f))

    expected = each_point(lambda _, f: (1 + 9 * special.expit(f)) / 11, MEAN)
    np.testing.assert_allclose(Own(beta).predict(LATENT, X).mean, expected, rtol=1e-4)
    with pytest.raises(ValueError, match="normalising constant"):
        _ = Own(lambda y, f: -((y - f) ** 2)).predict(LATENT, X).mean


def test_bernoulli_probabilities_hold_at_extreme_values():
    latent = gpl.Normal(jnp.array([30.0, -60.0, 5.0]), jnp.array([1e4, 4.0, 300.0]))
    expected = [average(special.expit, m, v) for m, v in np.c_[latent.mean, latent.variance]]
    np.testing.assert_allclose(gpl.Bernoulli().predict(latent, X[:3]).mean, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_poisson_keeps_its_digits_at_large_counts(dtype):
    y = np.array([0, 1, 7, 150, 250, 1e6], dtype)
    f = np.log(y + np.sqrt(y) + 0.5).astype(dtype)
    found = jax.jit(jax.vmap(gpl.Poisson().log_prob))(y, f)
    expected = stats.poisson.logpmf(y.astype(float), np.exp(f.astype(float)))
    np.testing.assert_allclose(found, expected, atol=1e-8 if dtype == np.float64 else 2e-3)


def test_heteroscedastic_prediction():
    mean, variance = np.array([[1.0, -3.0], [0.0, 2.0]]), np.array([[0.01, 1.5], [2.0, 0.2]])
    latent = gpl.Normal(mean, variance, variance[:, None] * np.eye(2))
    prediction, y = gpl.Heteroscedastic().predict(latent, X[:2]), np.array([9.0, 1.0])
    upper = np.asarray(prediction.interval(0.9)[1])
    for i in range(2):

        def mixed(method, value, i=i):
            spread = lambda g: np.sqrt(variance[i, 0] + np.exp(g))  # noqa: E731
            return average(
                lambda g: method(value, mean[i, 0], spread(g)), mean[i, 1], variance[i, 1]
            )

        assert prediction.log_prob(y)[i] == pytest.approx(np.log(mixed(stats.norm.pdf, y[i])), 1e-5)
        assert mixed(stats.norm.cdf, upper[i]) == pytest.approx(0.95)
        assert prediction.variance[i] == pytest.approx(
            variance[i, 0] + average(np.exp, mean[i, 1], variance[i, 1])
        )


def test_class_probabilities_use_the_joint_distribution(rng):
    root, mean = rng.normal(size=(4, 4)), rng.normal(size=4)
    covariance = root @ root.T + 100
    latent = gpl.Normal(mean[None], np.diag(covariance)[None], covariance[None])
    prediction = gpl.Categorical(4).predict(latent, X[:1])
    expected = special.softmax(rng.multivariate_normal(mean, covariance, 400_000), axis=1).mean(0)
    np.testing.assert_allclose(prediction.mean[0], expected, atol=3e-3)
    assert prediction.log_prob([2])[0] == pytest.approx(np.log(prediction.mean[0, 2]))


def test_expected_log_densities():
    y, mean, variance = jnp.array(3.0), jnp.array([0.5, -0.2]), jnp.array([0.3, 0.6])
    generic = gpl.AbstractLikelihood.expected_log_prob
    for likelihood, at in ((gpl.Poisson(), 0), (gpl.Heteroscedastic(), slice(2))):
        found = jax.jit(lambda *a, one=likelihood: (one.expected_log_prob(*a), generic(one, *a)))
        np.testing.assert_allclose(*found(y, mean[at], variance[at]), rtol=1e-9)
    density = stats.norm(0.5, 0.3**0.5).pdf
    expected = integrate.quad(lambda f: stats.t.logpdf(3, 4, f, 1.5) * density(f), -9, 9)[0]
    found = jax.jit(generic)(gpl.StudentT(4, 1.5), y, mean[0], variance[0])
    assert found == pytest.approx(expected)


def test_quantiles_have_derivatives():
    def upper(scale):
        return gpl.StudentT(4.0, scale).predict(LATENT, X).quantile(0.9)[3]

    assert jax.grad(upper)(0.7) == pytest.approx(stats.t.ppf(0.9, 4), 1e-5)


@pytest.mark.parametrize(
    ("likelihood", "y", "message"),
    [
        (gpl.Bernoulli(), [-1, 1, 1], r"holds -1 .* Pass y == 1"),
        (gpl.Bernoulli(), [0, 1, 2], "Categorical"),
        (gpl.Bernoulli(), [0, 0.5, 0.5], "holds 0.5"),
        (gpl.Bernoulli(), ["no", "yes", "no"], "np.unique"),
        (gpl.Categorical(), [-1, 0, 1], "np.unique"),
        (gpl.Categorical(), [0, 1, 20240101], "np.unique"),
        (gpl.Categorical(2), [0, 1, 2], "from 0 to 1"),
        (gpl.Poisson(), [0, 1, -2], "counts"),
        (gpl.Poisson(), [0, 1, 2.5], "holds 2.5"),
    ],
)
def test_targets_outside_the_support_are_refused(likelihood, y, message):
    gp = gpl.GP(gpl.RBF(), likelihood=likelihood, inference=gpl.Laplace())
    with pytest.raises((ValueError, TypeError), match=message):
        gpl.fit(gp, [0.0, 1.0, 2.0], y)


@pytest.mark.parametrize(
    "kind", [gpl.Bernoulli, gpl.Categorical, gpl.Poisson, gpl.StudentT, gpl.Heteroscedastic]
)
def test_exact_inference_names_the_methods_that_serve(kind):
    with pytest.raises(ValueError, match=r"Laplace\(\) or SVGP"):
        gpl.fit(gpl.GP(gpl.RBF(), likelihood=kind()), [0.0, 1.0], [0, 1])


def test_other_refusals():
    x, y = [0.0, 1.0], jnp.array([0.0, 1.0])
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Categorical(), inference=gpl.Laplace())
    with pytest.raises(ValueError, match="y_std has no meaning"):
        gp.condition(x, y, y_std=0.1)
    with pytest.raises(ValueError, match=r"Categorical\(3\)"):
        jax.jit(lambda y: gp.log_marginal_likelihood(x, y))(y)
    with pytest.raises(MemoryError, match="SVGP"):
        gp.condition(np.arange(10**6), np.zeros(10**6))
    with pytest.raises(ValueError, match="num_classes"):
        gpl.Categorical(1)
    with pytest.raises(TypeError, match="kernel"):
        gpl.Heteroscedastic(0.1)
    with pytest.raises(ValueError, match="full_cov"):
        gpl.Bernoulli().predict(gpl.Normal(MEAN, VARIANCE, np.diag(VARIANCE)), X)
    with pytest.raises(ValueError, match="holds 2"):
        gpl.Bernoulli().predict(LATENT, X).log_prob([0, 1, 2, 1])
