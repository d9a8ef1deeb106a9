"""A fit in two stages ends where one on all the rows does."""

import numpy as np
import pytest

import gpjax_lite as gpl
from gpjax_lite.fitting.stages import subsample
from gpjax_lite.inference.base import Stage

RNG = np.random.default_rng(0)
X = RNG.uniform(0, 10, (900, 2))
Y = np.where(np.arange(900) % 9, np.sin(X[:, 0]) + X[:, 1] / 9 + RNG.normal(0, 0.1, 900), np.nan)


def test_a_subsample_has_distinct_observed_rows():
    rows = subsample(gpl.Data(X, Y), 320)
    assert len(set(rows)) == 320 and np.isfinite(Y[rows]).all()


@pytest.mark.parametrize(
    "method", [gpl.Exact(), pytest.param(gpl.SGPR(20), marks=pytest.mark.slow)]
)
def test_stages_reach_the_same_evidence(method, monkeypatch):
    gp = gpl.GP(gpl.RBF(), inference=method)
    whole = gpl.fit(gp, X, Y)
    monkeypatch.setattr(type(method), "first_stage", lambda self, *_: Stage(self, 300))
    staged = gpl.fit(gp, X, Y)
    assert staged.log_marginal_likelihood > whole.log_marginal_likelihood - 0.2
    assert staged.history[0] > whole.history[0] and len(staged.posterior.data.y) == 900
