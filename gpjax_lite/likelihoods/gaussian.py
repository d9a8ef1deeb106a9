"""Gaussian noise."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from gpjax_lite.kernels.base import AbstractKernel
from gpjax_lite.likelihoods.base import AbstractLikelihood
from gpjax_lite.params.declare import nonnegative
from gpjax_lite.params.module import if_trained, one_value
from gpjax_lite.params.ranges import Range, Summary, nested
from gpjax_lite.predictions import Normal


class Gaussian(AbstractLikelihood):
    """Independent Gaussian noise of some `variance`, plus noise correlated by a `kernel`."""

    variance: Float[Array, ""] = eqx.field(converter=nonnegative, default=None)
    kernel: AbstractKernel | None = None

    def noise(self, x: Float[Array, "n d"]) -> Float[Array, " n"]:
        """The variance of the independent noise on each row."""
        noise = jnp.full(len(x), one_value(self, "variance"), x.dtype)
        return noise if self.kernel is None else noise + self.kernel.white(x)

    def log_prob(self, y: Float[Array, ""], f: Float[Array, ""]) -> Float[Array, ""]:
        return jax.scipy.stats.norm.logpdf(y, f, jnp.sqrt(self.variance))

    def predict(self, latent: Normal, x: Float[Array, "n d"]) -> Normal:
        return latent.with_noise(self.noise(x))

    def latent_summary(self, summary: Summary) -> Summary:
        return summary

    def amplitudes(self) -> list[str] | None:
        own = if_trained(self, "variance")
        if own is None or self.kernel is None:
            return own
        names = self.kernel.amplitudes()
        return names and [*own, *(f"kernel.{name}" for name in names)]

    def ranges(self, summary: Summary) -> dict[str, Range]:
        summary = summary._replace(least_share=1e-3)
        correlated = {} if self.kernel is None else nested("kernel", self.kernel.ranges(summary))
        return {"variance": summary.noise()} | correlated
