"""Map parameters to unconstrained arrays and back."""

import math
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from gpjax_lite._typing import Number
from gpjax_lite.data.dataset import Data
from gpjax_lite.parameters.module import HasParameters, Visitor
from gpjax_lite.parameters.spec import WEIGHT, Parameter, completed

Free = dict[str, Float[Array, "..."]]

_INSET = 1e-6  # how far inside its bound a value that lies on it starts


class Bijector(NamedTuple):
    """From the real line onto an interval, entry by entry. Either limit may be infinite.

    It is the identity without limits, an exponential with one, and a sigmoid with two.
    """

    lower: Number = -math.inf
    upper: Number = math.inf

    def forward(self, z: Array) -> Array:
        lower, upper = self._limits
        return self._choose(
            neither=lambda: z,
            lower=lambda: lower + jnp.exp(self._only(0, z)),
            upper=lambda: upper - jnp.exp(-self._only(1, z)),
            both=lambda: lower + (upper - lower) * jax.nn.sigmoid(z),
        ).astype(z.dtype)

    def inverse(self, value: Array) -> Array:
        lower, upper = self._limits

        def log(distance: Array, width: Number = 1) -> Array:
            return jnp.log(jnp.where(distance > 0, distance, _INSET * width))

        return self._choose(
            neither=lambda: value,
            lower=lambda: log(value - lower),
            upper=lambda: -log(upper - value),
            both=lambda: log(value - lower, self._width) - log(upper - value, self._width),
        ).astype(value.dtype)

    def log_jacobian(self, z: Array) -> Array:
        """The log of `forward`'s derivative, which would underflow if it were taken first."""
        return self._choose(
            neither=lambda: jnp.zeros_like(z),
            lower=lambda: z,
            upper=lambda: -z,
            both=lambda: jnp.log(self._width) + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z),
        )

    def _choose(self, **cases: Callable[[], Array]) -> Array:
        """The case that suits each entry's limits. Limits that are plain floats trace only one."""
        neither, lower, upper, both = cases.values()
        if isinstance(self.lower, float) and isinstance(self.upper, float):
            has_lower, has_upper = self.lower > -math.inf, self.upper < math.inf
            return ((neither, upper), (lower, both))[has_lower][has_upper]()
        has_lower, has_upper = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        from_lower = jnp.where(has_upper, both(), lower())
        return jnp.where(has_lower, from_lower, jnp.where(has_upper, upper(), neither()))

    # The cases that an entry does not take must stay finite, or they would spoil its derivative.

    @property
    def _limits(self) -> tuple[Number, Number]:
        lower, upper = (
            end if isinstance(end, float) else jnp.where(jnp.isfinite(end), end, 0) for end in self
        )
        return lower, upper

    @property
    def _width(self) -> Array:
        return jnp.where(jnp.isfinite(self.upper - self.lower), self.upper - self.lower, 1)

    def _only(self, side: int, z: Array) -> Array:
        """`z` in the entries that have a limit on this side alone, and 0 in the others."""
        if isinstance(self.lower, float):
            return z
        return jnp.where(jnp.isfinite(self[side]) & ~jnp.isfinite(self[1 - side]), z, 0)


def unconstrain[T](model: T) -> tuple[Free, Callable[[Free], T]]:
    """The trained parameters as unconstrained arrays by name, and the function back to a model.

    Every finite value of the arrays gives a model that respects signs and bounds.

    Args:
        model: A model or a part of one, or any pytree that holds some, such as your own module,
            whose other floating arrays are trained as they are.

    Returns:
        A dict of arrays by parameter name, and a function that takes such a dict to a model.

    Raises:
        TypeError: If `model` holds training data, as a `Fit` does.

    Examples:
        >>> import gpjax_lite as gpl
        >>> free, rebuild = gpl.unconstrain(gpl.RBF(1.0, gpl.fixed(3.0)))
        >>> rebuild({"lengthscale": free["lengthscale"] + 1})
        RBF(lengthscale=2.7183, variance=fixed(3))
    """
    trained = ((name, p) for name, p in _declared(model).items() if not p.spec.fixed)
    free = {name: Bijector(*p.limits).inverse(jnp.asarray(p.value)) for name, p in trained}
    return free, eqx.Partial(_rebuild, model)


def _rebuild[T](model: T, free: Free) -> T:
    def visit(name: str, p: Parameter) -> Parameter:
        return p.replace(Bijector(*p.limits).forward(free[name])) if name in free else p

    return _map_parameters(visit, model)


def _declared(tree: PyTree) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    _map_parameters(found.setdefault, tree)
    return found


def _map_parameters[T](function: Visitor, tree: T) -> T:
    def visit(keys: jax.tree_util.KeyPath, node: object) -> object:
        path = jax.tree_util.keystr(keys).removeprefix(".")
        if isinstance(node, HasParameters):
            return node.map_parameters(function, path and f"{path}.")
        if isinstance(node, Parameter):  # from `fixed` or `param` on a module of the user's
            return function(path, completed(node, path.rpartition(".")[2], path)).value
        if isinstance(node, Data):
            raise TypeError(
                f"{path} holds data. Pass models and arrays: fit.model rather than a fit."
            )
        is_weight = eqx.is_inexact_array(node)
        return function(path, Parameter(node, spec=WEIGHT)).value if is_weight else node

    return jax.tree.map_with_path(
        visit, tree, is_leaf=lambda v: isinstance(v, HasParameters | Data)
    )
