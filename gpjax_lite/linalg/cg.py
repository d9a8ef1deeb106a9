"""Conjugate gradients on many columns at once, with a log determinant and derivatives.

The log determinant is by stochastic Lanczos quadrature. `Iterative` names the papers.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Matrix, Number, Vector
from gpjax_lite.linalg.gaussian import conditional_covariance
from gpjax_lite.linalg.operators import AbstractOperator
from gpjax_lite.linalg.products import matmul
from gpjax_lite.runtime.trees import jvp_with_zeros, stop_gradient

# log a = Σ t (1 / (1 + t) - 1 / (a + t)) over these t, to 1e-8 for a from 1e-3 to 1e8.
_SHIFTS = np.exp(np.arange(-26.0, 38.0))[:, None]


class AbstractSystem(eqx.Module):
    """A covariance K, and a whitener G that brings `A = G K Gᵀ` near the identity."""

    tolerance: eqx.AbstractVar[float]
    max_iterations: eqx.AbstractVar[int]

    @property
    @abc.abstractmethod
    def whitener(self) -> AbstractOperator:
        """G."""

    @abc.abstractmethod
    def covariance_times(self, v: Matrix) -> Matrix:
        """`K v`."""

    def times(self, v: Matrix) -> Matrix:
        """`A v`."""
        return self.whitener.times(self.covariance_times(self.whitener.transposed(v)))

    def metric(self, v: Matrix) -> Matrix:
        """`M v`, where `uᵀ M v` is the inner product in which A is symmetric."""
        return v


class CGResult(NamedTuple):
    """What conjugate gradients found for each column b."""

    solution: Matrix
    residual: Matrix
    log_form: Vector  # bᵀ log(A) b, for a column that had no guess
    residual_over_tolerance: Vector  # the residual's norm over what was asked for
    iterations: Int[Array, ""]


class _CGState(NamedTuple):
    solution: Matrix
    residual: Matrix
    direction: Matrix
    rho: Vector  # direction · residual
    residual_sq: Vector  # residual · residual
    quadratic: Vector  # b · solution
    shifted_excess: Float[Array, "shifts k"]  # each shifted Lanczos pivot, less the plain one
    shifted_ratio: Float[Array, "shifts k"]  # each shifted `residual_sq`, over the plain one
    log_form: Vector


def conjugate_gradients(
    system: AbstractSystem,
    rhs: Matrix,
    tolerance: Number,
    total: Number = 0.0,
    guess: Matrix | None = None,
) -> CGResult:
    """Solve each column until `|residual|² ≤ tolerance² bᵀA⁻¹b`. Not differentiable.

    If `bᵀA⁻¹b` is to be taken from a `total`, the same must also hold for what is left.
    A nonzero column of `guess` is the first search direction, so a poor one does no harm.

    The coefficients are those of Lanczos's tridiagonal matrix. Solving with shifts of it on the
    way gives the Gauss quadrature of `bᵀ log(A) b` without keeping or decomposing it.
    """
    system, rhs, total, guess = stop_gradient((system, rhs, total, guess))
    shifts, info = jnp.asarray(_SHIFTS, rhs.dtype), jnp.finfo(rhs.dtype)
    guess = jnp.zeros_like(rhs) if guess is None else guess
    guessed, measured = (guess != 0).any(0), system.metric(rhs)
    direction, residual_sq = jnp.where(guessed[None], guess, rhs), (rhs * measured).sum(0)

    def residual_over_tolerance(at: _CGState) -> Vector:
        left = tolerance**2 * jnp.abs(total - at.quadratic) + info.eps * total
        wanted = jnp.minimum(left, tolerance**2 * jnp.abs(at.quadratic))
        return jnp.sqrt(jnp.maximum(at.residual_sq, 0) / jnp.maximum(wanted, info.tiny**0.5))

    def step(state: tuple[_CGState, Array]) -> tuple[_CGState, Array]:
        at, iteration = state
        image = system.times(at.direction)
        alpha = at.rho / (at.direction * system.metric(image)).sum(0)
        residual = at.residual - alpha[None] * image
        residual_sq = (residual * system.metric(residual)).sum(0)
        beta = jnp.where(guessed & (iteration == 0), 0, residual_sq / at.residual_sq)
        gain, damping = alpha * at.rho, 1 / (1 + alpha[None] * at.shifted_excess)
        moved = _CGState(
            solution=at.solution + alpha[None] * at.direction,
            residual=residual,
            direction=residual + beta[None] * at.direction,
            rho=residual_sq,
            residual_sq=residual_sq,
            quadratic=at.quadratic + gain,
            shifted_excess=shifts + beta[None] * at.shifted_excess * damping,
            shifted_ratio=at.shifted_ratio * damping**2,
            log_form=at.log_form - gain * (shifts * at.shifted_ratio * damping).sum(0),
        )
        active = residual_over_tolerance(at) > 1
        return jax.tree.map(lambda a, b: _by_column(active, a, b), moved, at), iteration + 1

    def unfinished(state: tuple[_CGState, Array]) -> Array:
        return (residual_over_tolerance(state[0]) > 1).any() & (state[1] < system.max_iterations)

    start = _CGState(
        solution=jnp.zeros_like(rhs),
        residual=rhs,
        direction=direction,
        rho=(direction * measured).sum(0),
        residual_sq=residual_sq,
        quadratic=jnp.zeros_like(residual_sq),
        shifted_excess=jnp.tile(shifts, (1, len(residual_sq))),
        shifted_ratio=jnp.ones((len(shifts), len(residual_sq)), rhs.dtype),
        log_form=residual_sq * float((_SHIFTS / (1 + _SHIFTS)).sum()),
    )
    end, iterations = jax.lax.while_loop(unfinished, step, (start, jnp.zeros((), jnp.int32)))
    return CGResult(
        end.solution, end.residual, end.log_form, residual_over_tolerance(end), iterations
    )


_Solve = tuple[AbstractSystem, Matrix, Matrix]
_Terms = tuple[Array, Array]
_Estimate = tuple[AbstractSystem, Matrix, Matrix, _Terms]


@eqx.filter_custom_jvp
def with_solve_derivatives(system: AbstractSystem, rhs: Matrix, solution: Matrix) -> Matrix:
    """`solution`, with the derivatives of `A⁻¹ rhs`. Each of them costs a solve."""
    return solution


@with_solve_derivatives.def_jvp
def _solve_jvp(primals: _Solve, tangents: _Solve) -> tuple[Matrix, Matrix]:
    system, solution = primals[0], with_solve_derivatives(*primals)
    _, change = eqx.filter_jvp(lambda a, b: b - a.times(solution), primals[:2], tangents[:2])
    if change is None:
        return solution, jnp.zeros_like(solution)

    def solve(_: object, rhs: Matrix) -> Matrix:
        return conjugate_gradients(system, rhs, system.tolerance).solution

    return solution, jax.lax.custom_linear_solve(system.times, change, solve, symmetric=True)


def solve(system: AbstractSystem, rhs: Matrix, tolerance: float, total: Number = 0.0) -> Matrix:
    """`K⁻¹ rhs`, with derivatives."""
    white = system.whitener.times(rhs)
    solution = conjugate_gradients(system, white, tolerance, total).solution
    weights = system.whitener.transposed(with_solve_derivatives(system, white, solution))
    return refined(system, rhs, weights, tolerance)


def refined(system: AbstractSystem, rhs: Matrix, weights: Matrix, tolerance: float) -> Matrix:
    """`weights`, which are near `K⁻¹ rhs`, after iterative refinement if they are float32.

    Undoing the preconditioner leaves rounding errors along the leading eigenvectors of K, which
    multiplies them. The residual of the whitened system does not show those, and that of K does.
    """
    if rhs.dtype != jnp.float32:
        return weights
    system, rhs, held = stop_gradient((system, rhs, weights))

    def error(found: Matrix) -> Matrix:
        return system.whitener.times(rhs - system.covariance_times(found))

    solved = conjugate_gradients(system, error(held), tolerance ** (2 / 3))
    found = held + system.whitener.transposed(solved.solution)
    # That solve also chased the rounding error in the residual. The preconditioner alone does not.
    return weights - held + (found + system.whitener.transposed(error(found)))


def posterior_covariance(
    system: AbstractSystem, cross: Matrix, prior: Float[Array, " m *m"]
) -> Float[Array, " m *m"]:
    """`prior - crossᵀ K⁻¹ cross`, for variances or a covariance.

    It is found as the error of the linear predictor that the solve reached, which is never less
    than that of the best. However early the solve stops, it is not overconfident. The excess is
    of second order in the residual, and about `√tolerance` of the result.
    """
    total = prior if prior.ndim == 1 else jnp.diagonal(prior)
    weights = solve(system, cross, system.tolerance ** (1 / 4), total)
    measured, image = system.metric(weights), 2 * cross - system.covariance_times(weights)
    return conditional_covariance(prior, measured, image)


def inverse_form(rhs: Matrix, solution: Matrix, residual: Matrix) -> Float[Array, "k k"]:
    """`rhsᵀ A⁻¹ rhs`, less a positive semi-definite error of second order in the residual."""
    form = matmul(solution.T, rhs + residual)
    return (form + form.T) / 2


@eqx.filter_custom_jvp
def estimated_terms(
    system: AbstractSystem, rhs: Matrix, solution: Matrix, values: tuple[Array, Array]
) -> tuple[Array, Array]:
    """`values`, with the derivatives of `rᵀA⁻¹r` and `log|A|`, for one more product with A.

    The first column of `rhs` is r, and the others are random signs z. The trace in the
    derivative of the log determinant is the average of `(A⁻¹z)ᵀ dA z`.
    """
    return values


@estimated_terms.def_jvp
def _estimated_terms_jvp(primals: _Estimate, tangents: _Estimate) -> tuple[_Terms, _Terms]:
    solution, probes = with_solve_derivatives(*primals[:3]), primals[1][:, 1:]

    def forms(system: AbstractSystem, rhs: Matrix) -> tuple[Array, Array]:
        each = (solution * system.times(jnp.hstack([solution[:, :1], probes]))).sum(0)
        return 2 * (solution[:, 0] * rhs[:, 0]).sum() - each[0], each[1:].mean()

    return estimated_terms(*primals), jvp_with_zeros(forms, primals[:2], tangents[:2])[1]


def _by_column(condition: Array, on_true: Array, on_false: Array) -> Array:
    return jnp.where(jnp.broadcast_to(condition, on_true.shape), on_true, on_false)
