"""The moments and quantiles of an observation, from nothing but its log density.

Unless it is declared, the support is the first candidate on which the density sums to 1. Each is
an increasing image of a variable t, in which a grid of cells is laid around the density's peak.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Scalar
from gpjax_lite.linalg.rounding import positive_sqrt
from gpjax_lite.model.likelihoods.quadrature import invert, lowest_for_nan, normal_rule, peak

LogProb = Callable[[Scalar, Scalar], Scalar]
Kind = Int[Array, ""]

_CELLS = 256
_PROBES = (-2.0, 0.5, 2.0)  # latent values at which the candidates are tried


class _Support(enum.IntEnum):
    UNIT = 0  # between 0 and 1
    POSITIVE = 1
    REAL = 2
    COUNTS = 3
    LABELS = 4  # 0, 1, ..., for as long as probability is left
    SIGNS = 5  # -1 and 1
    UNKNOWN = 6


class _Cells(NamedTuple):
    edges: Float[Array, " cells+1"]  # in t
    y: Float[Array, " cells"]
    mass: Float[Array, " cells"]


def moments(
    log_prob: LogProb, support: str | None, mean: Scalar, variance: Scalar
) -> tuple[Scalar, Scalar]:
    """The mean and variance of y for a Gaussian f; NaN if the density is not normalised."""
    nodes, weights = (jnp.asarray(v, mean.dtype) for v in normal_rule(1))
    kind = _find_support(log_prob, support, mean.dtype)
    cells = _mixture(log_prob, kind, mean + positive_sqrt(variance) * nodes[:, 0], weights)
    origin = jax.lax.stop_gradient(cells.y.ravel()[cells.mass.argmax()])
    average = origin + (cells.mass * (cells.y - origin)).sum()
    return average, (cells.mass * (cells.y - average) ** 2).sum()


def quantile(
    log_prob: LogProb, support: str | None, probability: Scalar, mean: Scalar, variance: Scalar
) -> Scalar:
    """The value below which `probability` of y lies, for a Gaussian f."""
    nodes = jnp.linspace(-5, 5, 201, dtype=mean.dtype)
    kind = _find_support(log_prob, support, mean.dtype)
    f = mean + positive_sqrt(variance) * nodes
    cells = _mixture(log_prob, kind, f, jax.nn.softmax(-(nodes**2) / 2))
    below = jnp.cumulative_sum(cells.mass, axis=1, include_initial=True)

    def cdf(t: Scalar) -> Scalar:
        return jax.vmap(jnp.interp, (None, 0, 0))(t, cells.edges, below).sum()

    middle = cells.edges[len(nodes) // 2]
    t = invert(cdf, probability, middle[_CELLS // 2], middle[-1] - middle[0])
    return _to_y(kind, t)[0]


def _find_support(log_prob: LogProb, declared: str | None, dtype: np.dtype) -> Kind:
    names = [str(kind.name).lower() for kind in _Support][:-1]
    if declared in names:
        return jnp.asarray(names.index(declared))
    if isinstance(declared, str):
        raise ValueError(f"A likelihood's support is {declared!r}. Choose from {names}.")

    def total(kind: Kind, f: Scalar) -> Scalar:
        return _cells(log_prob, kind, f).mass.sum()

    kinds, probes = jnp.arange(_Support.UNKNOWN), jnp.array(_PROBES, dtype)
    totals = jax.vmap(jax.vmap(total, (0, None)), (None, 0))(kinds, probes)
    defined = (totals > 0).any(1, keepdims=True)  # A density may need, say, a positive f.
    fits = ((jnp.abs(totals - 1) < 0.01) | ~defined).all(0) & defined.any()
    return jnp.argmax(jnp.append(fits, True))


def _mixture(log_prob: LogProb, kind: Kind, f: Array, weights: Array) -> _Cells:
    """The cells for each latent value, with masses that sum to 1 over all."""
    cells = jax.vmap(lambda f: _cells(log_prob, kind, f))(f)
    totals = cells.mass.sum(1, keepdims=True)
    mass = weights[:, None] * cells.mass / jnp.where(totals > 0, totals, 1)
    return cells._replace(mass=jnp.where(kind < _Support.UNKNOWN, mass / mass.sum(), jnp.nan))


def _to_y(kind: Kind, t: Array) -> tuple[Array, Array]:
    """y, and the log of its slope where it is continuous."""
    odds = jnp.where(kind <= _Support.POSITIVE, t, 0)
    whole = jnp.maximum(jnp.round(t), 0)
    kinds = [kind == k for k in (_Support.UNIT, _Support.POSITIVE, _Support.REAL, _Support.SIGNS)]
    y = jnp.select(kinds, [jax.nn.sigmoid(odds), jnp.exp(odds), t, 2 * whole - 1], whole)
    return y, odds - jnp.where(kinds[0], 2 * jax.nn.softplus(odds), 0)


def _cells(log_prob: LogProb, kind: Kind, f: Scalar) -> _Cells:
    def log_density(t: Array) -> Array:
        y, log_slope = _to_y(kind, t)
        return lowest_for_nan(log_prob(y, f) + log_slope)

    edges, t, widths = jax.lax.stop_gradient(_grid(log_density, kind, f))
    mass = jax.lax.stop_gradient(widths * jnp.exp(jax.vmap(log_density)(t)))
    before = jnp.cumulative_sum(mass, include_initial=True)[:-1]
    live = (mass > 0) & ((kind < _Support.LABELS) | (before < 1 - 1e-5))
    live &= (kind > _Support.COUNTS) | jnp.isfinite(mass)
    t = jnp.where(live, t, t[jnp.argmax(live)])  # Keeps NaN out of derivatives.
    mass = jnp.where(live, widths * jnp.exp(jax.vmap(log_density)(t)), 0)
    return _Cells(edges, jnp.where(live, _to_y(kind, t)[0], 0), mass)


def _grid(log_density: Callable[[Array], Array], kind: Kind, f: Scalar) -> tuple[Array, ...]:
    """The edges, nodes and weights of cells that widen away from the density's peak."""
    dtype, origin = f.dtype, jnp.where(kind == _Support.REAL, f, 0)
    mode = origin + peak(lambda t: log_density(origin + t), 1e15, dtype)
    distances = (2.0 ** np.arange(-50, 50)).astype(dtype)
    near = jax.vmap(lambda d: jnp.minimum(log_density(mode + d), log_density(mode - d)))(distances)
    scale = jnp.where(near > log_density(mode) - 1, distances, distances[0]).max() / 2
    # The nodes are evenly spaced in u, where t = mode + scale * sinh(u).
    u, step = np.linspace(-9, 9, 2 * _CELLS + 1, dtype=dtype, retstep=True)
    edges, t = mode + scale * np.sinh(u[::2]), mode + scale * np.sinh(u[1::2])
    widths = scale * np.cosh(u[1::2]) * float(2 * step)

    whole = jnp.where(kind > _Support.COUNTS, np.arange(_CELLS + 1, dtype=dtype), jnp.ceil(edges))
    whole = jnp.maximum(whole, 0) - 0.5
    discrete = whole, (whole[1:] + whole[:-1]) / 2, jnp.diff(whole)
    pairs = zip(discrete, (edges, t, widths), strict=True)
    return tuple(jnp.where(kind >= _Support.COUNTS, *pair) for pair in pairs)
