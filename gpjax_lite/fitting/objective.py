"""The function that a fit minimises."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import Number, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.outputs import OutputData
from gpjax_lite.fitting.coordinates import Space
from gpjax_lite.fitting.priors import DefaultPriors, scale_names
from gpjax_lite.gp.operations import conditioned_state
from gpjax_lite.gp.prepare import require_single
from gpjax_lite.inference.base import AbstractTrainer
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.outputs import profiled_outputs
from gpjax_lite.model.likelihoods.base import filled_targets
from gpjax_lite.model.means import ZeroMean
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.runtime.trees import cast, select, with_fields

Objective = Callable[[Model, Data], tuple[Scalar, Number]]  # a score, and its diagnosis


def _leave_one_out(model: Model, data: Data) -> tuple[Scalar, Number]:
    state = conditioned_state(model, data)
    model, data, jacobian = model.working(data)
    scores = state.leave_one_out(model, data).log_prob(filled_targets(data))
    return data.masked(scores).sum() + jacobian, state.evidence.diagnosis


class Goal(NamedTuple):
    """What a fit maximises."""

    score: Objective | None  # None for the evidence
    # Whether left-out values get default priors, and the posterior carries their uncertainty.
    bayesian: bool = False

    def adapted(self, model: Model) -> Model:
        """The model with the inference method that a fit for this goal uses."""
        method = model.inference.for_default_fit() if self.bayesian else model.inference
        return with_fields(model, inference=method)


OBJECTIVES = {
    "posterior": Goal(None, bayesian=True),
    "marginal_likelihood": Goal(None),
    "loo": Goal(_leave_one_out),
}


class Solution(NamedTuple):
    """What an evaluation of the loss finds besides its value."""

    scale: Number = 1.0  # profiled: it multiplies the variances of the kernel and the noise
    intercept: Number = 0.0  # profiled: it is added to the mean
    error: Number = 0.0  # the standard error of the loss, if it is an estimate
    diagnosis: Number = 0.0  # as in `Evidence`
    log_prior: Number = 0.0


class Problem(eqx.Module):
    """A model's trained parameters, the data, and the objective.

    The overall scale and a constant mean have closed-form optima. Profiling them out removes two
    dimensions from the search, and makes starts comparable without tuning either.
    """

    space: Space
    data: Data
    objective: Objective | None = eqx.field(static=True)  # None for the evidence
    scaled: tuple[str, ...] = eqx.field(static=True)
    intercept: str | None = eqx.field(static=True)
    priors: DefaultPriors | None
    sizes: tuple[int, ...] = eqx.field(static=True, default=())  # to which padding may be cut

    @staticmethod
    def of(model: Model, data: Data, goal: Goal, keep_given: bool = False) -> "Problem":
        """With `keep_given`, no closed form touches a given value."""
        require_single(model)
        space, declared = Space.of(model, data, goal.bayesian), parameters(model)
        objective = goal.score

        def solvable(name: str) -> bool:
            spec = declared[name].spec
            has_prior = spec.prior or (model.population and name in model.population.names)
            return name in space.axes and not has_prior and (spec.left_out or not keep_given)

        scaled = scale_names(space, data)
        if not (
            model.inference.profiles_scale and objective is None and all(map(solvable, scaled))
        ):
            scaled = ()
        priors = DefaultPriors.of(space, data) if goal.bayesian else None
        intercept = f"mean.{getattr(model.mean, 'intercept_name', None)}"
        profiles = model.inference.profiles_mean and objective is None and intercept in declared
        profiles = profiles and solvable(intercept) and declared[intercept].bounds is None
        profiles = profiles and not (priors and intercept in priors.names)
        return Problem(space, data, objective, scaled, intercept if profiles else None, priors)

    def trimmed[T](self, function: Callable[["Problem"], T]) -> T:
        """`function(problem)`, on the smallest of `sizes` that holds every observed row."""
        if len(self.sizes) < 2:
            return function(self)

        def cut(size: int) -> T:
            data = jax.tree.map(lambda rows: rows[:size], self.data)
            return function(dataclasses.replace(self, data=data))

        last = jnp.where(self.data.observed, jnp.arange(len(self.data.y)), 0).max()
        branches = [functools.partial(cut, size) for size in self.sizes]
        return jax.lax.switch((last >= np.array(self.sizes)).sum(), branches)

    def trainer(self, batch_size: int | None, key: PRNGKeyArray | None) -> AbstractTrainer:
        model, data, _ = self.space.model.working(self.data)
        return model.inference.trainer(
            model, data, batch_size, jax.random.key(0) if key is None else key
        )

    def loss(
        self,
        z: Vector,
        trainer: AbstractTrainer,
        screening: bool = False,
        noise_free: Array | bool = False,
    ) -> tuple[Scalar, tuple[Solution, AbstractTrainer]]:
        """Minus the objective and the log priors; infinite where they have no value.

        With `noise_free`, the default priors are those of a simulator alone.
        """
        values, restriction = self.space.values(z), 0.0
        model = with_values(self.space.model, values)
        if self.objective is None:
            model, data, jacobian = model.working(self.data)
            if isinstance(data, OutputData):
                evidence = profiled_outputs(model, data, bool(self.intercept))[0]
            elif screening:
                evidence = trainer.screen(model, data, bool(self.intercept))
            else:
                evidence, trainer = trainer.step(model, data, bool(self.intercept))
            if model.population and self.intercept:
                restriction = self._restriction(model, data, evidence)
            evidence = evidence.plus(jacobian)
            scale = self._best_scale(evidence, values)
            if self.intercept:  # The mean explains a constant y, whose evidence has no maximum.
                held = jax.lax.stop_gradient(evidence)
                evidence, scale = select(self.data.constant, (held, 1.0), (evidence, scale))
            score = evidence.total(scale)
            solution = Solution(scale, evidence.intercept, evidence.error, evidence.diagnosis)
        else:
            score, diagnosis = self.objective(model, self.data)
            solution = Solution(diagnosis=diagnosis)
        prior = self._log_prior(values, noise_free) + restriction
        loss, solution = cast((-score - prior, solution._replace(log_prior=prior)), z.dtype)
        return jnp.where(jnp.isfinite(loss), loss, jnp.inf), (solution, trainer)

    def _restriction(self, model: Model, data: Data, profiled: Evidence) -> Scalar:
        """What integrating the intercept out adds to its profile likelihood, as in REML.

        Profiling makes a short series seem less variable, and rougher, than it is. That bias does
        not shrink with the number of datasets, so a pooled prior would learn it.
        """
        step = self.space.axes[self.intercept or ""].step.mean().astype(data.y.dtype)
        level = with_fields(
            data, y=data.y * 0 + step
        )  # Its quadratic is the intercept's precision.
        precision = model.inference.evidence(with_fields(model, mean=ZeroMean()), level).quadratic
        precision /= jnp.where(data.constant, 1, profiled.quadratic) if self.scaled else 1
        return -jnp.log(jnp.where((precision > 0) & ~data.constant, precision, 1)) / 2

    def _log_prior(self, values: dict[str, Array], noise_free: Array | bool) -> Number:
        """The user's priors and any default ones."""
        own = with_values(self.space.model, values).log_prior()
        if self.priors is None:
            return own
        unused = self.data.constant & bool(self.intercept)  # See `loss`: nothing is searched for.
        return own + jnp.where(unused, 0, self.priors.log_prob(self.space, values, noise_free))

    def values(self, z: Vector, solution: Solution) -> dict[str, Array]:
        """Each trained parameter in the user's units."""
        values = self.space.values(z)
        values |= {name: values[name] * solution.scale for name in self.scaled}
        if self.intercept:
            values[self.intercept] += solution.intercept
        return {name: jnp.clip(v, *self.space.axes[name].bounds) for name, v in values.items()}

    def without_scale(self, change: Vector) -> Vector:
        """A change of the vector, less the part that profiling the scale cancels."""
        if not self.scaled:
            return change
        scaled = self.space.mask(self.scaled)
        return jnp.where(scaled, change - change[scaled].mean(), change)

    def _best_scale(self, evidence: Evidence, values: dict[str, Array]) -> Number:
        """The best scale among those that keep every amplitude within its bounds."""
        if not self.scaled:
            return 1.0
        axes = self.space.axes
        lower, upper = (
            jnp.concatenate([(axes[n].bounds[end] / values[n]).ravel() for n in self.scaled])
            for end in (0, 1)
        )
        best = jnp.where(
            evidence.num_observed > 0, evidence.quadratic / jnp.maximum(evidence.num_observed, 1), 1
        )
        best = jax.lax.stop_gradient(best).astype(lower.dtype)
        return jnp.clip(best, lower.max(), upper.min()).astype(self.data.y.dtype)
