"""Check a kernel: whether it is a covariance, how well conditioned, and how smooth."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from gpjax_lite._typing import Inputs, Scalar, UserArray
from gpjax_lite.data.reading import read_points
from gpjax_lite.linalg.cholesky import add_diagonal
from gpjax_lite.linalg.rounding import epsilon, is_covariance
from gpjax_lite.model.kernels.base import AbstractKernel, bind
from gpjax_lite.model.kernels.differences import differences, spaced
from gpjax_lite.parameters.module import short_name
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.tables import Table, Tabular, number
from gpjax_lite.runtime.trees import cast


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


def diagnose(kernel: AbstractKernel, x: UserArray) -> Diagnosis:
    """Examine `kernel(x)`, and the smoothness of the kernel's draws near `x`.

    Args:
        kernel: Any kernel, such as one of your own.
        x: Inputs, of shape `(n,)` or `(n, d)`, or a table.

    Returns:
        A `Diagnosis`, whose `valid` says whether the kernel is a covariance at these inputs.

    Raises:
        TypeError: If `kernel` is not a kernel.
        ValueError: If `x` has no rows, or an input is NaN or infinite.
    """
    if not isinstance(kernel, AbstractKernel):
        raise TypeError(f"kernel is a {short_name(kernel)}. Pass a kernel, such as gp.kernel.")
    points = read_points(x)
    if (n := len(points.x)) == 0:
        raise ValueError("x has no rows. Pass some points that are typical of your inputs.")
    require_memory(4 * n**2, points.x.dtype, f"Diagnosing {n:,} points", "Pass fewer rows.")
    return _diagnose(bind(kernel, points), points.x)


@compiled
def _diagnose(kernel: AbstractKernel, x: Inputs) -> Diagnosis:
    kernel = cast(kernel, x.dtype)
    gram = add_diagonal(kernel.evaluate_matrix(x, x), kernel.evaluate_white(x))
    eigenvalues = jnp.linalg.eigvalsh(gram)
    smallest, largest = eigenvalues[0], jnp.abs(eigenvalues).max()
    rounding = epsilon(x.dtype) * largest
    valid = jnp.asarray(is_covariance(gram, 10 * len(x) ** 0.5 * rounding))
    least = jnp.abs(eigenvalues).min()
    condition = jnp.where(least > rounding, largest / least, jnp.inf)
    slopes = differences(kernel, spaced(x)).slope.min(0)
    return Diagnosis(valid, smallest, condition, jnp.where(jnp.isnan(largest), jnp.nan, slopes))
