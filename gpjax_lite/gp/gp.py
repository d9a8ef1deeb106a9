"""The model, and the model conditioned on data."""

from collections.abc import Callable
from typing import ClassVar, Concatenate

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Scalar, UserArray, Vector
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.outputs import OutputData, Units
from gpjax_lite.data.reading import read_count, read_data, read_key, read_points
from gpjax_lite.data.schema import Schema
from gpjax_lite.gp import padded, predictions
from gpjax_lite.gp.display import describe
from gpjax_lite.gp.function_samples import Functions, draw_functions
from gpjax_lite.gp.linearisation import Linearisation, Widths
from gpjax_lite.gp.operations import (
    ask,
    compiled_evidence,
    conditioned_state,
    linearised,
    sample_prior,
    total_with_status,
)
from gpjax_lite.gp.outputs import OutputsPosterior, draws_in_units
from gpjax_lite.gp.posterior_base import AbstractPosterior, verified
from gpjax_lite.gp.prepare import (
    check_parts,
    check_targets,
    checked,
    is_shift_invariant,
    match_parts,
    prepare,
    read_new_std,
    require_joint,
    require_std,
    warn_unless_converged,
)
from gpjax_lite.gp.update import read_rows, updated
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.inference.evidence import Evidence, EvidenceParts
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.model import AbstractModel, Model
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.inference.status import as_status
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.derivatives import require_gradient
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.means import ConstantMean, Mean, as_mean
from gpjax_lite.model.multioutput import without_outputs
from gpjax_lite.model.other_columns import without_column
from gpjax_lite.model.student import Student
from gpjax_lite.model.transforms import AbstractTransform
from gpjax_lite.parameters.population import Population
from gpjax_lite.runtime.errors import Advice, Advising
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.tables import Table, Tabular
from gpjax_lite.runtime.trees import assemble, is_concrete


