"""Modules whose fields are plain arrays, with each parameter's declaration kept alongside."""

import dataclasses
import datetime
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite.data.conversion import as_numbers
from gpjax_lite.parameters.declare import (
    NONNEGATIVE,
    POSITIVE,
    REAL,
    Domain,
    Parameter,
    Prior,
    Spec,
    declared,
)
from gpjax_lite.runtime.trees import is_concrete

_WEIGHT = Spec(REAL, weight=True)
_BY_NAME = {"lengthscale": POSITIVE, "period": POSITIVE, "variance": NONNEGATIVE}


class Parametrised(eqx.Module):
    """Base of every part of a model. Construction turns each numeric field into an array."""

    field_domain: ClassVar[Domain] = POSITIVE  # for a number that is not wrapped in `param`

    _specs: tuple[tuple[str, Spec], ...] = eqx.field(
        static=True, default=(), init=False, repr=False
    )
    _bounds: dict[str, Any] | None = eqx.field(default=None, init=False, repr=False)

    def __check_init__(self) -> None:
        def adopt(key: str, leaf: Any) -> Any:
            if isinstance(leaf, Parameter):
                return _complete(leaf, key, f"{type(self).__name__}.{key}")
            return Parameter(jnp.asarray(leaf), spec=_WEIGHT) if _is_floating(leaf) else leaf

        for name in _fields(self):
            object.__setattr__(self, name, _declare(getattr(self, name), self.field_domain))
        _rewrite(self, adopt)

    def short_name(self) -> str:
        """The name under which tables show it."""
        return type(self).__name__


def parameters(model: Parametrised) -> dict[str, Parameter]:
    """Every parameter by its path, such as `kernel.terms[0].lengthscale`."""
    found: dict[str, Parameter] = {}
    map_parameters(found.setdefault, model)
    return found


def log_prior(model: Parametrised) -> Any:
    """The summed log density of the priors on trained parameters, in the user's units."""
    trained = (p for p in parameters(model).values() if not p.spec.fixed)
    return sum(
        jnp.sum(p.spec.prior.distribution.log_prob(p.value)) for p in trained if p.spec.prior
    )


def if_trained(module: Parametrised, *names: str) -> list[str] | None:
    """`names` if none of them is fixed."""
    declared = parameters(module)
    return None if any(declared[name].spec.fixed for name in names) else list(names)


def one_value(module: Parametrised, name: str) -> Float[Array, ""]:
    """A parameter that must be a single number."""
    value = jnp.asarray(getattr(module, name))
    if value.size != 1:
        raise ValueError(
            f"{type(module).__name__}.{name} has shape {value.shape}, but must be one number. "
            "For one value per dataset, use each(values) with fit_many."
        )
    return value.reshape(())


def per_column(module: Parametrised, name: str, x: Float[Array, "*n d"]) -> Float[Array, " d"]:
    """A parameter that is one number, or one for each column of `x`."""
    value, width = jnp.asarray(getattr(module, name)), x.shape[-1]
    if value.shape not in ((), (width,)):
        raise ValueError(
            f"{type(module).__name__}.{name} has shape {value.shape}, but its inputs have "
            f"{width} column(s). Give one number, or one per column."
        )
    return jnp.broadcast_to(value, (width,))


def with_values[T](model: T, values: Mapping[str, Any]) -> T:
    """A copy of `model` in which the named parameters have new values."""
    return map_parameters(lambda name, p: p.replace(values.get(name)), model)


def map_parameters[T](
    function: Callable[[str, Parameter], Parameter], model: T, path: str = ""
) -> T:
    """A copy of `model` with `function(name, parameter)` in place of each parameter."""
    assert isinstance(model, Parametrised)
    specs, bounds = dict(model._specs), model._bounds or {}

    def visit(key: str, leaf: Any) -> Any:
        if isinstance(leaf, Parametrised):
            return map_parameters(function, leaf, f"{path}{key}.")
        if isinstance(leaf, Parameter):
            raise TypeError(f"{path}{key}: param, fixed and each only work in a constructor.")
        if leaf is None or not (key in specs or _is_floating(leaf)):
            return leaf
        value = leaf if eqx.is_inexact_array(leaf) else np.asarray(leaf, float)
        return function(path + key, Parameter(value, bounds.get(key), specs.get(key, _WEIGHT)))

    return _rewrite(shallow_copy(model), visit)


def shallow_copy[T](module: T) -> T:
    """Unlike `copy.copy`, which equinox would keep for ever as a module under construction."""
    copied = object.__new__(type(module))
    vars(copied).update(vars(module))
    return copied


