"""The periodic kernel."""

from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, PerColumn, Scalar
from gpjax_lite.model.kernels.base import AbstractBlockKernel
from gpjax_lite.model.kernels.distance import squared_distance
from gpjax_lite.model.kernels.spectra import SpectralSample
from gpjax_lite.model.kernels.state_space import StateSpaceForm, periodic_form, shortest_lengthscale
from gpjax_lite.model.kernels.stationary import RBF
from gpjax_lite.parameters.module import if_trained, one_value, parameters, per_column
from gpjax_lite.parameters.periodogram import period_range
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import nonnegative, positive


class Periodic(AbstractBlockKernel):
    """`variance * exp(-2 Σ sin²(π Δ / period) / lengthscale²)`, for functions that repeat.

    The lengthscale has no unit.

    Δ is the difference between two inputs in one column.

    Args:
        lengthscale: The smaller it is, the more detail one period holds.
        variance: The prior variance of the function, in the units of y squared.
        period: In the units of x, or a duration if x holds dates. If unset, `fit` searches for it.

    Raises:
        ValueError: If a lengthscale or a period is not positive, or the variance is negative.

    Examples:
        >>> kernel = Periodic(lengthscale=1.0, variance=1.0, period=12.0)
        >>> print(kernel([0.0], [0.0, 6.0, 12.0]).round(2))
        [[1.   0.14 1.  ]]
    """

    is_stationary: ClassVar[bool | None] = True
    is_separable: ClassVar[bool] = True

    lengthscale: PerColumn = eqx.field(converter=positive, default=None)
    variance: Scalar = eqx.field(converter=nonnegative, default=None)
    period: PerColumn = eqx.field(converter=positive, default=None)

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        # An RBF on the circle, which needs a sine for each point rather than for each pair.
        lengthscale = jnp.tile(per_column(self, "lengthscale", x1), 2)
        r2 = squared_distance(self.circle(x1), self.circle(x2), lengthscale, smooth=True)
        return one_value(self, "variance") * jnp.exp(-r2 / 2)

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        """A sample of harmonics, each numbered by the difference of two Poisson counts.

        The arguments and the result are those of `AbstractKernel.sample_spectrum`.
        """
        rate = per_column(self, "lengthscale", x)[None, None] ** -2 / 2
        up, down = jax.random.poisson(key, rate, (2, count, x.shape[1]))
        frequencies = 2 * jnp.pi * (up - down) / per_column(self, "period", x)[None]
        return frequencies, jnp.full(count, one_value(self, "variance") / count)

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix | list[Matrix]:
        on_circle = RBF(jnp.tile(per_column(self, "lengthscale", x), 2), self.variance)
        return on_circle.random_features(key, count, self.circle(x))

    @final
    def state_space(self, harmonics: int = 32, checked: bool = True) -> StateSpaceForm:
        """The kernel's Fourier series as a state-space form.

        Args:
            harmonics: How many terms to keep.
            checked: Whether the result is NaN if they are too few for the lengthscale.

        Returns:
            A `StateSpaceForm` on one column.
        """
        values = (one_value(self, name) for name in ("lengthscale", "variance", "period"))
        form = periodic_form(*values, harmonics=harmonics)
        too_few = checked & (
            one_value(self, "lengthscale") < 0.999 * shortest_lengthscale(harmonics)
        )
        return form._replace(variances=form.variances + jnp.where(too_few, jnp.nan, 0))

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        lengthscale = SearchRange.relative(
            jnp.ones_like(scales.span), 0.5, 2.5, 1e3, per_column=True
        )
        ranges = {"lengthscale": lengthscale, "variance": scales.amplitude()}
        if not (period := parameters(self)["period"]).spec.fixed:
            ranges["period"] = period_range(scales, period.limits, per_column=True)
        return ranges

    @final
    def circle(self, x: Inputs) -> Float[Array, "n 2*d"]:
        """The cosine and the sine of the phase of each column of `x`: shape `(n, 2 d)`."""
        period = per_column(self, "period", x)
        angle = 2 * jnp.pi * jnp.fmod(x, period) / period  # fmod is exact, whatever the offset
        return jnp.concatenate([jnp.cos(angle), jnp.sin(angle)], axis=1)
