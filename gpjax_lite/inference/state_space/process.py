"""Kernels on a line as sums of terms: a few features, each weighted by a Markov chain.

StateMatrices here have their two axes first and any axes of time last, so that arithmetic on small
states runs along time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite.linalg.fast_sine import sine
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.base import AbstractKernel, Constant, OnColumns, Product, Sum
from gpjax_lite.model.kernels.nonstationary import Brownian, Linear, Polynomial, White
from gpjax_lite.model.kernels.stationary import Matern12, Matern32, Matern52, Periodic
from gpjax_lite.parameters.module import one_value

Times = Float[Array, "*t"]
StateMatrices = Float[Array, "d d *t"]

_ORDERS = {Matern12: 1, Matern32: 2, Matern52: 3}
_FORGOTTEN = 300.0  # Nothing is left of a state after this many time constants.


class Factor(NamedTuple):
    """A kernel that is neither a sum nor a product, its path in the model, and its column."""

    kernel: Any
    path: str
    column: int


def chosen_columns(kernel: OnColumns, columns: list[int]) -> list[int]:
    """Which of these columns of x the kernel passes on."""
    return kernel.select(np.array([columns]))[0].tolist()


def expand(kernel: AbstractKernel, columns: list[int], path: str = "kernel") -> list[list[Factor]]:
    """The kernel as a sum of products, without `White`. Refuses what has no state-space form."""
    if isinstance(kernel, OnColumns):
        return expand(kernel.kernel, chosen_columns(kernel, columns), f"{path}.kernel")
    if isinstance(kernel, Sum):
        parts = (expand(k, columns, f"{path}.terms[{i}]") for i, k in enumerate(kernel.terms))
        return [product for part in parts for product in part]
    if isinstance(kernel, Product):
        parts = (expand(k, columns, f"{path}.factors[{i}]") for i, k in enumerate(kernel.factors))
        return [list(itertools.chain(*choice)) for choice in itertools.product(*parts)]
    if type(kernel) is White:
        return []
    if type(kernel) not in (*_ORDERS, Brownian, Periodic, Constant, Linear, Polynomial):
        raise ValueError(
            f"StateSpace cannot represent {kernel.short_name()}. It takes the Matérns, Brownian, "
            "Periodic, Constant, Linear, Polynomial, White, and their sums and products. "
            "Use one of those, or inference=Exact(), Iterative() or SGPR(inducing)."
        )
    read = [-1] if type(kernel) is Constant else columns
    return [[Factor(kernel, path, column) for column in read]]


def time_column(products: list[list[Factor]]) -> int:
    """The one column of x that the kernel reads."""
    columns = sorted({factor.column for product in products for factor in product} - {-1})
    if len(columns) > 1:
        raise ValueError(
            f"StateSpace works along one column, and the kernel reads columns {columns} of x. "
            "Use kernel.on(column), or inference=Kronecker() on a grid, Iterative() or "
            "SGPR(inducing)."
        )
    return max(columns, default=0)


class MarkovChain(NamedTuple):
    """A Gaussian Markov process, which is the first entry of its state."""

    size: int
    transition: Callable[[Times], StateMatrices]  # over a lag
    noise: Callable[[Times, Times], StateMatrices]  # gained from one time, or -inf, to another

    def times(self, other: "MarkovChain") -> "MarkovChain":
        def noise(start: Times, end: Times) -> StateMatrices:
            always = jnp.full_like(end, -jnp.inf)
            own = self.noise(start, end)
            carried = _kron(self.noise(always, end) - own, other.noise(start, end))
            return _kron(own, other.noise(always, end)) + carried

        def transition(lag: Times) -> StateMatrices:
            return _kron(self.transition(lag), other.transition(lag))

        return MarkovChain(self.size * other.size, transition, noise)


class Term(NamedTuple):
    """Features whose weights are independent: copies of `chain`, or else constants."""

    variances: Float[Array, " f"]
    features: Callable[[Times], Float[Array, " f *t"]]
    chain: MarkovChain | None = None

    def times(self, other: "Term") -> "Term":
        chains = [term.chain for term in (self, other) if term.chain]
        return Term(
            outer(self.variances, other.variances),
            lambda t: outer(self.features(t), other.features(t)),
            functools.reduce(MarkovChain.times, chains) if chains else None,
        )


class Process(NamedTuple):
    """The terms that move, which make up the state, and those with constant weights."""

    dynamic: list[Any]
    static: list[Term]

    @staticmethod
    def of(products: list[list[Factor]], harmonics: Mapping[str, int], dtype: Any) -> "Process":
        terms = [
            functools.reduce(Term.times, (_term(f.kernel, harmonics.get(f.path)) for f in product))
            for product in products
        ]
        nothing = Term(jnp.zeros(1, dtype), _ones, _matern(1, jnp.ones((), dtype)))
        dynamic = [term for term in terms if term.chain] or [nothing]
        return Process(dynamic, [term for term in terms if not term.chain])

    @property
    def size(self) -> int:
        return sum(len(term.variances) * term.chain.size for term in self.dynamic)

    @property
    def feature_count(self) -> int:
        return sum(len(term.variances) for term in self.static)

    def features(self, t: Times) -> Float[Array, " f *t"]:
        return jnp.concatenate([_ones(t)[:0], *(term.features(t) for term in self.static)])

    def observation(self, t: Times) -> Float[Array, " d *t"]:
        """The dynamic terms' sum, as a function of the state."""
        first = functools.partial(np.eye, 1, dtype=t.dtype)
        parts = [outer(at(t), _widen(first(chain.size)[0], t)) for _, at, chain in self.dynamic]
        return jnp.concatenate(parts)

    def step(self, start: Times, end: Times) -> tuple[StateMatrices, StateMatrices]:
        """The state's transition matrix and the covariance that it gains."""
        transitions, noises = [], []
        for variances, _, chain in self.dynamic:
            each = _widen(jnp.eye(len(variances), dtype=end.dtype), end)
            transitions.append(_kron(each, chain.transition(end - start)))
            noises.append(_kron(_widen(jnp.diag(variances), end), chain.noise(start, end)))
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
        terms = self.dynamic
        return sum(matmul(v, at(t) ** 2) * chain.noise(start, t)[0, 0] for v, at, chain in terms)

    def gram(self, start: Times, s: Times, t: Times) -> Float[Array, "n m"]:
        later = t[None] >= s[:, None]
        lag = jnp.where(later, t[None] - s[:, None], s[:, None] - t[None])
        total = jnp.zeros_like(lag)
        for variances, features, chain in self.dynamic:
            at_s, at_t = chain.noise(start, s)[0], chain.noise(start, t)[0]
            # Or XLA would work these out again for every pair of times.
            at_s, at_t = jax.lax.optimization_barrier((at_s, at_t))
            carried = zip(chain.transition(lag)[0], at_s, at_t, strict=True)
            covariance = sum(a * jnp.where(later, b[:, None], c[None]) for a, b, c in carried)
            total += covariance * matmul(features(s).T * variances[None], features(t))
        return total


