"""Two standard functions to minimise, and how close a search comes."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import gpjax_lite as gpl
from gpjax_lite.acquisition import suggest


class Problem(NamedTuple):
    function: Callable
    lower: list
    upper: list
    least: float


def branin(x):
    a, b = x
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann6(x):
    widths = np.array(
        [
            [10, 3, 17, 3.5, 1.7, 8],
            [0.05, 10, 17, 0.1, 8, 14],
            [3, 3.5, 1.7, 10, 17, 8],
            [17, 8, 0.05, 10, 0.1, 14],
        ]
    )
    centres = 1e-4 * np.array(
        [
            [1312, 1696, 5569, 124, 8283, 5886],
            [2329, 4135, 8307, 3736, 1004, 9991],
            [2348, 1451, 3522, 2883, 3047, 6650],
            [4047, 8828, 8732, 5743, 1091, 381],
        ]
    )
    return -np.array([1, 1.2, 3, 3.2]) @ np.exp(-(widths * (x - centres) ** 2).sum(1))


PROBLEMS = {
    "branin": Problem(branin, [-5, 0], [10, 15], 0.397887),
    "hartmann6": Problem(hartmann6, [0] * 6, [1] * 6, -3.32237),
}


def run(name, evaluations, seed, choose):
    """How far above the minimum the best value ends, after 2d + 2 random points and `choose`'s."""
    function, lower, upper, least = PROBLEMS[name]
    x = np.random.default_rng(seed).uniform(lower, upper, (2 * len(lower) + 2, len(lower)))
    y = [function(point) for point in x]
    while len(y) < evaluations:
        x = np.vstack([x, choose(x, np.array(y), lower, upper)])
        y.append(function(x[-1]))
    return min(y) - least


def regret(name, evaluations, seed=0, **options):
    def choose(*arguments):
        return suggest(gpl.GP(gpl.Matern52()), *arguments, minimize=True, **options)

    return run(name, evaluations, seed, choose)


def random_regret(name, evaluations, seeds=101):
    """The median over many runs of uniform random search."""
    rng = np.random.default_rng(seeds)

    def choose(x, y, lower, upper):
        return rng.uniform(lower, upper)

    return np.median([run(name, evaluations, seed, choose) for seed in range(seeds)])
