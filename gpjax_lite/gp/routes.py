"""What each inference method lets a posterior do beyond predicting.

A state may add `solve`, which applies the inverse of its training covariance K; `precisions`, the
diagonal of that inverse; and `leave_one_out`, if that is not what those two give.
"""

from typing import Any

from gpjax_lite.inference.inducing.base import AbstractInducing
from gpjax_lite.inference.latents import AbstractLatentState
from gpjax_lite.inference.random_features import FeatureState


def is_projection(model: Any, state: Any) -> bool:
    """Whether the state takes the kernel only between its own points and the new ones."""
    return isinstance(state, AbstractLatentState) or isinstance(model.inference, AbstractInducing)


def is_exact(model: Any, state: Any) -> bool:
    """Whether the state solves with the covariance of the model itself."""
    approximate = isinstance(state, FeatureState) or is_projection(model, state)
    return hasattr(state, "solve") and not approximate


def require(able: bool, model: Any, task: str) -> None:
    if not able:
        raise ValueError(
            f"{type(model.inference).__name__} cannot give {task}. "
            "Use inference=Exact(), with a Gaussian likelihood."
        )


def require_single_function(model: Any, task: str) -> None:
    if model.likelihood.scores:
        raise ValueError(
            f"{task} needs one latent function, and {type(model.likelihood).__name__} has one "
            "for each class. Use predict_f or sample, or Bernoulli() for one class at a time."
        )
