"""Inference in linear time along one column."""

import functools
from collections.abc import Callable
from typing import ClassVar, Self, final

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import AbstractInference, AbstractTrainer, Stage, method_of
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.solver_state import AbstractSolverState, gaussian_leave_one_out
from gpjax_lite.inference.state import Prediction
from gpjax_lite.inference.state_space import block_kalman, row_kalman
from gpjax_lite.inference.state_space.block_kalman import Block
from gpjax_lite.inference.state_space.block_smoother import Smoother
from gpjax_lite.inference.state_space.harmonics import (
    MOST_GIVEN,
    count_harmonics,
    has_unknown_lengthscale,
)
from gpjax_lite.inference.state_space.process import Process
from gpjax_lite.inference.state_space.row_kalman import RowSmoother
from gpjax_lite.inference.state_space.scan import Segment, accumulate
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.sorting import sort_order
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.normal_form import Factor, factors_of, sum_of_products
from gpjax_lite.model.kernels.state_space import shortest_lengthscale
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.search_ranges import SearchRange
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import with_fields
from gpjax_lite.runtime.tuning import tuning

_WIDEST = 5000  # states and features
_RESERVES, _RESERVED_ENTRIES = (8, 4, 2), 2**27
_ROW_WORK, _STAGED_WORK = 400, 1e8  # An evaluation that takes this many pays for a first stage.
_REFINEMENT, _REFIT_WORK = 4, 2e9  # times the harmonics; multiplications in one evaluation


