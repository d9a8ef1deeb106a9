"""Read the two corners of a box of inputs."""

import jax.numpy as jnp
import numpy as np

from gpjax_lite._typing import CheckedArray, Inspected, UserArray
from gpjax_lite.data.conversion import as_numbers, as_points
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.precision import working_dtype
from gpjax_lite.data.reading import match_schema
from gpjax_lite.runtime.trees import is_concrete


def read_box(lower: UserArray, upper: UserArray, like: Data | Points | None) -> CheckedArray:
    """The corners, with shape `(2, d)`, in the columns and the dtype of `like`."""
    if like is not None and like.schema.levels:
        label = like.schema.label("x", like.schema.levels[0][0])
        raise ValueError(f"{label} holds categories, and a box needs numbers. Use suggest.")
    ends: dict[str, Inspected] = {"lower": lower, "upper": upper}
    if like is not None and (names := like.schema.names):
        for name, end in ends.items():  # A dict or a pandas row gives its ends by name.
            if hasattr(end, "keys") and set(end.keys()) != set(names):
                raise ValueError(
                    f"{name} has {list(end.keys())}, but x has numbers in {list(names)}."
                )
            ends[name] = [end[c] for c in names] if hasattr(end, "keys") else end
    lower, upper = (_read_end(end, name, like) for name, end in ends.items())
    width = max(lower.size, upper.size, 1) if like is None else like.x.shape[1]
    if not {lower.shape, upper.shape} <= {(), (width,)}:
        raise ValueError(
            f"lower has shape {lower.shape} and upper {upper.shape}. For each, pass one number, "
            f"or one for each of the {width} column(s) of numbers."
        )
    dtype = working_dtype(lower, upper) if like is None else like.x.dtype
    if not is_concrete(lower, upper):
        return jnp.stack([jnp.full(width, end, dtype) for end in (lower, upper)])
    box = np.stack([np.full(width, end, dtype) for end in (lower, upper)])
    if (bad := ~(np.isfinite(box).all(0) & (box[0] <= box[1]))).any():
        i = int(bad.argmax())
        label = f"Column {i}" if like is None else like.schema.label("x", i)
        raise ValueError(
            f"{label} has the range {box[0, i]} to {box[1, i]}. Pass finite ends, the lower first."
        )
    return box


def _read_end(end: Inspected, name: str, like: Data | Points | None) -> CheckedArray:
    """One corner. Its entries must be of the kinds of the columns of `like`."""
    numbers = as_numbers(end, name)
    if like is not None and numbers.shape in ((), like.x.shape[1:]) and is_concrete(numbers):
        row = list(end) if numbers.ndim else [end] * like.x.shape[1]
        match_schema(as_points([row], name), like.schema, name, like)
    return numbers
