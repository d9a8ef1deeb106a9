"""Rank several models for each dataset of a batch."""

from collections.abc import Hashable, Mapping

import equinox as eqx
import numpy as np
import scipy.special
from jaxtyping import Float, Int

from gpjax_lite._typing import Inspected
from gpjax_lite.analysis.candidates import count_parameters
from gpjax_lite.batch.datasets import Datasets
from gpjax_lite.batch.fit_many import fit_many
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.reading import PerDataset
from gpjax_lite.batch.selection import Selection
from gpjax_lite.batch.shared import held_shared
from gpjax_lite.batch.stacking import take
from gpjax_lite.fitting.options import KeyedFitOptions
from gpjax_lite.gp.gp import GP
from gpjax_lite.inference.status import is_failed
from gpjax_lite.runtime.tables import Table, Tabular, number

Scores = Float[np.ndarray, "datasets models"]


class Comparisons(Tabular):
    """The result of `compare` on many datasets. The models stay in the order that they were given.

    Attributes:
        names: Each model's key, or else its formula.
        fits: Each model's `Fits`.
        parameters: How many values each fitted to one dataset. Shared ones do not count.
        evidence: The log marginal likelihood, less `parameters / 2 * log(rows)`.
        loo: The summed leave-one-out log density, if the models were ranked by it.
        probability: The posterior probability of each model for each dataset, from `evidence`.
        rank: Each model's place for each dataset, from 0 for the best. A failed fit comes last.
    """

    names: tuple[Hashable, ...] = eqx.field(static=True)
    fits: tuple[Fits, ...]
    parameters: Int[np.ndarray, " models"]
    evidence: Scores
    loo: Scores | None
    probability: Scores
    rank: Int[np.ndarray, "datasets models"]

    @property
    def ids(self) -> np.ndarray:
        """The id of each dataset, in order."""
        return self.fits[0].ids

    @property
    def log_marginal_likelihood(self) -> Scores:
        """At the fitted values, of shape `(datasets, models)`."""
        return np.column_stack([fits.log_marginal_likelihood for fits in self.fits])

    @property
    def best(self) -> Selection:
        """A batch in which each dataset predicts with its best model."""
        return Selection(self.names, self.fits, self.rank.argmin(1))

    def by_name(self, name: Hashable) -> Fits:
        """The fits of the model with this `name`. One that is not in `names` raises `KeyError`."""
        if name not in self.names:
            raise KeyError(f"No model is named {name!r}. Choose from {list(self.names)}.")
        return self.fits[self.names.index(name)]

    def to_columns(self) -> dict[Hashable, np.ndarray]:
        """One row for each dataset and model, for `pandas.DataFrame`."""
        names = "rank", "log_marginal_likelihood", "evidence", "loo", "probability"
        ids = {k: v.repeat(len(self.names)) for k, v in self.fits[0].id_columns().items()}
        models = {"model": np.tile(np.fromiter(self.names, object), len(self.rank))}
        return ids | models | {k: v.ravel() for k in names if (v := getattr(self, k)) is not None}

    def _table(self) -> Table:
        wins, chances = (self.rank == 0).sum(0), self.probability.mean(0)
        rows = zip(self.names, self.parameters, wins, chances, strict=True)
        body = [(str(name), str(count), f"{n:,}", number(p, 3)) for name, count, n, p in rows]
        header = "model", "parameters", "best for", "mean probability"
        return Table([f"Comparison on {len(self.rank):,} datasets"], [header, *body])


def holds_datasets(x: Inspected, y: Inspected) -> bool:
    """Whether they are a batch. Nested lists spell one array, and a list of arrays does not."""
    is_list = isinstance(y, list | tuple) and len(y) > 0 and getattr(y[0], "shape", ()) != ()
    return isinstance(x, Datasets) or isinstance(y, Mapping) or (is_list and np.size(y[0]) != 1)


def compare_many(
    models: dict[Hashable, GP],
    xs: PerDataset | Datasets,
    ys: PerDataset | None,
    y_std: PerDataset | None,
    by: str,
    options: KeyedFitOptions,
) -> Comparisons:
    fits = tuple(fit_many(gp, xs, ys, y_std=y_std, **options) for gp in models.values())
    data = fits[0].data
    rows = np.diff(np.append(0, np.cumsum(~np.isnan(data.y)))[data.offsets])
    counts = np.array([count_parameters(held_shared(take(f.model, 0))) for f in fits])
    likelihood = np.column_stack([f.log_marginal_likelihood for f in fits])
    evidence = likelihood - np.outer(np.log(np.maximum(rows, 1)), counts / 2)
    loo = np.column_stack([_loo_scores(f) for f in fits]) if by == "loo" else None
    rank = np.argsort(-(evidence if loo is None else loo), axis=1, kind="stable").argsort(1)
    chances = scipy.special.softmax(np.nan_to_num(evidence, nan=np.finfo(float).min), axis=1)
    return Comparisons(tuple(models), fits, counts, evidence, loo, chances, rank)


def _loo_scores(fits: Fits) -> Float[np.ndarray, " datasets"]:
    y = fits.data.padded(np.arange(len(fits)), int(fits.data.lengths.max())).y
    scores = np.where(np.isnan(np.asarray(y)), 0, fits.loo().log_prob(y)).sum(1)
    return np.where(is_failed(fits.status), np.nan, scores)
