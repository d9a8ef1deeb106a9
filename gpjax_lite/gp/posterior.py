"""A model conditioned on data."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count, read_points, read_std
from gpjax_lite.gp import decomposition
from gpjax_lite.gp.function_samples import Functions, draw_functions
from gpjax_lite.gp.leave_one_out import degrees_of_freedom, leave_one_out
from gpjax_lite.gp.update import read_rows, updated
from gpjax_lite.inference.base import Evidence, observed_kernel
from gpjax_lite.model.distributions import AbstractPrediction, Normal, draw
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.model.means import mean_at
from gpjax_lite.parameters.display import describe
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.tables import Tabular
from gpjax_lite.runtime.trees import cast, is_concrete, select


class Posterior(Tabular):
    """What `GP.condition` returns. The work on the training data is done once, and kept here."""

    model: Any  # the GP
    data: Data
    state: Any  # the method's AbstractState

    @property
    def log_marginal_likelihood(self) -> Float[Array, ""]:
        """The total over the training data, in their units."""
        return _total(self.state.evidence)

    @property
    def jitter(self) -> Float[Array, ""]:
        """The variance added to the diagonal to factorise it: 0 unless that was needed."""
        return self.state.jitter

    def predict_f(self, x: Any, full_cov: bool = False) -> Normal:
        """The latent function at `x`, without noise."""
        x = self._read(x, full_cov)
        return _predict_f(self, x, bool(full_cov))

    def predict_y(self, x: Any, y_std: Any = None, full_cov: bool = False) -> AbstractPrediction:
        """A new observation at each `x`, with all its noise."""
        x = self._read(x, full_cov)
        require_std(self.data, y_std)
        std = None if y_std is None else read_std(y_std, len(x), x.dtype)
        return _predict_y(self, x, std, bool(full_cov))

    def sample(self, key: PRNGKeyArray, x: Any, num_samples: int = 1) -> Float[Array, "samples m"]:
        """Joint draws of the latent function at `x`."""
        x, count = self._read(x, joint=True), read_count(num_samples)
        draws = _sample(self, key, x, count)
        return checked(draws) if is_concrete(draws) and self._is_usable else draws

    def sample_functions(
        self, key: PRNGKeyArray, num_samples: int = 1, *, num_features: int = 2048
    ) -> Functions:
        """Draws of the latent function that can be evaluated and differentiated anywhere."""
        counts = read_count(num_samples), read_count(num_features, "num_features", least=1)
        return draw_functions(*self._parts, key, *counts)

    def update(self, x: Any, y: Any, y_std: Any = None, *, in_place: bool = False) -> "Posterior":
        """The posterior given further rows too, at the same parameter values.

        `Exact` extends its factor in O(n²) a row; other methods condition again. With `in_place`,
        the rows replace NaN rows at the end of the data, so that no shape changes.
        """
        require_std(self.data, y_std)
        new = read_rows(self.data, x, y, y_std)
        if new is None:
            return self
        return Posterior(*updated(*self._parts, new, bool(in_place)))

    def loo(self) -> AbstractPrediction:
        """Each training row's `y`, with all its noise, predicted from the other rows."""
        gaps = not is_concrete(self.data.y) or bool(self.data.missing.any())
        return _loo(self, gaps)

    @property
    def evidence_parts(self) -> decomposition.EvidenceParts:
        """The log marginal likelihood as data fit, complexity, constant and any correction."""
        return decomposition.EvidenceParts.of(self.state.evidence)

    @property
    def weights(self) -> Float[Array, " n"]:
        """α = K⁻¹ (y - mean): how much of each training row's kernel the posterior mean holds."""
        return decomposition.weights(*self._parts)

    def smoother_weights(self, x: Any) -> Float[Array, "m n"]:
        """How much each training target counts in the posterior mean at each `x`."""
        x, n = self._read(x, joint=False), len(self.data.y)
        require_memory(3 * len(x) * n, x.dtype, f"A smoother {len(x), n}", "Pass fewer points.")
        return decomposition.smoother_weights(*self._parts, x)

    @property
    def degrees_of_freedom(self) -> Float[Array, ""]:
        """The effective number of parameters: the trace of the smoother at the training inputs."""
        return degrees_of_freedom(*self._parts)

    def terms(self, x: Any, full_cov: bool = False) -> tuple[Normal, ...]:
        """Each term of a sum kernel at `x`. With the prior mean, they add up to the function."""
        x = self._read(x, full_cov)
        return decomposition.terms(*self._parts, x, bool(full_cov))

    def predict_gradient(self, x: Any) -> Normal:
        """The latent function's gradient: a mean `(m, d)`, and a covariance `(m, d, d)`."""
        x = self._read(x, joint=False)
        decomposition.require_gradient(self.model.kernel)
        return decomposition.gradient(*self._parts, x)

    @property
    def _is_usable(self) -> bool:
        """A dataset of a batch that failed predicts NaN, and raises nothing."""
        return bool(np.isfinite(self.state.evidence.log_determinant).all())

    @property
    def _parts(self) -> tuple[Any, Data, Any]:
        return self.model, self.data, self.state

    def _read(self, x: Any, joint: bool) -> Float[Array, "m d"]:
        points = read_points(x, like=self.data)
        bind(self.model.kernel, points)
        if joint:
            require_joint(points.x)
        return points.x

    def _table(self) -> Any:
        evidence, dated = self.log_marginal_likelihood, bool(self.data.dates)
        return describe("Posterior", self.model, evidence, dated=dated)


