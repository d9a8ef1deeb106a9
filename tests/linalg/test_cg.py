"""Conjugate gradients and Lanczos quadrature, against dense NumPy."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pytest

from gpjax_lite.linalg.cg import AbstractSystem, conjugate_gradients, posterior_covariance
from gpjax_lite.linalg.operators import Diagonal

solve = eqx.filter_jit(conjugate_gradients)


class Matrix(AbstractSystem):
    matrix: np.ndarray
    tolerance: float = 1e-10
    max_iterations: np.ndarray = eqx.field(converter=np.asarray, default=500)

    @property
    def whitener(self):
        return Diagonal(jnp.ones(len(self.matrix)))

    def covariance_times(self, v):
        return self.matrix @ v


@pytest.fixture
def matrix(rng):
    basis = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    return basis * np.geomspace(0.05, 300, 40) @ basis.T


def test_solves_and_quadrature(matrix, rng):
    rhs = rng.normal(size=(40, 3)) * [1, 1e6, 0]
    solved = solve(Matrix(matrix), rhs, 1e-10)
    np.testing.assert_allclose(solved.solution, np.linalg.solve(matrix, rhs), rtol=1e-7)
    values, vectors = np.linalg.eigh(matrix)
    expected = np.log(values) @ (vectors.T @ rhs) ** 2
    np.testing.assert_allclose(solved.log_form, expected, rtol=1e-7)
    assert (
        solved.residual_over_tolerance.max()
        <= 1
        < solve(Matrix(matrix, 1e-10, 5), rhs, 1e-10).residual_over_tolerance.max()
    )


def test_a_good_guess_saves_iterations_and_a_bad_one_costs_few(matrix, rng):
    rhs, system = rng.normal(size=(40, 1)), Matrix(matrix)
    answer = np.linalg.solve(matrix, rhs)
    cold, warm, bad = (
        solve(system, rhs, 1e-8, guess=g) for g in (0 * rhs, -7 * answer, 1e9 * rhs[::-1])
    )
    assert warm.iterations == 1 and bad.iterations < 1.2 * cold.iterations
    for solved in (warm, bad):
        np.testing.assert_allclose(solved.solution, answer, atol=1e-6)


def test_an_unfinished_solve_is_never_overconfident(matrix, rng):
    cross = rng.normal(size=(40, 6))
    prior = cross.T @ np.linalg.solve(matrix, cross) + 1e-3 * np.eye(6)
    for iterations in (1, 3, 20, 500):
        left = eqx.filter_jit(posterior_covariance)(Matrix(matrix, 1e-6, iterations), cross, prior)
        assert np.linalg.eigvalsh(left).min() > 1e-3 - 1e-9
    np.testing.assert_allclose(np.diag(left), 1e-3, rtol=0.02)
