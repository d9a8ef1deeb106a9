"""What the methods with inducing points share: the points, and the features that they give."""

import numbers
from collections.abc import Hashable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import CheckedArray, ColumnNames, Inputs, Inspected, Scalar
from gpjax_lite.data.categories import are_own_codes
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count, read_points
from gpjax_lite.data.schema import Kind, Schema, column_positions, different_kinds
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.inference.inducing.kmeans import choose_points
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.regression_rows import usable_scale
from gpjax_lite.linalg.cholesky import add_diagonal, cholesky_with_inverse
from gpjax_lite.linalg.gaussian import conditional_covariance, with_rounding_error
from gpjax_lite.linalg.low_rank import Features, Weights
from gpjax_lite.linalg.products import lower_times
from gpjax_lite.linalg.rounding import factorisation_error
from gpjax_lite.linalg.sequences import golden_sequence
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import Parameter, ParameterLike, Spec, declared, real
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import is_concrete, with_fields

_MATRICES = 16  # how many m × m matrices a gradient holds in memory at once
_WIDTH = 3.0  # the extent of the data, in standard deviations


class Basis(NamedTuple):
    """Features φ(x) = L⁻¹ k(Z, x), where LLᵀ = k(Z, Z), whose weights are N(0, I) a priori."""

    points: Inputs
    factor: Float[Array, "m m"]
    inverse: Float[Array, "m m"]  # Products with it are faster than solves with `factor`.
    jitter: Scalar

    @staticmethod
    def of(kernel: AbstractKernel, points: Inputs) -> "Basis":
        # In sorted order, early points would extrapolate to later ones, and `inverse` lose digits.
        points = points[np.argsort(golden_sequence(len(points)))]
        covariance = kernel.evaluate_matrix(points, points)
        scale = usable_scale(jnp.diagonal(covariance))
        # If rounding shrank the matrix, φ could explain more than the prior variance, and a fit
        # would exploit that error. A margin on the diagonal prevents it.
        margin = factorisation_error(len(points), points.dtype)
        factor, inverse, jitter = cholesky_with_inverse(
            add_diagonal(covariance, margin * scale), scale
        )
        return Basis(points, factor, inverse, jitter * scale.max())

    def features(self, kernel: AbstractKernel, x: Inputs) -> Features:
        return lower_times(self.inverse, kernel.evaluate_block(self.points, x)).T

    def predict(
        self, kernel: AbstractKernel, weights: Weights, x: Inputs, full_cov: bool
    ) -> tuple[Float[Array, " n"], Float[Array, " n *n"]]:
        """The function's change from its prior mean, and its variances or covariance."""

        def at(x: Inputs) -> tuple[Array, Array]:
            features = self.features(kernel, x)
            mean, covariance = weights.predict(features, full_cov)
            prior = kernel.evaluate_covariance(x, full_cov)
            left = with_rounding_error(conditional_covariance(prior, features.T), prior)
            return mean, left + covariance

        return at(x) if full_cov else map_rows(at, x, size=rows_at_once(len(self.points)))


def unexplained(kernel: AbstractKernel, x: Inputs, features: Features) -> Float[Array, " n"]:
    """The variance of the function at `x`, given its values at the inducing points."""
    return jnp.maximum(conditional_covariance(kernel.evaluate_diagonal(x), features.T), 0)


class AbstractInducing(AbstractInference):
    """A method that summarises the function by its values at inducing points."""

    is_shift_invariant: ClassVar[bool] = False

    inducing: Float[Array, " m *d"] | None  # None until `resolve` has chosen `count` points
    count: int | None = eqx.field(static=True, repr=False)
    held: bool = eqx.field(static=True, repr=False)  # whether the count was `fixed`
    columns: ColumnNames = eqx.field(static=True, repr=False)
    times: tuple[tuple[int, Kind], ...] = eqx.field(static=True, repr=False, default=())

    def __init__(self, inducing: ParameterLike):
        """Take how many points to choose from the data, or the points. `fixed` holds either."""
        given = declared(inducing)
        self.held, self.columns, self.times = given.spec.fixed, None, ()
        if given.value is None or isinstance(given.value, numbers.Number):
            self.inducing, self.count = None, read_count(given.value, "inducing", 1, np.inf)
            return
        points = given.value
        if given.spec.each_ndim is None:
            points, schema = _read(points)
            if not all(are_own_codes(levels) for _, levels in schema.levels):
                raise TypeError("inducing has a column of text. Pass a count of points instead.")
            self.columns, self.times = schema.names, schema.times
        self.inducing, self.count = real(given.replace(points, weight=True)), None

    def resolve(self, model: Model, data: Data) -> AbstractInference:
        m = min(self.count, len(data.y)) if self.count else len(self.points)
        task = f"{type(self).__name__} with {m:,} inducing points"
        entries = _MATRICES * model.likelihood.latent_count * m**2
        require_memory(entries, data.y.dtype, task, "Use fewer, or inference=Iterative().")
        if self.count:
            spec = Spec(fixed=self.held)
            return type(self)(Parameter(choose_points(data, m), spec=spec))
        method = self._matched(data.columns) if self.columns and data.columns else self
        assert self.inducing is not None
        for column, kind in method.times:
            if kind != (wanted := data.schema.kind(column)):
                raise different_kinds(f"Column {column} of inducing", kind, wanted, "x")
        if method.points.shape[1] != data.x.shape[1]:
            raise ValueError(
                f"inducing has shape {self.inducing.shape}, which does not match x of shape "
                f"{data.x.shape}. Pass a count, or points of shape (m, {data.x.shape[1]})."
            )
        if is_concrete(method.inducing):
            model.kernel.check_inputs(np.asarray(method.inducing).reshape(m, -1))
        return method

    @property
    def points(self) -> Inputs:
        """The inducing points, one to a row."""
        assert self.inducing is not None
        return self.inducing.reshape(len(self.inducing), -1)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        m, d = self.points.shape
        assert self.inducing is not None
        return {"inducing": SearchRange.around(self.inducing, _WIDTH * scales.std * m ** (-1 / d))}

    def _matched(self, names: tuple[Hashable, ...]) -> Self:
        """The method with the columns of its table of points in the order of `names`."""
        index = np.array(column_positions(names, self.columns or (), "inducing"))
        method = self.map_parameters(lambda _, p: p.replace(p.value[:, index]))
        kinds = map(Schema(times=self.times).kind, index.tolist())
        return with_fields(method, columns=None, times=Schema.of(kinds).times)


def _read(points: Inspected) -> tuple[CheckedArray, Schema]:
    """Checked points, in the shape in which they were given."""
    rows, schema = read_points(points, "inducing")
    shape = rows.shape if schema.names else np.shape(points)
    if len(rows) == 0 or not shape:
        raise ValueError(
            f"inducing has shape {shape}. Pass an int, or one or more points, one a row."
        )
    return rows.reshape(shape), schema
