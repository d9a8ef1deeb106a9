"""The sizes of rounding errors, and the floors that keep computations clear of them."""

import math

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from gpjax_lite._typing import AnyArray, Number


def epsilon(dtype: DTypeLike) -> float:
    """The relative spacing of floating-point numbers."""
    return float(jnp.finfo(dtype).eps)


def negligible(dtype: DTypeLike) -> float:
    """A positive number that changes no sum, and whose square does not underflow."""
    return float(jnp.finfo(dtype).tiny) ** 0.5


def factorisation_error(size: int, dtype: DTypeLike) -> float:
    """The error of a Cholesky factorisation of `size` rows, relative to the diagonal."""
    return 4 * math.sqrt(size) * epsilon(dtype)


@jax.jit
def safe_sqrt(variance: Array) -> Array:
    """A square root that is 0, with derivative 0, wherever `variance` is not positive."""
    zero = variance <= 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, variance)))


def positive_sqrt(variance: Array) -> Array:
    """A square root that is never 0, for a standard deviation that is divided by."""
    return jnp.sqrt(jnp.maximum(variance, negligible(variance.dtype)))


def is_covariance(matrix: AnyArray, tolerance: Number) -> Bool[AnyArray, ""]:
    """Whether a matrix is symmetric and positive semi-definite, within an absolute tolerance."""
    xp = matrix.__array_namespace__()
    symmetric = xp.abs(matrix - matrix.T).max(initial=0) <= tolerance
    return symmetric & (xp.linalg.eigvalsh(matrix).min(initial=0) >= -tolerance)
