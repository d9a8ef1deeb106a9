"""The results of `fit_many`."""

import collections
from collections.abc import Callable, Hashable
from typing import NamedTuple, Unpack

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, CheckedArray, Vector
from gpjax_lite.batch.abstract_fits import AbstractFits
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.execute import (
    Batch,
    Item,
    Items,
    collect,
    execute,
    execute_traced,
    planned_workers,
)
from gpjax_lite.batch.queries import Query, read_query
from gpjax_lite.batch.reading import PerDataset
from gpjax_lite.batch.schedule import plan
from gpjax_lite.batch.stacking import as_each, take
from gpjax_lite.data.dataset import Points, repeat_last
from gpjax_lite.data.labels import Labels
from gpjax_lite.data.reading import read_count, read_key
from gpjax_lite.fitting.options import KeyedFitOptions
from gpjax_lite.fitting.result import Fit, as_fit
from gpjax_lite.fitting.search import Outcome
from gpjax_lite.gp.column_labels import column_labels
from gpjax_lite.gp.display import describe
from gpjax_lite.gp.gp import GP, Posterior, condition
from gpjax_lite.gp.linearisation import Widths
from gpjax_lite.gp.prediction_table import summarised
from gpjax_lite.gp.prepare import match_parts, prepare, require_std
from gpjax_lite.inference.status import Status, is_converged, is_failed
from gpjax_lite.model.distributions import AbstractPrediction, Normal, take_points
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.model.student import Student
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.tables import Table
from gpjax_lite.runtime.trees import is_concrete, with_fields


