"""Predictions as further columns of the caller's own table."""

__lazy_modules__ = ["narwhals"]

from collections.abc import Hashable

import narwhals
import numpy as np
from jaxtyping import Float

from gpjax_lite._typing import ColumnNames, Inspected
from gpjax_lite.data.schema import Schema
from gpjax_lite.data.tables import column_names, select
from gpjax_lite.model.distributions import AbstractPrediction

_RESULTS = ("mean", "std", "lower", "upper")


def check_table(table: Inspected, schema: Schema) -> None:
    """Refuse what `with_predictions` could not serve, before any work."""
    if not schema.names:
        raise ValueError(
            "The fit does not know the names of its inputs. Fit it to a table, such as "
            "table[['day']] rather than table['day'], or use predict_y."
        )
    select(table, schema.names)
    if taken := [name for name in _RESULTS if name in (column_names(table) or ())]:
        raise ValueError(f"table already has the columns {taken}. Rename or drop them.")


def known_noise(table: Inspected, y_std: Hashable | float | None) -> Inspected:
    """The column that `y_std` names, or else the number that it is."""
    return select(table, (y_std,))[y_std] if isinstance(y_std, str) else y_std


def summarised(prediction: AbstractPrediction, level: float) -> Float[np.ndarray, "4 ..."]:
    """The mean, the standard deviation, and the two ends of the central interval."""
    if prediction.mean.shape != prediction.target_shape:
        raise ValueError("This likelihood predicts a probability for each class. Use predict_y.")
    return np.stack([prediction.mean, prediction.std, *prediction.interval(level)])


def with_predictions[T](
    table: T, results: Float[np.ndarray, "4 rows *p"], outputs: ColumnNames = None
) -> T:
    """A copy of `table` with `summarised` results, for one output or for each of several."""
    given: Inspected = table
    frame, columns = (
        narwhals.from_native(given, eager_only=True),
        dict(zip(_RESULTS, results, strict=True)),
    )
    if results.ndim > 2:
        names = enumerate(outputs or range(results.shape[2]))
        columns = {f"{k}[{name}]": v[:, j] for j, name in names for k, v in columns.items()}
    return frame.with_columns(
        narwhals.new_series(name, values, backend=frame.implementation)
        for name, values in columns.items()
    ).to_native()
