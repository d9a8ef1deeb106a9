"""Any kernel as sums and products of factors: plain kernels, each on known columns of x.

`fold` is the one walk over a kernel's structure. Whatever needs that structure says how to treat a
factor, a sum and a product.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpjax_lite.model.kernels.algebra import OnColumns, OnOtherColumns, Product, Sum
from gpjax_lite.model.kernels.base import AbstractKernel


class Factor(NamedTuple):
    """A kernel that is neither a sum, a product nor a selection of columns."""

    kernel: AbstractKernel
    path: str  # of its parameters in the model, such as `kernel.terms[0]`
    columns: tuple[int, ...]  # the columns of x that it reads


def fold[T](
    kernel: AbstractKernel,
    width: int,
    factor: Callable[[Factor], T],
    add: Callable[[list[T]], T],
    multiply: Callable[[list[T]], T],
) -> T:
    """Combine what `factor` gives for each factor as the kernel does, for x of `width` columns."""

    def visit(kernel: AbstractKernel, path: str, columns: tuple[int, ...]) -> T:
        match kernel:
            case OnColumns():
                chosen = tuple(columns[i] for i in kernel.positions(len(columns)))
                inner = path if type(kernel) is OnOtherColumns else f"{path}.kernel"
                return visit(kernel.kernel, inner, chosen)
            case Sum():
                terms = enumerate(kernel.terms)
                return add([visit(k, f"{path}.terms[{i}]", columns) for i, k in terms])
            case Product():
                parts = enumerate(kernel.factors)
                return multiply([visit(k, f"{path}.factors[{i}]", columns) for i, k in parts])
        return factor(Factor(kernel, path, columns if kernel.reads_inputs else ()))

    return visit(kernel, "kernel", tuple(range(width)))


def factors_of(kernel: AbstractKernel, width: int) -> list[Factor]:
    """Every factor once, in the order in which they were written."""
    return fold(kernel, width, lambda factor: [factor], _chained, _chained)


def sum_of_products(kernel: AbstractKernel, width: int) -> list[list[Factor]]:
    """The kernel multiplied out. Terms with a `White` factor are left out."""

    def leaf(factor: Factor) -> list[list[Factor]]:
        return [] if factor.kernel.is_white else [[factor]]

    def multiply(sums: list[list[list[Factor]]]) -> list[list[Factor]]:
        return [_chained(choice) for choice in itertools.product(*sums)]

    return fold(kernel, width, leaf, _chained, multiply)


def _chained[T](lists: Iterable[list[T]]) -> list[T]:
    return list(itertools.chain(*lists))


def has_separate_terms(kernel: AbstractKernel, width: int) -> bool:
    """Whether a sum in it has terms that read different columns."""
    found = []

    def joined(parts: list[frozenset[int]]) -> frozenset[int]:
        return frozenset[int]().union(*parts)

    def add(parts: list[frozenset[int]]) -> frozenset[int]:
        found.append(len(set(filter(None, parts))) > 1)
        return joined(parts)

    fold(kernel, width, lambda factor: frozenset(factor.columns), add, joined)
    return any(found)
