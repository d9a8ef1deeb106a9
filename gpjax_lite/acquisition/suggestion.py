"""Choose the next runs of an optimisation."""

from collections.abc import Iterable, Mapping
from typing import Unpack

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import Inspected, UserArray
from gpjax_lite.acquisition import functions, search
from gpjax_lite.acquisition.functions import AbstractAcquisition, Constrained
from gpjax_lite.acquisition.reading import Columns, read_rows, read_space, table_of, with_integers
from gpjax_lite.acquisition.space import ColumnMask, Rows, SearchSpace
from gpjax_lite.acquisition.surrogate import History, Surrogate, varies
from gpjax_lite.acquisition.writing import in_form_of
from gpjax_lite.data.conversion import as_numbers, as_points
from gpjax_lite.data.precision import working_dtype
from gpjax_lite.data.reading import read_count, read_targets, read_vector
from gpjax_lite.data.tables import check_alignment
from gpjax_lite.fitting.options import FitOptions, read_model
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import match_parts
from gpjax_lite.model.likelihoods.gaussian import AbstractGaussian
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.trees import with_fields

_ACQUISITIONS = (
    "log_expected_improvement",
    "upper_confidence_bound",
    "thompson",
    "variance_reduction",
)
_MOST_POINTS = 1000
_FIRST_RUNS = 8  # Runs fill the space until there are this many, or one more than the columns.
_CENTRES = 5  # the best runs, whose surroundings are searched closely
_REFERENCE = 256  # points over which a variance reduction is averaged


class Exhausted(ValueError):
    """A search space has no point left that is worth evaluating."""


def suggest(
    gp: GP,
    x: UserArray,
    y: UserArray,
    lower: UserArray | None = None,
    upper: UserArray | None = None,
    *,
    minimize: bool,
    log: Columns = (),
    integer: Columns = (),
    categories: Mapping[Inspected, Iterable[object]] | None = None,
    constraints: UserArray | None = None,
    pending: UserArray | None = None,
    count: int | None = None,
    acquisition: str = "log_expected_improvement",
    y_std: UserArray | None = None,
    key: PRNGKeyArray | None = None,
    **options: Unpack[FitOptions],
) -> Inspected:
    """Fit a model to the runs so far, and return the most promising point to evaluate next.

    No point is returned that is pending, or that has been evaluated without noise.

    Args:
        gp: The model of the objective, such as `GP(Matern52())`.
        x: The points so far: an array `(n, d)`, a table, or a list of dicts. It may be empty.
        y: Their values, of shape `(n,)`. NaN or None marks a run that failed.
        lower: The least value of each column of numbers: a list, a dict by name, or one for all.
        upper: The greatest, likewise.
        minimize: Whether low values are good.
        log: The columns, by name or position, that are searched and modelled on a log scale.
        integer: The columns that take only whole numbers.
        categories: The choices of each unordered column. For a column of text or of a category
            type, they are by default those that its type lists, or else those that it holds.
        constraints: What was measured with each run, of shape `(n,)` or `(n, k)`. A run is
            feasible if none of its values is above 0. NaN means not measured.
        pending: Points that are still being evaluated, in the form of `x`.
        count: How many points to return, for runs in parallel.
        acquisition: The name of an acquisition function of this module.
        y_std: The known noise of each value.
        key: Varies the search. It is combined with the number of runs, so one serves them all.
        **options: Those of `fit`.

    Returns:
        For a table, a table of that kind with a row for each point. For dicts, a dict; for an
        array, shape `(d,)`. With `count`, those two hold that many points, as `x` holds its own.

    Raises:
        ValueError: If a range is empty, a category is unknown, or every point has been evaluated.

    Examples:
        >>> from gpjax_lite import GP, Matern52
        >>> runs = [{"depth": 1}, {"depth": 2}, {"depth": 4}]
        >>> suggest(GP(Matern52()), runs, [5, 2, 3], 1, 4, integer="depth", minimize=True)
        {'depth': 3}
    """
    if acquisition not in _ACQUISITIONS:
        raise ValueError(f"acquisition is {acquisition!r}. Choose from {list(_ACQUISITIONS)}.")
    if unknown := options.keys() - FitOptions.__optional_keys__:
        raise TypeError(f"Neither suggest nor fit takes {sorted(unknown)}.")
    sign, gp = functions.read_direction(minimize), read_model(gp)
    wanted = 1 if count is None else read_count(count, "count", 1, _MOST_POINTS)
    check_alignment({"x": x, "y": y, "y_std": y_std, "constraints": constraints})
    space = read_space(x, (lower, upper), log, integer, categories or {}, gp.schema)
    gp = with_fields(gp, schema=None)
    space, relaxed = _suited_to(gp, space)
    history = _read_history(space, x, y, y_std, constraints, sign)
    busy = read_rows(space, pending, "pending")
    key_data = np.ravel(0 if key is None else jax.random.key_data(key))
    rng = np.random.default_rng([*key_data.tolist(), len(history.y) + len(busy)])

    surrogate = None
    if _is_informative(space, history):
        dtype = np.dtype(working_dtype(_numbers_of(x), as_numbers(y, "y")))
        surrogate = Surrogate.of(gp, space, history, len(busy) + wanted - 1, dtype, **options)
    spent, unseen = history.x[~_worth_repeating(gp, history)], busy
    centres = history.x[np.lexsort((-sign * history.y, ~history.feasible))[:_CENTRES]]
    for _ in range(wanted):
        taken = np.concatenate([spent, busy])
        if surrogate is None:
            points = search.space_filling(space, np.concatenate([history.x, busy]), rng)
        else:
            surrogate = surrogate.expecting(unseen)
            for margin in (0.0, 1.0):
                score = _acquisition(acquisition, surrogate, space, sign, margin, rng)
                points = search.ranked(score, space, centres, relaxed, rng)
                # With the model's optimum known, only a far better value is worth looking for.
                if space.size < np.inf or not space.is_among(points[0], taken):
                    break
        unseen = _first_allowed(points, gp, space, taken)[None]
        busy = np.concatenate([busy, unseen])
    return in_form_of(x, space, busy[-wanted:], single=count is None)


