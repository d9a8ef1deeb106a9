"""The posterior of several outputs on common inputs."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from gpjax_lite._typing import Inputs, UserArray
from gpjax_lite.data.conversion import array_module, as_numbers
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.outputs import OutputData, Units
from gpjax_lite.data.reading import read_count, read_data, read_key
from gpjax_lite.gp import predictions
from gpjax_lite.gp.display import describe
from gpjax_lite.gp.linearisation import Linearisation, Widths
from gpjax_lite.gp.operations import conditioned_state
from gpjax_lite.gp.posterior_base import AbstractPosterior, verified
from gpjax_lite.gp.prepare import is_shift_invariant, prepare, read_new_std
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.outputs import summed
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.student import Student
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.tables import Table
from gpjax_lite.runtime.trees import assemble, cast, is_concrete, with_fields

if TYPE_CHECKING:  # A model makes this posterior.
    from gpjax_lite.gp.gp import GP

_Conditioned = tuple[AbstractState, Linearisation | None]


class NormalOutputs(Normal):
    """With a column for each output."""

    point_axis: ClassVar[int] = -2


class StudentOutputs(Student):
    """With a column for each output."""

    point_axis: ClassVar[int] = -2


class OutputsPosterior(AbstractPosterior[OutputData]):
    """The posterior for `y` of shape `(n, p)`. The outputs are independent, given their kernel.

    A prediction at m points has a mean of shape `(m, p)`, and any covariance `(p, m, m)`.

    Attributes:
        prepared: The model as its inference method sees it.
        data: The training data.
        model: The `GP` that was conditioned.
        widths: After a default fit, the width of each parameter's prior; otherwise None.
        total: The `Evidence`, summed over the outputs.
        parts: What the method keeps of the data: the arrays that all outputs share, and then the
            others.

    References:
        Gu and Berger (2016), "Parallel partial Gaussian process emulation for computer models with
            massive output".
    """

    prepared: Model
    data: OutputData
    model: "GP"
    widths: Widths | None
    total: Evidence
    # The state and any linearisation: the leaves that all outputs have alike, and then the others.
    parts: tuple[_Conditioned, _Conditioned]

    @staticmethod
    def of(
        gp: "GP", model: Model, data: OutputData, widths: Widths | None = None
    ) -> "OutputsPosterior":
        """Condition `model`, the prepared form of `gp`, on checked `data`. Use `GP.condition`.

        With the prior `widths` of a default fit, it carries the uncertainty of the fitted values.
        """
        return OutputsPosterior(model, data, gp, widths, *_condition(model, data, widths))

    @property
    def evidence(self) -> Evidence:
        return self.total

    def predict_f(self, x: UserArray, full_cov: bool = False) -> Normal | Student:
        """Each output's function at `x`, without noise.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            full_cov: Whether to give the `(p, m, m)` covariances too.

        Returns:
            A distribution whose `mean` and `variance` have shape `(m, p)`, in each output's units.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        return _predict(predictions.predict_f, self, self._read(x, full_cov), bool(full_cov))

    def predict_y(
        self, x: UserArray, y_std: UserArray | None = None, full_cov: bool = False
    ) -> Normal | Student:
        """A new observation of each output at `x`, with all its noise.

        Args:
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            y_std: The standard deviation of known noise: one number, or one per row. It is added to
                every output.
            full_cov: Whether to give the `(p, m, m)` covariances too.

        Returns:
            A distribution whose `mean` and `variance` have shape `(m, p)`, in each output's units.

        Raises:
            ValueError: If the columns do not match, or an input is NaN or infinite.
        """
        rows = self._read(x, full_cov)
        std = read_new_std(self.data, x, y_std, len(rows))
        found = _predict(predictions.predict_y, self, rows, None, bool(full_cov))
        return found if std is None else _with_noise(found, std**2)

    def sample(
        self, key: PRNGKeyArray, x: UserArray, num_samples: int = 1
    ) -> Float[Array, "samples m p"]:
        """Draws of each output's function, joint over the points `x`.

        Args:
            key: A key from `jax.random.key`.
            x: New inputs, of shape `(m,)` or `(m, d)`, or a table with the training columns.
            num_samples: How many draws.

        Returns:
            Shape `(num_samples, m, p)`.
        """
        return _sample(self, read_key(key), self._read(x, joint=True), read_count(num_samples))

    def loo(self) -> Normal | Student:
        """Each training row's outputs, predicted from the other rows."""
        gaps = not is_concrete(self.data) or bool(np.isnan(np.asarray(self.data.outputs)).any())
        return _predict(predictions.leave_one_out, self, gaps)

    def update(self, x: UserArray, y: UserArray) -> "OutputsPosterior":
        """The posterior given further rows too, at the same parameter values.

        Args:
            x: The further inputs, with the training columns.
            y: Their targets, of shape `(rows, p)`.

        Returns:
            A new posterior, conditioned again on all the rows. This one is unchanged.

        Raises:
            ValueError: If the columns of `x` or of `y` do not match the training data.
        """
        old, shifts = self.data, functools.partial(is_shift_invariant, self.model)
        if as_numbers(y, "y").shape[:1] == (0,):
            return self
        new = read_data(x, y, None, old.schema, shifts, several=True)
        if not isinstance(new, OutputData):
            raise ValueError(f"y needs shape (rows, {old.num_outputs}): a column for each output.")
        rows, join = self._read(x, joint=False), array_module(old, new).concatenate
        outputs = join([old.outputs, new.in_units(old.units).outputs.astype(rows.dtype)])
        schema = with_fields(old.schema, levels=new.schema.levels)
        data = OutputData.of(join([old.x, rows]), outputs, schema, None).in_units(old.units)
        return verified(self.of(self.model, prepare(self.model, data), data, self.widths))

    def _each[T](self, function: Callable[..., T], own: PyTree = None) -> T:
        """`function(state, model, data, linearisation, entry of own)` for each output."""
        model = self.prepared.working(self.data)[0]

        def one(column: Data, rest: tuple[_Conditioned, PyTree]) -> T:
            state, fit = eqx.combine(self.parts[0], rest[0])
            return function(state, model, column, fit, rest[1])

        return self.data.each(one, (self.parts[1], own))

    def _table(self) -> Table:
        title = f"Posterior of {self.data.num_outputs:,} outputs"
        dated = bool(self.data.schema.dates)
        return describe(title, self.model, self.log_marginal_likelihood, dated=dated)


