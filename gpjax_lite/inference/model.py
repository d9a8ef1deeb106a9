"""A model as inference methods see it."""

from typing import TYPE_CHECKING, Self

import equinox as eqx

from gpjax_lite._typing import Number, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.gaussian import AbstractGaussian
from gpjax_lite.model.means import Mean, map_mean_parameters, mean_at
from gpjax_lite.model.transforms import AbstractTransform
from gpjax_lite.parameters.module import HasParameters, Visitor, log_prior
from gpjax_lite.parameters.population import Population
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.trees import cast, with_fields

if TYPE_CHECKING:  # A method is a part of the model, and is also given the model.
    from gpjax_lite.inference.base import AbstractInference


class AbstractModel(HasParameters):
    """The parts of a model. Each keeps its own declarations, so any of them can be swapped."""

    kernel: eqx.AbstractVar[AbstractKernel]
    mean: eqx.AbstractVar[Mean]
    likelihood: eqx.AbstractVar[AbstractLikelihood]
    inference: eqx.AbstractVar["AbstractInference"]
    transform: eqx.AbstractVar[AbstractTransform | None]
    population: eqx.AbstractVar[Population | None]

    def log_prior(self) -> Number:
        """The user's priors on trained parameters, and any that was learned from a batch."""
        return log_prior(self) + (self.population.log_prob(self) if self.population else 0)

    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        return with_fields(
            self,
            kernel=self.kernel.map_parameters(function, f"{path}kernel."),
            mean=map_mean_parameters(self.mean, function, f"{path}mean."),
            likelihood=self.likelihood.map_parameters(function, f"{path}likelihood."),
            inference=self.inference.map_parameters(function, f"{path}inference."),
            transform=self.transform
            and self.transform.map_parameters(function, f"{path}transform."),
        )

    @property
    def parts(self) -> tuple[AbstractKernel, Mean, AbstractLikelihood, "AbstractInference"]:
        """The kernel, the mean, the likelihood and the inference method, in that order."""
        return self.kernel, self.mean, self.likelihood, self.inference


class Model(AbstractModel):
    """A `GP` that has been checked against its data, which is what an inference method is given.

    Its kernel selects columns by position, its mean and noise match the kernel's outputs, and its
    method has been resolved. In `condition` and `evidence`, its values have the dtype of the data.

    Attributes:
        kernel: The prior covariance of the function.
        mean: Its prior mean.
        likelihood: The distribution of an observation given the function.
        inference: The resolved method.
        transform: The transform of y, or None.
        population: The prior that a batch learned for its pooled parameters, or None.
    """

    kernel: AbstractKernel
    mean: Mean
    likelihood: AbstractLikelihood
    inference: "AbstractInference"
    transform: AbstractTransform | None = None
    population: Population | None = None

    def working(self, data: Data) -> tuple["Model", Data, Number]:
        """What a method is given: the model in the dtype of `data`, and the transformed targets.

        Returns:
            That model, the transformed data, and the transform's log Jacobian, which has to be
            added to the evidence.
        """
        model = cast(self, data.y.dtype)
        return model, *((data, 0.0) if model.transform is None else model.transform.apply(data))

    @property
    def is_gaussian(self) -> bool:
        """Whether the likelihood is additive Gaussian noise."""
        return isinstance(self.likelihood, AbstractGaussian)

    def require_gaussian(self) -> AbstractGaussian:
        """The likelihood if it is Gaussian. Any other raises `Unsupported`."""
        if not isinstance(self.likelihood, AbstractGaussian):
            raise Unsupported(
                f"{type(self.inference).__name__} needs a Gaussian likelihood, and the model has "
                f"{type(self.likelihood).__name__}. Use inference=Laplace() or SVGP(inducing)."
            )
        return self.likelihood

    def require_independent_noise(self) -> None:
        """Refuse a likelihood that is not Gaussian, and correlated noise."""
        if self.require_gaussian().kernel is not None:
            raise Unsupported(
                f"{type(self.inference).__name__} needs independent noise, and the likelihood has "
                "a kernel. Use inference=Exact()."
            )

    def require_one_function(self, task: str) -> None:
        """Raise `Unsupported`, naming `task`, if there is a latent function for each class."""
        if self.likelihood.function_shape:
            raise Unsupported(
                f"{task} needs one latent function, and {type(self.likelihood).__name__} has one "
                "for each class. Use predict_f or sample, or Bernoulli() for one class at a time."
            )

    @property
    def observed_kernel(self) -> AbstractKernel:
        """The covariance between different observations: the kernel and any correlated noise."""
        noise = self.require_gaussian().kernel if self.is_gaussian else None
        return self.kernel if noise is None else self.kernel + noise

    def noise_variance(self, data: Data) -> Vector:
        """The independent variance of each row of `data`, of shape `(n,)`.

        It is the sum of the Gaussian likelihood's, any `White` term's and the square of `y_std`.
        """
        own = self.require_gaussian().noise_variance_at(data.x) + self.kernel.evaluate_white(data.x)
        return own + data.known_noise

    def residual(self, data: Data) -> Vector:
        """The targets of `data` less the prior mean, and zero in rows that were not observed."""
        return data.residual(mean_at(self.mean, data.x))
