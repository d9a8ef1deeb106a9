"""Coordinates in which points that a kernel correlates strongly are near one another."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Inputs, Scalar
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.categories import Categories, without_categories
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.coregion import Coregion
from gpjax_lite.model.kernels.nonstationary import Linear
from gpjax_lite.model.kernels.normal_form import Factor, fold
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.kernels.stationary import AbstractStationary
from gpjax_lite.model.kernels.warped import Warped, features_at
from gpjax_lite.parameters.module import per_column

_PROBE = 0.1  # the step, in standard deviations of a column, over which a kernel's fall is measured
_WIDEST = 32  # More coordinates than this, as from many categories, are projected at random.

_Part = tuple[Float[Array, "n q"], Scalar]  # coordinates, and the variance that goes with them


def coordinates(kernel: AbstractKernel, x: Inputs, sample: Inputs) -> Float[Array, "n q"]:
    """Those of `x`. `sample` holds some typical inputs, and must be the same in every call.

    A stationary kernel counts in its lengthscales, and a periodic one on its circle. The terms of a
    sum count in proportion to their standard deviations.
    """

    def factor(found: Factor) -> _Part:
        columns = np.array(found.columns or (0,))
        own, typical = x[:, columns], sample[:, columns]
        variance = found.kernel.evaluate_diagonal(typical).mean()
        return _plain(found.kernel, own, typical) if found.columns else own[:, :0], variance

    def add(parts: list[_Part]) -> _Part:
        total = sum(variance for _, variance in parts)
        shares = (z * jnp.sqrt(variance / jnp.where(total > 0, total, 1)) for z, variance in parts)
        return jnp.concatenate(list(shares), axis=1), jnp.asarray(total)

    def multiply(parts: list[_Part]) -> _Part:
        return jnp.concatenate([z for z, _ in parts], axis=1), jnp.stack(
            [v for _, v in parts]
        ).prod()

    found = fold(kernel, x.shape[1], factor, add, multiply)[0]
    return found if found.shape[1] else jnp.zeros_like(x[:, :1])


def _plain(kernel: AbstractKernel, x: Inputs, sample: Inputs) -> Array:
    match kernel:
        case AbstractStationary():
            lengthscale = per_column(kernel, "lengthscale", x)
            return _scaled(x, sample, 1 / lengthscale, kernel._categories)
        case Linear():
            variances = per_column(kernel, "variance", x) / kernel.evaluate_diagonal(sample).mean()
            return _scaled(x, sample, jnp.sqrt(jnp.nan_to_num(variances)), kernel._categories)
        case Periodic():
            return kernel.circle(x) / jnp.tile(per_column(kernel, "lengthscale", x), 2)[None]
        case Warped():
            return coordinates(kernel.kernel, *(features_at(kernel.warp, v) for v in (x, sample)))
        case Coregion():
            features = kernel.random_features(jax.random.key(0), 0, x)
            features /= jnp.linalg.norm(features, axis=1, keepdims=True)
            return matmul(features, _narrow_identity(features.shape[1]).astype(x.dtype))
    return (x - sample[:1]) * _slopes(kernel, sample)[None]


def _scaled(x: Inputs, sample: Inputs, weights: Array, categories: Categories) -> Array:
    """The weighted columns. In one of categories, any two levels are about that weight apart."""
    parts = [without_categories(x - sample[:1], categories) * weights[None]]
    for category in categories:
        codes = np.sort(category.codes).astype(x.dtype)
        table = _narrow_identity(len(codes) + 1).astype(x.dtype) / 2**0.5
        places = jnp.searchsorted(codes, jnp.rint(x[:, category.column]))
        parts.append(weights[category.column] * jnp.asarray(table)[places])
    return jnp.concatenate(parts, axis=1)


def _narrow_identity(size: int) -> np.ndarray:
    """Rows that are orthonormal, or nearly so if there are too many."""
    if size <= _WIDEST:
        return np.eye(size)
    return np.random.default_rng(0).choice([-1, 1], (size, _WIDEST)) / _WIDEST**0.5


def _slopes(kernel: AbstractKernel, sample: Inputs) -> Float[Array, " d"]:
    """For any kernel: how fast its correlation falls along each column."""
    steps, variance = _PROBE * sample.std(0), kernel.evaluate_diagonal(sample)

    def fall(step: Array) -> Scalar:
        moved = sample + step[None]
        cross = jax.vmap(kernel.evaluate)(sample, moved)
        return (variance + kernel.evaluate_diagonal(moved) - 2 * cross).sum() / variance.sum()

    slopes = jnp.sqrt(jax.vmap(fall)(jnp.diag(steps))) / steps
    return jnp.where(jnp.isfinite(slopes), slopes, 0)
