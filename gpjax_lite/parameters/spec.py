"""What is known about a parameter besides its value: domain, bounds, prior and role."""

import dataclasses
import math
from collections.abc import Hashable
from typing import NamedTuple, Protocol

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from gpjax_lite._typing import CheckedArray, FieldValue, UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.data.labels import Labels
from gpjax_lite.data.tables import labels_of
from gpjax_lite.parameters.support import support
from gpjax_lite.runtime.trees import is_concrete


class Domain(NamedTuple):
    """The values at which a parameter has a meaning."""

    lower: float = -math.inf
    upper: float = math.inf
    includes_lower: bool = False

    def __str__(self) -> str:
        limits = ["finite"]
        if self.lower > -math.inf:
            limits.append(f"{'at least' if self.includes_lower else 'above'} {self.lower:g}")
        if self.upper < math.inf:
            limits.append(f"at most {self.upper:g}")
        return " and ".join(limits)


REAL, POSITIVE, NONNEGATIVE = Domain(), Domain(0.0), Domain(0.0, includes_lower=True)


class HasLogProb(Protocol):
    """A distribution from any library, such as NumPyro or Distrax."""

    def log_prob(self, value: Array, /) -> ArrayLike: ...


class Prior:
    """A distribution that compares by value, so that equal priors share compiled code."""

    def __init__(self, distribution: HasLogProb):
        if not hasattr(distribution, "log_prob"):
            raise TypeError(f"prior needs a log_prob method, and {distribution!r} has none.")
        self.distribution = distribution
        leaves, structure = jax.tree.flatten(distribution)
        self._key = (structure, *(_comparable(leaf) for leaf in leaves))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Prior) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _comparable(leaf: object) -> Hashable:
    if isinstance(leaf, Array | np.ndarray | np.generic | int | float) and is_concrete(leaf):
        return np.shape(leaf), np.asarray(leaf).tobytes()
    return id(leaf)


@dataclasses.dataclass(frozen=True)
class Relative:
    """A log-normal prior whose median is a multiple of a scale of the data, so it has no unit.

    That scale is the span of x for a lengthscale, and 1 for a pure number. For a variance it is
    that of y, or the kernel's whole variance if no variance is fixed. It takes the place of the
    default prior, and its median is the one start, so a fit with such priors is quick.

    Args:
        median: The multiple.
        width: The standard deviation of the log.
    """

    median: float
    width: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.median < math.inf and 0 < self.width < math.inf):
            raise ValueError(f"{self} needs a median and a width above 0.")


