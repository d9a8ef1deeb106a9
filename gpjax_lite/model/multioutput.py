"""The mean and the noise of a model whose rows are different outputs, or derivatives.

Outputs have their own units and offsets, so `GP` swaps these in to match its kernel.
"""

import dataclasses
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from gpjax_lite._typing import Inputs, Point, Scalar
from gpjax_lite.model.kernels.base import AbstractKernel, OnColumns, Product, Sum
from gpjax_lite.model.kernels.coregion import (
    Coregion,
    as_indices,
    look_up,
    output_averages,
    output_sizes,
    per_output,
)
from gpjax_lite.model.kernels.derivatives import WithGradients, observe, parts_of, value_scales
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.means import AbstractMean, ConstantMean, Mean, ZeroMean, mean_at
from gpjax_lite.parameters.module import Parametrised, parameters
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested


class SameOutput(AbstractKernel):
    """1 between rows of one output. With `on`, it marks the column that holds their indices."""

    count: int | None = eqx.field(static=True)  # None for a value and each of its derivatives

    def evaluate(self, x1: Point, x2: Point) -> Scalar:
        return (as_indices(x1) == as_indices(x2)).all().astype(x1.dtype)


def _output_indices(outputs: Any, x: Inputs) -> tuple[Int[Array, " n"], int]:
    """Each row's output, and how many there are."""
    return as_indices(outputs.select(x)[:, 0]), outputs.kernel.count or x.shape[1]


class OutputMean(ConstantMean):
    """A constant `value` for each output."""

    outputs: AbstractKernel = eqx.field(kw_only=True)

    def __call__(self, x: Point) -> Scalar:
        index, count = _output_indices(self.outputs, x[None])
        return look_up(per_output(self.value, count, "ConstantMean.value"), index)[0]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        index, count = _output_indices(self.outputs, scales.data.x)
        centre = output_averages(scales, scales.data.y, index, count)
        centre = jnp.where(jnp.isnan(centre), scales.y_centre, centre)
        size = output_sizes(scales.with_targets(scales.data.y - centre[index]), index, count)
        return {"value": SearchRange.around(centre, jnp.sqrt(size), per_column=True)}


class OutputNoise(Gaussian):
    """Gaussian noise with a `variance` for each output."""

    outputs: AbstractKernel = eqx.field(kw_only=True)

    def noise_variance_at(self, x: Inputs) -> Float[Array, " n"]:
        index, count = _output_indices(self.outputs, x)
        noise = look_up(per_output(self.variance, count, "Gaussian.variance"), index)
        return noise if self.kernel is None else noise + self.kernel.evaluate_white(x)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        index, count = _output_indices(self.outputs, scales.data.x)
        centre = output_averages(scales, scales.data.y, index, count)
        spread = output_sizes(scales.with_targets(scales.data.y - centre[index]), index, count)
        own = scales._replace(y_variance=spread, variance=output_sizes(scales, index, count))
        return Gaussian.search_ranges(self, scales) | {
            "variance": own.noise()._replace(per_column=True)
        }


class GradientMean(AbstractMean):
    """`mean` in rows that are values, and its partial derivatives in the others."""

    mean: Mean

    def __call__(self, x: Point) -> Scalar:
        return observe(lambda places: mean_at(self.mean, places), x[None], axis=0)[0]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        if not isinstance(self.mean, AbstractMean):
            return {}
        return nested("mean", self.mean.search_ranges(value_scales(scales)))


def match_outputs(
    kernel: AbstractKernel, mean: Mean, likelihood: AbstractLikelihood
) -> tuple[Mean, AbstractLikelihood]:
    """The mean and likelihood that suit the kinds of row in `kernel`.

    As with lengthscales, a value that is left out gets one per output, and a scalar stays shared.
    """
    if isinstance(kernel, WithGradients):
        outputs = SameOutput(None).on(-1)
        if not isinstance(mean, GradientMean | ZeroMean):
            mean = GradientMean(match_outputs(kernel.kernel, mean, likelihood)[0])
    elif any(isinstance(part, WithGradients) for part in parts_of(kernel)):
        raise ValueError(
            f"The kernel is {kernel.short_name()}, but WithGradients has to enclose all of it. "
            "Write WithGradients(k1 + k2) or WithGradients(k1 * k2)."
        )
    elif (outputs := _find_outputs(kernel)) is None:
        return mean, likelihood
    elif type(mean) is ConstantMean and (value := _for_each_output(mean, "value")):
        mean = OutputMean(value, outputs=outputs)
    if type(likelihood) is Gaussian and (variance := _for_each_output(likelihood, "variance")):
        likelihood = OutputNoise(variance, likelihood.kernel, outputs=outputs)
    return mean, likelihood


def _find_outputs(kernel: AbstractKernel) -> Any:
    """`SameOutput` on the column of the first `Coregion`, if there is one."""
    if isinstance(kernel, Coregion):
        return SameOutput(kernel.num_outputs).on(0)
    if isinstance(kernel, Sum | Product):
        parts = kernel.terms if isinstance(kernel, Sum) else kernel.factors
        return next(filter(None, map(_find_outputs, parts)), None)
    if isinstance(kernel, OnColumns) and (inner := _find_outputs(kernel.kernel)):
        (column,), columns = inner.columns, kernel.columns
        if isinstance(column, str):
            return inner
        return inner.kernel.on(columns[column]) if -len(columns) <= column < len(columns) else None
    return None


def _for_each_output(module: Parametrised, name: str) -> Any:
    """The declaration of a parameter, unless it was given as one number for all outputs."""
    parameter = parameters(module)[name]
    if parameter.spec.left_out:
        return dataclasses.replace(parameter, value=None)
    rank = parameter.spec.each_ndim
    return parameter if (jnp.ndim(parameter.value) if rank is None else rank) else None