class StateSpaceState(AbstractSolverState):
    """The smoothed state at each piece of the sorted rows and, if it is narrow, at each row."""

    smoother: Smoother
    by_rows: RowSmoother | None
    order: Int[Array, " n"]
    evidence: Evidence
    jitter: Scalar
    method: "StateSpace"

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        def by(state: StateSpaceState) -> Prediction:
            process, column = state.method.process(model, data)
            smoother = state.smoother
            method = smoother.joint if full_cov else (state.by_rows or smoother).marginals
            return method(process, x[:, column])

        return self._ask(by, model, data)

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`, which is the gradient of half the quadratic form."""

        def by(method: StateSpace) -> Array:
            def half(values: Array) -> Array:
                return jnp.trace(method.filter(model, data, values, self.order).information) / 2

            return map_rows(lambda rows: jax.grad(half)(rows.T).T, rhs.T, size=64).T

        return self.method.with_enough_harmonics(model, lambda: by(self.method), by)

    def inverse_diagonal(self, model: Model, data: Data) -> Vector:
        return self._noise_posterior(model, data)[1]

    def leave_one_out(self, model: Model, data: Data) -> Normal:
        return gaussian_leave_one_out(data, *self._noise_posterior(model, data))

    def _noise_posterior(self, model: Model, data: Data) -> tuple[Vector, Vector]:
        """`K⁻¹ (y - mean)` and the diagonal of `K⁻¹`, which one pass gives together."""
        rank = jnp.argsort(self.order)
        weights, diagonal = self._ask(
            lambda state: state.smoother.precisions(state.method.process(model, data)[0]),
            model,
            data,
        )
        return weights[rank], diagonal[rank]

    def _ask[T](self, question: Callable[["StateSpaceState"], T], model: Model, data: Data) -> T:
        """The answer of this state, or of one with more harmonics if it has too few."""
        return self.method.with_enough_harmonics(
            model, lambda: question(self), lambda method: question(method.condition(model, data))
        )


class _SortedRows(AbstractTrainer):
    """Keeps the order of the rows, so that a fit sorts them once."""

    order: Int[Array, " n"]

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        method, declared = method_of(model, StateSpace), parameters(model)
        if not any(declared[f"{path}.lengthscale"].spec.fixed for path, _ in method.counts):
            method = with_fields(method, reserve=1)  # The search keeps within the harmonics' reach.
        return self.evidence(method, model, data, profile_mean), self

    def evidence(
        self, method: "StateSpace", model: Model, data: Data, profile_mean: bool
    ) -> Evidence:
        values = jnp.stack([model.residual(data)] + [jnp.ones_like(data.y)] * profile_mean, axis=1)

        def by(method: StateSpace) -> Evidence:
            return method.summarise(model, data, method.filter(model, data, values, self.order))

        return method.with_enough_harmonics(model, lambda: by(method), by)


class StateSpace(AbstractInference):
    """Matérn, Brownian, periodic and polynomial kernels on one column, in O(n) time and memory.

    Args:
        harmonics: How many each `Periodic` keeps. With h of them, its lengthscale can be as short
            as about 5 / h, and its error is at most 1e-6 of its variance. By default 32, or 16 in
            a product, doubled until they serve a given lengthscale or lower bound.
        parallel: Whether to filter in logarithmic depth. By default, on any device but a CPU.

    Raises:
        ValueError: If `harmonics` is not a positive integer.

    References:
        Hartikainen and Särkkä (2010), "Kalman filtering and smoothing solutions to temporal
            Gaussian process regression models".
        Solin and Särkkä (2014), "Explicit link between periodic covariance functions and state
            space models".
        Särkkä and García-Fernández (2021), "Temporal parallelization of Bayesian smoothers".
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    harmonics: int | None = eqx.field(static=True, default=None)
    parallel: bool | None = eqx.field(static=True, default=None)
    # The harmonics of each periodic factor by path, as `resolve` last chose them.
    counts: tuple[tuple[str, int], ...] = eqx.field(static=True, default=(), init=False, repr=False)
    # How many times as many stand ready, in case a lengthscale that was traced is too short.
    reserve: int = eqx.field(static=True, default=1, init=False, repr=False)

    def __check_init__(self) -> None:
        if self.harmonics is not None:
            read_count(self.harmonics, "harmonics", least=1, most=MOST_GIVEN)
        if self.parallel not in (None, True, False):
            raise ValueError(f"parallel is {self.parallel!r}, but must be True, False or None.")

    def resolve(self, model: Model, data: Data) -> Self:
        model.require_independent_noise()
        products = _products(model, data)
        _time_column(products)
        counts = count_harmonics(products, self.harmonics, dict(self.counts))
        method = with_fields(self, counts=tuple(counts.items()), reserve=1)
        if has_unknown_lengthscale(products):
            fitting = (f for f in _RESERVES if method._widened(f)._is_modest(model, data))
            return with_fields(method, reserve=next(fitting, 1))
        return method

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        size, width = self._sizes(model, data)
        pays = len(data.y) * (_ROW_WORK + width * (size + width)) > _STAGED_WORK
        return Stage(self, max(len(data.y) // 32, 4096)) if pays else None

    def refined(self, status: Status, model: Model, data: Data) -> Self | None:
        if status != Status.FEW_HARMONICS or self.harmonics is not None:
            return None
        finer = self._widened(_REFINEMENT)
        size, width = finer._sizes(model, data)
        return finer if len(data.y) * width * (size + width) <= _REFIT_WORK else None

    def with_enough_harmonics[T](
        self, model: Model, usual: Callable[[], T], widened: Callable[[Self], T]
    ) -> T:
        """`usual()`, or `widened(method)` if a traced lengthscale of `model` is too short for it.

        In the second case, `method` is this one with more harmonics.
        """
        if self.reserve == 1:
            return usual()
        # Under `vmap`, a condition for each member would make them all pay for both branches.
        too_few = eqxi.unvmap_any((self._lengthscale_margins(model) < 0.999).any())
        return jax.lax.cond(
            too_few, jax.checkpoint(lambda: widened(self._widened(self.reserve))), usual
        )

    def _widened(self, factor: int) -> Self:
        return with_fields(self, counts=tuple((k, n * factor) for k, n in self.counts), reserve=1)

    def _sizes(self, model: Model, data: Data) -> tuple[int, int]:
        """The number of states, and that of states and features."""

        def sizes(model: Model) -> tuple[int, int]:
            process = Process.of(_products(model, data), dict(self.counts), data.y.dtype)
            return process.size, process.size + process.feature_count

        return eqx.filter_eval_shape(sizes, model)

    def _is_modest(self, model: Model, data: Data) -> bool:
        """Whether its arrays are small enough to set aside, though they may never be used."""
        size, width = self._sizes(model, data)
        entries = len(data.y) * (width + size * width / 32)
        return width <= _WIDEST // 4 and entries <= _RESERVED_ENTRIES

    def explain(self, status: Status) -> str:
        if status != Status.FEW_HARMONICS:
            return status.message
        return f"{status.message}, as in StateSpace(harmonics={2 * max(n for _, n in self.counts)})"

    def restrict_ranges(self, ranges: dict[str, SearchRange]) -> dict[str, SearchRange]:
        limits = {f"{path}.lengthscale": shortest_lengthscale(count) for path, count in self.counts}
        return {
            name: r._replace(lower=jnp.maximum(r.lower, limits[name])) if name in limits else r
            for name, r in ranges.items()
        }

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        rows = _SortedRows(_sort(model, data))
        return rows.evidence(self, model, data, profile_mean)

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        return _SortedRows(_sort(model, data))

    def summarise(self, model: Model, data: Data, total: Segment) -> Evidence:
        """The evidence of `model` on `data`, from the `total` that `filter` returns.

        The filtered columns are the residuals and, to profile the mean, a column of ones.
        """
        inner, margins = total.information, self._lengthscale_margins(model)
        intercept = best_intercept(*inner[1]) if len(inner) > 1 else 0.0
        quadratic = inner[0, 0] - intercept * inner[0, -1]
        diagnosis = unless((margins >= 1.001).all(), Status.FEW_HARMONICS)
        return Evidence(
            quadratic, total.log_determinant, data.count, intercept=intercept, diagnosis=diagnosis
        )

    @final
    def condition(self, model: Model, data: Data) -> StateSpaceState:
        order, values = _sort(model, data), model.residual(data)[:, None]
        process, blocks, _ = self._cut(model, data, values, order, by_rows=False)
        _, pieces, narrow = self._cut(
            model, data, values, order, process.size <= tuning().smoothed_state
        )
        smoother = Smoother.of(process, blocks, self._parallel, once=narrow)
        return StateSpaceState(
            smoother=smoother,
            by_rows=RowSmoother.of(process, pieces, self._parallel) if narrow else None,
            order=order,
            evidence=self.with_enough_harmonics(
                model,
                lambda: self.summarise(model, data, smoother.total),
                lambda method: method.evidence(model, data),
            ),
            jitter=smoother.total.jitter,
            method=self,
        )

    def process(self, model: Model, data: Data) -> tuple[Process, int]:
        """The state-space form of the kernel of `model`, and the column of `data` that it reads."""
        products, dtype = _products(model, data), data.y.dtype
        process = Process.of(products, dict(self.counts), dtype)
        _require_narrow(process, data)
        return process, _time_column(products)

    def filter(self, model: Model, data: Data, values: Array, order: Array) -> Segment:
        """Run the Kalman filter, for `valuesᵀ K⁻¹ values` and `log|K|`.

        Args:
            model: The model, with its values in the dtype of the data.
            data: The n training rows.
            values: The columns to filter, of shape `(n, k)`.
            order: The permutation that sorts the rows in time.

        Returns:
            A summary of all the rows, with those two as `information` and `log_determinant`.
        """
        process, pieces, by_rows = self._cut(model, data, values, order, values.shape[1] < 3)
        if by_rows:
            join = functools.partial(accumulate, lambda s: s, row_kalman.segments(process, pieces))
        else:
            join = functools.partial(accumulate, lambda p: Block.of(process, p).segment, pieces)
        first = block_kalman.beginning(process, pieces)
        total, _ = join(first, lambda segment, before: None, parallel=self._parallel)
        return block_kalman.integrate_weights(process, total)

    def _cut(
        self, model: Model, data: Data, values: Array, order: Array, by_rows: bool
    ) -> tuple[Process, block_kalman.Piece, bool]:
        process, column = self.process(model, data)
        lane_count = by_rows and row_kalman.lane_count(process, len(order), self._parallel)
        count = lane_count or block_kalman.block_count(process, len(order))
        pieces = block_kalman.cut(model, data, data.x[:, column], values, order, count)
        return process, pieces, bool(lane_count)

    @property
    def _parallel(self) -> bool:
        return tuning().parallel_scan if self.parallel is None else self.parallel

    def _lengthscale_margins(self, model: Model) -> Vector:
        """Each periodic lengthscale, over the shortest that its series resolves."""
        declared = parameters(model) if self.counts else {}
        lengthscales = ((declared[f"{path}.lengthscale"].value, n) for path, n in self.counts)
        return jnp.array([value.sum() / shortest_lengthscale(n) for value, n in lengthscales])


def _products(model: Model, data: Data) -> list[list[Factor]]:
    """The kernel multiplied out. Refuses what has no state-space form."""
    for kernel, *_ in factors_of(model.kernel, data.x.shape[1]):
        if not (kernel.has_state_space or kernel.is_white):
            raise Unsupported(
                f"StateSpace cannot represent {kernel.short_name()}. It takes the Matérns, "
                "Brownian, Periodic, Constant, Linear, Polynomial, White, any kernel with a "
                "state_space method, and their sums and products. Use one of those, or "
                "inference=Exact(), Iterative() or SGPR(inducing)."
            )
    return sum_of_products(model.kernel, data.x.shape[1])


def _time_column(products: list[list[Factor]]) -> int:
    """The one column of x that the kernel reads."""
    columns = sorted({c for product in products for factor in product for c in factor.columns})
    if len(columns) > 1:
        raise Unsupported(
            f"StateSpace works along one column, and the kernel reads columns {columns} of x. "
            "Use kernel.on(column), or inference=Kronecker() on a grid, Iterative() or "
            "SGPR(inducing)."
        )
    return max(columns, default=0)


def _sort(model: Model, data: Data) -> Int[Array, " n"]:
    return sort_order(data.x[:, _time_column(_products(model, data)), None], data.observed)


def _require_narrow(process: Process, data: Data) -> None:
    width, rows = process.size + process.feature_count, len(data.y)
    task = f"This kernel's state-space form, with {width:,} states,"
    advice = "Use fewer harmonics or products, or inference=Iterative() or SGPR(inducing)."
    if width > _WIDEST:
        raise ValueError(f"{task} is past the limit of {_WIDEST:,}. {advice}")
    entries = 4 * block_kalman.block_count(process, rows) * process.size * width
    require_memory(entries, data.y.dtype, task, advice)
