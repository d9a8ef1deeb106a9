"""Train shared parameters together with each dataset's own, on minibatches of datasets.

A network needs many cheap steps, so here no dataset is fitted to its optimum between them. Each
dataset's own values are an offset that all have alike plus a deviation, which moves whenever the
dataset is drawn.
"""

import dataclasses
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int

from gpjax_lite._typing import AnyArray, Scalar, Vector
from gpjax_lite.batch.execute import Batch, Item, Items
from gpjax_lite.batch.jobs import Task
from gpjax_lite.batch.lockstep import stripped
from gpjax_lite.batch.runner import Runner
from gpjax_lite.batch.schedule import Chunk, Layout, Schedule
from gpjax_lite.batch.shared import SharedFit, holding, shared_names
from gpjax_lite.batch.stacking import with_common
from gpjax_lite.data.reading import read_count
from gpjax_lite.fitting.coordinates import Space
from gpjax_lite.fitting.objective import Goal, Problem
from gpjax_lite.fitting.optax_identity import ByValue
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.base import Stateless
from gpjax_lite.inference.status import Status
from gpjax_lite.parameters.module import log_prior, parameters, with_values
from gpjax_lite.runtime.devices import on_one_device
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import select, with_fields

_DATASETS = 32  # in a step, unless the user says otherwise
_VISITS = 8  # The sample is small enough for each dataset to be drawn this often.
_ENTRIES = 2**24  # the most inputs in the sample
_ROUND = 25  # steps between chances to show progress, or to be interrupted
_OWN = optax.adam(0.05)


# The coordinates of each shared parameter, in its shape, and the offset of the others.
_Common = tuple[dict[str, Array], Vector]


class _State(NamedTuple):
    common: _Common
    memory: optax.OptState
    own: Float[Array, "datasets p"]
    own_memory: optax.OptState


