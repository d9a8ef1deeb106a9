"""Building blocks for random features: Φ(x) such that Φ Φᵀ is a Gram matrix on average."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix
from gpjax_lite.linalg.fast_sine import sine
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import safe_sqrt
from gpjax_lite.model.kernels.spectra import SpectralSample, brownian_spectrum


def as_blocks(features: Matrix | list[Matrix]) -> list[Matrix]:
    """What a kernel's `random_features` returned, as a list of blocks."""
    return list(features) if isinstance(features, list | tuple) else [features]


def fourier_features(sample: SpectralSample, x: Inputs) -> Matrix:
    """Random Fourier features (Rahimi and Recht). Phases are measured from the first row of `x`."""
    frequencies, variances = sample
    return _sinusoids(matmul(x - x[:1], frequencies.T / (2 * math.pi)), variances)


def _sinusoids(turns: Matrix, variances: Float[Array, " count"]) -> Matrix:
    """The cosine features and then the sine features, for phases in units of 2π."""
    waves = sine(turns[:, None] + jnp.array([0.25, 0], turns.dtype)[None, :, None])
    return (safe_sqrt(variances)[None, None] * waves).reshape(len(turns), -1)


def brownian_features(key: PRNGKeyArray, count: int, times: Float[Array, " n"]) -> Matrix:
    """Fourier features less their values at time 0, as products that avoid cancellation."""
    key, sign_key = jax.random.split(key)
    frequencies, variances = brownian_spectrum(key, math.ceil(count / 2), times.dtype)
    half = jnp.outer(times, frequencies) / (4 * math.pi)
    waves = 2 * jnp.tile(sine(half), 2) * _sinusoids(half, variances)
    # A few frequencies hold most of the variance. Products of kernels need it spread evenly over
    # the features, which a random rotation achieves.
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
    order_key, shift_key = jax.random.split(key)
    shift = jax.random.randint(shift_key, (), 0, few)
    partners = jax.random.permutation(order_key, many * repeats) + shift
    return math.sqrt(few / repeats) * narrow[:, partners % few] * jnp.tile(wide, repeats)
