"""A sampler for Optuna. It needs the `optuna` extra."""

import secrets
import threading
from typing import NamedTuple

import jax
import numpy as np

from gpjax_lite._typing import Inspected
from gpjax_lite.acquisition.suggestion import Exhausted, suggest
from gpjax_lite.gp.gp import GP
from gpjax_lite.model.kernels.stationary import Matern52

try:
    from optuna.distributions import BaseDistribution, CategoricalDistribution
    from optuna.samplers import BaseSampler, RandomSampler
    from optuna.study import Study, StudyDirection
    from optuna.trial import FrozenTrial, TrialState
except ImportError as error:
    raise ImportError('The sampler needs Optuna: pip install "gpjax-lite[optuna]".') from error

_HUGE = 1e100  # A larger value stands for infinity, and its square might overflow.
_ONE_AT_A_TIME = threading.Lock()  # so that each thread of a study sees the others' points


class Sampler(BaseSampler):
    """Chooses each trial's parameters by `acquisition.suggest`.

    Running trials are pending points, and failed or pruned ones are failed runs. Constraints are
    those given to `trial.set_constraint`. A parameter that only some trials have is random.

    Args:
        seed: Makes a study with one worker repeatable.
        gp: The model of the objective, by default `GP(Matern52())`. Its columns have the names of
            the parameters. It sees a parameter with a step as the number of steps.

    Examples:
        >>> import optuna
        >>> study = optuna.create_study(sampler=Sampler(seed=0))
        >>> study.optimize(lambda trial: (trial.suggest_int("n", 0, 9) - 7) ** 2, n_trials=8)
        >>> study.best_params
        {'n': 7}
    """

    def __init__(self, seed: int | None = None, *, gp: GP | None = None):
        self._gp = GP(Matern52()) if gp is None else gp
        self._seed = secrets.randbits(31) if seed is None else seed
        self._random = RandomSampler(seed)
        # Optuna records a parameter only once the objective asks for it.
        self._proposed: dict[tuple[str, int], dict[str, Inspected]] = {}

    def reseed_rng(self) -> None:
        """Reseed the random sampler that serves the parameters which the model does not choose."""
        self._random.reseed_rng()

    def infer_relative_search_space(
        self, study: Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        """The parameters that the model chooses: those that vary and are in every complete trial.

        Args:
            study: The study.
            trial: The trial that is starting. It is not read.

        Returns:
            Each parameter's distribution in the latest complete trial, by name.

        Raises:
            ValueError: If the study has several objectives.
        """
        if len(study.directions) > 1:
            raise ValueError("Sampler takes one objective. Make the others constraints.")
        done = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        latest = done[-1].distributions if done else {}  # A range may change between trials.
        return {
            name: latest[name]
            for name in sorted(latest)
            if _Column(latest[name]).is_searchable and all(name in t.params for t in done)
        }

    def sample_independent(
        self,
        study: Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Inspected:
        """Draw a parameter that the model does not choose.

        Args:
            study: The study.
            trial: The running trial.
            param_name: The parameter's name.
            param_distribution: Its range or choices.

        Returns:
            A value from Optuna's `RandomSampler`.
        """
        return self._random.sample_independent(study, trial, param_name, param_distribution)

    def sample_relative(
        self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Inspected]:
        """Choose a trial's parameters from the results of the others.

        Args:
            study: The study.
            trial: The trial that is starting.
            search_space: What `infer_relative_search_space` returned.

        Returns:
            The values by name. It is empty if the space is, or if every point has been tried.
        """
        if not search_space:
            return {}
        with _ONE_AT_A_TIME:
            try:
                point = self._suggest(study, trial, search_space)
            except Exhausted:  # A study goes on for as many trials as it was asked to.
                return {}
            self._proposed[study.study_name, trial.number] = point
        return point

    def after_trial(
        self, study: Study, trial: FrozenTrial, state: TrialState, values: Inspected
    ) -> None:
        """Forget the point that was proposed for a `trial` of a `study`, once it has ended.

        Its `state` and `values` are not read.
        """
        self._proposed.pop((study.study_name, trial.number), None)

    def _suggest(
        self, study: Study, trial: FrozenTrial, space: dict[str, BaseDistribution]
    ) -> dict[str, Inspected]:
        columns = {name: _Column(kind) for name, kind in space.items()}
        x, pending, finished = [], [], []
        for other in study.get_trials(deepcopy=False):
            params = self._proposed.get((study.study_name, other.number), {}) | other.params
            if other.number == trial.number or not space.keys() <= params.keys():
                continue
            if not all(column.can_encode(params[name]) for name, column in columns.items()):
                continue
            row = {name: column.encoded(params[name]) for name, column in columns.items()}
            if other.state.is_finished():
                x.append(row)
                finished.append(other)
            elif other.state == TrialState.RUNNING:
                pending.append(row)
        y = np.array([t.value if t.state == TrialState.COMPLETE else None for t in finished], float)
        names = sorted({name for t in finished for name in t.constraints})
        measured = np.array([[t.constraints.get(c, np.nan) for c in names] for t in finished])
        y[(abs(y) > _HUGE) | (measured > _HUGE).any(-1)] = np.nan
        point = suggest(
            self._gp,
            x,
            y,
            {name: column.ends[0] for name, column in columns.items()},
            {name: column.ends[1] for name, column in columns.items()},
            minimize=study.direction == StudyDirection.MINIMIZE,
            log=[name for name, column in columns.items() if column.log],
            integer=[name for name, column in columns.items() if column.is_integer],
            categories={name: c.positions for name, c in columns.items() if c.is_category},
            constraints=np.where(abs(measured) > _HUGE, np.nan, measured) if names else None,
            pending=pending,
            key=jax.random.key((self._seed + 1_000_003 * trial.number) % 2**31),
            progress=False,
        )
        return {name: column.decoded(point[name]) for name, column in columns.items()}


class _Column(NamedTuple):
    """One parameter as `suggest` sees it. A category or a multiple of a step is its position."""

    kind: Inspected

    @property
    def is_category(self) -> bool:
        return isinstance(self.kind, CategoricalDistribution)

    @property
    def is_integer(self) -> bool:
        return not self.is_category and self.kind.step is not None

    @property
    def log(self) -> bool:
        return not self.is_category and self.kind.log

    @property
    def ends(self) -> tuple[Inspected, Inspected]:
        if self.is_category:
            return 0, len(self.kind.choices) - 1
        return self.encoded(self.kind.low), self.encoded(self.kind.high)

    @property
    def positions(self) -> list[int]:
        """Those of the categories. Of choices that compare equal, Optuna knows only the first."""
        return sorted({int(self.encoded(choice)) for choice in self.kind.choices})

    @property
    def is_searchable(self) -> bool:
        return not self.kind.single() and max(map(abs, self.ends)) < (
            2**53 if self.is_integer else _HUGE
        )

    def can_encode(self, value: Inspected) -> bool:
        """An enqueued trial may hold any value."""
        return self.is_category or (abs(value) < _HUGE and (value > 0 or not self.log))

    def encoded(self, value: Inspected) -> float:
        if self.is_category:
            return int(self.kind.to_internal_repr(value))
        if self.is_integer and not self.log:
            return round((value - self.kind.low) / self.kind.step)
        return value

    def decoded(self, value: Inspected) -> Inspected:
        if self.is_category:
            return self.kind.choices[value]
        if self.is_integer and not self.log:
            return min(self.kind.low + value * self.kind.step, self.kind.high)
        return value
