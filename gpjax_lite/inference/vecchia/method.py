"""The method, and its posterior."""

from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import AbstractTrainer, Stage
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.kriging import Kriging, LocalSmoother
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.pathwise import PathwiseDraws, draw_with_misfit
from gpjax_lite.inference.seeded import AbstractSeeded
from gpjax_lite.inference.smoothers import AbstractSmoother
from gpjax_lite.inference.solver_state import AbstractSolverState
from gpjax_lite.inference.state import Prediction
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.inference.vecchia.likelihood import (
    KeptNeighbours,
    Neighbourhoods,
    Sums,
    floored_noise,
)
from gpjax_lite.linalg.last_row import last_row, masked_block
from gpjax_lite.linalg.operators import NormalMatrix, Sparse
from gpjax_lite.model.kernels.normal_form import has_separate_terms
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import stop_gradient, with_fields

_FEW_COLUMNS = 3
_MOST_EXCESS = 1.3  # of a predictive variance, over that from many more neighbours
_LARGE = 20_000  # rows, from which predictions in few columns spare neighbours
_SUBSAMPLE = 4000  # rows, on which a larger fit begins
_MANY_ROWS = 2000  # Beyond this, the uncertainty of a fit is so small that it needs few neighbours.


class VecchiaState(AbstractSolverState):
    """The rows for predictions, and a sparse B for which `BᵀB` stands for K⁻¹."""

    kriging: Kriging
    order: Int[Array, " n"]  # of the rows in both
    root: Sparse
    evidence: Evidence
    jitter: Scalar

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        return self.predict_related(model, model, data, x, full_cov)

    def predict_related(
        self, model: Model, other: Model, data: Data, x: Inputs, full_cov: bool
    ) -> Prediction:
        targets = model.residual(data)[self.order, None]
        change, covariance = self.kriging.predict(other.kernel, targets, x, full_cov)
        return change[:, 0], covariance

    def solve(self, model: Model, data: Data, rhs: Matrix) -> Matrix:
        return self._restored(NormalMatrix(self.root).times(data.masked(rhs)[self.order]))

    def inverse_diagonal(self, model: Model, data: Data) -> Vector:
        squares = with_fields(self.root, entries=self.root.entries**2)
        return self._restored(squares.transposed(jnp.ones_like(data.x[:, :1]))[:, 0])

    def smooth(self, model: Model, data: Data, targets: Matrix) -> tuple[AbstractSmoother, Matrix]:
        kriging = self.kriging
        if len(data.y) > _MANY_ROWS:
            kriging = with_fields(kriging, size=min(kriging.size, len(self.root.entries)))
        return LocalSmoother(kriging, targets[self.order]), self.solve(model, data, targets)

    def smoother_weights(self, model: Model, data: Data, x: Inputs) -> Matrix:
        def weights(point: Array) -> Vector:
            def mean(y: Vector) -> Scalar:
                return self.kriging.predict(model.kernel, y[:, None], point[None], False)[0].sum()

            return self._restored(jax.grad(mean)(jnp.zeros_like(data.y)))

        return jax.vmap(weights)(x)

    def draw_functions(
        self, model: Model, data: Data, key: PRNGKeyArray, count: int, num_features: int
    ) -> PathwiseDraws:
        prior, misfit = draw_with_misfit(model, data, self.jitter, key, count, num_features)
        targets = data.masked(misfit)[self.order]
        return PathwiseDraws(prior, data.x, None, LocalSmoother(self.kriging, targets))

    def _restored(self, rows: Array) -> Array:
        return jnp.zeros_like(rows).at[self.order].set(rows)


