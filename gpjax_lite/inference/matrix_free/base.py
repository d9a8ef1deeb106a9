"""Conditioning by products with the covariance alone, for `Iterative` and `KISS`."""

import abc
import numbers
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Number, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.inference.base import AbstractTrainer, method_of
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.seeded import AbstractSeeded
from gpjax_lite.inference.state import AbstractState, Prediction
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.linalg.cg import (
    AbstractSystem,
    CGResult,
    conjugate_gradients,
    estimated_terms,
    inverse_form,
    refined,
    with_solve_derivatives,
)
from gpjax_lite.linalg.gaussian import best_intercept
from gpjax_lite.linalg.rounding import epsilon, negligible
from gpjax_lite.linalg.sequences import shuffled, signs
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.runtime.chunking import map_rows, rows_at_once

# The error of Lanczos quadrature is the square of the residual, so the solves for the probes stop
# at `tolerance` to this power.
_PROBE_POWER = 1 / 2


class AbstractCovariance(AbstractSystem):
    """A training covariance. Its `whitener`, the preconditioner G, is zero in unobserved rows."""

    log_determinant: eqx.AbstractVar[Scalar]  # of (Gᵀ G)⁻¹

    def diagnose(self, data: Data, order: Int[Array, " n"], solution: Matrix) -> Number:
        """As in `Evidence`: whether it can stand for the model's covariance on these data.

        `solution` solves the preconditioned system for the targets.
        """
        return 0.0

    @abc.abstractmethod
    def predict(
        self, kernel: AbstractKernel, weights: Float[Array, " n"], x: Inputs, full_cov: bool
    ) -> Prediction:
        """The change in the mean given `K⁻¹ r`, and the variances or the covariance."""


def in_batches[T](predict: Callable[[Array], T], x: Array, height: int, full_cov: bool) -> T:
    """Solve for as many points at once as keep arrays of this height small."""
    size = min(rows_at_once(height, 2**22, 8), 512)
    return predict(x) if full_cov else map_rows(predict, x, size=size)


