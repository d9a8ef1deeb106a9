"""How users declare parameters: `param`, `fixed` and `each`."""

import dataclasses
from collections.abc import Callable
from typing import overload

import equinox as eqx
import jax

from gpjax_lite._typing import FieldValue, UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.parameters.module import HasParameters, is_declared, is_floating
from gpjax_lite.parameters.spec import (
    WEIGHT,
    HasLogProb,
    Parameter,
    ParameterLike,
    Prior,
    Spec,
    declared,
)


@overload
def param[T: eqx.Module](value: T, *, shared: bool = False) -> T: ...
@overload
def param(
    value: ParameterLike = None,
    bounds: tuple[UserArray | None, UserArray | None] | None = None,
    prior: HasLogProb | None = None,
    shared: bool = False,
) -> FieldValue: ...
def param(
    value: ParameterLike | eqx.Module = None,
    bounds: tuple[UserArray | None, UserArray | None] | None = None,
    prior: HasLogProb | None = None,
    shared: bool = False,
) -> FieldValue:
    """Declare a trained parameter.

    Args:
        value: Its starting point, or None to choose one from the data.
        bounds: `(lower, upper)` in the user's units; either may be None.
        prior: Any object with `log_prob`, in the user's units. It replaces the default prior, and
            its support bounds the parameter.
        shared: In `fit_many`, fit one value to all datasets. `value` may then be a whole module.
    """
    if bounds is not None and (not hasattr(bounds, "__len__") or len(bounds) != 2):
        raise ValueError(f"bounds is {bounds!r}. Pass a pair (lower, upper).")
    if _is_module(value):
        if bounds is not None or prior is not None:
            raise TypeError("bounds and prior belong on single parameters, not on a whole module.")
        return _map_module(lambda p: p.replace(shared=shared), value)
    base = declared(value)
    if shared and base.spec.each_ndim is not None:
        raise ValueError("A shared parameter has one value for all datasets: drop each(...).")
    base = base.replace(prior=None if prior is None else Prior(prior), shared=shared)
    return dataclasses.replace(base, bounds=bounds)


@overload
def fixed[T: eqx.Module | Callable[..., object]](value: T) -> T: ...
@overload
def fixed(value: ParameterLike) -> FieldValue: ...
def fixed(value: object) -> FieldValue:
    """Hold a value, or every parameter of a module, at what it is now."""
    if value is None:
        raise ValueError("fixed needs a value, such as fixed(1.0).")
    if _is_module(value):
        return _map_module(lambda p: p.replace(p.value, fixed=True), value)
    return declared(value).replace(fixed=True)


def each(values: UserArray) -> FieldValue:
    """One value per dataset of a batch, along the first axis. Works inside `param` and `fixed`."""
    values = as_numbers(values, "each(values)")
    if values.ndim == 0:
        raise ValueError("each(values) needs one value per dataset, and got a single number.")
    return Parameter(values, spec=Spec(each_ndim=values.ndim - 1))


def _is_module(value: object) -> bool:
    return callable(value) or isinstance(value, eqx.Module)


def _map_module[T](function: Callable[[Parameter], Parameter], module: T) -> T:
    """Redeclare each parameter of one of our modules, or each weight of any other."""

    def visit(leaf: object) -> object:
        if isinstance(leaf, HasParameters):
            return leaf.map_parameters(lambda _, p: function(p))
        leaf = Parameter(leaf, spec=WEIGHT) if is_floating(leaf) else leaf
        return function(leaf) if isinstance(leaf, Parameter) else leaf

    return jax.tree.map(visit, module, is_leaf=is_declared)
