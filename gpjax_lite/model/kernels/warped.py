"""Any kernel on transformed inputs."""

from collections.abc import Callable, Sequence
from typing import final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import AnyArray, Inputs, Matrix, Point, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.model.kernels.base import AbstractBlockKernel, AbstractKernel
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested, nested_names
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, is_concrete

PointFunction = Callable[[Point], ArrayLike | Sequence[ArrayLike]]


class Warped(AbstractBlockKernel):
    """`kernel(warp(x), warp(x'))`, for any function or equinox module of one point.

    A module's weights are trained with the rest of the model.

    Args:
        kernel: The kernel on the features.
        warp: Maps a point of shape `(d,)` to its features.

    References:
        Wilson et al. (2016), "Deep kernel learning".
    """

    kernel: AbstractKernel
    warp: PointFunction

    def __check_init__(self) -> None:
        if not isinstance(self.kernel, AbstractKernel):
            raise TypeError(f"Warped.kernel is {self.kernel!r}. Write Warped(RBF(), warp).")
        require_function(self.warp, "Warped.warp")

    def short_name(self) -> str:
        return f"Warped({self.kernel.short_name()})"

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.kernel.evaluate_block(features_at(self.warp, x1), features_at(self.warp, x2))

    def evaluate_matrix(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.kernel.evaluate_matrix(features_at(self.warp, x1), features_at(self.warp, x2))

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return self.kernel.evaluate_diagonal(features_at(self.warp, x))

    def evaluate_white(self, x: Inputs) -> Vector:
        return self.kernel.evaluate_white(features_at(self.warp, x))

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix | list[Matrix]:
        return self.kernel.random_features(key, count, features_at(self.warp, x))

    def check_inputs(self, x: np.ndarray) -> None:
        if (warped := checked_features(self.warp, x, "Warped.warp")) is not None:
            self.kernel.check_inputs(warped)

    def scale_parameter_names(self) -> list[str] | None:
        return nested_names("kernel", self.kernel.scale_parameter_names())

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


def features_at(function: PointFunction, x: Inputs) -> Float[Array, "n m"]:
    """A function of one point on each row of `x`, flattened."""

    def features(point: Point) -> Array:
        values = function(point)
        parts = values if isinstance(values, list | tuple) else [values]
        return jnp.concatenate([jnp.ravel(jnp.asarray(part, x.dtype)) for part in parts])

    with jax.default_matmul_precision("highest"):  # for derivatives, which are traced later
        return map_rows(jax.vmap(features), x, size=2**14)


def require_function(function: object, label: str) -> None:
    if not callable(function) or isinstance(function, type | AbstractKernel):
        raise TypeError(
            f"{label} is a {type(function).__name__}. Pass a function or an equinox module that "
            "takes one point, of shape (d,), and returns its features."
        )


@compiled
def _features(function: PointFunction, x: Float[AnyArray, "n d"]) -> Float[Array, "n m"]:
    return features_at(cast(function, x.dtype), jnp.asarray(x))


def checked_features(function: PointFunction, x: np.ndarray, label: str) -> np.ndarray | None:
    """The features of concrete inputs, or None where they are traced or a fit left NaN."""
    leaves = [leaf for leaf in jax.tree.leaves(function) if eqx.is_inexact_array(leaf)]
    if not is_concrete(leaves) or any(np.isnan(leaf).any() for leaf in leaves):
        return None
    if not is_concrete(features := _features(function, x)):
        return None
    features = np.asarray(features)
    if (bad := np.isfinite(x).all(1) & ~np.isfinite(features).all(1)).any():
        raise ValueError(
            f"{label} is not finite at {x[bad.argmax()]}, in row {bad.argmax()} of x "
            f"({bad.sum()} bad in all). Drop those rows, or use a function that covers them."
        )
    return features
