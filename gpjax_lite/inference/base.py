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
        """The evidence for `fit` to differentiate, and the trainer for the next step."""

    def screen(self, model: Model, data: Data, profile_mean: bool) -> Evidence:
        """An evidence that is good enough to rank starting points."""
        return self.step(model, data, profile_mean)[0]

    def is_stale(self, model: Model) -> Bool[Array, ""]:
        """Whether a search that ended at this model should go on, with the trainer `renewed`."""
        raise NotImplementedError

    def renewed(self, model: Model, data: Data) -> Self:
        """The trainer, with whatever it holds fixed during a run chosen anew for this model."""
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
        """Do once all the work that predictions share. Rows whose y is NaN must have no effect."""

    def evidence(self, model: Model, data: Data, profile_mean: bool = False) -> Evidence:
        """The evidence alone. With `profile_mean`, at the best constant added to the mean."""
        return self.condition(model, data).evidence

    def resolve(self, model: Model, data: Data) -> "AbstractInference":
        """Refuse what this method cannot serve, and settle what depends on the data.

        It runs before compilation, so the data are concrete unless the caller traces them. By
        default, a method needs independent Gaussian noise.
        """
        model.require_independent_noise()
        return self

    def trainer(
        self, model: Model, data: Data, batch_size: int | None, key: PRNGKeyArray
    ) -> AbstractTrainer:
        """The trainer for the first step of a fit. `batch_size` is None for all the rows."""
        return Stateless()

    def first_stage(self, model: Model, data: Data) -> Stage | None:
        """How a fit should begin, if these data are so large that a subsample saves time."""
        return None

    def for_default_fit(self) -> Self:
        """The method that a default fit uses, and leaves in its model. It may be more accurate."""
        return self

    def refined(self, status: Status, model: Model, data: Data) -> "AbstractInference | None":
        """A finer method with which to fit once more, if it would cure `status` at a fair cost."""
        return None

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """The scale of each parameter of the method itself."""
        return {}

    def restrict_ranges(self, ranges: dict[str, SearchRange]) -> dict[str, SearchRange]:
        """The ranges of the model's parameters, cut to the values that this method can serve."""
        return ranges

    def explain(self, status: Status) -> str:
        """What a status means for this method, and the remedy. The text continues "The fit ..."."""
        return status.message


def method_of[T: AbstractInference](model: Model, kind: type[T]) -> T:
    """The model's method with its present parameters, for the trainer or state that it made."""
    assert isinstance(model.inference, kind)
    return model.inference
