"""The kernel interface, and the sums, products and column selections built from it."""

import abc
import functools
import numbers
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from gpjax_lite._typing import ColumnNames, Inputs, Matrix, Point, Scalar, Vector
from gpjax_lite.data.conversion import working_dtype
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.reading import read_points
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.model.kernels.pairs import evaluate_pairs
from gpjax_lite.parameters.declare import Parameter, nonnegative
from gpjax_lite.parameters.module import (
    Parametrised,
    fixed,
    if_trained,
    map_parameters,
    one_value,
    parameters,
)
from gpjax_lite.parameters.periodogram import period_range
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import cast, is_concrete


class AbstractKernel(Parametrised):
    """A covariance function. Subclass it with some fields and `evaluate`.

    Fields are positive parameters unless wrapped in `param` or declared static.
    """

    __array_ufunc__ = None  # Makes `numpy_number * kernel` call `__rmul__`.

    @abc.abstractmethod
    def evaluate(self, x1: Point, x2: Point) -> Scalar:
        """The covariance of two points, each of shape `(d,)`."""

    def __call__(self, x1: Any, x2: Any = None) -> Matrix:
        """The Gram matrix. With one argument, it includes any `White` term."""
        first = read_points(x1, "x1")
        second = first if x2 is None else read_points(x2, "x2", like=first, promote=True)
        shape, dtype = (len(first.x), len(second.x)), working_dtype(first.x, second.x)
        require_memory(shape[0] * shape[1], dtype, f"A Gram matrix {shape}", "Pass fewer rows.")
        kernel = bind(bind(self, first), second)
        return _gram(kernel, first.x.astype(dtype), None if x2 is None else second.x.astype(dtype))

    def diag(self, x: Any) -> Vector:
        """The diagonal of `kernel(x)`, without the rest of the matrix."""
        points = read_points(x)
        return _diag(bind(self, points), points.x)

    def on(self, columns: int | str | slice | Iterable[int | str]) -> "AbstractKernel":
        """This kernel on some columns only, given by position or, for tables, by name."""
        if isinstance(columns, slice):
            if columns.stop is None or columns.stop < 0 or (columns.start or 0) < 0:
                raise ValueError(f"on({columns}) has an open end. List the columns instead.")
            columns = range(columns.stop)[columns]
        chosen = np.atleast_1d(np.array(columns, object)).tolist()
        if not chosen or any(np.asarray(column).dtype.kind not in "iuU" for column in chosen):
            raise ValueError(f"on({columns!r}) needs one or more column positions or names.")
        return OnColumns(self, tuple(np.asarray(column).item() for column in chosen))

    def __add__(self, other: Any) -> "AbstractKernel":
        if isinstance(other, AbstractKernel):
            return Sum(_flatten(Sum, self, other))
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __mul__(self, other: Any) -> "AbstractKernel":
        if isinstance(other, numbers.Real | Parameter) or eqx.is_array(other):
            other = Constant(other if isinstance(other, Parameter) else fixed(other))
        if isinstance(other, AbstractKernel):
            return Product(_one_free_scale(_flatten(Product, self, other)))
        return NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    # The rest is for inference and fitting. Each method has a default that works for any kernel.

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        """`evaluate` on all pairs, for inputs small enough to handle at once."""
        return evaluate_pairs(self, x1[:, None], x2[None])

    def evaluate_matrix(self, x1: Inputs, x2: Inputs) -> Matrix:
        """`evaluate_block` for inputs of any size."""
        return map_rows(
            lambda x: self.evaluate_block(x, x2), x1, size=rows_at_once(len(x2), 2**17, 8)
        )

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        """The diagonal of `evaluate_matrix(x, x)`."""
        return evaluate_pairs(self, x, x)

    def evaluate_white(self, x: Inputs) -> Vector:
        """Variance that belongs to each row rather than to its place."""
        return jnp.zeros(len(x), x.dtype)

    def check_inputs(self, x: Float[np.ndarray, "n d"]) -> None:
        """Raise if concrete inputs lie outside the kernel's domain."""

    def scale_parameter_names(self) -> list[str] | None:
        """Trained parameters that, multiplied by c together, multiply the kernel by c."""
        return None

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter. The default goes by conventional field names."""
        ranges = {}
        for name, parameter in parameters(self).items():
            match name.rpartition(".")[2]:
                case _ if parameter.spec.fixed:
                    pass
                case "lengthscale":
                    ranges[name] = scales.lengthscale()
                case "variance":
                    ranges[name] = scales.amplitude()
                case "period":
                    ranges[name] = period_range(scales, parameter.limits, per_column=False)
        return ranges


class AbstractTiled(AbstractKernel):
    """A kernel that is defined by `evaluate_block`, because whole blocks are cheaper than single pairs."""

    def evaluate(self, x1: Point, x2: Point) -> Scalar:
        return self.evaluate_block(jnp.reshape(x1, (1, -1)), jnp.reshape(x2, (1, -1)))[0, 0]

    @abc.abstractmethod
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix: ...

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return jax.vmap(self.evaluate)(x, x)


class Constant(AbstractTiled):
    """The same covariance, `variance`, for all pairs: an unknown offset, or a scale factor."""

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return jnp.full((len(x1), len(x2)), one_value(self, "variance"), x1.dtype)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")


class Sum(AbstractTiled):
    """`k1 + k2 + ...`, whose parts are `terms`."""

    terms: tuple[AbstractKernel, ...]

    def short_name(self) -> str:
        return f"({' + '.join(term.short_name() for term in self.terms)})"

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return functools.reduce(operator.add, (term.evaluate_block(x1, x2) for term in self.terms))

    def evaluate_white(self, x: Inputs) -> Vector:
        return functools.reduce(operator.add, (term.evaluate_white(x) for term in self.terms))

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
        parts = (
            nested(f"terms[{i}]", term.search_ranges(scales)) for i, term in enumerate(self.terms)
        )
        return functools.reduce(operator.or_, parts)


class Product(AbstractTiled):
    """`k1 * k2 * ...`, whose parts are `factors`."""

    factors: tuple[AbstractKernel, ...]

    def short_name(self) -> str:
        return " * ".join(factor.short_name() for factor in self.factors)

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

    def check_inputs(self, x: np.ndarray) -> None:
        for factor in self.factors:
            factor.check_inputs(x)

    def scale_parameter_names(self) -> list[str] | None:
        i = self._scaled_factor()
        names = self.factors[i].scale_parameter_names()
        return names and [f"factors[{i}].{name}" for name in names]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        carrier, variance = self._scaled_factor(), scales.variance
        unit = scales._replace(variance=jnp.ones_like(variance), min_variance_fraction=1.0)
        ranges = {}
        for i, factor in enumerate(self.factors):
            if i != carrier:
                ranges |= nested(f"factors[{i}]", factor.search_ranges(unit))
                if not _trained_variances(factor):  # The carrier makes up for its size.
                    size = scales.data.average(factor.evaluate_diagonal(scales.data.x))
                    variance = variance / jnp.where(size > 0, size, 1)
        carried = self.factors[carrier].search_ranges(scales._replace(variance=variance))
        return ranges | nested(f"factors[{carrier}]", carried)

    def _scaled_factor(self) -> int:
        """The factor whose variance takes on the scale of the data."""
        trained = [_trained_variances(factor).values() for factor in self.factors]
        left_out = [[p.spec.several for p in own if p.spec.left_out] for own in trained]
        rank = [(bool(out), any(out), len(own)) for out, own in zip(left_out, trained, strict=True)]
        return rank.index(max(rank))


class OnColumns(AbstractTiled):
    """`kernel.on(columns)`."""

    kernel: AbstractKernel
    columns: tuple[Any, ...] = eqx.field(static=True)

    def short_name(self) -> str:
        return f"{self.kernel.short_name()}.on({list(self.columns)})"

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return self.kernel.evaluate_block(self.select(x1), self.select(x2))

    def evaluate_white(self, x: Inputs) -> Vector:
        return self.kernel.evaluate_white(self.select(x))

    def check_inputs(self, x: np.ndarray) -> None:
        self.kernel.check_inputs(self.select(x))

    def scale_parameter_names(self) -> list[str] | None:
        names = self.kernel.scale_parameter_names()
        return names and [f"kernel.{name}" for name in names]

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        self.select(scales.data.x)
        return nested("kernel", self.kernel.search_ranges(scales.on(self.columns)))

    def select(self, x: Any) -> Any:
        width = x.shape[1]
        if not all(isinstance(c, int) and -width <= c < width for c in self.columns):
            raise ValueError(
                f"The kernel is on columns {list(self.columns)}, but x has {width} unnamed "
                "column(s). Count from 0, or pass a table to select by name."
            )
        return x[:, np.asarray(self.columns)]


def bind[T](tree: T, inputs: Data | Points) -> T:
    """For each kernel in `tree`, resolve column names against a table and check concrete inputs."""
    if inputs.columns is not None:
        tree = by_position(tree, inputs.columns)
    if is_concrete(inputs.x):
        for node in jax.tree.leaves(tree, lambda node: isinstance(node, AbstractKernel)):
            if isinstance(node, AbstractKernel):
                node.check_inputs(np.asarray(inputs.x))
    return tree


def by_position[T](tree: T, names: ColumnNames) -> T:
    """`tree`, with the kernels in it selecting columns by position rather than by name."""

    def resolve(node: Any) -> Any:
        if not isinstance(node, OnColumns) or names is None:
            return node
        if unknown := [c for c in node.columns if isinstance(c, str) and c not in names]:
            raise ValueError(f"The kernel is on columns {unknown}, but x has {list(names)}.")
        columns = tuple(names.index(c) if isinstance(c, str) else c for c in node.columns)
        inner = tuple(names[c] for c in columns if -len(names) <= c < len(names))
        return OnColumns(by_position(node.kernel, inner), columns)

    return jax.tree.map(resolve, tree, is_leaf=lambda node: isinstance(node, OnColumns))


def _flatten(kind: type[Sum | Product], *kernels: AbstractKernel) -> tuple[AbstractKernel, ...]:
    field = "terms" if kind is Sum else "factors"
    groups = (getattr(k, field) if isinstance(k, kind) else (k,) for k in kernels)
    return tuple(part for group in groups for part in group)


def _trained_variances(kernel: AbstractKernel) -> dict[str, Parameter]:
    trained = ((name, p) for name, p in parameters(kernel).items() if not p.spec.fixed)
    return {name: p for name, p in trained if name.rpartition(".")[2] == "variance"}


def _one_free_scale(factors: Sequence[AbstractKernel]) -> tuple[AbstractKernel, ...]:
    """Fix at 1 each plain left-out variance that only rescales the carrier's."""
    carrier = Product(tuple(factors))._scaled_factor()

    def hold(factor: AbstractKernel) -> AbstractKernel:
        def visit(name: str, p: Parameter) -> Parameter:
            plain = not (p.bounds or p.spec.prior or p.spec.shared or p.spec.several)
            redundant = p.spec.left_out and plain and factor.scale_parameter_names() == [name]
            return p.replace(p.value, fixed=True) if redundant else p

        return map_parameters(visit, factor)

    return tuple(factor if i == carrier else hold(factor) for i, factor in enumerate(factors))


@compiled
def _gram(kernel: AbstractKernel, x1: Inputs, x2: Inputs | None) -> Matrix:
    kernel = cast(kernel, x1.dtype)
    if x2 is None:
        return add_diagonal(kernel.evaluate_matrix(x1, x1), kernel.evaluate_white(x1))
    return kernel.evaluate_matrix(x1, x2)


@compiled
def _diag(kernel: AbstractKernel, x: Inputs) -> Vector:
    kernel = cast(kernel, x.dtype)
    return kernel.evaluate_diagonal(x) + kernel.evaluate_white(x)
