import jax
import jax.numpy as jnp
import numpy as np
import pytest
from objectives import PROBLEMS, random_regret, regret
from scipy import integrate, stats

import gpjax_lite as gpl
from gpjax_lite import acquisition as acq
from gpjax_lite.acquisition.functions import log_improvement
from gpjax_lite.data.padding import padded_size

X = np.array([0.1, 0.9, 1.7, 2.0, 3.5, 4.4, 4.9])
Y = np.where(X == 2.0, np.nan, np.sin(2 * X) + 0.2 * X)
GRID = np.linspace(0, 5, 2001)
GP = gpl.GP(gpl.Matern52(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.01))


@pytest.fixture(scope="module")
def posterior():
    return GP.condition(X, Y)


def test_log_improvement_is_accurate_far_into_the_tail():
    z = np.array([30, 2, 0, -1, -3.999, -4, -4.001, -9, -40, -1e3, -1e8])

    def exact(z):  # ∫ u φ(u - z) du over u > 0, with φ(z) taken out below 0
        if z > 0:
            return np.log(stats.norm.pdf(z) + z * stats.norm.cdf(z))
        unit = 1 / max(-z, 1)
        area = integrate.quad(lambda v: v * np.exp(z * unit * v - (unit * v) ** 2 / 2), 0, np.inf)
        return stats.norm.logpdf(z) + np.log(area[0] * unit**2)

    expected = np.array([exact(value) for value in z])
    np.testing.assert_allclose(log_improvement(z), expected, rtol=1e-10)
    np.testing.assert_allclose(log_improvement(z.astype("f4")), expected, rtol=1e-5)
    slopes = jax.vmap(jax.grad(log_improvement))(z)
    np.testing.assert_allclose(slopes[:-2], np.exp(stats.norm.logcdf(z) - expected)[:-2], rtol=1e-8)
    np.testing.assert_allclose(slopes[-2:], -z[-2:], rtol=1e-5)


@pytest.mark.parametrize("minimize", [True, False])
def test_scores_match_their_formulas(posterior, minimize):
    sign, latent = -1 if minimize else 1, posterior.predict_f(GRID)
    best = (sign * posterior.predict_f(X).mean)[~np.isnan(Y)].max()
    for given, level in ((None, best), (sign * 0.3, 0.3)):
        z = (sign * latent.mean - level) / latent.std
        expected = latent.std * (stats.norm.pdf(z) + z * stats.norm.cdf(z))
        score = acq.log_expected_improvement(posterior, minimize=minimize, best=given)
        np.testing.assert_allclose(np.exp(score(GRID)), expected, rtol=1e-7)
    score = acq.upper_confidence_bound(posterior, minimize=minimize, deviations=3)
    np.testing.assert_allclose(score(GRID), sign * latent.mean + 3 * latent.std)
    draw = posterior.sample_functions(jax.random.key(1), 1)(GRID)[0]
    score = acq.thompson(posterior, jax.random.key(1), minimize=minimize)
    np.testing.assert_allclose(score(GRID), sign * draw, atol=1e-12)


def test_variance_reduction_is_what_an_observation_would_remove(posterior):
    reference, points = GRID[::100], GRID[::10]
    scores = acq.variance_reduction(posterior, reference)(points)
    before = posterior.predict_f(reference).variance.mean()
    for i in (0, 77, 200):
        after = GP.condition(np.append(X, points[i]), np.append(Y, 0.0)).predict_f(reference)
        np.testing.assert_allclose(scores[i], before - after.variance.mean(), rtol=1e-8)


def test_improvement_is_finite_at_noise_free_data():
    posterior = gpl.GP(GP.kernel, GP.mean, gpl.Gaussian(gpl.fixed(0.0))).condition(X, Y)
    score = acq.log_expected_improvement(posterior, minimize=True)
    assert np.isfinite(score(X)).all()
    assert np.isfinite(jax.grad(lambda x: score(x).sum())(X)).all()


@pytest.mark.parametrize("unit", [1e-8, 1.0, 1e8])
def test_maximize_beats_a_fine_grid_in_any_units(unit):
    kernel, noise = gpl.Matern52(1 / unit, unit**2), gpl.Gaussian(0.01 * unit**2)
    posterior = gpl.GP(kernel, GP.mean, noise).condition(X / unit, Y * unit)
    score = acq.upper_confidence_bound(posterior, minimize=True)
    found = acq.maximize(score, 0, 5 / unit, candidates=32)
    assert found.value >= score(GRID / unit).max() - 1e-9 * unit
    np.testing.assert_allclose(found.value, score(found.x[None])[0], rtol=1e-12)


