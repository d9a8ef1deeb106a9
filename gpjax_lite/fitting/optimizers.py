"""Optimisers as state machines that ask for one evaluation at a time.

With a single place where the objective is evaluated, it is compiled once, and no member of a
vmapped batch waits for another's line search.
"""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Int

from gpjax_lite._typing import Matrix, Number, Scalar, Vector
from gpjax_lite.fitting.curvature import InverseHessian
from gpjax_lite.fitting.optax_identity import ByValue
from gpjax_lite.fitting.tolerances import (
    ARMIJO,
    FEW_PARAMETERS,
    FIRST_STEP,
    FLAT_GRADIENT,
    FLAT_WITHOUT_GAIN,
    LAST_GAIN,
    LEAST_PREDICTED,
    LONGEST_STEP,
    MANY_WEIGHTS,
    NOISE_SHARE,
    SHORT_STEP,
    SMALL_NOISY_GRADIENT,
    STALLED_GAIN,
    STALLED_GRADIENT,
    STANDARD_ERRORS,
    WEIGHT_GAIN,
)
from gpjax_lite.inference.status import RUNNING, Status
from gpjax_lite.runtime.trees import select

_RECENT = optax.ema(0.98)  # averages noisy gradients over the last fifty steps or so


class Evaluation(NamedTuple):
    z: Vector
    loss: Scalar  # infinite if it or the gradient is not finite
    gradient: Vector
    error: Number = 0.0  # the standard error of the loss, if it is an estimate


def _largest(vector: Vector) -> Scalar:
    return jnp.abs(vector).max(initial=0)


class StepContext(NamedTuple):
    """What an optimiser knows of the problem."""

    lower: Vector
    upper: Vector
    resolution: Scalar  # changes in the loss below this are negligible, or rounding error
    loss: Callable[[Vector], Scalar] | None = None  # for an optimiser with its own line search
    effective: Callable[[Vector], Vector] = lambda change: change  # the part that alters the loss
    weights: np.ndarray | bool = False  # which coordinates are inducing points or a network's
    rows: Number = 0
    least_gain: float = 0.0  # as in `Settings`

    def projected_gradient(self, at: Evaluation) -> Vector:
        return jnp.where(self.free(at), at.gradient, 0)

    def free(self, at: Evaluation) -> Bool[Array, " p"]:
        """The coordinates that are not being pressed against a bound."""
        return jnp.where(at.gradient > 0, at.z > self.lower, at.z < self.upper)


class Move[M](NamedTuple):
    memory: M  # what the optimiser keeps for its next step
    z: Vector  # where to evaluate next
    stepped: Bool[Array, ""]  # whether the last evaluation became an iterate
    status: Int[Array, ""]
    missed: Number = 0.0  # if it stalled, the gain that the gradient predicted


class _LineSearch(NamedTuple):
    """An iterate, and the search along a direction from it."""

    base: Evaluation
    direction: Vector
    length: Scalar
    inverse_hessian: InverseHessian


