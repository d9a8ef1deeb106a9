"""Triangular factors."""

import jax
import numpy as np
from numpy.testing import assert_allclose

from gpjax_lite.linalg.cholesky import invert_lower


def test_a_large_factor_is_inverted_by_halves(rng):
    factor = np.tril(rng.normal(size=(801, 801))) / 40 + np.eye(801)
    assert_allclose(jax.jit(invert_lower)(factor), np.linalg.inv(factor), atol=1e-12)
