"""What used to lead a search to a wrong optimum, while it reported success."""

import equinox as eqx
import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl

slow = pytest.mark.slow


def test_rows_with_huge_error_bars_change_nothing(rng):
    x, new = rng.uniform(0, 10, 60), np.linspace(0, 10, 20)
    y, std = np.sin(x) + rng.normal(0, 0.1, 60), np.full(60, 0.05)
    for count, size in (1, 1e9), (1, 1e155), (5, 9999.0), (30, 1e6):
        bad, gp = np.arange(60) < count, gpl.GP(gpl.Matern52())
        found = gpl.fit(gp, x, np.where(bad, -size, y), y_std=np.where(bad, size, std))
        expected = gpl.fit(gp, x, np.where(bad, np.nan, y), y_std=std)
        assert_allclose(found.predict_f(new).mean, expected.predict_f(new).mean, atol=2e-3)
        assert_allclose(found.predict_f(new).std, expected.predict_f(new).std, rtol=0.03)


@slow
@pytest.mark.parametrize("sizes", [(3, 2), (6, 0.7)])
def test_like_terms_find_different_periods(sizes, rng):
    x = np.linspace(0, 4, 200)
    y = sum(a * np.sin(2 * np.pi * x / p) for a, p in zip(sizes, (0.13, 0.9), strict=True))
    fit = gpl.fit(gpl.GP(gpl.Periodic() + gpl.Periodic()), x, y + rng.normal(0, 0.3, 200))
    assert_allclose(sorted(term.period for term in fit.model.kernel.terms), [0.13, 0.9], rtol=0.02)


def test_like_terms_start_apart(rng):
    x = rng.uniform(0, 10, 40)
    first, second = gpl.init(gpl.GP(gpl.RBF() + gpl.RBF()), x, np.sin(x)).kernel.terms
    assert abs(np.log(first.lengthscale / second.lengthscale)) > 0.1


class Offsets(gpl.AbstractMean):
    value: jax.Array

    def __call__(self, x):
        return self.value[x[1].astype(int)]


class Decay(gpl.AbstractMean):
    size: float
    time: float

    def __call__(self, x):
        return self.size * jax.numpy.exp(-x[0] / self.time)


@slow
def test_a_nonlinear_mean_is_found_from_far_away(rng):
    x = np.linspace(0, 6, 24)
    y = np.exp(-x / 2) + rng.normal(0, 0.002, 24)
    for size in 1e-3, 500, 5e4:
        mean = gpl.fit(gpl.GP(gpl.RBF(), Decay(1.0, 1.0)), x, size * y).model.mean
        assert_allclose([mean.size / size, mean.time], [1, 2], rtol=0.02)


class PlainOffsets(eqx.Module):
    value: jax.Array
    __call__ = Offsets.__call__


@pytest.mark.parametrize("kind", [Offsets, pytest.param(PlainOffsets, marks=slow)])
def test_a_mean_is_found_from_far_away_in_any_units(kind, rng):
    x, offsets = np.c_[rng.uniform(0, 300, 60), np.arange(60) % 2], np.array([-31_250, -31_020])
    y = 8 * np.sin(x[:, 0] / 9) + rng.normal(size=60) + offsets[np.arange(60) % 2]
    for unit in 1, 1e-6, 1e6:
        fit = gpl.fit(gpl.GP(gpl.Matern32().on(0), kind(np.zeros(2))), x, unit * y, restarts=0)
        assert_allclose(fit.model.mean.value / unit, offsets, atol=3)


@slow
@pytest.mark.parametrize(
    "method", [gpl.Laplace(), gpl.SVGP(gpl.fixed(40))], ids=["Laplace", "SVGP"]
)
def test_student_t_outputs_have_their_own_units(method, rng, path):
    t, output, noise = rng.uniform(0, 6, 60), np.arange(60) % 2, rng.normal(0, 0.1, 60)
    noise[[4, 31]] += 3
    kernel, new = gpl.Matern52().on(0) * gpl.Coregion(2).on(1), np.linspace(0.3, 5.7, 20)
    gp, units = gpl.GP(kernel, likelihood=gpl.StudentT(), inference=method), np.array([1, 1000])
    gpl.save(path, gpl.fit(gp, np.c_[t, output], units[output] * (np.sin(t) + noise)))
    band = gpl.load(path).predict_y(gpl.output_rows(new, 2))
    lower, mean, upper = (
        np.reshape(v, (20, 2)) / units for v in (band.quantile(0.1), band.mean, band.quantile(0.9))
    )
    assert np.sqrt(np.mean((mean - np.sin(new)[:, None]) ** 2, 0)).max() < 0.08
    assert (upper - lower).min() > 0.15 and (upper - lower).max() < 0.8


@pytest.mark.parametrize("columns", [1, pytest.param(2, marks=slow)])
def test_far_points_leave_the_grid_fine(columns, rng):
    x = rng.uniform(0, 6, (100, columns))
    x[:4, 0] = 5000, 5000.5, 5000, -1e7
    y, new = np.sin(x.sum(1)) + rng.normal(0, 0.1, 100), x[:10] + 0.2
    found, expected = (
        gpl.GP(gpl.RBF(1.0), likelihood=gpl.Gaussian(0.01), inference=method).condition(x, y)
        for method in (gpl.KISS(40), gpl.Exact())
    )
    assert_allclose(found.predict_f(new).mean, expected.predict_f(new).mean, atol=2e-3)
    assert_allclose(found.predict_f(new).std, expected.predict_f(new).std, atol=2e-3)


@slow
def test_a_sharp_pattern_gets_more_harmonics(rng):
    x = rng.uniform(0, 8, 300)
    y = np.exp(-2 * np.sin(np.pi * x) ** 2 / 0.07**2) + rng.normal(0, 0.02, 300)
    found, expected = (
        gpl.fit(gpl.GP(gpl.Periodic(period=gpl.fixed(1.0)), inference=method), x, y)
        for method in (gpl.StateSpace(), gpl.Exact())
    )
    assert found.converged and expected.model.kernel.lengthscale < 0.15
    assert_allclose(found.model.kernel.lengthscale, expected.model.kernel.lengthscale, rtol=0.01)
