"""Type aliases that several layers share."""

from collections.abc import Hashable, Sequence

import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float, PyTree

# What users pass as data: a number, an array, a nested list, or a column or table of pandas or
# polars. Entries may be dates or durations.
UserArray = npt.ArrayLike | Sequence[object]
ColumnNames = tuple[Hashable, ...] | None

AnyArray = Array | np.ndarray  # on a device, or still on the host
Number = Array | float

Scalar = Float[Array, ""]
Point = Float[Array, " d"]
Inputs = Float[Array, "_rows _columns"]
Vector = Float[Array, " _entries"]
Matrix = Float[Array, "_rows _columns"]
PerColumn = Float[Array, "..."]  # one number, or one for each input column
Covariance = Float[Array, "..."]  # shape (m, m), or only its diagonal, (m,)


# The primals or the tangents of a derivative rule.
Arrays = tuple[Array, ...]
Trees = tuple[PyTree, ...]
