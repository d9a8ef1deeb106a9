import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.linalg.cholesky import invert_lower

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(12, 2)), RNG.normal(size=(5, 2))
STD = RNG.uniform(0.1, 0.5, 12)
Y = np.where(np.isin(np.arange(12), [2, 10]), np.nan, 100 + np.sin(X.sum(1)))
SEEN = ~np.isnan(Y)


def model(lengthscale=0.9):
    """Every kind of noise at once."""
    noise = gpl.Gaussian(0.05, kernel=gpl.Matern12(0.5, 0.1))
    return gpl.GP(gpl.RBF(lengthscale, 1.3) + gpl.White(0.02), gpl.ConstantMean(99.0), noise)


def covariance(lengthscale=0.9):
    r = np.linalg.norm(X[:, None] - X, axis=-1)
    smooth = 1.3 * jnp.exp(-((r / lengthscale) ** 2) / 2) + 0.1 * np.exp(-r / 0.5)
    return smooth + np.diag(0.07 + STD**2)


def held_out(lengthscale=0.9):
    k, moments = covariance(lengthscale), []
    for i in range(12):
        rest = np.flatnonzero(SEEN & (np.arange(12) != i))
        weights = jnp.linalg.solve(k[np.ix_(rest, rest)], k[rest, i])
        moments.append((99 + weights @ (Y[rest] - 99), k[i, i] - weights @ k[rest, i]))
    return jnp.array(moments).T


def assert_same(found, expected, tolerance=1e-9):
    for a, b in zip(*(jax.tree.leaves((p.data, p.state)) for p in (found, expected)), strict=True):
        assert_allclose(a, b, atol=tolerance)


@pytest.fixture(scope="module")
def whole():
    return model().condition(X, Y, STD)


@pytest.fixture(scope="module")
def first():
    return model().condition(X[:9], Y[:9], STD[:9])


def test_loo_equals_conditioning_without_each_row(whole):
    loo = whole.loo()
    assert_allclose([loo.mean, loo.variance], held_out(), rtol=1e-10)


def loo_score(lengthscale):
    loo = model(lengthscale).condition(X, Y, STD).loo()
    return loo.log_prob(np.nan_to_num(Y))[SEEN].sum()


def plain_loo_score(lengthscale):
    mean, variance = held_out(lengthscale)[:, SEEN]
    return jax.scipy.stats.norm.logpdf(Y[SEEN], mean, variance**0.5).sum()


def test_loo_gradient_matches_finite_differences():
    expected = (plain_loo_score(0.9 + 1e-6) - plain_loo_score(0.9 - 1e-6)) / 2e-6
    assert_allclose(jax.jit(jax.grad(loo_score))(0.9), expected, rtol=1e-6)


@pytest.mark.slow
def test_loo_has_second_derivatives():
    values = [plain_loo_score(0.9 + step) for step in (-1e-4, 0, 1e-4)]
    assert_allclose(jax.jit(jax.hessian(loo_score))(0.9), np.diff(values, 2)[0] / 1e-8, rtol=1e-4)


@pytest.mark.slow
def test_fitting_by_loo_beats_the_evidence_optimum_at_loo(rng):
    x = np.sort(rng.uniform(0, 10, 40))
    y = np.sign(np.sin(x)) + 0.2 * rng.normal(size=40)
    y[5] = np.nan
    fits = [gpl.fit(gpl.GP(gpl.RBF()), x, y, objective=o) for o in ("loo", "marginal_likelihood")]
    by_loo, by_evidence = (np.nansum(fit.posterior.loo().log_prob(y)) for fit in fits)
    assert by_loo > by_evidence


def test_a_large_factor_is_inverted_by_halves(rng):
    factor = np.tril(rng.normal(size=(801, 801))) / 40 + np.eye(801)
    assert_allclose(jax.jit(invert_lower)(factor), np.linalg.inv(factor), atol=1e-12)


def test_update_equals_conditioning_on_everything(first, whole):
    assert_same(first.update(X[9:], Y[9:], STD[9:]), whole)


def test_update_does_not_refactor(first, monkeypatch):
    monkeypatch.setattr(gpl.GP, "condition", None)
    assert first.update(X[9:], Y[9:], STD[9:]).data.count == 10


def test_update_has_derivatives(first, whole):
    slope = jax.grad(lambda y: first.update(X[9:], y, STD[9:]).log_marginal_likelihood)(Y[9:])
    assert_allclose(slope, -whole.state.weights[9:], atol=1e-10)


def test_update_in_place_runs_in_a_scan(whole):
    order = np.argsort(~SEEN, stable=True)
    empty = model().condition(np.zeros_like(X), np.full(12, np.nan), 0.0)

    def step(posterior, row):
        return posterior.update(*(v[None] for v in row), in_place=True), None

    posterior, _ = jax.lax.scan(step, empty, (X[order][:10], Y[order][:10], STD[order][:10]))
    assert_allclose(posterior.log_marginal_likelihood, whole.log_marginal_likelihood)
    assert_allclose(posterior.state.weights, whole.state.weights[order], atol=1e-10)
    with pytest.raises(ValueError, match="room for 2"):
        posterior.update(X[:3], Y[:3], 0.0, in_place=True)


def test_update_from_and_with_nothing(whole):
    assert whole.update(np.zeros((0, 2)), [], 0.0) is whole
    assert_same(model().condition(np.zeros((0, 2)), []).update(X, Y, STD), whole)


def test_rows_without_y_std_count_as_zero():
    gp, x = gpl.GP(gpl.RBF()), np.arange(4.0)
    updated = gp.condition(x[:3], x[:3]).update(3.0, 3.0, 0.5)
    assert_same(updated, gp.condition(x, x, [0, 0, 0, 0.5]))


@pytest.mark.parametrize("transform", [lambda f: f, pytest.param(jax.jit, marks=pytest.mark.slow)])
def test_noise_free_repeats_get_jitter(transform):
    gp, x = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(0.0)), np.array([0.0, 1.0, 2.0])
    update = transform(lambda posterior: posterior.update(0.0, 0.0))
    once = update(gp.condition(x, np.sin(x)))
    assert once.jitter > 0
    twice = update(once)
    assert twice.jitter == once.jitter
    assert_allclose(twice.predict_f(x).mean, np.sin(x), atol=1e-6)


def test_update_keeps_float32():
    x = X.astype("f4")
    posterior = gpl.GP(gpl.RBF()).condition(x[:9], x[:9, 0]).update(X[9:], X[9:, 0])
    assert posterior.state.factor.dtype == posterior.data.y.dtype == np.float32


def test_update_matches_columns_by_name(whole):
    table = pd.DataFrame(X, columns=["a", "b"])
    posterior = model().condition(table[:9], Y[:9], STD[:9])
    posterior = posterior.update(table[9:][["b", "a"]].assign(note="text"), Y[9:], STD[9:])
    assert posterior.data.columns == ("a", "b")
    assert_same(posterior, whole)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ((X[9:], Y[9:]), "trained with y_std"),
        ((X[9:], Y[8:], 0.0), "y has shape"),
        ((X[9:, :1], Y[9:], 0.0), "x has shape"),
        ((X[9:], [1, np.inf, 2], 0.0), "y has inf"),
    ],
)
def test_update_refuses_bad_rows(first, rows, message):
    with pytest.raises(ValueError, match=message):
        first.update(*rows)
