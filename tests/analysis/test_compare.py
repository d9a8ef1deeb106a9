import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats

import gpjax_lite as gpl
from gpjax_lite.analysis.average import Mixture, average
from gpjax_lite.analysis.compare import compare
from gpjax_lite.analysis.log_density import log_density
from gpjax_lite.analysis.uncertainty import uncertainty
from gpjax_lite.storage import load, save

_rng = np.random.default_rng(1)
X = np.sort(_rng.uniform(0, 10, 40))
Y = 5 + 2 * np.sin(X) + 0.3 * _rng.normal(size=40)
Y[7] = np.nan
SEEN_X, SEEN_Y = X[~np.isnan(Y)], Y[~np.isnan(Y)]
NEW = np.array([-1.0, 4.2, 12.0])


@dataclasses.dataclass(frozen=True)
class LogNormal:
    centre: float

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(jnp.log(value), self.centre) - jnp.log(value)


def rbf(a, b, lengthscale, variance):
    return variance * np.exp(-((a[:, None] - b) ** 2) / (2 * lengthscale**2))


def covariance(lengthscale, variance, noise):
    return rbf(SEEN_X, SEEN_X, lengthscale, variance) + noise * np.eye(len(SEEN_X))


def evidence(lengthscale, variance, noise, mean):
    return stats.multivariate_normal.logpdf(
        SEEN_Y - mean, cov=covariance(lengthscale, variance, noise)
    )


def values(gp):
    return np.array(
        [gp.kernel.lengthscale, gp.kernel.variance, gp.likelihood.variance, gp.mean.value]
    )


@pytest.fixture(scope="module")
def comparison():
    return compare([gpl.GP(gpl.Constant(gpl.fixed(1e-6))), gpl.GP(gpl.RBF())], X, Y)


@pytest.fixture(scope="module")
def declared():
    kernel = gpl.RBF(gpl.param(1.5, prior=LogNormal(0.3)), gpl.param(2.0, bounds=(0.5, 9.0)))
    return gpl.GP(kernel, gpl.ConstantMean(gpl.param(4.0, (None, 20.0))), gpl.Gaussian(0.1))


def test_compare_ranks_by_corrected_evidence(comparison):
    assert comparison.names == ("RBF", "Constant")
    assert comparison.parameters.tolist() == [4, 2]
    assert comparison.best is comparison.by_name("RBF")
    best = values(comparison.best.model)
    np.testing.assert_allclose(comparison.evidence[0], evidence(*best) - 2 * np.log(39))
    odds = comparison.probability[1] / comparison.probability[0]
    np.testing.assert_allclose(np.log(odds), np.diff(comparison.evidence))
    np.testing.assert_allclose(comparison.probability.sum(), 1)
    assert "RBF" in repr(comparison) and "<table>" in comparison._repr_html_()


def test_compare_scores_each_row_from_the_others(comparison):
    *parameters, mean = values(comparison.best.model)
    whole, total = covariance(*parameters), 0
    for i in range(39):
        rest = np.arange(39) != i
        weights = np.linalg.solve(whole[rest][:, rest], whole[rest, i])
        std = np.sqrt(whole[i, i] - weights @ whole[rest, i])
        total += stats.norm.logpdf(SEEN_Y[i], mean + weights @ (SEEN_Y[rest] - mean), std)
    np.testing.assert_allclose(comparison.loo[0], total)


def test_compare_prefers_the_simple_model_on_noise(rng, tmp_path):
    models = {"smooth": gpl.GP(gpl.RBF()), "flat": gpl.GP(gpl.Constant(gpl.fixed(1e-6)))}
    y = rng.normal(size=40)
    ranked = compare(models, X, y)
    assert ranked.names == ("flat", "smooth")
    assert np.diff(compare(models, X, y, by="loo").loo) <= 0
    save(tmp_path / "ranked", ranked)
    assert repr(load(tmp_path / "ranked")) == repr(ranked)


