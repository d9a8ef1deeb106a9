"""Advance many searches side by side, as suits a GPU."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from gpjax_lite._typing import AnyArray
from gpjax_lite.batch.stacking import with_common, without_common
from gpjax_lite.fitting.loop import Search, Settings
from gpjax_lite.fitting.objective import Problem
from gpjax_lite.fitting.search import advance
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.runtime.trees import with_fields
from gpjax_lite.runtime.tuning import tuning

_ROUND = 4  # evaluations in lockstep, before finished datasets give up their places


def stripped(problem: Problem) -> Problem:
    """`without_common`, for a problem."""
    return with_fields(
        problem, space=with_fields(problem.space, model=without_common(problem.space.model))
    )


def restored(problem: Problem, common: AbstractModel) -> Problem:
    """`with_common`, for a problem."""
    return with_fields(
        problem, space=with_fields(problem.space, model=with_common(problem.space.model, common))
    )


def advance_in_lockstep(
    problems: Problem, searches: Search, real: AnyArray, settings: Settings, common: AbstractModel
) -> Search:
    """Advance unfinished searches side by side, in narrower rounds once few are left.

    The problems lack what they have alike, which is taken from `common`.
    """
    arrays, rest = eqx.partition(problems, eqx.is_array)

    def unfinished(searches: Search) -> Array:
        return ~searches.finished & real

    @jax.vmap
    def advance_all(problem: Problem, search: Search) -> Search:
        return advance(
            restored(eqx.combine(problem, rest), common), search, jnp.array(_ROUND), settings
        )

    def run(searches: Search, width: int, until: int) -> Search:
        def one_round(searches: Search) -> Search:
            places = jnp.argsort(~unfinished(searches))[:width]
            advanced = advance_all(*jax.tree.map(lambda leaf: leaf[places], (arrays, searches)))
            return jax.tree.map(lambda old, new: old.at[places].set(new), searches, advanced)

        return jax.lax.while_loop(lambda s: unfinished(s).sum() > until, one_round, searches)

    least = tuning().lockstep_round
    wide, narrow = max(len(real) // 4, min(len(real), least)), max(len(real) // 64, least // 8)
    if wide <= 8 * narrow:
        return run(searches, wide, 0)
    return run(run(searches, wide, 4 * narrow), narrow, 0)
