"""Sizes that cannot fit are refused before any work."""

import jax
import numpy as np
import pytest

import gpjax_lite as gpl

GP = gpl.GP(gpl.RBF(3.0), gpl.ZeroMean(), gpl.Gaussian(0.1))


def test_a_size_beyond_memory_is_refused():
    x = np.zeros(3_000_000)
    with pytest.raises(MemoryError, match=r"inference=StateSpace.* or SGPR.* or KISS"):
        gpl.fit(gpl.GP(gpl.Matern32()), x, x)
    grid = np.indices((1000, 1000)).reshape(2, -1).T
    with pytest.raises(MemoryError, match=r"inference=Kronecker.* or SGPR.* or KISS"):
        gpl.fit(gpl.GP(gpl.RBF()), grid, grid[:, 0])
    with pytest.raises(MemoryError, match=r"inference=SGPR\(inducing\) or Iterative"):
        gpl.fit(gpl.GP(gpl.Linear()), grid, grid[:, 0])
    with pytest.raises(MemoryError, match="fewer points"):
        GP.sample(jax.random.key(0), x, 1)
