"""The algebra under Iterative and KISS, against dense NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpjax_lite as gpl
from gpjax_lite.inference.matrix_free.grid import Lattice
from gpjax_lite.inference.matrix_free.iterative import tiled_product
from gpjax_lite.inference.matrix_free.preconditioners import Deflation
from gpjax_lite.linalg.operators import Dense


class Tilted(gpl.AbstractKernel):
    """Stationary, but not symmetric in each column alone."""

    def evaluate(self, x1, x2):
        return jnp.exp(-(((x1 - x2) ** 2).sum() + (x1 - x2).sum() ** 2) / 4)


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


@pytest.mark.parametrize("shape", [(7, 5), pytest.param((5, 4, 6), marks=pytest.mark.slow)])
def test_lattice_against_dense_matrices(shape, rng):
    x, kernel = rng.uniform(-1, 2, (30, len(shape))), Tilted()

    @jax.jit
    def compute(x):
        lattice = Lattice.around(x, shape)
        rows, identity = lattice.interpolation(x, jnp.ones(30)), jnp.eye(lattice.size)
        operators = rows, lattice.covariance(kernel), lattice.square(rows)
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
