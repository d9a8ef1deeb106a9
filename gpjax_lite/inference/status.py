"""Whether a result can be trusted: why a fit stopped, or what its inference method missed."""

import enum
from typing import overload

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from gpjax_lite._typing import AnyArray, CheckedArray, Scalar
from gpjax_lite.data.conversion import array_module
from gpjax_lite.runtime.trees import is_concrete


class ConvergenceWarning(UserWarning):
    """A result's `Status` is not `CONVERGED`."""


class Status(enum.IntEnum):
    """How a fit or a solve ended. In batches and under JAX transforms, an array of its integers.

    The integers are saved in files, so a new member takes the next one.
    """

    CONVERGED = 0
    CONSTANT = 1
    MAX_STEPS = 2
    DIVERGED = 3
    INTERRUPTED = 4
    EMPTY = 5
    BAD_DATA = 6
    FAILED = 7
    STALLED = 8
    UNCONVERGED_SOLVE = 9
    MISSED_MODE = 10
    COARSE_GRID = 11
    FEW_HARMONICS = 12
    FEW_NEIGHBOURS = 13

    @property
    def message(self) -> str:
        """What happened, and what to do about it."""
        return _MESSAGES[self]

    def __str__(self) -> str:
        return self.message

    def __format__(self, format_spec: str) -> str:
        return format(int(self), format_spec) if format_spec else self.message


RUNNING = -1

_MESSAGES = {
    Status.CONVERGED: "converged",
    Status.CONSTANT: "converged, but y is constant or has one value, so it shows no scale",
    Status.MAX_STEPS: "reached max_steps before converging; raise it, or fit the result again",
    Status.DIVERGED: (
        "stopped where the objective was no longer finite; lower the learning rate, or set bounds"
    ),
    Status.INTERRUPTED: "was interrupted; fit the result again to go on",
    Status.EMPTY: "had no observations, so the result is the prior",
    Status.BAD_DATA: "had NaN or inf in x, inf in y or an invalid y_std; drop or mend those rows",
    Status.FAILED: (
        "found no finite value of the objective; check the fixed values, the priors, and any "
        "kernel or mean of your own, and use float64 if variances may pass float32's range"
    ),
    Status.STALLED: (
        "stalled where the gradient is not small, so it may be short of the optimum; check that "
        "any kernel, mean or likelihood of your own is smooth, and use float64"
    ),
    Status.UNCONVERGED_SOLVE: "is inexact, as an iterative solve did not converge",
    Status.MISSED_MODE: (
        "is unreliable, as Laplace() did not reach the mode of the latent values; it needs a "
        "log_prob that is smooth in f, which SVGP(inducing) does not"
    ),
    Status.COARSE_GRID: (
        "is inexact, as the grid is too coarse; raise grid_size until a lengthscale spans several "
        "nodes, leave out far points that stretch the grid, or use inference=Iterative()"
    ),
    Status.FEW_HARMONICS: (
        "has a periodic lengthscale that is the shortest its harmonics resolve, and a sharper "
        "pattern may fit better; raise the harmonics of StateSpace"
    ),
    Status.FEW_NEIGHBOURS: (
        "predicts much less precisely than the data allow, as the rows that inform one term of the "
        "kernel are far apart in another; use inference=Iterative() or SGPR(inducing)"
    ),
}


def as_status(code: Int[AnyArray, "*batch"]) -> Status | Int[AnyArray, "*batch"]:
    """A `Status`, or the array of integers where there is no single concrete value."""
    return Status(int(code)) if is_concrete(code) and np.ndim(code) == 0 else code


@overload
def is_converged(code: Status) -> bool: ...
@overload
def is_converged[T: (Array, np.ndarray)](code: T) -> T: ...
def is_converged(code: Status | AnyArray) -> bool | AnyArray:
    return code <= Status.CONSTANT


@overload
def is_failed(code: Status) -> bool: ...
@overload
def is_failed[T: (Array, np.ndarray)](code: T) -> T: ...
def is_failed(code: Status | AnyArray) -> bool | AnyArray:
    """Whether there is no result at all."""
    return (code == Status.BAD_DATA) | (code == Status.FAILED)


def unless(holds: Bool[Array, ""], status: Status) -> Scalar:
    """The `diagnosis` of an `Evidence`: `CONVERGED` if a check holds, and otherwise `status`."""
    return jnp.where(holds, float(Status.CONVERGED), float(status))


def diagnosed(code: AnyArray, diagnosis: AnyArray | float) -> CheckedArray:
    """The status of a search or, if that converged, any fault in its inference `diagnosis`."""
    xp = array_module(code, diagnosis)
    status, fault = xp.asarray(code), xp.asarray(diagnosis)
    return xp.where(is_converged(status) & (fault > 0), fault.astype(status.dtype), status)
