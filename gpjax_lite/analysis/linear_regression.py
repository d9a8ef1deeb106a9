"""Bayesian linear regression on any features: the weight-space view of a GP."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import AnyArray, UserArray
from gpjax_lite.data.conversion import array_module, as_numbers
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.reading import read_data, read_points, read_vector
from gpjax_lite.data.schema import Schema
from gpjax_lite.data.tables import check_alignment
from gpjax_lite.gp.prepare import require_joint
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.linalg.cholesky import solve_lower
from gpjax_lite.linalg.low_rank import Weights
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.distributions import Normal, read_gaussian
from gpjax_lite.model.sampling import square_root
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import is_concrete


class LinearPosterior(eqx.Module):
    """What `linear_regression` returns. The weights are `prior_mean + prior_root @ white`.

    Attributes:
        white: The Gaussian posterior of the whitened weights. Read `weights` instead.
        prior_mean: The prior mean of the m weights.
        prior_root: A square root of their prior covariance, of shape `(m, m)`.
        log_marginal_likelihood: The total over the rows. It is `-inf` under a flat prior.
        schema: The names and kinds of the feature columns.
    """

    white: Weights
    prior_mean: Float[Array, " m"]
    prior_root: Float[Array, "m m"]
    log_marginal_likelihood: Float[Array, ""]  # -inf under a flat prior
    schema: Schema = eqx.field(static=True)

    @property
    def weights(self) -> Normal:
        """The joint posterior of the weights."""
        return _predict(self, np.eye(len(self.prior_mean), dtype=self.prior_mean.dtype), True)

    def predict_f(self, features: UserArray, full_cov: bool = False) -> Normal:
        """`features @ weights`. For new observations, add `.with_noise(variance)`.

        Args:
            features: Shape `(rows, m)`, or a table with the training columns.
            full_cov: Whether to give the `(rows, rows)` covariance too.

        Returns:
            A `Normal` in the units of y, with one entry for each row.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        rows = read_points(features, "features", Points(self.prior_root[:0], self.schema)).x
        if full_cov:
            require_joint(rows)
        return _predict(self, rows, bool(full_cov))


def linear_regression(
    features: UserArray,
    y: UserArray,
    noise_variance: UserArray,
    prior_covariance: UserArray,
    prior_mean: UserArray = 0.0,
) -> LinearPosterior:
    """The posterior of w in `y = features @ w + noise`, in O(n m²).

    Args:
        features: Shape `(n, m)`.
        y: Targets. NaN means not observed.
        noise_variance: One number, or one per row.
        prior_covariance: One variance, one per weight, or a matrix. A variance of `inf` is a flat
            prior; on all the weights, that gives least squares.
        prior_mean: One number, or one per weight.

    Returns:
        A `LinearPosterior`, with `weights`, `predict_f` and `log_marginal_likelihood`.

    Raises:
        ValueError: If shapes do not match, `noise_variance` is not positive, `prior_covariance` is
            not a covariance, or the data leave a weight with a flat prior undetermined.

    Examples:
        >>> posterior = linear_regression([[1.0], [2.0]], [2.0, 4.0], 1.0, prior_covariance=0.2)
        >>> print(posterior.weights.mean.round(2), posterior.weights.variance.round(2))
        [1.] [0.1]
    """
    check_alignment({"features": features, "noise_variance": noise_variance})
    data = read_data(features, y)
    (n, m), dtype = data.x.shape, data.x.dtype
    noise = as_numbers(noise_variance, "noise_variance")
    noise = (read_vector(noise, "noise_variance", n) if noise.ndim else noise).astype(dtype)
    if is_concrete(noise, data.y) and not np.all((noise > 0) & (noise < np.inf) | data.missing):
        raise ValueError(f"noise_variance is {noise}, but must be finite and above 0.")
    covariance, flat = as_numbers(prior_covariance, "prior_covariance"), np.zeros(m, bool)
    if covariance.shape not in ((), (m,), (m, m)):
        raise ValueError(
            f"prior_covariance has shape {covariance.shape}, but there are {m} features. "
            f"Pass one variance, one per feature, or shape {(m, m)}."
        )
    if covariance.ndim < 2:
        xp = array_module(covariance)
        flat = xp.broadcast_to(covariance == np.inf, (m,))
        covariance = xp.diag(xp.where(flat, 1, covariance))
    prior = read_gaussian(prior_mean, covariance, "prior_mean", "prior_covariance")
    posterior, determined = _regress(data, noise, *(v.astype(dtype) for v in prior), flat)
    if is_concrete(determined) and not determined:
        raise ValueError(
            "The features are linearly dependent over the observed rows, so a flat prior leaves "
            "the weights undetermined. Drop a feature, or give a finite prior_covariance."
        )
    return posterior


@compiled
def _regress(
    data: Data, noise: Array, mean: Array, covariance: Array, flat: AnyArray
) -> tuple[LinearPosterior, Array]:
    """Least squares with the prior as further rows. QR keeps the digits that ΦᵀΦ would lose."""
    root = square_root(covariance, jnp.diagonal(covariance))
    noise = data.masked(noise, 1)
    weight = data.masked(noise**-0.5)
    design = jnp.concatenate(
        [weight[:, None] * matmul(data.x, root), jnp.diag(~flat).astype(root.dtype)]
    )
    target = jnp.pad(weight * data.residual(matmul(data.x, mean)), (0, len(mean)))
    basis, triangle = jnp.linalg.qr(design)
    white = solve_lower(triangle.T, matmul(target, basis), transpose=True)
    pivots = jnp.abs(jnp.diagonal(triangle))
    log_determinant = jnp.log(noise).sum() + 2 * jnp.log(pivots).sum()
    evidence = Evidence(((target - matmul(design, white)) ** 2).sum(), log_determinant, data.count)
    total = jnp.where(flat.any(), -np.inf, evidence.total())
    rounding = 8 * len(design) ** 0.5 * epsilon(root.dtype) * jnp.linalg.norm(design, axis=0)
    posterior = LinearPosterior(Weights(white, triangle.T), mean, root, total, data.schema)
    return posterior, ~((pivots <= rounding) & flat).any()


@compiled
def _predict(posterior: LinearPosterior, features: AnyArray, full_cov: bool) -> Normal:
    rows = jnp.asarray(features)
    change, covariance = posterior.white.predict(matmul(rows, posterior.prior_root), full_cov)
    return Normal.of(matmul(rows, posterior.prior_mean) + change, covariance)
