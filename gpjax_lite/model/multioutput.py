"""The mean and the noise of a model whose rows are different outputs, or derivatives.

Outputs have their own units and offsets. When a model meets data, `match_outputs` puts the classes
here in place of its mean and likelihood, with the same parameters.
"""

from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from gpjax_lite._typing import Inputs, Point, Scalar, Vector
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.coregion import (
    as_indices,
    look_up,
    output_averages,
    output_sizes,
    per_output,
    pooled_sizes,
    pooling_shares,
)
from gpjax_lite.model.kernels.derivatives import WithGradients, observe, value_scales
from gpjax_lite.model.kernels.normal_form import factors_of
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.gaussian import AbstractGaussian, Gaussian
from gpjax_lite.model.likelihoods.student_t import StudentT, without_outliers
from gpjax_lite.model.means import (
    AbstractMean,
    ConstantMean,
    Mean,
    ZeroMean,
    as_mean,
    map_mean_parameters,
    mean_at,
)
from gpjax_lite.parameters.module import Parametrised, Visitor, parameters
from gpjax_lite.parameters.search_ranges import DataScales, DefaultPrior, SearchRange, nested
from gpjax_lite.runtime.trees import assemble, select, with_fields

_FLAT = 100.0  # A prior this many standard deviations wide says nothing.


class Outputs(NamedTuple):
    """Which column of x tells the outputs apart, and how many there are."""

    column: int
    size: int | None  # None for a value and each of its derivatives

    def count_in(self, x: Inputs) -> int:
        return self.size or x.shape[1]

    def of_rows(self, x: Inputs) -> Int[Array, " n"]:
        return as_indices(x[:, self.column])

    def moments(self, scales: DataScales) -> tuple[Vector, Vector]:
        """The mean and variance of each output's targets."""
        index, y = self.of_rows(scales.data.x), scales.data.y
        count = self.count_in(scales.data.x)
        centre = output_averages(scales, y, index, count)
        centre = jnp.where(jnp.isnan(centre), scales.y_centre, centre)
        return centre, self.sizes(scales.with_targets(y - centre[index]))

    def scales(self, scales: DataScales) -> DataScales:
        """With a variance for each output."""
        return scales._replace(y_variance=self.moments(scales)[1], variance=self.sizes(scales))

    def sizes(self, scales: DataScales) -> Vector:
        """Each output's mean square. A value and its derivatives never share units."""
        x, sizes = scales.data.x, output_sizes if self.size is None else pooled_sizes
        return sizes(scales, self.of_rows(x), self.count_in(x))


class OutputMean(AbstractMean):
    """A `ConstantMean` with a `value` for each output."""

    intercept_name: ClassVar[str | None] = "value"

    value: Vector
    outputs: Outputs = eqx.field(static=True)

    def __call__(self, x: Point) -> Scalar:
        values = per_output(self.value, self.outputs.count_in(x[None]), "ConstantMean.value")
        return look_up(values, self.outputs.of_rows(x[None]))[0]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        centre, variance = self.outputs.moments(scales)
        index, count, std = self.outputs.of_rows(scales.data.x), len(centre), jnp.sqrt(variance)
        # With few rows, an output's mean is expected to lie among those of the others.
        averages = output_averages(scales, scales.data.y, index, count)
        between = jnp.sqrt(jnp.nan_to_num(jnp.nanvar(averages, ddof=1)) + variance / 4)
        share = pooling_shares(scales, index, count)
        pooled = jnp.nan_to_num(jnp.nanmean(averages)), between / share
        middle, scale = select(share > 0, pooled, (centre, _FLAT * std))
        prior = DefaultPrior(middle, 1.0, scale=scale)
        return {"value": SearchRange.around(centre, std, per_column=True, prior=prior)}


class OutputNoise(AbstractGaussian):
    """A `Gaussian` with a `variance` for each output."""

    outputs: Outputs = eqx.field(static=True, kw_only=True)

    def own_variance_at(self, x: Inputs) -> Vector:
        variances = per_output(self.variance, self.outputs.count_in(x), "Gaussian.variance")
        return look_up(variances, self.outputs.of_rows(x))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        shared, own = AbstractGaussian.search_ranges(self, scales), self.outputs.scales(scales)
        return shared | {"variance": own.noise()._replace(per_column=True)}


