"""What inference or a search missed reaches every route: as a warning, and as a traced status."""

import dataclasses
import warnings
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from methods import ByInverse

import gpjax_lite as gpl
from gpjax_lite import Status, fixed
from gpjax_lite.model.kernels.state_space import shortest_lengthscale

slow = pytest.mark.slow
X = np.sort(np.random.default_rng(0).uniform(0, 20, 40))
Y = np.sin(2 * X) + 0.1 * np.random.default_rng(1).normal(size=40)
NOISE = gpl.Gaussian(fixed(0.01))


class Doubtful(gpl.AbstractInference):
    """A user's method, which reports a fault whenever a target is above 5."""

    def condition(self, model, data):
        state = ByInverse().condition(model, data)
        code = jnp.where(data.masked(data.y).max() > 5, float(Status.UNCONVERGED_SOLVE), 0.0)
        return eqx.tree_at(lambda state: state.evidence.diagnosis, state, code)

    def explain(self, status):
        return "has a target above 5"


class Kinked(gpl.AbstractLikelihood):
    def log_prob(self, y, f):
        return jax.scipy.stats.laplace.logpdf(y, f, 0.2)


class Fault(NamedTuple):
    status: Status
    remedy: str
    gp: gpl.GP
    y: np.ndarray = Y


# What causes each fault is fixed, so that no fit can escape it.
FAULTS = {
    "own": Fault(
        Status.UNCONVERGED_SOLVE, "above 5", gpl.GP(gpl.RBF(), inference=Doubtful()), Y + 10
    ),
    "solve": Fault(
        Status.UNCONVERGED_SOLVE,
        "max_iterations",
        gpl.GP(
            gpl.RBF(fixed(1.0), fixed(1.0)),
            likelihood=NOISE,
            inference=gpl.Iterative(rank=2, neighbours=1, max_iterations=2),
        ),
    ),
    "mode": Fault(
        Status.MISSED_MODE,
        "SVGP",
        gpl.GP(gpl.RBF(fixed(1.0), fixed(1.0)), likelihood=Kinked(), inference=gpl.Laplace()),
    ),
    "grid": Fault(
        Status.COARSE_GRID,
        "grid_size",
        gpl.GP(gpl.RBF(fixed(0.5)), likelihood=NOISE, inference=gpl.KISS(8)),
    ),
    "harmonics": Fault(
        Status.FEW_HARMONICS,
        r"StateSpace\(harmonics=8\)",
        gpl.GP(
            gpl.Periodic(fixed(shortest_lengthscale(4)), period=fixed(np.pi)),
            inference=gpl.StateSpace(harmonics=4),
        ),
    ),
}


def faults(*quick):
    cases = [pytest.param(v, id=k, marks=() if k in quick else slow) for k, v in FAULTS.items()]
    return pytest.mark.parametrize("fault", cases)


def warns_once(remedy, function, *arguments, **options):
    with pytest.warns(gpl.ConvergenceWarning, match=remedy) as caught:
        result = function(*arguments, **options)
    assert len(caught) == 1
    return result


def assert_reports(result, status):
    assert np.all(result.status == status) and not np.any(result.converged)


@faults(*FAULTS)
def test_the_evidence_warns_or_holds_the_status(fault):
    total = warns_once(fault.remedy, fault.gp.log_marginal_likelihood, X, fault.y)
    evidence = fault.gp.evidence(X, fault.y)
    assert evidence.status is fault.status and not evidence.converged
    np.testing.assert_allclose(evidence.total(), total)


@faults("own", "solve", "grid")
def test_condition(fault):
    posterior = warns_once(fault.remedy, fault.gp.condition, X, fault.y)
    assert posterior.status is fault.status and not posterior.converged


@faults("own")
def test_update(fault):
    unseen = np.where(np.arange(40) < 20, fault.y, np.nan)
    with warnings.catch_warnings(action="ignore", category=gpl.ConvergenceWarning):
        half = fault.gp.condition(X, unseen)
    updated = warns_once(fault.remedy, half.update, X[20:], fault.y[20:], in_place=True)
    assert_reports(updated, fault.status)


@faults("own")
def test_under_jit_and_grad(fault):
    def score(y):
        evidence = fault.gp.evidence(X, y)
        return evidence.total(), evidence

    def results(y):
        return jax.grad(score, has_aux=True)(y)[1], fault.gp.condition(X, y)

    for result in jax.jit(results)(fault.y):
        assert_reports(result, fault.status)


