"""Numerical checks of a kernel."""

import jax.numpy as jnp
import numpy as np
import pytest

import gpjax_lite as gpl

GRID = np.linspace(0, 3, 12)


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