def test_maximize_takes_any_function_and_stops_on_a_face():
    def score(x):
        inside = -((x[:, 0] - 1001.3) ** 2) - (x[:, 1] - 9) ** 2 + x[:, 2]
        return jnp.where(x[:, 0] < 1000.5, jnp.nan, inside)

    found = acq.maximize(score, [1000, 0.1, 7], [1002, 0.7, 7])
    np.testing.assert_allclose(found.x[0], 1001.3, atol=1e-4)
    assert found.x[1:].tolist() == [0.7, 7]


@pytest.mark.slow
def test_maximize_under_transforms_and_in_float32(posterior):
    def best(y):
        score = acq.log_expected_improvement(GP.condition(X.astype(y.dtype), y), minimize=True)
        return acq.maximize(score, 0, 5).x

    score = acq.log_expected_improvement(posterior, minimize=True)
    found = jax.jit(jax.vmap(best))(np.stack([Y, -Y]).astype("f4"))
    assert found.dtype == np.float32
    np.testing.assert_allclose(found[0], GRID[score(GRID).argmax()], atol=1e-2)


def test_bad_arguments(posterior):
    score = acq.upper_confidence_bound(posterior, minimize=True)
    for call, message in [
        (lambda: acq.thompson(posterior, None, minimize="max"), "minimize is 'max'"),
        (lambda: acq.log_expected_improvement(GP, minimize=True), "Pass fit.posterior"),
        (lambda: acq.log_expected_improvement(posterior, minimize=True, best=Y), "one finite"),
        (lambda: acq.variance_reduction(posterior, []), "reference is empty"),
        (lambda: acq.maximize(score, 5, 0), "the lower first"),
        (lambda: acq.maximize(score, 0, np.inf), "finite ends"),
        (lambda: acq.maximize(score, [0, 0], [1, 1]), "each of the 1 column"),
        (lambda: acq.maximize(jnp.sum, 0, 1), "one score for each row"),
        (lambda: acq.suggest(GP, X, Y, 0, 5, minimize=True, acquisition="ei"), "Choose from"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_padding_changes_nothing(posterior):
    sizes = np.array([padded_size(n) for n in range(4097)])
    assert (sizes >= np.arange(4097)).all() and (sizes[256:] <= 1.125 * np.arange(256, 4097)).all()
    assert np.unique(sizes)[:5].tolist() == [64, 128, 256, 288, 320]
    padded = GP.condition(*acq.pad(X, Y, 0.0))
    np.testing.assert_allclose(padded.log_marginal_likelihood, posterior.log_marginal_likelihood)


def test_suggest_starts_from_no_data():
    x, gp = np.zeros((0, 2)), gpl.GP(gpl.Matern52())
    for _ in range(2):
        point = acq.suggest(gp, x, np.ones(len(x)), [0, 10], [1, 11], minimize=True)
        x = np.vstack([x, point])
    assert (np.floor(x) == [0, 10]).all() and (x[0] != x[1]).all()


@pytest.mark.slow
def test_branin_beats_random_search_without_recompiling(caplog):
    regret("branin", evaluations=7)
    with jax.log_compiles():
        found = regret("branin", evaluations=35)
    assert [record for record in caplog.records if "ompil" in record.message] == []
    assert found < 0.02 and found < random_regret("branin", 35) / 20


@pytest.mark.slow
@pytest.mark.parametrize("acquisition", ["upper_confidence_bound", "thompson"])
def test_other_acquisitions_beat_random_search(acquisition):
    assert regret("branin", 40, acquisition=acquisition) < random_regret("branin", 40) / 5


@pytest.mark.slow
def test_hartmann_beats_random_search():
    assert regret("hartmann6", 64) < random_regret("hartmann6", 64) / 4


@pytest.mark.slow
def test_variance_reduction_fills_the_gap_of_a_table():
    pd = pytest.importorskip("pandas")
    x = pd.DataFrame({"a": np.r_[np.linspace(0, 3, 9), np.linspace(7, 10, 9)], "b": 1.0})
    gp, lower, upper = gpl.GP(gpl.Matern52().on("a")), {"b": 1, "a": 0}, {"a": 10, "b": 1}
    options = {"minimize": True, "acquisition": "variance_reduction", "y_std": 0.01}
    point = acq.suggest(gp, x, np.sin(x.a), lower, upper, **options)
    np.testing.assert_allclose(point, [[5, 1]], atol=0.2)


@pytest.mark.parametrize(
    ("name", "point"),
    [
        ("branin", [np.pi, 2.275]),
        ("hartmann6", [0.20169, 0.150011, 0.476874, 0.275332, 0.311652, 0.6573]),
    ],
)
def test_the_problems_have_their_published_minima(name, point):
    np.testing.assert_allclose(PROBLEMS[name].function(np.array(point)), PROBLEMS[name].least, 1e-5)
