"""The interface that every inference method fills in."""

import abc
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
from jaxtyping import Array, Bool, PRNGKeyArray

from gpjax_lite.data.dataset import Data
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.state import AbstractState
from gpjax_lite.inference.status import Status
from gpjax_lite.parameters.module import Parametrised
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange

_FEATURE_WORK = 1e10  # An evaluation that takes this many multiplications pays for a first stage.


class AbstractTrainer(eqx.Module):
    """What a method carries from one step of `fit` to the next, such as a warm start."""

    # Whether a step's evidence only approximates the method's own, and so must not be reported.
    is_rough: ClassVar[bool] = False
    renews: ClassVar[bool] = False  # whether it defines `is_stale` and `renewed`

    @abc.abstractmethod
    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        """The evidence for `fit` to differentiate, and the trainer for the next step.

        Args:
            model: The model, with its values in the dtype of the data.
            data: The n training rows.
            profile_mean: Whether to add the best constant to the mean, as `evidence` does.

        Returns:
            An `Evidence`, and a trainer of the same structure and shapes as this one.
        """

    def screen(self, model: Model, data: Data, profile_mean: bool) -> Evidence:
        """An evidence that is good enough to rank starting points.

        `model`, `data` and `profile_mean` are as in `step`, which gives the default.
        """
        return self.step(model, data, profile_mean)[0]

    def is_stale(self, model: Model) -> Bool[Array, ""]:
        """Whether a search that ended at `model` should go on, with the trainer `renewed`."""
        raise NotImplementedError

    def renewed(self, model: Model, data: Data) -> Self:
        """The trainer, with what it holds fixed during a run chosen anew for `model` and `data`."""
        raise NotImplementedError


class Stage(NamedTuple):
    """The first stage of a large fit: its method, and the size of its subsample."""

    method: "AbstractInference"
    rows: int

    @staticmethod
    def for_features(method: "AbstractInference", count: int, data: Data) -> "Stage | None":
        """For a method that takes O(n count²) time."""
        pays = len(data.y) * count**2 > _FEATURE_WORK
        return Stage(method, max(len(data.y) // 8, 32 * count)) if pays else None


class Stateless(AbstractTrainer):
    """Computes the method's evidence afresh at each step."""

    def step(self, model: Model, data: Data, profile_mean: bool) -> tuple[Evidence, Self]:
        return model.inference.evidence(model, data, profile_mean), self


class AbstractInference(Parametrised):
    """A way to compute the evidence and the posterior. Only `condition` is required."""

    # Whether multiplying the kernel and the noise by c acts as `Evidence.total(c)` says, and
    # whether `evidence` honours `profile_mean`. `fit` then solves for both in closed form.
    profiles_scale: ClassVar[bool] = False
    profiles_mean: ClassVar[bool] = False
    accepts_padding: ClassVar[bool] = False  # whether `fit` may add rows, to share compiled code
    accepts_minibatches: ClassVar[bool] = False
    is_shift_invariant: ClassVar[bool] = True  # False if it holds points in the units of x

    @abc.abstractmethod
    def condition(self, model: Model, data: Data) -> AbstractState:
        """Do once all the work that predictions share. Rows whose y is NaN must have no effect.

        Args:
            model: The model, with its values in the dtype of the data.
            data: The n training rows.

        Returns:
            A state, which holds the `evidence` and can `predict`.
        """

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        """The log marginal likelihood alone, or the method's bound on it or estimate of it.

        Args:
            model: The model, with its values in the dtype of the data.
            data: The n training rows.
            profile_mean: Whether to add the best constant to the mean. Only a method that sets
                `profiles_mean` has to honour it.

        Returns:
            An `Evidence`. By default, that of `condition`.
        """
        return self.condition(model, data).evidence

    def resolve(self, model: Model, data: Data) -> "AbstractInference":
        """Refuse what this method cannot serve, and settle what depends on the data.

        It runs before compilation, so the data are concrete unless the caller traces them. By
        default, a method needs independent Gaussian noise.

        Args:
            model: The model that the method is to serve.
            data: The training rows.

        Returns:
            The method, with any choices that depend on the data filled in.

        Raises:
            Unsupported: If the method cannot serve this model.
        """
        model.require_independent_noise()
        return self

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        """The trainer for the first step of a fit.

        Args:
            model: The model at its starting values.
            data: The training rows.
            batch_size: The rows in each step, or None for all.
            key: The key for anything random, such as minibatches.

        Returns:
            By default, a trainer that calls `evidence` afresh at each step.
        """
        return Stateless()

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        """How a fit of `model` should begin, if `data` are so large that a subsample saves time.

        Returns:
            The first stage's method and number of rows, or None for a fit in one stage.
        """
        return None

    def for_default_fit(self) -> Self:
        """The method that a default fit uses, and leaves in its model. It may be more accurate."""
        return self

    def refined(self, status: Status, model: Model, data: Data) -> "AbstractInference | None":
        """A finer method for `model` and `data`, if it would cure `status` at a fair cost.

        Returns:
            The method with which `fit` runs once more, or None to keep the result.
        """
        return None

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter of the method itself, given the data's `scales`."""
        return {}

    def restrict_ranges(self, ranges: dict[str, SearchRange]) -> dict[str, SearchRange]:
        """The `ranges` of the model's parameters, cut to the values that this method can serve."""
        return ranges

    def explain(self, status: Status) -> str:
        """What `status` means for this method, and the remedy. The text continues "The fit ..."."""
        return status.message


def method_of[T: AbstractInference](model: Model, kind: type[T]) -> T:
    """The model's method with its present parameters, for the trainer or state that it made."""
    assert isinstance(model.inference, kind)
    return model.inference
