"""On data that NumPy draws from the prior, the exact methods' intervals cover at their rate."""

import jax
import numpy as np
import pytest
from oracles import matern52, rbf

import gpjax_lite as gpl

LINE, GRID = np.linspace(0, 6, 300)[:, None], np.indices((20, 15)).reshape(2, -1).T * 0.3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("inference", "kernel", "oracle", "x"),
    [
        (gpl.Exact(), gpl.Matern52, matern52, LINE),
        (gpl.StateSpace(parallel=True), gpl.Matern52, matern52, LINE),
        (gpl.Kronecker(shape=(20, 15)), gpl.RBF, rbf, GRID),
        (gpl.Iterative(), gpl.Matern52, matern52, LINE),
    ],
    ids=["Exact", "StateSpace", "Kronecker", "Iterative"],
)
def test_intervals_cover_at_their_rate(inference, kernel, oracle, x, rng):
    new = rng.uniform(x.min(0), x.max(0), (20, x.shape[1]))
    gram = 0.9 * oracle(*[np.vstack([x, new])] * 2, 1.2) + 0.1 * np.eye(320)
    ys, held_out = np.hsplit(rng.normal(size=(500, 320)) @ np.linalg.cholesky(gram).T, [300])
    gp = gpl.GP(kernel(1.2, 0.9), gpl.ZeroMean(), gpl.Gaussian(0.1), inference)
    lower, upper = jax.lax.map(lambda y: gp.condition(x, y).predict_y(new), ys).interval(0.95)
    share = np.mean((lower < held_out) & (held_out < upper))
    assert share == pytest.approx(0.95, abs=0.007)  # three standard errors
