"""Inference in linear time along one column."""

import functools
import warnings
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import (
    AbstractInference,
    AbstractState,
    Evidence,
    Model,
    require_gaussian,
    residual,
)
from gpjax_lite.inference.state_space import block_kalman, row_kalman
from gpjax_lite.inference.state_space.block_smoother import Smoother
from gpjax_lite.inference.state_space.process import Factor, Process, expand, time_column
from gpjax_lite.inference.state_space.row_kalman import RowSmoother
from gpjax_lite.inference.state_space.scan import Segment, accumulate
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.sorting import sort_order
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import Constant
from gpjax_lite.model.kernels.stationary import Periodic
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.search_ranges import SearchRange
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import is_concrete
from gpjax_lite.runtime.tuning import tuning

_TOLERANCE = 1e-6  # the share of a Periodic's variance that its series may leave out
_ALONE, _IN_PRODUCT, _MOST = 32, 16, 1024  # harmonics
_WIDEST = 5000  # states and features


class StateSpaceState(AbstractState):
    """The smoothed state at each piece of the sorted rows and, if it is narrow, at each row."""

    smoother: Smoother
    by_rows: RowSmoother | None
    order: Int[Array, " n"]
    evidence: Evidence
    jitter: Scalar
    method: "StateSpace"
    cramped: dict[str, Bool[Array, ""]]  # which lengthscales are as short as the series allows

    def predict(
        self, model: Model, data: Data, x: Float[Array, "m d"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        process, column = self.method.process(model, data)
        method = self.smoother.joint if full_cov else (self.by_rows or self.smoother).marginals
        return method(process, x[:, column])

    def solve(self, model: Model, data: Data, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
        """`K⁻¹ rhs`, which is the gradient of half the quadratic form."""

        def half(values: Array) -> Array:
            return jnp.trace(self.method.filter(model, data, values, self.order).information) / 2

        return map_rows(lambda rows: jax.grad(half)(rows.T).T, rhs.T, size=64).T

    def leave_one_out(self, model: Model, data: Data) -> Normal:
        rank = jnp.argsort(self.order)
        weights, precision = self.smoother.precisions(self.method.process(model, data)[0])
        variance = 1 / jnp.where(data.observed, precision[rank], 1)
        return Normal(jnp.where(data.observed, data.y, 0) - weights[rank] * variance, variance)

    def check(self) -> None:
        for path, count in self.method.counts:
            if self.cramped[path]:
                warnings.warn(
                    f"{path}.lengthscale is at {_shortest(count):.3g}, the shortest that {count} "
                    "harmonics resolve. A sharper pattern may fit better: "
                    f"pass StateSpace(harmonics={2 * count}).",
                    stacklevel=3,
                )


class StateSpace(AbstractInference):
    """Matérn, Brownian, periodic and polynomial kernels on one column, in O(n) time and memory.

    Args:
        harmonics: How many each `Periodic` keeps. With h of them, its lengthscale can be as short
            as about 5 / h, and its error is at most 1e-6 of its variance. By default 32, or 16 in
            a product, doubled until they serve a given lengthscale or lower bound.
        parallel: Whether to filter in logarithmic depth. By default, on any device but a CPU.
    """

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True

    harmonics: int | None = eqx.field(static=True, default=None)
    parallel: bool | None = eqx.field(static=True, default=None)
    counts: tuple[tuple[str, int], ...] = eqx.field(static=True, default=(), repr=False)

    def __check_init__(self) -> None:
        if self.harmonics is not None:
            read_count(self.harmonics, "harmonics", least=1)
        if self.parallel not in (None, True, False):
            raise ValueError(f"parallel is {self.parallel!r}, but must be True, False or None.")

    def resolve(self, model: Model, data: Data) -> Self:
        require_gaussian(self, model)
        products, counts = _products(model, data), {}
        time_column(products)
        for product in products:
            alone = sum(type(factor.kernel) is not Constant for factor in product) == 1
            for factor in (f for f in product if type(f.kernel) is Periodic):
                count = self._harmonics(factor, _ALONE if alone else _IN_PRODUCT)
                counts[factor.path] = min(count, counts.get(factor.path, count))
        return type(self)(self.harmonics, self.parallel, tuple(counts.items()))

    def narrow(self, model: Model, ranges: dict[str, SearchRange]) -> dict[str, SearchRange]:
        limits = {f"{path}.lengthscale": _shortest(count) for path, count in self.counts}
        return {
            name: r._replace(lower=jnp.maximum(r.lower, limits[name])) if name in limits else r
            for name, r in ranges.items()
        }

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        return self.training_step(model, data, self.start_training(model, data), shift)[0]

    def start_training(
        self, model: Model, data: Data, batch_size: Any = None, key: PRNGKeyArray | None = None
    ) -> Int[Array, " n"]:
        """The order of the rows, so that a fit sorts them once."""
        return sort_order(data.x[:, time_column(_products(model, data)), None], data.observed)

    def training_step(
        self, model: Model, data: Data, state: Any, shift: bool
    ) -> tuple[Evidence, Any]:
        values = [residual(model, data)] + [jnp.ones_like(data.y)] * shift
        return _evidence(self.filter(model, data, jnp.stack(values, axis=1), state), data), state

    def condition(self, model: Model, data: Data) -> StateSpaceState:
        order, values = self.start_training(model, data), residual(model, data)[:, None]
        process, blocks, _ = self._cut(model, data, values, order, by_rows=False)
        _, pieces, narrow = self._cut(
            model, data, values, order, process.size <= tuning().smoothed_state
        )
        smoother = Smoother.of(process, blocks, self._parallel, once=narrow)
        cramped = {path: room < 1.001 for path, room in self._room(model).items()}
        return StateSpaceState(
            smoother=smoother,
            by_rows=RowSmoother.of(process, pieces, self._parallel) if narrow else None,
            order=order,
            evidence=_evidence(smoother.total, data),
            jitter=smoother.total.jitter,
            method=self,
            cramped=cramped,
        )

    def process(self, model: Model, data: Data) -> tuple[Process, int]:
        """The kernel's state-space form, NaN if a series is too short, and its column."""
        products, dtype = _products(model, data), data.y.dtype
        process = Process.of(products, dict(self.counts), dtype)
        _require_narrow(process, data)
        accurate = jnp.array([room > 0.999 for room in self._room(model).values()], bool).all()
        first, *others = process.dynamic
        first = first._replace(variances=first.variances + jnp.where(accurate, 0, np.nan))
        return process._replace(dynamic=[first, *others]), time_column(products)

    def filter(self, model: Model, data: Data, values: Array, order: Array) -> Segment:
        """`valuesᵀ K⁻¹ values` and `log|K|`."""
        process, pieces, by_rows = self._cut(model, data, values, order, values.shape[1] < 3)
        total, _ = accumulate(
            lambda piece: piece if by_rows else block_kalman.Block.of(process, piece).segment,
            row_kalman.segments(process, pieces) if by_rows else pieces,
            block_kalman.beginning(process, pieces),
            parallel=self._parallel,
        )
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

    def _room(self, model: Any) -> dict[str, Scalar]:
        """Each periodic lengthscale, over the shortest that its series serves."""
        declared = parameters(model) if self.counts else {}
        return {p: declared[f"{p}.lengthscale"].value.sum() / _shortest(n) for p, n in self.counts}

    def _harmonics(self, factor: Factor, default: int) -> int:
        """Enough for the lengthscale and its lower bound, where those can be read."""
        declared = parameters(factor.kernel)["lengthscale"]
        given = [declared.limits[0]] + ([] if declared.spec.left_out else [declared.value])
        given = [v if is_concrete(v) else jax.lax.stop_gradient(v) for v in given]  # under `grad`
        known = [np.asarray(v).min() for v in given if is_concrete(v)]
        least = min((v for v in known if v > 0), default=np.inf)
        count = int(self.harmonics or dict(self.counts).get(factor.path, default))
        while least < 0.999 * _shortest(count):
            if self.harmonics or count >= _MOST:
                advice = "Raise harmonics, or use" if self.harmonics else "Use"
                raise ValueError(
                    f"{factor.path}.lengthscale reaches {least:.3g}, but {count} harmonics resolve "
                    f"no less than {_shortest(count):.3g}. {advice} inference=Iterative()."
                )
            count *= 2
        return count


def _products(model: Model, data: Data) -> list[list[Factor]]:
    return expand(model.kernel, list(range(data.x.shape[1])))


def _evidence(total: Segment, data: Data) -> Evidence:
    """From the residuals' column and, to solve for a shift, a column of ones."""
    inner = total.information
    if len(inner) == 1:
        return Evidence(inner[0, 0], total.log_determinant, data.count)
    shift = best_intercept(inner)
    quadratic = inner[0, 0] - shift * inner[0, 1]
    return Evidence(quadratic, total.log_determinant, data.count, shift=shift)


def _require_narrow(process: Process, data: Data) -> None:
    width, rows = process.size + process.feature_count, len(data.y)
    task = f"This kernel's state-space form, with {width:,} states,"
    advice = "Use fewer harmonics or products, or inference=Iterative() or SGPR(inducing)."
    if width > _WIDEST:
        raise ValueError(f"{task} is past the limit of {_WIDEST:,}. {advice}")
    entries = 4 * block_kalman.block_count(process, rows) * process.size * width
    require_memory(entries, data.y.dtype, task, advice)


@functools.cache
def _shortest(harmonics: int) -> float:
    """The least lengthscale at which so many harmonics meet the tolerance, with a little room."""

    def excess(lengthscale: float) -> float:
        dropped = scipy.special.ive(np.arange(harmonics + 1, 4 * harmonics + 20), lengthscale**-2)
        return 2 * dropped.sum() - _TOLERANCE

    return 1.002 * scipy.optimize.brentq(excess, 1 / harmonics, 100)
