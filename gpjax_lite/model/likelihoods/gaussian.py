"""Gaussian noise."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.parameters.declare import nonnegative
from gpjax_lite.parameters.module import if_trained, one_value
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested


class Gaussian(AbstractLikelihood):
    """Independent Gaussian noise of some `variance`, plus noise correlated by a `kernel`."""

    variance: Float[Array, ""] = eqx.field(converter=nonnegative, default=None)
    kernel: AbstractKernel | None = None

    def noise_variance_at(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The variance of the independent noise on each row."""
        noise = jnp.full(len(x), one_value(self, "variance"), x.dtype)
        return noise if self.kernel is None else noise + self.kernel.evaluate_white(x)

    def log_prob(self, y: Float[Array, ""], f: Float[Array, ""]) -> Float[Array, ""]:
        return jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(self.variance))

    def predict(self, latent: Normal, x: Float[Array, "n d"]) -> Normal:
        return latent.with_noise(self.noise_variance_at(x))

    def latent_scales(self, scales: DataScales) -> DataScales:
        return scales

    def scale_parameter_names(self) -> list[str] | None:
        own = if_trained(self, "variance")
        if own is None or self.kernel is None:
            return own
        names = self.kernel.scale_parameter_names()
        return names and [*own, *(f"kernel.{name}" for name in names)]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        scales = scales._replace(min_variance_fraction=1e-3)
        correlated = (
            {} if self.kernel is None else nested("kernel", self.kernel.search_ranges(scales))
        )
        return {"variance": scales.noise()} | correlated
