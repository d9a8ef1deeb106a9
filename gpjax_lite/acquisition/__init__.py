"""Choose where to evaluate an expensive function next."""

from gpjax_lite.acquisition.functions import (
    AbstractAcquisition,
    log_expected_improvement,
    thompson,
    upper_confidence_bound,
    variance_reduction,
)
from gpjax_lite.acquisition.optimize import Maximum, maximize
from gpjax_lite.acquisition.suggestion import suggest
from gpjax_lite.data.padding import pad

__all__ = [
    "AbstractAcquisition",
    "Maximum",
    "log_expected_improvement",
    "maximize",
    "pad",
    "suggest",
    "thompson",
    "upper_confidence_bound",
    "variance_reduction",
]