class LBFGS(NamedTuple):
    """L-BFGS, projected onto the bounds, with a backtracking line search."""

    noisy: bool = False

    def start(self, z: Vector, guess: Matrix | None = None) -> _LineSearch:
        zero = jnp.zeros((), z.dtype)
        base = Evaluation(z, zero + jnp.inf, jnp.zeros_like(z), zero)
        return _LineSearch(base, jnp.zeros_like(z), zero, InverseHessian.empty(z, guess))

    def step(self, line: _LineSearch, new: Evaluation, context: StepContext) -> Move[_LineSearch]:
        base, finite = line.base, jnp.isfinite(new.loss)
        expected = -_dot(base.gradient, new.z - base.z)
        # If the loss is an estimate, the trapezoid rule on the gradients refines the gain.
        gain, slack = base.loss - new.loss, STANDARD_ERRORS * (base.error + new.error)
        by_slopes = (expected - _dot(new.gradient, new.z - base.z)) / 2
        gain = jnp.clip(by_slopes, gain - slack, gain + slack)
        accepted = finite & (gain >= ARMIJO * jnp.abs(expected))

        slope, onward = context.projected_gradient(new), self._update_direction(line, new, context)
        predicted = -_dot(slope, onward.direction)
        done = _largest(slope) < FLAT_GRADIENT
        done |= jnp.maximum(gain, predicted) < context.resolution
        if context.least_gain:
            least = context.least_gain + new.error / 4
            done |= (predicted < least) & (gain < 30 * least)
        if len(slope) <= FEW_PARAMETERS:
            done |= (predicted < LEAST_PREDICTED) & (gain < LAST_GAIN)

        # Backtrack to the minimum of the interpolating parabola.
        parabola = jnp.where(finite & (expected > gain), expected / (2 * (expected - gain)), 0)
        shortened = line._replace(length=line.length * jnp.clip(parabola, 0.1, 0.5))
        attainable = -_dot(base.gradient, line.direction)
        exhausted = shortened.length * attainable < context.resolution / 8
        attainable *= jnp.minimum(1, LONGEST_STEP / _largest(line.direction))
        stalled = attainable > jnp.maximum(STALLED_GAIN + slack, 100 * context.resolution)
        steepest = _largest(context.projected_gradient(base))
        stalled &= steepest > STALLED_GRADIENT
        failure = jnp.where(stalled, Status.STALLED, Status.CONVERGED)
        ending = jnp.where(accepted, Status.CONVERGED, jnp.where(finite, failure, Status.DIVERGED))

        line = select(accepted, onward, shortened)
        z = jnp.clip(line.base.z + line.length * line.direction, context.lower, context.upper)
        status = jnp.where(jnp.where(accepted, done, exhausted), ending, RUNNING)
        return Move(line, z, accepted, status, jnp.maximum(attainable, SHORT_STEP * steepest))

    def _update_direction(
        self, line: _LineSearch, new: Evaluation, context: StepContext
    ) -> _LineSearch:
        """Learn the curvature from an accepted step, and choose the next direction."""
        slope, moved = context.projected_gradient(new), new.z - line.base.z
        change = jnp.where(moved != 0, new.gradient - line.base.gradient, 0)
        # Powell's damping keeps the curvature positive without a second line-search condition.
        modelled = jnp.where(moved != 0, -line.length * line.base.gradient, 0)
        found, assumed = _dot(moved, change), _dot(moved, modelled)
        damping = jnp.where(found < 0.2 * assumed, 0.8 * assumed / (assumed - found), 1)
        learned = line.inverse_hessian.updated(moved, damping * change + (1 - damping) * modelled)
        under_way = jnp.isfinite(line.base.loss)
        inverse_hessian = select(under_way, learned, line.inverse_hessian)
        ascent = inverse_hessian.times(slope)
        outward = jnp.where(ascent > 0, new.z <= context.lower, new.z >= context.upper)
        direction = jnp.where(context.free(new) & ~outward, -ascent, 0)
        descends = _dot(direction, slope) < 0
        direction = jnp.where(descends, direction, -slope / jnp.maximum(_largest(slope), 1))
        reach = jnp.where(under_way, LONGEST_STEP, FIRST_STEP)
        return _LineSearch(
            new, direction, jnp.minimum(1, reach / _largest(direction)), inverse_hessian
        )


class _Stages(NamedTuple):
    line: _LineSearch
    recent_gain: Scalar  # a running mean of the gain per step
    held: Bool[Array, ""]  # whether the weights have stopped moving


