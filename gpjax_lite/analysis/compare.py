"""Fit several models to the same data, and rank them."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Unpack

import equinox as eqx
import numpy as np
import scipy.special
from jaxtyping import Float, Int

from gpjax_lite._typing import Inspected
from gpjax_lite.analysis.candidates import count_parameters, read_models
from gpjax_lite.analysis.compare_many import Comparisons, compare_many, holds_datasets
from gpjax_lite.fitting.fit import fit
from gpjax_lite.fitting.options import KeyedFitOptions
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.gp import GP, Posterior, condition, read_for
from gpjax_lite.gp.outputs import OutputsPosterior
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.tables import Table, Tabular, number

PerModel = Float[np.ndarray, " models"]

_SCORES = ("parameters", "log_marginal_likelihood", "evidence", "loo", "probability")


class Comparison(Tabular):
    """The result of `compare`, with the best model first.

    Attributes:
        names: Each model's key, or else its formula.
        fits: Each model's `Fit`.
        parameters: How many hyperparameters each fitted.
        log_marginal_likelihood: At the fitted values.
        evidence: That, less `parameters / 2 * log(rows)`: the Schwarz (BIC) approximation.
        loo: The summed leave-one-out log density of the observations; NaN if the method has none.
        probability: The posterior probability of each model, from equal prior odds.
    """

    names: tuple[Hashable, ...] = eqx.field(static=True)
    fits: tuple[Fit, ...]
    parameters: Int[np.ndarray, " models"]
    log_marginal_likelihood: PerModel
    evidence: PerModel
    loo: PerModel
    probability: PerModel

    @property
    def best(self) -> Fit:
        """The fit of the model that ranks first."""
        return self.fits[0]

    def by_name(self, name: Hashable) -> Fit:
        """The fit of the model with this `name`. One that is not in `names` raises `KeyError`."""
        if name not in self.names:
            raise KeyError(f"No model is named {name!r}. Choose from {list(self.names)}.")
        return self.fits[self.names.index(name)]

    def to_columns(self) -> dict[str, list[Hashable] | np.ndarray]:
        """One row for each model, for `pandas.DataFrame`."""
        return {"model": list(self.names)} | {name: getattr(self, name) for name in _SCORES}

    def _table(self) -> Table:
        columns = self.to_columns()
        rows = zip(*columns.values(), strict=True)
        body = [(str(name), *map(number, scores)) for name, *scores in rows]
        return Table(["Comparison, best first"], [tuple(columns), *body])


def compare(
    models: Iterable[GP] | Mapping[Inspected, GP],
    x: Inspected,
    y: Inspected = None,
    *,
    y_std: Inspected = None,
    by: str = "evidence",
    **options: Unpack[KeyedFitOptions],
) -> Comparison | Comparisons:
    """Fit each model, with `fit`'s `options`, and rank them `by` "evidence" or "loo".

    Given a `Datasets`, or lists or dicts of arrays, it ranks them for each dataset.

    Args:
        models: A list of `GP`s, or a mapping from their names.
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.
        y: Targets, of shape `(n,)`. NaN means not observed.
        y_std: The standard deviation of known noise, in the units of y: one number, or one per row.
        by: "evidence" is the log marginal likelihood less a penalty for each parameter (BIC), and
            "loo" the leave-one-out log density.
        **options: Those of `fit`.

    Returns:
        A `Comparison`, or for many datasets a `Comparisons`. Its `best` predicts.

    Raises:
        ValueError: If `by` is unknown, or the data are invalid or have no observed value.
        Unsupported: If `by="loo"`, and a model's method has no leave-one-out predictions.

    References:
        Schwarz (1978), "Estimating the dimension of a model".
    """
    if by not in ("evidence", "loo"):
        raise ValueError(f"by is {by!r}. Choose from ['evidence', 'loo'].")
    named = read_models(models)
    if holds_datasets(x, y):
        return compare_many(named, x, y, y_std, by, options)
    if y is None:
        raise TypeError("compare needs y, unless x is a Datasets.")
    for gp in named.values():  # A model that cannot serve is refused before any time is spent.
        data = read_for(gp, x, y, y_std)
        if data.missing.all():
            raise ValueError("y has no observed value, so nothing tells the models apart.")
        model = prepare(gp, data)
        if by == "loo":
            eqx.filter_eval_shape(lambda model, data: condition(model, data).loo(), model, data)
    fits = [fit(gp, x, y, y_std=y_std, **options) for gp in named.values()]
    counts = np.array([count_parameters(result.model) for result in fits])
    likelihood = np.array([result.log_marginal_likelihood for result in fits], float)
    evidence = likelihood - counts / 2 * np.log(np.sum(~fits[0].posterior.data.missing))
    loo = np.array([_loo_score(result.posterior) for result in fits])
    order = np.argsort(-(evidence if by == "evidence" else loo), kind="stable")
    scores = counts, likelihood, evidence, loo, scipy.special.softmax(evidence)
    names = list(named)
    return Comparison(
        tuple(names[i] for i in order), tuple(fits[i] for i in order), *(s[order] for s in scores)
    )


def _loo_score(posterior: Posterior | OutputsPosterior) -> float:
    try:
        scores = np.asarray(posterior.loo().log_prob(posterior.data.y), float)
    except (Unsupported, MemoryError):
        return math.nan
    return scores[~posterior.data.missing].sum()