def param(
    value: Any = None,
    bounds: tuple[Any, Any] | None = None,
    prior: Any = None,
    shared: bool = False,
) -> Any:
    """Declare a trained parameter.

    Args:
        value: Its starting point, or None to choose one from the data.
        bounds: `(lower, upper)` in the user's units; either may be None.
        prior: Any object with `log_prob`, in the user's units. Makes `fit` a MAP fit.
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


def fixed(value: Any) -> Any:
    """Hold a value, or every parameter of a module, at what it is now."""
    if value is None:
        raise ValueError("fixed needs a value, such as fixed(1.0).")
    if _is_module(value):
        return _map_module(lambda p: p.replace(p.value, fixed=True), value)
    return declared(value).replace(fixed=True)


def _is_module(value: Any) -> bool:
    return callable(value) or isinstance(value, eqx.Module)


def _map_module(function: Callable[[Parameter], Parameter], module: Any) -> Any:
    """Redeclare each parameter of one of our modules, or each weight of a foreign one."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Parametrised):
            return map_parameters(lambda _, p: function(p), leaf)
        leaf = Parameter(leaf, spec=_WEIGHT) if _is_floating(leaf) else leaf
        return function(leaf) if isinstance(leaf, Parameter) else leaf

    return jax.tree.map(visit, module, is_leaf=_is_boundary)


def _fields(module: Any) -> list[str]:
    dynamic = (field for field in dataclasses.fields(module) if not field.metadata.get("static"))
    return [field.name for field in dynamic if field.name != "_bounds"]


def _is_boundary(node: Any) -> bool:
    return isinstance(node, Parametrised | Parameter)


def _is_floating(leaf: Any) -> bool:
    return eqx.is_inexact_array(leaf) or isinstance(leaf, float)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(map(_is_numeric, value))
    if eqx.is_array(value):
        return jnp.issubdtype(value.dtype, jnp.number)
    number = isinstance(value, numbers.Real | datetime.timedelta) and not isinstance(value, bool)
    return number or hasattr(value, "to_numpy")


def _declare(value: Any, domain: Domain) -> Any:
    """Wrap a field's number, however it was typed, as a `Parameter`."""
    if _is_numeric(value):
        return Parameter(value, spec=Spec(domain))
    if isinstance(value, eqx.Module) and not isinstance(value, Parametrised):
        # In a foreign module, only an annotation tells the weight `1` from the size `1`.
        value = shallow_copy(value)
        for field in dataclasses.fields(value):
            item, kind = getattr(value, field.name), str(field.type).lower()
            weight = ("float" in kind or "array" in kind) and not eqx.is_array(item)
            if weight and field.name in _fields(value) and _is_numeric(item):
                object.__setattr__(value, field.name, jnp.asarray(item, float))
    return value


def _rewrite[T](module: T, visit: Callable[[str, Any], Any]) -> T:
    """Replace, in place, each leaf that `module` holds directly or through foreign pytrees."""
    specs, bounds = {}, {}
    for name in _fields(module):
        leaves, structure = jax.tree.flatten_with_path(getattr(module, name), _is_boundary)
        values = []
        for path, leaf in leaves:
            key = name + jax.tree_util.keystr(path)
            if isinstance(leaf := visit(key, leaf), Parameter):
                specs[key] = leaf.spec
                if leaf.bounds is not None:
                    bounds[key] = leaf.bounds
                leaf = leaf.value
            values.append(leaf)
        object.__setattr__(module, name, structure.unflatten(values))
    object.__setattr__(module, "_specs", tuple(specs.items()))
    object.__setattr__(module, "_bounds", bounds or None)
    return module


def _complete(parameter: Parameter, key: str, label: str) -> Parameter:
    """Settle a declaration's domain, bounds and default, and check its value against them."""
    spec, bounds = parameter.spec, None
    domain = spec.domain or _BY_NAME.get(key, REAL)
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
    default = None if parameter.value is not None else spec.default or float(domain.lower >= 0)
    value = _floats(parameter.value if default is None else default, label)
    if default is None and is_concrete(value, bounds):
        _check(value, domain, bounds, label)
    spec = dataclasses.replace(spec, domain=domain, default=default)
    return Parameter(jnp.asarray(value, jax.dtypes.canonicalize_dtype(value.dtype)), bounds, spec)


def _floats(value: Any, label: str) -> Any:
    value = as_numbers(value, label)
    return value if eqx.is_inexact_array(value) else value.astype(jnp.result_type(float))


def _check(value: np.ndarray, domain: Domain, bounds: Any, label: str) -> None:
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
