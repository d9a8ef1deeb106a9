"""The model."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count, read_data, read_points
from gpjax_lite.gp.posterior import Posterior, checked, require_joint
from gpjax_lite.inference.base import AbstractInference, AbstractState, Evidence
from gpjax_lite.inference.exact import Exact
from gpjax_lite.model.distributions import draw
from gpjax_lite.model.kernels.base import AbstractKernel, bind
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.means import ConstantMean, Mean, mean_at
from gpjax_lite.model.multioutput import match_outputs
from gpjax_lite.parameters.display import describe
from gpjax_lite.parameters.module import Parametrised, parameters
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.tables import Table, Tabular
from gpjax_lite.runtime.trees import cast, is_concrete


class GP(Tabular, Parametrised):
    """A Gaussian-process model: four independent parts in one immutable pytree."""

    kernel: AbstractKernel
    mean: Mean = eqx.field(default_factory=ConstantMean)
    likelihood: AbstractLikelihood = eqx.field(default_factory=Gaussian)
    inference: AbstractInference = eqx.field(default_factory=Exact)

    def __check_init__(self) -> None:
        for name, valid, example in (
            ("kernel", isinstance(self.kernel, AbstractKernel), "Matern52()"),
            ("mean", callable(self.mean) and not isinstance(self.mean, type), "ConstantMean(0.5)"),
            ("likelihood", isinstance(self.likelihood, AbstractLikelihood), "Gaussian(0.1)"),
            ("inference", isinstance(self.inference, AbstractInference), "Exact()"),
        ):
            if not valid:
                raise TypeError(f"{name} is {getattr(self, name)!r}. Pass one such as {example}.")
        mean, likelihood = match_outputs(self.kernel, self.mean, self.likelihood)
        object.__setattr__(self, "mean", mean)
        object.__setattr__(self, "likelihood", likelihood)

    def log_marginal_likelihood(self, x: Any, y: Any, y_std: Any = None) -> Float[Array, ""]:
        """The total, in the data's units. For an approximate method, its bound or estimate."""
        data = read_data(x, y, y_std)
        total, evidence = _evidence(prepare(self, data), data)
        if is_concrete(evidence):
            self.inference.check(evidence)
        return checked(total)

    def condition(self, x: Any, y: Any, y_std: Any = None) -> Posterior:
        """The posterior given data, at the present parameter values."""
        data = read_data(x, y, y_std)
        posterior = condition(prepare(self, data), data)
        if is_concrete(posterior):
            checked(posterior.log_marginal_likelihood)
            posterior.state.check()
        return posterior

    def sample(self, key: PRNGKeyArray, x: Any, num_samples: int = 1) -> Float[Array, "samples m"]:
        """Joint draws of the latent function from the prior."""
        points = read_points(x)
        require_joint(points.x)
        kernel, mean = bind((self.kernel, self.mean), points)
        return checked(_sample(kernel, mean, key, points.x, read_count(num_samples)))

    def _table(self) -> Table:
        return describe("GP", self)


def prepare(gp: GP, data: Data) -> GP:
    """Check a model against its data, and settle everything in it that depends on them."""
    gp = with_part(gp, "likelihood", gp.likelihood.resolve(data))
    if is_concrete(data.y):
        gp.likelihood.check_targets(np.asarray(data.y))
    gp = bind(gp, data)
    return with_part(gp, "inference", gp.inference.resolve(gp, data))


def with_part(gp: GP, name: str, part: Any) -> GP:
    """The model with one of its four parts replaced."""
    return gp if part is getattr(gp, name) else eqx.tree_at(lambda g: getattr(g, name), gp, part)


def condition(gp: GP, data: Data) -> Posterior:
    """The posterior of a prepared model."""
    return Posterior(gp, data, conditioned_state(gp, data))


def require_single(gp: GP) -> None:
    for name, parameter in parameters(gp).items():
        rank = parameter.spec.each_ndim
        if rank is not None and jnp.ndim(parameter.value) > rank:
            raise ValueError(
                f"{name} has one value per dataset, which needs fit_many. "
                "For a single dataset of a batch, use fits[i].model."
            )


@compiled
def _evidence(gp: GP, data: Data) -> tuple[Array, Evidence]:
    require_single(gp)
    gp = cast(gp, data.y.dtype)
    evidence = gp.inference.evidence(gp, data)
    return evidence.total(), evidence


@compiled
def conditioned_state(gp: GP, data: Data) -> AbstractState:
    require_single(gp)
    gp = cast(gp, data.y.dtype)
    return cast(gp.inference.condition(gp, data), data.y.dtype)


@compiled
def _sample(kernel: AbstractKernel, mean: Mean, key: PRNGKeyArray, x: Array, count: int) -> Array:
    kernel, mean = cast((kernel, mean), x.dtype)
    return draw(
        key, mean_at(mean, x), kernel.evaluate_matrix(x, x), kernel.evaluate_diagonal(x), count
    )