def outer(a: Float[Array, " p *t"], b: Float[Array, " q *t"]) -> Float[Array, " p*q *t"]:
    product = a[:, None] * b[None]
    return product.reshape(len(a) * len(b), *product.shape[2:])


def _kron(a: StateMatrices, b: StateMatrices) -> StateMatrices:
    product = a[:, None, :, None] * b[None, :, None, :]
    return product.reshape(len(a) * len(b), len(a) * len(b), *product.shape[4:])


def _block_diagonal(blocks: list[StateMatrices]) -> StateMatrices:
    ends = np.cumsum([len(block) for block in blocks])
    rest = [(0, 0)] * (blocks[0].ndim - 2)
    pairs = zip(blocks, ends, strict=True)
    return jnp.concatenate(
        [jnp.pad(b, [(0, 0), (end - len(b), ends[-1] - end), *rest]) for b, end in pairs]
    )


def _widen(array: Any, t: Times) -> Array:
    """`array`, ready to broadcast over the axes of time."""
    return array.reshape(array.shape + (1,) * t.ndim)


def _ones(t: Times) -> Float[Array, " 1 *t"]:
    return jnp.ones_like(t)[None]


def _term(kernel: Any, harmonics: Any) -> Term:
    variance = one_value(kernel, "variance")
    if isinstance(kernel, Periodic):
        return _periodic(kernel, variance, harmonics)
    if isinstance(kernel, Linear | Polynomial):
        degree = int(getattr(kernel, "degree", 1))
        bias, origin, powers = kernel.bias.sum(), kernel.origin.sum(), range(degree + 1)
        variances = [math.comb(degree, p) * variance**p * bias ** (degree - p) for p in powers]
        return Term(jnp.stack(variances), lambda t: jnp.stack([(t - origin) ** p for p in powers]))
    if isinstance(kernel, Brownian):
        return Term(variance[None], _ones, MarkovChain(1, lambda lag: _ones(lag)[None], _elapsed))
    if isinstance(kernel, Constant):
        return Term(variance[None], _ones)
    order = _ORDERS[type(kernel)]
    rate = math.sqrt(2 * order - 1) / one_value(kernel, "lengthscale")
    return Term(variance[None], _ones, _matern(order, rate))


