"""Regression on features whose moments are summed in chunks."""

import jax
import numpy as np

from gpjax_lite.linalg.low_rank import Moments, regress
from gpjax_lite.runtime.chunking import sum_rows


def test_streamed_regression_equals_the_dense_gaussian(rng):
    features, r, noise = rng.normal(size=(50, 4)), rng.normal(size=50) + 3, rng.uniform(1, 2, 50)
    seen = rng.uniform(size=50) < 0.8

    @jax.jit
    def streamed(*rows):
        moments = sum_rows(lambda _, rows, seen: Moments.of(*rows, seen), None, rows, seen, 16)
        return regress(moments, profile_mean=True)

    found = streamed(features, r, noise)
    features, r = features[seen], r[seen]
    inverse = np.linalg.inv(features @ features.T + np.diag(noise[seen]))
    shift = (inverse @ r).sum() / inverse.sum()
    np.testing.assert_allclose(found.intercept, shift)
    np.testing.assert_allclose(found.quadratic, (r - shift) @ inverse @ (r - shift))
    np.testing.assert_allclose(found.log_determinant, -np.linalg.slogdet(inverse)[1])
    np.testing.assert_allclose(found.weights.mean, features.T @ inverse @ (r - shift))
