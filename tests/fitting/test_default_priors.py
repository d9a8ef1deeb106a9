"""What the default priors gain on few noisy rows, and keep on simulators."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl

slow = pytest.mark.slow
MODEL = gpl.GP(gpl.Matern52())
TABLES = "uci_wine uci_autos uci_concreteslump uciraw_concrete uciraw_yacht meuse mcycle snelson"
# The best of scikit-learn 1.10 and BoTorch 0.19 on the same splits: log density, and RMSE.
PEERS = {10: (-1.99, 0.798), 20: (-1.34, 0.642), 50: (-0.48, 0.454)}


@slow
@pytest.mark.exhaustive
def test_few_rows_of_real_data_are_predicted_better_than_by_the_peers(public_data):
    scores = {n: [] for n in PEERS}
    for x, y in map(public_data, TABLES.split()):
        for n, seed in ((n, seed) for n in PEERS for seed in range(6)):
            order = np.resize(np.random.default_rng(seed).permutation(len(y)), 150)
            targets = np.where(np.arange(150) < len(y), y[order] / y.std(), np.nan)
            known = np.where(np.arange(50) < n, targets[:50], np.nan)
            band = gpl.fit(MODEL, x[order[:50]], known).predict_y(x[order[n : n + 100]])
            metrics = gpl.metrics.log_predictive_density, gpl.metrics.rmse, gpl.metrics.coverage
            scores[n].append([metric(band, targets[n : n + 100]) for metric in metrics])
    for n, (best_density, best_error) in PEERS.items():
        density, error, coverage = np.mean(scores[n], axis=0)
        assert density > best_density + 0.1 and error < best_error and 0.92 < coverage < 0.98


@slow
def test_a_simulator_loses_little_and_its_inert_columns_are_switched_off(rng):
    x = rng.random((6, 240, 10))
    y = (
        10 * np.sin(np.pi * x[..., 0] * x[..., 1])
        + 20 * (x[..., 2] - 0.5) ** 2
        + x[..., 3:5] @ [10, 5]
    )
    ours, plain = (
        gpl.fit_many(MODEL, list(x[:, :40]), y[:, :40], objective=objective, progress=False)
        for objective in ("posterior", "marginal_likelihood")
    )
    errors = [
        gpl.metrics.rmse(f.predict_f(list(x[:, 40:])), y[:, 40:]).mean() for f in (ours, plain)
    ]
    assert errors[0] < 1.3 * errors[1]
    lengthscales = np.median(ours.model.kernel.lengthscale, axis=0)
    assert lengthscales[5:].min() > 5 * lengthscales[:5].max()


def test_predictions_do_not_depend_on_units(rng):
    x, y, new = rng.random((12, 2)), rng.normal(size=12), rng.random((3, 2))
    units = np.array([1e4, 1e-3])
    band = gpl.fit(MODEL, x, y).predict_y(new)
    other = gpl.fit(MODEL, x * units + 7, 1e5 * y - 3).predict_y(new * units + 7)
    assert_allclose((np.array(other.interval()) + 3) / 1e5, band.interval(), rtol=1e-5)


def test_log_density_peaks_where_the_default_fit_does(rng):
    x = rng.uniform(0, 6, 12)
    y = np.sin(x) + rng.normal(0, 0.3, 12)
    gp = gpl.GP(gpl.Matern52(variance=gpl.fixed(1.0)), gpl.ZeroMean())
    function, mode = gpl.log_density(gp, x, y)[0], gpl.unconstrain(gpl.fit(gp, x, y).model)[0]
    for name, step in ((name, step) for name in mode for step in (-0.02, 0.02)):
        assert function(mode | {name: mode[name] + step}) < function(mode)


class Uniform:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def log_prob(self, value):
        return jnp.where((self.low <= value) & (value <= self.high), 0.0, -jnp.inf)


@pytest.mark.parametrize("start", [None, 0.5])
def test_a_priors_support_bounds_the_search(start):
    x = np.linspace(0, 6, 12)
    fit = gpl.fit(gpl.GP(gpl.RBF(gpl.param(start, prior=Uniform(0.2, 1)))), x, np.cos(x) + x / 9)
    assert fit.converged and "kernel.lengthscale" in fit.on_bound
    assert_allclose(fit.model.kernel.lengthscale, 1, rtol=1e-5)


def test_a_start_outside_a_priors_support_is_refused():
    with pytest.raises(ValueError, match="outside its bounds"):
        gpl.RBF(gpl.param(3.0, prior=Uniform(0.2, 1)))
