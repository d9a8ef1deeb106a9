"""Functions to minimise. Each takes an Optuna trial, and has a known least value."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Problem(NamedTuple):
    objective: Callable  # without noise. It returns NaN where a run fails.
    least: float
    evaluations: int
    noise: float = 0.0
    columns: int | None = None  # if it is a function of the unit cube alone


def _on_cube(function, least, evaluations, columns, noise=0.0):
    def objective(trial):
        return function(np.array([trial.suggest_float(f"x{i}", 0, 1) for i in range(columns)]))

    return Problem(objective, least, evaluations, noise, columns)


def branin(x):
    a, b = 15 * x[0] - 5, 15 * x[1]
    valley = b - 5.1 * a**2 / (4 * np.pi**2) + 5 * a / np.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * np.pi)) * np.cos(a) + 10


def hartmann6(x):
    widths = [
        [10, 3, 17, 3.5, 1.7, 8],
        [0.05, 10, 17, 0.1, 8, 14],
        [3, 3.5, 1.7, 10, 17, 8],
        [17, 8, 0.05, 10, 0.1, 14],
    ]
    centres = [
        [1312, 1696, 5569, 124, 8283, 5886],
        [2329, 4135, 8307, 3736, 1004, 9991],
        [2348, 1451, 3522, 2883, 3047, 6650],
        [4047, 8828, 8732, 5743, 1091, 381],
    ]
    distances = (widths * (x - 1e-4 * np.array(centres)) ** 2).sum(1)
    return -np.array([1, 1.2, 3, 3.2]) @ np.exp(-distances)


def levy(x):
    w = 1 + (15 * x - 10 - 1) / 4  # on [-10, 5], so that the minimum is not at the centre
    inner = (w[:-1] - 1) ** 2 * (1 + 10 * np.sin(np.pi * w[:-1] + 1) ** 2)
    last = (w[-1] - 1) ** 2 * (1 + np.sin(2 * np.pi * w[-1]) ** 2)
    return np.sin(np.pi * w[0]) ** 2 + inner.sum() + last


def training(trial):
    """A made-up validation loss, whose best learning rate depends on the optimiser."""
    rate = math.log10(trial.suggest_float("rate", 1e-6, 1, log=True))
    layers = trial.suggest_int("layers", 1, 12)
    width = math.log2(trial.suggest_int("width", 16, 1024, log=True))
    dropout = trial.suggest_float("dropout", 0, 0.7)
    optimiser = trial.suggest_categorical("optimiser", ["sgd", "adam", "rmsprop"])
    best, floor = {"sgd": (-1.5, 0.25), "adam": (-3, 0), "rmsprop": (-3.5, 0.1)}[optimiser]
    size = 0.02 * (layers - 5) ** 2 + 0.05 * (width - 8) ** 2
    return floor + math.log1p(0.5 * (rate - best) ** 2) + size + (dropout - 0.04 * layers) ** 2


def failing_training(trial):
    """It diverges at high rates, and runs out of memory on large networks."""
    loss, params = training(trial), trial.params
    return math.nan if params["rate"] > 5e-3 or params["layers"] * params["width"] > 2000 else loss


def gramacy(trial):
    """The constrained problem of Gramacy and others (2016), with its minimum on a boundary."""
    a, b = (trial.suggest_float(name, 0, 1) for name in "ab")
    trial.set_constraint("wave", 1.5 - a - 2 * b - 0.5 * math.sin(2 * math.pi * (a**2 - 2 * b)))
    trial.set_constraint("disc", a**2 + b**2 - 1.5)
    return a + b


PROBLEMS = {
    "branin": _on_cube(branin, 0.39788735773, 40, 2),
    "hartmann6": _on_cube(hartmann6, -3.32236801, 60, 6),
    "noisy branin": _on_cube(branin, 0.39788735773, 50, 2, noise=2.0),
    "levy in 20 columns": _on_cube(levy, 0, 100, 20),
    "mixed": Problem(training, 0, 50),
    "mixed with failures": Problem(failing_training, 0, 50),
    "constrained": Problem(gramacy, 0.59978805, 40),
}
