"""Textbook formulas in NumPy, written independently of the package."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal


def distance(a, b, lengthscale=1.0):
    a, b = (np.reshape(v, (len(v), -1)) / lengthscale for v in (a, b))
    return cdist(a, b)


def rbf(a, b, lengthscale=1.0):
    return np.exp(-(distance(a, b, lengthscale) ** 2) / 2)


def matern52(a, b, lengthscale=1.0):
    r = 5**0.5 * distance(a, b, lengthscale)
    return (1 + r + r**2 / 3) * np.exp(-r)


def evidence(covariance, residual):
    return multivariate_normal(cov=covariance).logpdf(residual)


def conditional(train, cross, test, residual):
    """The mean and covariance at test points, with `cross` of shape (train, test)."""
    solved = np.linalg.solve(train, cross)
    return solved.T @ residual, test - cross.T @ solved


def wave(rng, n, d=1, noise=0.1):
    x = rng.uniform(0, 6, (n, d))
    return x, np.sin(x[:, 0]) + 0.3 * x[:, -1] + noise * rng.normal(size=n)


def differences(function, at, step=1e-6):
    """The Jacobian by central differences, with the entries of `at` along the last axis."""
    changes = [np.subtract(function(at + h), function(at - h)) for h in step * np.eye(len(at))]
    return np.stack(changes, axis=-1) / (2 * step)


def rbf_evidence_and_slopes(x, residual, lengthscale, variance, noise):
    """The evidence, and its gradient by Rasmussen and Williams's equation 5.9."""
    gram = variance * rbf(x, x, lengthscale)
    factor = cho_factor(gram + noise * np.eye(len(x)))
    weights, inverse = cho_solve(factor, residual), cho_solve(factor, np.eye(len(x)))
    value = -residual @ weights / 2 - np.log(np.sqrt(2 * np.pi) * np.diag(factor[0])).sum()
    sensitivity = (np.outer(weights, weights) - inverse) / 2
    weighted, by_lengthscale, by_x = sensitivity * gram, [], []
    for column, scale in zip(x.T, lengthscale, strict=True):
        lag = column[:, None] - column
        by_lengthscale.append((weighted * lag**2).sum() / scale**3)
        by_x.append(-2 * (weighted * lag).sum(1) / scale**2)
    return value, {
        "lengthscale": np.array(by_lengthscale),
        "variance": weighted.sum() / variance,
        "noise": np.trace(sensitivity),
        "mean": weights.sum(),
        "x": np.transpose(by_x),
        "y": -weights,
    }


def best_matern52_evidence(x, y):
    """The best evidence with a constant mean, on a dense grid of lengthscales and noise ratios."""
    ratio = np.geomspace(1e-14, 1e8, 500)[:, None]

    def best(log_lengthscale):
        values, vectors = np.linalg.eigh(matern52(x, x, np.exp(log_lengthscale)))
        spectrum = np.maximum(values, 0) + ratio
        u, v = vectors.T @ (y - y.mean()), vectors.sum(0)
        shift = (u * v / spectrum).sum(1, keepdims=True) / (v**2 / spectrum).sum(1, keepdims=True)
        squares = ((u - shift * v) ** 2 / spectrum).sum(1)
        scale = np.maximum(squares / len(y), 1e-8 * y.var() / ratio[:, 0])  # the floor on noise
        return -(squares / scale + np.log(2 * np.pi * scale[:, None] * spectrum).sum(1)).min() / 2

    grid = np.log(np.geomspace(np.diff(np.unique(x)).min() / 10, np.ptp(x) * 300, 48))
    values = np.array([best(point) for point in grid])
    top = values.argmax()
    bounds = grid[max(top - 1, 0)], grid[min(top + 1, len(grid) - 1)]
    return max(values[top], -minimize_scalar(lambda t: -best(t), bounds=bounds).fun)
