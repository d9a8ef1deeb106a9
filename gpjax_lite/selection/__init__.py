"""Choose between models, and say how sure their hyperparameters are."""

from gpjax_lite.selection.averaging import Averaged, Mixture, average
from gpjax_lite.selection.comparison import Comparison, compare
from gpjax_lite.selection.curvature import Uncertainty, uncertainty
from gpjax_lite.selection.density import log_density

__all__ = [
    "Averaged",
    "Comparison",
    "Mixture",
    "Uncertainty",
    "average",
    "compare",
    "log_density",
    "uncertainty",
]