def _elapsed(start: Times, end: Times) -> StateMatrices:
    return jnp.where(end < 0, jnp.nan, end - jnp.where(start < 0, 0, start))[None, None]


def _matern(order: int, rate: Float[Array, ""]) -> MarkovChain:
    """White noise through `order` equal first-order filters, each of which is one state."""
    states = range(order)

    def scaled(lag: Times) -> Times:
        z = rate * jnp.where(lag < jnp.inf, lag, 0)
        return jnp.where((lag == jnp.inf) | (z > _FORGOTTEN), _FORGOTTEN, z)

    def transition(lag: Times) -> StateMatrices:
        masses, zero = _poisson(scaled(lag), order), jnp.zeros_like(lag)
        return jnp.array([[masses[j - i] if j >= i else zero for j in states] for i in states])

    def noise(start: Times, end: Times) -> StateMatrices:
        # Subtracting from the stationary covariance would lose these to rounding at short lags.
        top, z = 2 * order - 2, 2 * scaled(end - start)
        masses = _poisson(z, top + 1)
        tails = list(itertools.accumulate(masses[:0:-1], initial=_poisson_tail(top, z)))
        size = [
            [math.comb(top - i - j, order - 1 - i) * 2 ** (i + j) for j in states] for i in states
        ]
        return jnp.array([[size[i][j] / size[0][0] * tails[i + j] for j in states] for i in states])

    return MarkovChain(order, transition, noise)


def _poisson(mean: Times, count: int) -> list[Times]:
    """The probabilities of 0, 1, ... `count - 1`."""
    return [jnp.exp(-mean) * mean**k * (1 / math.factorial(k)) for k in range(count)]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _poisson_tail(most: int, mean: Times) -> Times:
    """The probability of more than `most`, with a small relative error even if it is tiny."""
    masses, series = _poisson(mean, most + 2), 1
    for k in range(most + 15, most + 1, -1):
        series = 1 + series * mean * (1 / k)
    return jnp.where(mean < 0.75, masses[-1] * series, 1 - sum(masses[:-1]))


@_poisson_tail.defjvp
def _poisson_tail_jvp(most: int, primals: Any, tangents: Any) -> Any:
    return _poisson_tail(most, *primals), tangents[0] * _poisson(primals[0], most + 1)[-1]


def _periodic(kernel: Periodic, variance: Float[Array, ""], harmonics: int) -> Term:
    """The Fourier series. Its weights are Bessel functions, found from their ratios."""
    sharpness, period = one_value(kernel, "lengthscale") ** -2, one_value(kernel, "period")
    orders = jnp.arange(1, 2 * harmonics + 9, dtype=variance.dtype)

    def ratio(following: Array, order: Array) -> tuple[Array, Array]:
        value = 1 / (2 * order / sharpness + following)
        return value, value

    ratios = jax.lax.scan(ratio, jnp.zeros_like(sharpness), orders, reverse=True)[1]
    weights = 2 * jnp.exp(jnp.cumsum(jnp.log(ratios)))
    kept = jnp.concatenate([jnp.ones(1, weights.dtype), jnp.tile(weights[:harmonics], 2)])

    multiples = np.r_[: harmonics + 1, 1 : harmonics + 1].astype(variance.dtype)
    phases = np.repeat([0.25, 0], [harmonics + 1, harmonics]).astype(variance.dtype)

    def features(t: Times) -> Array:
        """The cosines, from the constant one up, and then the sines."""
        turns = _widen(multiples, t) * (jnp.fmod(t, period) / period)[None]
        return sine(turns + _widen(phases, t))

    return Term(variance * kept / (1 + weights.sum()), features)
