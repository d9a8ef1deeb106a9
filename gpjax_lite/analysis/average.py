"""Predictions averaged over samples of the hyperparameters."""

import math
from collections.abc import Callable, Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import UserArray
from gpjax_lite.analysis.log_density import starting_point
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count, read_points
from gpjax_lite.gp.gp import GP, Posterior, condition
from gpjax_lite.gp.prepare import read_new_std, require_joint
from gpjax_lite.inference.model import Model
from gpjax_lite.linalg.rounding import negligible
from gpjax_lite.model.distributions import AbstractPrediction, Normal, Values
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.model.likelihoods.quadrature import invert
from gpjax_lite.parameters.bijectors import Free, unconstrain
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import is_concrete

_POOLED = 2048  # the quantiles that approximate a mixture of components other than Gaussians


class Mixture(AbstractPrediction):
    """An equal mixture of `components`: one prediction with a leading axis for the samples.

    Attributes:
        mean: The mixture's mean at each point.
        variance: Its variance, which includes the spread of the components' means.
        covariance: Its `(n, n)` covariance if the components are joint Gaussians; otherwise None.
        components: The prediction under each sample of the hyperparameters.
    """

    mean: Values
    variance: Values
    covariance: Float[Array, "n n"] | None
    components: AbstractPrediction

    @staticmethod
    def of(components: AbstractPrediction) -> "Mixture":
        """The equal mixture over the first axis of `components`."""
        mean, covariance = components.mean.mean(0), None
        deviations = components.mean - mean[None]
        if isinstance(components, Normal) and components.covariance is not None:
            between = jnp.tensordot(deviations, deviations, (0, 0)) / len(deviations)
            covariance = components.covariance.mean(0) + between
        return Mixture(mean, (components.variance + deviations**2).mean(0), covariance, components)

    def quantile(self, probability: UserArray) -> Values:
        return _quantile(self, jnp.asarray(probability, self.mean.dtype))

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self.components.target_shape[1:]

    def log_prob(self, y: UserArray) -> Values:
        each = eqx.filter_vmap(lambda component: component.log_prob(y))(self.components)
        return jax.nn.logsumexp(each, axis=0) - math.log(len(each))


@compiled
def _quantile(mixture: Mixture, probability: Array) -> Values:
    parts, count = mixture.components, len(mixture.components.mean)
    if isinstance(parts, Normal):

        def at_point(means: Array, stds: Array, centre: Array, scale: Array) -> Array:
            def cdf(value: Array) -> Array:
                return jax.scipy.special.ndtr((value - means) / stds).mean()

            return invert(cdf, probability, centre, scale)

        stds = jnp.maximum(parts.std, negligible(probability.dtype))
        per_point = (a.reshape(count, -1).T for a in (parts.mean, stds))
        ends = jax.vmap(at_point)(*per_point, mixture.mean.ravel(), mixture.std.ravel())
        return ends.reshape(mixture.mean.shape)
    # Each component gives some of its quantiles, at levels that together fill (0, 1) evenly.
    total = count * math.ceil(_POOLED / count)
    levels = (np.arange(total).reshape(-1, count) + 0.5) / total
    levels = np.random.default_rng(0).permuted(levels, axis=1).astype(probability.dtype)
    each = eqx.filter_vmap(lambda part, level: part.quantile(level))
    pooled = jax.lax.map(lambda row: each(parts, row), levels).reshape(total, *mixture.mean.shape)
    return jnp.quantile(pooled, probability, axis=0, method="nearest")


