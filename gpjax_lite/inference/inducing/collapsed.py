"""SGPR and FITC: Gaussian regression on the features of inducing points, in O(nm²) time."""

from typing import TYPE_CHECKING, ClassVar, final

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool

from gpjax_lite._typing import Arrays, Inputs, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.base import AbstractInference, Stage
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.inducing.base import AbstractInducing, Basis, unexplained
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.regression_rows import RegressionRows
from gpjax_lite.inference.state import AbstractProjectionState, Prediction
from gpjax_lite.linalg.low_rank import Moments, Weights, regress, standardise
from gpjax_lite.linalg.products import lower_times, matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.means import mean_at
from gpjax_lite.parameters.spec import ParameterLike
from gpjax_lite.runtime.chunking import map_rows, rows_at_once, sum_rows
from gpjax_lite.runtime.trees import jvp_with_zeros

_Shared = tuple[AbstractKernel, Basis]


class SparseState(AbstractProjectionState):
    """The features of the inducing points, and the posterior of their weights."""

    shared_fields: ClassVar[tuple[str, ...]] = ("basis",)

    basis: Basis
    weights: Weights
    evidence: Evidence
    jitter: Scalar
    inflated: bool = eqx.field(static=True)  # FITC: unexplained variance counts as noise

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        return self.basis.predict(model.kernel, self.weights, x, full_cov)

    def support_points(self, data: Data) -> Inputs:
        return self.basis.points

    def degrees_of_freedom(self, model: Model, data: Data) -> Scalar:
        return self.weights.degrees_of_freedom

    def representer_weights(self, model: Model, data: Data) -> Array:
        """Each row's residual from the posterior mean, divided by its noise variance."""

        def weights(x: Inputs, residual: Array, noise: Array) -> Array:
            features = self.basis.features(model.kernel, x)
            noise += self.inflated * unexplained(model.kernel, x, features)
            return (residual - matmul(features, self.weights.mean)) / noise

        size = rows_at_once(len(self.basis.points))
        return data.masked(map_rows(weights, *RegressionRows.of(model, data), size=size))

    def leave_one_out(self, model: Model, data: Data) -> Normal:
        """What conditioning without each row would predict, with the same inducing points."""

        def held_out(x: Inputs, residual: Array, noise: Array, seen: Array) -> tuple[Array, Array]:
            features = self.basis.features(model.kernel, x)
            mean, variance = self.weights.predict(features)
            rest = unexplained(model.kernel, x, features)
            leverage = seen * variance / (noise + self.inflated * rest)
            kept = jnp.maximum(1 - leverage, epsilon(x.dtype))
            return residual - (residual - mean) / kept, variance / kept + rest + noise

        size = rows_at_once(len(self.basis.points))
        change, variance = map_rows(
            held_out, *RegressionRows.of(model, data), data.observed, size=size
        )
        return Normal(mean_at(model.mean, data.x) + change, variance)


def collapse(
    model: Model, data: Data, points: Inputs, inflated: bool = False, profile_mean: bool = False
) -> SparseState:
    """Regress on the points' features. With `inflated` this is FITC, and otherwise SGPR."""
    basis, rows = Basis.of(model.kernel, points), RegressionRows.of(model, data)
    shared, size, penalty = (model.kernel, basis), rows_at_once(len(points)), 0.0
    if inflated:
        moments = sum_rows(_inflated_block, shared, rows, data.observed, size)
    else:
        moments = _moments(shared, rows, data.observed)
        prior = data.masked(model.kernel.evaluate_diagonal(data.x) / rows.noise).sum()
        penalty = jnp.maximum(prior - jnp.trace(moments.gram), 0) / 2
    fitted = regress(moments, profile_mean)
    raised = rows.jitter(model, data)
    return SparseState(
        basis=basis,
        weights=fitted.weights,
        evidence=Evidence(
            fitted.quadratic, fitted.log_determinant, data.count, -penalty, fitted.intercept
        ),
        jitter=jnp.maximum(basis.jitter, raised),
        inflated=inflated,
    )


def _inflated_block(shared: _Shared, rows: RegressionRows, observed: Bool[Array, " b"]) -> Moments:
    kernel, basis = shared
    features = basis.features(kernel, rows.x)
    noise = rows.noise + unexplained(kernel, rows.x, features)
    return Moments.of(features, rows.residual, noise, observed)


def _covariances(shared: _Shared, rows: RegressionRows, observed: Bool[Array, " b"]) -> Arrays:
    """`standardise`, with k(Z, x) in place of the features."""
    kernel, basis = shared
    return standardise(
        kernel.evaluate_block(basis.points, rows.x).T, rows.residual, rows.noise, observed
    )


