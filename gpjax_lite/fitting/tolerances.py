"""The numbers that decide where a search goes and when it stops.

Losses are in log likelihood. Distances are in the search's own coordinates, in which a change of 1
alters the fit noticeably.
"""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array

from gpjax_lite._typing import Number
from gpjax_lite.linalg.rounding import epsilon

# Stopping
FLAT_GRADIENT = 3e-4  # counts as zero
FLAT_WITHOUT_GAIN = 9e-3  # counts as zero once the loss has stopped changing
LEAST_GAIN = 1e-6  # the change in the loss that is always negligible
FEW_PARAMETERS = 4  # L-BFGS then knows the curvature well enough to trust its predicted decrease
# With few parameters, it stops once the predicted gain and the last gain are below these.
LEAST_PREDICTED, LAST_GAIN = 1e-5, 1e-2
# A failed line search has stalled if its predicted gain and the gradient are above these.
STALLED_GAIN, STALLED_GRADIENT = 0.1, 0.1
# It has converged after all if that gain is within this factor of the rounding error in the loss.
ROUNDED_GAIN = 100
SHORT_STEP = 0.01  # Rounding spoils the learned curvature, so the gain over this step counts too.
ON_BOUND = 1e-4  # A coordinate this close to a bound lies on it.

# Steps
FIRST_STEP, LONGEST_STEP = 0.5, 3.0  # the furthest that any one coordinate moves
ARMIJO = 1e-4  # the share of the predicted decrease that a step must achieve

# Estimated objectives
ESTIMATED_GAIN = 1e-3  # a change that is negligible, if the standard error is no smaller
STANDARD_ERRORS = 3  # how far an estimate may be from the truth
NOISE_SHARE = 0.2  # A mean gradient is noise if its square is this share of the mean square.
SMALL_NOISY_GRADIENT = 1e-3  # a noisy gradient that counts as zero, for each row

# Inducing points and networks
WEIGHT_GAIN = 1e-5  # the gain, for each row and step, for which weights are worth moving
MANY_WEIGHTS = 500  # With fewer, a step is cheaper, and a smaller gain is worth it in proportion.

# Starting points
SAME_BASIN = 0.5  # A run this close to a better optimum is heading there.
TIE = 1e-5  # A later run has to win by more than this, so that rounding breaks no ties.
APART = 0.2  # Candidates closer than this share of the ranges count as one basin.
# With at most two coordinates, a start is run only if its loss is within this margin of the best.
START_MARGIN, START_MARGIN_PER_ROW = 1.0, 0.02
RESTART_ROWS = 2000  # Restarts times rows stay below this.
SHARED_ROWS = 1000  # A search for shared parameters restarts as a dataset of this size would.


def resolution(rows: Number | np.ndarray, dtype: DTypeLike) -> Array:
    """The change in one dataset's loss that is negligible, or lost in rounding."""
    return jnp.maximum(LEAST_GAIN, 10 * epsilon(dtype) * rows)
