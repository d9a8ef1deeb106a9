"""Acquisition functions: pytrees that score points, where higher is always better."""

import abc
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import CheckedArray, Inputs, Number, Scalar, UserArray, Vector
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.data.reading import read_points, read_std
from gpjax_lite.gp.function_samples import Functions
from gpjax_lite.gp.gp import Posterior
from gpjax_lite.gp.prepare import require_joint, require_std
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast, is_concrete

_TAIL = 4.0  # standard deviations, beyond which the two terms of the improvement nearly cancel
_DEPTH = 32  # terms of the continued fraction that is used there
_SOFTNESS = 1e-3  # of the prior standard deviation


class AbstractAcquisition(eqx.Module):
    """A function that scores candidate points, where higher is better. A subclass writes `score`.

    Args:
        posterior: The posterior from which the scores are computed.
    """

    posterior: Posterior

    @abc.abstractmethod
    def score(self, x: Inputs) -> Vector:
        """The `(m,)` scores of checked inputs `x`, of shape `(m, d)`."""

    def log_gain(self, x: Inputs, level: Scalar) -> Vector:
        """The log of how far the score is above `level`, continued smoothly below it.

        With constraints, this is added to the log probability that a point is feasible.

        Args:
            x: Checked inputs, of shape `(m, d)`.
            level: The score that counts as no gain.

        Returns:
            Shape `(m,)`.
        """
        softness = _SOFTNESS * jnp.sqrt(_prior_variance(self.posterior, x))
        return log_improvement((self.score(x) - level) / softness)

    def __call__(self, x: UserArray) -> Vector:
        """Score some points.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.

        Returns:
            Shape `(m,)`. Higher is better.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        points = read_points(x, like=self.posterior.data)
        bind(self.posterior.prepared.kernel, points)
        return _score(self, points.x)


@compiled
def _score(acquisition: AbstractAcquisition, x: Inputs) -> Vector:
    return acquisition.score(x).astype(x.dtype)


class LogExpectedImprovement(AbstractAcquisition):
    sign: Scalar
    best: Scalar

    def score(self, x: Inputs) -> Vector:
        latent = self.posterior.predict_f(x)
        std = jnp.sqrt(latent.variance + _rounding(self.posterior, x))
        z = self.sign * (latent.mean - self.best) / std
        return jnp.log(std) + log_improvement(z.astype(x.dtype))

    def log_gain(self, x: Inputs, level: Scalar) -> Vector:
        return self.score(x)


class UpperConfidenceBound(AbstractAcquisition):
    sign: Scalar
    deviations: Scalar

    def score(self, x: Inputs) -> Vector:
        latent = self.posterior.predict_f(x)
        return self.sign * latent.mean + self.deviations * latent.std


class Thompson(AbstractAcquisition):
    sign: Scalar
    function: Functions

    def score(self, x: Inputs) -> Vector:
        return self.sign * self.function(x)[0]


class VarianceReduction(AbstractAcquisition):
    reference: Inputs
    y_std: Scalar

    def score(self, x: Inputs) -> Vector:
        model, count = cast(self.posterior.prepared, x.dtype), len(self.reference)

        def reduction(x: Inputs) -> Vector:
            joint = self.posterior.predict_f(jnp.concatenate([self.reference, x]), full_cov=True)
            assert joint.covariance is not None
            noise = (
                model.require_gaussian().noise_variance_at(x)
                + model.kernel.evaluate_white(x)
                + self.y_std**2
            )
            variance = joint.variance[count:] + noise + _rounding(self.posterior, x)
            return (joint.covariance[:count, count:] ** 2).mean(0) / variance

        return map_rows(reduction, x, size=max(count, 128))

    def log_gain(self, x: Inputs, level: Scalar) -> Vector:
        return jnp.log(self.score(x) + _rounding(self.posterior, x))


class Constrained(AbstractAcquisition):
    """The log of a gain times the probability that no constraint is above 0."""

    gain: AbstractAcquisition
    constraints: tuple[Posterior, ...]
    level: Scalar
    weight: Scalar  # of the gain: 0 until a feasible point is known, and then 1

    def score(self, x: Inputs) -> Vector:
        def log_probability(posterior: Posterior) -> Vector:
            latent = posterior.predict_f(x)
            std = jnp.sqrt(latent.variance + _rounding(posterior, x))
            return jax.scipy.special.log_ndtr(-latent.mean / std)

        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.constraints)
        met = eqx.filter_vmap(log_probability)(stacked).sum(0)
        return met + self.weight * self.gain.log_gain(x, self.level)


def log_expected_improvement(
    posterior: Posterior, *, minimize: bool, best: UserArray | None = None
) -> AbstractAcquisition:
    """The log of the expected improvement on `best`, with useful gradients however small that is.

    Args:
        posterior: `fit.posterior`, or what `GP.condition` returns.
        minimize: Whether low values of the function are good.
        best: The value to improve on, on the scale of `predict_f`. By default, the best posterior
            mean at the observed inputs, so that one lucky observation does not set it.

    Returns:
        A function from points `(m, d)` to scores `(m,)`, for `maximize`.

    Raises:
        TypeError: If `posterior` is not a `Posterior`, or `minimize` is not a bool.
        ValueError: If `best` is not one finite number, or the likelihood is `Categorical`.

    References:
        Ament et al. (2023), "Unexpected improvements to expected improvement for Bayesian
            optimization".

    Examples:
        >>> import gpjax_lite as gpl
        >>> gp = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(1.0))
        >>> score = log_expected_improvement(gp.condition([0.0], [3.0]), minimize=False)
        >>> print(score([0.0, 10.0]).round(2))
        [-1.27 -3.53]
    """
    sign = _sign(posterior, minimize)
    best = incumbent(posterior, sign) if best is None else _number(best, "best")
    return LogExpectedImprovement(posterior, sign, best)


def upper_confidence_bound(
    posterior: Posterior, *, minimize: bool, deviations: Number = 2.0
) -> AbstractAcquisition:
    """`mean + deviations * std`. To minimise, it is `-mean + deviations * std`.

    Args:
        posterior: `fit.posterior`, or what `GP.condition` returns.
        minimize: Whether low values of the function are good.
        deviations: How many standard deviations of the latent function to add. More explore more.

    Returns:
        A function from points `(m, d)` to scores `(m,)` on the scale of `predict_f`.

    Raises:
        TypeError: If `posterior` is not a `Posterior`, or `minimize` is not a bool.
        ValueError: If `deviations` is not one finite number, or the likelihood is `Categorical`.

    References:
        Srinivas et al. (2010), "Gaussian process optimization in the bandit setting: no regret and
            experimental design".
    """
    sign = _sign(posterior, minimize)
    return UpperConfidenceBound(posterior, sign, _number(deviations, "deviations"))


def thompson(posterior: Posterior, key: PRNGKeyArray, *, minimize: bool) -> AbstractAcquisition:
    """One function drawn from the posterior, negated to minimise.

    Args:
        posterior: `fit.posterior`, or what `GP.condition` returns.
        key: A key from `jax.random.key`, which decides the draw.
        minimize: Whether low values of the function are good.

    Returns:
        A function from points `(m, d)` to scores `(m,)` on the scale of `predict_f`.

    Raises:
        TypeError: If `posterior` is not a `Posterior`, or `minimize` is not a bool.
        ValueError: If the likelihood is `Categorical`.
        Unsupported: If the kernel has no random features.

    References:
        Thompson (1933), "On the likelihood that one unknown probability exceeds another in view of
            the evidence of two samples".
    """
    return Thompson(posterior, _sign(posterior, minimize), posterior.sample_functions(key, 1))


def variance_reduction(
    posterior: Posterior, reference: UserArray, y_std: UserArray | None = None
) -> AbstractAcquisition:
    """How much one observation would lower the mean posterior variance at `reference` points.

    Args:
        posterior: `fit.posterior`, or what `GP.condition` returns.
        reference: The points at which the variance matters, of shape `(r,)` or `(r, d)`, or a
            table.
        y_std: The standard deviation of that observation's known noise: one number, in the units of
            y. It is needed if the training rows had any.

    Returns:
        A function from points `(m, d)` to reductions `(m,)` in the variance of `predict_f`.

    Raises:
        TypeError: If `posterior` is not a `Posterior`.
        ValueError: If the noise is not independent and Gaussian, or `reference` is empty.

    References:
        Seo et al. (2000), "Gaussian process regression: active data selection and test point
            rejection".
    """
    _check(posterior)
    model = posterior.prepared
    if not model.is_gaussian or model.require_gaussian().kernel is not None:
        raise ValueError(
            "variance_reduction needs independent Gaussian noise. For this model, maximise the "
            "uncertainty itself: lambda x: posterior.predict_f(x).variance."
        )
    require_std(posterior.data, y_std)
    points = read_points(reference, "reference", like=posterior.data)
    if not len(points.x):
        raise ValueError("reference is empty. Pass the points at which the variance matters.")
    bind(posterior.prepared.kernel, points)
    require_joint(points.x)
    std = read_std(0.0 if y_std is None else y_std, 1, points.x.dtype)
    return VarianceReduction(posterior, points.x, std[0])


def log_improvement(z: Vector) -> Vector:
    """log E max(z + ε, 0) = log(φ(z) + z Φ(z)), for a standard normal ε."""
    near, t = jnp.where(z > -_TAIL, z, 0), jnp.where(z > -_TAIL, _TAIL, -z)
    direct = jnp.log(jax.scipy.stats.norm.pdf(near) + near * jax.scipy.special.ndtr(near))
    # Φ(-t) / φ(t) = 1 / (t + c), with c = 1 / (t + 2 / (t + 3 / ...)), so nothing cancels.
    terms = jnp.arange(_DEPTH, 0, -1, dtype=z.dtype)
    c, _ = jax.lax.scan(lambda c, k: (k / (t + c), None), jnp.zeros_like(t), terms)
    tail = -(t**2 + math.log(2 * math.pi)) / 2 + jnp.log(c) - jnp.log(t + c)
    return jnp.where(z > -_TAIL, direct, tail)


@compiled
def incumbent(posterior: Posterior, sign: Scalar) -> Scalar:
    """The best posterior mean at the observed inputs; with none, the prior mean."""
    data = posterior.data
    means = sign * posterior.predict_f(data.x).mean
    return sign * jnp.where(data.observed | (data.count == 0), means, -jnp.inf).max()


def _rounding(posterior: Posterior, x: Inputs) -> Vector:
    """The error with which a posterior variance is computed, which also keeps it above 0."""
    info = jnp.finfo(x.dtype)
    return info.eps * _prior_variance(posterior, x) + info.tiny**0.9


def _prior_variance(posterior: Posterior, x: Inputs) -> Vector:
    return cast(posterior.prepared.kernel, x.dtype).evaluate_diagonal(x)


def _check(posterior: Posterior) -> None:
    if not isinstance(posterior, Posterior):
        raise TypeError(
            f"posterior is a {type(posterior).__name__}. Pass fit.posterior, or gp.condition(x, y)."
        )
    if posterior.data.schema.origins:
        raise ValueError(
            "In 32-bit mode, the points that an acquisition scores cannot resolve x at its offset. "
            "Subtract an offset, such as its first value, or work in float64."
        )
    if posterior.prepared.likelihood.function_shape:
        raise ValueError(
            f"{type(posterior.prepared.likelihood).__name__} has a latent function for each class, "
            "and an acquisition needs one. Pass maximize a function of your own."
        )


def read_direction(minimize: bool) -> float:
    if not isinstance(minimize, bool | np.bool_):
        raise TypeError(f"minimize is {minimize!r}. Pass True, or False to maximise.")
    return -1.0 if minimize else 1.0


def _sign(posterior: Posterior, minimize: bool) -> CheckedArray:
    _check(posterior)
    return np.asarray(read_direction(minimize), posterior.data.y.dtype)


def _number(value: UserArray, name: str) -> CheckedArray:
    value = as_numbers(value, name)
    if value.shape != () or (is_concrete(value) and not np.isfinite(value)):
        raise ValueError(f"{name} is {value}, but must be one finite number.")
    return value * 1.0
