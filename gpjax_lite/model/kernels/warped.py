"""Kernels on features of the inputs: any kernel after a warp, and linear models."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Point, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.cholesky import cholesky
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import root
from gpjax_lite.model.kernels.base import AbstractKernel, AbstractTiled
from gpjax_lite.model.kernels.random_features import feature_blocks
from gpjax_lite.parameters.declare import Parameter, nonnegative, real
from gpjax_lite.parameters.module import fixed, if_trained
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, is_concrete

PointFunction = Callable[[Point], Any]


class Warped(AbstractTiled):
    """`kernel(warp(x), warp(x'))`, for any function or equinox module of one point.

    A module's weights are trained with the rest of the model.
    """

    kernel: AbstractKernel
    warp: PointFunction

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, AbstractKernel):
            raise TypeError(f"Warped.kernel is {self.kernel!r}. Write Warped(RBF(), warp).")
        _require_function(self.warp, "Warped.warp")

    def short_name(self) -> str:
        return f"Warped({self.kernel.short_name()})"

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.kernel.evaluate_block(features_at(self.warp, x1), features_at(self.warp, x2))

    def evaluate_matrix(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.kernel.evaluate_matrix(features_at(self.warp, x1), features_at(self.warp, x2))

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return self.kernel.evaluate_diagonal(features_at(self.warp, x))

    def evaluate_white(self, x: Inputs) -> Vector:
        return self.kernel.evaluate_white(features_at(self.warp, x))

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> list[Matrix]:
        return feature_blocks(self.kernel, key, count, features_at(self.warp, x))

    def check_inputs(self, x: np.ndarray) -> None:
        if (warped := _checked_features(self.warp, x, "Warped.warp")) is not None:
            self.kernel.check_inputs(warped)

    def scale_parameter_names(self) -> list[str] | None:
        names = self.kernel.scale_parameter_names()
        return names and [f"kernel.{name}" for name in names]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        warped = DataScales.of(Data(features_at(self.warp, scales.data.x), scales.data.y))
        warped = warped._replace(
            variance=scales.variance, min_variance_fraction=scales.min_variance_fraction
        )
        return nested("kernel", self.kernel.search_ranges(warped))


def unwarped(kernel: AbstractKernel, x: Inputs) -> tuple[AbstractKernel, Inputs]:
    """The same covariance with any outer warp applied now, once, rather than in every tile."""
    while isinstance(kernel, Warped):
        kernel, x = kernel.kernel, features_at(kernel.warp, x)
    return kernel, x


def _known(covariance: Any) -> Any:
    if isinstance(covariance, Parameter) and not (
        covariance.spec.fixed or covariance.spec.each_ndim
    ):
        raise ValueError(
            "BasisFunctions.covariance is a prior, and is never trained. Pass a plain matrix, "
            "and declare variance, which scales it."
        )
    return None if covariance is None else fixed(real(covariance))


class BasisFunctions(AbstractTiled):
    """`φ(x)ᵀ Σ φ(x')`: a linear model on φ = `basis`, whose weights have the prior N(0, Σ).

    Σ is `covariance`, or else the identity, scaled by `variance`: one number or one per feature.
    `basis` is any function or equinox module of one point.
    """

    basis: PointFunction
    variance: Float[Array, "*m"] = eqx.field(converter=nonnegative, default=None)
    covariance: Float[Array, "m m"] | None = eqx.field(converter=_known, default=None)

    def __check_init__(self) -> None:
        _require_function(self.basis, "BasisFunctions.basis")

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
        scale = variance if variance.ndim == 0 else jnp.outer(root(variance), root(variance))
        return scale * self.covariance

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return matmul(self._weighted(x1), features_at(self.basis, x2).T)

    evaluate_matrix = evaluate_block

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return (self._weighted(x) * features_at(self.basis, x)).sum(1)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix:
        features = features_at(self.basis, x)
        prior = self.prior(features.shape[1])
        if prior.ndim == 1:
            return features * root(prior)[None]
        factor, _ = cholesky(prior, jnp.diagonal(prior) + jnp.finfo(x.dtype).tiny ** 0.5)
        return matmul(features, factor)

    def check_inputs(self, x: np.ndarray) -> None:
        _checked_features(self.basis, x, "BasisFunctions.basis")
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


def features_at(function: PointFunction, x: Inputs) -> Float[Array, "n m"]:
    """A function of one point on each row of `x`, flattened."""

    def features(point: Point) -> Array:
        values = function(point)
        parts = values if isinstance(values, list | tuple) else [values]
        return jnp.concatenate([jnp.ravel(jnp.asarray(part, x.dtype)) for part in parts])

    with jax.default_matmul_precision("highest"):  # for derivatives, which are traced later
        return map_rows(jax.vmap(features), x, size=2**14)


def _require_function(function: Any, label: str) -> None:
    if not callable(function) or isinstance(function, type | AbstractKernel):
        raise TypeError(
            f"{label} is a {type(function).__name__}. Pass a function or an equinox module that "
            "takes one point, of shape (d,), and returns its features."
        )


@compiled
def _features(function: PointFunction, x: Inputs) -> Float[Array, "n m"]:
    return features_at(cast(function, x.dtype), x)


def _checked_features(function: PointFunction, x: np.ndarray, label: str) -> np.ndarray | None:
    """The features of concrete inputs, or None where they are traced or a fit left NaN."""
    leaves = [leaf for leaf in jax.tree.leaves(function) if eqx.is_inexact_array(leaf)]
    if not is_concrete(leaves) or any(np.isnan(leaf).any() for leaf in leaves):
        return None
    if not is_concrete(features := _features(function, x)):
        return None
    if (bad := np.isfinite(x).all(1) & ~np.isfinite(features).all(1)).any():
        raise ValueError(
            f"{label} is not finite at {x[bad.argmax()]}, in row {bad.argmax()} of x "
            f"({bad.sum()} bad in all). Drop those rows, or use a function that covers them."
        )
    return np.asarray(features)


def _check_covariance(matrix: np.ndarray) -> None:
    if matrix.ndim != 2 or len(matrix) != matrix.shape[1]:
        return  # `prior` names the shape.
    tolerance = np.finfo(matrix.dtype).eps ** 0.5 * np.abs(matrix).max()
    asymmetry, smallest = np.abs(matrix - matrix.T).max(), np.linalg.eigvalsh(matrix)[0]
    if asymmetry > tolerance or smallest < -tolerance:
        raise ValueError(
            f"BasisFunctions.covariance has the eigenvalue {smallest:.3g} and differs from its "
            f"transpose by {asymmetry:.3g}. Pass a symmetric, positive semi-definite matrix."
        )
