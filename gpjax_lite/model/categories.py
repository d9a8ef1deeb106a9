"""What kernels and means know of the input columns that hold categories."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import Inputs
from gpjax_lite.data.categories import codes_of
from gpjax_lite.data.schema import Schema


class Category(NamedTuple):
    """One such column."""

    column: int
    name: Hashable
    codes: Sequence[int]  # of the levels that have been seen

    def same(self, x1: Inputs, x2: Inputs) -> Bool[Array, "n m"]:
        """Which pairs of rows have the same level. An average of codes counts as the nearest."""
        return jnp.rint(x1[:, self.column])[:, None] == jnp.rint(x2[:, self.column])[None]


Categories = tuple[Category, ...]


def categories_of(schema: Schema) -> Categories:
    names = schema.names or ()
    return tuple(
        Category(column, names[column] if names else column, tuple(codes_of(levels)))
        for column, levels in schema.levels
    )


def selected(categories: Categories, columns: Sequence[Hashable]) -> Categories:
    """Those among some columns, counted within them."""
    pairs = ((i, c) for i, column in enumerate(columns) for c in categories if c.column == column)
    return tuple(category._replace(column=i) for i, category in pairs)


def without_categories(x: Float[Array, "*n d"], categories: Categories) -> Float[Array, "*n d"]:
    """`x` with zeros in those columns."""
    if not categories:
        return x
    coded = np.isin(np.arange(x.shape[-1]), [category.column for category in categories])
    return jnp.where(np.broadcast_to(coded, x.shape), 0, x)


def one_hot(
    x: Inputs, categories: Categories, height: float = 1.0
) -> tuple[Float[Array, "n wide"], Int[np.ndarray, " wide"]]:
    """`x` with an indicator for each level and one for any other, and where each column is from."""
    parts, source = [without_categories(x, categories)], list(range(x.shape[1]))
    for category in categories:
        seen = jnp.rint(x[:, category.column])[:, None] == np.array([category.codes], x.dtype)
        parts.append(height * jnp.column_stack([seen, ~seen.any(1)]).astype(x.dtype))
        source += [category.column] * (len(category.codes) + 1)
    return jnp.concatenate(parts, axis=1), np.array(source)
