"""Random features of a kernel: Φ(x) such that Φ Φᵀ is its Gram matrix on average.

A stationary kernel's features are waves whose frequencies are drawn from its spectrum. A kernel
of your own takes part by defining one of two methods:

    sample_spectrum(key, count, x) -> frequencies (count, d), variances (count,)
    random_features(key, count, x) -> an array (n, any width), or a list of them

For a fixed key, features are smooth in the parameters, so that a fit can differentiate them.
"""

import functools
import itertools
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

from gpjax_lite._typing import Inputs, Matrix
from gpjax_lite.data.dataset import Data
from gpjax_lite.linalg.fast_sine import sine
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import root
from gpjax_lite.model.kernels.base import AbstractKernel, Constant, OnColumns, Product, Sum
from gpjax_lite.model.kernels.nonstationary import Brownian, Linear, Polynomial, White
from gpjax_lite.model.kernels.spectra import brownian_spectrum, spectrum
from gpjax_lite.model.kernels.stationary import RBF, Periodic
from gpjax_lite.parameters.module import one_value, per_column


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
        groups = _by_term(terms_of(kernel), key, self.count, x)
        kept = [
            block if term in (None, i) else jnp.zeros_like(block)
            for i, group in enumerate(groups)
            for block in group
        ]
        return jnp.concatenate(kept or [jnp.zeros_like(x[:, :1])], axis=1)[1:]


def terms_of(kernel: AbstractKernel) -> tuple[AbstractKernel, ...]:
    """The kernels that add up to this one."""
    match kernel:
        case Sum():
            return kernel.terms
        case OnColumns():
            return tuple(OnColumns(term, kernel.columns) for term in terms_of(kernel.kernel))
        case Product() if len(varying := _without(Constant, kernel.factors)) == 1:
            scales = tuple(factor for factor in kernel.factors if factor is not varying[0])
            return tuple(Product((*scales, term)) for term in terms_of(varying[0]))
    return (kernel,)


def feature_blocks(kernel: Any, key: PRNGKeyArray, count: int, x: Inputs) -> list[Matrix]:
    """The features, in groups that each spread their variance over their columns.

    Phases are measured from the first row of `x`; `FeatureMap` keeps that the same.
    """
    match kernel:
        case _ if hasattr(kernel, "random_features"):
            blocks = kernel.random_features(key, count, x)
            return list(blocks) if isinstance(blocks, list | tuple) else [blocks]
        case OnColumns():
            return feature_blocks(kernel.kernel, key, count, kernel.select(x))
        case Sum():
            return list(itertools.chain(*_by_term(kernel.terms, key, count, x)))
        case Product():
            parts = zip(kernel.factors, jax.random.split(key, len(kernel.factors)), strict=True)
            return _product(key, count, [feature_blocks(f, k, count, x) for f, k in parts])
        case White():
            return []
        case Constant():
            return [jnp.full((len(x), 1), root(one_value(kernel, "variance")))]
        case Linear() | Polynomial():
            slopes = (x - per_column(kernel, "origin", x)) * root(per_column(kernel, "variance", x))
            line = jnp.pad(slopes, ((0, 0), (1, 0))).at[:, 0].set(root(one_value(kernel, "bias")))
            return _product(key, count, [[line]] * getattr(kernel, "degree", 1))
        case Periodic():
            on_circle = RBF(jnp.tile(per_column(kernel, "lengthscale", x), 2), kernel.variance)
            return feature_blocks(on_circle, key, count, kernel.circle(x))
        case Brownian():
            keys = jax.random.split(key, x.shape[1])
            columns = [[_brownian(k, count, times)] for k, times in zip(keys, x.T, strict=True)]
            return [root(one_value(kernel, "variance")) * _product(key, count, columns)[0]]
    frequencies, variances = spectrum(kernel, key, math.ceil(count / 2), x)
    return [_waves(matmul(x - x[:1], frequencies.T / (2 * math.pi)), variances)]


def _without(kind: Any, kernels: tuple[AbstractKernel, ...]) -> list[AbstractKernel]:
    return [kernel for kernel in kernels if not isinstance(kernel, kind)]


def _by_term(
    terms: tuple[AbstractKernel, ...], key: PRNGKeyArray, count: int, x: Inputs
) -> list[list[Matrix]]:
    """The terms that need random features share the count."""
    share = math.ceil(count / max(len(_without(Constant | White | Linear, terms)), 1))
    keys = jax.random.split(key, len(terms))
    return [feature_blocks(term, k, share, x) for term, k in zip(terms, keys, strict=True)]


def _waves(turns: Matrix, variances: Float[Array, " count"]) -> Matrix:
    """The cosines, then the sines."""
    waves = sine(turns[:, None] + jnp.array([0.25, 0], turns.dtype)[None, :, None])
    return (root(variances)[None, None] * waves).reshape(len(turns), -1)


def _brownian(key: PRNGKeyArray, count: int, times: Float[Array, " n"]) -> Matrix:
    """Each wave less its value at time 0, written so that slow waves do not cancel."""
    key, sign_key = jax.random.split(key)
    frequencies, variances = brownian_spectrum(key, math.ceil(count / 2), times.dtype)
    half = jnp.outer(times, frequencies) / (4 * math.pi)
    waves = 2 * jnp.tile(sine(half), 2) * _waves(half, variances)
    # A few decades hold most of the variance. A rotation spreads it, as products need.
    signs = jax.random.rademacher(sign_key, (1, waves.shape[1]), waves.dtype)
    return jax.scipy.fft.dct(signs * waves, norm="ortho")


def _product(key: PRNGKeyArray, count: int, factors: list[list[Matrix]]) -> list[Matrix]:
    keys = (jax.random.fold_in(key, 2**31 - i) for i in itertools.count(1))

    def times(left: list[Matrix], right: list[Matrix]) -> list[Matrix]:
        return [_pairs(next(keys), count, a, b) for a in left for b in right]

    return functools.reduce(times, factors)


def _pairs(key: PRNGKeyArray, count: int, a: Matrix, b: Matrix) -> Matrix:
    """Products of a column of each: all of them if they are few, or else an even sample."""
    narrow, wide = sorted((a, b), key=lambda block: block.shape[1])
    (n, few), many = narrow.shape, wide.shape[1]
    if few == 1 or few * many <= count:
        return (narrow[:, :, None] * wide[:, None, :]).reshape(n, few * many)
    repeats = max(count // many, 1)
    order, turn = jax.random.split(key)
    partners = jax.random.permutation(order, many * repeats) + jax.random.randint(turn, (), 0, few)
    return math.sqrt(few / repeats) * narrow[:, partners % few] * jnp.tile(wide, repeats)
