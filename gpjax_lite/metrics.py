"""Scores of a prediction against held-out targets.

Each is a mean over the points at which `y` is not NaN; there is one for each dataset of a batch,
or for each of several outputs.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import UserArray
from gpjax_lite.model.distributions import AbstractPrediction, Normal, read_values

Score = Float[Array, "*batch"]

_LEVELS = 128  # quantiles in the CRPS of a prediction that is not Gaussian


def rmse(prediction: AbstractPrediction, y: UserArray) -> Score:
    """The root mean squared error of the predictive mean. Lower is better.

    Args:
        prediction: What `predict_y` or `loo` returns.
        y: The true targets, of shape `(m,)`, `(datasets, m)` for a batch, or `(m, p)` for several
            outputs. NaN entries are skipped.

    Returns:
        The error in the units of y: one number, or one for each dataset or output.

    Raises:
        TypeError: If `prediction` is not a predictive distribution.
        ValueError: If `y` has another shape, or the likelihood is `Categorical`.

    Examples:
        >>> import numpy as np, gpjax_lite as gpl
        >>> prediction = gpl.Normal(np.zeros(3), np.ones(3))
        >>> print(gpl.metrics.rmse(prediction, [1.0, -7.0, np.nan]).round(2))
        5.0
    """
    y, known = _read(prediction, y)
    return jnp.sqrt(_average((y - prediction.mean) ** 2, known, prediction))


def log_predictive_density(prediction: AbstractPrediction, y: UserArray) -> Score:
    """The mean log density, or log probability, of `y`. Higher is better.

    Args:
        prediction: What `predict_y` or `loo` returns.
        y: The true targets, of shape `(m,)`, `(datasets, m)` for a batch, or `(m, p)` for several
            outputs. NaN entries are skipped.

    Returns:
        The mean over the points, in nats: one number, or one for each dataset or output.

    Raises:
        TypeError: If `prediction` is not a predictive distribution.
        ValueError: If `y` has another shape, or lies outside the likelihood's support.
    """
    y, known = _read(prediction, y, classes=True)
    return _average(prediction.log_prob(y), known, prediction)


def crps(prediction: AbstractPrediction, y: UserArray) -> Score:
    """The continuous ranked probability score, in the units of `y`. Lower is better.

    It has a closed form for a `Normal`. For any other prediction it is a quadrature over 128
    quantiles.

    Args:
        prediction: What `predict_y` or `loo` returns.
        y: The true targets, of shape `(m,)`, `(datasets, m)` for a batch, or `(m, p)` for several
            outputs. NaN entries are skipped.

    Returns:
        The mean over the points: one number, or one for each dataset or output.

    Raises:
        TypeError: If `prediction` is not a predictive distribution.
        ValueError: If `y` has another shape, or the likelihood is `Categorical`.

    References:
        Gneiting and Raftery (2007), "Strictly proper scoring rules, prediction, and estimation".

    Examples:
        >>> import numpy as np, gpjax_lite as gpl
        >>> prediction = gpl.Normal(np.zeros(2), np.ones(2))
        >>> print(f"{gpl.metrics.crps(prediction, [0.0, 1.0]):.3f}")
        0.418
    """
    y, known = _read(prediction, y)
    if isinstance(prediction, Normal):
        error, std = y - prediction.mean, prediction.std
        z, normal = error / jnp.where(std > 0, std, 1), jax.scipy.stats.norm
        score = z * (2 * normal.cdf(z) - 1) + 2 * normal.pdf(z) - 1 / math.sqrt(math.pi)
        return _average(jnp.where(std > 0, std * score, jnp.abs(error)), known, prediction)

    def pinball(level: Array) -> Array:
        error = y - prediction.quantile(level)
        return _average(jnp.maximum(level * error, (level - 1) * error), known, prediction)

    # Twice the pinball loss, integrated over levels that crowd towards the tails.
    angles = ((np.arange(_LEVELS) + 0.5) * math.pi / _LEVELS).astype(y.dtype)
    losses = jax.lax.map(pinball, jnp.sin(angles / 2) ** 2)
    return 2 * jnp.average(losses, axis=0, weights=jnp.sin(angles))


def coverage(prediction: AbstractPrediction, y: UserArray, level: float = 0.95) -> Score:
    """The share of `y` inside the central interval. It should be close to `level`.

    Args:
        prediction: What `predict_y` or `loo` returns.
        y: The true targets, of shape `(m,)`, `(datasets, m)` for a batch, or `(m, p)` for several
            outputs. NaN entries are skipped.
        level: The probability of the interval, between 0 and 1.

    Returns:
        A share from 0 to 1: one number, or one for each dataset or output.

    Raises:
        TypeError: If `prediction` is not a predictive distribution.
        ValueError: If `y` has another shape, `level` is out of range, or the likelihood is
            `Categorical`.
    """
    (y, known), (lower, upper) = _read(prediction, y), prediction.interval(level)
    inside = ((lower <= y) & (y <= upper)).astype(y.dtype)
    return _average(jnp.where(jnp.isnan(lower + upper), np.nan, inside), known, prediction)


def _read(
    prediction: AbstractPrediction, y: UserArray, classes: bool = False
) -> tuple[Array, Array]:
    """`y` with a valid value in place of each NaN, and where it was known."""
    if not isinstance(prediction, AbstractPrediction):
        raise TypeError(
            f"prediction is a {type(prediction).__name__}. Pass what predict_y or loo returns, "
            "and then y."
        )
    shape, dtype = prediction.target_shape, prediction.mean.dtype
    if shape != prediction.mean.shape and not classes:
        raise ValueError("Classes have no order or distance. Use log_predictive_density.")
    y = jnp.broadcast_to(read_values(y, shape), shape).astype(dtype)
    return jnp.where(jnp.isnan(y), 1, y), ~jnp.isnan(y)


def _average(values: Array, known: Array, prediction: AbstractPrediction) -> Score:
    axis = prediction.point_axis
    return jnp.where(known, values, 0).sum(axis) / known.sum(axis, dtype=values.dtype)
