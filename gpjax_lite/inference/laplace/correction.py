"""The variational correction of Laplace's approximation.

A Gaussian at the mode ignores the skew of the likelihood, and overstates the rate of rare events.
The best Gaussian in the variational sense is Laplace's for a likelihood that is evaluated at f + s,
where the shift s of each row follows from its posterior variance: see `variance_shift`. That is
exact for a Poisson, and for classes it uses the tilted bound of Knowles and Minka (2011).

Laplace's evidence under the shifts, less weights · s, is the dual of the variational bound (Khan
and others 2013). The right shifts minimise it, and there it equals the bound.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from gpjax_lite._typing import Scalar
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.laplace.newton import Mode, find_mode
from gpjax_lite.inference.laplace.objective import (
    Observations,
    TiledPrior,
    laplace_evidence,
    locate,
)
from gpjax_lite.inference.laplace.sites import LatentMatrices, LatentValues, Sites
from gpjax_lite.inference.status import Status, unless
from gpjax_lite.linalg.anderson import Pass, anderson_ascent, solve_linear
from gpjax_lite.runtime.trees import jvp_with_zeros, stop_gradient

_MAX_PASSES = 100
_DAMPING = 0.7  # A full step overshoots: larger shifts raise the curvature, which shrinks them.
_TOLERANCE = 1e-11
_LARGEST_GAP = 0.01  # in log likelihood, between a converged bound and the optimum


class Correction(NamedTuple):
    """Shifts, and the mode under them."""

    shifts: LatentValues
    mode: LatentValues
    gap: Scalar  # between the dual and the bound; 0 at the right shifts

    @staticmethod
    def none(like: LatentValues) -> "Correction":
        return Correction(jnp.zeros_like(like), jnp.zeros_like(like), jnp.zeros((), like.dtype))

    def bound(self, evidence: Evidence, mode: Mode) -> Evidence:
        """The variational bound, from Laplace's evidence under these shifts."""
        settled = self.gap < _LARGEST_GAP
        # Away from the right shifts the dual is too high, and would attract a fit.
        excess = (mode.weights * self.shifts).sum() + jnp.where(settled, 0, self.gap)
        diagnosis = unless(mode.converged & settled, Status.MISSED_MODE)
        return evidence._replace(correction=evidence.correction - excess, diagnosis=diagnosis)


def find_correction(
    rows: Observations, prior: TiledPrior, start: Correction, tolerance: float = _TOLERANCE
) -> Correction:
    """The shifts, with the derivatives of their fixed point and not of the loop."""
    constant_rows, covariances, start = stop_gradient((rows, prior.dense(), start))
    found = _search(constant_rows, covariances, start, tolerance)

    def excess(shifts: LatentValues) -> LatentValues:
        shifted, mode = locate(rows.shifted(shifts), prior, found.mode)
        return shifts - _next_shifts(shifted, prior.dense(), mode.f)[0]

    shifts = jax.lax.custom_root(excess, found.shifts, lambda _, root: root, solve_linear)
    return found._replace(shifts=shifts)


@eqx.filter_custom_jvp
def corrected_evidence(
    rows: Observations, prior: TiledPrior, start: Correction, *, tolerance: float = _TOLERANCE
) -> tuple[Evidence, Correction]:
    """The bound. It is stationary in the shifts, so its first derivative holds them constant."""
    found = find_correction(rows, prior, start, tolerance)
    return _evidence_at(found, rows, prior), found


@corrected_evidence.def_jvp
def _corrected_evidence_jvp(
    primals: tuple[Observations, TiledPrior, Correction],
    tangents: tuple[Observations, TiledPrior, Correction],
    *,
    tolerance: float = _TOLERANCE,
) -> tuple[tuple[Evidence, Correction], tuple[Evidence, Correction]]:
    found = find_correction(*primals, tolerance)

    def held(rows: Observations, prior: TiledPrior) -> tuple[Evidence, Correction]:
        return _evidence_at(found, rows, prior), found

    return jvp_with_zeros(held, primals[:2], tangents[:2])


def _evidence_at(correction: Correction, rows: Observations, prior: TiledPrior) -> Evidence:
    shifted = rows.shifted(correction.shifts)
    return correction.bound(*laplace_evidence(shifted, prior, correction.mode))


class _LastPass(NamedTuple):
    point: LatentValues  # where the likelihood was evaluated: the mode plus the shifts
    sites: Sites


def _search(
    rows: Observations, covariances: LatentMatrices, start: Correction, tolerance: float
) -> Correction:
    def evaluate(shifts: LatentValues, last: _LastPass) -> Pass[_LastPass]:
        shifted = rows.shifted(shifts)
        log_posterior = shifted.log_posterior(covariances)
        mode, _ = find_mode(log_posterior, last.point - shifts, last.sites)
        target, sites = _next_shifts(shifted, covariances, mode.f)
        step, root = target - shifts, jnp.sqrt(sites.precisions)
        dual = shifted.evidence(mode, sites.log_determinant).total() - (mode.weights * shifts).sum()
        # The gap is a Bregman divergence, which this exceeds and computes without cancellation.
        gradient = log_posterior.gradient
        gap = jnp.abs((step * (gradient(mode.f) - gradient(mode.f + step))).sum())
        gap = jnp.where(jnp.isnan(gap), jnp.inf, gap)  # A long step overflows a rate.
        onward = _LastPass(mode.f + shifts, sites)
        return Pass(-dual, _DAMPING * step, gap, lambda change: (root * change).ravel(), onward)

    blank = Sites.blank(covariances, start.mode, rows.likelihood.shift_invariant)
    first, count = (
        _LastPass(start.mode + start.shifts, blank),
        rows.observed.sum(dtype=rows.y.dtype),
    )
    shifts, gap, last = anderson_ascent(
        evaluate, start.shifts, first, count, tolerance, _MAX_PASSES
    )
    return Correction(shifts, last.point - shifts, gap)


def _next_shifts(
    rows: Observations, covariances: LatentMatrices, f: LatentValues
) -> tuple[LatentValues, Sites]:
    """The shifts that Laplace's posterior at `f` calls for, and that posterior."""
    sites = Sites.of(covariances, rows.curvature(f), rows.likelihood.shift_invariant)
    variances = jnp.diagonal(covariances, axis1=1, axis2=2)
    return rows.variance_shifts(f, sites.posterior_covariance(variances, covariances)), sites
