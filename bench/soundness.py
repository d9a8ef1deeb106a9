"""Fit generated problems that are hard on arithmetic: `python -m bench.soundness [count]`."""

import collections
import sys
import warnings

import jax
import numpy as np

import gpjax_lite as gpl

ROWS = 24  # Smaller problems are padded with NaN, so that few programs are compiled.
MODELS = [
    (gpl.GP(gpl.Matern52()), 2),
    (gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(gpl.fixed(0.0))), 1),
    (gpl.GP(gpl.Matern12() + gpl.Linear(), gpl.ZeroMean()), 1),
    (gpl.GP(gpl.RBF() * gpl.Periodic() + gpl.RationalQuadratic()), 1),
]
KINDS = [(gp, d, dtype) for gp, d in MODELS for dtype in (np.float64, np.float32)]


def generate(seed, d, dtype):
    """Any scale from 1e-8 to 1e8, with offsets, duplicates, clusters, outliers and tiny sizes."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 1, (ROWS, d)) ** rng.choice([1, 1, 8])
    if rng.random() < 0.3:
        x = x[rng.integers(0, rng.integers(1, ROWS), ROWS)]
    x += rng.choice([0, 0, 1e-7, 1e-13]) * rng.normal(size=x.shape)
    y = rng.choice([0, 1, 1, 1]) * np.sin(10 ** rng.uniform(-1, 2) * x.sum(1))
    y += rng.choice([0, 1e-9, 1e-3, 0.3]) * rng.standard_t(rng.choice([1, 30]), ROWS)
    far = 1e3 if dtype == np.float32 else 1e9
    x = (x + rng.choice([0, 1, -far], d)) * 10 ** rng.uniform(-8, 8, d)
    y = (y + rng.choice([0, 1, far])) * 10 ** rng.uniform(-8, 8)
    y[rng.choice([1, 2, 3, 8, ROWS, ROWS]) :] = np.nan
    new = x + np.ptp(x, axis=0) * rng.choice([0, 1e-6, 0.1, 100], (ROWS, 1))
    return x.astype(dtype), y.astype(dtype), new.astype(dtype)


def outcome(seed, kinds=KINDS):
    """How one problem ends: the name of a status or an error, or "UNSOUND"."""
    gp, d, dtype = kinds[seed % len(kinds)]
    x, y, new = generate(seed, d, dtype)
    try:
        with warnings.catch_warnings(action="ignore", category=gpl.ConvergenceWarning):
            fit = gpl.fit(gp, x, y, progress=False)
        band, draws = fit.posterior.predict_y(new), fit.posterior.sample(jax.random.key(0), new, 2)
    except FloatingPointError:
        return f"refused in {dtype.__name__}"
    numbers = fit.log_marginal_likelihood, band.mean, band.variance, draws
    if any(np.isnan(v).any() for v in numbers) or (np.asarray(band.variance) < 0).any():
        return "UNSOUND"
    if all(np.isfinite(v).all() for v in numbers):
        return fit.status.name
    return "beyond float32's range" if dtype == np.float32 else "UNSOUND"


if __name__ == "__main__":
    outcomes = [outcome(seed) for seed in range(int(sys.argv[1]) if sys.argv[1:] else 10_000)]
    print(dict(collections.Counter(outcomes)))
    bad = [(seed, found) for seed, found in enumerate(outcomes) if found == "UNSOUND"]
    sys.exit(f"Look at these seeds: {bad[:50]}" if bad else 0)
