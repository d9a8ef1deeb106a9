"""The derivatives of a fit, by the implicit function theorem.

At the optimum z, the gradient of the loss is zero in each free coordinate, and the others lie on
their bounds. Differentiating those conditions gives the change in z for any change in the data or
in the model's given values. Nothing here runs unless a fit is differentiated.
"""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp

from gpjax_lite._typing import Trees, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.objective import Goal, Problem
from gpjax_lite.fitting.priors import prior_widths
from gpjax_lite.fitting.search import Outcome
from gpjax_lite.fitting.tolerances import ON_BOUND
from gpjax_lite.gp.linearisation import Widths
from gpjax_lite.inference.base import Stateless
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.status import Status
from gpjax_lite.linalg.products import matmul
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.parameters.module import parameters, with_priors, with_values
from gpjax_lite.parameters.spec import HasLogProb, Parameter
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import jvp_with_zeros, stop_gradient

_MOST_PARAMETERS = 2000  # Each costs a Hessian-vector product.

_Given = tuple[Model, Data, dict[str, HasLogProb]]  # with any priors that are traced
_Optimum = tuple[Model, Widths | None]


@compiled
def with_derivatives(outcome: Outcome, given: _Given, goal: Goal) -> Outcome:
    """The outcome of a search, as a differentiable function of what it was `given`."""
    fitted, widths = _optimum(given, stop_gradient(outcome), goal=goal)
    declared = parameters(given[0])

    def visit(name: str, p: Parameter) -> Parameter:
        """A value that the fit took from the data and then fixed depends on them."""
        return p.replace(traced=True) if p.spec.fixed and not declared[name].spec.fixed else p

    return outcome._replace(model=fitted.map_parameters(visit), widths=widths)


@eqx.filter_custom_jvp
def _optimum(given: _Given, outcome: Outcome, *, goal: Goal) -> _Optimum:
    return outcome.model, outcome.widths


@_optimum.def_jvp
def _optimum_jvp(primals: Trees, tangents: Trees, *, goal: Goal) -> tuple[_Optimum, _Optimum]:
    (given, outcome), change = primals, tangents[0]
    optimum, space = _optimum(*primals, goal=goal), _problem(given, goal).space
    values = {name: jnp.asarray(p.value) for name, p in parameters(optimum[0]).items()}
    z = space.vector(values)
    if len(z) > _MOST_PARAMETERS:
        raise Unsupported(
            f"A fit of {len(z):,} parameters is past the limit of {_MOST_PARAMETERS:,} for "
            "derivatives. Wrap networks and inducing points in fixed(...)."
        )
    at_lower, at_upper = (jnp.abs(z - bound) < ON_BOUND for bound in space.bounds)

    def conditions(z: Vector, given: _Given) -> Vector:
        problem = _problem(given, goal)
        gradient = jax.grad(lambda z: problem.loss(z, Stateless())[0])(z)
        lower, upper = problem.space.finite_bounds
        return jnp.where(at_lower, z - lower, jnp.where(at_upper, z - upper, gradient))

    def column(direction: Vector) -> Vector:
        return jax.jvp(lambda z: conditions(z, given), (z,), (direction,))[1]

    def result(z: Vector, given: _Given) -> _Optimum:
        space = _problem(given, goal).space
        values = space.values(z)
        widths = None if outcome.widths is None else prior_widths(space, values)
        fitted = with_values(space.model, values)
        return jax.tree.unflatten(
            jax.tree.structure(outcome.model), jax.tree.leaves(fitted)
        ), widths

    moved = z
    if len(z):
        jacobian = jax.lax.map(column, jnp.eye(len(z), dtype=z.dtype)).T
        missed = jvp_with_zeros(lambda given: conditions(z, given), (given,), (change,))[1]
        # Along a direction that the data do not determine, the optimum stays where it is.
        inverse = jnp.linalg.pinv(jacobian, rtol=epsilon(given[1].y.dtype) ** 0.75)
        is_optimum = outcome.status == Status.CONVERGED
        moved = matmul(jnp.where(is_optimum, -inverse, jnp.nan), missed)
    return optimum, eqx.filter_jvp(result, (z, given), (moved, change))[1]


def _problem(given: _Given, goal: Goal) -> Problem:
    """Without the closed forms, whose second derivatives are not those of the objective."""
    model, data, priors = given
    problem = Problem.of(goal.adapted(with_priors(model, priors)), data, goal)
    return dataclasses.replace(problem, scaled=(), intercept=None)
