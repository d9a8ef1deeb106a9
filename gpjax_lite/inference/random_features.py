"""Bayesian linear regression on random features of the kernel."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import AbstractState, Evidence, Model, require_gaussian, row_noise
from gpjax_lite.inference.inducing.collapsed import RegressionRows
from gpjax_lite.inference.seeded import AbstractSeeded
from gpjax_lite.linalg.gaussian import solve_both
from gpjax_lite.linalg.low_rank import Moments, Weights, regress
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.random_features import FeatureMap
from gpjax_lite.runtime.chunking import map_rows, rows_at_once, sum_rows
from gpjax_lite.runtime.memory import require_memory


class FeatureState(AbstractState):
    """The features, and the posterior of their weights."""

    features: FeatureMap
    weights: Weights
    evidence: Evidence
    jitter: Scalar

    def predict(
        self, model: Model, data: Data, x: Float[Array, "m d"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        return self.project(lambda x: self.features(model.kernel, x), x, full_cov)

    def project(
        self, features: Callable[[Array], Array], x: Float[Array, "m _"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        """The mean and spread of `features(x) @ weights`."""
        size = len(x) if full_cov else self._rows
        return map_rows(lambda x: self.weights.predict(features(x), full_cov), x, size=size)

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`: what a regression on each column leaves of it, over the noise."""
        noise, factor = RegressionRows.of(model, data).noise[:, None], self.weights.factor

        def overlap(shared: Any, rows: Any, observed: Array) -> Array:
            (features, kernel), (x, values) = shared, rows
            return matmul(features(kernel, x).T, jnp.where(observed[:, None], values, 0))

        shared, rows = (self.features, model.kernel), (data.x, rhs / noise)
        weights = solve_both(factor, sum_rows(overlap, shared, rows, data.observed, self._rows))
        fitted = map_rows(
            lambda x: matmul(self.features(model.kernel, x), weights), data.x, size=self._rows
        )
        return jnp.where(data.observed[:, None], (rhs - fitted) / noise, 0)

    def precisions(self, model: Model, data: Data) -> Float[Array, " n"]:
        """The diagonal of `K⁻¹`."""
        noise = RegressionRows.of(model, data).noise
        leverage = self.predict(model, data, data.x, False)[1] / noise
        return jnp.maximum(1 - leverage, jnp.finfo(noise.dtype).eps) / noise

    @property
    def _rows(self) -> int:
        return rows_at_once(len(self.weights.mean))


class RandomFeatures(AbstractSeeded):
    """The kernel replaced by about `count` random features: O(n count²) time, O(count²) memory.

    The features depend on `key` alone, so every result is deterministic.
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    count: int = eqx.field(static=True, default=512)

    def __check_init__(self) -> None:
        read_count(self.count, "RandomFeatures.count", least=1)

    def short_name(self) -> str:
        return f"RandomFeatures({self.count})"

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model)
        require_memory(6 * self.count**2, data.y.dtype, self.short_name(), "Use fewer features.")
        return self

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        return self.condition(model, data, shift).evidence

    def condition(self, model: Model, data: Data, shift: bool = False) -> FeatureState:
        features = FeatureMap.of(jnp.tile(self.seed, 2), self.count, data)

        def moments(shared: Any, rows: RegressionRows, observed: Array) -> Moments:
            features, kernel = shared
            return Moments.of(features(kernel, rows.x), rows.residual, rows.noise, observed)

        shared, rows = (features, model.kernel), RegressionRows.of(model, data)
        fit = regress(
            sum_rows(moments, shared, rows, data.observed, rows_at_once(self.count)), shift
        )
        evidence = Evidence(fit.quadratic, fit.log_determinant, data.count, shift=fit.shift)
        jitter = jnp.where(data.observed, rows.noise - row_noise(model, data), 0).max()
        return FeatureState(
            features=features, weights=fit.weights, evidence=evidence, jitter=jitter
        )
