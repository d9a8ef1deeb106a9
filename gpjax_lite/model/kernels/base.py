"""The kernel interface."""

import abc
import math
import numbers
import types
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import ClassVar, TypeGuard, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, PRNGKeyArray

from gpjax_lite._typing import (
    ColumnNames,
    Covariance,
    Inputs,
    Matrix,
    Point,
    Scalar,
    UserArray,
    Vector,
)
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.precision import working_dtype
from gpjax_lite.data.reading import read_points
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.model.categories import Categories, categories_of
from gpjax_lite.model.kernels.pairs import evaluate_pairs
from gpjax_lite.model.kernels.random_features import fourier_features
from gpjax_lite.model.kernels.spectra import SpectralSample
from gpjax_lite.model.kernels.state_space import StateSpaceForm
from gpjax_lite.parameters.declare import fixed
from gpjax_lite.parameters.module import (
    Parametrised,
    holding_constants,
    in_column_order,
    parameters,
)
from gpjax_lite.parameters.periodogram import period_range
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.chunking import map_rows, rows_at_once
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import cast, is_concrete


class AbstractKernel(Parametrised):
    """A covariance function. Subclass it with some fields and `evaluate`.

    Fields are positive parameters unless wrapped in `param` or declared static.

    Examples:
        >>> import jax.numpy as jnp, gpjax_lite as gpl
        >>> class Cauchy(gpl.AbstractKernel):
        ...     lengthscale: float
        ...
        ...     def evaluate(self, x1, x2):
        ...         return 1 / (1 + jnp.sum(((x1 - x2) / self.lengthscale) ** 2))
        >>> print(Cauchy(2.0)([0.0], [0.0, 2.0, 4.0]).round(2))
        [[1.  0.5 0.2]]
    """

    # Facts that inference may rely on. None means that the kernel is tested numerically.
    is_stationary: ClassVar[bool | None] = None
    is_differentiable: ClassVar[bool | None] = None  # whether draws have a derivative
    # Whether it is `variance` times a product over columns, each 1 where both inputs are 1.
    is_separable: ClassVar[bool] = False
    is_white: ClassVar[bool] = False  # whether it is zero between different rows
    reads_inputs: ClassVar[bool] = True
    has_exact_features: ClassVar[bool] = False  # if so, it takes no share of the random ones

    __array_ufunc__ = None  # Makes `numpy_number * kernel` call `__rmul__`.

    def __init_subclass__(cls, **options: object) -> None:
        """Refuse a new formula that only some of the ways to evaluate a kernel would follow."""
        super().__init_subclass__(**options)
        is_built_in = getattr(cls.evaluate_block, "__final__", False)
        for name in ["evaluate_matrix"] + ["evaluate_diagonal"] * is_built_in:
            if name in vars(cls) and "evaluate_block" not in vars(cls):
                raise TypeError(
                    f"{cls.__name__} overrides {name}, which inference does not always call. "
                    "Subclass AbstractKernel, and define evaluate."
                )

    @abc.abstractmethod
    def evaluate(self, x1: Point, x2: Point) -> Scalar:
        """The covariance of two points.

        Args:
            x1: One point, of shape `(d,)`.
            x2: Another, of the same shape.

        Returns:
            A scalar, in the units of y squared.
        """

    @final
    def __call__(self, x1: UserArray, x2: UserArray | None = None) -> Matrix:
        """The Gram matrix. With one argument, it includes any `White` term.

        Args:
            x1: Inputs, of shape `(n,)` or `(n, d)`, or a table.
            x2: Other inputs, with m rows.

        Returns:
            The covariances, of shape `(n, m)`, or `(n, n)` without `x2`.

        Raises:
            ValueError: If shapes or columns do not match, or an input is NaN or infinite.
            MemoryError: If the matrix does not fit in memory.
        """
        first = read_points(x1, "x1", may_shift=lambda: is_shift_invariant_kernel(self))
        second = first if x2 is None else read_points(x2, "x2", like=first, promote=True)
        shape, dtype = (len(first.x), len(second.x)), working_dtype(first.x, second.x)
        require_memory(shape[0] * shape[1], dtype, f"A Gram matrix {shape}", "Pass fewer rows.")
        kernel = bind(bind(holding_constants(self), first), second)
        return _gram(kernel, first.x.astype(dtype), None if x2 is None else second.x.astype(dtype))

    @final
    def diag(self, x: UserArray) -> Vector:
        """The diagonal of `kernel(x)`, without the rest of the matrix.

        Args:
            x: Inputs, of shape `(n,)` or `(n, d)`, or a table.

        Returns:
            The prior variances, of shape `(n,)`, with any `White` term.

        Raises:
            ValueError: If shapes or columns do not match, or an input is NaN or infinite.
        """
        points = read_points(x, may_shift=lambda: is_shift_invariant_kernel(self))
        return _diag(bind(holding_constants(self), points), points.x)

    def on(self, columns: int | str | slice | Iterable[int | str]) -> "AbstractKernel":
        """This kernel on some columns only, given by position or, for tables, by name.

        Args:
            columns: A position or a name, or several.

        Returns:
            A kernel that takes all the columns, and reads only these.

        Raises:
            ValueError: If `columns` is empty, holds anything else, or is a slice with an open end.

        Examples:
            >>> import gpjax_lite as gpl
            >>> kernel = gpl.RBF(1.0, 1.0).on(0) + 2 * gpl.Matern12(1.0, 1.0).on(1)
            >>> print(kernel([[0.0, 0.0]], [[0.0, 0.0], [0.0, 50.0], [50.0, 0.0]]).round(2))
            [[3. 1. 2.]]
        """
        if isinstance(columns, slice):
            if columns.stop is None or columns.stop < 0 or (columns.start or 0) < 0:
                raise ValueError(f"on({columns}) has an open end. List the columns instead.")
            columns = range(columns.stop)[columns]
        chosen = np.atleast_1d(np.array(columns, object)).tolist()
        if not chosen or any(np.asarray(column).dtype.kind not in "iuU" for column in chosen):
            raise ValueError(f"on({columns!r}) needs one or more column positions or names.")
        return _algebra().OnColumns(self, tuple(np.asarray(column).item() for column in chosen))

    def __add__(self, other: object) -> "AbstractKernel":
        if _is_operand(other):
            return _algebra().add(self, other)
        return self if isinstance(other, int) and other == 0 else NotImplemented  # for `sum`

    def __mul__(self, other: object) -> "AbstractKernel":
        if isinstance(other, numbers.Real | Parameter) or eqx.is_array(other):
            variance = other if isinstance(other, Parameter) else fixed(Parameter(other))
            other = _algebra().Constant(variance)
        if _is_operand(other):
            return _algebra().multiply(self, other)
        return NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    # Define any of the next three to use the kernel with the methods that need it.

    def sample_spectrum(self, key: PRNGKeyArray, count: int, x: Inputs) -> SpectralSample:
        """A weighted sample from the spectrum of a stationary kernel.

        Args:
            key: A key from `jax.random.key`.
            count: How many frequencies.
            x: Inputs of shape `(n, d)`. Only their width and dtype matter.

        Returns:
            Angular frequencies ω, `(count, d)`, and variances v, `(count,)`, such that
            `Σ v cos(ω · (a - b))` averages to `k(a, b)`.

        Raises:
            Unsupported: If the kernel does not define it.
        """
        raise Unsupported(
            f"{type(self).__name__} has no known spectrum, so it has no random features. Give it a "
            "method sample_spectrum(key, count, x) or random_features(key, count, x); or else use "
            "sample for draws, and inference=Exact() or SGPR(inducing)."
        )

    def random_features(self, key: PRNGKeyArray, count: int, x: Inputs) -> Matrix | list[Matrix]:
        """Features Φ of each row, such that `Φ Φᵀ` averages to the Gram matrix.

        By default they are random Fourier features, from `sample_spectrum`.

        Args:
            key: A key from `jax.random.key`. For a fixed one, Φ must be smooth in the parameters.
            count: About how many features.
            x: Checked inputs, of shape `(n, d)`.

        Returns:
            A matrix with n rows, or a list of blocks of its columns, each of which spreads its
            variance evenly.

        Raises:
            Unsupported: If the kernel has neither features of its own nor a spectrum.
        """
        return fourier_features(self.sample_spectrum(key, math.ceil(count / 2), x), x)

    def state_space(self) -> StateSpaceForm:
        """The kernel on one column as a Gaussian Markov process, for `StateSpace`."""
        raise Unsupported(f"{self.short_name()} has no state-space form.")

    @property
    def has_state_space(self) -> bool:
        """Whether the kernel's class defines `state_space`."""
        return type(self).state_space is not AbstractKernel.state_space

    # The rest is for inference and fitting. Each method has a default that works for any kernel.

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        """`evaluate` on all pairs of rows of `x1` and `x2` at once, for inputs small enough."""
        return evaluate_pairs(self, x1[:, None], x2[None])

    def evaluate_matrix(self, x1: Inputs, x2: Inputs) -> Matrix:
        """`evaluate_block(x1, x2)` for inputs of any size, a few rows of `x1` at a time."""
        return map_rows(
            lambda x: self.evaluate_block(x, x2), x1, size=rows_at_once(len(x2), 2**17, 8)
        )

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        """The diagonal of `evaluate_matrix(x, x)`."""
        return evaluate_pairs(self, x, x)

    @final
    def evaluate_covariance(self, x: Inputs, full_cov: bool) -> Covariance:
        """The prior covariance at `x`: `(n, n)` with `full_cov`, or else its diagonal, `(n,)`."""
        return self.evaluate_matrix(x, x) if full_cov else self.evaluate_diagonal(x)

    def evaluate_white(self, x: Inputs) -> Vector:
        """The variance that `White` terms add to each row of `x`, independently of other rows."""
        return jnp.zeros(len(x), x.dtype)

    def check_inputs(self, x: Float[np.ndarray, "n d"]) -> None:
        """Raise `ValueError` if concrete inputs `x`, `(n, d)`, lie outside the kernel's domain."""

    def scale_parameter_names(self) -> list[str] | None:
        """Trained parameters that, multiplied by c together, multiply the kernel by c."""
        return None

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        """Where to look for each parameter, by name, given the data's `scales`.

        The default knows the fields `lengthscale`, `variance` and `period`.
        """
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

    def split_terms(self) -> tuple["AbstractKernel", ...]:
        """The kernels that add up to this one."""
        return (self,)

    def count_outputs(self) -> int | None:
        """If its one column tells several outputs apart, how many there are."""
        return None

    def resolve_columns(self, names: tuple[Hashable, ...]) -> "AbstractKernel":
        """The kernel, selecting by position wherever it selects among `names` by name."""
        return in_column_order(map_inner(lambda k: k.resolve_columns(names), self), names)

    def with_categories(self, categories: Categories) -> "AbstractKernel":
        """The kernel, knowing that the columns in `categories` hold codes that have no order.

        Raises:
            Unsupported: If it reads such a column, and needs numbers.
        """
        if not (categories and self.reads_inputs):
            return self
        raise Unsupported(
            f"{self.short_name()} needs numbers, and the column {categories[0].name!r} holds "
            "categories. Give it the other columns with .on(...), and multiply it by a kernel "
            f"such as Matern52().on({categories[0].name!r})."
        )


