"""Optimisers as state machines that ask for one evaluation at a time.

With a single place where the objective is evaluated, it is compiled once, and no member of a
vmapped batch waits for another's line search.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Int

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.inference.status import RUNNING, Status
from gpjax_lite.runtime.trees import select

_FLAT = 3e-4  # a gradient, in log likelihood per unit step, that counts as zero
_FIRST, _LONGEST = 0.5, 3.0  # the furthest that a coordinate moves in the first step, and in any
_ARMIJO = 1e-4
_WORTHWHILE = 1e-5  # the gain, per row and step, for which many weights are worth moving
_FEW = 4  # parameters: the curvature is then known well enough to trust the forecast gain
_RECENT: Any = optax.ema(0.98)


class Evaluation(NamedTuple):
    z: Vector
    loss: Scalar  # infinite if it or the gradient is not finite
    gradient: Vector
    error: Any = 0.0  # the standard error of the loss, if it is an estimate


class StepContext(NamedTuple):
    """What a stepper knows of the problem."""

    lower: Vector
    upper: Vector
    resolution: Scalar  # changes in the loss below this are negligible, or rounding error
    loss: Any = None  # as a function, for an optimiser with its own line search
    effective: Callable[[Vector], Vector] = lambda change: change  # the part that alters the loss
    weights: Any = False  # which coordinates are inducing points or a network's
    rows: Any = 0

    def free(self, at: Evaluation) -> Bool[Array, " p"]:
        """The coordinates that are not being pressed against a bound."""
        return jnp.where(at.gradient > 0, at.z > self.lower, at.z < self.upper)


class Move(NamedTuple):
    state: Any
    z: Vector  # where to evaluate next
    stepped: Bool[Array, ""]  # whether the last evaluation became an iterate
    status: Int[Array, ""]


def _largest(vector: Vector) -> Scalar:
    return jnp.abs(vector).max(initial=0)


class _Line(NamedTuple):
    """An iterate, and the search along a direction from it."""

    base: Evaluation
    direction: Vector
    length: Scalar
    memory: Any


class LBFGS(NamedTuple):
    """optax's L-BFGS directions, projected onto the bounds, with a backtracking line search."""

    noisy: bool = False

    @staticmethod
    def _directions(z: Vector) -> optax.GradientTransformation:
        return optax.scale_by_lbfgs(memory_size=min(max(2 * len(z), 8), 24))

    def start(self, z: Vector) -> _Line:
        zero = jnp.zeros((), z.dtype)
        base = Evaluation(z, zero + jnp.inf, jnp.zeros_like(z), zero)
        return _Line(base, jnp.zeros_like(z), zero, self._directions(z).init(z))

    def step(self, line: _Line, new: Evaluation, context: StepContext) -> Move:
        base, finite = line.base, jnp.isfinite(new.loss)
        expected = -jnp.vdot(base.gradient, new.z - base.z)
        # Within the error of estimated values, the slopes at both ends tell the gain better.
        gain, slack = base.loss - new.loss, 3 * (base.error + new.error)
        by_slopes = (expected - jnp.vdot(new.gradient, new.z - base.z)) / 2
        gain = jnp.clip(by_slopes, gain - slack, gain + slack)
        accepted = finite & (gain >= _ARMIJO * jnp.abs(expected))

        slope = jnp.where(context.free(new), new.gradient, 0)
        turned = self._turn(line, new, slope, context)
        hope = -jnp.vdot(slope, turned.direction)
        done = (_largest(slope) < _FLAT) | (jnp.maximum(gain, hope) < context.resolution)
        if len(slope) <= _FEW:
            done |= (hope < 1e-5) & (gain < 1e-2)

        # Retreat to the minimum of the parabola through what is known.
        parabola = jnp.where(finite & (expected > gain), expected / (2 * (expected - gain)), 0)
        shortened = line._replace(length=line.length * jnp.clip(parabola, 0.1, 0.5))
        stuck = -shortened.length * jnp.vdot(base.gradient, line.direction) < context.resolution / 8
        reason = jnp.where(finite, Status.CONVERGED, Status.DIVERGED)

        line = select(accepted, turned, shortened)
        z = jnp.clip(line.base.z + line.length * line.direction, context.lower, context.upper)
        return Move(line, z, accepted, jnp.where(jnp.where(accepted, done, stuck), reason, RUNNING))

    def _turn(self, line: _Line, new: Evaluation, slope: Vector, context: StepContext) -> _Line:
        """Learn the curvature from an accepted step, and choose the next direction."""
        free, moved = context.free(new), new.z - line.base.z
        change = jnp.where(moved != 0, new.gradient - line.base.gradient, 0)
        # Powell's damping keeps the curvature positive without a second line-search condition.
        modelled = jnp.where(moved != 0, -line.length * line.base.gradient, 0)
        found, assumed = jnp.vdot(moved, change), jnp.vdot(moved, modelled)
        share = jnp.where(found < 0.2 * assumed, 0.8 * assumed / (assumed - found), 1)
        change = share * change + (1 - share) * modelled
        memory = line.memory._replace(params=new.z - moved, updates=slope - change)
        ascent, memory = self._directions(new.z).update(slope, memory, new.z)
        outward = jnp.where(jnp.asarray(ascent) > 0, new.z <= context.lower, new.z >= context.upper)
        direction = jnp.where(free & ~outward, -jnp.asarray(ascent), 0)
        descends = jnp.vdot(direction, slope) < 0
        direction = jnp.where(descends, direction, -slope / jnp.maximum(_largest(slope), 1))
        reach = jnp.where(jnp.isfinite(line.base.loss), _LONGEST, _FIRST)
        return _Line(new, direction, jnp.minimum(1, reach / _largest(direction)), memory)


