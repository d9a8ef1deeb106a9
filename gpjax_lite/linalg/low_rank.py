"""Gaussians with covariance ΦΦᵀ + Λ: r = Φw + noise, with w ~ N(0, I) and Λ diagonal.

All that they need of the rows is `Moments`, which add up over blocks of rows (see `sum_rows`).
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Scalar
from gpjax_lite.linalg.cholesky import (
    add_diagonal,
    cholesky,
    invert_lower,
    log_determinant,
    solve_lower,
)
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.products import matmul, outer_sum, squares

Features = Float[Array, "n m"]


class Moments(NamedTuple):
    """Sums over rows. T has two columns: the residual r, and ones."""

    gram: Float[Array, "m m"]  # ΦᵀΛ⁻¹Φ
    cross: Float[Array, "m 2"]  # ΦᵀΛ⁻¹T
    square: Float[Array, "2 2"]  # TᵀΛ⁻¹T
    log_determinant: Scalar  # log|Λ|

    @staticmethod
    def of(
        features: Features,
        residual: Float[Array, " n"],
        noise: Float[Array, " n"],
        observed: Bool[Array, " n"],
    ) -> "Moments":
        """The moments of some rows, given the diagonal of Λ."""
        return Moments.of_standardised(*standardise(features, residual, noise, observed))

    @staticmethod
    def of_standardised(features: Array, targets: Array, log_determinant: Scalar) -> "Moments":
        cross, square = matmul(features, targets.T), matmul(targets, targets.T)
        return Moments(outer_sum(features), cross, square, log_determinant)


def standardise(
    features: Features,
    residual: Float[Array, " n"],
    noise: Float[Array, " n"],
    observed: Bool[Array, " n"],
) -> tuple[Float[Array, "m n"], Float[Array, "2 n"], Scalar]:
    """Φᵀ and Tᵀ in units of the noise, and log|Λ|. Products are fastest along the last axis."""
    noise = jnp.where(observed, noise, 1)
    targets = jnp.stack([residual, jnp.ones_like(residual)])
    scale = jax.lax.rsqrt(noise)[None]
    features, targets = (jnp.where(observed[None], v, 0) * scale for v in (features.T, targets))
    return features, targets, jnp.log(noise).sum()


class Weights(NamedTuple):
    """A Gaussian over w."""

    mean: Float[Array, " m"]
    factor: Float[Array, "m m"]  # the lower Cholesky factor of its precision

    def predict(
        self, features: Features, full_cov: bool = False
    ) -> tuple[Float[Array, " n"], Float[Array, " n *n"]]:
        """The mean of Φw, and its variances or covariance."""
        white = solve_lower(self.factor, features.T)
        return matmul(features, self.mean), squares(white, full_cov)

    def draw(self, normals: Float[Array, "m count"]) -> Float[Array, "m count"]:
        """Turn standard normal numbers into draws of w."""
        return self.mean[:, None] + solve_lower(self.factor, normals, transpose=True)

    @property
    def degrees_of_freedom(self) -> Scalar:
        """How far the variances of the weights, which are 1 a priori, have fallen in all."""
        return len(self.mean) - (invert_lower(self.factor) ** 2).sum()


class Regression(NamedTuple):
    """The posterior of w, and the terms of the log density of r, with K = ΦΦᵀ + Λ."""

    weights: Weights
    quadratic: Scalar  # rᵀK⁻¹r
    log_determinant: Scalar  # log|K|
    intercept: Scalar


def regress(moments: Moments, profile_mean: bool = False) -> Regression:
    """Bayesian linear regression of r on Φ.

    With `profile_mean`, r first loses the intercept that minimises rᵀK⁻¹r. It has no derivative.
    """
    precision = add_diagonal(moments.gram, 1)
    factor, _ = cholesky(precision, jnp.diagonal(precision))
    white = solve_lower(factor, moments.cross)
    products = moments.square - matmul(white.T, white)  # TᵀK⁻¹T
    intercept = (
        jax.lax.stop_gradient(best_intercept(*products[1]))
        if profile_mean
        else jnp.zeros((), factor.dtype)
    )
    mix = jnp.stack([jnp.ones_like(intercept), -intercept])
    quadratic = jnp.maximum(matmul(mix, matmul(products, mix)), 0)
    weights = Weights(solve_lower(factor, matmul(white, mix), transpose=True), factor)
    return Regression(
        weights, quadratic, moments.log_determinant + log_determinant(factor), intercept
    )