class OutputStudentT(StudentT):
    """A `StudentT` with a `scale` for each output."""

    outputs: Outputs = eqx.field(static=True, kw_only=True)

    def row_values(self, x: Inputs) -> dict[str, Array]:
        scales = per_output(self.scale, self.outputs.count_in(x), "StudentT.scale")
        return {"scale": look_up(scales, self.outputs.of_rows(x))}

    def latent_scales(self, scales: DataScales) -> DataScales:
        x, y = scales.data.x, scales.data.y
        index, outputs = self.outputs.of_rows(x), jnp.arange(self.outputs.count_in(x))
        own = jax.vmap(lambda i: without_outliers(jnp.where(index == i, y, jnp.nan)))(outputs)
        return scales.with_targets(own[index, jnp.arange(len(y))])

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        ranges = StudentT.search_ranges(self, self.outputs.scales(scales))
        return ranges | {"scale": ranges["scale"]._replace(per_column=True)}


class GradientMean(AbstractMean):
    """`mean` in rows that are values, and its partial derivatives in the others."""

    mean: Mean

    @staticmethod
    def of(mean: Mean) -> "GradientMean":
        return assemble(GradientMean, _specs=(), _bounds=None, mean=mean)

    def __call__(self, x: Point) -> Scalar:
        return observe(lambda points: mean_at(self.mean, points), x[None], axis=0)[0]

    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        return with_fields(self, mean=map_mean_parameters(self.mean, function, f"{path}mean."))

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        if not isinstance(self.mean, AbstractMean):
            return {}
        return nested("mean", self.mean.search_ranges(value_scales(scales)))


def match_gradients(kernel: AbstractKernel, mean: Mean) -> Mean:
    """The mean, differentiated if and only if the kernel is `WithGradients`."""
    mean = as_mean(mean.mean if isinstance(mean, GradientMean) else mean)
    differentiated = isinstance(kernel, WithGradients) and not isinstance(mean, ZeroMean)
    return GradientMean.of(mean) if differentiated else mean


def match_outputs(
    kernel: AbstractKernel, mean: Mean, likelihood: AbstractLikelihood, width: int
) -> tuple[Mean, AbstractLikelihood]:
    """The mean and likelihood that suit the kinds of row in `kernel`, for x of `width` columns.

    As with lengthscales, a value that is unset gets one per output, and a scalar stays shared.
    """
    mean, likelihood = without_outputs(match_gradients(kernel, mean), likelihood)
    if isinstance(kernel, WithGradients):
        outputs = Outputs(-1, None)
        if isinstance(mean, GradientMean) and width > 1:
            inner, _ = match_outputs(kernel.kernel, mean.mean, likelihood, width - 1)
            mean = GradientMean.of(inner)
    elif (outputs := _find_outputs(kernel, width)) is None:
        return mean, likelihood
    elif type(mean) is ConstantMean and _is_per_output(mean, "value"):
        mean = assemble(OutputMean, **vars(mean), outputs=outputs)
    if type(likelihood) is Gaussian and _is_per_output(likelihood, "variance"):
        likelihood = assemble(OutputNoise, **vars(likelihood), outputs=outputs)
    elif type(likelihood) is StudentT and _is_per_output(likelihood, "scale"):
        likelihood = assemble(OutputStudentT, **vars(likelihood), outputs=outputs)
    return mean, likelihood


def without_outputs(mean: Mean, likelihood: AbstractLikelihood) -> tuple[Mean, AbstractLikelihood]:
    """The mean and the likelihood that `match_outputs` replaced."""

    def plain[T](kind: type[T], part: Parametrised) -> T:
        return assemble(kind, **{k: v for k, v in vars(part).items() if k != "outputs"})

    if isinstance(mean, GradientMean):
        mean = GradientMean.of(without_outputs(mean.mean, likelihood)[0])
    elif isinstance(mean, OutputMean):
        mean = plain(ConstantMean, mean)
    if isinstance(likelihood, OutputStudentT):
        return mean, plain(StudentT, likelihood)
    return mean, plain(Gaussian, likelihood) if isinstance(likelihood, OutputNoise) else likelihood


def _find_outputs(kernel: AbstractKernel, width: int) -> Outputs | None:
    """Those of the first factor that has any."""
    for factor in factors_of(kernel, width):
        if size := type(factor.kernel).count_outputs(factor.kernel):
            return Outputs(factor.columns[0], size)
    return None


def _is_per_output(module: Parametrised, name: str) -> bool:
    """Whether a parameter was not given as one number for all outputs."""
    parameter = parameters(module)[name]
    return parameter.spec.left_out or jnp.ndim(parameter.value) > 0
