"""The likelihood interface."""

import abc

import numpy as np
from jaxtyping import Array, Float

from gpjax_lite.params.module import Parametrised
from gpjax_lite.params.ranges import Range, Summary
from gpjax_lite.predictions import AbstractPrediction, Normal


class AbstractLikelihood(Parametrised):
    """The distribution of an observation given the latent function's value."""

    @abc.abstractmethod
    def log_prob(self, y: Float[Array, ""], f: Float[Array, ""]) -> Float[Array, ""]:
        """The log density of one observation."""

    @abc.abstractmethod
    def predict(self, latent: Normal, x: Float[Array, "n d"]) -> AbstractPrediction:
        """The distribution of new observations at `x`."""

    def check_targets(self, y: Float[np.ndarray, " n"]) -> None:
        """Raise if concrete targets, other than NaN, lie outside the support."""

    def latent_summary(self, summary: Summary) -> Summary:
        """The data on the scale of the latent function, for the mean's and kernel's starts."""
        return summary

    def amplitudes(self) -> list[str] | None:
        """Trained parameters that, multiplied by c together, multiply the noise variance by c."""
        return None

    def ranges(self, summary: Summary) -> dict[str, Range]:
        """Where to look for each parameter."""
        return {}
