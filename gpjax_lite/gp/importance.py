"""How much each input matters to a posterior mean: total effects, by Jansen's estimator."""

from collections.abc import Hashable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Inputs
from gpjax_lite.gp.posterior_base import AbstractPosterior
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import with_fields

_PAIRS = 1024  # of training rows


def importance(posterior: AbstractPosterior) -> dict[Hashable, float]:
    """Each input's share, the greatest first. A column that only the likelihood reads has none."""
    data, rng = posterior.data, np.random.default_rng(0)
    x = np.asarray(data.x)[~data.missing | data.missing.all()]
    first = np.resize(rng.permutation(len(x)), _PAIRS)
    shares = _total_effects(posterior, x[first], x[rng.permutation(first)]).tolist()
    names = data.schema.names or range(len(shares))
    likelihood = posterior.prepared.likelihood
    own = likelihood.column_field and getattr(likelihood, likelihood.column_field)
    pairs = (pair for i, pair in enumerate(zip(names, shares, strict=True)) if i != own)
    return dict(sorted(pairs, key=lambda pair: -pair[1]))


@compiled
def _total_effects(posterior: AbstractPosterior, x: Inputs, other: Inputs) -> Float[Array, " d"]:
    unshifted = with_fields(posterior, data=posterior.data.without_origins())

    def mean(column: Array) -> Array:
        mixed = jnp.where(jnp.arange(x.shape[1])[None] == column, other, x)
        return unshifted.predict_f(mixed).mean.reshape(len(x), -1)

    means = jax.lax.map(mean, jnp.arange(-1, x.shape[1]))  # The first has no column shuffled.
    variance = means[0].var(0)
    effects = (
        ((means[1:] - means[:1]) ** 2).mean(1) / 2 / jnp.where(variance > 0, variance, 1)[None]
    )
    shares = effects.sum(1) / jnp.maximum((variance > 0).sum(), 1)
    return jnp.minimum(shares, 1)  # Sampling error could take one past it.
