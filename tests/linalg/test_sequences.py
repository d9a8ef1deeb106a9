"""Random signs and orders that do not depend on padding."""

import jax
import numpy as np

from gpjax_lite.linalg.sequences import shuffled, signs


def test_signs_are_independent_and_orders_ignore_padding():
    seed, wanted = np.uint32(0), np.arange(30_000) % 3 > 0
    z = np.asarray(jax.jit(signs, static_argnums=1)(wanted, 16, seed))
    assert not z[~wanted].any()
    z = np.hstack([z[wanted], np.roll(z[wanted], 1, axis=0), np.ones((20_000, 1))])
    np.testing.assert_allclose(z.T @ z / 20_000, np.eye(33), atol=4.5 / np.sqrt(20_000))
    order = jax.jit(shuffled)
    alone = np.flatnonzero(wanted)[order(np.ones(20_000, bool), seed)]
    np.testing.assert_array_equal(order(wanted, seed)[:20_000], alone)
