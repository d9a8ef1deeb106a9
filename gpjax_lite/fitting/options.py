"""Check the options that `fit` and `fit_many` share, and fill in their defaults."""

from typing import Any

import numpy as np
import optax

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.fitting.objective import OBJECTIVES
from gpjax_lite.fitting.optimizers import LBFGS, Optax, Staged
from gpjax_lite.fitting.search import Settings
from gpjax_lite.gp.gp import GP
from gpjax_lite.parameters.declare import Parameter
from gpjax_lite.parameters.module import map_parameters, parameters
from gpjax_lite.runtime.trees import is_concrete


def read_model(gp: GP) -> GP:
    """The model, where a left-out value that was since replaced by `tree_at` counts as given."""
    if not isinstance(gp, GP):
        raise TypeError(f"gp is a {type(gp).__name__}. Pass a model, such as GP(Matern52()).")

    def visit(_: str, p: Parameter) -> Parameter:
        replaced = (
            p.spec.left_out
            and is_concrete(p.value)
            and np.any(np.asarray(p.value) != p.spec.default)
        )
        return p.replace(p.value) if replaced else p

    return map_parameters(visit, gp)


def read_settings(
    gp: GP,
    data: Data,
    optimizer: optax.GradientTransformation | None,
    max_steps: int,
    restarts: int | None,
    objective: Any,
    batch_size: int | None,
    history: bool = True,
) -> Settings:
    if objective not in OBJECTIVES:
        raise ValueError(f"objective is {objective!r}. Choose from {list(OBJECTIVES)}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer is {optimizer!r}. Pass one such as optax.adam(0.05).")
    max_steps = read_count(max_steps, "max_steps")
    batch_size = None if batch_size is None else read_count(batch_size, "batch_size", least=1)
    noisy = gp.inference.default_optimizer(data, batch_size, max_steps)
    optimizer = optimizer or noisy
    if optimizer is not None:
        stepper = Optax(optimizer, noisy is not None, max_steps)
    elif any(p.spec.weight and not p.spec.fixed for p in parameters(gp).values()):
        stepper = Staged()
    else:
        stepper = LBFGS()
    if restarts is not None or optimizer is not None:
        restarts = read_count(restarts or 0, "restarts")
    return Settings(stepper, max_steps, restarts, OBJECTIVES[objective], batch_size, history)
