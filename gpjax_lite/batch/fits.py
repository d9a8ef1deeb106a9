"""The results of `fit_many`."""

import collections
import functools
import operator
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from gpjax_lite.batch.datasets import Datasets, position_of
from gpjax_lite.batch.execute import Batch, Item, Items, Job, collect, execute, workers
from gpjax_lite.batch.queries import Query, read_query
from gpjax_lite.batch.schedule import plan
from gpjax_lite.batch.stacking import take
from gpjax_lite.data.reading import read_count
from gpjax_lite.fitting.fit import Fit, as_fit
from gpjax_lite.fitting.search import Outcome
from gpjax_lite.gp.gp import GP, condition, prepare
from gpjax_lite.gp.posterior import require_std
from gpjax_lite.inference.status import Status
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.base import bind, by_position
from gpjax_lite.parameters.display import describe
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.tables import Table, Tabular


class Fits(Tabular):
    """Many fits, in the order of their datasets. Each field of a `Fit` has a leading axis here.

    It keeps parameters and data, and no matrix: each prediction factorises chunk by chunk.
    Results for datasets with fewer points than the longest are padded with NaN.
    """

    model: GP
    data: Datasets
    status: Int[np.ndarray, " datasets"]
    steps: Int[np.ndarray, " datasets"]
    log_marginal_likelihood: Float[np.ndarray, " datasets"]
    history: Float[np.ndarray, "datasets steps"] | None  # if it was asked for
    at_bound: dict[str, Bool[np.ndarray, " datasets"]]

    @property
    def ids(self) -> np.ndarray:
        return self.data.ids

    @property
    def converged(self) -> Bool[np.ndarray, " datasets"]:
        return self.status <= Status.CONSTANT

    def __len__(self) -> int:
        return len(self.data)

    def __iter__(self) -> Iterator[Fit]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, position: int) -> Fit:
        """The fit of one dataset, by position."""
        if not -len(self) <= operator.index(position) < len(self):
            raise IndexError(f"There is no dataset {position} among {len(self)}. Try by_id.")
        i = position % len(self)
        data = self.data.padded(np.array([i]), max(self.data.lengths[i], 1))
        data = jax.tree.map(lambda leaf: leaf[0], data)
        history = np.zeros(0) if self.history is None else self.history[i]
        on_bound = {name: flags[i] for name, flags in self.at_bound.items()}
        gp = jax.device_put(eqx.filter(single := take(self.model, i), eqx.is_array))
        gp = eqx.combine(gp, single)
        fields: Any = self.status[i], self.steps[i], history, on_bound, np.nan
        return as_fit(gp, Outcome(by_position(gp, data.columns), *fields), data)

    def by_id(self, id: Any) -> Fit:
        """The fit of one dataset, by its id."""
        return self[position_of(self.ids, id)]

    def to_columns(self) -> dict[str, np.ndarray]:
        """One row for each dataset, for `pandas.DataFrame`. Network weights are left out."""
        columns = {
            "id": self.ids,
            "status": np.array([status.name for status in Status])[self.status],
            "converged": self.converged,
            "steps": self.steps,
            "log_marginal_likelihood": self.log_marginal_likelihood,
        }
        for name, parameter in parameters(self.model).items():
            for index in () if parameter.spec.weight else np.ndindex(parameter.value.shape[1:]):
                columns[f"{name}{list(index) or ''}"] = parameter.value[:, *index]
        return columns

    def predict_f(self, x: Any, full_cov: bool = False) -> Normal:
        """Each latent function, at common inputs or at each dataset's own."""
        return self._ask(_predict_f, bool(full_cov), read_query(x, None, self.data), full_cov)

    def predict_y(self, x: Any, y_std: Any = None, full_cov: bool = False) -> AbstractPrediction:
        """New observations of each dataset, with all their noise."""
        query = read_query(x, y_std, self.data)
        require_std(self.data.whole, query.points.y_std)
        return self._ask(_predict_y, bool(full_cov), query, full_cov)

    def sample(
        self, key: PRNGKeyArray, x: Any, num_samples: int = 1
    ) -> Float[np.ndarray, "datasets samples m"]:
        """Joint draws of each latent function. Dataset `i` uses `jax.random.fold_in(key, i)`."""
        count = read_count(num_samples)
        draws = self._ask(_sample, (key, count), read_query(x, None, self.data), True, count)
        return np.swapaxes(draws, 1, 2)

    def loo(self) -> AbstractPrediction:
        """The prediction of each training row from the other rows of its dataset."""
        size = int(self.data.lengths.max())
        return self._run(_loo, size, Batch(self.model, self.data), self.data.lengths, size, 0)

    def _ask(self, job: Job, options: Any, query: Query, joint: bool, draws: int = 1) -> Any:
        size, points = query.size, query.points
        bind(take(self.model, 0), points.whole)
        entries = size * (draws + size * joint + min(int(self.data.lengths.max()), 2**20 // 512))
        batch = Batch(self.model, self.data, lambda indices: (*query.at(indices), indices))
        lengths = np.broadcast_to(points.lengths, len(self))
        return self._run(job, options, batch, lengths, size, entries)

    def _run(
        self, job: Job, options: Any, batch: Batch, lengths: np.ndarray, size: int, entries: int
    ) -> Any:
        """A result for `lengths` points of each dataset, and NaN beyond them."""
        schedule, rows = batch.schedule(None, fitted=True), self.data.lengths
        chunks = plan(rows, np.arange(len(self)), schedule, workers(), entries=entries)
        whole = collect(execute(job, options, batch, chunks), len(self))
        lengths = np.where(self.status < Status.BAD_DATA, lengths, 0)
        return jax.tree.map(functools.partial(_blank, lengths=lengths, size=size), whole)

    def _table(self) -> Table:
        table = describe(f"Fits of {len(self):,} datasets", self.model)
        counts = sorted(collections.Counter(self.status.tolist()).items())
        table.title.append(", ".join(f"{n:,} {Status(code).name}" for code, n in counts))
        return table


def _blank(leaf: Any, lengths: np.ndarray, size: int) -> Any:
    """NaN in the padding of an array whose second axis, and any of equal length, are points."""
    if not eqx.is_inexact_array(leaf) or leaf.ndim < 2 or leaf.shape[1] != max(size, 1):
        return leaf
    leaf[np.arange(leaf.shape[1]) >= lengths[:, None]] = np.nan
    return leaf[:, :size]


def _posterior(item: Item) -> Any:
    return condition(prepare(item.gp, item.data), item.data)


def _predict_f(items: Items, full_cov: bool) -> Any:
    return items.map(lambda item: _posterior(item).predict_f(item.own[0], full_cov))


def _predict_y(items: Items, full_cov: bool) -> Any:
    return items.map(lambda item: _posterior(item).predict_y(*item.own[:2], full_cov))


def _sample(items: Items, options: tuple[PRNGKeyArray, int]) -> Any:
    key, count = options

    def draws(item: Item) -> Any:
        own_key = jax.random.fold_in(key, item.own[2])
        return jnp.swapaxes(_posterior(item).sample(own_key, item.own[0], count), 0, 1)

    return items.map(draws)


def _loo(items: Items, size: int) -> Any:
    rows = items.layout.sizes[-1]

    def resize(leaf: Any) -> Any:
        per_row = eqx.is_array(leaf) and leaf.shape[:1] == (rows,)
        return leaf[np.minimum(np.arange(max(size, 1)), rows - 1)] if per_row else leaf

    return items.map(lambda item: jax.tree.map(resize, _posterior(item).loo()))