class Vecchia(AbstractSeeded):
    """Vecchia's (1988) approximation: any kernel on scattered data, in O(n) time and memory.

    The rows are put in random order, and each is conditioned on its nearest earlier ones. Nearness
    is measured in the kernel's lengthscales, as by Katzfuss, Guinness and Lawrence (2022).

    Args:
        neighbors: For each row in the likelihood. By default 15, or 31 with more than 3 columns.
            With n - 1, the method equals `Exact`.
        prediction_neighbors: For each new point. By default 13 times as many, or 6 times with over
            20,000 rows of up to 3 columns, but no more than 500 unless `neighbors` is.
        key: Varies the order. Without it, the order is always the same.

    Raises:
        ValueError: If `neighbors` is not a positive integer.

    References:
        Vecchia (1988), "Estimation and model identification for continuous spatial processes".
        Katzfuss, Guinness and Lawrence (2022), "Scaled Vecchia approximation for fast
            computer-model emulation".
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True
    accepts_padding: ClassVar[bool] = True
    accepts_minibatches: ClassVar[bool] = True

    neighbors: int | None = eqx.field(static=True, default=None)
    prediction_neighbors: int | None = eqx.field(static=True, default=None, kw_only=True)

    def __check_init__(self) -> None:
        for name in ("neighbors", "prediction_neighbors"):
            if getattr(self, name) is not None:
                read_count(getattr(self, name), name, least=1)

    def counts(self, data: Data) -> tuple[int, int]:
        """The numbers of neighbours for `data`: in the likelihood, and in predictions."""
        few, rows = data.x.shape[1] <= _FEW_COLUMNS, len(data.y)
        own = self.neighbors or (15 if few else 31)
        times = 6 if few and rows > _LARGE else 13
        more = self.prediction_neighbors or max(min(own * times, 500), own + 1)
        return min(own, rows - 1), min(more, rows)

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_gaussian()
        (own, more), rows = self.counts(data), len(data.y)
        entries = 8 * rows * (own + data.x.shape[1]) + 32 * max(own, more) ** 2
        task = f"Vecchia on {rows:,} rows with {own:,} neighbours"
        require_memory(entries, data.y.dtype, task, "Lower neighbors or prediction_neighbors.")
        return self

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        near = self._neighbourhoods(model, data)
        data = near.arranged(data)
        return Sums.of(model, data, near.groups, data.observed).evidence(data.count, profile_mean)

    @final
    def condition(self, model: Model, data: Data) -> VecchiaState:
        near, kernel, size = (
            self._neighbourhoods(model, data),
            model.observed_kernel,
            self.counts(data)[1],
        )
        data, groups = near.arranged(data), near.groups
        noise, observed = floored_noise(model, data, groups.shape[1]), data.observed

        def regress(group: Array) -> Vector:
            rows, used = jnp.maximum(group, 0), (group >= 0) & observed[group[-1]]
            prior = kernel.evaluate_block(data.x[rows], data.x[rows])
            return jnp.where(used, last_row(masked_block(prior, noise[rows], used)), 0)

        entries = map_rows(
            jax.vmap(regress), groups, size=rows_at_once(groups.shape[1] ** 2, 2**17, 8)
        )
        root = Sparse(jnp.maximum(groups, 0).T, entries.T, len(groups))
        quadratic = (root.times(model.residual(data)[:, None]) ** 2).sum()
        evidence = Evidence(
            quadratic, -2 * jnp.log(data.masked(entries[:, -1], 1)).sum(), data.count
        )
        kriging = Kriging(
            kernel, data.x, floored_noise(model, data, size), observed, near.sample, size
        )
        if size < len(groups) and has_separate_terms(kernel, data.x.shape[1]):
            is_enough = ~(stop_gradient(kriging).excess_variance() > _MOST_EXCESS)
            diagnosis = unless(is_enough, Status.FEW_NEIGHBOURS).astype(data.y.dtype)
            evidence = evidence._replace(diagnosis=diagnosis)
        jitter = data.masked(kriging.noise - model.noise_variance(data)).max()
        return VecchiaState(
            kriging=kriging, order=near.order, root=root, evidence=evidence, jitter=jitter
        )

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        near = self._neighbourhoods(model, data)
        return KeptNeighbours.of(model, near, self.seed, batch_size, key)

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        return Stage(self, _SUBSAMPLE) if len(data.y) > 2 * _SUBSAMPLE else None

    def _neighbourhoods(self, model: Model, data: Data) -> Neighbourhoods:
        return Neighbourhoods.of(model, data, self.counts(data)[0], self.seed)