class Staged(NamedTuple):
    """L-BFGS on all parameters while the gain is worthwhile, and then with the weights held.

    Inducing points and network weights can improve slightly for thousands of steps, or stall where
    the loss is not smooth. Neither should keep the other parameters from their optimum.
    """

    noisy: bool = False

    def start(self, z: Vector, guess: Matrix | None = None) -> _Stages:
        return _Stages(LBFGS().start(z), jnp.zeros((), z.dtype), jnp.array(False))

    def step(self, stages: _Stages, new: Evaluation, context: StepContext) -> Move[_Stages]:
        line, recent_gain, held = stages
        lower, upper = (jnp.where(held & context.weights, new.z, end) for end in context[:2])
        move = LBFGS().step(line, new, context._replace(lower=lower, upper=upper))
        share = jnp.minimum(jnp.sum(context.weights) / MANY_WEIGHTS, 1).astype(recent_gain.dtype)
        worthwhile = WEIGHT_GAIN * context.rows * share
        gain = jnp.where(jnp.isfinite(line.base.loss), line.base.loss - new.loss, 100 * worthwhile)
        recent_gain = jnp.where(move.stepped, 0.9 * recent_gain + 0.1 * gain, recent_gain)
        hold = ~held & ((move.status != RUNNING) | (recent_gain < worthwhile))
        z = jnp.where(hold, move.memory.base.z, move.z)
        stages = _Stages(select(hold, LBFGS().start(z), move.memory), recent_gain, held | hold)
        return Move(stages, z, move.stepped, jnp.where(hold, RUNNING, move.status), move.missed)


class _OptaxMemory(NamedTuple):
    inner: optax.OptState
    loss: Scalar  # at the last iterate
    recent: optax.OptState  # the running mean and mean square of the gradient


class Optax(NamedTuple):
    """Any optax optimiser, projected onto the bounds."""

    optimizer: ByValue
    noisy: bool = False  # whether the loss is an estimate, so that the last iterate is the best
    steps: int = 0  # the step from which convergence is tested, if the loss is noisy

    def start(self, z: Vector, guess: Matrix | None = None) -> _OptaxMemory:
        nothing = jnp.full((), jnp.inf, z.dtype)
        return _OptaxMemory(self.optimizer.init(z), nothing, _RECENT.init((z, z)))

    def step(
        self, memory: _OptaxMemory, new: Evaluation, context: StepContext
    ) -> Move[_OptaxMemory]:
        slope, recent = context.projected_gradient(new), memory.recent
        update, inner = self.optimizer.update(
            slope, memory.inner, new.z, value=new.loss, grad=slope, value_fn=context.loss
        )
        z = jnp.clip(new.z + jnp.asarray(update, new.z.dtype), context.lower, context.upper)
        unchanged = jnp.abs(memory.loss - new.loss) < context.resolution
        done = _largest(slope) < jnp.where(unchanged, FLAT_WITHOUT_GAIN, FLAT_GRADIENT)
        if self.noisy:
            # It has converged if, at the end, each mean gradient is small or only noise.
            averages, recent = _RECENT.update((slope, slope**2), recent)
            mean, square = jax.tree.leaves(averages)
            settled = mean**2 <= NOISE_SHARE * square + (SMALL_NOISY_GRADIENT * context.rows) ** 2
            count = optax.tree.get(recent, "count")
            done = (count > self.steps) & (settled | context.weights).all()
        finite = jnp.isfinite(new.loss)
        status = jnp.where(finite, jnp.where(done, Status.CONVERGED, RUNNING), Status.DIVERGED)
        return Move(_OptaxMemory(inner, new.loss, recent), z, finite, status)


class Optimizer[M](Protocol):
    """`step` takes the evaluation that it last asked for, and asks for the next.

    `start` may be given a guess at the inverse Hessian, which it is free to ignore.
    """

    @property
    def noisy(self) -> bool: ...
    def start(self, z: Vector, guess: Matrix | None = None, /) -> M: ...
    def step(self, memory: M, new: Evaluation, context: StepContext, /) -> Move[M]: ...


def _dot(a: Vector, b: Vector) -> Scalar:
    return (a * b).sum()
