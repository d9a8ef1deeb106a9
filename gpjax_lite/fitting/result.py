"""The result of a fit."""

from collections.abc import Hashable
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, Inspected, UserArray
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.outputs import OutputData
from gpjax_lite.fitting.options import as_fitted
from gpjax_lite.fitting.search import Outcome
from gpjax_lite.gp.display import describe
from gpjax_lite.gp.gp import GP, Posterior, condition
from gpjax_lite.gp.importance import importance
from gpjax_lite.gp.linearisation import MANY_ROWS
from gpjax_lite.gp.outputs import OutputsPosterior
from gpjax_lite.gp.posterior_base import PREDICTING
from gpjax_lite.gp.prediction_table import check_table, known_noise, summarised, with_predictions
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.outputs import fitted_units
from gpjax_lite.inference.status import Status, as_status, diagnosed, is_converged, is_failed
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.student import Student
from gpjax_lite.runtime.errors import Advice, Advising
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.tables import Table, Tabular
from gpjax_lite.runtime.trees import is_concrete, with_fields

_FEW_COLUMNS = 30  # With more, or with many rows, printing would take too long to find importance.


class Fit(Advising, Tabular):
    """The result of `fit`.

    Attributes:
        model: The model with its fitted values.
        posterior: That model conditioned on the data. After a default fit, it also carries the
            uncertainty of the fitted values.
        code: `status` as an integer array.
        steps: How many steps the winning run took.
        history: The objective, priors included, at that run's start and after each step.
            Under a JAX transform it is padded with NaN to `max_steps + 1`.
        at_bound: For each trained parameter, whether any entry ended on a bound.
        defaulted: The parameters that were unset, if they had default priors.
    """

    _advice: ClassVar[Advice] = PREDICTING | {
        tuple(name for name in vars(Posterior) if name[0] != "_"): "Use its posterior.{name}."
    }

    model: GP
    posterior: Posterior | OutputsPosterior
    code: Int[Array, ""]
    steps: Int[Array, ""]
    history: Float[Array, " steps"]
    at_bound: dict[str, Bool[Array, ""]]
    defaulted: tuple[str, ...] = eqx.field(static=True, default=())

    @property
    def log_marginal_likelihood(self) -> Float[Array, ""]:
        """At the fitted values, without priors; NaN if the fit failed."""
        return _reported(self.code, self.posterior.evidence)

    @property
    def status(self) -> Status | Int[AnyArray, "*batch"]:
        """Why it stopped: a `Status`, or its integer code where there is no single value."""
        return as_status(self.code)

    @property
    def converged(self) -> bool | AnyArray:
        """Whether it reached an optimum, perhaps on a bound, and inference met its tolerances."""
        return is_converged(self.status)

    @property
    def on_bound(self) -> list[str]:
        """The names of the parameters that ended on a bound."""
        return [name for name, flag in self.at_bound.items() if np.any(flag)]

    def predict_f(self, x: UserArray, full_cov: bool = False) -> Normal | Student:
        """The latent function at `x`, without noise, on the scale of any transform.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A distribution with `mean`, `variance` and `std` of shape `(m,)`, or `(m, p)` for
            several outputs. It is that of `posterior.predict_f`.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        return self.posterior.predict_f(x, full_cov)

    def predict_y(
        self, x: UserArray, y_std: UserArray | None = None, full_cov: bool = False
    ) -> AbstractPrediction:
        """A new observation at each `x`, with all its noise.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            y_std: The known noise of the new rows, as a standard deviation in the units of y. It is
                needed if the training rows had any; 0 is allowed.
            full_cov: Whether to give the `(m, m)` covariance too.

        Returns:
            A distribution in the units of y, with `mean`, `variance`, `std`, `interval(level)` and
            `log_prob(y)`. It is that of `posterior.predict_y`.

        Raises:
            ValueError: If the columns do not match, or `y_std` is needed and missing.
        """
        return self.posterior.predict_y(x, y_std, full_cov)

    def predict_table[T](
        self, table: T, level: float = 0.95, y_std: str | float | None = None
    ) -> T:
        """A copy of a table of inputs, with a prediction of a new observation in each row.

        Args:
            table: A data frame of pandas or polars, or an Arrow table, with the input columns.
            level: The probability of the central interval.
            y_std: After a fit with known noise, that of these rows: a column's name, or a number.

        Returns:
            The same kind of table, with its rows, index and columns, and the further columns
            `mean`, `std`, `lower` and `upper`. Each of several outputs has its own, such as
            `mean[pressure]`.

        Raises:
            ValueError: If the columns do not match, or `y_std` is needed and missing.
        """
        given: Inspected = table
        check_table(given, self.posterior.data.schema)
        results = summarised(self.predict_y(given, known_noise(given, y_std)), level)
        return with_predictions(table, results, getattr(self.model.units, "names", None))

    def importance(self) -> dict[Hashable, float]:
        """How much each input matters, by its name or else its position, the greatest first.

        It is the input's total effect: the share of the variance of the posterior mean that
        shuffling that column changes. Interactions count for each input in them, so the shares may
        add up to more than 1. Several outputs are averaged.

        References:
            Jansen (1999), "Analysis of variance designs for model output".
        """
        return importance(self.posterior)

    def sample(
        self, key: PRNGKeyArray, x: UserArray, num_samples: int = 1
    ) -> Float[Array, "samples m"]:
        """Joint draws of the latent function at `x`, from the posterior.

        Args:
            key: A key from `jax.random.key`.
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, m)`, or `(num_samples, m, p)` for several outputs.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        return self.posterior.sample(key, x, num_samples)

    def _table(self) -> Table:
        single = isinstance(self.status, Status)
        on_bound = self.on_bound if single else ()
        dated = bool(self.posterior.data.schema.dates)
        table = describe("Fit", self.model, self.log_marginal_likelihood, on_bound, dated)
        if isinstance(status := self.status, Status):
            table.title.append(f"{self.model.inference.explain(status)} ({self.steps} steps)")
            data = self.posterior.data
            if (
                data.schema.names
                and 1 < data.x.shape[1] <= _FEW_COLUMNS
                and len(data.y) <= MANY_ROWS
            ):
                shares = (f"{name} {share:.0%}" for name, share in self.importance().items())
                table.title.append(f"importance: {', '.join(shares)}")
        return table


@compiled
def _reported(code: Array, evidence: Evidence) -> Array:
    return jnp.where(is_failed(code), np.nan, evidence.total())


def as_fit(gp: GP, outcome: Outcome, data: Data, defaulted: tuple[str, ...]) -> Fit:
    """Condition the outcome of a search for `gp` on its data, and add that diagnosis."""
    history, gp = outcome.history, as_fitted(gp, outcome.model, data.schema)
    if isinstance(data, OutputData):
        gp = with_fields(gp, units=fitted_units(outcome.model, data))
        assert gp.units is not None
        posterior = OutputsPosterior.of(gp, outcome.model, data.in_units(gp.units), outcome.widths)
    else:
        posterior = condition(outcome.model, data, outcome.widths, fitted=True)
    if is_concrete(outcome.steps):
        history = jax.device_put(np.asarray(history)[: int(outcome.steps) + 1])
    code = jax.device_put(diagnosed(outcome.status, posterior.evidence.diagnosis))
    return Fit(
        gp,
        posterior,
        code,
        outcome.steps,
        history,
        outcome.on_bound,
        defaulted,
    )
