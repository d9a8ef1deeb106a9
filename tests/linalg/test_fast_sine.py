"""The polynomial sine."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpjax_lite.linalg.fast_sine import sine


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_sine_is_accurate_to_rounding(dtype):
    turns, eps = (np.arange(-4096, 4096) / 1024).astype(dtype), np.finfo(dtype).eps
    angle = 2 * np.pi * ((turns.astype(float) + 0.5) % 1 - 0.5)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(sine)))(turns)
    assert_allclose([value, slope / (2 * np.pi)], [np.sin(angle), np.cos(angle)], atol=4 * eps)
