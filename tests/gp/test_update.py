"""Adding rows to a posterior."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(12, 2)), RNG.normal(size=(5, 2))
STD = RNG.uniform(0.1, 0.5, 12)
Y = np.where(np.isin(np.arange(12), [2, 10]), np.nan, 100 + np.sin(X.sum(1)))
SEEN = ~np.isnan(Y)


def model(lengthscale=0.9):
    """Every kind of noise at once."""
    noise = gpl.Gaussian(0.05, kernel=gpl.Matern12(0.5, 0.1))
    return gpl.GP(gpl.RBF(lengthscale, 1.3) + gpl.White(0.02), gpl.ConstantMean(99.0), noise)


def assert_same(found, expected, tolerance=1e-9):
    for a, b in zip(*(jax.tree.leaves((p.data, p.state)) for p in (found, expected)), strict=True):
        assert_allclose(a, b, atol=tolerance)


@pytest.fixture(scope="module")
def whole():
    return model().condition(X, Y, STD)


@pytest.fixture(scope="module")
def first():
    return model().condition(X[:9], Y[:9], STD[:9])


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
