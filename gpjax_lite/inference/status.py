"""Why a fit stopped."""

import enum


class Status(enum.IntEnum):
    """Why a fit stopped. In batches and under JAX transforms, an integer array of these."""

    CONVERGED = 0
    CONSTANT = 1
    MAX_STEPS = 2
    DIVERGED = 3
    INTERRUPTED = 4
    EMPTY = 5
    BAD_DATA = 6
    FAILED = 7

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
}
