"""Products that use symmetry or a triangle."""

import jax
import numpy as np

from gpjax_lite.linalg.products import lower_times, outer_sum


def test_products_by_blocks_equal_plain_ones(rng):
    lower, columns = np.tril(rng.normal(size=(803, 803))), rng.normal(size=(803, 5))
    np.testing.assert_allclose(jax.jit(outer_sum)(columns), columns @ columns.T, atol=1e-12)
    np.testing.assert_allclose(jax.jit(lower_times)(lower, columns), lower @ columns, atol=1e-11)
