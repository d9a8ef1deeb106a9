"""What is particular to Vecchia. The contracts check it with every earlier row as a neighbour."""

import dataclasses
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.stats
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.linalg import neighbours

RNG = np.random.default_rng(0)
X, NEW = RNG.uniform(0, 1, (600, 2)) * [1, 1000], RNG.uniform(0, 1, (40, 2)) * [1, 1000]
X[50:60] = X[0]
STD = RNG.uniform(0, 0.1, 600)
Y = np.sin(9 * X[:, 0]) * np.cos(X[:, 1] / 900) + RNG.normal(0, 0.1, 600)
Y[::11] = np.nan
LENGTHS = np.array([0.3, 2000.0])
EXACT = gpl.GP(gpl.Matern32(LENGTHS), gpl.ConstantMean(0.2), gpl.Gaussian(0.01))


class Exponential(gpl.AbstractKernel):
    rates: jax.Array

    def evaluate(self, x1, x2):
        return jax.numpy.exp(-(self.rates * abs(x1 - x2)).sum())


def near(gp, *args, **options):
    return dataclasses.replace(gp, inference=gpl.Vecchia(*args, **options))


def dense_evidence(order, lengths, count):
    """Each row's density given its nearest earlier rows, which are found at the true lengths."""
    order = order[: np.isfinite(Y).sum()]
    x, residual, total = X[order], Y[order] - 0.2, 0
    r, distance = (np.linalg.norm((x[:, None] - x) / v, axis=-1) for v in (lengths, LENGTHS))
    matrix = (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r) + np.diag(0.01 + STD[order] ** 2)
    for i in range(len(x)):
        rows = np.argsort(distance[i, :i])[:count]
        weights = np.linalg.solve(matrix[np.ix_(rows, rows)], matrix[rows, i])
        std = (matrix[i, i] - weights @ matrix[rows, i]) ** 0.5
        total += scipy.stats.norm.logpdf(residual[i], weights @ residual[rows], std)
    return total


@pytest.mark.parametrize("rows", [90, 700])
def test_neighbours_match_a_search_of_all_pairs(rows, rng):
    points, new, count = rng.normal(size=(rows, 3)), rng.normal(size=(2, 9, 3)), rows - 20
    distance = np.linalg.norm(points[:, None] - points, axis=-1)
    found = np.asarray(neighbours.earlier(points, count, 7))
    for i in range(count):
        assert set(found[i]) - {-1} == set(np.argsort(distance[i, :i])[:7])
    found = jax.vmap(lambda new: neighbours.nearest(points, count, new, 7))(new)
    expected = np.linalg.norm(new[:, :, None] - points[:count], axis=-1).argsort()[..., :7]
    np.testing.assert_array_equal(found, expected)


def test_the_evidence_and_its_gradient_match_numpy(monkeypatch):
    monkeypatch.setitem(globals(), "X", X + RNG.normal(0, 1e-6, X.shape))  # No distances tie.
    gp = near(EXACT, 6)
    order = np.asarray(gp.condition(X, Y, STD).state.order)
    value, slope = jax.value_and_grad(gpl.GP.log_marginal_likelihood)(gp, X, Y, STD)
    assert_allclose(value, dense_evidence(order, LENGTHS, 6), rtol=1e-10)
    up, down = (dense_evidence(order, LENGTHS + [h, 0], 6) for h in (1e-6, -1e-6))
    assert_allclose(slope.kernel.lengthscale[0], (up - down) / 2e-6, rtol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        (EXACT.kernel, "f8"),
        pytest.param(EXACT.kernel, "f4", marks=pytest.mark.slow),
        pytest.param(Exponential([3.0, 5e-4]), "f8", marks=pytest.mark.slow),
        pytest.param(
            gpl.Periodic(period=0.1).on(0) * gpl.RBF(LENGTHS * 3), "f8", marks=pytest.mark.slow
        ),
    ],
)
def test_the_defaults_are_near_exact(kernel, dtype):
    gp = dataclasses.replace(EXACT, kernel=kernel)
    y = gp.sample(jax.random.key(0), X)[0] + np.random.default_rng(1).normal(0, np.hypot(STD, 0.1))
    data = [v.astype(dtype) for v in (X, y, STD)]
    found, exact = (m.condition(*data) for m in (near(gp), gp))
    band, expected = (p.predict_f(NEW * [0.2, 1], full_cov=True) for p in (found, exact))
    assert np.abs((band.mean - expected.mean) / expected.std).mean() < 0.25
    assert_allclose(*(b.covariance / np.outer(b.std, b.std) for b in (band, expected)), atol=0.15)
    assert_allclose(band.std, expected.std, rtol=0.1)
    assert_allclose(band.variance, found.predict_f(NEW * [0.2, 1]).variance, rtol=1e-3)
    assert band.mean.dtype == dtype


