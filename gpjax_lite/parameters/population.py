"""The prior that a batch learns for its pooled parameters."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import AnyArray, Scalar
from gpjax_lite.parameters.module import HasParameters, parameters


class Population(eqx.Module):
    """A joint Gaussian over the entries of some parameters: over their logs, if they are positive.

    Attributes:
        names: The parameters' paths, in the order of the entries.
        sizes: How many entries each has.
        logged: Those of them that are positive.
        mean: Of the entries.
        precision: Their inverse covariance.
        std: Their standard deviations.
    """

    names: tuple[str, ...] = eqx.field(static=True)
    sizes: tuple[int, ...] = eqx.field(static=True)
    logged: tuple[str, ...] = eqx.field(static=True)
    mean: Float[AnyArray, " k"]
    precision: Float[AnyArray, "k k"]
    std: Float[AnyArray, " k"]

    def entries(self, model: HasParameters) -> Float[Array, " k"]:
        """The model's values, as this prior sees them."""
        values = {name: jnp.ravel(p.value) for name, p in parameters(model).items()}
        for name, size in zip(self.names, self.sizes, strict=True):
            if name not in values or len(values[name]) != size:
                raise ValueError(
                    f"The model has a prior that was pooled for {size} value(s) of {name}, which "
                    "it no longer has. Drop that with dataclasses.replace(gp, population=None)."
                )
        return jnp.concatenate(
            [jnp.log(values[name]) if name in self.logged else values[name] for name in self.names]
        )

    def log_prob(self, model: HasParameters) -> Scalar:
        """The log density of `entries`, up to a constant."""
        offset = self.entries(model) - self.mean
        offset = jnp.where(jnp.isinf(offset), 0, offset)  # for a variance since fixed at 0
        return -(offset[:, None] * self.precision * offset[None]).sum() / 2

    def width(self, name: str, value: Array) -> Array:
        """The standard deviation of one parameter near `value`, in its own units."""
        std = jnp.split(jnp.asarray(self.std), np.cumsum(self.sizes))[self.names.index(name)]
        return std.reshape(value.shape) * (value if name in self.logged else 1)
