"""Check users' data, and bring it to one shape and dtype."""

import dataclasses
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import CheckedArray, Inspected, UserArray
from gpjax_lite.data.categories import are_own_codes, codes_of
from gpjax_lite.data.conversion import array_module, as_numbers, as_points
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.outputs import OutputData
from gpjax_lite.data.precision import (
    Groups,
    check_inputs_survive,
    check_targets_survive,
    choose_origins,
    traced_cast,
    working_dtype,
)
from gpjax_lite.data.schema import Kind, Levels, Schema, different_kinds
from gpjax_lite.data.tables import check_alignment, column_names
from gpjax_lite.runtime.devices import placed_like
from gpjax_lite.runtime.trees import is_concrete

MOST_COUNT = 2**31 - 1  # JAX counts in 32 bits.
_MOST_DAYS = 1e5  # from 1970, so within the years 1696 to 2243
_NEAR = 10  # Numbers stand for dates only within so many of the training data's ranges.

# Whether the model's results stay the same if a constant is added to a column of x.
IsShiftInvariant = Callable[[], bool]


def read_data(
    x: UserArray,
    y: UserArray,
    y_std: UserArray | None = None,
    schema: Schema | None = None,
    may_shift: IsShiftInvariant = bool,
    several: bool = False,
) -> Data:
    """Check training data, match it to a fitted model's `schema`, and bring it to one dtype.

    With `several`, `y` may have a column for each output, and the result is then an `OutputData`.
    """
    check_alignment({"x": x, "y": y, "y_std": y_std})
    given, points = (x, y), as_matched(x, "x", schema)
    names, y = column_names(y), as_numbers(y, "y")
    std = None if y_std is None else as_numbers(y_std, "y_std")
    dtype = working_dtype(points.x, y, std if getattr(std, "ndim", 0) else None)
    x, schema = cast_inputs(points, "x", dtype, may_shift)
    if y.ndim == 1 and len(y) == x.shape[1] != len(x) > 0:
        raise ValueError(
            f"x has shape {x.shape}, but y has shape {y.shape}. Pass one row of x for each value "
            "of y, as with x.T."
        )
    if several and y.ndim == 2 and y.shape[1] > 1:
        return OutputData.of(x, read_outputs(y, std, len(x), dtype), schema, names)
    y, std = read_targets(y, std, len(x), dtype)
    if len(x) == 0:  # With one unobserved row, no method needs a special case for empty data.
        x, y = jnp.zeros((1, x.shape[1]), dtype), jnp.full(1, np.nan, dtype)
        std = None if std is None else jnp.zeros(1, dtype)
    return placed_like(given, Data(x, y, std, schema))


def read_targets(
    y: UserArray, y_std: UserArray | None, rows: int, dtype: DTypeLike
) -> tuple[CheckedArray, CheckedArray]:
    """`y` and any `y_std` for so many rows."""
    y = read_vector(y, "y", rows)
    if is_concrete(y):
        check_targets_survive(y, dtype)
    y = y.astype(dtype)
    if is_concrete(y):
        _refuse(np.isinf(y), y, "y", "Use NaN for a value that was not observed.")
    if y_std is None:
        return y, None
    return y, read_std(y_std, rows, dtype, needed=~np.isnan(y) if is_concrete(y) else False)


def read_outputs(y: CheckedArray, y_std: object, rows: int, dtype: DTypeLike) -> CheckedArray:
    """Targets with a column for each output."""
    if len(y) != rows or not rows:
        raise ValueError(
            f"y has shape {y.shape}, but there are {rows} input rows. Pass shape ({rows},), or "
            f"({rows}, p) for p outputs{', as with y.T' * (y.shape[1] == rows)}."
        )
    if y_std is not None:
        raise ValueError(
            "With y_std, the columns of y cannot share one correlation. Use fit_many, with a "
            "dataset for each output."
        )
    if is_concrete(y):
        check_targets_survive(y.T.ravel(), dtype, np.arange(y.shape[1]).repeat(rows))
        _refuse(np.isinf(y), y, "y", "Use NaN for a value that was not observed.")
    return y.astype(dtype)