@pytest.mark.slow
def test_function_draws_and_a_saved_posterior_follow_the_predictions(path):
    table, new = (pd.DataFrame(v).assign(site=np.resize(list("ab"), len(v))) for v in (X, NEW))
    gp = near(gpl.GP(gpl.Matern32([*LENGTHS, 2.0]), likelihood=gpl.Gaussian(0.01)), 10)
    gpl.save(path, gp.condition(table, Y))
    posterior = gpl.load(path)
    band, draws = posterior.predict_f(new), posterior.sample_functions(jax.random.key(0), 500)(new)
    scaled = (draws - band.mean) / band.std
    assert abs(scaled.mean(0)).max() < 0.25 and abs(scaled.std() - 1) < 0.2


def field(rows, seed):
    """One column of five matters, so that neighbours in the columns' own scales are useless."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(size=(rows, 5))
    return x, 50 + np.sin(20 * x[:, 0]) + rng.normal(0, 0.1, rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options"), [(9000, {}), (1000, {"batch_size": 128, "max_steps": 400})]
)
def test_a_fit_finds_neighbours_in_its_own_lengthscales(rows, options):
    gp, (new, truth) = near(gpl.GP(gpl.Matern52()), 10), field(1000, seed=1)
    fit = gpl.fit(gp, *field(rows, seed=0), **options)
    band = fit.predict_y(new)
    assert gpl.metrics.rmse(band, truth) < 0.105
    assert_allclose(fit.model.likelihood.variance, 0.01, rtol=0.15)


@pytest.mark.slow
def test_a_batch_fits_as_fit_does():
    gp, (xs, ys) = near(gpl.GP(gpl.Matern52()), 10), zip(field(150, 0), field(140, 1), strict=True)
    fits, alone = gpl.fit_many(gp, xs, ys), gpl.fit(gp, xs[1], ys[1])
    assert_allclose(fits.predict_y(xs[0][:5]).mean[1], alone.predict_y(xs[0][:5]).mean, atol=0.01)


def test_exact_names_it_when_memory_runs_out():
    with pytest.raises(MemoryError, match=r"Vecchia\(\)"):
        EXACT.condition(RNG.uniform(size=(300_000, 2)), np.zeros(300_000))


@pytest.mark.slow
@pytest.mark.parametrize(("lengthscale", "suffice"), [(0.2, False), (4.0, True)])
def test_it_says_when_neighbours_cannot_serve_a_sum_over_different_columns(lengthscale, suffice):
    rng = np.random.default_rng(0)
    x = np.c_[rng.uniform(0, 10, 3100), rng.integers(0, 150, 3100)]
    kernel = gpl.Matern52(lengthscale, 1.0).on(0) + gpl.RBF(0.01, 1.0).on(1)
    exact = gpl.GP(kernel, likelihood=gpl.Gaussian(0.01))
    near, y = dataclasses.replace(exact, inference=gpl.Vecchia()), np.zeros(3000)
    with warnings.catch_warnings(record=True, action="always"):
        posteriors = [gp.condition(x[:3000], y) for gp in (near, exact)]
    found, least = (p.predict_y(x[3000:]).variance.mean() for p in posteriors)
    assert (found < 1.3 * least) == suffice
    assert posteriors[0].status == (gpl.Status.CONVERGED if suffice else gpl.Status.FEW_NEIGHBOURS)
