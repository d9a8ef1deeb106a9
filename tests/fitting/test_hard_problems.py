"""Problems that are hard on arithmetic end in results that are right to within rounding."""

import collections
import dataclasses
import warnings

import jax
import numpy as np
import pytest

import gpjax_lite as gpl

ROWS = 24  # Smaller problems are padded with NaN, so that few programs are compiled.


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


def radius(kernel, a, b):
    return np.linalg.norm((a[:, None] - b) / kernel.lengthscale, axis=-1)


# Each gives a fitted kernel's matrix, and the size of the numbers that are rounded in making it.
def matern(kernel, a, b):
    r = 5**0.5 * radius(kernel, a, b)
    return kernel.variance * (1 + r + r**2 / 3) * np.exp(-r), kernel.variance


def smooth(kernel, a, b):
    return kernel.variance * np.exp(-(radius(kernel, a, b) ** 2) / 2), kernel.variance


def rough_trend(kernel, a, b):
    rough, line = kernel.terms
    products = line.variance * (a - line.origin) @ (b - line.origin).T
    gram = rough.variance * np.exp(-radius(rough, a, b)) + line.bias + products
    return gram, rough.variance + line.bias + np.abs(products)


def seasonal(kernel, a, b):
    (decay, cycle), rest = kernel.terms[0].factors, kernel.terms[1]
    angle = np.pi * (a - b.T) / cycle.period
    gram = smooth(decay, a, b)[0] * cycle.variance
    gram = gram * np.exp(-2 * (np.sin(angle) / cycle.lengthscale) ** 2)
    phases = np.pi * (np.abs(a) + np.abs(b.T)) / cycle.period
    size = decay.variance * cycle.variance * (1 + (a != b.T) * phases / cycle.lengthscale)
    other = np.exp(-rest.alpha * np.log1p(radius(rest, a, b) ** 2 / (2 * rest.alpha)))
    return gram + rest.variance * other, size + rest.variance


MODELS = {
    matern: (gpl.GP(gpl.Matern52()), 2),
    smooth: (gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(gpl.fixed(0.0))), 1),
    rough_trend: (gpl.GP(gpl.Matern12() + gpl.Linear(), gpl.ZeroMean()), 1),
    seasonal: (gpl.GP(gpl.RBF() * gpl.Periodic() + gpl.RationalQuadratic()), 1),
}


def dense_results(oracle, posterior, x, y, new):
    """The evidence, means and variances in NumPy, each with a first-order bound on its error.

    The bounds allow every entry of the covariances to be off by ROWS roundings. The result is None
    if that could make the matrix singular, since nothing is then determined.
    """
    rounding, seen = ROWS * np.finfo(x.dtype).eps, ~np.isnan(y)
    given, dtype = (posterior.model, posterior.jitter, x[seen], y[seen], new), x.dtype
    gp, jitter, x, y, new = jax.tree.map(lambda v: np.asarray(v, dtype).astype(float), given)
    mean, noise = getattr(gp.mean, "value", 0), (gp.likelihood.variance + jitter) * np.eye(len(x))
    (gram, size), (cross, cross_size), (prior, prior_size) = (
        np.broadcast_arrays(*oracle(gp.kernel, a, b)) for a, b in ((x, x), (x, new), (new, new))
    )
    gram, error, cross_error = gram + noise, rounding * (size + noise), rounding * cross_size
    if np.linalg.eigvalsh(gram)[0] < 4 * np.linalg.norm(error, 2):
        return None
    weights, solved = (np.linalg.solve(gram, v) for v in (y - mean, cross))
    terms = np.array([weights @ (y - mean), np.linalg.slogdet(2 * np.pi * gram)[1]])
    a, s = np.abs(weights), np.abs(solved)
    spread = np.outer(a, a) + np.abs(np.linalg.inv(gram))
    return [
        (-terms.sum() / 2, (spread * error).sum() + rounding * np.abs(terms).sum()),
        (mean + weights @ cross, a @ (error @ s + cross_error) + rounding * np.abs(mean)),
        (
            np.diag(prior + noise[0, 0]) - (solved * cross).sum(0),
            (s * (error @ s + 2 * cross_error)).sum(0)
            + rounding * np.diag(prior_size + noise[0, 0]),
        ),
    ]


def outcome(seed, oracle, dtype):
    gp, d = MODELS[oracle]
    x, y, new = generate(seed, d, dtype)
    try:
        with warnings.catch_warnings(action="ignore", category=gpl.ConvergenceWarning):
            fit = gpl.fit(gp, x, y, progress=False)
        band, draws = fit.posterior.predict_y(new), fit.posterior.sample(jax.random.key(0), new, 2)
    except FloatingPointError:
        return "refused"
    found = fit.log_marginal_likelihood, band.mean, band.variance
    assert not any(np.isnan(v).any() for v in (*found, draws)) and (band.variance >= 0).all(), seed
    if not all(np.isfinite(v).all() for v in (*found, draws)):
        assert dtype == np.float32, seed
        return "beyond float32"
    expected = dense_results(oracle, fit.posterior, x, y, new)
    if expected is None:
        return "finite"
    # The dense variance is that at the fitted values, to which their uncertainty can only add.
    variance = dataclasses.replace(fit.posterior, linearisation=None).predict_y(new).variance
    assert np.all(band.variance >= variance - expected[2][1]), seed
    for value, (dense, bound) in zip((*found[:2], variance), expected, strict=True):
        assert np.all(np.abs(np.asarray(value, float) - dense) <= bound), (seed, value, dense)
    return "right" if expected[0][1] < 0.1 else "roughly right"


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "oracle", [v if v is matern else pytest.param(v, marks=pytest.mark.slow) for v in MODELS]
)
def test_hard_problems_end_in_right_results(oracle, dtype):
    outcomes = collections.Counter(outcome(seed, oracle, dtype) for seed in range(100))
    lost = outcomes["refused"] + outcomes["beyond float32"]
    assert lost <= (2 if dtype == np.float32 else 0), outcomes
    assert outcomes["right"] >= 40, outcomes  # The bounds say something on enough of them.
