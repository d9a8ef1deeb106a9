"""Type aliases that several layers share."""

import datetime
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import numpy.typing as npt
from jaxtyping import Array, Float, PyTree


@runtime_checkable
class UserTable(Protocol):
    """A table with named columns, such as a data frame of pandas or polars."""

    @property
    def columns(self) -> Any: ...

    def __getitem__(self, names: Any, /) -> Any: ...


# What users pass as data: a number, an array, a nested list, a dict of columns, or a column or
# table of pandas, polars or Arrow. Entries may be dates or durations.
UserArray = (
    npt.ArrayLike
    | Sequence[object]
    | UserTable
    | dict[Any, Any]
    | datetime.date
    | datetime.timedelta
)
ColumnNames = tuple[Hashable, ...] | None

AnyArray = Array | np.ndarray  # on a device, or still on the host
# Checked input on its way into compiled code: a NumPy array if it is concrete, and otherwise a
# tracer. JAX takes either wherever it takes an `Array`, which a static type cannot express.
CheckedArray = Any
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

# What `param`, `fixed`, `each` and the field converters return for a number. It is assigned to a
# field that is annotated as an array or a float, and construction then turns it into one.
FieldValue = Any
# A value from outside the library whose type is found by inspection: an entry of a user's table, a
# label, or the content of a saved file.
Inspected = Any
JSON = Any  # what `json.loads` returns
Keywords = dict[str, Any]  # options that are passed on to another library