@compiled
def _condition(
    model: Model, data: OutputData, widths: Widths | None
) -> tuple[Evidence, tuple[_Conditioned, _Conditioned]]:
    def one(column: Data) -> _Conditioned:
        state, dtype = conditioned_state(model, column), column.y.dtype
        fit = Linearisation.of(state, cast(model, dtype), column, widths or {}, data.num_outputs)
        return state, cast(fit, dtype)

    parts = data.each_apart(one)
    each = data.each(lambda _, own: eqx.combine(parts[0], own)[0].evidence, parts[1])
    return summed(each, data), parts


@compiled
def _predict(
    method: Callable[..., AbstractPrediction], posterior: OutputsPosterior, *args: object
) -> Normal | Student:
    found = posterior._each(lambda *given: method(*given[:-1], *args))
    assert isinstance(found, Normal | Student)
    units = cast(posterior.data.units, found.mean.dtype)
    centre, scale = units.centre[:, None], units.scale[:, None]
    mean, variance = (centre + scale * found.mean).T, (scale**2 * found.variance).T
    joint = None if found.covariance is None else scale[:, None] ** 2 * found.covariance
    if isinstance(found, Student):
        return StudentOutputs(mean, variance, joint, found.df.min())
    return assemble(NormalOutputs, mean=mean, variance=variance, covariance=joint)


def _with_noise[T: Normal | Student](found: T, noise: Float[Array, " m"]) -> T:
    joint = None if found.covariance is None else found.covariance + jnp.diag(noise)[None]
    return with_fields(found, variance=found.variance + noise[:, None], covariance=joint)


@compiled
def _sample(posterior: OutputsPosterior, key: PRNGKeyArray, x: Inputs, count: int) -> Array:
    keys = jax.random.split(key, posterior.data.num_outputs)
    draws = posterior._each(lambda *given: predictions.sample(*given, x, count), keys)
    return draws_in_units(draws, posterior.data.units)


def draws_in_units(draws: Float[Array, "p samples m"], units: Units) -> Float[Array, "samples m p"]:
    units = cast(units, draws.dtype)
    return units.centre[None, None] + units.scale[None, None] * jnp.moveaxis(draws, 0, -1)
