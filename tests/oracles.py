"""Textbook formulas in NumPy, written independently of the package."""

import numpy as np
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