def read_points(
    x: UserArray,
    name: str = "x",
    like: Data | Points | None = None,
    promote: bool = False,
    schema: Schema | None = None,
    may_shift: IsShiftInvariant = bool,
) -> Points:
    """Check inputs. With `like`, match its columns and take its dtype, or the wider of the two.

    Otherwise they are read as `read_data` would.
    """
    if like is None:
        points = as_matched(x, name, schema)
        return placed_like(x, cast_inputs(points, name, working_dtype(points.x), may_shift))
    points, width = as_points(x, name, like.schema.names), like.x.shape[-1]
    if points.x.shape[1] != width:
        shape = (
            as_numbers(x, name).shape
            if points.schema == Schema() and not isinstance(x, Points)
            else points.x.shape
        )
        raise ValueError(
            f"{name} has shape {shape}, "
            f"which does not match inputs of shape {like.x.shape}. "
            f"Pass one row per point, with shape (m, {width})."
        )
    dtype = working_dtype(like.x, points.x) if promote else like.x.dtype
    rows, found = match_schema(points, like.schema, name, like)
    schema = like.schema
    if schema.levels and found.levels:  # It may have gained some.
        schema = dataclasses.replace(schema, levels=found.levels)
    return Points(_cast(rows, schema, name, dtype, spacing=False), schema)


def as_matched(x: UserArray, name: str, schema: Schema | None) -> Points:
    """`as_points`, with the columns to which a model was fitted, if it was."""
    return match_schema(as_points(x, name, schema.names if schema else None), schema, name)


def match_schema(
    points: Points, schema: Schema | None, name: str, like: Data | Points | None = None
) -> Points:
    """Refuse columns of other kinds than the model was trained on, and name any unnamed ones.

    In place of dates or durations, numbers are days if they could be: near those of `like`.
    """
    if schema is None or not schema.checks_kinds or not len(points.x):
        return points
    width = points.x.shape[1]
    if schema.names and len(schema.names) != width:
        return points
    points = match_levels(points, schema, name)
    for i in sorted({i for i, _ in (*schema.times, *points.schema.times) if i < width}):
        found, wanted = points.schema.kind(i), schema.kind(i)
        if found != wanted and not (found == Kind.NUMBER and _are_days(points.x[:, i], i, like)):
            raise different_kinds(points.schema.label(name, i), found, wanted, "the training data")
    times = tuple(pair for pair in schema.times if pair[0] < width)
    names = schema.names or points.schema.names
    return Points(points.x, Schema(names, times, levels=points.schema.levels))


def match_levels(points: Points, schema: Schema, name: str) -> Points:
    """The points with the codes of `schema`'s levels. Levels that it lacks are added after them."""
    (x, own), levels = points, {}
    if own.levels == schema.levels:
        return points
    for i in sorted({i for i, _ in (*schema.levels, *own.levels) if i < x.shape[1]}):
        found, wanted = own.content(i), schema.content(i)
        # A whole number means the same as a number and as a category, and an array holds codes.
        are_numbers = [
            side == Kind.NUMBER if isinstance(side, Kind) else are_own_codes(side)
            for side in (found, wanted)
        ]
        if found == Kind.NUMBER and (are_numbers[1] or not own.names):
            if is_concrete(x) and (x[:, i] % 1 > 0).any():
                raise ValueError(f"{own.label(name, i)} needs categories. Pass a table with them.")
            found = wanted
        elif wanted == Kind.NUMBER and are_numbers[0]:
            continue
        if isinstance(found, Kind) or isinstance(wanted, Kind):
            label = own.label(name, i)
            raise different_kinds(label, own.kind(i), schema.kind(i), "the training data")
        levels[i] = tuple(dict.fromkeys(wanted + found))
        if wanted and are_own_codes(levels[i]) != are_own_codes(wanted):
            raise ValueError(f"{own.label(name, i)} must hold whole numbers, as in training.")
        if levels[i][: len(found)] != found or are_own_codes(found) != are_own_codes(levels[i]):
            x = _recoded(x, i, found, levels[i])
    return Points(x, dataclasses.replace(own, levels=tuple(levels.items())))


def _recoded(x: CheckedArray, column: int, old: Levels, new: Levels) -> CheckedArray:
    xp, codes = array_module(x), dict(zip(new, codes_of(new), strict=True))
    pairs = np.array(sorted(zip(codes_of(old), map(codes.get, old), strict=True))).reshape(-1, 2)
    places = xp.searchsorted(pairs[:, 0], x[:, column])  # A missing level comes last.
    found = xp.asarray(np.append(pairs[:, 1], np.nan))[places]
    found = found.astype(x.dtype if x.dtype.kind == "f" else int)
    return xp.where(np.arange(x.shape[1])[None] == column, found[:, None], x)


