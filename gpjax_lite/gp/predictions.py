"""A posterior's predictions: its state's, with any uncertainty of the fit, in the units of y."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Point, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.gp.linearisation import Linearisation
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.regression_view import working_targets
from gpjax_lite.inference.solver_state import points_at_once
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.linalg.rounding import negligible
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.derivatives import gradient_rows, observe
from gpjax_lite.model.likelihoods.predictive import Predictive
from gpjax_lite.model.means import mean_at
from gpjax_lite.model.student import Student, draw_scales
from gpjax_lite.model.transforms import Transformed
from gpjax_lite.runtime.chunking import map_rows
from gpjax_lite.runtime.errors import Unsupported

_LEAST_KEPT = 1e-4  # of a row's leave-one-out precision, once the parameters are free
# The mean is linear in its parameters. In the kernel's, a row of high leverage would move its own
# prediction far beyond where the linearisation holds, so its error grows by at most this factor.
_MOST_GROWTH = 6.0


def predict_f(
    state: AbstractState,
    model: Model,
    data: Data,
    fit: Linearisation | None,
    x: Inputs,
    joint: bool,
) -> Normal | Student:
    latent = state.predict_f(model, data, x, joint)
    return latent if fit is None else _with_tails(fit, _widened(latent, *fit.at(model, data, x)))


def predict_y(
    state: AbstractState,
    model: Model,
    data: Data,
    fit: Linearisation | None,
    x: Inputs,
    y_std: Vector | None,
    joint: bool,
) -> AbstractPrediction:
    if joint and model.transform is not None:
        raise Unsupported(
            "With a transform, predict_y has no covariance. Drop full_cov, or use predict_f or "
            "sample, and map the draws back with transform.inverse."
        )
    return _in_units_of_y(model, _observe(state, model, data, fit, x, y_std, joint))


def sample(
    state: AbstractState,
    model: Model,
    data: Data,
    fit: Linearisation | None,
    key: PRNGKeyArray,
    x: Inputs,
    count: int,
) -> Array:
    draws = state.sample(model, data, key, x, count)
    if fit is None:
        return draws
    mean = state.predict_f(model, data, x, False).mean[None]
    change, factor = fit.at(model, data, x)
    normals, scales = draw_parameters(fit, key, count)
    return mean + change[None] + scales * (draws - mean + matmul(normals, factor.T))


def draw_parameters(fit: Linearisation, key: PRNGKeyArray, count: int) -> tuple[Matrix, Matrix]:
    """For each draw: standard normals for `Linearisation.at`'s factor, and an overall scale."""
    keys, dtype = jax.random.split(jax.random.fold_in(key, 2**31 - 1)), fit.root.dtype
    normals = jax.random.normal(keys[0], (count, len(fit.root)), dtype)
    if fit.tails is None:
        return normals, jnp.ones((count, 1), dtype)
    return normals, fit.tails.inflation**0.5 * draw_scales(keys[1], fit.tails.df, count)


def leave_one_out(
    state: AbstractState, model: Model, data: Data, fit: Linearisation | None, gaps: bool
) -> AbstractPrediction:
    """With `gaps` and Gaussian noise, an unobserved row is predicted from all the rows."""
    held_out = state.leave_one_out(model, data)
    if fit is not None:
        held_out = _refitted(held_out, state, model, data, fit)

    def filled() -> AbstractPrediction:
        std = None if data.y_std is None else jnp.nan_to_num(data.y_std, posinf=0)
        others = _observe(state, model, data, fit, data.x, std, False)
        return jax.tree.map(lambda a, b: data.masked(a, b) if a.ndim else a, held_out, others)

    if gaps and model.is_gaussian:
        held_out = jax.lax.cond(data.observed.all(), lambda: held_out, filled)
    return _in_units_of_y(model, held_out)


def predict_terms(
    state: AbstractState, model: Model, data: Data, x: Inputs, full_cov: bool
) -> tuple[Normal, ...]:
    model.require_one_function("terms")
    indices = range(len(model.kernel.split_terms()))
    return tuple(Normal.of(*state.predict_term(model, data, i, x, full_cov)) for i in indices)


