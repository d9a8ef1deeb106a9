"""Counts, proportions and positive values, against SciPy and statsmodels."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import special, stats

import gpjax_lite as gpl

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"n": RNG.integers(1, 40, 60), "t": RNG.uniform(-1, 1, 60)})
# Each likelihood, its distribution given f and the column n, and the family of its GLM.
CASES = {
    "Poisson": (
        gpl.Poisson(exposure="n"),
        lambda f, n: stats.poisson(n * np.exp(f)),
        sm.families.Poisson(),
    ),
    "NegativeBinomial": (
        gpl.NegativeBinomial(0.25, exposure="n"),
        lambda f, n: stats.nbinom(4, 4 / (4 + n * np.exp(f))),
        sm.families.NegativeBinomial(alpha=0.25),
    ),
    "Binomial": (
        gpl.Binomial("n"),
        lambda f, n: stats.binom(n, special.expit(f)),
        sm.families.Binomial(),
    ),
    "Gamma": (
        gpl.Gamma(3.0),
        lambda f, n: stats.gamma(3, scale=np.exp(f) / 3),
        sm.families.Gamma(sm.families.links.Log()),
    ),
}


def targets(name, f):
    return CASES[name][1](f, TABLE.n).rvs(random_state=0).astype(float)


@pytest.mark.parametrize("name", CASES)
def test_a_linear_kernel_gives_the_glm_and_predicts_as_scipy_does(name):
    (likelihood, given, family), y = CASES[name], targets(name, 0.3 + TABLE.t)
    x, design = TABLE[["t"]] if name == "Gamma" else TABLE, sm.add_constant(TABLE.t)
    gp = gpl.GP(gpl.Linear(1e4, 1e4, 0.0), gpl.ZeroMean(), likelihood, gpl.Laplace())
    posterior = gp.condition(x, y)
    seen = np.column_stack([y, TABLE.n - y]) if name == "Binomial" else y
    exposure = TABLE.n if name.endswith(("Poisson", "NegativeBinomial")) else None
    glm = sm.GLM(seen, design, family, exposure=exposure).fit()
    assert_allclose(posterior.predict_f(x).mean, design @ glm.params, atol=1e-4)

    band, latent = posterior.predict_y(x[:5]), posterior.predict_f(x[:5])
    nodes, weights = special.roots_hermitenorm(40)
    each, weights = (
        given(latent.mean + latent.std * nodes[:, None], TABLE.n[:5].to_numpy()),
        weights / weights.sum(),
    )
    density = each.pdf if name == "Gamma" else each.pmf
    assert_allclose(band.log_prob(y[:5]), np.log(weights @ density(y[:5])), rtol=1e-6)
    assert_allclose(band.mean, weights @ each.mean(), rtol=1e-6)
    assert_allclose(
        band.variance, weights @ (each.var() + (each.mean() - band.mean) ** 2), rtol=1e-6
    )
    upper = np.asarray(band.quantile(0.9))
    assert (weights @ each.cdf(upper) > 0.899).all()
    assert (weights @ each.cdf(upper - 1e-6) < 0.901).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method"),
    [("NegativeBinomial", gpl.SVGP(8)), ("Binomial", gpl.Laplace()), ("Gamma", gpl.Laplace())],
)
def test_a_fit_finds_the_function(name, method, path):
    truth, x = np.sin(3 * TABLE.t), TABLE[["t"]] if name == "Gamma" else TABLE
    y = np.where(np.arange(60) % 20, targets(name, truth), np.nan)
    gpl.save(path, gpl.fit(gpl.GP(gpl.RBF(), gpl.LinearMean(), CASES[name][0], method), x, y))
    fit = gpl.load(path)
    assert np.size(fit.model.kernel.lengthscale) == np.size(fit.model.mean.slope) == 1
    assert np.abs(fit.predict_f(x).mean - truth).mean() < 0.25


def test_a_bad_column_is_refused():
    def model(likelihood):
        return gpl.GP(gpl.RBF(), likelihood=likelihood, inference=gpl.Laplace())

    with pytest.raises(ValueError, match="Row 0 has 99 successes"):
        model(gpl.Binomial("n")).condition(TABLE, np.full(60, 99))
    with pytest.raises(ValueError, match="exposure is 'hours', but must name a column"):
        model(gpl.Poisson(exposure="hours")).condition(TABLE, np.ones(60))
    with pytest.raises(ValueError, match="exposure holds -"):
        model(gpl.Poisson(exposure=1)).condition(TABLE, np.ones(60))


def test_a_declared_support_is_not_guessed():
    class Exponential(gpl.AbstractLikelihood):
        support = "positive"

        def log_prob(self, y, f):  # Unnormalised, so that no guess would succeed.
            return 5 - f - y * jax.numpy.exp(-f)

    band = Exponential().predict(gpl.Normal(np.zeros(1), np.full(1, 1e-12)), np.zeros((1, 1)))
    assert_allclose(band.mean, 1, rtol=1e-3)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("dispersion", [None, 1e-4, 0.3, 20.0])
def test_count_quantiles_are_scipys_from_tiny_to_huge_counts(dispersion, dtype, rng):
    """Without a dispersion, the counts are binomial."""
    n = np.round(10 ** rng.uniform(0, 4, 60))
    mean, std = rng.uniform(-4, 4, 60), 10 ** rng.uniform(-3, 0, 60)
    nodes = np.linspace(-7, 7, 4001)[:, None]
    f, weights = mean + std * nodes, special.softmax(-(nodes[:, 0] ** 2) / 2)
    if dispersion is None:
        n[0], likelihood = 0, gpl.Binomial(0)
        each = stats.binom(n, special.expit(f))
    else:
        likelihood = gpl.NegativeBinomial(dispersion, exposure=0)
        each = stats.nbinom(1 / dispersion, 1 / (1 + dispersion * n * np.exp(f)))
    latent = gpl.Normal(mean.astype(dtype), (std**2).astype(dtype))
    band = likelihood.predict(latent, n[:, None].astype(dtype))
    for probability in (0.025, 0.975):
        found = np.asarray(band.quantile(probability), float)
        assert (found % 1 == 0).all()
        assert (weights @ each.cdf(found) > probability - 5e-4).all()
        assert (weights @ each.cdf(found - 1) < probability + 5e-4).all()
