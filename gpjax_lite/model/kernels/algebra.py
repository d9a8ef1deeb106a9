"""Sums, products and multiples of kernels, and kernels on some of the columns."""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Scalar, Vector
from gpjax_lite.linalg.rounding import safe_sqrt
from gpjax_lite.model.categories import Categories, selected
from gpjax_lite.model.kernels.base import AbstractBlockKernel, AbstractKernel, map_inner
from gpjax_lite.model.kernels.random_features import as_blocks, multiply_features
from gpjax_lite.model.kernels.spectra import SpectralSample
from gpjax_lite.model.kernels.state_space import StateSpaceForm
from gpjax_lite.parameters.module import Visitor, if_trained, one_value, parameters
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested, nested_names
from gpjax_lite.parameters.spec import Parameter, nonnegative
from gpjax_lite.runtime.trees import with_fields


class Constant(AbstractBlockKernel):
    """The same covariance, `variance`, for all pairs: an unknown offset, or a scale factor.

    Args:
        variance: In the units of y squared, unless it multiplies another kernel.

    Raises:
        ValueError: If `variance` is negative.
    """

    reads_inputs: ClassVar[bool] = False
    has_exact_features: ClassVar[bool] = True

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return jnp.full((len(x1), len(x2)), one_value(self, "variance"), x1.dtype)

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        variances = jnp.full(count, one_value(self, "variance") / count)
        return jnp.zeros((count, x.shape[1]), x.dtype), variances

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix:
        return jnp.full((len(x), 1), safe_sqrt(one_value(self, "variance")))

    def state_space(self) -> StateSpaceForm:
        return StateSpaceForm.scaled(one_value(self, "variance"))

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")


class Sum(AbstractBlockKernel):
    """`k1 + k2 + ...`, whose parts are `terms`."""

    terms: tuple[AbstractKernel, ...]

    def short_name(self) -> str:
        return f"({' + '.join(term.short_name() for term in self.terms)})"

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return functools.reduce(operator.add, (term.evaluate_block(x1, x2) for term in self.terms))

    def evaluate_white(self, x: Inputs) -> Vector:
        return functools.reduce(operator.add, (term.evaluate_white(x) for term in self.terms))

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> list[Matrix]:
        return list(itertools.chain(*features_by_term(self.terms, key, count, x)))

    def split_terms(self) -> tuple[AbstractKernel, ...]:
        return self.terms

    def with_categories(self, categories: Categories) -> AbstractKernel:
        return map_inner(lambda term: term.with_categories(categories), self)

    def check_inputs(self, x: np.ndarray) -> None:
        for term in self.terms:
            term.check_inputs(x)

    def scale_parameter_names(self) -> list[str] | None:
        parts = [term.scale_parameter_names() for term in self.terms]
        if None in parts:
            return None
        return [f"terms[{i}].{name}" for i, part in enumerate(parts) for name in part or ()]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        scales = scales._replace(min_variance_fraction=1e-3)
        names, ranges = [term.short_name() for term in self.terms], {}
        for i, (term, name) in enumerate(zip(self.terms, names, strict=True)):
            own = term.search_ranges(scales)
            if (count := names.count(name)) > 1:  # Like terms that start alike would stay alike.
                own = {k: _staggered(k, v, names[:i].count(name), count) for k, v in own.items()}
            ranges |= nested(f"terms[{i}]", own)
        return ranges