@eqx.filter_custom_jvp
def _moments(shared: _Shared, rows: RegressionRows, observed: Bool[Array, " n"]) -> Moments:
    def block(shared: _Shared, rows: RegressionRows, observed: Array) -> Moments:
        covariances, *rest = _covariances(shared, rows, observed)
        return Moments.of_standardised(lower_times(shared[1].inverse, covariances), *rest)

    return sum_rows(block, shared, rows, observed, rows_at_once(len(shared[1].points)))


@_moments.def_jvp
def _moments_jvp(
    primals: tuple[_Shared, RegressionRows, Array], tangents: tuple[_Shared, RegressionRows, Array]
) -> tuple[Moments, Moments]:
    """With A = L⁻¹U, dA = L⁻¹(dU - dL A), so L⁻¹ and dL can be applied after the sum over rows.

    That leaves two large products in a gradient, where autodiff needs five.
    """
    shared, rows, observed = primals
    basis, d_factor = shared[1], tangents[0][1].factor

    def block(
        shared: tuple[_Shared, _Shared],
        rows: tuple[RegressionRows, RegressionRows],
        observed: Array,
    ) -> tuple[Array, Array, Moments]:
        """Each pair holds a value and its tangent."""
        (u, t, _), (du, dt, d_log) = jvp_with_zeros(
            lambda shared, rows: _covariances(shared, rows, observed),
            *zip(shared, rows, strict=True),
        )
        features, square = lower_times(shared[0][1].inverse, u), matmul(dt, t.T)
        direct = Moments(jnp.zeros_like(d_log), matmul(features, dt.T), square + square.T, d_log)
        return matmul(du, features.T), matmul(du, t.T), direct

    total, size = _moments(*primals), rows_at_once(len(basis.points))
    *raw, direct = sum_rows(block, (shared, tangents[0]), (rows, tangents[1]), observed, size)

    def whitened(change: Array, value: Array) -> Array:
        moved = 0 if d_factor is None else matmul(d_factor, value)
        return matmul(basis.inverse, change - moved)

    half, cross = map(whitened, raw, (total.gram, total.cross))
    return total, direct._replace(gram=half + half.T, cross=direct.cross + cross)


class _AbstractCollapsed(AbstractInducing):
    """Integrates the inducing values out in closed form."""

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True
    inflated: eqx.AbstractClassVar[bool]

    def resolve(self, model: Model, data: Data) -> AbstractInference:
        model.require_independent_noise()
        return AbstractInducing.resolve(self, model, data)

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        return Stage.for_features(self, len(self.points), data)

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        return collapse(model, data, self.points, self.inflated, profile_mean).evidence

    @final
    def condition(self, model: Model, data: Data) -> SparseState:
        return collapse(model, data, self.points, self.inflated)


class SGPR(_AbstractCollapsed):
    """Sparse GP regression: m inducing points summarise the data, in O(n m²) time.

    Its log marginal likelihood is Titsias's variational lower bound, which more points can only
    tighten. It needs Gaussian noise.

    Args:
        inducing: How many inducing points to choose from the data, or the points, of shape `(m,
            d)`. `fit` moves them, unless they are `fixed`.

    Raises:
        ValueError: If `inducing` is a count below 1.

    References:
        Titsias (2009), "Variational learning of inducing variables in sparse Gaussian processes".
    """

    inflated: ClassVar[bool] = False

    if TYPE_CHECKING:  # Equinox inherits `__init__`, but a type checker assumes a generated one.

        def __init__(self, inducing: ParameterLike): ...


class FITC(_AbstractCollapsed):
    """The fully independent training conditional: m inducing points, in O(n m²) time.

    It is a model of its own, whose rows are independent given the values at those points. Its log
    marginal likelihood is therefore no bound on the exact one. It needs Gaussian noise.

    Args:
        inducing: How many inducing points to choose from the data, or the points, of shape `(m,
            d)`. `fit` moves them, unless they are `fixed`.

    Raises:
        ValueError: If `inducing` is a count below 1.

    References:
        Snelson and Ghahramani (2006), "Sparse Gaussian processes using pseudo-inputs".
        Quiñonero-Candela and Rasmussen (2005), "A unifying view of sparse approximate Gaussian
            process regression".
    """

    inflated: ClassVar[bool] = True

    if TYPE_CHECKING:  # See `SGPR`.

        def __init__(self, inducing: ParameterLike): ...