@faults("own")
def test_fit(fault):
    fit = warns_once(fault.remedy, gpl.fit, fault.gp, X, fault.y, restarts=0)
    assert_reports(fit, fault.status)
    assert_reports(fit.posterior, fault.status)


@faults("own")
def test_fit_under_jit(fault):
    fit = jax.jit(lambda y: gpl.fit(fault.gp, X, y, restarts=0))(fault.y)
    assert_reports(fit, fault.status)


@faults("own")
def test_fit_many(fault):
    message = f"(?s)2 of 2 .*2 {fault.status.name}: .*{fault.remedy}"
    ys = np.stack([fault.y, fault.y + 0.1])
    assert_reports(warns_once(message, gpl.fit_many, fault.gp, X, ys, restarts=0), fault.status)


def test_a_warning_points_at_the_callers_line():
    _, _, gp, y = FAULTS["own"]
    with pytest.warns(gpl.ConvergenceWarning) as caught:
        gp.log_marginal_likelihood(X, y)
        gp.condition(X, y)
        gpl.fit(gp, X, y, restarts=0)
        gpl.fit_many(gp, X, np.stack([y, y]), restarts=0)
    assert [warning.filename for warning in caught] == 4 * [__file__]


@pytest.mark.parametrize("schedule", ["stream", pytest.param("lockstep", marks=slow)])
def test_only_the_dataset_at_fault_is_marked(schedule):
    gp, ys = FAULTS["own"].gp, np.stack([Y, Y + 10])
    expected = [Status.CONVERGED, Status.UNCONVERGED_SOLVE]
    fits = warns_once("1 of 2", gpl.fit_many, gp, X, ys, restarts=0, schedule=schedule)
    assert fits.status.tolist() == expected
    assert jax.vmap(lambda y: gp.evidence(X, y).status)(ys).tolist() == expected


@slow
def test_a_fault_is_reported_with_shared_parameters():
    gp = dataclasses.replace(FAULTS["own"].gp, kernel=gpl.RBF(gpl.param(shared=True)))
    fits = warns_once("1 of 2", gpl.fit_many, gp, X, np.stack([Y, Y + 10]), restarts=0)
    assert fits.status.tolist() == [Status.CONVERGED, Status.UNCONVERGED_SOLVE]


@slow
def test_fitted_noise_does_not_hide_a_coarse_grid(rng):
    """Many far inputs stretch the grid, and a fit can then explain the signal as noise."""
    x = np.r_[rng.uniform(0, 100, 180), 5000 + np.arange(20)]
    y = np.r_[(500 + 20 * np.sin(x / 3) + 0.2 * x + rng.normal(size=200))[:-20], np.full(20, 510)]
    gp = gpl.GP(gpl.Matern52(), inference=gpl.KISS(100))
    assert_reports(warns_once("grid_size", gpl.fit, gp, x, y, progress=False), Status.COARSE_GRID)


class Misleading(gpl.AbstractKernel):
    """An RBF whose derivative in the lengthscale has the wrong sign, so no step along it gains."""

    lengthscale: float

    def evaluate(self, x1, x2):
        lengthscale = 2 * jax.lax.stop_gradient(self.lengthscale) - self.lengthscale
        return jnp.exp(-jnp.sum((x1 - x2) ** 2) / (2 * lengthscale**2))


STALLING = gpl.GP(Misleading(0.3), gpl.ZeroMean(), NOISE)


def test_a_stalled_fit():
    assert_reports(warns_once("stalled", gpl.fit, STALLING, X, Y, restarts=0), Status.STALLED)


@slow
def test_a_stalled_fit_under_jit():
    assert_reports(jax.jit(lambda y: gpl.fit(STALLING, X, y, restarts=0))(Y), Status.STALLED)


@slow
@pytest.mark.parametrize("route", ["stream", "lockstep", "shared"])
def test_a_stalled_batch(route):
    gp, options = STALLING, {"schedule": route}
    if route == "shared":
        gp, options = dataclasses.replace(gp, kernel=Misleading(gpl.param(0.3, shared=True))), {}
    fits = warns_once("2 STALLED", gpl.fit_many, gp, X, np.stack([Y, -Y]), restarts=0, **options)
    assert_reports(fits, Status.STALLED)