class Product(AbstractBlockKernel):
    """`k1 * k2 * ...`, whose parts are `factors`."""

    factors: tuple[AbstractKernel, ...]

    def short_name(self) -> str:
        return " * ".join(factor.short_name() for factor in self.factors)

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return functools.reduce(
            operator.mul, (factor.evaluate_block(x1, x2) for factor in self.factors)
        )

    def evaluate_white(self, x: Inputs) -> Vector:
        smooth, white = jnp.ones(len(x), x.dtype), jnp.zeros(len(x), x.dtype)
        for factor in self.factors:
            theirs, their_white = factor.evaluate_diagonal(x), factor.evaluate_white(x)
            smooth, white = smooth * theirs, white * (theirs + their_white) + smooth * their_white
        return white

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> list[Matrix]:
        parts = zip(self.factors, jax.random.split(key, len(self.factors)), strict=True)
        blocks = [as_blocks(factor.random_features(k, count, x)) for factor, k in parts]
        return multiply_features(key, count, blocks)

    def split_terms(self) -> tuple[AbstractKernel, ...]:
        """A multiple of a sum has a term for each of the sum's."""
        multipliers = [factor for factor in self.factors if isinstance(factor, Constant)]
        others = [factor for factor in self.factors if not isinstance(factor, Constant)]
        if len(others) != 1:
            return (self,)
        return tuple(Product((*multipliers, term)) for term in others[0].split_terms())

    def with_categories(self, categories: Categories) -> AbstractKernel:
        return map_inner(lambda factor: factor.with_categories(categories), self)

    def check_inputs(self, x: np.ndarray) -> None:
        for factor in self.factors:
            factor.check_inputs(x)

    def scale_parameter_names(self) -> list[str] | None:
        i = self._scaled_factor()
        return nested_names(f"factors[{i}]", self.factors[i].scale_parameter_names())

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        scaled, variance = self._scaled_factor(), scales.variance
        unit = scales._replace(variance=jnp.ones_like(variance), min_variance_fraction=1.0)
        ranges = {}
        for i, factor in enumerate(self.factors):
            if i != scaled:
                ranges |= nested(f"factors[{i}]", factor.search_ranges(unit))
                if not _trained_variances(factor):  # The scaled factor compensates for its size.
                    size = scales.data.average(factor.evaluate_diagonal(scales.data.x))
                    variance = variance / jnp.where(size > 0, size, 1)
        own = self.factors[scaled].search_ranges(scales._replace(variance=variance))
        return ranges | nested(f"factors[{scaled}]", own)

    def _scaled_factor(self) -> int:
        """The factor whose variance is fitted to the scale of the data. The others start at 1."""
        trained = [_trained_variances(factor).values() for factor in self.factors]
        left_out = [[p.spec.several for p in own if p.spec.left_out] for own in trained]
        rank = [(bool(out), any(out), len(own)) for out, own in zip(left_out, trained, strict=True)]
        return rank.index(max(rank))


class OnColumns(AbstractBlockKernel):
    """`kernel.on(columns)`."""

    kernel: AbstractKernel
    columns: tuple[int | str, ...] = eqx.field(static=True)
    # If given, x may have no further columns, and this is the advice for one that does.
    exhaustive: str = eqx.field(static=True, default="", repr=False)

    def short_name(self) -> str:
        inner = self.kernel.short_name()
        return inner if self.exhaustive else f"{inner}.on({list(self.columns)})"

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.kernel.evaluate_block(self.select(x1), self.select(x2))

    def evaluate_white(self, x: Inputs) -> Vector:
        return self.kernel.evaluate_white(self.select(x))

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix | list[Matrix]:
        return self.kernel.random_features(key, count, self.select(x))

    def split_terms(self) -> tuple[AbstractKernel, ...]:
        return tuple(OnColumns(term, self.columns) for term in self.kernel.split_terms())

    def resolve_columns(self, names: tuple[Hashable, ...]) -> AbstractKernel:
        if unknown := [c for c in self.columns if isinstance(c, str) and c not in names]:
            raise ValueError(f"The kernel is on columns {unknown}, but x has {list(names)}.")
        columns = tuple(names.index(c) if isinstance(c, str) else c for c in self.columns)
        columns = tuple(with_fields(self, columns=columns).positions(len(names)))
        inner = tuple(names[c] for c in columns)
        return with_fields(self, kernel=self.kernel.resolve_columns(inner), columns=columns)

    def with_categories(self, categories: Categories) -> AbstractKernel:
        inner = selected(categories, self.columns)
        return with_fields(self, kernel=self.kernel.with_categories(inner))

    def check_inputs(self, x: np.ndarray) -> None:
        self.kernel.check_inputs(self.select(x))

    def scale_parameter_names(self) -> list[str] | None:
        return nested_names("kernel", self.kernel.scale_parameter_names())

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return nested(
            "kernel", self.kernel.search_ranges(scales.on(self.positions(len(scales.span))))
        )

    def select[T: (Array, np.ndarray)](self, x: T) -> T:
        return x[:, np.asarray(self.positions(x.shape[1]))]

    def positions(self, width: int) -> list[int]:
        """The chosen columns among so many, counted from 0."""
        valid = [c % width for c in self.columns if isinstance(c, int) and -width <= c < width]
        if len(valid) < len(self.columns):
            raise ValueError(
                f"The kernel is on columns {list(self.columns)}, but x has {width} unnamed "
                "column(s). Count from 0, or pass a table to select by name."
            )
        if self.exhaustive and len(valid) < width:
            raise ValueError(
                f"x has {width} columns, and the model {len(valid)}. {self.exhaustive}"
            )
        return valid


