"""How users declare parameters: `param`, `fixed` and `each`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import overload

import equinox as eqx
import jax

from gpjax_lite._typing import FieldValue, Inspected, UserArray
from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.data.labels import Labels
from gpjax_lite.data.tables import index_of
from gpjax_lite.parameters.module import HasParameters, is_declared, is_floating
from gpjax_lite.parameters.spec import (
    WEIGHT,
    HasLogProb,
    Parameter,
    ParameterLike,
    Prior,
    Relative,
    Spec,
    declared,
)
from gpjax_lite.runtime.trees import is_concrete


@overload
def param[T: eqx.Module](value: T, *, shared: bool = False, pooled: bool = False) -> T: ...
@overload
def param(
    value: ParameterLike = None,
    bounds: tuple[UserArray | None, UserArray | None] | None = None,
    prior: HasLogProb | Relative | None = None,
    shared: bool = False,
    pooled: bool = False,
) -> FieldValue: ...
def param(
    value: ParameterLike | eqx.Module = None,
    bounds: tuple[UserArray | None, UserArray | None] | None = None,
    prior: HasLogProb | Relative | None = None,
    shared: bool = False,
    pooled: bool = False,
) -> FieldValue:
    """Declare a trained parameter.

    Args:
        value: Its starting point, or None to choose one from the data.
        bounds: `(lower, upper)` in the user's units; either may be None.
        prior: Any object with `log_prob`, in the user's units. It replaces the default prior, and
            its support bounds the parameter. A `Relative` prior is in the units of the data.
        shared: In `fit_many`, fit one value to all datasets. `value` may then be a whole module.
        pooled: In `fit_many`, give each dataset its own value, under a prior that is learned from
            them all. `value` may be a whole module here too.

    Returns:
        What to pass in place of the value, as in `RBF(param(bounds=(1, 10)))`.

    Raises:
        ValueError: If `bounds` is not a pair, or `shared` is combined with `pooled` or `each`.
        TypeError: If a whole module is given `bounds` or a `prior`.

    Examples:
        >>> import gpjax_lite as gpl
        >>> kernel = gpl.RBF(lengthscale=gpl.param(2.0, bounds=(1, 10)))
        >>> print(kernel.lengthscale)
        2.0
    """
    if shared and pooled:
        raise ValueError("A parameter is shared, with one value for all, or pooled. Choose one.")
    if bounds is not None and (not hasattr(bounds, "__len__") or len(bounds) != 2):
        raise ValueError(f"bounds is {bounds!r}. Pass a pair (lower, upper).")
    if _is_module(value):
        if bounds is not None or prior is not None:
            raise TypeError("bounds and prior belong on single parameters, not on a whole module.")
        return _map_module(lambda p: p.replace(shared=shared, pooled=pooled), value)
    base = declared(value)
    if shared and base.spec.each_ndim is not None:
        raise ValueError("A shared parameter has one value for all datasets: drop each(...).")
    base = base.replace(prior=None, relative=None, shared=shared, pooled=pooled)
    if prior is not None:
        base = (
            base.replace(relative=prior)
            if isinstance(prior, Relative)
            else base.replace(prior=Prior(prior))
        )
    return dataclasses.replace(base, bounds=bounds)


@overload
def fixed[T: eqx.Module | Callable[..., object]](value: T) -> T: ...
@overload
def fixed(value: ParameterLike) -> FieldValue: ...
def fixed(value: object) -> FieldValue:
    """Hold a value, or every parameter of a module, at what it is now.

    A constant gets a zero gradient, so that no training loop moves it. A value that is being traced
    keeps its derivative.

    Args:
        value: A number or an array, or a kernel, mean, network or whole model.

    Returns:
        What to pass in its place, as in `Periodic(period=fixed(1.0))`.

    Raises:
        ValueError: If `value` is None.

    Examples:
        >>> import gpjax_lite as gpl
        >>> free, _ = gpl.unconstrain(gpl.Periodic(period=gpl.fixed(1.0)))
        >>> sorted(free)
        ['lengthscale', 'variance']
    """
    if value is None:
        raise ValueError("fixed needs a value, such as fixed(1.0).")
    if _is_module(value):
        return _map_module(lambda p: _fixed(p.replace(p.value)), value)
    return _fixed(declared(value))


def _fixed(parameter: Parameter) -> Parameter:
    was_constant = parameter.spec.fixed and not parameter.spec.traced
    return parameter.replace(fixed=True, traced=not (was_constant or is_concrete(parameter.value)))


def each(values: UserArray | Mapping[Inspected, UserArray]) -> FieldValue:
    """One value per dataset of a batch, along the first axis. Works inside `param` and `fixed`.

    A mapping, or the index of a pandas series or data frame, is matched to the datasets' ids.

    Args:
        values: An array with a first axis of datasets, or a mapping from their ids.

    Returns:
        What to pass as a parameter, as in `Periodic(period=fixed(each(periods)))`.

    Raises:
        ValueError: If `values` is a single number.
    """
    ids = list(values) if isinstance(values, Mapping) else index_of(values)
    values = list(values.values()) if isinstance(values, Mapping) else values
    values = as_numbers(values, "each(values)")
    if values.ndim == 0:
        raise ValueError("each(values) needs one value per dataset, and got a single number.")
    labels = None if ids is None else Labels(ids)
    return Parameter(values, spec=Spec(each_ndim=values.ndim - 1, labels=labels))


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