class AbstractBlockKernel(AbstractKernel):
    """A kernel defined by `evaluate_block`, because blocks are cheaper than single pairs."""

    is_differentiable: ClassVar[bool | None] = True

    @final
    def evaluate(self, x1: Point, x2: Point) -> Scalar:
        return self.evaluate_block(jnp.reshape(x1, (1, -1)), jnp.reshape(x2, (1, -1)))[0, 0]

    @abc.abstractmethod
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix: ...

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return jax.vmap(self.evaluate)(x, x)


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


def is_kernel(node: object) -> bool:
    return isinstance(node, AbstractKernel)


def nested_kernels(kernel: AbstractKernel) -> Iterator[AbstractKernel]:
    """`kernel`, and every kernel inside it."""
    yield kernel
    for inner in filter(is_kernel, jax.tree.leaves(list(vars(kernel).values()), is_kernel)):
        yield from nested_kernels(inner)


def is_shift_invariant_kernel(kernel: AbstractKernel) -> bool:
    """Whether it is known to depend only on differences of inputs, and on indices of outputs."""
    algebra = _algebra()
    return all(
        isinstance(k, algebra.Sum | algebra.Product | algebra.OnColumns)
        or (k.is_stationary or k.is_white or not k.reads_inputs or k.count_outputs())
        for k in nested_kernels(kernel)
    )


