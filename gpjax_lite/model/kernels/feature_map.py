"""A fixed choice of a kernel's random features."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

from gpjax_lite._typing import Inputs, Matrix
from gpjax_lite.data.dataset import Data
from gpjax_lite.model.kernels.algebra import features_by_term
from gpjax_lite.model.kernels.base import AbstractKernel


class FeatureMap(eqx.Module):
    """One choice of about `count` features, which is the same at every call."""

    seed: UInt32[Array, " 2"]
    origin: Float[Array, " d"]  # any point among the data, so that an offset costs no accuracy
    count: int = eqx.field(static=True)

    @staticmethod
    def of(seed: UInt32[Array, " 2"], count: int, data: Data) -> "FeatureMap":
        return FeatureMap(seed, data.x[jnp.argmax(data.observed)], count)

    def __call__(self, kernel: AbstractKernel, x: Inputs, term: int | None = None) -> Matrix:
        """With `term`, the features of the other terms of a sum are zero."""
        x = jnp.concatenate([self.origin[None], x])
        key = jax.random.wrap_key_data(self.seed, impl="threefry2x32")
        groups = features_by_term(kernel.split_terms(), key, self.count, x)
        kept = [
            block if term in (None, i) else jnp.zeros_like(block)
            for i, group in enumerate(groups)
            for block in group
        ]
        return jnp.concatenate(kept or [jnp.zeros_like(x[:, :1])], axis=1)[1:]
