"""Kernels on a line as features whose weights are Gaussian Markov processes.

Matrices here have their two axes first and any axes of time last, so that arithmetic on small
states runs along time.
"""

__lazy_modules__ = ["scipy.optimize", "scipy.special"]

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
import scipy.special
from jaxtyping import Array, Float

from gpjax_lite._typing import Arrays, CheckedArray, Matrix, Scalar
from gpjax_lite.linalg.fast_sine import sine
from gpjax_lite.runtime.tuning import tuning

Times = Float[Array, "*t"]
StateMatrices = Float[Array, "d d *t"]

_FORGOTTEN = 300.0  # time constants, after which a state has decayed to zero
_DROPPED = 1e-6  # the share of a periodic kernel's variance that its series may leave out


class MarkovChain(NamedTuple):
    """A Gaussian Markov process, which is the first entry of its state."""

    size: int
    transition: Callable[[Times], StateMatrices]  # the transition matrix over a lag
    # The covariance of the process noise between two times. From -inf, it is the prior covariance.
    noise: Callable[[Times, Times], StateMatrices]

    def times(self, other: "MarkovChain") -> "MarkovChain":
        """The chain whose kernel is the product of the two."""

        def noise(start: Times, end: Times) -> StateMatrices:
            distant_past = jnp.full_like(end, -jnp.inf)
            own = self.noise(start, end)
            carried = kron(self.noise(distant_past, end) - own, other.noise(start, end))
            return kron(own, other.noise(distant_past, end)) + carried

        def transition(lag: Times) -> StateMatrices:
            return kron(self.transition(lag), other.transition(lag))

        return MarkovChain(self.size * other.size, transition, noise)


class StateSpaceForm(NamedTuple):
    """A kernel on one column, as features with independent weights.

    Each weight is a copy of `chain` times the root of its variance, or else a constant.

    Args:
        variances: The variance of each of the f weights.
        features: From an array of times to the features there, along a new first axis of size f.
        chain: The Markov process that each weight follows, or None for constant weights.
    """

    variances: Float[Array, " f"]
    features: Callable[[Times], Float[Array, " f *t"]]
    chain: MarkovChain | None = None

    @staticmethod
    def stationary(transition: Callable[[Scalar], Matrix], covariance: Matrix) -> "StateSpaceForm":
        """A stationary linear SDE, whose first state is the function.

        Args:
            transition: From a lag of at least 0 to the state's transition matrix, `(d, d)`. For
                the drift matrix F, that is `expm(F * lag)`.
            covariance: The state's stationary covariance, `(d, d)`.

        Returns:
            The form, for a kernel's `state_space` to return.
        """

        def over(lag: Times) -> StateMatrices:
            finite = lag < jnp.inf
            each = jnp.vectorize(transition, signature="()->(d,d)")(jnp.where(finite, lag, 0))
            each = jnp.where(finite[..., None, None], each, 0).astype(lag.dtype)
            return jnp.moveaxis(each, (-2, -1), (0, 1))

        def noise(start: Times, end: Times) -> StateMatrices:
            step, prior = over(end - start), covariance.astype(end.dtype)
            kept = jnp.einsum("ij...,jk,lk...->il...", step, prior, step, precision="highest")
            return over_times(prior, end - start) - kept

        one = jnp.ones((), jnp.float32)  # It takes the precision of whatever it multiplies.
        return StateSpaceForm.scaled(one, MarkovChain(len(covariance), over, noise))

    @staticmethod
    def scaled(variance: Scalar, chain: MarkovChain | None = None) -> "StateSpaceForm":
        """The form of one `chain`, or else of one constant, with this `variance`."""
        return StateSpaceForm(variance[None], constant_feature, chain)

    def times(self, other: "StateSpaceForm") -> "StateSpaceForm":
        """The form of the product of this kernel and `other`."""
        chains = [term.chain for term in (self, other) if term.chain]
        return StateSpaceForm(
            outer(self.variances, other.variances),
            lambda t: outer(self.features(t), other.features(t)),
            functools.reduce(MarkovChain.times, chains) if chains else None,
        )


def outer(a: Float[Array, " p *t"], b: Float[Array, " q *t"]) -> Float[Array, " p*q *t"]:
    product = a[:, None] * b[None]
    return product.reshape(len(a) * len(b), *product.shape[2:])


def kron(a: StateMatrices, b: StateMatrices) -> StateMatrices:
    product = a[:, None, :, None] * b[None, :, None, :]
    return product.reshape(len(a) * len(b), len(a) * len(b), *product.shape[4:])


def over_times(array: CheckedArray, t: Times) -> Array:
    """`array`, ready to broadcast over the axes of time."""
    return array.reshape(array.shape + (1,) * t.ndim)


def constant_feature(t: Times) -> Float[Array, " 1 *t"]:
    return jnp.ones_like(t)[None]


def brownian_chain() -> MarkovChain:
    """Brownian motion from time 0."""

    def elapsed(start: Times, end: Times) -> StateMatrices:
        return jnp.where(end < 0, jnp.nan, end - jnp.where(start < 0, 0, start))[None, None]

    return MarkovChain(1, lambda lag: constant_feature(lag)[None], elapsed)


def matern_chain(order: int, rate: Float[Array, ""]) -> MarkovChain:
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
def _poisson_tail_jvp(most: int, primals: Arrays, tangents: Arrays) -> tuple[Times, Times]:
    return _poisson_tail(most, *primals), tangents[0] * _poisson(primals[0], most + 1)[-1]


def periodic_form(
    lengthscale: Scalar, variance: Scalar, period: Scalar, harmonics: int
) -> StateSpaceForm:
    """The Fourier series. Its weights are Bessel functions, found from their ratios."""
    sharpness = lengthscale**-2
    orders = jnp.arange(1, 2 * harmonics + 9, dtype=variance.dtype)

    def ratio(following: Array, order: Array) -> tuple[Array, Array]:
        value = 1 / (2 * order / sharpness + following)
        return value, value

    ratios = jax.lax.scan(ratio, 0 * sharpness, orders, reverse=True, unroll=tuning().unrolled)[1]
    weights = 2 * jnp.exp(jnp.cumsum(jnp.log(ratios)))
    kept = jnp.concatenate([jnp.ones(1, weights.dtype), jnp.tile(weights[:harmonics], 2)])

    multiples = np.r_[: harmonics + 1, 1 : harmonics + 1].astype(variance.dtype)
    phases = np.repeat([0.25, 0], [harmonics + 1, harmonics]).astype(variance.dtype)

    def features(t: Times) -> Array:
        """The cosines, from the constant one up, and then the sines."""
        turns = over_times(multiples, t) * (jnp.fmod(t, period) / period)[None]
        return sine(turns + over_times(phases, t))

    return StateSpaceForm(variance * kept / (1 + weights.sum()), features)


@functools.cache
def shortest_lengthscale(harmonics: int) -> float:
    """The least lengthscale at which so many harmonics meet the tolerance, with a little room."""

    def excess(lengthscale: float) -> float:
        dropped = scipy.special.ive(np.arange(harmonics + 1, 4 * harmonics + 20), lengthscale**-2)
        return 2 * dropped.sum() - _DROPPED

    return 1.002 * scipy.optimize.brentq(excess, 1 / harmonics, 100)