def _are_days(values: CheckedArray, column: int, like: Data | Points | None) -> bool:
    if not is_concrete(values):
        return True
    if like is None or not is_concrete(like.x) or not like.x.size:
        return not (np.abs(values) > _MOST_DAYS).any()
    seen = Points(like.x, like.schema).in_own_units().x[..., column]
    low, high = np.fmin.reduce(seen, None), np.fmax.reduce(seen, None)
    reach = high - low
    if column in like.schema.dates:  # They must not reach as far as numbers that count from 0.
        reach = max(min(_NEAR * max(reach, 1), abs(low) / 2), reach, 1)
        as_years = (values - 1970) * 365.25
        if ((low - reach <= as_years) & (as_years <= high + reach)).all():
            return False  # Day 2005 is in 1975, but it is more likely meant as a year.
    return not ((values < low - reach) | (values > high + reach)).any()


def cast_inputs(
    points: Points,
    name: str,
    dtype: DTypeLike,
    may_shift: IsShiftInvariant = bool,
    groups: Groups = None,
) -> Points:
    """Finite training inputs in `dtype`, less an offset if that is needed and allowed."""
    origins = ()
    if is_concrete(points.x) and points.x.dtype != dtype and np.isfinite(points.x).all():
        origins = choose_origins(points.x, dtype, groups)
    origins = origins if origins and may_shift() else ()
    schema = dataclasses.replace(points.schema, origins=origins) if origins else points.schema
    return Points(_cast(points.x, schema, name, dtype, groups), schema)


def _cast(
    x: CheckedArray,
    schema: Schema,
    name: str,
    dtype: DTypeLike,
    groups: Groups = None,
    spacing: bool = True,
) -> CheckedArray:
    if schema.origins:
        rest = np.array([schema.origins])
        if x.dtype.kind == "i":  # Integers are still exact, even if they are traced in 32 bits.
            x, rest = x - rest.astype(int), rest - rest.astype(int)
        x = x - rest
    if is_concrete(x):
        advice, bad = "Inputs cannot be NaN, NaT or infinite: drop or fill them.", ~np.isfinite(x)
        if bad.any() and schema.names:
            advice = f"It is in the column {schema.names[np.argwhere(bad)[0, -1]]!r}. {advice}"
        _refuse(bad, x, name, advice)
        check_inputs_survive(x, dtype, name, groups, spacing)
        return x.astype(dtype)
    return traced_cast(x, dtype)


def read_vector(values: UserArray, name: str, rows: int) -> CheckedArray:
    """One number per row, from shape `(rows,)` or `(rows, 1)`."""
    values = as_numbers(values, name)
    if values.shape not in ((rows,), (rows, 1)) and (values.shape, rows) != ((), 1):
        raise ValueError(
            f"{name} has shape {values.shape}, but there are {rows} input rows. "
            f"Pass one value per row, with shape ({rows},) or ({rows}, 1)."
        )
    return values.reshape(rows)


def read_std(
    y_std: UserArray | None, rows: int, dtype: DTypeLike, needed: np.ndarray | bool = True
) -> CheckedArray:
    """Known noise for each row, from one number or one per row. The `needed` rows are checked."""
    std = as_numbers(y_std, "y_std")
    std = std.repeat(rows) if std.ndim == 0 else read_vector(std, "y_std", rows)
    if is_concrete(std):
        bad = needed & ~(np.isfinite(std) & (std >= 0))
        _refuse(bad, std, "y_std", "A standard deviation must be finite and at least 0.")
    return std.astype(dtype)


def read_count(
    count: object, name: str = "num_samples", least: int = 0, most: float = MOST_COUNT
) -> int:
    if not isinstance(count, int | np.integer) or count < least:
        raise ValueError(f"{name} is {count!r}, but must be an integer of at least {least}.")
    if count > most:
        raise ValueError(f"{name} is {count:,}, which is past the limit of {most:,}.")
    return int(count)


def read_key(key: Inspected) -> PRNGKeyArray:
    """A random key, of either of JAX's two kinds."""
    kinds = np.uint32, jax.dtypes.prng_key
    if not (eqx.is_array(key) and any(jnp.issubdtype(key.dtype, kind) for kind in kinds)):
        found = key if isinstance(key, int) else f"a {type(key).__name__}"
        raise TypeError(
            f"key is {found}. Pass a key such as jax.random.key(0). For draws, it comes first."
        )
    return key


def _refuse(bad: np.ndarray, values: np.ndarray, name: str, advice: str) -> None:
    if bad.any():
        first = tuple(np.argwhere(bad)[0])
        raise ValueError(
            f"{name} has {values[first]} in row {first[0]} ({bad.sum()} bad in all). {advice}"
        )
