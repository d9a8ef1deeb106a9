"""The function that a fit minimises."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpjax_lite._typing import Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.coordinates import Space
from gpjax_lite.gp.gp import GP, condition, require_single
from gpjax_lite.gp.leave_one_out import leave_one_out
from gpjax_lite.inference.base import Evidence
from gpjax_lite.model.likelihoods.base import filled_targets
from gpjax_lite.parameters.module import log_prior, parameters, with_values
from gpjax_lite.runtime.trees import cast, select

Objective = Callable[[GP, Data], Scalar]


def _leave_one_out(gp: GP, data: Data) -> Scalar:
    scores = leave_one_out(gp, data, condition(gp, data).state).log_prob(filled_targets(data))
    return jnp.where(data.observed, scores, 0).sum()


OBJECTIVES: dict[str, Objective | None] = {"marginal_likelihood": None, "loo": _leave_one_out}


class Solution(NamedTuple):
    """What is solved in closed form at each point of the search."""

    scale: Any  # multiplies all the amplitudes and the noise
    shift: Any  # is added to the mean
    error: Any = 0.0  # the standard error of the loss, if it is an estimate


class Problem(eqx.Module):
    """A model's trained parameters, the data, and the objective.

    The overall scale and a constant mean have closed-form optima. Solving for them removes two
    dimensions from the search, and makes starts comparable without tuning either.
    """

    space: Space
    data: Data
    objective: Objective | None = eqx.field(static=True)  # None for the evidence
    amplitudes: tuple[str, ...] = eqx.field(static=True)
    level: str | None = eqx.field(static=True)
    sizes: tuple[int, ...] = eqx.field(static=True, default=())  # to which padding may be cut

    @staticmethod
    def of(gp: GP, data: Data, objective: Objective | None, keep_given: bool = False) -> "Problem":
        """With `keep_given`, no closed form touches a given value."""
        require_single(gp)
        space, declared = Space.of(gp, data), parameters(gp)

        def solvable(name: str) -> bool:
            spec = declared[name].spec
            return name in space.axes and spec.prior is None and (spec.left_out or not keep_given)

        parts = {
            part: getattr(gp, part).scale_parameter_names() for part in ("kernel", "likelihood")
        }
        amplitudes = tuple(f"{part}.{n}" for part, names in parts.items() for n in names or ())
        scales = gp.inference.profiles_scale and data.y_std is None and None not in parts.values()
        if not (scales and objective is None and all(map(solvable, amplitudes))):
            amplitudes = ()
        level = f"mean.{getattr(gp.mean, 'intercept_name', None)}"
        shifts = gp.inference.profiles_mean and objective is None and level in declared
        shifts = shifts and solvable(level) and declared[level].bounds is None
        return Problem(space, data, objective, amplitudes, level if shifts else None)

    def trimmed(self, function: Callable[["Problem"], Any]) -> Any:
        """`function(problem)`, on the least of `sizes` that holds every observed row."""
        if len(self.sizes) < 2:
            return function(self)

        def cut(size: int) -> Any:
            data = jax.tree.map(lambda rows: rows[:size], self.data)
            return function(dataclasses.replace(self, data=data))

        last = jnp.where(self.data.observed, jnp.arange(len(self.data.y)), 0).max()
        branches = [functools.partial(cut, size) for size in self.sizes]
        return jax.lax.switch((last >= np.array(self.sizes)).sum(), branches)

    def start_training(self, batch_size: int | None, key: Array) -> Any:
        gp = cast(self.space.model, self.data.y.dtype)
        return gp.inference.start_training(gp, self.data, batch_size, key)

    def loss(
        self, z: Vector, state: Any, rough: bool = False
    ) -> tuple[Scalar, tuple[Solution, Any]]:
        """Minus the objective and the log priors; infinite where they have no value."""
        values = self.space.values(z)
        model = with_values(self.space.model, values)
        gp, scale, shift, error = cast(model, self.data.y.dtype), 1.0, 0.0, 0.0
        if self.objective is None:
            arguments = gp, self.data, state, bool(self.level)
            if rough:
                evidence = gp.inference.screen(*arguments)
            else:
                evidence, state = gp.inference.training_step(*arguments)
            error = evidence.error
            scale, shift = self._best_scale(evidence, values), evidence.shift
            if self.level:  # The mean explains a constant y, whose evidence has no maximum.
                held = jax.lax.stop_gradient(evidence)
                evidence, scale = select(self.data.constant, (held, 1.0), (evidence, scale))
            score = evidence.total(scale)
        else:
            score = self.objective(gp, self.data)
        loss, solution = cast((-score - log_prior(model), Solution(scale, shift, error)), z.dtype)
        return jnp.where(jnp.isfinite(loss), loss, jnp.inf), (solution, state)

    def values(self, z: Vector, solution: Solution) -> dict[str, Array]:
        """Each trained parameter in the user's units."""
        values = self.space.values(z)
        values |= {name: values[name] * solution.scale for name in self.amplitudes}
        if self.level:
            values[self.level] += solution.shift
        return {name: jnp.clip(v, *self.space.axes[name].bounds) for name, v in values.items()}

    def without_scale(self, change: Vector) -> Vector:
        """A change of the vector, less the part that the solved scale undoes."""
        if not self.amplitudes:
            return change
        scaled = self.space.mask(self.amplitudes)
        return jnp.where(scaled, change - change[scaled].mean(), change)

    def _best_scale(self, evidence: Evidence, values: dict[str, Array]) -> Any:
        """The best scale among those that keep every amplitude within its bounds."""
        if not self.amplitudes:
            return 1.0
        axes = self.space.axes
        lower, upper = (
            jnp.concatenate([(axes[n].bounds[end] / values[n]).ravel() for n in self.amplitudes])
            for end in (0, 1)
        )
        best = jnp.where(evidence.rows > 0, evidence.quadratic / jnp.maximum(evidence.rows, 1), 1)
        best = jax.lax.stop_gradient(best).astype(lower.dtype)
        return jnp.clip(best, lower.max(), upper.min()).astype(self.data.y.dtype)
