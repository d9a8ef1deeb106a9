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
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import jvp_with_zeros, stop_gradient

_MOST_PARAMETERS = 2000  # Each costs a Hessian-vector product.

_Optimum = tuple[Model, Widths | None]


@compiled
def with_derivatives(outcome: Outcome, model: Model, data: Data, goal: Goal) -> Outcome:
    """The outcome of a search from `model` on `data`, as a differentiable function of those two."""
    fitted, widths = _optimum(model, data, stop_gradient(outcome), goal=goal)
    declared = parameters(model)

    def visit(name: str, p: Parameter) -> Parameter:
        """A value that the fit took from the data and then fixed depends on them."""
        return p.replace(traced=True) if p.spec.fixed and not declared[name].spec.fixed else p

    return outcome._replace(model=fitted.map_parameters(visit), widths=widths)


@eqx.filter_custom_jvp
def _optimum(model: Model, data: Data, outcome: Outcome, *, goal: Goal) -> _Optimum:
    return outcome.model, outcome.widths


@_optimum.def_jvp
def _optimum_jvp(primals: Trees, tangents: Trees, *, goal: Goal) -> tuple[_Optimum, _Optimum]:
    model, data, outcome = primals
    optimum, space = _optimum(*primals, goal=goal), _problem(model, data, goal).space
    values = {name: jnp.asarray(p.value) for name, p in parameters(optimum[0]).items()}
    z = space.vector(values)
    if len(z) > _MOST_PARAMETERS:
        raise Unsupported(
            f"A fit of {len(z):,} parameters is past the limit of {_MOST_PARAMETERS:,} for "
            "derivatives. Wrap networks and inducing points in fixed(...)."
        )
    at_lower, at_upper = (jnp.abs(z - bound) < ON_BOUND for bound in space.bounds)

    def conditions(z: Vector, model: Model, data: Data) -> Vector:
        problem = _problem(model, data, goal)
        gradient = jax.grad(lambda z: problem.loss(z, Stateless())[0])(z)
        lower, upper = problem.space.finite_bounds
        return jnp.where(at_lower, z - lower, jnp.where(at_upper, z - upper, gradient))

    def column(direction: Vector) -> Vector:
        return jax.jvp(lambda z: conditions(z, model, data), (z,), (direction,))[1]

    def result(z: Vector, model: Model, data: Data) -> _Optimum:
        space = _problem(model, data, goal).space
        values = space.values(z)
        widths = None if outcome.widths is None else prior_widths(space, values)
        return with_values(space.model, values), widths

    moved = z
    if len(z):
        jacobian = jax.lax.map(column, jnp.eye(len(z), dtype=z.dtype)).T
        change = jvp_with_zeros(lambda *given: conditions(z, *given), primals[:2], tangents[:2])[1]
        # Along a direction that the data do not determine, the optimum stays where it is.
        inverse = jnp.linalg.pinv(jacobian, rtol=epsilon(data.y.dtype) ** 0.75)
        is_optimum = outcome.status == Status.CONVERGED
        moved = matmul(jnp.where(is_optimum, -inverse, jnp.nan), change)
    changes = eqx.filter_jvp(result, (z, model, data), (moved, *tangents[:2]))[1]
    return optimum, changes


def _problem(model: Model, data: Data, goal: Goal) -> Problem:
    """Without the closed forms, whose second derivatives are not those of the objective."""
    problem = Problem.of(goal.adapted(model), data, goal)
    return dataclasses.replace(problem, scaled=(), intercept=None)
