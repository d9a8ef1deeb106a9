"""Candidate periods from a Lomb-Scargle periodogram.

References:
    VanderPlas (2018), "Understanding the Lomb-Scargle periodogram".
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Number
from gpjax_lite.linalg.gaussian import ridge
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange

_PEAKS = 10
_OVERSAMPLING = 8  # grid points per 1 / span, the width of a peak
_SIDE = 48  # frequencies are scanned in blocks of _SIDE²
_MAX_FREQUENCIES = 2**22
_MAX_ROWS = 4096
_HARMONICS = 4  # that `without_period` removes


def period_range(scales: DataScales, limits: tuple[Number, ...], per_column: bool) -> SearchRange:
    """The strongest periods of each column, between `limits` or from two gaps to the span."""
    lower, upper = (jnp.asarray(limit, scales.span.dtype) for limit in limits)
    shortest = jnp.where(lower > 0, lower, jnp.minimum(2 * scales.gap, upper / 4))
    longest = jnp.where(upper < jnp.inf, upper, jnp.maximum(scales.span, 4 * shortest))
    shortest, longest, span = jnp.broadcast_arrays(shortest, longest, scales.span)
    data = scales.data
    rows = np.arange(len(data.y))
    if len(rows) > _MAX_ROWS:  # A random subset has no aliases; a regular one would.
        order = np.random.default_rng(0).permutation(rows)
        rows = jnp.asarray(order)[jnp.argsort(~data.observed[order], stable=True)[:_MAX_ROWS]]
    t = (data.x[rows] - scales.centre) / span
    y = data.residual(scales.y_centre)[rows] / jnp.sqrt(scales.y_variance)
    search = jax.vmap(_peaks, in_axes=(1, None, None, 0, 0), out_axes=1)
    t, y, lowest, highest = jax.lax.stop_gradient((t, y, span / longest, span / shortest))
    peaks = span / search(t, y, data.observed[rows], lowest, highest)
    # A sharp waveform can have more power in its second harmonic than in its first.
    choices = jnp.concatenate([peaks, jnp.minimum(2 * peaks[:2], longest)])
    step = jnp.minimum(peaks[0] / span / 4, 1)
    return SearchRange(peaks[0], peaks[0], shortest / 10, longest * 100, step, choices, per_column)


def strongest_periods(scales: DataScales, limits: tuple[Number, ...]) -> Float[Array, "peaks d"]:
    """The starting values of `period_range`, best first."""
    choices = period_range(scales, limits, per_column=True).choices
    assert choices is not None
    return choices


def without_period(scales: DataScales, period: Number) -> Float[Array, " n"]:
    """The targets less their cycle of this period, along each column in turn."""
    data, y = scales.data, scales.data.y
    centre, span = jax.lax.stop_gradient((scales.centre, scales.span))
    periods = jnp.broadcast_to(period, span.shape).astype(y.dtype)
    for t, length, extent in zip((data.x - centre[None]).T, periods, span, strict=True):
        angles = 2 * jnp.pi * jnp.outer(t / length, jnp.arange(1, _HARMONICS + 1, dtype=y.dtype))
        waves = jnp.hstack([jnp.cos(angles), jnp.sin(angles)])
        # Waves that grow along the column absorb a small error in the period.
        basis = data.masked(jnp.hstack([waves, waves[:, ::_HARMONICS] * (t / extent)[:, None]]))
        level = _detrend(t / extent, data.masked(y), data.observed.astype(y.dtype))
        y = y - basis @ ridge(basis, level, 1e-3 * data.count + 1e-3)
    return y


def _peaks(
    t: Float[Array, " n"],
    y: Float[Array, " n"],
    observed: Bool[Array, " n"],
    lowest: Float[Array, ""],
    highest: Float[Array, ""],
) -> Float[Array, " peaks"]:
    """The frequencies with the most power, for times that span 1."""
    weight = observed.astype(t.dtype)
    y = _detrend(t, y, weight)
    count = jnp.clip(jnp.ceil((highest - lowest) * _OVERSAMPLING), 2, _MAX_FREQUENCIES)
    spacing = (highest - lowest) / count
    stride = _SIDE**2 - 2  # Blocks overlap, so that each point has both its neighbours.

    def waves(frequency: Array) -> Array:
        return jnp.exp(2j * jnp.pi * frequency[..., None] * t)

    # exp(2πi (a + b) t) factorises, so the sums over a block are matrix products.
    fine, coarse = (waves(jnp.arange(_SIDE, dtype=t.dtype) * n * spacing) for n in (1, _SIDE))

    def scan_block(block: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
        index = (block * stride - 1 + jnp.arange(_SIDE**2)).astype(t.dtype)
        shifted = coarse * waves(lowest + index[0] * spacing)
        signal = ((shifted * y) @ fine.T).ravel()
        window = ((shifted**2 * weight) @ (fine**2).T).ravel() / jnp.maximum(weight.sum(), 1)
        # The sum of squares that the best sinusoid explains, up to a constant factor.
        power = jnp.abs(signal) ** 2 - jnp.real(signal**2 * window.conj())
        power = power / jnp.maximum(1 - jnp.abs(window) ** 2, 1e-3)
        power = jnp.where((index >= 0) & (index <= count), power, -1)
        is_peak = (power[1:-1] > power[:-2]) & (power[1:-1] >= power[2:])
        power = jnp.concatenate([best[0], jnp.where(is_peak, power[1:-1], -1)])
        top, where = jax.lax.top_k(power.astype(jnp.float32), _PEAKS)
        return top, jnp.concatenate([best[1], index[1:-1]])[where]

    nothing = jnp.zeros(_PEAKS, jnp.float32), jnp.linspace(0, count, _PEAKS, dtype=t.dtype)
    _, index = jax.lax.fori_loop(0, count.astype(int) // stride + 1, scan_block, nothing)
    return lowest + index * spacing


def _detrend(t: Array, y: Array, weight: Array) -> Array:
    """Remove a quadratic, whose power would otherwise bury a seasonal peak."""
    basis = jnp.stack([weight, weight * t, weight * t**2])
    return y - ridge(basis.T, y, 1e-4) @ basis