class OnOtherColumns(OnColumns):
    """`kernel` without the column that the likelihood reads. Its parameters keep their names."""

    def short_name(self) -> str:
        return self.kernel.short_name()

    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        return with_fields(self, kernel=self.kernel.map_parameters(function, path))

    def scale_parameter_names(self) -> list[str] | None:
        return self.kernel.scale_parameter_names()

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return self.kernel.search_ranges(scales.on(self.positions(len(scales.span))))


def add(*kernels: AbstractKernel) -> Sum:
    """One flat sum."""
    groups = (k.terms if isinstance(k, Sum) else (k,) for k in kernels)
    return Sum(tuple(itertools.chain(*groups)))


def multiply(*kernels: AbstractKernel) -> Product:
    """One flat product, in which only one variance that was unset is trained."""
    groups = (k.factors if isinstance(k, Product) else (k,) for k in kernels)
    return Product(_one_free_scale(tuple(itertools.chain(*groups))))


def features_by_term(
    terms: tuple[AbstractKernel, ...], key: PRNGKeyArray, count: int, x: Inputs
) -> list[list[Matrix]]:
    """The feature blocks of each term. The terms that need random ones share the count."""
    share = math.ceil(count / max(sum(not term.has_exact_features for term in terms), 1))
    keys = jax.random.split(key, len(terms))
    return [
        as_blocks(term.random_features(k, share, x)) for term, k in zip(terms, keys, strict=True)
    ]


def _staggered(name: str, where: SearchRange, rank: int, count: int) -> SearchRange:
    """For one of `count` like terms, its own stretch of a lengthscale's starts. They overlap."""
    if name.rpartition(".")[2] != "lengthscale" or where.prior is None:
        return where
    ratio = (where.start_max / where.start_min) ** (1 / (count + 3))
    low, high = (where.start_min * ratio ** (count - 1 - rank + end) for end in (0, 4))
    return where._replace(start_min=low, start_max=high)


def _trained_variances(kernel: AbstractKernel) -> dict[str, Parameter]:
    trained = ((name, p) for name, p in parameters(kernel).items() if not p.spec.fixed)
    return {name: p for name, p in trained if name.rpartition(".")[2] == "variance"}


def _one_free_scale(factors: Sequence[AbstractKernel]) -> tuple[AbstractKernel, ...]:
    """Fix at 1 each left-out variance that is redundant with that of the scaled factor."""
    scaled = Product(tuple(factors))._scaled_factor()

    def hold(factor: AbstractKernel) -> AbstractKernel:
        def visit(name: str, p: Parameter) -> Parameter:
            spec = p.spec
            plain = not (p.bounds or spec.prior or spec.shared or spec.pooled or spec.several)
            redundant = p.spec.left_out and plain and factor.scale_parameter_names() == [name]
            return p.replace(p.value, fixed=True) if redundant else p

        return factor.map_parameters(visit)

    return tuple(factor if i == scaled else hold(factor) for i, factor in enumerate(factors))