def predict_gradients(
    state: AbstractState, model: Model, data: Data, fit: Linearisation | None, x: Inputs
) -> Normal:
    model.require_one_function("predict_gradient")

    def at_point(point: Point) -> Normal:
        change, covariance = state.predict_gradient(model, data, point)
        prior = observe(lambda x: mean_at(model.mean, x), gradient_rows(point), axis=0)
        gradient = Normal.of(prior + change, covariance)
        if fit is None:
            return gradient
        change, factor = jax.jacfwd(lambda point: fit.at(model, data, point[None]))(point)
        gradient = _widened(gradient, change[0], factor[0].T)
        return gradient if fit.tails is None else gradient.scaled(fit.tails.inflation)

    return map_rows(jax.vmap(at_point), x, size=max(points_at_once(data) // x.shape[1], 1))


def _observe(
    state: AbstractState,
    model: Model,
    data: Data,
    fit: Linearisation | None,
    x: Inputs,
    y_std: Vector | None,
    joint: bool,
) -> AbstractPrediction:
    """New observations, on the scale that the likelihood sees."""
    if fit is None:
        return state.predict_y(model, data, x, y_std, joint)
    known = None if fit.tails else y_std  # Known noise is not inflated, so it is added last.
    latent = state.predict_row_latents(model, data, x, known, joint)
    latent = _widened(latent, *fit.at(model, data, x, observed=True))
    if fit.tails is None:
        return model.likelihood.predict(latent, x)
    prediction = _with_tails(fit, model.require_gaussian().predict(latent, x))
    return prediction if y_std is None else prediction.with_noise(y_std**2)


def _widened(latent: Normal, change: Vector, factor: Matrix) -> Normal:
    """The first function, with its mean changed and `factor factorᵀ` added to its covariance."""
    variance = (factor**2).sum(1)
    if latent.mean.ndim == 1:
        joint = None if latent.covariance is None else latent.covariance + outer_sum(factor)
        return Normal(latent.mean + change, latent.variance + variance, joint)
    assert latent.covariance is not None  # between the functions at each point
    mean, covariance = latent.mean.at[:, 0].add(change), latent.covariance.at[:, 0, 0].add(variance)
    return Normal(mean, latent.variance.at[:, 0].add(variance), covariance)


def _with_tails(fit: Linearisation, normal: Normal) -> Normal | Student:
    if fit.tails is None:
        return normal
    return Student.like(normal.scaled(fit.tails.inflation), fit.tails.df)


def _refitted(
    held_out: AbstractPrediction, state: AbstractState, model: Model, data: Data, fit: Linearisation
) -> AbstractPrediction:
    """Leave-one-out predictions, with each row also taken out of the fit of the parameters."""
    leverage = (matmul(fit.solved, fit.root) ** 2).sum(1)

    def without_row(y: Vector, mean: Vector, variance: Vector) -> tuple[Vector, Vector]:
        """The change in the mean, and the new variance, of a Gaussian observation."""
        kept = jnp.maximum(1 - variance * leverage, _LEAST_KEPT)
        error = data.masked(y - mean)
        growth = 1 / kept if fit.weights is None else jnp.minimum(1 / kept, _MOST_GROWTH)
        return error - (error - variance * matmul(fit.solved, fit.shift)) * growth, variance / kept

    if isinstance(held_out, Predictive):
        working, latent = working_targets(state, model, data)[0], held_out.latent
        mean, variance = (v.reshape(len(data.y), -1)[:, 0] for v in (latent.mean, latent.variance))
        total = variance + working.known_noise
        change, wider = without_row(working.y, mean, total)
        more = jnp.sqrt(jnp.maximum(wider - total, 0))[:, None]
        return model.likelihood.predict(_widened(latent, change, more), data.x)
    if not isinstance(held_out, Normal):
        return held_out
    change, variance = without_row(data.y, held_out.mean, held_out.variance)
    if fit.tails is None:
        return Normal(held_out.mean + change, variance)
    # Nor may the row's own error set the scale against which it is judged.
    own = data.masked(data.y - held_out.mean) ** 2 / held_out.variance
    rest = jnp.maximum(1 - own / (fit.quadratic + negligible(own.dtype)), 1 / (data.count + 1))
    inflation = fit.tails.inflation * rest * data.count / jnp.maximum(data.count - 1, 1)
    variance = (variance - data.known_noise) * inflation + data.known_noise
    return Student(held_out.mean + change, variance, None, fit.tails.df)


def _in_units_of_y(model: Model, prediction: AbstractPrediction) -> AbstractPrediction:
    return prediction if model.transform is None else Transformed.of(model.transform, prediction)
