"""The spectrum of a stationary kernel, as a public sampler."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.data.reading import read_count
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.normal_form import Factor, fold
from gpjax_lite.model.kernels.spectra import SpectralSample
from gpjax_lite.runtime.jit import compiled


def sample_spectrum(
    kernel: AbstractKernel, key: PRNGKeyArray, count: int, num_columns: int = 1
) -> tuple[Float[Array, "count d"], Float[Array, " count"]]:
    """Angular frequencies ω and variances v: `Σ v cos(ω · (a - b))` averages to `k(a, b)`.

    It takes stationary kernels, and their sums and products.

    Args:
        kernel: The kernel.
        key: A key from `jax.random.key`.
        count: How many frequencies.
        num_columns: The number d of input columns.

    Returns:
        ω, of shape `(count, d)`, and v, of shape `(count,)`.

    Raises:
        Unsupported: If the kernel has no known spectrum.
    """
    sizes = read_count(count, "count", least=1), read_count(num_columns, "num_columns", least=1)
    return _sample(kernel, key, *sizes)


@compiled
def _sample(kernel: AbstractKernel, key: PRNGKeyArray, count: int, width: int) -> SpectralSample:
    keys = (jax.random.fold_in(key, 2**31 - i) for i in itertools.count())

    def factor(part: Factor) -> SpectralSample:
        chosen = np.eye(width, dtype=jnp.result_type(float))[list(part.columns)]
        x = jnp.zeros((1, len(chosen)))
        frequencies, variances = part.kernel.sample_spectrum(next(keys), count, x)
        return frequencies @ chosen, variances

    def shuffled(samples: list[SpectralSample]) -> tuple[Array, Array]:
        """Each sample in an order of its own, stacked."""
        orders = [jax.random.permutation(next(keys), count) for _ in samples]
        pairs = list(zip(samples, orders, strict=True))
        frequencies, variances = (jnp.stack([s[i][rows] for s, rows in pairs]) for i in (0, 1))
        return frequencies, variances

    def add(terms: list[SpectralSample]) -> SpectralSample:
        """The terms take turns, from a random one."""
        (frequencies, variances), rows = shuffled(terms), jnp.arange(count)
        term = (rows + jax.random.randint(next(keys), (), 0, len(terms))) % len(terms)
        return frequencies[term, rows], len(terms) * variances[term, rows]

    def multiply(factors: list[SpectralSample]) -> SpectralSample:
        """Spectra convolve: frequencies add, each with either sign."""
        frequencies, variances = shuffled(factors)
        signs = jax.random.rademacher(next(keys), (*variances.shape, 1), frequencies.dtype)
        return (signs * frequencies).sum(0), (count * variances).prod(0) / count

    return fold(kernel, width, factor, add, multiply)
