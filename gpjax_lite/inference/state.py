"""What a method keeps of the data, and all that a posterior can ask of it."""

import abc
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, PRNGKeyArray

from gpjax_lite._typing import Covariance, Inputs, Matrix, Point, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.pathwise import PathwiseDraws, draw_prior, move_onto
from gpjax_lite.inference.smoothers import AbstractSmoother, Reconditioned
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.base import map_kernels
from gpjax_lite.model.kernels.derivatives import DerivativeCross, gradient_rows
from gpjax_lite.model.means import mean_at
from gpjax_lite.model.sampling import draw
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import with_fields

Prediction = tuple[Vector, Covariance]  # a change from the prior mean, and its covariance


class AbstractState(eqx.Module):
    """The result of `AbstractInference.condition`. Only `predict` is required.

    Every other method has a default that works from `predict`, or else raises `Unsupported`. Each
    is given the model and the data on which the state was conditioned.
    """

    evidence: eqx.AbstractVar[Evidence]
    jitter: eqx.AbstractVar[Scalar]  # the variance that had to be added to a diagonal

    can_extend: ClassVar[bool] = False  # whether it defines `extend`
    shared_fields: ClassVar[tuple[str, ...]] = ()  # any that do not depend on the targets

    @abc.abstractmethod
    def predict(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Prediction:
        """The posterior mean less the prior mean, and the variances or the covariance.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            x: Checked inputs, of shape `(m, d)`.
            full_cov: Whether to give the `(m, m)` covariance in place of the `(m,)` variances.

        Returns:
            Shape `(m,)`, and shape `(m,)` or `(m, m)`.
        """

    def predict_f(self, model: Model, data: Data, x: Inputs, full_cov: bool) -> Normal:
        """The latent function, with its prior mean.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            x: Checked inputs, of shape `(m, d)`.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A `Normal` over the m points.
        """
        change, covariance = self.predict(model, data, x, full_cov)
        return Normal.of(mean_at(model.mean, x) + change, covariance)

    def predict_row_latents(
        self, model: Model, data: Data, x: Inputs, y_std: Vector | None, full_cov: bool
    ) -> Normal:
        """What the likelihood is given in new rows: the function, plus white and known noise.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            x: Checked inputs, of shape `(m, d)`.
            y_std: The standard deviation of known noise in the new rows, of shape `(m,)`, or None.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A `Normal` over the m rows, which includes any correlated noise.
        """
        noise = model.kernel.evaluate_white(x) + (0 if y_std is None else y_std**2)
        latent = self.predict_f(with_fields(model, kernel=model.observed_kernel), data, x, full_cov)
        return latent.with_noise(noise)

    def predict_y(
        self, model: Model, data: Data, x: Inputs, y_std: Vector | None, full_cov: bool
    ) -> AbstractPrediction:
        """The distribution of new observations, before any transform is undone.

        `model`, `data`, `x`, `y_std` and `full_cov` are as in `predict_row_latents`, whose result
        the likelihood is given.
        """
        return model.likelihood.predict(
            self.predict_row_latents(model, data, x, y_std, full_cov), x
        )

    def sample(self, model: Model, data: Data, key: PRNGKeyArray, x: Inputs, count: int) -> Array:
        """Joint draws of the latent function, with the draws along the first axis.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            key: A key from `jax.random.key`.
            x: Checked inputs, of shape `(m, d)`.
            count: How many draws.

        Returns:
            Shape `(count, m)`.
        """
        latent = self.predict_f(model, data, x, True)
        assert latent.covariance is not None
        # Without noise, rounding can leave covariances that their variances do not allow.
        most = jax.lax.stop_gradient(jnp.outer(latent.std, latent.std))
        prior = model.kernel.evaluate_diagonal(x)
        most += 1e-3 * jax.lax.stop_gradient(jnp.outer(prior**0.5, prior**0.5)) / max(len(x), 1)
        covariance = jnp.clip(latent.covariance, -most, most)
        return draw(key, latent.mean, covariance, prior, count)

    def draw_functions(
        self, model: Model, data: Data, key: PRNGKeyArray, count: int, num_features: int
    ) -> PathwiseDraws:
        """Draws of the whole function, less its prior mean, by pathwise conditioning.

        By default, prior draws are conditioned on posterior draws at `support_points`.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            key: A key from `jax.random.key`.
            count: How many draws.
            num_features: How many random features stand for the prior.

        Returns:
            The prior draws, and the points and weights of the update that conditions them.
        """
        (prior_key, key), support = jax.random.split(key), self.support_points(data)
        prior = draw_prior(model.kernel, data, prior_key, count, num_features)
        task = f"sample_functions with {type(model.inference).__name__} on {len(support):,} points"
        require_memory(4 * len(support) ** 2, support.dtype, task, "Use inference=SVGP(inducing).")
        return move_onto(
            prior, model.kernel, support, self.predict(model, data, support, True), key
        )

    def support_points(self, data: Data) -> Inputs:
        """Points at which the function's values are sufficient for its posterior elsewhere.

        By default they are the observed inputs of `data`.
        """
        return data.masked(data.x, data.x[jnp.argmax(data.observed)][None])

    def leave_one_out(self, model: Model, data: Data) -> AbstractPrediction:
        """Each observed row's target given the others. The other rows may hold anything.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.

        Returns:
            A distribution with one entry for each row.

        Raises:
            Unsupported: Unless a subclass defines it.
        """
        raise unsupported(model, "leave-one-out predictions")

    def representer_weights(self, model: Model, data: Data) -> Vector:
        """`K⁻¹ (y - mean)` for `model` and `data`, of shape `(n,)`.

        By default, it is the gradient in y of half the quadratic form.
        """
        return jax.grad(lambda y: _given(model, data, y).evidence.quadratic / 2)(data.y)

    def smoother_weights(self, model: Model, data: Data, x: Inputs) -> Matrix:
        """The Jacobian in y of the posterior mean at `x`, for `model` and `data`: `(m, n)`."""
        return jax.jacrev(lambda y: _given(model, data, y).predict(model, data, x, False)[0])(
            data.y
        )

    def smooth(self, model: Model, data: Data, targets: Matrix) -> tuple[AbstractSmoother, Matrix]:
        """The posterior means for other columns of targets, and `K⁻¹ targets`.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            targets: Shape `(n, k)`, with a prior mean of zero.

        Returns:
            A function that gives those k means at new inputs, and an array of shape `(n, k)`.
        """
        return Reconditioned.of(self, model, data, targets)

    def degrees_of_freedom(self, model: Model, data: Data) -> Scalar:
        """The trace of `smoother_weights` for `model` at the inputs of `data`.

        Raises:
            Unsupported: Unless a subclass defines it.
        """
        raise unsupported(model, "degrees of freedom")

    def predict_related(
        self, model: Model, other: Model, data: Data, x: Inputs, full_cov: bool
    ) -> Prediction:
        """Predict a process whose covariance, with itself and with f, is `other.kernel`.

        `other` is `model` with that kernel. `data`, `x`, `full_cov` and the result are as in
        `predict`.

        Raises:
            Unsupported: Unless a subclass defines it.
        """
        raise unsupported(model, "terms")

    def predict_term(
        self, model: Model, data: Data, index: int, x: Inputs, full_cov: bool
    ) -> Prediction:
        """Predict the term at position `index` of a sum kernel, by `predict_related`.

        `model`, `data`, `x`, `full_cov` and the result are as in `predict`.
        """
        term = with_fields(model, kernel=model.kernel.split_terms()[index])
        return self.predict_related(model, term, data, x, full_cov)

    def predict_gradient(self, model: Model, data: Data, point: Point) -> Prediction:
        """The function's gradient at one point. By default, autodiff of `predict`.

        Args:
            model: The model that was conditioned.
            data: Its n training rows.
            point: Shape `(d,)`.

        Returns:
            The gradient's mean less that of the prior, `(d,)`, and its covariance, `(d, d)`.
        """

        def between(a: Point, b: Point) -> tuple[Scalar, Scalar]:
            change, covariance = self.predict(model, data, jnp.stack([a, b]), True)
            return covariance[0, 1], change[0]

        covariance, change = jax.jacfwd(jax.jacfwd(between), 1, has_aux=True)(point, point)
        return change, covariance

    def extend(self, model: Model, data: Data, new: Data, start: Int[Array, ""]) -> Self:
        """The state once `new` replaces unobserved rows of `data`, from `start` on.

        `data` may end in unobserved rows that the state has not seen. The evidence must be NaN if
        the result is unusable, and the model is then conditioned again.

        Args:
            model: The model that was conditioned.
            data: The rows before the update.
            new: The rows that are added.
            start: The position in `data` of the first of them.

        Returns:
            A state of the same class.

        Raises:
            Unsupported: Unless a subclass defines it.
        """
        raise unsupported(model, "an update without conditioning again")


class AbstractProjectionState(AbstractState):
    """A state whose `predict` uses the kernel only at `x`, and between `x` and fixed points.

    Another kernel in its place then predicts a related process, such as a term or a derivative.
    """

    def predict_related(
        self, model: Model, other: Model, data: Data, x: Inputs, full_cov: bool
    ) -> Prediction:
        return self.predict(other, data, x, full_cov)

    def predict_gradient(self, model: Model, data: Data, point: Point) -> Prediction:
        return gradient_as_related(self, model, data, point)


def gradient_as_related(state: AbstractState, model: Model, data: Data, point: Point) -> Prediction:
    """The gradient from derivatives of the kernel, which costs d times less than the default."""
    derivatives = map_kernels(lambda kernel: DerivativeCross(kernel, len(point)), model)
    return state.predict_related(model, derivatives, data, gradient_rows(point), True)


def unsupported(model: Model, task: str) -> Unsupported:
    return Unsupported(
        f"{type(model.inference).__name__} cannot give {task}. "
        "Use inference=Exact(), with a Gaussian likelihood."
    )


def _given(model: Model, data: Data, y: Vector) -> AbstractState:
    return model.inference.condition(model, with_fields(data, y=y))
