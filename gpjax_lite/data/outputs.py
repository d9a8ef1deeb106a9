"""Targets with a column for each of several outputs, on common inputs."""

import operator
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, PyTree

from gpjax_lite._typing import CheckedArray, ColumnNames
from gpjax_lite.data.conversion import array_module
from gpjax_lite.data.dataset import Data, SameRows
from gpjax_lite.data.schema import Schema, column_positions
from gpjax_lite.runtime.trees import are_mapped, cast, is_concrete, with_fields

PerOutput = Float[Array, " p"]

_NEGLIGIBLE = 1e-6


class Units(eqx.Module):
    """Output j is `centre[j] + scale[j] * y`, where y follows the rest of the model."""

    centre: PerOutput
    scale: PerOutput
    names: ColumnNames = eqx.field(static=True, default=None)


class OutputData(Data):
    """Observations of several outputs. `y` is one of them, which stands for all in a search."""

    outputs: Float[Array, "n p"] = eqx.field(kw_only=True)  # in their own units
    units: Units = eqx.field(kw_only=True)
    # Whether the same rows are missing in all outputs, so that one factorisation serves them.
    aligned: bool = eqx.field(static=True, kw_only=True)

    @staticmethod
    def of(
        x: CheckedArray, outputs: CheckedArray, schema: Schema, names: ColumnNames
    ) -> "OutputData":
        """Traced outputs count as aligned: a row with some NaN in it makes those outputs NaN."""
        xp, count = array_module(outputs), outputs.shape[1]
        missing = xp.isnan(outputs)
        aligned = not is_concrete(outputs) or bool((missing == missing[:, :1]).all())
        y = xp.where(missing.all(1), np.nan, 0).astype(outputs.dtype)
        units = Units(xp.zeros(count, y.dtype), xp.ones(count, y.dtype), names)
        return OutputData(x, y, None, schema, outputs=outputs, units=units, aligned=aligned)

    @property
    def varies(self) -> Bool[Array, " p"]:
        return jnp.nanmax(self.outputs, 0) > jnp.nanmin(self.outputs, 0)

    @property
    def num_outputs(self) -> int:
        return self.outputs.shape[1]

    def in_units(self, units: Units) -> "OutputData":
        """With these units, and its outputs in their order if both have names."""
        outputs, own = self.outputs, self.units.names
        if own and units.names:
            outputs = outputs[:, np.array(column_positions(units.names, own, "y"))]
        if outputs.shape[1] != len(units.scale):
            raise ValueError(
                f"y has shape {outputs.shape}, but the model has {len(units.scale)} outputs."
            )
        return with_fields(self, outputs=outputs, units=units)

    def standardised(self, centred: bool) -> "OutputData":
        """In units in which each output has a mean square of 1, about its mean if `centred`."""
        xp, seen = array_module(self.outputs), ~array_module(self.outputs).isnan(self.outputs)
        filled, count = xp.where(seen, self.outputs, 0), xp.maximum(seen.sum(0), 1)
        first = xp.take_along_axis(filled, seen.argmax(0)[None], 0) * centred
        count = count.astype(filled.dtype)  # Subtracting `first` keeps a constant exact.
        centre = first[0] + centred * xp.where(seen, filled - first, 0).sum(0) / count
        residual = xp.where(seen, filled - centre[None], 0)
        square = (residual**2).sum(0) / count
        # A constant shows no scale. Its band should be negligible, beside itself or the others.
        least = xp.where(square > 0, square, square.max()).min()
        fallback = xp.where(least > 0, _NEGLIGIBLE**2 * xp.where(centre != 0, centre**2, least), 1)
        scale = xp.sqrt(xp.where(square > 0, square, fallback))
        chosen = xp.argmax(count * (square > 0))
        y = self.y * 0 + residual[:, chosen] / scale[chosen]
        return with_fields(self, y=y, units=Units(centre, scale, self.units.names))

    def padded(self, size: int) -> "OutputData":
        rows = Data.padded(with_fields(self, units=None), size)
        return with_fields(rows, units=self.units)

    def each[T](self, function: Callable[[Data, PyTree], T], own: PyTree = None) -> T:
        """`function` of each output in its units, and of its entry of `own`, stacked."""
        return eqx.filter_vmap(lambda y, own: function(self._one(y), own))(self._columns, own)

    def each_apart[T](self, function: Callable[[Data], T]) -> tuple[T, T]:
        """`each`, split into the leaves that do not depend on the targets, and the stacked rest."""

        def one(y: Array) -> tuple[T, T]:
            result = function(self._one(y))
            return eqx.partition(result, jax.tree.map(operator.not_, are_mapped(result)))

        return eqx.filter_vmap(one, out_axes=(None, eqx.if_array(0)))(self._columns)

    @property
    def _columns(self) -> Float[Array, "p n"]:
        units = cast(self.units, self.y.dtype)
        return (self.outputs.T - units.centre[:, None]) / units.scale[:, None]

    def _one(self, column: Array) -> Data:
        """If the mask does not depend on the output, neither does any factorisation."""
        arrays = self.x, self.masked(column, np.nan), None, self.schema
        return SameRows(*arrays, mask=self.observed) if self.aligned else Data(*arrays)
