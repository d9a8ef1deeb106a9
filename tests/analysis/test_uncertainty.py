"""Standard errors of fitted parameters."""

import numpy as np
import pytest
from scipy import stats
from sine_problem import X, Y, evidence, values

import gpjax_lite as gpl
from gpjax_lite.analysis.uncertainty import uncertainty


@pytest.fixture(scope="module")
def fit():
    return gpl.fit(gpl.GP(gpl.RBF()), X, Y, objective="marginal_likelihood")


def test_uncertainty_inverts_the_hessian(fit):
    found, best = uncertainty(fit), values(fit.model)
    steps = np.diag(1e-3 * best)

    def second(a, b):
        signs = [(1, 1), (1, -1), (-1, 1), (-1, -1)]
        total = sum(s * t * evidence(*(best + s * a + t * b)) for s, t in signs)
        return total / (4 * a.sum() * b.sum())

    expected = np.linalg.inv([[-second(a, b) for a in steps] for b in steps])
    assert found.names == [
        "kernel.lengthscale",
        "kernel.variance",
        "likelihood.variance",
        "mean.value",
    ]
    scale = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
    np.testing.assert_allclose(found.covariance / scale, expected / scale, atol=2e-3)
    std, intervals = np.sqrt(np.diag(expected)), found.interval(0.9)
    np.testing.assert_allclose([found.std[name] for name in found.names], std, rtol=1e-3)
    np.testing.assert_allclose(
        intervals["kernel.variance"],
        stats.lognorm(std[1] / best[1], scale=best[1]).interval(0.9),
        2e-3,
    )
    np.testing.assert_allclose(
        intervals["mean.value"], stats.norm(best[3], std[3]).interval(0.9), 2e-3
    )
    assert "97.5%" in repr(found)


def test_uncertainty_follows_the_units(fit):
    std = uncertainty(fit).std
    scaled = uncertainty(
        gpl.fit(gpl.GP(gpl.RBF()), 1e4 * X + 1e6, 1e-5 * Y, objective="marginal_likelihood")
    ).std
    for name, unit in zip(std, (1e4, 1e-10, 1e-10, 1e-5), strict=True):
        np.testing.assert_allclose(scaled[name], unit * std[name], rtol=1e-2)


def test_uncertainty_marks_a_bound():
    found = uncertainty(gpl.fit(gpl.GP(gpl.RBF()), X, np.sin(X)))
    assert np.isnan(found.std["likelihood.variance"])
    assert 0 < found.std["kernel.lengthscale"] < 1


@pytest.mark.slow
def test_uncertainty_marks_what_the_data_cannot_tell_apart():
    gp = gpl.GP(gpl.RBF(variance=2.0) * gpl.Constant(1.0))
    std = uncertainty(gpl.fit(gp, X, Y, objective="marginal_likelihood")).std
    assert [name for name in std if np.isinf(std[name])] == [n for n in std if "].variance" in n]
    with pytest.warns(gpl.ConvergenceWarning):
        early = gpl.fit(gpl.GP(gpl.RBF(0.3, 0.3)), X, Y, max_steps=0, restarts=0)
    with pytest.warns(UserWarning, match="below an optimum"):
        uncertainty(early)