def _read_history(
    space: SearchSpace,
    x: UserArray,
    y: UserArray,
    y_std: UserArray | None,
    constraints: UserArray | None,
    sign: float,
) -> History:
    rows = read_rows(space, x, "x")
    values = np.array(read_vector(y, "y", len(rows)), float)
    values[sign * values == -np.inf] = np.nan
    values, std = read_targets(values, y_std, len(rows), float)
    measured = np.zeros((len(rows), 0))
    if constraints is not None and len(rows):
        measured = np.asarray(as_points(constraints, "constraints").x, float)
    if len(measured) != len(rows) or np.isinf(measured).any():
        raise ValueError(
            f"constraints has shape {measured.shape}. Pass a row of finite values for each of the "
            f"{len(rows)} runs, with NaN for any that was not measured."
        )
    # A point that also succeeded is no failure. Such are the rows that `pad` adds.
    succeeded = set(map(bytes, rows[~np.isnan(values)]))
    kept = ~np.isnan(values) | np.array([bytes(row) not in succeeded for row in rows], bool)
    return History(rows[kept], values[kept], None if std is None else std[kept], measured[kept])


def _numbers_of(x: UserArray) -> np.ndarray | None:
    """An array of inputs, whose precision the fit keeps. A table is read in full precision."""
    return None if table_of(x, "x") else as_points(x, "x").x


def _is_informative(space: SearchSpace, history: History) -> bool:
    """Whether the runs say more about where to go than that the space should be covered."""
    enough = len(history.y) >= min(space.varying.sum() + 1, _FIRST_RUNS)
    has_lead = history.feasible.any() or any(map(varies, history.constraints.T))
    return bool(enough and varies(history.y) and has_lead)


def _worth_repeating(gp: GP, history: History) -> np.ndarray:
    """The runs that are known to be noisy. A fitted noise may only stand for a rough function."""
    noise = parameters(gp).get("likelihood.variance")
    declared = not isinstance(gp.likelihood, AbstractGaussian) or (
        noise is not None and noise.spec.fixed and np.any(noise.value > 0)
    )
    runs = np.column_stack([history.x, history.y])[history.succeeded]
    seen = len(np.unique(runs, axis=0)) > len(np.unique(runs[:, :-1], axis=0))
    known = False if history.y_std is None else history.y_std > 0
    return history.succeeded & (declared | seen | known)


def _accepts(gp: GP, space: SearchSpace, rows: Rows) -> bool:
    try:
        match_parts(gp, space.points(rows))
    except ValueError:
        return False
    return True


def _suited_to(gp: GP, space: SearchSpace) -> tuple[SearchSpace, ColumnMask]:
    """The space with integers wherever the model refuses fractions, and its other integers."""
    lower, upper = space.box
    inside = np.where(space.categorical, lower, lower + (upper - lower) / np.pi)
    refused = np.zeros(len(lower), bool)
    if not _accepts(gp, space, inside[None]):
        whole = np.ceil(lower)
        probes = np.where(np.eye(len(lower), dtype=bool), inside, whole)
        if _accepts(gp, space, whole[None]):
            refused = np.array([not _accepts(gp, space, probe[None]) for probe in probes])
    space = with_integers(space, refused)
    match_parts(gp, space.points(space.box))
    return space, space.whole & ~space.categorical & ~refused


def _first_allowed(points: Iterable[Rows], gp: GP, space: SearchSpace, taken: Rows) -> Rows:
    for point in points:
        if not space.is_among(point, taken) and _accepts(gp, space, point[None]):
            return point
    raise Exhausted(
        "Every point of the space has been evaluated, is pending, or is refused by the model. "
        "Widen the space, or ask for fewer points. If runs are noisy and worth repeating, pass "
        "y_std, or evaluate one point twice."
    )


def _acquisition(
    name: str,
    surrogate: Surrogate,
    space: SearchSpace,
    sign: float,
    margin: float,
    rng: np.random.Generator,
) -> AbstractAcquisition:
    """The named function, for a gain of `margin` standard deviations on the best feasible run."""
    posterior, feasible, minimize = surrogate.objective, surrogate.feasible, sign < 0
    means = sign * np.asarray(posterior.predict_f(posterior.data.x).mean)
    spread = means[: surrogate.rows].std()
    best = sign * (means[feasible if feasible.any() else 0].max() + margin * spread)
    match name:
        case "log_expected_improvement":
            score = functions.log_expected_improvement(posterior, minimize=minimize, best=best)
        case "upper_confidence_bound":
            deviations = 2 + 4 * margin
            score = functions.upper_confidence_bound(
                posterior, minimize=minimize, deviations=deviations
            )
        case "thompson":
            key = jax.random.key(rng.integers(2**31))
            score = functions.thompson(posterior, key, minimize=minimize)
        case _:
            reference = space.points(search.uniform(space, rng, _REFERENCE))
            score = functions.variance_reduction(posterior, reference, surrogate.y_std)
    if not surrogate.constraints:
        return score
    level, weight = jax.device_put([np.array(v, means.dtype) for v in (sign * best, any(feasible))])
    return Constrained(posterior, score, surrogate.constraints, level, weight)