def checked(result: Array) -> Array:
    """The result, unless it is concrete and holds NaN."""
    if is_concrete(result) and np.isnan(np.asarray(result)).any():
        raise FloatingPointError(
            "The covariance is not positive semi-definite, or the model returns NaN at these "
            "inputs. Check the parameter values and any kernel or mean of your own, and use "
            "float64 if the data are float32."
        )
    return result


def require_std(data: Data, y_std: Any) -> None:
    if y_std is None and data.y_std is not None:
        raise ValueError(
            "The model was trained with y_std, so new observations need theirs too. "
            "Pass y_std (0 is allowed), or use predict_f for the function without noise."
        )


def require_joint(x: Float[Array, "m d"]) -> None:
    task = f"A joint distribution over {len(x):,} points"
    require_memory(3 * len(x) ** 2, x.dtype, task, "Use fewer points, or sample_functions.")


_total = compiled(Evidence.total)


@compiled
def _predict_f(posterior: Posterior, x: Array, full_cov: bool) -> Normal:
    model = cast(posterior.model, x.dtype)
    if model.likelihood.scores:
        return posterior.state.predict_scores(model, posterior.data, x, full_cov)
    change, spread = posterior.state.predict(model, posterior.data, x, full_cov)
    return Normal.of(mean_at(model.mean, x) + change, spread)


@compiled
def _predict_y(
    posterior: Posterior, x: Array, y_std: Array | None, full_cov: bool
) -> AbstractPrediction:
    model = cast(posterior.model, x.dtype)
    if model.likelihood.latent_count > 1:
        return posterior.state.predict_targets(model, posterior.data, x, y_std, full_cov)
    noise = model.kernel.evaluate_white(x) + (0 if y_std is None else y_std**2)
    posterior = eqx.tree_at(lambda p: p.model.kernel, posterior, observed_kernel(model))
    return model.likelihood.predict(_predict_f(posterior, x, full_cov).with_noise(noise), x)


@compiled
def _loo(posterior: Posterior, gaps: bool) -> AbstractPrediction:
    data = posterior.data
    held_out = leave_one_out(cast(posterior.model, data.y.dtype), data, posterior.state)
    if not (gaps and isinstance(held_out, Normal)):
        return held_out

    def filled() -> Normal:  # For a row that was not observed, "the others" are all the rows.
        std = None if data.y_std is None else jnp.nan_to_num(data.y_std, posinf=0)
        return select(data.observed, held_out, _predict_y(posterior, data.x, std, False))

    return jax.lax.cond(data.observed.all(), lambda: held_out, filled)


@compiled
def _sample(posterior: Posterior, key: PRNGKeyArray, x: Array, count: int) -> Array:
    model = cast(posterior.model, x.dtype)
    if model.likelihood.scores:
        return posterior.state.sample_scores(model, posterior.data, key, x, count)
    latent = _predict_f(posterior, x, True)
    return draw(key, latent.mean, latent.covariance, model.kernel.evaluate_diagonal(x), count)
