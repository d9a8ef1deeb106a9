"""Joint draws from a Gaussian."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.linalg.cholesky import cholesky
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import negligible


def square_root(
    covariance: Float[Array, "n n"], prior_variance: Float[Array, " n"]
) -> Float[Array, "n n"]:
    """A lower factor. Rounding error, and so any jitter, is relative to the prior variance."""
    scale = jnp.maximum(prior_variance, 1e-6 * prior_variance.mean())
    return cholesky(covariance, scale + negligible(covariance.dtype))[0]


def draw(
    key: PRNGKeyArray,
    mean: Float[Array, " n"],
    covariance: Float[Array, "n n"],
    prior_variance: Float[Array, " n"],
    count: int,
) -> Float[Array, "count n"]:
    """Joint draws."""
    factor = square_root(covariance, prior_variance)
    return mean[None] + matmul(jax.random.normal(key, (count, len(mean)), mean.dtype), factor.T)
