"""Fit several models to the same data, and rank them."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Unpack

import equinox as eqx
import numpy as np
import scipy.special
from jaxtyping import Float, Int

from gpjax_lite._typing import Inspected, UserArray
from gpjax_lite.analysis.log_density import holding_inference
from gpjax_lite.fitting.fit import fit
from gpjax_lite.fitting.options import KeyedFitOptions
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.gp import GP, Posterior, condition, read_for
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.model.likelihoods.base import AbstractDiscrete
from gpjax_lite.parameters.module import parameters, short_name
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.tables import Table, Tabular, number

PerModel = Float[np.ndarray, " models"]

_SCORES = ("parameters", "log_marginal_likelihood", "evidence", "loo", "probability")
_PARTS = ("kernel", "mean", "likelihood", "inference", "transform")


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
        return self.fits[0]

    def by_name(self, name: Hashable) -> Fit:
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
    x: UserArray,
    y: UserArray,
    *,
    y_std: UserArray | None = None,
    by: str = "evidence",
    **options: Unpack[KeyedFitOptions],
) -> Comparison:
    """Fit each model, with `fit`'s `options`, and rank them `by` "evidence" or "loo"."""
    if by not in ("evidence", "loo"):
        raise ValueError(f"by is {by!r}. Choose from ['evidence', 'loo'].")
    named = _read_models(models)
    if len({isinstance(gp.likelihood, AbstractDiscrete) for gp in named.values()}) > 1:
        raise ValueError(
            "Some models give probabilities of labels or counts, and others densities, so their "
            "scores cannot be ranked. Compare each kind on its own."
        )
    for gp in named.values():  # A model that cannot serve is refused before any time is spent.
        data = read_for(gp, x, y, y_std)
        if data.missing.all():
            raise ValueError("y has no observed value, so nothing tells the models apart.")
        model = prepare(gp, data)
        if by == "loo":
            eqx.filter_eval_shape(lambda model, data: condition(model, data).loo(), model, data)
    fits = [fit(gp, x, y, y_std=y_std, **options) for gp in named.values()]
    counts = np.array([_count(result.model) for result in fits])
    likelihood = np.array([result.log_marginal_likelihood for result in fits], float)
    evidence = likelihood - counts / 2 * np.log(np.sum(~fits[0].posterior.data.missing))
    loo = np.array([_loo_score(result.posterior) for result in fits])
    order = np.argsort(-(evidence if by == "evidence" else loo), kind="stable")
    scores = counts, likelihood, evidence, loo, scipy.special.softmax(evidence)
    names = list(named)
    return Comparison(
        tuple(names[i] for i in order), tuple(fits[i] for i in order), *(s[order] for s in scores)
    )


def _loo_score(posterior: Posterior) -> float:
    try:
        scores = np.asarray(posterior.loo().log_prob(posterior.data.y), float)
    except (Unsupported, MemoryError):
        return math.nan
    return scores[~posterior.data.missing].sum()


def _count(gp: GP) -> int:
    declared = parameters(holding_inference(gp)).values()
    return sum(np.size(p.value) for p in declared if not p.spec.fixed)


def _read_models(models: Iterable[GP] | Mapping[Hashable, GP]) -> dict[Hashable, GP]:
    if not isinstance(models, Iterable):
        raise TypeError(f"models is a {type(models).__name__}. Pass a list or a dict of models.")
    named, found = isinstance(models, Mapping), {}
    for key, gp in models.items() if isinstance(models, Mapping) else enumerate(models):
        if not isinstance(gp, GP):
            raise TypeError(
                f"models[{key!r}] is a {type(gp).__name__}. Pass models, such as GP(Matern52())."
            )
        found[key] = gp
    if not found:
        raise ValueError("models is empty. Pass some, such as [GP(RBF()), GP(Matern12())].")
    return found if named else dict(zip(_names(list(found.values())), found.values(), strict=True))


def _names(models: list[GP]) -> list[str]:
    """The kernel and whichever other parts differ, with a position if that is not enough."""
    parts = [[short_name(getattr(gp, part)) for gp in models] for part in _PARTS]
    shown = parts[:1] + [texts for texts in parts[1:] if len(set(texts)) > 1]
    names = [", ".join(texts) for texts in zip(*shown, strict=True)]
    return [name if names.count(name) == 1 else f"{name} [{i}]" for i, name in enumerate(names)]
