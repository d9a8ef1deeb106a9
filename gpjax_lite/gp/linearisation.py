"""The uncertainty of fitted parameters, carried into predictions by the delta method.

With the weights α = K⁻¹ (y - mean) held, a small change δ of the parameters moves the posterior
mean `m(x) + k(x, X) α` by `v(x) δ`. So the model is treated as a GP plus those basis functions,
with a Gaussian prior on δ. That is universal kriging: a prediction gains the variance
`g H⁻¹ gᵀ`, with `g(x) = v(x) - k(x, X) K⁻¹ V` and `H = Vᵀ K⁻¹ V` plus the prior's precision. For
the mean's parameters it is exact. For the kernel's, H is the average information matrix. It takes
one solve with a few columns, and no further factorisation.

What is left is the uncertainty of the predictive variance itself, which gives Student-t tails.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float

from gpjax_lite._typing import Inputs, Matrix, Number, Scalar, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.informative import informative
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.regression_view import RegressionView
from gpjax_lite.inference.smoothers import AbstractSmoother
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.linalg.cholesky import add_diagonal, cholesky, invert_lower
from gpjax_lite.linalg.products import matmul, outer_sum
from gpjax_lite.model.means import mean_at
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.trees import cast, with_fields

Widths = dict[str, Array]  # the prior standard deviation of each fitted parameter

# Beyond this many rows, only the mean's parameters get basis functions. Those of the kernel take
# O(n²) time, and add a share of about (parameters / rows) to the variance.
MANY_ROWS = 2000
_MANY_OUTPUTS = 8  # Likewise beyond this many outputs, each of which would take that time.
_FEWEST_DEGREES = 3.0


class Tails(NamedTuple):
    """What turns a Gaussian prediction into a Student-t."""

    inflation: Scalar  # multiplies variances
    df: Scalar

    @staticmethod
    def of(rows: Scalar, mean_count: Scalar, other_count: Scalar) -> "Tails":
        """From the effective numbers of parameters in the mean, and in the kernel and the noise.

        The residuals have lost the mean's degrees of freedom, and about half of the others. Each
        of those also makes the predictive variance less certain, which costs far more of them.
        """
        rows = jnp.maximum(rows, 1)
        left = jnp.maximum(rows - mean_count - other_count / 2, rows / 4)
        df = _FEWEST_DEGREES + jnp.maximum(rows - mean_count, 0) / (1 + 2 * other_count)
        return Tails(rows / left * df / (df - 2), df)

    def given(self, quadratic: Scalar, rows: Scalar) -> "Tails":
        """After more rows, whose Gaussian prediction errors have this squared norm."""
        total = (self.df - 2) * self.inflation + jnp.maximum(quadratic, 0)
        return Tails(total / (self.df - 2 + rows), self.df + rows)


class Linearisation(eqx.Module):
    """The posterior of δ, which is in units of `widths` and has a standard normal prior."""

    widths: Widths
    weights: Vector | None  # α when it was fitted, or None if only the mean is linearised
    smoother: AbstractSmoother  # of V
    solved: Float[Array, "n p"]  # K⁻¹ V
    root: Float[Array, "p p"]  # H⁻¹ = root rootᵀ
    shift: Float[Array, " p"]  # the mean of δ: with Gaussian noise, 0 until an update
    fitted: Float[Array, " p"]  # Vᵀ K⁻¹ (y - mean) when it was fitted
    quadratic: Scalar  # the residuals' squared norm, less what `shift` explains
    count: Scalar  # of observed rows
    tails: Tails | None

    @staticmethod
    def of(
        state: AbstractState, model: Model, data: Data, widths: Widths, outputs: int = 1
    ) -> "Linearisation | None":
        """At the fitted values. None if there is no uncertainty that it could carry.

        `outputs` counts the columns of targets, these among them, to which the kernel was fitted.
        """
        if not widths or model.likelihood.function_shape:
            return None
        has_scale = model.is_gaussian and not all(map(_in_mean, widths))
        sizes = sum(width.size for name, width in widths.items() if not _in_mean(name))
        known = _rows_in_prior(model, widths)
        if len(data.y) > MANY_ROWS or outputs > _MANY_OUTPUTS:
            widths = {name: width for name, width in widths.items() if _in_mean(name)}
        widths = {k: (data.count > 0) * width for k, width in cast(widths, data.y.dtype).items()}
        view = RegressionView.of(state, model, data)
        weights = None if all(map(_in_mean, widths)) else view.weights()
        found = _solve(view, model, widths, weights, None)
        if not has_scale:
            return found
        learned = 1 - (found.root**2).sum(1)  # how far each variance has fallen from 1
        of_mean = _flat({k: jnp.full_like(w, _in_mean(k)) for k, w in widths.items()}, data)
        others = (learned * (1 - of_mean)).sum() if weights is not None else sizes
        if outputs > _MANY_OUTPUTS:  # Its own scale, and a share of the rest.
            others = 1 + sizes / _MANY_OUTPUTS
        rows = informative(data).count + jnp.asarray(known, data.y.dtype)
        tails = Tails.of(rows, (learned * of_mean).sum(), jnp.asarray(others, data.y.dtype))
        # Targets that are all alike show no scale, and keep the one that the fit assumed.
        tails = tails._replace(inflation=jnp.where(data.constant, 1, tails.inflation))
        return with_fields(found, tails=tails)

    def updated(self, state: AbstractState, model: Model, data: Data) -> "Linearisation":
        """For data with further rows. The basis functions stay, so this is plain conditioning."""
        weights = self.weights
        if weights is not None:
            weights = jnp.pad(weights, (0, len(data.y) - len(weights)))
        view = RegressionView.of(state, model, data)
        found = _solve(view, model, self.widths, weights, self.fitted)
        more = found.quadratic - self.quadratic, found.count - self.count
        return with_fields(found, tails=self.tails and self.tails.given(*more))

    def at(
        self, model: Model, data: Data, x: Inputs, observed: bool = False
    ) -> tuple[Vector, Float[Array, "m p"]]:
        """The change in the mean, and a factor of the further covariance, at `x`.

        With `observed`, the function includes any correlated noise.
        """
        seen = with_fields(model, kernel=model.observed_kernel) if observed else model
        basis = _basis(model, data, self.widths, self.weights, x, observed)
        slopes = basis - self.smoother(seen, data, x)
        return matmul(slopes, self.shift), matmul(slopes, self.root)


def _in_mean(name: str) -> bool:
    return name.startswith("mean.")


def _rows_in_prior(model: Model, widths: Widths) -> Number:
    """How many rows would fix the scale as well as a prior that was learned from a batch does."""
    declared = parameters(model)
    names = [name for name in widths if name.endswith(".variance")]
    if not (model.population and names):
        return 0
    # Its fit also integrated the intercept out, which gives a row back.
    return 1 + 2 / jnp.stack([(widths[k] / declared[k].value).max() for k in names]).max() ** 2


def _flat(arrays: Widths, data: Data) -> Vector:
    return ravel_pytree(arrays)[0].astype(data.y.dtype)


def _moved(model: Model, widths: Widths, change: Vector) -> Model:
    declared, changes = parameters(model), ravel_pytree(widths)[1](change)
    return with_values(model, {k: declared[k].value + widths[k] * changes[k] for k in widths})


def _basis(
    model: Model, data: Data, widths: Widths, weights: Vector | None, x: Inputs, observed: bool
) -> Matrix:
    """v(x), by one backward pass for each point, whatever the number of parameters."""

    def mean(change: Vector, point: Array) -> Scalar:
        moved = _moved(model, widths, change)
        value = mean_at(moved.mean, point[None])[0]
        if weights is None:
            return value
        kernel = moved.observed_kernel if observed else moved.kernel
        return value + (data.masked(kernel.evaluate_block(point[None], data.x)[0]) * weights).sum()

    zero = jnp.zeros_like(_flat(widths, data))
    width = len(zero) if weights is None else data.x.size
    rows = jax.vmap(lambda point: jax.grad(mean)(zero, point))
    return map_rows(rows, x, size=rows_at_once(width, least=8))


def _solve(
    view: RegressionView,
    model: Model,
    widths: Widths,
    weights: Vector | None,
    fitted: Vector | None,
) -> Linearisation:
    data = view.data
    basis = _basis(model, data, widths, weights, data.x, observed=True)
    if weights is not None:

        def noise(change: Vector) -> Vector:
            moved = _moved(model, widths, change)
            if model.is_gaussian:
                return moved.noise_variance(data)
            return moved.kernel.evaluate_white(data.x)

        basis += weights[:, None] * jax.jacfwd(noise)(jnp.zeros_like(basis[0]))
    basis = data.masked(basis)
    smoother, solved = view.state.smooth(view.model, data, basis)
    information = matmul(basis.T, solved)
    information = add_diagonal((information + information.T) / 2, 1)
    root = invert_lower(cholesky(information, jnp.diagonal(information))[0]).T
    slope = matmul(view.model.residual(data), solved)
    fitted = slope if fitted is None else fitted
    # The prior's mean is where δ = 0 was the best fit. Its distance enters the quadratic.
    change, covariance = slope - fitted, outer_sum(root)
    shift = matmul(covariance, change + view.skewness(solved, root))
    quadratic = view.state.evidence.quadratic - (change * shift).sum()
    return Linearisation(
        widths, weights, smoother, solved, root, shift, fitted, quadratic, data.count, None
    )
