"""A kernel and a mean that leave alone the column of x which the likelihood reads.

When a model meets data, these take the place of its own, with the same parameters.
"""

from typing import Self

import equinox as eqx
import numpy as np

from gpjax_lite._typing import Point, Scalar
from gpjax_lite.model.categories import Categories, selected
from gpjax_lite.model.kernels.algebra import OnOtherColumns
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.means import (
    AbstractMean,
    ConstantMean,
    Mean,
    ZeroMean,
    map_mean_parameters,
    mean_at,
)
from gpjax_lite.parameters.module import Visitor
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.runtime.trees import assemble, with_fields


class OtherColumnsMean(AbstractMean):
    """`mean`, on some of the columns."""

    mean: Mean
    columns: tuple[int, ...] = eqx.field(static=True)

    @property
    def intercept_name(self) -> str | None:  # ty: ignore[incompatible-property-override]
        return getattr(self.mean, "intercept_name", None)

    def __call__(self, x: Point) -> Scalar:
        return mean_at(self.mean, x[None, np.array(self.columns)])[0]

    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        return with_fields(self, mean=map_mean_parameters(self.mean, function, path))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        is_declared = isinstance(self.mean, AbstractMean)
        return self.mean.search_ranges(scales.on(self.columns)) if is_declared else {}

    def with_categories(self, categories: Categories) -> Self:
        if not isinstance(self.mean, AbstractMean):
            return self
        return with_fields(self, mean=self.mean.with_categories(selected(categories, self.columns)))


def without_column(
    kernel: AbstractKernel, mean: Mean, column: int | None, width: int
) -> tuple[AbstractKernel, Mean]:
    """The kernel and the mean on all columns but this one. With None, as the user wrote them."""
    kernel = kernel.kernel if isinstance(kernel, OnOtherColumns) else kernel
    mean = mean.mean if isinstance(mean, OtherColumnsMean) else mean
    if column is None:
        return kernel, mean
    others = tuple(i for i in range(width) if i != column)
    if type(mean) not in (ZeroMean, ConstantMean):
        mean = assemble(OtherColumnsMean, _specs=(), _bounds=None, mean=mean, columns=others)
    return OnOtherColumns(kernel, others), mean
