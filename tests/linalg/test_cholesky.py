"""Triangular factors."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpjax_lite.linalg.cholesky import cholesky, invert_lower


def test_a_large_factor_is_inverted_by_halves(rng):
    factor = np.tril(rng.normal(size=(801, 801))) / 40 + np.eye(801)
    assert_allclose(jax.jit(invert_lower)(factor), np.linalg.inv(factor), atol=1e-12)


@pytest.mark.parametrize("repeated", [None, 3, 140])
def test_a_matrix_is_factorised_by_halves_with_jitter_if_either_fails(
    repeated, rng, use_thresholds
):
    use_thresholds("cpu", cholesky_block=32, solve_block=16, symmetric_block=16)
    root = rng.normal(size=(150, 200)) / 14
    matrix = root @ root.T
    if repeated:
        root[repeated] = root[0]
        matrix = root @ root.T - 1e-9 * np.eye(150)
    factor, jitter = jax.jit(cholesky)(matrix, np.ones(1))
    assert (jitter > 0) == bool(repeated) and jitter < 1e-7
    assert not np.triu(factor, 1).any()
    assert_allclose(factor @ factor.T, matrix + jitter * np.eye(150), atol=1e-13)


def test_a_nan_is_not_retried():
    factor, jitter = cholesky(np.full((3, 3), np.nan), np.ones(1))
    assert np.isnan(factor[-1, -1]) and jitter == 0
