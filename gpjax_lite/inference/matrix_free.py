"""Conditioning by products with the covariance alone, for `Iterative` and `KISS`."""

import abc
import numbers
import warnings
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite.data import Data, read_count
from gpjax_lite.inference.base import (
    AbstractInference,
    AbstractState,
    ConvergenceWarning,
    Evidence,
    Model,
    Scalar,
    observed_kernel,
    residual,
    row_noise,
)
from gpjax_lite.kernels.base import AbstractKernel, Inputs
from gpjax_lite.linalg.blocks import map_rows, matmul, on_cpu
from gpjax_lite.linalg.conjugate import (
    AbstractSystem,
    Solved,
    conjugate_gradients,
    differentiable,
    estimated_terms,
    inverse_form,
)
from gpjax_lite.linalg.operators import AbstractOperator, Columns
from gpjax_lite.params.module import fixed

Spread = Float[Array, "m *m"]

# Log determinants and variances err by the square of the residual, so their solves stop at these
# powers of `tolerance`.
_PROBES, _VARIANCES = 1 / 2, 1 / 4


class AbstractCovariance(AbstractSystem):
    """A training covariance K, which as a system is the whitened `G K Gᵀ`."""

    whitener: eqx.AbstractVar[AbstractOperator]  # G, which is zero in unobserved rows
    log_determinant: eqx.AbstractVar[Scalar]  # of (Gᵀ G)⁻¹

    @abc.abstractmethod
    def predict(
        self, kernel: AbstractKernel, weights: Float[Array, " n"], x: Inputs, full_cov: bool
    ) -> tuple[Float[Array, " m"], Spread]:
        """The change in the mean given `K⁻¹ r`, and the variances or the covariance."""


def remaining(system: AbstractSystem, white: Columns, prior: Spread) -> Spread:
    """What the data leave of `prior`, given the whitened covariance of the two.

    It is the error of the linear predictor that the solve reached, which is never less than that
    of the best. However early the solve stops, it is a covariance and is not overconfident.
    """
    total = prior if prior.ndim == 1 else jnp.diagonal(prior)
    solved = conjugate_gradients(system, white, system.tolerance**_VARIANCES, total)
    solution = differentiable(system, white, solved.solution)
    measured = system.metric(white + solved.residual)
    if prior.ndim == 1:
        return prior - (solution * measured).sum(0)
    explained = matmul(solution.T, measured)
    return prior - (explained + explained.T) / 2


