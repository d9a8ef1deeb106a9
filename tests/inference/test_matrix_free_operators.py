"""The algebra under Iterative and KISS, against dense NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg

import gpjax_lite as gpl
from gpjax_lite.inference.matrix_free.grid import Lattice
from gpjax_lite.inference.matrix_free.iterative import tiled_product
from gpjax_lite.inference.matrix_free.preconditioners import Deflation
from gpjax_lite.linalg.cg import AbstractSystem, conjugate_gradients, posterior_covariance
from gpjax_lite.linalg.operators import Dense, Diagonal
from gpjax_lite.linalg.sequences import shuffled, signs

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


class Tilted(gpl.AbstractKernel):
    """Stationary, but not symmetric in each column alone."""

    def evaluate(self, x1, x2):
        return jnp.exp(-(((x1 - x2) ** 2).sum() + (x1 - x2).sum() ** 2) / 4)


@pytest.fixture
def matrix(rng):
    basis = np.linalg.qr(rng.normal(size=(40, 40)))[0]
    return basis * np.geomspace(0.05, 300, 40) @ basis.T


def test_solves_and_quadrature(matrix, rng):
    rhs = rng.normal(size=(40, 3)) * [1, 1e6, 0]
    solved = solve(Matrix(matrix), rhs, 1e-10)
    np.testing.assert_allclose(solved.solution, np.linalg.solve(matrix, rhs), rtol=1e-7)
    expected = np.diag(rhs.T @ scipy.linalg.logm(matrix) @ rhs)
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


def test_deflation_whitens(rng):
    basis = rng.normal(size=(12, 4)) * [1e3, 10, 1, 0]
    deflation = jax.jit(Deflation.of)(Dense(basis), basis.T @ basis)
    covariance, root = np.eye(12) + basis @ basis.T, jax.jit(Deflation.times)(deflation, np.eye(12))
    np.testing.assert_allclose(root @ covariance @ root.T, np.eye(12), atol=1e-7)
    np.testing.assert_allclose(deflation.log_determinant, np.linalg.slogdet(covariance)[1])


@pytest.mark.parametrize("n", [1, 515, 770])
def test_tiles_cover_the_matrix_once(n, rng):
    x, v = rng.normal(size=(n, 1)), rng.normal(size=(n, 2))
    product = jax.jit(tiled_product)(gpl.RBF(), x, v)
    np.testing.assert_allclose(product, np.exp(-((x - x.T) ** 2) / 2) @ v, atol=1e-11)


def test_signs_are_independent_and_orders_ignore_padding():
    seed, wanted = np.uint32(0), np.arange(30_000) % 3 > 0
    z = np.asarray(jax.jit(signs, static_argnums=1)(wanted, 16, seed))
    assert not z[~wanted].any()
    z = np.hstack([z[wanted], np.roll(z[wanted], 1, axis=0), np.ones((20_000, 1))])
    np.testing.assert_allclose(z.T @ z / 20_000, np.eye(33), atol=4.5 / np.sqrt(20_000))
    order = jax.jit(shuffled)
    alone = np.flatnonzero(wanted)[order(np.ones(20_000, bool), seed)]
    np.testing.assert_array_equal(order(wanted, seed)[:20_000], alone)


@pytest.mark.parametrize("shape", [(7, 5), pytest.param((5, 4, 6), marks=pytest.mark.slow)])
def test_lattice_against_dense_matrices(shape, rng):
    x, kernel = rng.uniform(-1, 2, (30, len(shape))), Tilted()

    @jax.jit
    def compute(x):
        lattice = Lattice.around(x, shape)
        rows, identity = lattice.interpolation(x, jnp.ones(30)), jnp.eye(lattice.size)
        operators = rows, lattice.circulant(kernel), lattice.square(rows)
        priors = (
            lattice.cross(kernel, x),
            lattice.evaluate_matrix(kernel, x),
            lattice.evaluate_diagonal(kernel, x),
        )
        nodes = lattice.nodes + (lattice.origin - lattice.step)[None]
        return nodes, *(operator.times(identity) for operator in operators), *priors

    nodes, w, on_grid, square, cross, gram, variances = map(np.asarray, compute(x))
    lags = nodes[:, None] - nodes
    expected = np.exp(-((lags**2).sum(-1) + lags.sum(-1) ** 2) / 4)
    np.testing.assert_allclose(w @ (nodes**3).prod(1), (x**3).prod(1), atol=1e-10)
    np.testing.assert_allclose(on_grid, expected, atol=1e-12)
    np.testing.assert_allclose(square, w.T @ w, atol=1e-12)
    np.testing.assert_allclose(cross, expected @ w.T, atol=1e-12)
    np.testing.assert_allclose(gram, w @ expected @ w.T, atol=1e-12)
    np.testing.assert_allclose(variances, np.diag(gram), atol=1e-12)
