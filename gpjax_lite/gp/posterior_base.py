"""What the posteriors of one output and of several have in common."""

import abc
from typing import ClassVar

import equinox as eqx
from jaxtyping import Int

from gpjax_lite._typing import AnyArray, Inputs, Scalar, UserArray
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_points
from gpjax_lite.gp.operations import total_evidence
from gpjax_lite.gp.prepare import checked, require_joint, warn_unless_converged
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.status import Status
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.model.student import Student
from gpjax_lite.runtime.errors import Advice, Advising
from gpjax_lite.runtime.tables import Tabular
from gpjax_lite.runtime.trees import is_concrete

PREDICTING: Advice = {
    ("predict", "predict_proba"): "Use predict_y(x), and its mean, std or interval(0.95).",
    ("kernel", "mean", "likelihood"): "Use its model.{name}.",
    ("save",): "Pass it to gpjax_lite.save.",
    ("plot",): "Pass it to gpjax_lite.plot.posterior.",
    ("score",): "Pass its predict_y(x) to a function of gpjax_lite.metrics.",
    ("summary",): "Print it.",
}


class AbstractPosterior[D: Data](Advising, Tabular):
    """A model that has been conditioned on data."""

    _advice: ClassVar[Advice] = PREDICTING

    prepared: eqx.AbstractVar[Model]
    data: eqx.AbstractVar[D]

    @property
    @abc.abstractmethod
    def evidence(self) -> Evidence:
        """The log marginal likelihood in parts."""

    @abc.abstractmethod
    def predict_f(self, x: UserArray, full_cov: bool = False) -> Normal | Student:
        """The latent function at `x`, without noise. With `full_cov`, it has a covariance too."""

    @property
    def log_marginal_likelihood(self) -> Scalar:
        """The total over the training data, in their units."""
        return total_evidence(self.evidence)

    @property
    def status(self) -> Status | Int[AnyArray, "*batch"]:
        """`CONVERGED`, or what inference missed. Under a JAX transform, an integer array."""
        return self.evidence.status

    @property
    def converged(self) -> bool | AnyArray:
        """Whether the method met its own tolerances."""
        return self.evidence.converged

    def _read(self, x: UserArray, joint: bool) -> Inputs:
        points = read_points(x, like=self.data)
        bind(self.prepared.kernel, points)
        type(self.prepared.likelihood).with_column_of(self.prepared.likelihood, points)
        if joint:
            require_joint(points.x)
        return points.x


def verified[T: AbstractPosterior](posterior: T) -> T:
    """The posterior, after any error or warning that a concrete one calls for."""
    if is_concrete(posterior.evidence):
        checked(posterior.log_marginal_likelihood)
        warn_unless_converged("The posterior", posterior.prepared.inference, posterior.status)
    return posterior
