"""A linear model on features of the inputs, as a kernel."""

from typing import ClassVar, final

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import FieldValue, Inputs, Matrix, Vector
from gpjax_lite.linalg.cholesky import cholesky
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import negligible, safe_sqrt
from gpjax_lite.model.distributions import is_given_covariance
from gpjax_lite.model.kernels.base import AbstractBlockKernel
from gpjax_lite.model.kernels.warped import (
    PointFunction,
    checked_features,
    features_at,
    require_function,
)
from gpjax_lite.parameters.declare import fixed
from gpjax_lite.parameters.module import if_trained
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import Parameter, ParameterLike, nonnegative, real
from gpjax_lite.runtime.trees import is_concrete


def _fixed_covariance(covariance: ParameterLike) -> FieldValue:
    if isinstance(covariance, Parameter) and not (
        covariance.spec.fixed or covariance.spec.each_ndim
    ):
        raise ValueError(
            "BasisFunctions.covariance is a prior, and is never trained. Pass a plain matrix, "
            "and declare variance, which scales it."
        )
    return None if covariance is None else fixed(real(covariance))


class BasisFunctions(AbstractBlockKernel):
    """`φ(x)ᵀ Σ φ(x')`: a linear model on φ = `basis`, whose weights have the prior N(0, Σ).

    Σ is `covariance`, or else the identity, scaled by `variance`: one number or one per feature.
    `basis` is any function or equinox module of one point.

    Args:
        basis: Maps a point of shape `(d,)` to m features.
        variance: The prior variance of the weights.
        covariance: A fixed matrix of shape `(m, m)`.
    """

    is_stationary: ClassVar[bool | None] = False

    basis: PointFunction
    variance: Float[Array, "*m"] = eqx.field(converter=nonnegative, default=None)
    covariance: Float[Array, "m m"] | None = eqx.field(converter=_fixed_covariance, default=None)

    def __check_init__(self) -> None:
        require_function(self.basis, "BasisFunctions.basis")

    def prior(self, count: int) -> Float[Array, " count"] | Float[Array, "count count"]:
        """Σ for `count` features; only its diagonal if there is no `covariance`."""
        variance = jnp.asarray(self.variance)
        if variance.shape not in ((), (count,)):
            raise ValueError(
                f"BasisFunctions.variance has shape {variance.shape}, but there are {count} "
                "features. Give one number or one per feature, and any matrix as covariance."
            )
        if self.covariance is None:
            return jnp.broadcast_to(variance, (count,))
        if self.covariance.shape != (count, count):
            raise ValueError(
                f"BasisFunctions.covariance has shape {self.covariance.shape}, but there are "
                f"{count} features. Give a matrix of shape {(count, count)}."
            )
        scale = (
            variance if variance.ndim == 0 else jnp.outer(safe_sqrt(variance), safe_sqrt(variance))
        )
        return scale * self.covariance

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return matmul(self._weighted(x1), features_at(self.basis, x2).T)

    def evaluate_matrix(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.evaluate_block(x1, x2)

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return (self._weighted(x) * features_at(self.basis, x)).sum(1)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix:
        features = features_at(self.basis, x)
        prior = self.prior(features.shape[1])
        if prior.ndim == 1:
            return features * safe_sqrt(prior)[None]
        factor, _ = cholesky(prior, jnp.diagonal(prior) + negligible(x.dtype))
        return matmul(features, factor)

    def check_inputs(self, x: np.ndarray) -> None:
        checked_features(self.basis, x, "BasisFunctions.basis")
        if self.covariance is not None and is_concrete(self.covariance):
            _check_covariance(np.asarray(self.covariance))

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        size = scales.data.average(features_at(self.basis, scales.data.x) ** 2)
        self.prior(len(size))
        if self.covariance is not None:
            size = size * jnp.diagonal(self.covariance)
        size = size * len(size) if jnp.ndim(self.variance) else size.sum()
        return {"variance": scales.amplitude(jnp.where(size > 0, size, 1))}

    def _weighted(self, x: Inputs) -> Float[Array, "n m"]:
        features = features_at(self.basis, x)
        prior = self.prior(features.shape[1])
        return features * prior[None] if prior.ndim == 1 else matmul(features, prior)


def _check_covariance(matrix: np.ndarray) -> None:
    square = matrix.ndim == 2 and len(matrix) == matrix.shape[1]  # If not, `prior` names the shape.
    if square and not is_given_covariance(matrix):
        asymmetry, smallest = np.abs(matrix - matrix.T).max(), np.linalg.eigvalsh(matrix)[0]
        raise ValueError(
            f"BasisFunctions.covariance has the eigenvalue {smallest:.3g} and differs from its "
            f"transpose by {asymmetry:.3g}. Pass a symmetric, positive semi-definite matrix."
        )
