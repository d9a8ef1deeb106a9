"""A whole kernel as one linear Gaussian state-space model.

Matrices have their two axes first, and any axes of time last.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from gpjax_lite._typing import Vector
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.normal_form import Factor
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.kernels.state_space import (
    MarkovChain,
    StateMatrices,
    StateSpaceForm,
    Times,
    constant_feature,
    kron,
    matern_chain,
    outer,
    over_times,
)


class _Dynamic(NamedTuple):
    """A `StateSpaceForm` that has a chain."""

    variances: Vector
    features: Callable[[Times], Array]
    chain: MarkovChain


class Process(NamedTuple):
    """The terms with Markov weights, which make up the state, and those with constant weights."""

    dynamic: list[_Dynamic]
    static: list[StateSpaceForm]

    @staticmethod
    def of(
        products: list[list[Factor]], harmonics: Mapping[str, int], dtype: DTypeLike
    ) -> "Process":
        """From `sum_of_products`, and the number of harmonics of each periodic factor by path."""

        def form(factor: Factor) -> StateSpaceForm:
            if isinstance(factor.kernel, Periodic):
                found = factor.kernel.state_space(harmonics[factor.path], checked=False)
            else:
                found = factor.kernel.state_space()
            return found._replace(variances=found.variances.astype(dtype))

        forms = [functools.reduce(StateSpaceForm.times, map(form, product)) for product in products]
        dynamic = [_Dynamic(f.variances, f.features, f.chain) for f in forms if f.chain]
        nothing = _Dynamic(
            jnp.zeros(1, dtype), constant_feature, matern_chain(1, jnp.ones((), dtype))
        )
        return Process(dynamic or [nothing], [f for f in forms if not f.chain])

    @property
    def size(self) -> int:
        return sum(len(term.variances) * term.chain.size for term in self.dynamic)

    @property
    def feature_count(self) -> int:
        return sum(len(term.variances) for term in self.static)

    def features(self, t: Times) -> Float[Array, " f *t"]:
        return jnp.concatenate(
            [constant_feature(t)[:0], *(term.features(t) for term in self.static)]
        )

    def observation(self, t: Times) -> Float[Array, " d *t"]:
        """The dynamic terms' sum, as a function of the state."""
        first = functools.partial(np.eye, 1, dtype=t.dtype)
        parts = [outer(at(t), over_times(first(chain.size)[0], t)) for _, at, chain in self.dynamic]
        return jnp.concatenate(parts)

    def step(self, start: Times, end: Times) -> tuple[StateMatrices, StateMatrices]:
        """The state's transition matrix and the covariance that it gains."""
        transitions, noises = [], []
        for variances, _, chain in self.dynamic:
            each = over_times(jnp.eye(len(variances), dtype=end.dtype), end)
            transitions.append(kron(each, chain.transition(end - start)))
            noises.append(kron(over_times(jnp.diag(variances), end), chain.noise(start, end)))
        return _block_diagonal(transitions), _block_diagonal(noises)

    # The rest describe the dynamic terms' sum at times `t`, given the state at `start`.

    def links(self, start: Times, t: Times, end: Times) -> tuple[Array, Array]:
        """Its slope in that state, and its covariance with the state at `end`."""
        slopes, covariances = [], []
        for variances, features, chain in self.dynamic:
            onward = chain.transition(jnp.where(end >= t, end - t, 0))
            carried = (onward * chain.noise(start, t)[None, 0]).sum(1)
            slopes.append(outer(features(t), chain.transition(t - start)[0]))
            covariances.append(outer(variances[:, None] * features(t), carried))
        return jnp.concatenate(slopes).T, jnp.concatenate(covariances).T

    def variances(self, start: Times, t: Times) -> Float[Array, " n"]:
        each = [
            matmul(v, at(t) ** 2) * chain.noise(start, t)[0, 0] for v, at, chain in self.dynamic
        ]
        return sum(each[1:], each[0])

    def gram(self, start: Times, s: Times, t: Times) -> Float[Array, "n m"]:
        later = t[None] >= s[:, None]
        lag = jnp.where(later, t[None] - s[:, None], s[:, None] - t[None])
        total = jnp.zeros_like(lag)
        for variances, features, chain in self.dynamic:
            at_s, at_t = chain.noise(start, s)[0], chain.noise(start, t)[0]
            # Without the barrier, XLA would work these out again for every pair of times.
            at_s, at_t = jax.lax.optimization_barrier((at_s, at_t))
            carried = zip(chain.transition(lag)[0], at_s, at_t, strict=True)
            covariance = sum(a * jnp.where(later, b[:, None], c[None]) for a, b, c in carried)
            total += covariance * matmul(features(s).T * variances[None], features(t))
        return total


def _block_diagonal(blocks: list[StateMatrices]) -> StateMatrices:
    ends = np.cumsum([len(block) for block in blocks])
    rest = [(0, 0)] * (blocks[0].ndim - 2)
    pairs = zip(blocks, ends, strict=True)
    return jnp.concatenate(
        [jnp.pad(b, [(0, 0), (end - len(b), ends[-1] - end), *rest]) for b, end in pairs]
    )