class Joint(NamedTuple):
    """The options of such a training."""

    optimizer: ByValue
    steps: int
    batch_size: int

    @staticmethod
    def wanted(
        gp: GP, optimizer: optax.GradientTransformation | None, steps: int, batch_size: int | None
    ) -> "Joint | None":
        """For a shared network, or for any shared values given minibatches of datasets."""
        shared = [parameters(gp)[name] for name in shared_names(gp)]
        count = None if gp.inference.accepts_minibatches else batch_size
        if not (any(p.spec.weight for p in shared) or (shared and count is not None)):
            return None
        steps = read_count(steps, "max_steps")
        if optimizer is None:
            rate = optax.warmup_cosine_decay_schedule(1e-3, 0.05, steps // 20, max(steps, 1))
            optimizer = optax.nadam(rate, b1=0.95, b2=0.99)
        count = _DATASETS if count is None else read_count(count, "batch_size", least=1)
        return Joint(ByValue(optimizer), steps, count)

    def train(self, space: Space, runner: Runner, batch: Batch, task: Task) -> SharedFit:
        """The shared values after the last step. Unusually long datasets lend their first rows."""
        rows = int(np.quantile(runner.lengths[runner.sample(1000)], 0.9, method="higher"))
        most = min(
            self.steps * self.batch_size // _VISITS, _ENTRIES // (rows * batch.data.x.shape[1])
        )
        sample = runner.sample(max(most, self.batch_size))
        starts = {k: a.typical if a.given is None else a.given for k, a in space.axes.items()}
        held = batch._replace(model=holding(batch.model, starts))
        seed = 0 if task.key is None else np.asarray(jax.random.bits(task.key, (4,)))
        with on_one_device():
            items = held.pack(Chunk(sample, Layout(Schedule.LOCKSTEP, (rows,), len(sample))))
            problems, state, usable = _begin(
                space, starts, items, task.settings.goal, self.optimizer
            )
            draws = self._draws(np.flatnonzero(usable), np.random.default_rng(seed))
            for first in range(0, len(draws), _ROUND):
                chosen = np.resize(draws[first : first + _ROUND], (_ROUND, draws.shape[1]))
                count = np.array(min(_ROUND, len(draws) - first))
                given = space, problems, items.common.gp, chosen, count
                state = jax.block_until_ready(_advance(state, *given, self.optimizer))
                runner.bar.set_postfix_str(f"step {first + count} of {len(draws)}")
            return SharedFit.at(space, _flat(state.common[0]), Status.CONVERGED)

    def _draws(self, usable: np.ndarray, rng: np.random.Generator) -> Int[np.ndarray, "steps b"]:
        """The datasets of each step. Each pass over them is in a new order."""
        size = min(self.batch_size, len(usable))
        if not size:
            return np.zeros((0, 0), int)
        each = len(usable) // size
        passes = rng.permuted(np.tile(usable, (self.steps // each + 1, 1)), axis=1)
        return passes[:, : each * size].reshape(-1, size)[: self.steps]


@compiled
def _flat(coordinates: dict[str, Array]) -> Vector:
    return ravel_pytree(coordinates)[0]


def _shaped(space: Space, z: Vector) -> dict[str, Array]:
    return ravel_pytree({name: axis.typical for name, axis in space.axes.items()})[1](z)


@compiled
def _begin(
    space: Space, starts: dict[str, Array], items: Items, goal: Goal, optimizer: ByValue
) -> tuple[Problem, _State, Bool[Array, " datasets"]]:
    def start(item: Item) -> tuple[Problem, Vector, Array]:
        problem = Problem.of(goal.adapted(prepare(item.gp, item.data)), item.data, goal)
        axes, data = problem.space.axes, problem.space.model.working(item.data)[1]
        z = problem.space.vector(
            {k: a.typical if a.given is None else a.given for k, a in axes.items()}
        )
        return stripped(problem), z, data.valid & ~data.constant & jnp.isfinite(z).all()

    problems, own, usable = items.map(start)
    common = _shaped(space, space.vector(starts)), jnp.zeros_like(own[0])
    return problems, _State(common, optimizer.init(common), own, jax.vmap(_OWN.init)(own)), usable


@compiled
def _advance(
    state: _State,
    space: Space,
    problems: Problem,
    gp: GP,
    draws: Int[AnyArray, "steps b"],
    count: Int[AnyArray, ""],
    optimizer: ByValue,
) -> _State:
    arrays, rest = eqx.partition(problems, eqx.is_array)

    def step(i: Array, state: _State) -> _State:
        chosen = jnp.asarray(draws)[i]
        drawn, own, own_memory = jax.tree.map(
            lambda leaf: leaf[chosen], (arrays, state.own, state.own_memory)
        )
        lower, upper = jax.vmap(lambda p: eqx.combine(p, rest).space.bounds)(drawn)
        own = jnp.clip(own + state.common[1][None], lower, upper) - state.common[1][None]

        def total(common: _Common, own: Array) -> Scalar:
            values = space.values(_flat(common[0]))

            def loss(problem: Problem, z: Vector) -> Scalar:
                problem = eqx.combine(problem, rest)
                model = with_values(with_common(problem.space.model, gp), values)
                problem = with_fields(
                    problem, space=dataclasses.replace(problem.space, model=model)
                )
                return problem.loss(z + common[1], Stateless())[0]

            prior = log_prior(with_values(space.model, values)) / len(state.own)
            return jax.vmap(loss)(drawn, own).mean() - prior

        value, (slope, own_slope) = jax.value_and_grad(total, (0, 1))(state.common, own)
        change, memory = optimizer.update(
            slope,
            state.memory,
            state.common,
            value=value,
            grad=slope,
            value_fn=lambda z: total(z, own),
        )
        shared, offset = jax.tree.map(jnp.add, state.common, change)
        own_change, own_memory = jax.vmap(_OWN.update)(own_slope * len(chosen), own_memory)
        put = jax.tree.map(
            lambda old, new: old.at[chosen].set(new),
            (state.own, state.own_memory),
            (optax.apply_updates(own, own_change), own_memory),
        )
        finite = jnp.isfinite(_flat(slope[0]).sum() + own_slope.sum())
        return select(
            finite,
            _State((_shaped(space, jnp.clip(_flat(shared), *space.bounds)), offset), memory, *put),
            state,
        )

    return jax.lax.fori_loop(0, count, step, state)
