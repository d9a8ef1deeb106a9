"""Building blocks for random features: Φ(x) such that Φ Φᵀ is a Gram matrix on average."""

import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix
from gpjax_lite.linalg.fast_sine import sine
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import safe_sqrt
from gpjax_lite.model.kernels.spectra import SpectralSample, brownian_spectrum


def as_blocks(features: Matrix | Sequence[Matrix]) -> list[Matrix]:
    """What a kernel's `random_features` returned, as a list of blocks."""
    return list(features) if isinstance(features, list | tuple) else [features]


def fourier_features(sample: SpectralSample, x: Inputs) -> Matrix:
    """Random Fourier features (Rahimi and Recht). Phases are measured from the first row of `x`."""
    frequencies, variances = sample
    return _waves(matmul(x - x[:1], frequencies.T / (2 * math.pi)), variances)


def _waves(turns: Matrix, variances: Float[Array, " count"]) -> Matrix:
    """The cosines, then the sines."""
    waves = sine(turns[:, None] + jnp.array([0.25, 0], turns.dtype)[None, :, None])
    return (safe_sqrt(variances)[None, None] * waves).reshape(len(turns), -1)


def brownian_features(key: PRNGKeyArray, count: int, times: Float[Array, " n"]) -> Matrix:
    """Each wave less its value at time 0, written so that slow waves do not cancel."""
    key, sign_key = jax.random.split(key)
    frequencies, variances = brownian_spectrum(key, math.ceil(count / 2), times.dtype)
    half = jnp.outer(times, frequencies) / (4 * math.pi)
    waves = 2 * jnp.tile(sine(half), 2) * _waves(half, variances)
    # A few decades hold most of the variance. A rotation spreads it, as products need.
    signs = jax.random.rademacher(sign_key, (1, waves.shape[1]), waves.dtype)
    return jax.scipy.fft.dct(signs * waves, norm="ortho")


def multiply_features(key: PRNGKeyArray, count: int, factors: list[list[Matrix]]) -> list[Matrix]:
    """The features of a product of kernels, from the blocks of each."""
    keys = (jax.random.fold_in(key, 2**31 - i) for i in itertools.count(1))

    def times(left: list[Matrix], right: list[Matrix]) -> list[Matrix]:
        return [_pairs(next(keys), count, a, b) for a in left for b in right]

    return functools.reduce(times, factors)


def _pairs(key: PRNGKeyArray, count: int, a: Matrix, b: Matrix) -> Matrix:
    """Products of a column of each: all of them if they are few, or else an even sample."""
    narrow, wide = sorted((a, b), key=lambda block: block.shape[1])
    (n, few), many = narrow.shape, wide.shape[1]
    if few == 1 or few * many <= count:
        return (narrow[:, :, None] * wide[:, None, :]).reshape(n, few * many)
    repeats = max(count // many, 1)
    order, turn = jax.random.split(key)
    partners = jax.random.permutation(order, many * repeats) + jax.random.randint(turn, (), 0, few)
    return math.sqrt(few / repeats) * narrow[:, partners % few] * jnp.tile(wide, repeats)