class Staged(NamedTuple):
    """L-BFGS on everything for as long as that pays, and then with the weights held.

    Weights creep along flat valleys for thousands of steps, or stall on a kink, and neither
    should keep the other parameters from their optimum.
    """

    noisy: bool = False

    def start(self, z: Vector) -> tuple[_Line, Scalar, Bool[Array, ""]]:
        """The line search, the recent gain per step, and whether the weights are held."""
        return LBFGS().start(z), jnp.zeros((), z.dtype), jnp.array(False)

    def step(self, state: Any, new: Evaluation, context: StepContext) -> Move:
        line, pace, held = state
        ends = (jnp.where(held & context.weights, new.z, end) for end in context[:2])
        move = LBFGS().step(line, new, StepContext(*ends, *context[2:]))
        share = jnp.minimum(jnp.sum(context.weights) / 500, 1).astype(pace.dtype)
        worthwhile = _WORTHWHILE * context.rows * share
        gain = jnp.where(jnp.isfinite(line.base.loss), line.base.loss - new.loss, 100 * worthwhile)
        pace = jnp.where(move.stepped, 0.9 * pace + 0.1 * gain, pace)
        hold = ~held & ((move.status != RUNNING) | (pace < worthwhile))
        z = jnp.where(hold, move.state.base.z, move.z)
        state = select(hold, LBFGS().start(z), move.state), pace, held | hold
        return Move(state, z, move.stepped, jnp.where(hold, RUNNING, move.status))


class Optax(NamedTuple):
    """Any optax optimiser, projected onto the bounds."""

    optimizer: optax.GradientTransformation
    noisy: bool = False  # whether the loss is an estimate, so that the last iterate is the best
    steps: int = 0  # after which noisy gradients are judged

    @property
    def update(self) -> Callable[..., Any]:
        return optax.with_extra_args_support(self.optimizer).update

    def start(self, z: Vector) -> tuple[Any, Scalar, Any]:
        return self.optimizer.init(z), jnp.full((), jnp.inf, z.dtype), _RECENT.init((z, z))

    def step(self, state: tuple[Any, Scalar, Any], new: Evaluation, context: StepContext) -> Move:
        inner, previous, recent = state
        slope = jnp.where(context.free(new), new.gradient, 0)
        update, inner = self.update(
            slope, inner, new.z, value=new.loss, grad=slope, value_fn=context.loss
        )
        z = jnp.clip(new.z + jnp.asarray(update, new.z.dtype), context.lower, context.upper)
        level = jnp.abs(previous - new.loss) < context.resolution
        done = _largest(slope) < jnp.where(level, 30 * _FLAT, _FLAT)
        if self.noisy:  # It has converged if, at the end, each pull is slight or lost in noise.
            (mean, square), recent = _RECENT.update((slope, slope**2), recent)
            settled = mean**2 <= square / 5 + (1e-3 * context.rows) ** 2
            done = (recent.count > self.steps) & (settled | context.weights).all()
        finite = jnp.isfinite(new.loss)
        status = jnp.where(finite, jnp.where(done, Status.CONVERGED, RUNNING), Status.DIVERGED)
        return Move((inner, new.loss, recent), z, finite, status)


Stepper = LBFGS | Staged | Optax