def in_batches(predict: Any, x: Inputs, height: int, full_cov: bool) -> Any:
    """Solve for as many points at once as keep arrays of this height small."""
    entries = 2**22 if on_cpu() else 2**27
    return (
        predict(x) if full_cov else map_rows(predict, x, size=min(max(entries // height, 8), 512))
    )


class MatrixFreeState(AbstractState):
    """The covariance as an operator, `K⁻¹ (y - mean)`, and how the solve went.

    Attributes:
        iterations: How many products with the covariance the solve took.
        evidence: Its `error` is the standard error of the log marginal likelihood, and its
            `shortfall` the largest residual as a multiple of the tolerance.
    """

    covariance: AbstractCovariance
    order: Int[Array, " n"]  # the rows of the data, as the covariance has them
    ordered_weights: Float[Array, " n"]
    evidence: Evidence
    jitter: Scalar
    iterations: Int[Array, ""]

    @property
    def converged(self) -> Bool[Array, ""]:
        """Whether every solve met its tolerance."""
        return self.evidence.shortfall <= 1

    def predict(
        self, model: Model, data: Data, x: Inputs, full_cov: bool
    ) -> tuple[Float[Array, " m"], Spread]:
        return self.covariance.predict(model.kernel, self.ordered_weights, x, full_cov)

    def check(self) -> None:
        _warn_if_missed(self.evidence)


def _as_floats(key: Any) -> Any:
    """A key in pieces that any floating dtype holds, since `jax.grad` takes no other leaves."""
    if key is None:
        return None
    if not eqx.is_array(key) or jnp.issubdtype(key.dtype, jnp.floating) or _bits(key).ndim != 1:
        raise TypeError(f"key is {key!r}. Pass one random key, such as jax.random.key(0).")
    return fixed(jax.random.bits(key, (4,), jnp.uint16).astype(float) + 1)


def _bits(key: Any) -> Array:
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    return jax.random.key_data(key) if typed else key


class AbstractMatrixFree(AbstractInference):
    """Preconditioned conjugate gradients, with a stochastic Lanczos log determinant."""

    solves_scale: ClassVar[bool] = True
    solves_level: ClassVar[bool] = True
    state_type: ClassVar[type[MatrixFreeState]] = MatrixFreeState
    training_power: ClassVar[float] = _PROBES  # of `tolerance`, for the steps of a fit

    rank: int = eqx.field(static=True, default=256, kw_only=True)
    probes: int = eqx.field(static=True, default=16, kw_only=True)
    tolerance: float = eqx.field(static=True, default=1e-6, kw_only=True)
    max_iterations: int = eqx.field(static=True, default=1000, kw_only=True)
    key: Any = eqx.field(converter=_as_floats, default=None, kw_only=True)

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
        """The covariance of rows that are in random order, with the observed ones first."""

    def condition(self, model: Model, data: Data) -> MatrixFreeState:
        return self._condition(model, data, False, self.tolerance, self.tolerance**_PROBES)[0]

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        tolerances = self.tolerance, self.tolerance**_PROBES
        return self._condition(model, data, shift, *tolerances)[0].evidence

    def check(self, evidence: Evidence) -> None:
        _warn_if_missed(evidence)

    def start_training(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> Columns:
        """The last step's solutions, from which the next step's solves start."""
        return jnp.zeros((len(data.y), 2), data.y.dtype)

    def training_step(
        self, model: Model, data: Data, state: Columns, shift: bool
    ) -> tuple[Evidence, Columns]:
        tolerance = self.tolerance**self.training_power
        conditioned, state = self._condition(model, data, shift, tolerance, tolerance, state)
        return conditioned.evidence, state

    def whitened(
        self, model: Model, data: Data
    ) -> tuple[AbstractCovariance, Array, Columns, Array]:
        """The covariance, its order of rows, the whitened residual and ones, and the jitter."""
        order, kernel = shuffled(data.observed, self._key(0)), observed_kernel(model)
        noise, prior = row_noise(model, data), kernel.variances(data.x)
        prior = jnp.where(prior > 0, prior, data.average(prior))
        # Below this, rounding in the products would make the matrix indefinite.
        least = 4 * jnp.sqrt(data.count + 16) * jnp.finfo(noise.dtype).eps
        least = jnp.maximum(least * prior, jnp.finfo(noise.dtype).tiny ** 0.5)
        added = jnp.where(data.observed & (noise < least), least - noise, 0)
        noise, observed = jnp.where(data.observed, noise + added, 1)[order], data.observed[order]
        x = jnp.where(observed[:, None], data.x[order], data.x[order[:1]])
        covariance = self.covariance(kernel, x, noise, observed)
        targets = jnp.stack([residual(model, data)[order], observed.astype(noise.dtype)], axis=1)
        return covariance, order, covariance.whitener.times(targets), added.max()

    def _condition(
        self,
        model: Model,
        data: Data,
        shift: bool,
        tolerance: float,
        probe_tolerance: float,
        guess: Columns | None = None,
    ) -> tuple[MatrixFreeState, Columns]:
        system, order, targets, jitter = self.whitened(model, data)
        probes = _signs(self._key(1), data.observed[order], self.probes).astype(targets.dtype)
        rhs = jnp.hstack([targets * np.array([[1, shift]], targets.dtype), probes])
        tolerances = np.repeat([tolerance, probe_tolerance], [2, self.probes]).astype(rhs.dtype)
        guess = None if guess is None else jnp.hstack([guess, jnp.zeros_like(probes)])
        solved = conjugate_gradients(system, rhs, tolerances, guess=guess)

        form = inverse_form(*(v[:, :2] for v in (rhs, solved.solution, solved.residual)))
        level = best_shift(form)
        white, solution, left = (
            v[:, :1] - level * v[:, 1:2] for v in (rhs, solved.solution, solved.residual)
        )
        quadratic, log_determinant = estimated_terms(
            system,
            jnp.hstack([white, probes]),
            jnp.hstack([solution, solved.solution[:, 2:]]),
            (inverse_form(white, solution, left)[0, 0], solved.log_form[2:].mean()),
        )
        evidence = Evidence(
            quadratic,
            system.log_determinant + log_determinant,
            data.count,
            shift=level,
            error=_standard_error(solved),
            shortfall=solved.shortfall.max(),
        )
        weights = system.whitener.transposed(differentiable(system, white, solution))[:, 0]
        state = self.state_type(system, order, weights, evidence, jitter, solved.iterations)
        return state, solved.solution[:, :2]

    def _key(self, use: int) -> PRNGKeyArray:
        key = jax.random.key(use)
        for piece in () if self.key is None else jax.lax.stop_gradient(self.key):
            key = jax.random.fold_in(key, piece.astype(jnp.uint32))
        return key


def best_shift(form: Float[Array, "2 2"]) -> Scalar:
    """The constant that best explains the residual, from the inverse form of it and ones."""
    return jax.lax.stop_gradient(form[0, 1] / jnp.where(form[1, 1] > 0, form[1, 1], 1))


def shuffled(wanted: Bool[Array, " n"], key: PRNGKeyArray) -> Int[Array, " n"]:
    """The wanted rows in a random order that the others cannot affect, and then the others."""
    priority = _row_bits(key, jnp.cumsum(wanted), 1)[:, 0] >> 1
    return jnp.argsort(jnp.where(wanted, priority, np.uint32(2**31)))


def _signs(key: PRNGKeyArray, observed: Bool[Array, " n"], count: int) -> Int[Array, "n count"]:
    column = np.arange(count, dtype=np.uint32)
    bits = _row_bits(key, jnp.arange(len(observed)), -(-count // 32))[:, column // 32]
    signs = 2 * ((bits >> column[None] % 32) & 1).astype(jnp.int32) - 1
    return jnp.where(observed[:, None], signs, 0)


def _row_bits(key: PRNGKeyArray, rows: Int[Array, " n"], words: int) -> Array:
    def draw(row: Array) -> Array:
        return jax.random.bits(jax.random.fold_in(key, row), (words,), jnp.uint32)

    return jax.vmap(draw)(rows)


def _standard_error(solved: Solved) -> Scalar:
    """Of the evidence: the scatter of the probes, and a bound on what stopping early left out."""
    forms, left = solved.log_form[2:], (solved.residual**2).sum(0)
    return (forms.std(ddof=1) * len(forms) ** -0.5 + left[2:].mean()) / 2


def _warn_if_missed(evidence: Evidence) -> None:
    if (shortfall := np.max(evidence.shortfall)) > 1:
        warnings.warn(
            f"Conjugate gradients missed their tolerance by a factor of {shortfall:.2g}, so the "
            "mean and the log marginal likelihood are inexact. Raise max_iterations or rank, or "
            "give the likelihood more noise.",
            ConvergenceWarning,
            stacklevel=4,
        )