class GP(Advising, Tabular, AbstractModel):
    """A Gaussian-process model: its parts in one immutable pytree.

    It only holds the parts. They are matched to one another when the model meets data, so swapping
    one with `eqx.tree_at` or `dataclasses.replace` is the same as building the model anew.

    A fit may leave three more things in it: the `schema` of the columns that it then takes, the
    prior that a batch learned for its pooled parameters as `population`, and the `units` of several
    outputs.

    Args:
        kernel: The prior covariance of the function.
        mean: Its prior mean: a mean of this package, or any function of one point.
        likelihood: The distribution of an observation given the function.
        inference: How the posterior is computed, which sets the cost.
        transform: A map such as `Log()`, after which y follows the rest of the model.

    Raises:
        TypeError: If a part is of the wrong kind, such as a number in place of a kernel.

    Examples:
        >>> import gpjax_lite as gpl
        >>> gp = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(1.0))
        >>> band = gp.condition([0.0], [3.0]).predict_f([0.0])
        >>> print(band.mean, band.variance)
        [1.5] [0.5]
    """

    _advice: ClassVar[Advice] = {
        ("fit", "optimize", "predict", "predict_f", "predict_y", "predict_table"): (
            "Call gpjax_lite.fit(gp, x, y), whose result has predict_y."
        )
    }

    kernel: AbstractKernel
    mean: Mean = eqx.field(default_factory=ConstantMean, converter=as_mean)
    likelihood: AbstractLikelihood = eqx.field(default_factory=Gaussian)
    inference: AbstractInference = eqx.field(default_factory=Exact)
    transform: AbstractTransform | None = None
    schema: Schema | None = eqx.field(static=True, default=None, kw_only=True, repr=False)
    population: Population | None = eqx.field(default=None, kw_only=True, repr=False)
    units: Units | None = eqx.field(default=None, kw_only=True, repr=False)

    def __check_init__(self) -> None:
        check_parts(self)

    def log_marginal_likelihood(
        self, x: UserArray, y: UserArray, y_std: UserArray | None = None
    ) -> Scalar:
        """The log probability of the data at the present parameter values: the evidence.

        Args:
            x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
            y: Targets, of shape `(n,)`, or `(n, p)` for several outputs. NaN means not observed.
            y_std: The standard deviation of known noise, in the units of y: one number, or one per
                row.

        Returns:
            One number: the total over the rows, for y in its own units. An approximate method gives
            its bound or estimate.

        Raises:
            ValueError: If shapes or columns do not match, or an input is NaN or infinite.
            MemoryError: If the method cannot hold this many rows. The message names one that can.

        Examples:
            >>> import gpjax_lite as gpl
            >>> gp = gpl.GP(gpl.RBF(1.0, 0.5), gpl.ZeroMean(), gpl.Gaussian(0.5))
            >>> print(f"{gp.log_marginal_likelihood([0.0], [1.0]):.3f}")  # log N(1 | 0, 1)
            -1.419
        """
        data = read_for(self, x, y, y_std, several=True)
        model = prepare(self, data)
        total, status = total_with_status(model, data)
        warn_unless_converged("The log marginal likelihood", model.inference, as_status(status))
        return checked(total)

    def evidence(self, x: UserArray, y: UserArray, y_std: UserArray | None = None) -> Evidence:
        """The log marginal likelihood in parts, with a `status` that can be read under `jit`.

        Args:
            x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
            y: Targets, of shape `(n,)`, or `(n, p)` for several outputs. NaN means not observed.
            y_std: The standard deviation of known noise, in the units of y: one number, or one per
                row.

        Returns:
            An `Evidence`, whose `total()` is `log_marginal_likelihood(x, y, y_std)`.

        Raises:
            ValueError: If shapes or columns do not match, or an input is NaN or infinite.
        """
        data = read_for(self, x, y, y_std, several=True)
        return compiled_evidence(prepare(self, data), data)

    def condition(
        self, x: UserArray, y: UserArray, y_std: UserArray | None = None
    ) -> "Posterior | OutputsPosterior":
        """The posterior given data, at the present parameter values.

        Nothing is fitted: a value that was unset counts as 1, or as 0 in a mean.

        Args:
            x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
            y: Targets, of shape `(n,)`, or `(n, p)` for several outputs. NaN means not observed.
            y_std: The standard deviation of known noise, in the units of y: one number, or one per
                row.

        Returns:
            A `Posterior`, or for several outputs an `OutputsPosterior`.

        Raises:
            ValueError: If shapes or columns do not match, or an input is NaN or infinite.
            MemoryError: If the method cannot hold this many rows. The message names one that can.
            Unsupported: If the inference method cannot serve this kernel or likelihood.

        Examples:
            >>> import gpjax_lite as gpl
            >>> gp = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(1.0))
            >>> band = gp.condition([0.0], [3.0]).predict_y([0.0, 100.0])
            >>> print(band.mean.round(2), band.variance.round(2))
            [1.5 0. ] [1.5 2. ]
        """
        data = read_for(self, x, y, y_std, several=True)
        if isinstance(data, OutputData):
            return verified(OutputsPosterior.of(self, prepare(self, data), data))
        return verified(condition(prepare(self, data), data))

    def sample(
        self, key: PRNGKeyArray, x: UserArray, num_samples: int = 1
    ) -> Float[Array, "samples m"]:
        """Joint draws of the latent function from the prior.

        Args:
            key: A key from `jax.random.key`.
            x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, n)`.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        key = read_key(key)
        points = read_points(x, schema=self.schema, may_shift=lambda: is_shift_invariant(self))
        require_joint(points.x)
        model, count, units = match_parts(self, points), read_count(num_samples), self.units
        if units is None:
            return checked(sample_prior(model, key, points.x, count))
        draws = checked(sample_prior(model, key, points.x, count * len(units.scale)))
        return draws_in_units(draws.reshape(len(units.scale), count, len(points.x)), units)

    def _table(self) -> Table:
        return describe("GP", self)


class Posterior(AbstractPosterior[Data]):
    """What `GP.condition` returns. The work on the training data is done once, and kept here.

    That of a default fit also has a `linearisation`, which adds the uncertainty of the fitted
    parameters to its predictions, draws, `update`, `loo` and `predict_gradient`.

    Attributes:
        prepared: The model as its inference method sees it. `model` gives it as a `GP`.
        data: The training data.
        state: What the method keeps of them, such as a Cholesky factor.
        linearisation: That uncertainty, or None if the parameters are taken for certain.
    """

    prepared: Model
    data: Data
    state: AbstractState
    linearisation: Linearisation | None = None

    @property
    def model(self) -> GP:
        """The model that was conditioned. Its kernels select columns by position."""
        mean, likelihood = without_outputs(self.prepared.mean, self.prepared.likelihood)
        kernel, mean = without_column(self.prepared.kernel, mean, None, 0)
        own = {
            "kernel": kernel,
            "mean": mean,
            "likelihood": likelihood,
            "schema": self.data.schema.for_model(),
        }
        return assemble(GP, **vars(self.prepared) | own, units=None)

    @property
    def evidence(self) -> Evidence:
        return self.state.evidence

    @property
    def jitter(self) -> Scalar:
        """The variance added to the diagonal to factorise it: 0 unless that was needed."""
        return self.state.jitter

    def predict_f(self, x: UserArray, full_cov: bool = False) -> Normal | Student:
        """The latent function at `x`, without noise, on the scale of any transform.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A distribution with `mean`, `variance` and `std` of shape `(m,)`, and `interval(level)`.
            After a default fit with Gaussian noise it is a `Student`, and otherwise a `Normal`.

        Raises:
            ValueError: If shapes or columns do not match, or an input is NaN or infinite.
        """
        x = self._read(x, full_cov)
        return self._predict(predictions.predict_f, bool(full_cov), x)

    def predict_y(
        self, x: UserArray, y_std: UserArray | None = None, full_cov: bool = False
    ) -> AbstractPrediction:
        """A new observation at each `x`, with all its noise.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            y_std: The known noise of the new rows. It is needed if the training rows had any; 0 is
                allowed.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A distribution in the units of y, with `mean`, `variance` and `std` of shape `(m,)`,
            `interval(level)` and `log_prob(y)`.

        Raises:
            ValueError: If the columns do not match, or `y_std` is needed and missing.
        """
        rows = self._read(x, full_cov)
        std = read_new_std(self.data, x, y_std, len(rows))
        return self._predict(predictions.predict_y, bool(full_cov), rows, std)

    def sample(
        self, key: PRNGKeyArray, x: UserArray, num_samples: int = 1
    ) -> Float[Array, "samples m"]:
        """Joint draws of the latent function at `x`.

        Args:
            key: A key from `jax.random.key`.
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, m)`.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        key, x, count = read_key(key), self._read(x, joint=True), read_count(num_samples)
        draws = self._ask(predictions.sample, self.linearisation, key, x, count)
        return checked(draws) if is_concrete(draws) and self._is_usable else draws

    def sample_functions(
        self, key: PRNGKeyArray, num_samples: int = 1, *, num_features: int = 2048
    ) -> Functions:
        """Draws of the latent function that can be evaluated and differentiated anywhere.

        Args:
            key: A key from `jax.random.key`.
            num_samples: How many draws.
            num_features: How many random features stand for the prior.

        Returns:
            A callable pytree `f`, for which `f(x)` has shape `(num_samples, len(x))`.

        Raises:
            Unsupported: If the kernel has no random features, or the likelihood is `Categorical`.

        References:
            Wilson et al. (2020), "Efficiently sampling functions from Gaussian process posteriors".
        """
        counts = read_count(num_samples), read_count(num_features, "num_features", least=1)
        return draw_functions(
            self.prepared, self.data, self.state, self.linearisation, read_key(key), *counts
        )

    def update(
        self, x: UserArray, y: UserArray, y_std: UserArray | None = None, *, in_place: bool = False
    ) -> "Posterior":
        """The posterior given further rows too, at the same parameter values.

        `Exact` extends its factor in O(n²) a row; other methods condition again. With `in_place`,
        the rows replace NaN rows at the end of the data, so that no shape changes.

        Args:
            x: The further inputs, with the training columns.
            y: Their targets.
            y_std: The known noise of the new rows. It is needed if the training rows had any; 0 is
                allowed.
            in_place: Whether to fill unobserved rows rather than add new ones.

        Returns:
            A new posterior. This one is unchanged.

        Raises:
            ValueError: If the columns do not match, or `y_std` is needed and missing.

        Examples:
            >>> import gpjax_lite as gpl
            >>> gp = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(1.0))
            >>> posterior = gp.condition([0.0], [3.0]).update([0.0], [3.0])
            >>> print(posterior.predict_f([0.0]).mean.round(2))
            [2.]
        """
        require_std(self.data, y_std)
        new = read_rows(self.data, x, y, y_std)
        if new is None:
            return self
        check_targets(self.prepared, new)
        model, data, state = updated(self.prepared, self.data, self.state, new, bool(in_place))
        fit = self.linearisation and linearised(state, model, data, self.linearisation)
        return verified(Posterior(model, data, state, fit))

    def loo(self) -> AbstractPrediction:
        """Each training row's `y`, with all its noise, predicted from the other rows.

        Returns:
            A distribution like that of `predict_y`, with one entry for each training row.

        Raises:
            Unsupported: If the inference method has no leave-one-out predictions.

        References:
            Sundararajan and Keerthi (2001), "Predictive approaches for choosing hyperparameters in
                Gaussian processes".
        """
        gaps = not is_concrete(self.data.y) or bool(self.data.missing.any())
        return self._ask(predictions.leave_one_out, self.linearisation, gaps)

    @property
    def evidence_parts(self) -> EvidenceParts:
        """The log marginal likelihood as data fit, complexity, constant and any correction."""
        return EvidenceParts.of(self.state.evidence)

    @property
    def weights(self) -> Vector:
        """α = K⁻¹ (y - mean): the posterior mean is the prior mean plus `kernel(x, X) @ α`."""
        return self._ask(type(self.state).representer_weights)

    def smoother_weights(self, x: UserArray) -> Float[Array, "m n"]:
        """How much each training target counts in the posterior mean at each `x`.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.

        Returns:
            Shape `(m, n)`: the derivative of each posterior mean in each of the n targets.

        Raises:
            Unsupported: If the method, such as `Laplace`, has no such weights.
            MemoryError: If the matrix does not fit in memory.
        """
        x, n = self._read(x, joint=False), len(self.data.y)
        require_memory(3 * len(x) * n, x.dtype, f"A smoother {len(x), n}", "Pass fewer points.")
        return self._ask(type(self.state).smoother_weights, x)

    @property
    def degrees_of_freedom(self) -> Scalar:
        """The effective number of parameters: the trace of the smoother at the training inputs."""
        return self._ask(type(self.state).degrees_of_freedom)

    def terms(self, x: UserArray, full_cov: bool = False) -> tuple[Normal, ...]:
        """Each term of a sum kernel at `x`. With the prior mean, they add up to the function.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A `Normal` for each term, in the order in which they were added.

        Raises:
            Unsupported: If the inference method cannot predict single terms.
        """
        return self._ask(predictions.predict_terms, self._read(x, full_cov), bool(full_cov))

    def predict_gradient(self, x: UserArray) -> Normal:
        """The posterior of the latent function's gradient at each point.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.

        Returns:
            A `Normal` with a mean of shape `(m, d)` and a covariance of shape `(m, d, d)`. The mean
            is in units of the latent function per unit of each column.

        Raises:
            ValueError: If the columns do not match, or the kernel's draws have no derivative.
        """
        x = self._read(x, joint=False)
        require_gradient(self.prepared.kernel)
        return self._ask(predictions.predict_gradients, self.linearisation, x)

    @property
    def _is_usable(self) -> bool:
        """A dataset of a batch that failed predicts NaN, and raises nothing."""
        return bool(np.isfinite(np.asarray(self.state.evidence.log_determinant)).all())

    def _predict[T](self, method: Callable[..., T], joint: bool, x: Inputs, *std: object) -> T:
        """`method`'s prediction. A small default fit makes it at a size that others share."""
        state, model, data, fit = self.state, self.prepared, self.data, self.linearisation
        if fit is None or joint or not padded.can_pad(model, data, state, fit, x, std):
            return self._ask(method, fit, x, *std, joint)
        state, data, fit = padded.kept_for(self, lambda: padded.parts(state, data, fit))
        points = jax.tree.map(padded.padded_points, (x, *std))
        return padded.first_rows(ask(method, state, model, data, fit, *points, joint), len(x))

    def _ask[S: AbstractState, **P, T](
        self, method: Callable[Concatenate[S, Model, Data, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return ask(method, self.state, self.prepared, self.data, *args, **kwargs)

    def _table(self) -> Table:
        dated = bool(self.data.schema.dates)
        return describe("Posterior", self.model, self.log_marginal_likelihood, dated=dated)


def read_for(
    gp: GP, x: UserArray, y: UserArray, y_std: UserArray | None, several: bool = False
) -> Data:
    """Training data, matched to the columns and outputs to which the model was fitted, if any."""
    data = read_data(x, y, y_std, gp.schema, lambda: is_shift_invariant(gp), several)
    if gp.units is None:
        return data
    if not isinstance(data, OutputData):
        raise ValueError(
            f"The model has {len(gp.units.scale)} outputs. Pass a column of y for each."
        )
    return data.in_units(gp.units)


def condition(
    model: Model, data: Data, widths: Widths | None = None, fitted: bool = False
) -> Posterior:
    """The posterior of a prepared model, with no check on the result.

    With the prior `widths` of a default fit, it carries the uncertainty of the fitted values. If it
    was `fitted` just now, it uses the same padded size as its search did.
    """
    seen = padded.padded_data(data) if fitted and padded.can_pad(model, data, widths) else data
    state = conditioned_state(model, seen)
    fit = linearised(state, model, seen, widths) if widths else None
    if len(seen.y) > len(data.y):
        state, fit = padded.resized(state, fit, len(data.y))
    return Posterior(model, data, state, fit)
