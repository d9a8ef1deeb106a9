"""Leave-one-out predictions in closed form."""

from typing import Any

import jax.numpy as jnp

from gpjax_lite.conditioned.reading import weights
from gpjax_lite.conditioned.routes import require
from gpjax_lite.data import Data
from gpjax_lite.inference.base import Model
from gpjax_lite.predictions import AbstractPrediction, Normal


def leave_one_out(model: Model, data: Data, state: Any) -> AbstractPrediction:
    """Each observed row's target given the others. The other rows hold finite placeholders."""
    if hasattr(state, "leave_one_out"):
        return state.leave_one_out(model, data)
    require(hasattr(state, "precisions"), model, "leave-one-out predictions")
    variance = 1 / jnp.where(data.observed, state.precisions(model, data), 1)
    return Normal(
        jnp.where(data.observed, data.y, 0) - weights(model, data, state) * variance, variance
    )