class Averaged(eqx.Module):
    """What `average` returns. It keeps no matrix: each call conditions sample by sample.

    Attributes:
        model: The model as its inference method sees it.
        data: The training data.
        samples: Unconstrained arrays by parameter name, with a first axis of samples.
    """

    model: Model
    data: Data
    samples: Free

    def predict_f(self, x: UserArray, full_cov: bool = False) -> Mixture:
        """The latent function at `x`, without noise.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A `Mixture` over the samples, with `mean`, `variance` and `std` of shape `(m,)`.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        return _predict_f(self, self._read(x, full_cov), bool(full_cov))

    def predict_y(
        self, x: UserArray, y_std: UserArray | None = None, full_cov: bool = False
    ) -> Mixture:
        """A new observation at each `x`, with all its noise.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            y_std: The known noise of the new rows, as a standard deviation in the units of y. It is
                needed if the training rows had any; 0 is allowed.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A `Mixture` over the samples, in the units of y.

        Raises:
            ValueError: If the columns do not match, or `y_std` is needed and missing.
        """
        rows = self._read(x, full_cov)
        std = read_new_std(self.data, x, y_std, len(rows))
        return _predict_y(self, rows, std, bool(full_cov))

    def sample(
        self, key: PRNGKeyArray, x: UserArray, num_samples: int = 1
    ) -> Float[Array, "samples m"]:
        """Joint draws of the latent function, each under hyperparameters chosen at random.

        Args:
            key: A key from `jax.random.key`.
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, m)`.
        """
        x = self._read(x, False)
        require_joint(x)
        return _sample(self, key, x, read_count(num_samples))

    @property
    def _count(self) -> int:
        return len(next(iter(self.samples.values())))

    def _read(self, x: UserArray, joint: bool) -> Float[Array, "m d"]:
        points = read_points(x, like=self.data)
        bind(self.model.kernel, points)
        rows, task = len(points.x), f"Predicting under {self._count:,} samples"
        entries = 3 * self._count * rows * (rows if joint else 1)
        require_memory(entries, points.x.dtype, task, "Use fewer points, or thin the samples.")
        return points.x

    def _each[T](self, function: Callable[..., T], samples: Free, *more: Array) -> T:
        rebuild = unconstrain(self.model)[1]

        def one(free: Free, *rest: Array) -> T:
            return function(condition(rebuild(free), self.data.without_origins()), *rest)

        return jax.lax.map(lambda row: one(*row), (samples, *more))


def average(
    gp: GP,
    samples: Mapping[str, UserArray],
    x: UserArray,
    y: UserArray,
    y_std: UserArray | None = None,
) -> Averaged:
    """The posterior with its hyperparameters integrated out.

    `samples` are positions of `log_density(gp, x, y, y_std)`, stacked along leading axes.

    Args:
        gp: The model that was given to `log_density`.
        samples: Unconstrained arrays by parameter name, as a sampler returns them.
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        y: Targets, of shape `(n,)`. NaN means not observed.
        y_std: The standard deviation of known noise, in the units of y: one number, or one per row.

    Returns:
        An object with `predict_f`, `predict_y` and `sample`, which mix over the samples.

    Raises:
        ValueError: If `gp` has no trained parameter, or `samples` have the wrong names or shapes,
            or are not finite.
    """
    model, data = starting_point(gp, x, y, y_std)
    start = unconstrain(model)[0]
    if not start:
        raise ValueError("gp has no trained parameter to average over. Use gp.condition.")
    if not isinstance(samples, Mapping) or set(samples) != set(start):
        found = sorted(samples) if isinstance(samples, Mapping) else type(samples).__name__
        raise ValueError(f"samples holds {found}. Pass a dict with the keys {sorted(start)}.")
    arrays = {name: jnp.asarray(samples[name], float) for name in start}
    leading = {name: z.shape[: z.ndim - start[name].ndim] for name, z in arrays.items()}
    for name, z in arrays.items():
        axes = leading[name]
        if z.shape != (*axes, *start[name].shape) or {axes} != {*leading.values()} or 0 in axes:
            raise ValueError(
                f"samples[{name!r}] has shape {z.shape}. Pass one or more samples of shape "
                f"{start[name].shape}, and as many for every parameter."
            )
        if is_concrete(z) and not np.isfinite(np.asarray(z)).all():
            raise ValueError(f"samples[{name!r}] is not all finite. Check that the sampler ran.")
    return Averaged(model, data, {n: z.reshape(-1, *start[n].shape) for n, z in arrays.items()})


@compiled
def _predict_f(averaged: Averaged, x: Array, full_cov: bool) -> Mixture:
    return Mixture.of(averaged._each(lambda p: p.predict_f(x, full_cov), averaged.samples))


@compiled
def _predict_y(averaged: Averaged, x: Array, y_std: Array | None, full_cov: bool) -> Mixture:
    return Mixture.of(averaged._each(lambda p: p.predict_y(x, y_std, full_cov), averaged.samples))


@compiled
def _sample(averaged: Averaged, key: PRNGKeyArray, x: Array, count: int) -> Array:
    def one(posterior: Posterior, key: PRNGKeyArray) -> Array:
        return posterior.sample(key, x)[0]

    keys = jax.random.split(key, count + 1)
    chosen = jax.random.randint(keys[0], (count,), 0, averaged._count)
    return averaged._each(one, {n: z[chosen] for n, z in averaged.samples.items()}, keys[1:])