@dataclasses.dataclass(frozen=True)
class Spec:
    """Everything about a parameter that is not a number."""

    domain: Domain | None = None  # None until the field that receives it decides
    default: float | None = None  # the placeholder of a left-out value; None once it is given
    fixed: bool = False
    shared: bool = False
    prior: Prior | None = None
    weight: bool = False  # an inducing point or a weight of a nested network
    several: bool = False  # a variance that, if left out, gets one value per component or output
    each_ndim: int | None = None  # after `each`: the number of axes in one dataset's value
    labels: Labels | None = None  # of the first axis: ids after `each`, and otherwise columns
    traced: bool = False  # whether it was fixed at a traced value, which keeps its derivative
    pooled: bool = False
    relative: Relative | None = None
    common: bool = False  # in a batch: a network's weight, stored once for all the datasets

    @property
    def left_out(self) -> bool:
        return self.default is not None

    @property
    def positive(self) -> bool:
        return self.domain is not None and self.domain.lower >= 0


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A value with its bounds and its `Spec`."""

    value: CheckedArray = None  # as the user typed it, until `completed` has checked it
    bounds: tuple[CheckedArray, ...] | None = None  # (lower, upper)
    spec: Spec = Spec()

    def replace(self, value: UserArray | None = None, **spec: object) -> "Parameter":
        """A copy with changes to the spec and, if one is given, a new value."""
        if value is None:
            return Parameter(self.value, self.bounds, dataclasses.replace(self.spec, **spec))
        return Parameter(value, self.bounds, dataclasses.replace(self.spec, default=None, **spec))

    def without_ids(self) -> "Parameter":
        """A copy that no longer says that its first axis is one of datasets."""
        return self if self.spec.each_ndim is None else self.replace(each_ndim=None, labels=None)

    @property
    def limits(self) -> tuple[CheckedArray, ...]:
        """The bounds if there are any; otherwise the ends of the domain."""
        return self.bounds or (self.spec.domain or REAL)[:2]


ParameterLike = UserArray | Parameter | None  # what a constructor takes for a parameter


def declared(value: object) -> Parameter:
    return value if isinstance(value, Parameter) else Parameter(value)


def positive(value: ParameterLike) -> FieldValue:
    """Field converter for a parameter above 0."""
    return within(POSITIVE, value)


def nonnegative(value: ParameterLike) -> FieldValue:
    """Field converter for a variance."""
    return within(NONNEGATIVE, value)


def real(value: ParameterLike) -> FieldValue:
    """Field converter for a parameter of either sign."""
    return within(REAL, value)


def within(domain: Domain, value: ParameterLike) -> FieldValue:
    return declared(value).replace(domain=domain)


WEIGHT = Spec(REAL, weight=True)  # of a floating leaf that nobody declared
_BY_NAME = {"lengthscale": POSITIVE, "period": POSITIVE, "variance": NONNEGATIVE}


def completed(parameter: Parameter, key: str, label: str) -> Parameter:
    """Settle a declaration's domain, bounds and default, and check its value against them."""
    spec, bounds = parameter.spec, None
    domain = spec.domain or _BY_NAME.get(key, REAL)
    if spec.prior is not None and is_concrete(parameter.value, parameter.bounds):
        parameter = _within_support(parameter, spec.prior, domain, label)
    if parameter.bounds is not None:
        lower, upper = (
            _floats(end if bound is None else bound, f"The bounds of {label}")
            for bound, end in zip(parameter.bounds, domain[:2], strict=True)
        )
        if is_concrete(lower, upper):
            if not np.all((domain.lower <= lower) & (lower < upper) & (upper <= domain.upper)):
                raise ValueError(
                    f"{label} has bounds ({lower}, {upper}). The lower must be below the upper, "
                    f"and the value must be {domain}."
                )
            if spec.domain is None and domain == REAL and np.all(lower > 0):
                domain = POSITIVE
        bounds = (jnp.asarray(lower), jnp.asarray(upper))
    if spec.relative and domain.lower < 0:
        raise ValueError(f"{label} may be negative, and a Relative prior is for positive values.")
    default = None if parameter.value is not None else spec.default or float(domain.lower >= 0)
    value = _floats(parameter.value if default is None else default, label)
    if default is None and is_concrete(value, bounds):
        _check(value, domain, bounds, label)
    labels = spec.labels or (Labels(names) if (names := labels_of(parameter.value)) else None)
    spec = dataclasses.replace(spec, domain=domain, default=default, labels=labels)
    return Parameter(jnp.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype)), bounds, spec)


def _within_support(parameter: Parameter, prior: Prior, domain: Domain, label: str) -> Parameter:
    """The parameter, bounded wherever its prior ends inside its domain."""
    start = np.ones(1) if parameter.value is None else _floats(parameter.value, label)
    found = support(prior.distribution.log_prob, np.asarray(start))
    if found[0] <= domain.lower and found[1] >= domain.upper:
        return parameter
    # A start on the very edge of the support stays valid.
    lower = min(found[0], start.min()) if np.isclose(found[0], start.min()) else found[0]
    upper = max(found[1], start.max()) if np.isclose(found[1], start.max()) else found[1]
    ends = zip(parameter.bounds or (None, None), domain[:2], strict=True)
    own = [_floats(end if bound is None else bound, label) for bound, end in ends]
    bounds = np.maximum(own[0], lower), np.minimum(own[1], upper)
    return dataclasses.replace(parameter, bounds=bounds)


def _floats(value: UserArray, label: str) -> CheckedArray:
    value = as_numbers(value, label)
    return value if eqx.is_inexact_array(value) else value.astype(jnp.result_type(float))


def _check(
    value: np.ndarray, domain: Domain, bounds: tuple[Array, Array] | None, label: str
) -> None:
    above = value >= domain.lower if domain.includes_lower else value > domain.lower
    if not np.all(above & (value <= domain.upper) & np.isfinite(value)):
        raise ValueError(f"{label} is {value}, but must be {domain}.")
    if bounds is not None:
        lower, upper = map(np.asarray, bounds)
        value = value.astype(lower.dtype)
        if not np.all((lower <= value) & (value <= upper)):
            raise ValueError(
                f"{label} is {value}, outside its bounds ({lower}, {upper}). "
                "Start inside them, or leave the value out."
            )


Bounds = tuple[Array, Array]