def test_compare_tells_equal_formulas_apart():
    assert compare([gpl.GP(gpl.RBF())] * 2, X, Y).names == ("RBF [0]", "RBF [1]")


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "models is empty"),
        (gpl.GP(gpl.RBF()), {}, "list or a dict"),
        ([gpl.RBF()], {}, r"models\[0\] is a RBF"),
        ([gpl.GP(gpl.RBF())], {"by": "aic"}, "by is 'aic'"),
    ],
)
def test_compare_refuses(models, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(models, X, Y, **options)


def test_uncertainty_inverts_the_hessian(comparison):
    found, best = uncertainty(comparison.best), values(comparison.best.model)
    steps = np.diag(1e-3 * best)

    def second(a, b):
        signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
        total = sum(s * t * evidence(*(best + s * a + t * b)) for s, t in signs)
        return total / (4 * a.sum() * b.sum())

    expected = np.linalg.inv([[-second(a, b) for a in steps] for b in steps])
    assert found.names == [
        "kernel.lengthscale",
        "kernel.variance",
        "likelihood.variance",
        "mean.value",
    ]
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    np.testing.assert_allclose(found.covariance / scale, expected / scale, atol=2e-3)
    std, intervals = np.sqrt(np.diag(expected)), found.interval(0.9)
    np.testing.assert_allclose([found.std[name] for name in found.names], std, rtol=1e-3)
    np.testing.assert_allclose(
        intervals["kernel.variance"],
        stats.lognorm(std[1] / best[1], scale=best[1]).interval(0.9),
        2e-3,
    )
    np.testing.assert_allclose(
        intervals["mean.value"], stats.norm(best[3], std[3]).interval(0.9), 2e-3
    )
    assert "97.5%" in repr(found)


def test_uncertainty_follows_the_units(comparison):
    std = uncertainty(comparison.best).std
    scaled = uncertainty(gpl.fit(gpl.GP(gpl.RBF()), 1e4 * X + 1e6, 1e-5 * Y)).std
    for name, unit in zip(std, (1e4, 1e-10, 1e-10, 1e-5), strict=True):
        np.testing.assert_allclose(scaled[name], unit * std[name], rtol=1e-2)


def test_uncertainty_marks_a_bound():
    found = uncertainty(gpl.fit(gpl.GP(gpl.RBF()), X, np.sin(X)))
    assert np.isnan(found.std["likelihood.variance"])
    assert 0 < found.std["kernel.lengthscale"] < 1


@pytest.mark.slow
def test_uncertainty_marks_what_the_data_cannot_tell_apart():
    gp = gpl.GP(gpl.RBF(variance=2.0) * gpl.Constant(1.0))
    std = uncertainty(gpl.fit(gp, X, Y)).std
    assert [name for name in std if np.isinf(std[name])] == [n for n in std if "].variance" in n]
    with pytest.warns(gpl.ConvergenceWarning):
        early = gpl.fit(gpl.GP(gpl.RBF(0.3, 0.3)), X, Y, max_steps=0, restarts=0)
    with pytest.warns(UserWarning, match="below an optimum"):
        uncertainty(early)


def test_log_density_adds_priors_and_the_jacobian(declared, rng):
    function, start, rebuild = log_density(declared, X, Y)
    np.testing.assert_allclose(values(rebuild(start)), values(declared))
    flat, unflatten = ravel_pytree(start)
    for z in flat + rng.normal(size=(3, 4)):
        at = values(rebuild(unflatten(z)))
        slopes = (
            values(rebuild(unflatten(z + 1e-6))) - values(rebuild(unflatten(z - 1e-6)))
        ) / 2e-6
        prior = stats.lognorm.logpdf(at[0], 1, scale=np.exp(0.3))
        expected = evidence(*at) + prior + np.log(np.abs(slopes)).sum()
        np.testing.assert_allclose(function(unflatten(z)), expected, rtol=1e-8)
    gradient = ravel_pytree(jax.jit(jax.grad(function))(start))[0]
    numeric = optimize.approx_fprime(flat, lambda z: float(function(unflatten(z))), 1e-6)
    np.testing.assert_allclose(gradient, numeric, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(values(jax.jit(rebuild)(start)), values(declared))
    assert function(start | {"kernel.lengthscale": jnp.nan * start["mean.value"]}) == -np.inf
    with pytest.raises(ValueError, match="like the start"):
        function({"kernel.lengthscale": 0.0})


def test_log_density_without_priors_does_not_run_away():
    function, start, rebuild = log_density(gpl.GP(gpl.Matern32()), X, Y)
    assert 0.3 < rebuild(start).kernel.lengthscale < 30

    def along_the_spline_limit(distance):
        steps = {"kernel.lengthscale": distance, "kernel.variance": 3 * distance}
        return function({name: z + steps.get(name, 0.0) for name, z in start.items()})

    assert along_the_spline_limit(5.0) < along_the_spline_limit(0.0) - 50


@pytest.fixture(scope="module")
def averaged(declared):
    _, start, rebuild = log_density(declared, X, Y)
    rng = np.random.default_rng(2)
    chains = {name: z + 0.4 * rng.normal(size=(2, 3)) for name, z in start.items()}
    means, covariances, noises = [], [], []
    for index in np.ndindex(2, 3):
        *shape, noise, mean = values(rebuild({name: z[index] for name, z in chains.items()}))
        cross = rbf(SEEN_X, NEW, *shape)
        weights = np.linalg.solve(covariance(*shape, noise), cross)
        means.append(mean + (SEEN_Y - mean) @ weights)
        covariances.append(rbf(NEW, NEW, *shape) - cross.T @ weights)
        noises.append(noise)
    return average(declared, chains, X, Y), *map(np.array, (means, covariances, noises))


def test_average_is_the_mixture_of_posteriors(averaged):
    posterior, means, covariances, noises = averaged
    stds = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2) + noises[:, None])
    band = posterior.predict_y(NEW)
    np.testing.assert_allclose(band.mean, means.mean(0))
    np.testing.assert_allclose(band.variance, (stds**2 + means**2).mean(0) - means.mean(0) ** 2)
    y = np.array([4.0, 3.0, 9.0])
    np.testing.assert_allclose(band.log_prob(y), np.log(stats.norm.pdf(y, means, stds).mean(0)))
    for end, share in zip(band.interval(0.9), (0.05, 0.95), strict=True):
        np.testing.assert_allclose(stats.norm.cdf(end, means, stds).mean(0), share, atol=1e-8)


