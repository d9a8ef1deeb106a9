"""A batch in which each dataset has its own choice among several models."""

from collections.abc import Callable, Hashable, Iterable

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Bool, Float, Int, PRNGKeyArray

from gpjax_lite._typing import AnyArray, CheckedArray, UserArray
from gpjax_lite.batch.abstract_fits import AbstractFits
from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.queries import Query
from gpjax_lite.batch.reading import PerDataset
from gpjax_lite.data.conversion import array_module
from gpjax_lite.fitting.result import Fit
from gpjax_lite.inference.status import is_converged
from gpjax_lite.model.distributions import AbstractPrediction, Values
from gpjax_lite.runtime.tables import Table

Choice = Int[np.ndarray, " datasets"]


class Selection(AbstractFits):
    """For each dataset, the fit of its chosen model. It is indexed, and predicts, as `Fits` does.

    Attributes:
        names: Each model's name.
        fits: Each model's fits to all the datasets.
        choice: The position of each dataset's model among them.
    """

    names: tuple[Hashable, ...] = eqx.field(static=True)
    fits: tuple[Fits, ...]
    choice: Choice

    @property
    def datasets(self) -> Datasets:
        return self.fits[0].data

    @property
    def status(self) -> Int[np.ndarray, " datasets"]:
        """Why each dataset's chosen fit stopped, as the integer of a `Status`."""
        return _chosen(self.choice, (fits.status for fits in self.fits))

    @property
    def converged(self) -> Bool[np.ndarray, " datasets"]:
        """For each dataset, whether its chosen fit converged."""
        return is_converged(self.status)

    @property
    def log_marginal_likelihood(self) -> Float[np.ndarray, " datasets"]:
        """That of each dataset's chosen fit, of shape `(datasets,)`."""
        return _chosen(self.choice, (fits.log_marginal_likelihood for fits in self.fits))

    def __getitem__(self, position: int) -> Fit:
        return self.fits[self.choice[self._position(position)]][position]

    def to_columns(self) -> dict[Hashable, np.ndarray]:
        """One row for each dataset, with the name of its model, for `pandas.DataFrame`."""
        return self.id_columns() | {
            "model": np.fromiter(self.names, object)[self.choice],
            "converged": self.converged,
            "log_marginal_likelihood": self.log_marginal_likelihood,
        }

    def predict_f(self, x: PerDataset | Datasets, full_cov: bool = False) -> AbstractPrediction:
        """Each latent function, on the scale of its own model's transform.

        Args:
            x: Inputs common to all datasets, inputs for each, or a `Datasets`, which is matched by
                id.
            full_cov: Whether to give a covariance for each dataset too.

        Returns:
            A distribution whose `mean` and `variance` have shape `(datasets, m)`.
        """
        return self._predict(lambda fits: fits.predict_f(x, full_cov))

    def predict_y(
        self, x: PerDataset | Datasets, y_std: PerDataset | None = None, full_cov: bool = False
    ) -> AbstractPrediction:
        """New observations of each dataset, with all their noise.

        Args:
            x: Inputs common to all datasets, inputs for each, or a `Datasets`, which is matched by
                id.
            y_std: The known noise of the new rows, as a standard deviation in the units of y. It is
                needed if the training rows had any; 0 is allowed.
            full_cov: As in `predict_f`.

        Returns:
            A distribution whose `mean` and `variance` have shape `(datasets, m)`.
        """
        return self._predict(lambda fits: fits.predict_y(x, y_std, full_cov))

    def loo(self) -> AbstractPrediction:
        """The prediction of each training row from the other rows of its dataset."""
        return self._predict(Fits.loo)

    def sample(
        self, key: PRNGKeyArray, x: PerDataset | Datasets, num_samples: int = 1
    ) -> Float[AnyArray, "datasets samples m"]:
        """Joint draws of each latent function.

        Args:
            key: A key from `jax.random.key`.
            x: Inputs common to all datasets, inputs for each, or a `Datasets`, which is matched by
                id.
            num_samples: How many draws.

        Returns:
            Shape `(datasets, num_samples, m)`.
        """
        used, choice = np.unique(self.choice, return_inverse=True)
        return _chosen(choice, (self.fits[i].sample(key, x, num_samples) for i in used))

    def summarise(self, indices: Indices, query: Query, level: float) -> np.ndarray:
        results = np.full((4, len(indices), query.size), np.nan)
        for i in np.unique(self.choice[indices]):
            own = np.flatnonzero(self.choice[indices] == i)
            part = Query(query.points.select(own))
            results[:, own, : part.size] = self.fits[i].summarise(indices[own], part, level)
        return results

    def _predict(self, predict: Callable[[Fits], AbstractPrediction]) -> AbstractPrediction:
        used, choice = np.unique(self.choice, return_inverse=True)
        parts = tuple(predict(self.fits[i]) for i in used)
        if len(set(map(jax.tree.structure, parts))) == 1:
            return jax.tree.map(lambda *leaves: _chosen(choice, leaves), *parts)
        moments = (_chosen(choice, (getattr(p, k) for p in parts)) for k in ("mean", "variance"))
        return Selected(*moments, parts, choice)

    def _table(self) -> Table:
        counts = np.bincount(self.choice, minlength=len(self.names))
        rows = ((str(name), f"{n:,}") for name, n in zip(self.names, counts, strict=True))
        return Table(
            [f"The best of each of {len(self):,} datasets"], [("model", "datasets"), *rows]
        )


class Selected(AbstractPrediction):
    """For each dataset, its entry in one of several predictions of different kinds.

    Attributes:
        mean: Shape `(datasets, m)`.
        variance: Likewise.
        parts: The prediction of each model that was chosen, for all the datasets.
        choice: The position of each dataset's model among those.
    """

    mean: Values
    variance: Values
    parts: tuple[AbstractPrediction, ...]
    choice: Choice

    @property
    def covariance(self) -> Float[AnyArray, "datasets m m"] | None:
        """For each dataset, if `full_cov` was asked for."""
        each = [getattr(part, "covariance", None) for part in self.parts]
        found = [matrices for matrices in each if matrices is not None]
        return _chosen(self.choice, found) if len(found) == len(each) else None

    def quantile(self, probability: UserArray) -> Values:
        return _chosen(self.choice, (part.quantile(probability) for part in self.parts))

    def log_prob(self, y: UserArray) -> Values:
        return _chosen(self.choice, (part.log_prob(y) for part in self.parts))


def _chosen(choice: Choice, options: Iterable[AnyArray]) -> CheckedArray:
    options = list(options)
    return array_module(options, choice).stack(options)[choice, np.arange(len(choice))]
