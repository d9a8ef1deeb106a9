"""The interface that every inference method fills in."""

import abc
import math
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import equinox as eqx
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.means import Mean, mean_at
from gpjax_lite.parameters.module import Parametrised
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange


class ConvergenceWarning(UserWarning):
    """A fit or a solve stopped before it converged."""


class Model(Protocol):
    """The parts of a `GP` that inference reads, already cast to the data's dtype."""

    @property
    def kernel(self) -> AbstractKernel: ...
    @property
    def mean(self) -> Mean: ...
    @property
    def likelihood(self) -> Any: ...


class Evidence(NamedTuple):
    """A log marginal likelihood, or a bound on it, in parts."""

    quadratic: Any  # rᵀK⁻¹r
    log_determinant: Any  # log|K|
    rows: Any  # how many were observed
    rest: Any = 0.0  # any further term
    shift: Any = 0.0  # the constant that was added to the mean, if the method was asked to
    error: Any = 0.0  # the standard error of `total`, if it is a random estimate
    residual_over_tolerance: Any = 0.0  # of its solves: above 1 is a miss

    def total(self, scale: Any = 1.0) -> Scalar:
        """Its value, had K been `scale` times larger."""
        constant = self.rows * jnp.log(2 * math.pi * scale)
        return self.rest - (self.quadratic / scale + self.log_determinant + constant) / 2


class AbstractState(eqx.Module):
    """What a method keeps of the data, in order to predict."""

    evidence: eqx.AbstractVar[Evidence]
    jitter: eqx.AbstractVar[Scalar]  # the variance that had to be added to a diagonal

    @abc.abstractmethod
    def predict(
        self, model: Model, data: Data, x: Float[Array, "m d"], full_cov: bool
    ) -> tuple[Float[Array, " m"], Float[Array, " m *m"]]:
        """The posterior mean less the prior mean, and the variances or the covariance."""

    def check(self) -> None:
        """Raise or warn if the concrete result cannot be trusted."""


class AbstractInference(Parametrised):
    """A way to compute the evidence and the posterior. Only `condition` is required."""

    # Whether multiplying the kernel and the noise by c acts as `Evidence.total(c)` says, and
    # whether `evidence` can choose a shift. `fit` then solves for both in closed form.
    profiles_scale: ClassVar[bool] = False
    profiles_mean: ClassVar[bool] = False
    pads: ClassVar[bool] = False  # whether a single fit may add rows, to share compiled code

    @abc.abstractmethod
    def condition(self, model: Model, data: Data) -> AbstractState:
        """Do once all the work that predictions share."""

    def evidence(self, model: Model, data: Data, shift: bool = False) -> Evidence:
        """The evidence alone. With `shift`, at the best constant added to the mean."""
        return self.condition(model, data).evidence

    def check(self, evidence: Evidence) -> None:
        """Warn if a concrete evidence cannot be trusted."""

    def resolve(self, model: Model, data: Data) -> Self:
        """Refuse what this method cannot serve, and settle what depends on the data.

        It runs before compilation, so the data are concrete unless the caller traces them.
        """
        require_gaussian(self, model)
        return self

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """The scale of each parameter of the method itself."""
        return {}

    def narrow(self, model: Model, ranges: dict[str, SearchRange]) -> dict[str, SearchRange]:
        """The ranges of the model's parameters, cut to the values that this method can serve."""
        return ranges

    # A method that carries state from one step of `fit` to the next overrides the rest.

    def default_optimizer(
        self, data: Data, batch_size: int | None, max_steps: int
    ) -> optax.GradientTransformation | None:
        """An optimiser for noisy gradients, or None for L-BFGS. Cache it, or fits recompile."""
        if batch_size is not None:
            raise ValueError(
                f"{type(self).__name__} uses every row at every step. Drop batch_size, or use SVGP."
            )
        return None

    def start_training(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> Any:
        """The first state: a pytree of arrays."""
        return None

    def training_step(
        self, model: Model, data: Data, state: Any, shift: bool
    ) -> tuple[Evidence, Any]:
        """The evidence for `fit` to differentiate, and the next state."""
        return self.evidence(model, data, shift), state

    def screen(self, model: Model, data: Data, state: Any, shift: bool) -> Evidence:
        """A rough evidence, good enough to rank starts."""
        return self.training_step(model, data, state, shift)[0]

    def finish_training(self, state: Any) -> Self:
        """The method with what it should keep of the last state."""
        return self


def require_gaussian(method: AbstractInference, model: Model, correlated: bool = False) -> None:
    """Refuse other likelihoods and, unless the method takes it, correlated noise."""
    if not isinstance(model.likelihood, Gaussian):
        raise ValueError(
            f"{type(method).__name__} needs a Gaussian likelihood, and the model has "
            f"{type(model.likelihood).__name__}. Use inference=Laplace() or SVGP(inducing)."
        )
    if model.likelihood.kernel is not None and not correlated:
        raise ValueError(
            f"{type(method).__name__} needs independent noise, and the likelihood has a kernel. "
            "Use inference=Exact()."
        )


def observed_kernel(model: Model) -> AbstractKernel:
    """The covariance between different observations: the kernel and any correlated noise."""
    noise = model.likelihood.kernel if isinstance(model.likelihood, Gaussian) else None
    return model.kernel if noise is None else model.kernel + noise


def row_noise(model: Model, data: Data) -> Float[Array, " n"]:
    """Each row's independent variance: the likelihood's, any `White` term's and `y_std`²."""
    return (
        model.likelihood.noise_variance_at(data.x)
        + model.kernel.evaluate_white(data.x)
        + data.known_noise
    )


def residual(model: Model, data: Data) -> Float[Array, " n"]:
    """`y` less the prior mean, and zero in rows that were not observed."""
    return data.residual(mean_at(model.mean, data.x))


def prior_spread(
    kernel: AbstractKernel, x: Float[Array, "m d"], full_cov: bool
) -> Float[Array, " m *m"]:
    """The prior covariance at `x`, or only its diagonal."""
    return kernel.evaluate_matrix(x, x) if full_cov else kernel.evaluate_diagonal(x)