def test_averaged_draws_have_the_joint_moments(averaged):
    posterior, means, covariances, _ = averaged
    expected = covariances.mean(0) + np.cov(means.T, bias=True)
    np.testing.assert_allclose(posterior.predict_f(NEW, True).covariance, expected, atol=1e-9)
    draws, std = posterior.sample(jax.random.key(0), NEW, 2000), np.sqrt(np.diag(expected))
    np.testing.assert_allclose((draws.mean(0) - means.mean(0)) / std, 0, atol=0.1)
    np.testing.assert_allclose((np.cov(draws.T) - expected) / np.outer(std, std), 0, atol=0.15)


def test_average_refuses_other_samples(declared):
    start = log_density(declared, X, Y)[1]
    with pytest.raises(ValueError, match="dict with the keys"):
        average(declared, {"lengthscale": np.ones(3)}, X, Y)
    with pytest.raises(ValueError, match="as many for every parameter"):
        average(declared, start | {"mean.value": np.ones(3)}, X, Y)
    with pytest.raises(ValueError, match="not all finite"):
        average(declared, start | {"mean.value": np.nan}, X, Y)


@pytest.mark.slow
def test_a_mixture_of_counts_has_the_right_quantiles():
    rates, likelihood = np.array([[2.0], [30.0], [9.0]]), gpl.Poisson()

    def predict(rate):
        return likelihood.predict(gpl.Normal(jnp.log(rate), jnp.full(1, 1e-12)), jnp.zeros((1, 1)))

    mixture = Mixture.of(jax.vmap(predict)(rates))
    cdf = stats.poisson.cdf(np.arange(80), rates).mean(0)
    for share in (0.1, 0.52, 0.9):
        assert mixture.quantile(share) == np.searchsorted(cdf, share)
    np.testing.assert_allclose(
        mixture.log_prob([8]), np.log(stats.poisson.pmf(8, rates).mean()), 1e-6
    )


@pytest.mark.slow
def test_other_methods_hold_their_own_parameters():
    gp = gpl.GP(gpl.RBF(), inference=gpl.SGPR(12))
    ranked = compare([gp, gpl.GP(gpl.RBF())], X, Y)
    assert ranked.parameters.tolist() == [4, 4]
    np.testing.assert_allclose(*ranked.loo, atol=0.1)
    sparse, exact = (uncertainty(result).std for result in ranked.fits)
    np.testing.assert_allclose(list(sparse.values()), list(exact.values()), rtol=0.1)
    assert set(log_density(gp, X, Y)[1]) == set(exact)
