"""Bayesian linear regression on random features of the kernel."""

from collections.abc import Callable
from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Point, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import Stage
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.pathwise import FeatureSums, PathwiseDraws
from gpjax_lite.inference.regression_rows import RegressionRows
from gpjax_lite.inference.seeded import AbstractSeeded
from gpjax_lite.inference.solver_state import gaussian_leave_one_out
from gpjax_lite.inference.state import AbstractState, Prediction
from gpjax_lite.linalg.low_rank import Moments, Weights, regress
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.derivatives import gradient_rows, observe
from gpjax_lite.model.kernels.feature_map import FeatureMap
from gpjax_lite.runtime.chunking import map_rows, rows_at_once, sum_rows
from gpjax_lite.runtime.memory import require_memory


class FeatureState(AbstractState):
    """The features, and the posterior of their weights."""

    shared_fields: ClassVar[tuple[str, ...]] = ("features",)

    features: FeatureMap
    weights: Weights
    evidence: Evidence
    jitter: Scalar

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        return self._project(lambda x: self.features(model.kernel, x), x, full_cov)

    def _project(
        self, features: Callable[[Array], Array], x: Float[Array, "m _"], full_cov: bool
    ) -> Prediction:
        """The mean and covariance of `features(x) @ weights`."""
        size = len(x) if full_cov else self._rows
        return map_rows(lambda x: self.weights.predict(features(x), full_cov), x, size=size)

    def representer_weights(self, model: Model, data: Data) -> Vector:
        """Each row's residual from the posterior mean, divided by its noise variance."""
        _, residual, noise = RegressionRows.of(model, data)
        return data.masked((residual - self.predict(model, data, data.x, False)[0]) / noise)

    def leave_one_out(self, model: Model, data: Data) -> Normal:
        _, residual, noise = RegressionRows.of(model, data)
        fitted, variance = self.predict(model, data, data.x, False)
        precision = jnp.maximum(1 - variance / noise, epsilon(noise.dtype)) / noise
        return gaussian_leave_one_out(data, data.masked((residual - fitted) / noise), precision)

    def degrees_of_freedom(self, model: Model, data: Data) -> Scalar:
        return self.weights.degrees_of_freedom

    def predict_term(
        self, model: Model, data: Data, index: int, x: Inputs, full_cov: bool
    ) -> Prediction:
        return self._project(lambda x: self.features(model.kernel, x, index), x, full_cov)

    def predict_gradient(self, model: Model, data: Data, point: Point) -> Prediction:
        features = observe(lambda x: self.features(model.kernel, x), gradient_rows(point), axis=0)
        return self.weights.predict(features, True)

    def draw_functions(
        self, model: Model, data: Data, key: PRNGKeyArray, count: int, num_features: int
    ) -> PathwiseDraws:
        """The features are the whole model, so only their weights are drawn."""
        shape = len(self.weights.mean), count
        weights = self.weights.draw(
            jax.random.normal(jax.random.split(key)[1], shape, data.y.dtype)
        )
        features = jax.tree.map(lambda leaf: leaf[None], self.features)
        return PathwiseDraws(FeatureSums(features, weights[None], count), data.x[:1], None)

    @property
    def _rows(self) -> int:
        return rows_at_once(len(self.weights.mean))


class RandomFeatures(AbstractSeeded):
    """The kernel replaced by about `count` random features: O(n count²) time, O(count²) memory.

    The features depend on `key` alone, so every result is deterministic.

    Args:
        count: More features are slower, and nearer to the kernel.
        key: Varies the features. Without it, they are always the same.

    Raises:
        ValueError: If `count` is not a positive integer.

    References:
        Rahimi and Recht (2007), "Random features for large-scale kernel machines".
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    count: int = eqx.field(static=True, default=512)

    def __check_init__(self) -> None:
        read_count(self.count, "RandomFeatures.count", least=1)

    def short_name(self) -> str:
        return f"RandomFeatures({self.count})"

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_independent_noise()
        require_memory(6 * self.count**2, data.y.dtype, self.short_name(), "Use fewer features.")
        return self

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        return Stage.for_features(self, self.count, data)

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        return self._regress(model, data, profile_mean).evidence

    @final
    def condition(self, model: Model, data: Data) -> FeatureState:
        return self._regress(model, data, False)

    def _regress(self, model: Model, data: Data, profile_mean: bool) -> FeatureState:
        features = FeatureMap.of(jnp.tile(self.seed, 2), self.count, data)

        def moments(
            shared: tuple[FeatureMap, AbstractKernel], rows: RegressionRows, observed: Array
        ) -> Moments:
            features, kernel = shared
            return Moments.of(features(kernel, rows.x), rows.residual, rows.noise, observed)

        shared, rows = (features, model.kernel), RegressionRows.of(model, data)
        fit = regress(
            sum_rows(moments, shared, rows, data.observed, rows_at_once(self.count)), profile_mean
        )
        evidence = Evidence(fit.quadratic, fit.log_determinant, data.count, intercept=fit.intercept)
        jitter = rows.jitter(model, data)
        return FeatureState(
            features=features, weights=fit.weights, evidence=evidence, jitter=jitter
        )
