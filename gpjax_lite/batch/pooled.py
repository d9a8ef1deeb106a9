"""Learn a prior for pooled parameters from a batch, by empirical Bayes.

Each dataset is fitted under the present prior, and its log likelihood is approximated by a
quadratic there. Those quadratics make a Gaussian random-effects model, whose mean and covariance
the EM algorithm finds. A few such rounds settle.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Vector
from gpjax_lite.batch.execute import Item, Items
from gpjax_lite.fitting.coordinates import Space
from gpjax_lite.fitting.loop import Search
from gpjax_lite.fitting.objective import Problem
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.inference.status import Status
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.population import Population
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.trees import with_fields

_REACH = 0.3  # steps of the search, over which the curvature is measured
_ITERATIONS = 30  # of EM, before the quadratics are renewed
# The covariance is drawn toward that of one step of the search, as if by so many datasets.
_PRIOR_DATASETS = 2.0


def pooled_names(gp: AbstractModel) -> list[str]:
    found = {name: p for name, p in parameters(gp).items() if p.spec.pooled and not p.spec.fixed}
    for name in (name for name, p in found.items() if p.spec.weight):
        raise Unsupported(f"{name} is a weight, which cannot be pooled. Use param(shared=True).")
    return sorted(found)


def pooled_sizes(items: Items, _: None) -> dict[str, Array]:
    """Arrays in the shape that each pooled parameter takes."""

    def values(item: Item) -> dict[str, Array]:
        gp = prepare(item.gp, item.data)
        axes = Space.of(gp, item.data).axes
        return {name: axes[name].typical for name in pooled_names(gp) if name in axes}

    return items.map(values)


def flat_population(values: dict[str, Array], gp: AbstractModel) -> Population:
    """A prior that says nothing of these parameters."""
    names, declared = tuple(sorted(values)), parameters(gp)
    sizes = tuple(values[name].size for name in names)
    logged = tuple(name for name in names if declared[name].spec.positive)
    zeros = np.zeros(sum(sizes))
    return Population(names, sizes, logged, zeros, np.diag(zeros), zeros + np.inf)


class Site(NamedTuple):
    """Minus one dataset's log likelihood, as a quadratic in the population's entries."""

    at: Float[Array, "*datasets k"]
    gradient: Float[Array, "*datasets k"]
    curvature: Float[Array, "*datasets k k"]
    step: Float[Array, "*datasets k"]  # of the search

    @staticmethod
    def of(problem: Problem, search: Search) -> "Site":
        """Near the best point of a search, with the other parameters profiled out."""
        space, z, priors = problem.space, search.winner.z, problem.priors
        assert (population := space.model.population) is not None
        if priors is not None:
            names = tuple(name for name in priors.names if name not in population.names)
            priors = with_fields(priors, names=names)
        free = np.flatnonzero(~space.weights)

        def slope(cut: Problem, z: Vector) -> Vector:
            def loss(z: Vector) -> Array:
                model = with_values(space.model, space.values(z))
                return with_fields(cut, priors=priors).loss(z, search.trainer)[
                    0
                ] + population.log_prob(model)

            return jax.grad(loss)(z)[free]

        moves = (_REACH * np.eye(len(z))[free]).astype(z.dtype)
        points = z[None] + np.concatenate([moves, -moves, 0 * moves[:1]])
        slopes = problem.trimmed(lambda cut: jax.lax.map(lambda z: slope(cut, z), points))
        hessian = (slopes[: len(free)] - slopes[len(free) : -1]) / (2 * _REACH)
        values, vectors = jnp.linalg.eigh(hessian)
        hessian = (vectors * jnp.maximum(values, 0)[None]) @ vectors.T
        own = space.mask(population.names)[free]
        others = hessian[~own][:, ~own] + 1e-2 * jnp.eye((~own).sum())
        curvature = hessian[own][:, own]
        if not own.all():
            curvature -= hessian[own][:, ~own] @ jnp.linalg.solve(others, hessian[~own][:, own])
        step = jnp.concatenate([space.axes[name].step.ravel() for name in population.names])
        at = population.entries(with_values(space.model, space.values(z)))
        return Site(at, slopes[-1][own] / step, curvature / jnp.outer(step, step), step)


def learned(population: Population, sites: Site, status: np.ndarray) -> Population:
    """The prior under which these sites are likeliest."""
    parts = [np.asarray(part, float) for part in sites]
    usable = np.isin(status, (Status.CONVERGED, Status.STALLED, Status.MAX_STEPS))
    for part in parts:
        usable &= np.isfinite(part).reshape(len(part), -1).all(1)
    if usable.sum() < 2:
        return population
    unit, centre = np.median(parts[3][usable], 0), np.median(parts[0][usable], 0)
    at, gradient = (parts[0][usable] - centre) / unit, parts[1][usable] * unit
    curvature, identity = parts[2][usable] * np.outer(unit, unit), np.eye(len(unit))
    natural = np.einsum("nij,nj->ni", curvature, at) - gradient

    def moments(means: np.ndarray, spread: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        offsets = means - means.mean(0)
        total = offsets.T @ offsets + spread + _PRIOR_DATASETS * identity
        return means.mean(0), total / (len(means) + _PRIOR_DATASETS)

    if np.isfinite(np.asarray(population.std)).all():
        mean = (population.mean - centre) / unit
        covariance = np.linalg.inv(population.precision * np.outer(unit, unit))
    else:
        mean, covariance = moments(at, 0.0)
    for _ in range(_ITERATIONS):
        precision = np.linalg.inv(covariance)
        spreads = np.linalg.inv(curvature + precision)
        means = np.einsum("nij,nj->ni", spreads, natural + precision @ mean)
        # A quadratic says little of values far from where it was found.
        mean, covariance = moments(np.clip(means, at - 2, at + 2), spreads.sum(0))
    precision = np.linalg.inv(covariance) / np.outer(unit, unit)
    std = np.sqrt(np.diagonal(covariance)) * unit
    return with_fields(population, mean=centre + unit * mean, precision=precision, std=std)
