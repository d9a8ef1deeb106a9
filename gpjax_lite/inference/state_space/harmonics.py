"""How many harmonics stand for each `Periodic` kernel."""

from collections.abc import Mapping

import jax
import numpy as np

from gpjax_lite._typing import CheckedArray
from gpjax_lite.model.kernels.normal_form import Factor
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.kernels.state_space import shortest_lengthscale
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.trees import is_concrete

_ALONE, _IN_PRODUCT, _MOST = 32, 16, 1024  # harmonics
MOST_GIVEN = 2499  # Each adds two states or features.


def count_harmonics(
    products: list[list[Factor]], given: int | None, earlier: Mapping[str, int]
) -> dict[str, int]:
    """For each periodic factor by path: the `given` count, or enough, from any `earlier` one up."""
    counts: dict[str, int] = {}
    for product in products:
        alone = sum(factor.kernel.reads_inputs for factor in product) == 1
        for factor in (f for f in product if isinstance(f.kernel, Periodic)):
            first = given or earlier.get(factor.path, _ALONE if alone else _IN_PRODUCT)
            count = _enough(factor, int(first), may_grow=not given)
            counts[factor.path] = min(count, counts.get(factor.path, count))
    return counts


def has_unknown_lengthscale(products: list[list[Factor]]) -> bool:
    """Whether a periodic lengthscale is traced, so that its harmonics may turn out too few."""
    kernels = (f.kernel for product in products for f in product if isinstance(f.kernel, Periodic))
    return any(_readable(kernel.lengthscale) is None for kernel in kernels)


def _readable(value: CheckedArray) -> float | None:
    """The least entry, if it is concrete, as it is under `grad` alone."""
    value = value if is_concrete(value) else jax.lax.stop_gradient(value)
    return float(np.min(np.asarray(value))) if is_concrete(value) else None


def _enough(factor: Factor, count: int, may_grow: bool) -> int:
    """Enough for the lengthscale and its lower bound, where those can be read."""
    declared = parameters(factor.kernel)["lengthscale"]
    least = min(filter(None, map(_readable, (declared.limits[0], declared.value))), default=np.inf)
    while least < 0.999 * shortest_lengthscale(count):
        if not may_grow or count >= _MOST:
            advice = "Use" if may_grow else "Raise harmonics, or use"
            raise ValueError(
                f"{factor.path}.lengthscale reaches {least:.3g}, but {count} harmonics resolve "
                f"no less than {shortest_lengthscale(count):.3g}. {advice} inference=Iterative()."
            )
        count *= 2
    return count
