"""Weighted samples from the spectra of stationary kernels.

Data determine the low frequencies first, so a posterior's variance lies in the spectrum's far tail,
which plain Monte Carlo would miss. These are stratified importance samples, a quarter of which are
spread along the tail.
"""

__lazy_modules__ = ["scipy.special"]

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.linalg.sequences import additive_sequence

SpectralSample = tuple[Float[Array, " count *d"], Float[Array, " count"]]  # values and weights

_TAIL_SHARE = 0.25
_SPARSE = 0.2  # the share of the samples in the far tail, which holds a thousandth of the variance
_RAREST = 1e-14  # the probability beyond the last sample
_FASTEST = 1e5  # the highest frequency, in radians per lengthscale


def isotropic_spectrum(
    key: PRNGKeyArray,
    count: int,
    x: Inputs,
    smoothness: float | None = None,
    mixing: Callable[[PRNGKeyArray, int, DTypeLike], SpectralSample] | None = None,
) -> SpectralSample:
    """The spectrum of a Matérn kernel of unit lengthscale and variance, or else of an RBF.

    For a mixture over lengthscales, `mixing` samples the log of the inverse lengthscale.
    """
    key, mixing_key = jax.random.split(key)
    frequencies, weights = _isotropic(key, count, x, smoothness)
    if mixing is not None:
        key, order_key = jax.random.split(mixing_key)
        order = jax.random.permutation(order_key, count)
        log_scale, theirs = mixing(key, count, x.dtype)
        scale = jnp.exp(jnp.minimum(log_scale[order], math.log(_FASTEST)))
        frequencies, weights = frequencies * scale[:, None], weights * theirs[order]
    return frequencies, weights / weights.sum()


def brownian_spectrum(key: PRNGKeyArray, count: int, dtype: DTypeLike) -> SpectralSample:
    """The density 1 / (π ω²) of Brownian increments, over times from 1e-15 to 1e15."""
    reach = math.log(1e17)
    frequencies = jnp.exp(reach * (2 * _strata(key, count, dtype) - 1))
    return frequencies, 2 * reach / (count * math.pi * frequencies)


def _strata(key: PRNGKeyArray, count: int, dtype: DTypeLike) -> Float[Array, " count"]:
    """One number from each of `count` equal parts of (0, 1), the same in every dtype.

    One offset, mirrored from each part to the next, makes them a trapezoid rule. In the far tail,
    such evenly spaced frequencies would alias, so each has an offset of its own there.
    """
    offsets = jax.random.uniform(key, (count,), jnp.float32, -0.499, 0.499).astype(dtype)
    index = jnp.arange(count, dtype=dtype)
    offsets = jnp.where(index < _SPARSE * count, offsets, offsets[-1] * (1 - 2 * (index % 2)))
    return (index + 0.5 + offsets) / count


def _tail_sample(
    key: PRNGKeyArray,
    count: int,
    dtype: DTypeLike,
    rarest: float,
    quantile: Callable[[np.ndarray], np.ndarray],
) -> SpectralSample:
    """An importance sample that favours the tail. `quantile` is the inverse survival function."""
    above = np.union1d(np.geomspace(rarest, 1, 512), np.linspace(0, 1, 513)[1:])
    depth = -math.log(rarest)
    place = (1 - _TAIL_SHARE) * above + _TAIL_SHARE * (1 + np.log(above) / depth)
    weight = 1 / (1 - _TAIL_SHARE + _TAIL_SHARE / (depth * above))
    # Tables on an even grid need no search.
    grid, at = np.linspace(0, 1, 4097), _strata(key, count, dtype) * 4096
    tables = [np.interp(grid, place, column) for column in (quantile(above), weight)]
    values, weights = (
        jax.scipy.ndimage.map_coordinates(jnp.asarray(table, dtype), [at], order=1, mode="nearest")
        for table in tables
    )
    return values, weights


def _isotropic(
    key: PRNGKeyArray, count: int, x: Inputs, smoothness: float | None
) -> SpectralSample:
    """The spectrum of a unit Matérn kernel, or of an RBF."""
    d, (key, direction_key) = x.shape[1], jax.random.split(key)

    def radius(above: np.ndarray) -> np.ndarray:
        if smoothness is None:
            return np.sqrt(2 * scipy.special.gammainccinv(d / 2, above))
        return np.sqrt(
            2 * smoothness * (1 / scipy.special.betaincinv(smoothness, d / 2, above) - 1)
        )

    rarest = max(_RAREST, _FASTEST ** (-2 * (smoothness or math.inf)))
    radii, weights = _tail_sample(key, count, x.dtype, rarest, radius)
    return radii[:, None] * _directions(direction_key, count, d, x.dtype), weights


def _directions(key: PRNGKeyArray, count: int, d: int, dtype: DTypeLike) -> Float[Array, "count d"]:
    """Evenly spread unit vectors. A vector and its opposite give the same features."""
    if d == 1:
        return jnp.ones((count, 1), dtype)
    if d > 3:
        normals = jax.random.normal(key, (math.ceil(count / d), d, d), jnp.float32)
        return jnp.linalg.qr(normals.astype(dtype)).Q.mT.reshape(-1, d)[:count]
    lattice = additive_sequence(count, d - 1).T
    shares = (lattice.astype(dtype) + jax.random.uniform(key, (d - 1, 1), jnp.float32)) % 1
    angle = (d - 1) * math.pi * shares[0]
    plane = jnp.stack([jnp.cos(angle), jnp.sin(angle)], axis=1)
    if d == 2:
        return plane
    return jnp.column_stack([jnp.sqrt(1 - shares[1, :, None] ** 2) * plane, shares[1]])


def gamma_scales(alpha: Scalar, key: PRNGKeyArray, count: int, dtype: DTypeLike) -> SpectralSample:
    """The log of √g, where g ~ Gamma(α, rate α), by importance sampling from a logistic.

    The usual rejection sampler would not be smooth in α.
    """
    t = jax.scipy.special.logit(_strata(key, count, dtype))
    log_g = 0.7 * t / jnp.sqrt(alpha) - jax.nn.softplus(-t) / alpha
    slope = 0.7 / jnp.sqrt(alpha) + jax.nn.sigmoid(-t) / alpha
    density = alpha * (log_g - jnp.expm1(jnp.minimum(log_g, 50))) + jnp.log(slope)
    return log_g / 2, jax.nn.softmax(density - jax.scipy.stats.logistic.logpdf(t))


def stable_scales(power: Scalar, key: PRNGKeyArray, count: int, dtype: DTypeLike) -> SpectralSample:
    """The log of √(2s), where E exp(-s r²) = exp(-r^power): s is a positive stable variable."""
    index, (key, wait_key) = power / 2, jax.random.split(key)
    gap, weights = _tail_sample(key, count, dtype, 1e-8, lambda above: np.pi * above)
    gap = jnp.minimum(gap, math.pi - 1e-4)
    wait = jax.random.exponential(wait_key, (count,), jnp.float32).astype(dtype) + 1e-8
    rest = (1 - index) * (math.pi - gap)
    log_s = jnp.log(jnp.sin(gap + rest)) - jnp.log(jnp.sin(gap)) / index
    log_s += (1 - index) / index * jnp.log(jnp.maximum(jnp.sin(rest), 1e-12) / wait)
    return (log_s + math.log(2)) / 2, weights
