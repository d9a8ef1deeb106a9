"""Where a prior is positive, so that a search can stay there."""

import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

_MAGNITUDES = np.geomspace(1e-12, 1e12, 2401)
_INSET = 1e-6  # A density may vanish on its boundary, and rounding may cross it.


def support(log_prob: Callable[[jax.Array], ArrayLike], start: np.ndarray) -> tuple[float, float]:
    """The interval in which a prior's log density is finite, just inside its ends.

    A prior is known only by its `log_prob`, so this tries a grid, and the values in `start`. The
    ends are infinite if it finds no edge, or if the prior does not take one number at a time.
    """

    def allows(values: np.ndarray) -> np.ndarray:
        with warnings.catch_warnings(action="ignore"), jax.ensure_compile_time_eval():
            return np.isfinite(np.asarray(jax.vmap(log_prob)(jnp.asarray(values))))

    def edge(inside: float, outside: float) -> float:
        for _ in range(3):
            points = np.linspace(inside, outside, len(grid))
            first = max(np.argmin(allows(points)), 1)
            inside, outside = points[first - 1], points[first]
        return inside

    grid = np.sort(np.concatenate([-_MAGNITUDES, _MAGNITUDES, np.resize(start, 1)]))
    try:
        allowed = allows(grid)
    except (TypeError, ValueError, IndexError):  # It is for vectors, or is being traced.
        return -math.inf, math.inf
    if allowed.shape != grid.shape or not allowed.any():
        return -math.inf, math.inf
    first, last = np.flatnonzero(allowed)[[0, -1]]
    lower = -math.inf if first == 0 else edge(grid[first], grid[first - 1])
    upper = math.inf if last == len(grid) - 1 else edge(grid[last], grid[last + 1])
    lower = 0.0 if abs(lower) < _MAGNITUDES[0] else lower
    return _inset(lower, upper), _inset(upper, lower)


def _inset(end: float, other: float) -> float:
    if math.isinf(end):
        return end
    return float(end + math.copysign(_INSET * min(abs(end), abs(other - end)), other - end))
