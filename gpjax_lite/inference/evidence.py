"""The log marginal likelihood in parts, with a diagnosis of how far it can be trusted."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from gpjax_lite._typing import AnyArray, Number, Scalar
from gpjax_lite.data.conversion import array_module
from gpjax_lite.inference.status import Status, as_status, is_converged


class Evidence(NamedTuple):
    """The log marginal likelihood, or a bound on it or an estimate of it.

    With r the targets less the prior mean, and K their covariance, its `total` is
    `correction - (quadratic + log_determinant + num_observed log 2π) / 2`.

    Attributes:
        quadratic: `rᵀK⁻¹r`.
        log_determinant: `log|K|`.
        num_observed: How many rows were observed.
        correction: Any further term, such as the trace term of a variational bound.
        intercept: The constant that was added to the mean, if the method was asked to profile it.
        error: The standard error of `total`, if that is a random estimate.
        diagnosis: A `Status` as a float, so that `jax.grad` can take a posterior. Read `status`.
    """

    quadratic: Scalar
    log_determinant: Scalar
    num_observed: Scalar
    correction: Number = 0.0
    intercept: Number = 0.0
    error: Number = 0.0
    diagnosis: Number = 0.0

    def total(self, scale: Number = 1.0) -> Scalar:
        """The log marginal likelihood, had K been `scale` times larger."""
        constant = self.num_observed * jnp.log(2 * math.pi * scale)
        return self.correction - (self.quadratic / scale + self.log_determinant + constant) / 2

    def plus(self, term: Number) -> "Evidence":
        """The evidence with `term`, in nats, added to its `correction`."""
        return self._replace(correction=self.correction + term)

    @property
    def status(self) -> Status | Int[AnyArray, "*batch"]:
        """`CONVERGED`, or what the method missed. Under a JAX transform, an integer array."""
        xp = array_module(self.diagnosis, self.quadratic, self.log_determinant)
        diagnosis = xp.asarray(self.diagnosis).astype(np.int32)
        failed = xp.isnan(xp.asarray(self.quadratic)) | xp.isnan(xp.asarray(self.log_determinant))
        return as_status(xp.where(failed & (diagnosis == 0), np.int32(Status.FAILED), diagnosis))

    @property
    def converged(self) -> bool | AnyArray:
        """Whether the method met its own tolerances."""
        return is_converged(self.status)


class EvidenceParts(NamedTuple):
    """The terms that add up to the log marginal likelihood.

    Attributes:
        data_fit: `-rᵀK⁻¹r / 2`, for the targets less the prior mean r, and their covariance K.
        complexity: `-log|K| / 2`.
        constant: `-n log(2π) / 2`, for n observed rows.
        correction: What a bound or another likelihood adds. It is 0 for exact regression.
    """

    data_fit: Scalar  # -rᵀK⁻¹r / 2
    complexity: Scalar  # -log|K| / 2
    constant: Scalar  # -n log(2π) / 2
    correction: Scalar  # what a bound or another likelihood adds; 0 for exact regression

    @staticmethod
    def of(evidence: Evidence) -> "EvidenceParts":
        """The terms of `evidence.total()`."""
        halved = (
            evidence.quadratic,
            evidence.log_determinant,
            evidence.num_observed * math.log(2 * math.pi),
        )
        data_fit, complexity, constant = (-part / 2 for part in halved)
        return EvidenceParts(data_fit, complexity, constant, evidence.correction + 0 * constant)
