"""The spectrum of a stationary kernel, as a public sampler."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.data.reading import read_count
from gpjax_lite.model.kernels.base import AbstractKernel, Constant, OnColumns, Product, Sum
from gpjax_lite.model.kernels.spectra import Sample, spectrum
from gpjax_lite.model.kernels.stationary import Periodic
from gpjax_lite.parameters.module import one_value, per_column
from gpjax_lite.runtime.jit import compiled


def sample_spectrum(
    kernel: AbstractKernel, key: PRNGKeyArray, count: int, num_columns: int = 1
) -> tuple[Float[Array, "count d"], Float[Array, " count"]]:
    """Angular frequencies ω and variances v: `Σ v cos(ω · (a - b))` averages to `k(a, b)`.

    It takes stationary kernels, and their sums and products.
    """
    sizes = read_count(count, "count", least=1), read_count(num_columns, "num_columns", least=1)
    return _compiled_sample(kernel, key, *sizes)


def _sample(kernel: Any, key: PRNGKeyArray, count: int, width: int) -> Sample:
    x = jnp.zeros((1, width))
    match kernel:
        case OnColumns():
            chosen = kernel.select(np.eye(width, dtype=x.dtype))
            frequencies, variances = _sample(kernel.kernel, key, count, chosen.shape[1])
            return frequencies @ chosen.T, variances
        case Sum():  # The terms take turns, from a random one.
            frequencies, variances = _shuffled(kernel.terms, key, count, width)
            rows, terms = jnp.arange(count), len(kernel.terms)
            term = (rows + jax.random.randint(key, (), 0, terms)) % terms
            return frequencies[term, rows], terms * variances[term, rows]
        case Product():  # Spectra convolve: frequencies add, each with either sign.
            frequencies, variances = _shuffled(kernel.factors, key, count, width)
            signs = jax.random.rademacher(key, (*variances.shape, 1), x.dtype)
            return (signs * frequencies).sum(0), (count * variances).prod(0) / count
        case Periodic():  # The harmonic is a difference of two Poisson counts.
            rate = per_column(kernel, "lengthscale", x)[None, None] ** -2 / 2
            up, down = jax.random.poisson(key, rate, (2, count, width))
            frequencies = 2 * jnp.pi * (up - down) / per_column(kernel, "period", x)[None]
        case Constant():
            frequencies = jnp.zeros((count, width))
        case _:
            return spectrum(kernel, key, count, x)
    return frequencies, jnp.full(count, one_value(kernel, "variance") / count)


def _shuffled(kernels: tuple[Any, ...], key: PRNGKeyArray, count: int, width: int) -> Sample:
    """Each kernel's sample in an order of its own, stacked."""
    samples = []
    for i, kernel in enumerate(kernels):
        own, order = jax.random.split(jax.random.fold_in(key, 2**31 - i))
        rows = jax.random.permutation(order, count)
        samples.append([part[rows] for part in _sample(kernel, own, count, width)])
    frequencies, variances = zip(*samples, strict=True)
    return jnp.stack(frequencies), jnp.stack(variances)


_compiled_sample = compiled(_sample)