def bind[T](tree: T, inputs: Data | Points) -> T:
    """For each kernel in `tree`, resolve column names against a table and check concrete inputs."""
    tree = by_position(tree, inputs.schema.names)
    if categories := categories_of(inputs.schema):
        tree = map_kernels(lambda kernel: kernel.with_categories(categories), tree)
    if is_concrete(inputs.x):
        for kernel in filter(is_kernel, jax.tree.leaves(tree, is_kernel)):
            type(kernel).check_inputs(kernel, np.asarray(inputs.x))
    return tree


def by_position[T](tree: T, names: ColumnNames) -> T:
    """`tree`, with the kernels in it selecting columns by position rather than by name."""
    return tree if names is None else map_kernels(lambda k: k.resolve_columns(names), tree)


def map_kernels[T](function: Callable[[AbstractKernel], AbstractKernel], tree: T) -> T:
    """`tree`, with `function` applied to each outermost kernel."""
    return jax.tree.map(lambda v: function(v) if is_kernel(v) else v, tree, is_leaf=is_kernel)


def map_inner(
    function: Callable[[AbstractKernel], AbstractKernel], kernel: AbstractKernel
) -> AbstractKernel:
    children, structure = eqx.tree_flatten_one_level(kernel)
    return structure.unflatten(map_kernels(function, children))


def _is_operand(other: object) -> TypeGuard[AbstractKernel]:
    if isinstance(other, type) and issubclass(other, AbstractKernel):
        raise TypeError(f"{other.__name__} is a class. Write {other.__name__}().")
    return isinstance(other, AbstractKernel)


def _algebra() -> types.ModuleType:
    """Sums and products subclass `AbstractKernel`, so their module can only be imported late."""
    from gpjax_lite.model.kernels import algebra

    return algebra
