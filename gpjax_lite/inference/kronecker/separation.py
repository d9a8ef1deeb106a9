"""A kernel as a product of kernels on one column each."""

import functools
import itertools
import operator
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from gpjax_lite._typing import Matrix, Vector
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.normal_form import Factor, fold
from gpjax_lite.runtime.errors import Unsupported


class AxisKernel(NamedTuple):
    """One factor of the product. It can be used if it varies along at most one column."""

    columns: frozenset[int]
    matrix: Callable[[Vector, Vector], Matrix]  # between two sets of values of that column


def separate(kernel: AbstractKernel, width: int) -> list[AxisKernel]:
    """The factors of the kernel without its `White` terms, or an error if there are none."""
    parts = fold(kernel, width, _split, _add, _multiply) or [AxisKernel(frozenset(), _zeros)]
    for part in parts:
        if len(part.columns) > 1:
            raise Unsupported(
                f"Kronecker needs RBF or a product of one-column kernels, and {kernel.short_name()}"
                f" joins columns {sorted(part.columns)}. Write a product such as "
                "Matern52().on(0) * Matern52().on(1), or use inference=Iterative(). For scattered "
                "runs that share a grid of times, use Exact() with y of shape (runs, times)."
            )
    return parts


def axis_matrices(
    kernel: AbstractKernel, first: list[Vector], second: list[Vector]
) -> list[Matrix]:
    """One matrix for each column, between those values of it. Their product is the kernel."""
    parts = separate(kernel, len(first))
    return [
        _product([part for part in parts if min(part.columns, default=0) == axis], a, b)
        for axis, (a, b) in enumerate(zip(first, second, strict=True))
    ]


# An empty list stands for a term that is zero between different rows.


def _split(factor: Factor) -> list[AxisKernel]:
    kernel, axes = factor.kernel, sorted(set(factor.columns))

    def along(axis: int, a: Vector, b: Vector) -> Matrix:
        """The kernel with its other columns held at 1. Only the first axis has its variance."""
        own = kernel
        if axis > min(axes, default=0):
            own = eqx.tree_at(operator.attrgetter("variance"), kernel, replace_fn=jnp.ones_like)
        varies = np.array([factor.columns], int) == axis
        return own.evaluate_matrix(*(jnp.where(varies, v[:, None], 1) for v in (a, b)))

    if kernel.is_white:
        return []
    if kernel.is_separable:
        return [AxisKernel(frozenset([axis]), functools.partial(along, axis)) for axis in axes]
    return [AxisKernel(frozenset(axes), functools.partial(along, min(axes, default=0)))]


def _multiply(factors: list[list[AxisKernel]]) -> list[AxisKernel]:
    return list(itertools.chain(*factors)) if all(factors) else []


def _add(terms: list[list[AxisKernel]]) -> list[AxisKernel]:
    terms = [term for term in terms if term]
    if len(terms) < 2:
        return terms[0] if terms else []

    def total(a: Vector, b: Vector) -> Matrix:
        return functools.reduce(operator.add, (_product(term, a, b) for term in terms))

    columns = frozenset(column for term in terms for part in term for column in part.columns)
    return [AxisKernel(columns, total)]


def _product(parts: list[AxisKernel], a: Vector, b: Vector) -> Matrix:
    ones = jnp.ones((len(a), len(b)), a.dtype)
    return functools.reduce(operator.mul, (part.matrix(a, b) for part in parts), ones)


def _zeros(a: Vector, b: Vector) -> Matrix:
    return jnp.zeros((len(a), len(b)), a.dtype)