class AbstractMatrixFreeState[C: AbstractCovariance](AbstractState):
    """The covariance as an operator, `K⁻¹ (y - mean)`, and how the solve went.

    Attributes:
        iterations: How many products with the covariance the solve took.
        evidence: Its `error` is the standard error of the log marginal likelihood.
    """

    shared_fields: ClassVar[tuple[str, ...]] = ("covariance", "order")

    covariance: C
    order: Int[Array, " n"]  # the rows of the data, as the covariance has them
    ordered_weights: Float[Array, " n"]
    evidence: Evidence
    jitter: Scalar
    iterations: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether every solve met its tolerance."""
        return jnp.asarray(self.evidence.diagnosis) != Status.UNCONVERGED_SOLVE

    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        return self.covariance.predict(model.kernel, self.ordered_weights, x, full_cov)

    def representer_weights(self, model: Model, data: Data) -> Float[Array, " n"]:
        return self.ordered_weights[jnp.argsort(self.order)]


class Whitened(NamedTuple):
    """A regression problem after preconditioning."""

    covariance: AbstractCovariance
    order: Int[Array, " n"]
    targets: Float[Array, "n 2"]  # the residual, and ones
    jitter: Scalar


class WarmSolves(AbstractTrainer):
    """Starts each step's solves from the last step's solutions, and stops them early."""

    is_rough: ClassVar[bool] = True

    solutions: Float[Array, "n 2"]

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        method = method_of(model, AbstractMatrixFree)
        problem = method.whitened(model, data)
        evidence, solved = method.estimate(problem, data, profile_mean, self.solutions)
        return evidence, type(self)(solved.solution[:, :2])

    def screen(self, model: Model, data: Data, profile_mean: bool) -> Evidence:
        return method_of(model, AbstractMatrixFree).screen(
            model, data, self.solutions, profile_mean
        )


class AbstractMatrixFree(AbstractSeeded):
    """Preconditioned conjugate gradients, with a stochastic Lanczos log determinant."""

    profiles_scale: ClassVar[bool] = True
    profiles_mean: ClassVar[bool] = True
    state_type: eqx.AbstractClassVar[type[AbstractMatrixFreeState]]
    # The solves in a step of a fit stop at `tolerance ** training_power`.
    training_power: ClassVar[float] = _PROBE_POWER
    # The noise is at least `ε ** floor_power` times the prior variance, for the machine epsilon ε.
    floor_power: ClassVar[float] = 1.0

    rank: int = eqx.field(static=True, default=256, kw_only=True)
    probes: int = eqx.field(static=True, default=16, kw_only=True)
    tolerance: float = eqx.field(static=True, default=1e-6, kw_only=True)
    max_iterations: int = eqx.field(static=True, default=1000, kw_only=True)

    def __check_init__(self) -> None:
        for name, least in (("rank", 1), ("probes", 2), ("max_iterations", 1)):
            read_count(getattr(self, name), name, least)
        if not isinstance(self.tolerance, numbers.Real) or not 0 < self.tolerance < 1:
            raise ValueError(
                f"tolerance is {self.tolerance!r}, but must lie between 0 and 1, such as 1e-6."
            )

    @abc.abstractmethod
    def covariance(
        self, kernel: AbstractKernel, x: Inputs, noise: Float[Array, " n"], observed: Array
    ) -> AbstractCovariance:
        """The covariance of rows that are in random order, with the observed ones first.

        Args:
            kernel: The covariance between different observations.
            x: The inputs, of shape `(n, d)`.
            noise: Each row's independent variance, of shape `(n,)`.
            observed: Which rows have a target.

        Returns:
            An operator that multiplies by the matrix, with its preconditioner.
        """

    @final
    def condition(self, model: Model, data: Data) -> AbstractMatrixFreeState:
        system, order, targets, jitter = problem = self.whitened(model, data)
        evidence, solved = self.estimate(problem, data, profile_mean=False)
        solution = with_solve_derivatives(system, targets[:, :1], solved.solution[:, :1])
        residual = model.residual(data)[order, None]
        weights = refined(system, residual, system.whitener.transposed(solution), self.tolerance)
        if weights.dtype == jnp.float32:  # At the rows, the mean must be right within the noise.
            errors = (residual - system.covariance_times(weights))[jnp.argsort(order), 0]
            holds = data.average(errors**2 / (model.noise_variance(data) + jitter)) < 1
            missed = jnp.maximum(evidence.diagnosis, unless(holds, Status.UNCONVERGED_SOLVE))
            evidence = evidence._replace(diagnosis=missed)
        return self.state_type(
            covariance=system,
            order=order,
            ordered_weights=weights[:, 0],
            evidence=evidence,
            jitter=jitter,
            iterations=solved.iterations,
        )

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        return self.estimate(self.whitened(model, data), data, profile_mean)[0]

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        return WarmSolves(jnp.zeros((len(data.y), 2), data.y.dtype))

    def screen(self, model: Model, data: Data, guess: Matrix, profile_mean: bool) -> Evidence:
        """An evidence that is good enough to rank starting points.

        `model` is evaluated on `data`, with `guess` and `profile_mean` as in `estimate`.
        """
        return self.estimate(self.whitened(model, data), data, profile_mean, guess)[0]

    def explain(self, status: Status) -> str:
        if status != Status.UNCONVERGED_SOLVE:
            return status.message
        return (
            "is inexact, as conjugate gradients missed their tolerance; raise max_iterations or "
            "rank, give the likelihood more noise, or use float64"
        )

    def whitened(self, model: Model, data: Data) -> Whitened:
        """Shuffle the rows of `data`, and precondition their covariance under `model`."""
        order, kernel = shuffled(data.observed, self.seed), model.observed_kernel
        noise, prior = model.noise_variance(data), kernel.evaluate_diagonal(data.x)
        prior = jnp.where(prior > 0, prior, data.average(prior))
        # Below this, rounding in the products would make the matrix indefinite.
        eps = epsilon(noise.dtype)
        least = jnp.maximum(24 * jnp.sqrt(data.count + 16) * eps, eps**self.floor_power)
        least = jnp.maximum(least * prior, negligible(noise.dtype))
        added = jnp.where(data.observed & (noise < least), least - noise, 0)
        noise, observed = data.masked(noise + added, 1)[order], data.observed[order]
        x = jnp.where(observed[:, None], data.x[order], data.x[order[:1]])
        covariance = self.covariance(kernel, x, noise, observed)
        targets = jnp.stack([model.residual(data)[order], observed.astype(noise.dtype)], axis=1)
        return Whitened(covariance, order, covariance.whitener.times(targets), added.max())

    def estimate(
        self, problem: Whitened, data: Data, profile_mean: bool, guess: Matrix | None = None
    ) -> tuple[Evidence, CGResult]:
        """Estimate the evidence, by solving for the targets and the random probes together.

        Args:
            problem: What `whitened` returns.
            data: The training rows.
            profile_mean: Whether to add the best constant to the mean.
            guess: In a fit, the last step's solutions, as a warm start.

        Returns:
            The `Evidence`, and the result of conjugate gradients.
        """
        system, order, targets, _ = problem
        probes = signs(data.observed[order], self.probes, self.seed).astype(targets.dtype)
        rhs = jnp.hstack([targets * np.array([[1, profile_mean]], targets.dtype), probes])
        powers = np.repeat([1, _PROBE_POWER], [2, self.probes])
        if guess is not None:
            powers, guess = self.training_power, jnp.hstack([guess, jnp.zeros_like(probes)])
        tolerances = jnp.asarray(self.tolerance**powers, rhs.dtype)
        solved = conjugate_gradients(system, rhs, tolerances, guess=guess)

        form = inverse_form(*(v[:, :2] for v in (rhs, solved.solution, solved.residual)))
        intercept = jax.lax.stop_gradient(best_intercept(*form[1]))
        white, solution, residual = (
            v[:, :1] - intercept * v[:, 1:2] for v in (rhs, solved.solution, solved.residual)
        )
        quadratic, log_determinant = estimated_terms(
            system,
            jnp.hstack([white, probes]),
            jnp.hstack([solution, solved.solution[:, 2:]]),
            (inverse_form(white, solution, residual)[0, 0], solved.log_form[2:].mean()),
        )
        met = (solved.residual_over_tolerance <= 1).all()
        adequacy = system.diagnose(data, order, solution)
        evidence = Evidence(
            quadratic,
            system.log_determinant + log_determinant,
            data.count,
            intercept=intercept,
            error=_standard_error(solved),
            diagnosis=jnp.maximum(unless(met, Status.UNCONVERGED_SOLVE), adequacy),
        )
        return evidence, solved


def _standard_error(solved: CGResult) -> Scalar:
    """The evidence's sampling error over the probes, plus a bound on its truncation error."""
    forms, truncation = solved.log_form[2:], (solved.residual**2).sum(0)
    return (forms.std(ddof=1) * len(forms) ** -0.5 + truncation[2:].mean()) / 2
