"""Check a kernel: whether it is a covariance, how well conditioned, and how smooth."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from gpjax_lite.compilation import cast, compiled
from gpjax_lite.data import read_points
from gpjax_lite.display import Table, Tabular, formula, number
from gpjax_lite.kernels.base import AbstractKernel, Inputs, Scalar, bind
from gpjax_lite.linalg.blocks import require_memory
from gpjax_lite.linalg.cholesky import add_diagonal

_POINTS = 8  # at which differences are taken
_STEPS = 96  # doublings of the step, from the least that the inputs resolve
_STENCILS = np.array([[-1.0, 1.0, 0.0], [1.0, -2.0, 1.0]])


class Diagnosis(Tabular):
    """The result of `diagnose`.

    Attributes:
        valid: Whether the Gram matrix is symmetric and positive semi-definite, up to rounding.
        smallest_eigenvalue: Of the Gram matrix.
        condition_number: Of the Gram matrix; infinite if it is singular in this precision.
        slopes: The log-log slopes of a draw's mean squared first and second differences against
            a small step, along its roughest column. Smooth functions have 2 and 4.
    """

    valid: Bool[Array, ""]
    smallest_eigenvalue: Scalar
    condition_number: Scalar
    slopes: Float[Array, "2"]

    @property
    def smoothness(self) -> Scalar:
        """The Matérn ν that is as smooth, up to 2. Draws have a derivative if it is above 1."""
        return self.slopes[..., 1] / 2

    def _table(self) -> Table:
        names = ("valid", "smallest_eigenvalue", "condition_number", "slopes", "smoothness")
        rows = [(name, number(getattr(self, name), digits=3)) for name in names]
        rows[0] = ("valid", str(self.valid))
        return Table(["Diagnosis"], [("property", "value"), *rows])


def diagnose(kernel: AbstractKernel, x: Any) -> Diagnosis:
    """Examine `kernel(x)`, and the smoothness of the kernel's draws near `x`."""
    if not isinstance(kernel, AbstractKernel):
        raise TypeError(f"kernel is a {formula(kernel)}. Pass a kernel, such as gp.kernel.")
    points = read_points(x)
    if (n := len(points.x)) == 0:
        raise ValueError("x has no rows. Pass some points that are typical of your inputs.")
    require_memory(4 * n**2, points.x.dtype, f"Diagnosing {n:,} points", "Pass fewer rows.")
    return _diagnose(bind(kernel, points), points.x)


@compiled
def _diagnose(kernel: AbstractKernel, x: Inputs) -> Diagnosis:
    kernel = cast(kernel, x.dtype)
    gram = add_diagonal(kernel.gram(x, x), kernel.white(x))
    eigenvalues = jnp.linalg.eigvalsh(gram)
    smallest, largest = eigenvalues[0], jnp.abs(eigenvalues).max()
    rounding = jnp.finfo(x.dtype).eps * largest
    tolerance = 10 * len(x) ** 0.5 * rounding
    valid = (smallest >= -tolerance) & (jnp.abs(gram - gram.T).max() <= tolerance)
    least = jnp.abs(eigenvalues).min()
    condition = jnp.where(least > rounding, largest / least, jnp.inf)
    slopes = differences(kernel, spaced(x)).slope.min(0)
    return Diagnosis(valid, smallest, condition, jnp.where(jnp.isnan(largest), jnp.nan, slopes))


class Differences(NamedTuple):
    """For each column and each of two orders, at the least step that rounding does not blur."""

    step: Float[Array, "d 2"]  # NaN if there is none: draws are flat or straight in that column
    mean_square: Float[Array, "d 2"]
    slope: Float[Array, "d 2"]


def spaced(x: Inputs) -> Inputs:
    """A few rows from all over `x`."""
    return x[np.linspace(0, len(x) - 1, _POINTS).round().astype(int)]


def differences(kernel: AbstractKernel, x: Inputs) -> Differences:
    """The mean squared forward differences of draws at `x`, worked out from the kernel."""
    eps, stencils = float(jnp.finfo(x.dtype).eps), _STENCILS.astype(x.dtype)

    def along(direction: Array) -> Differences:
        size = jnp.abs(x @ direction).max()
        power = jnp.frexp(jnp.where(size > 0, size, 1) * eps**0.75)[1]
        steps = jnp.ldexp(jnp.ones(_STEPS, x.dtype), power + np.arange(_STEPS, dtype="i4"))

        def moments(step: Array) -> tuple[Array, Array]:
            offsets = step * jnp.outer(np.arange(3, dtype=x.dtype), direction)
            blocks = jax.vmap(lambda p: kernel.tile(p[None] + offsets, p[None] + offsets))(x)
            squares = jnp.einsum("oi,nij,oj->no", stencils, blocks, stencils)
            return squares.mean(0), eps**0.6 * jnp.abs(blocks).mean()

        squares, least = jax.lax.map(moments, steps)
        resolved = squares[1:-1] > least[1:-1, None]
        k, orders = jnp.argmax(resolved, axis=0) + 1, np.arange(2)
        before, found, after = (squares[k + shift, orders] for shift in (-1, 0, 1))
        # A jump from nothing marks a column of categories, which has no smoothness.
        varies = resolved.any(0) & (before > found / 1000)
        slope = jnp.where(varies, jnp.log2(after / found), jnp.array([2, 4], x.dtype))
        return Differences(jnp.where(varies, steps[k], jnp.nan), found, slope)

    return jax.lax.map(along, jnp.eye(x.shape[1], dtype=x.dtype))