class Fits(AbstractFits):
    """Many fits, in the order of their datasets. Each field of a `Fit` has a leading axis here.

    It keeps parameters and data, and no matrix: each prediction factorises chunk by chunk.
    Results for datasets with fewer points than the longest are padded with NaN.

    Attributes:
        model: The fitted model, whose parameters have a first axis of datasets.
        data: The training data.
        status: Why each fit stopped, as the integer of a `Status`.
        steps: How many steps each winning run took.
        log_marginal_likelihood: For each dataset, at its fitted values.
        history: The objective along each run, `(datasets, steps)`, if `history=True` was passed.
        at_bound: For each trained parameter, whether it ended on a bound in each dataset.
        widths: After a default fit, the width of each parameter's prior, which predictions need to
            include its uncertainty.
        defaulted: The parameters that were unset, if they had default priors.
        objective: The `objective` that `fit_many` was given.
        template: The model that `shared` returns.
    """

    model: GP
    data: Datasets
    status: Int[np.ndarray, " datasets"]
    steps: Int[np.ndarray, " datasets"]
    log_marginal_likelihood: Float[np.ndarray, " datasets"]
    history: Float[np.ndarray, "datasets steps"] | None  # if it was asked for
    at_bound: dict[str, Bool[np.ndarray, " datasets"]]
    # After a default fit: each parameter's prior width, from which predictions get its uncertainty.
    widths: dict[str, Float[np.ndarray, "datasets ..."]] | None = None
    defaulted: tuple[str, ...] = eqx.field(static=True, default=())
    objective: str | None = eqx.field(static=True, default=None)
    template: GP | None = None  # `shared`

    @property
    def datasets(self) -> Datasets:
        return self.data

    @property
    def converged(self) -> Bool[np.ndarray, " datasets"]:
        """For each dataset, whether its fit reached an optimum and inference met its tolerances."""
        return is_converged(self.status)

    def __getitem__(self, position: int) -> Fit:
        """The fit of the dataset at `position`. One out of range raises `IndexError`."""
        i = self._position(position)
        data = self.data.padded(np.array([i]), max(self.data.lengths[i], 1))
        data = jax.tree.map(lambda leaf: leaf[0], data)
        history = np.zeros(0) if self.history is None else self.history[i]
        on_bound = {name: flags[i] for name, flags in self.at_bound.items()}
        gp = jax.device_put(eqx.filter(single := take(self.model, i), eqx.is_array))
        gp = eqx.combine(gp, single)
        fields: tuple[CheckedArray, ...] = self.status[i], self.steps[i], history, on_bound, np.nan
        # A failed dataset's inputs would not pass the checks on values.
        model = match_parts(gp, Points(data.x[:0], data.schema))
        return as_fit(gp, Outcome(model, *fields, self.widths_of(i)), data, self.defaulted)

    @property
    def shared(self) -> GP:
        """The model that was given, with what was shared or pooled fixed, for new datasets."""
        if self.template is None:
            raise ValueError(
                "These fits were saved by a release that did not keep the model that was given. "
                "Fit them again, which is quick from fits.model."
            )
        return self.template

    def update(
        self,
        xs: PerDataset | Datasets,
        ys: PerDataset | None = None,
        *,
        y_std: PerDataset | None = None,
        **options: Unpack[KeyedFitOptions],
    ) -> "Fits":
        """The fits after further rows, which may belong to new ids. Those come last.

        Only the datasets that gained rows are fitted again, starting from their present values.
        Shared values and pooled priors stay as they are.

        Args:
            xs: The further inputs, in any form that `fit_many` takes, or a `Datasets`.
            ys: Their targets, unless `xs` is a `Datasets`.
            y_std: Their known noise, in the units of y.
            **options: Those of `fit_many`.

        Returns:
            A new `Fits`. This one is unchanged.

        Raises:
            ValueError: If the columns do not match, or only the old rows or only the new have known
                noise.
        """
        from gpjax_lite.batch.update import updated  # It runs `fit_many`, which makes a `Fits`.

        return updated(self, xs, ys, y_std, options)

    def select(self, indices: Indices) -> "Fits":
        """A `Fits` of the datasets at `indices`, an integer array of positions, in that order."""
        data = self.data.select(indices)
        names = "status", "steps", "log_marginal_likelihood", "history", "at_bound", "widths"
        fields = jax.tree.map(lambda v: v[indices], {name: getattr(self, name) for name in names})
        return with_fields(
            self, model=as_each(take(self.model, indices), data.ids), data=data, **fields
        )

    def to_columns(self) -> dict[Hashable, np.ndarray]:
        """One row for each dataset, for `pandas.DataFrame`. Network weights are left out."""
        labels = self._column_labels()
        columns = self.id_columns() | {
            "status": np.array([status.name for status in Status])[self.status],
            "converged": self.converged,
            "steps": self.steps,
            "log_marginal_likelihood": self.log_marginal_likelihood,
        }
        for name, parameter in parameters(self.model).items():
            shape, own = parameter.value.shape[1:], labels.get(name)
            for index in () if parameter.spec.weight else np.ndindex(shape):
                entry = f"[{own.values[index]}]" if own and own.fit(shape) else list(index) or ""
                columns[f"{name}{entry}"] = parameter.value[:, *index]
        return columns

    def summarise(self, indices: Indices, query: Query, level: float) -> np.ndarray:
        return summarised(self.select(indices)._ask(_predict_y, False, query, False), level)

    def predict_f(self, x: PerDataset | Datasets, full_cov: bool = False) -> Normal | Student:
        """Each latent function, at common inputs or at each dataset's own.

        Args:
            x: Inputs common to all datasets, inputs for each, or a `Datasets`, which is matched by
                id.
            full_cov: Whether to give a covariance for each dataset too.

        Returns:
            A distribution whose `mean` and `variance` have shape `(datasets, m)`.

        Raises:
            ValueError: If the columns or the number of datasets do not match.
            KeyError: If `x` has an id that was not fitted.
        """
        return self._ask(_predict_f, bool(full_cov), read_query(x, None, self.data), full_cov)

    def predict_y(
        self, x: PerDataset | Datasets, y_std: PerDataset | None = None, full_cov: bool = False
    ) -> AbstractPrediction:
        """New observations of each dataset, with all their noise.

        Args:
            x: Inputs common to all datasets, inputs for each, or a `Datasets`, which is matched by
                id.
            y_std: The known noise of the new rows. It is needed if the training rows had any; 0 is
                allowed.
            full_cov: Whether to give a covariance for each dataset too.

        Returns:
            A distribution whose `mean` and `variance` have shape `(datasets, m)`.

        Raises:
            ValueError: If the columns or the number of datasets do not match, or `y_std` is needed
                and missing.
            KeyError: If `x` has an id that was not fitted.
        """
        query = read_query(x, y_std, self.data)
        require_std(self.data.whole, query.points.y_std)
        return self._ask(_predict_y, bool(full_cov), query, full_cov)

    def sample(
        self, key: PRNGKeyArray, x: PerDataset | Datasets, num_samples: int = 1
    ) -> Float[AnyArray, "datasets samples m"]:
        """Joint draws of each latent function. Dataset `i` uses `jax.random.fold_in(key, i)`.

        Args:
            key: A key from `jax.random.key`.
            x: Inputs common to all datasets, inputs for each, or a `Datasets`, which is matched by
                id.
            num_samples: How many draws.

        Returns:
            Shape `(datasets, num_samples, m)`.
        """
        count = read_count(num_samples)
        query = read_query(x, None, self.data)
        return self._ask(_sample, (read_key(key), count), query, True, count)

    def loo(self) -> AbstractPrediction:
        """The prediction of each training row from the other rows of its dataset."""
        valid = self._valid_points(self.data.lengths)

        def own(indices: Indices) -> _Request:
            return _Request(None, None, valid(indices), indices, self.widths_of(indices))

        return self._run(_loo, None, Batch(self.model, self.data, own), 0)

    def widths_of(self, indices: Indices | int) -> Widths | None:
        """The entries of `widths` for the datasets at `indices`, or for one position."""
        return jax.tree.map(lambda width: width[indices], self.widths)

    def _ask[O, R](
        self, job: Callable[[Items, O], R], options: O, query: Query, joint: bool, draws: int = 1
    ) -> R:
        size, points, valid = query.size, query.points, self._valid_points(query.points.lengths)
        bind(take(self.model, 0), Points(points.x, self.data.schema))
        entries = size * (draws + size * joint + min(int(self.data.lengths.max()), 2**20 // 512))

        def own(indices: Indices) -> _Request:
            return _Request(*query.at(indices), valid(indices), indices, self.widths_of(indices))

        batch = Batch(self.model, self.data, own)
        if is_concrete(options, points):
            return self._run(job, options, batch, entries)
        return execute_traced(job, options, batch)

    def _valid_points(self, lengths: Indices) -> Callable[[Indices], np.ndarray]:
        """For some datasets: which of the padded points are theirs. One that failed has none."""
        counts = np.where(is_failed(self.status), 0, lengths)
        return lambda indices: np.arange(lengths.max())[None] < counts[indices, None]

    def _run[O, R](self, job: Callable[[Items, O], R], options: O, batch: Batch, entries: int) -> R:
        schedule, rows = batch.schedule(None, fitted=True), self.data.lengths
        chunks = plan(rows, np.arange(len(self)), schedule, planned_workers(), entries=entries)
        return collect(execute(job, options, batch, chunks), len(self))

    def _column_labels(self) -> dict[str, Labels]:
        model = match_parts(take(self.model, 0), Points(self.data.x[:0], self.data.schema))
        return column_labels(model, self.data.schema.names)

    def _table(self) -> Table:
        title, dated = f"Fits of {len(self):,} datasets", bool(self.data.schema.dates)
        table = describe(title, self.model, dated=dated, labels=self._column_labels())
        counts = sorted(collections.Counter(self.status.tolist()).items())
        table.title.append(", ".join(f"{n:,} {Status(code).name}" for code, n in counts))
        return table


class _Request(NamedTuple):
    """Where one dataset is asked for a prediction. `x` has at least one row; `loo` has none."""

    x: CheckedArray
    y_std: Vector | None
    valid: Bool[AnyArray, " m"]
    position: Int[AnyArray, ""]
    widths: Widths | None

    def trim[T: AbstractPrediction](self, prediction: T) -> T:
        return prediction.select_points(np.arange(len(self.valid)), self.valid)


def _posterior(item: Item) -> Posterior:
    return condition(prepare(item.gp, item.data), item.data.without_origins(), item.own.widths)


def _predict_f(items: Items, full_cov: bool) -> Normal | Student:
    return items.map(lambda item: item.own.trim(_posterior(item).predict_f(item.own.x, full_cov)))


def _predict_y(items: Items, full_cov: bool) -> AbstractPrediction:
    def predict(item: Item) -> AbstractPrediction:
        return item.own.trim(_posterior(item).predict_y(item.own.x, item.own.y_std, full_cov))

    return items.map(predict)


def _sample(items: Items, options: tuple[PRNGKeyArray, int]) -> Array:
    key, count = options

    def sample(item: Item) -> Array:
        x, _, valid, position, _ = item.own
        draws = _posterior(item).sample(jax.random.fold_in(key, position), x, count)
        return take_points(draws, np.arange(len(valid)), valid, axis=1)

    return items.map(sample)


def _loo(items: Items, _: None) -> AbstractPrediction:
    def predict(item: Item) -> AbstractPrediction:
        index = repeat_last(len(item.data.x), len(item.own.valid))
        return _posterior(item).loo().select_points(index, item.own.valid)

    return items.map(predict)
