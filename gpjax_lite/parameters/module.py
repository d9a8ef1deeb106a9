"""Modules whose fields are plain arrays, with each parameter's declaration kept alongside."""

import abc
import dataclasses
import datetime
import functools
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping
from typing import ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PyTree

from gpjax_lite._typing import AnyArray, Number
from gpjax_lite.data.labels import Labels
from gpjax_lite.data.schema import column_positions
from gpjax_lite.parameters.renamed import refuse_renamed_hooks
from gpjax_lite.parameters.spec import (
    POSITIVE,
    WEIGHT,
    Bounds,
    Domain,
    HasLogProb,
    Parameter,
    Prior,
    Spec,
    completed,
)
from gpjax_lite.runtime.tables import number
from gpjax_lite.runtime.trees import is_concrete, with_fields

type Visitor = Callable[[str, Parameter], Parameter]

_PUBLIC_BASES = {
    f"Abstract{part}" for part in ("Kernel", "Stationary", "Mean", "Likelihood", "Inference")
}


class HasParameters(eqx.Module):
    """A model, or any part of one."""

    @abc.abstractmethod
    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        """A copy with `function(path + name, parameter)` in place of each parameter."""


class Parametrised(HasParameters):
    """Base of every part of a model. Construction turns each numeric field into an array."""

    field_domain: ClassVar[Domain] = POSITIVE  # for a number that is not wrapped in `param`

    _specs: tuple[tuple[str, Spec], ...] = eqx.field(
        static=True, default=(), init=False, repr=False
    )
    _bounds: dict[str, Bounds] | None = eqx.field(default=None, init=False, repr=False)

    def __init_subclass__(cls, **options: object) -> None:
        """Refuse to override a final method: shortcuts that rely on it would ignore the change."""
        super().__init_subclass__(**options)
        refuse_renamed_hooks(cls)
        for base in cls.__mro__[1:]:
            for name, method in vars(base).items():
                if getattr(method, "__final__", False) and getattr(cls, name) is not method:
                    raise TypeError(
                        f"{cls.__name__} overrides {base.__name__}.{name}, which inference "
                        f"does not always call. {_remedy(base, name)}"
                    )

    def __repr__(self) -> str:
        """With its values. Those that were unset are not shown."""
        specs, shown = dict(self._specs), []
        for field in dataclasses.fields(self):
            value, spec = getattr(self, field.name), specs.get(field.name, Spec())
            if field.repr and value is not None and not spec.left_out:
                text = number(value) if is_floating(value) else repr(value)
                shown.append(f"{field.name}={f'fixed({text})' if spec.fixed else text}")
        return f"{type(self).__name__}({', '.join(shown)})"

    def __check_init__(self) -> None:
        def adopt(key: str, leaf: PyTree) -> PyTree:
            if isinstance(leaf, Parameter):
                return completed(leaf, key, f"{type(self).__name__}.{key}")
            return Parameter(jnp.asarray(leaf), spec=WEIGHT) if is_floating(leaf) else leaf

        _check_field_names(type(self))
        # A default that stayed on the class would give a pytree another structure than its copies.
        vars(self).update({f.name: getattr(self, f.name) for f in dataclasses.fields(self)})
        for name in _fields(self):
            object.__setattr__(self, name, _declare(getattr(self, name), self.field_domain))
        _rewrite(self, adopt)

    def map_parameters(self, function: Visitor, path: str = "") -> Self:
        specs, bounds = dict(self._specs), self._bounds or {}

        def visit(key: str, leaf: PyTree) -> PyTree:
            if isinstance(leaf, HasParameters):
                return leaf.map_parameters(function, f"{path}{key}.")
            if isinstance(leaf, Parameter):
                raise TypeError(f"{path}{key}: param, fixed and each only work in a constructor.")
            if leaf is None or not (key in specs or is_floating(leaf)):
                return leaf
            value = leaf if eqx.is_inexact_array(leaf) else np.asarray(leaf, float)
            return function(path + key, Parameter(value, bounds.get(key), specs.get(key, WEIGHT)))

        return _rewrite(with_fields(self), visit)

    def short_name(self) -> str:
        """The name under which tables show it."""
        return type(self).__name__


def _remedy(base: type, name: str) -> str:
    """What to do in place of overriding a final method of `base`."""
    for parent in base.__mro__:
        is_final = getattr(getattr(parent, name, None), "__final__", False)
        if parent.__name__ in _PUBLIC_BASES and not is_final:
            return f"Subclass {parent.__name__} instead, and hold any built-in part as a field."
    return "Define only the abstract methods."


@functools.cache
def _check_field_names(kind: type[Parametrised]) -> None:
    """Refuse a field that would hide a method of the interface."""
    for base in kind.__mro__[1:]:
        if not issubclass(base, Parametrised):
            continue
        taken = {
            k for k, v in vars(base).items() if inspect.isfunction(v) or isinstance(v, property)
        }
        taken -= {field.name for field in dataclasses.fields(base)}
        for name in taken.intersection(field.name for field in dataclasses.fields(kind)):
            raise TypeError(
                f"The field {kind.__name__}.{name} would hide {base.__name__}.{name}. Rename it."
            )


def parameters(model: HasParameters) -> dict[str, Parameter]:
    """Every parameter by its path, such as `kernel.terms[0].lengthscale`."""
    found: dict[str, Parameter] = {}
    model.map_parameters(found.setdefault)
    return found


def log_prior(model: HasParameters) -> Number:
    """The summed log density of the priors on trained parameters, in the user's units."""
    trained = (p for p in parameters(model).values() if not p.spec.fixed)
    return sum(
        jnp.sum(p.spec.prior.distribution.log_prob(p.value)) for p in trained if p.spec.prior
    )


def holding_constants[T: HasParameters](model: T) -> T:
    """The model with no derivative in the values that were fixed at constants."""

    def visit(_: str, p: Parameter) -> Parameter:
        held = p.spec.fixed and not p.spec.traced and not is_concrete(p.value)
        return Parameter(jax.lax.stop_gradient(p.value), p.bounds, p.spec) if held else p

    return model if is_concrete(model) else model.map_parameters(visit)


def in_column_order[T: Parametrised](module: T, names: tuple[Hashable, ...]) -> T:
    """The module, with each of its own values that was given by name in the order of `names`."""
    named = {key for key, spec in module._specs if spec.labels and spec.each_ndim is None}

    def visit(key: str, p: Parameter) -> Parameter:
        if key not in named or p.spec.labels is None:
            return p
        labels = p.spec.labels.values.tolist()
        # The value was replaced since, or the labels name something else, such as outputs.
        if np.shape(p.value)[:1] != (len(labels),) or set(labels).isdisjoint(names):
            return p
        index = np.array(column_positions(names, labels, f"{type(module).__name__}.{key}"))
        bounds = p.bounds and tuple(end[index] if end.ndim else end for end in p.bounds)
        return Parameter(p.value[index], bounds, p.spec).replace(labels=Labels(names))

    return module.map_parameters(visit) if named else module


def traced_priors(model: HasParameters) -> dict[str, HasLogProb]:
    """The priors whose own parameters are traced. As static data, JAX does not see them."""
    priors = {
        name: p.spec.prior.distribution for name, p in parameters(model).items() if p.spec.prior
    }
    return {name: prior for name, prior in priors.items() if not is_concrete(prior)}


def with_priors[T: HasParameters](model: T, priors: Mapping[str, HasLogProb]) -> T:
    """A copy of `model` in which the named parameters have these priors."""
    return model.map_parameters(
        lambda k, p: p.replace(prior=Prior(priors[k])) if k in priors else p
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


def with_values[T: HasParameters](model: T, values: Mapping[str, AnyArray]) -> T:
    """A copy of `model` in which the named parameters have new values."""
    return model.map_parameters(lambda name, p: p.replace(values.get(name)))


def _fields(module: eqx.Module) -> list[str]:
    dynamic = (field for field in dataclasses.fields(module) if not field.metadata.get("static"))
    return [field.name for field in dynamic if field.name != "_bounds"]


def is_declared(node: object) -> bool:
    return isinstance(node, HasParameters | Parameter)


def is_floating(leaf: object) -> bool:
    return eqx.is_inexact_array(leaf) or isinstance(leaf, float)


def _is_numeric(value: PyTree) -> bool:
    if isinstance(value, list | tuple):
        return len(value) > 0 and all(map(_is_numeric, value))
    if eqx.is_array(value):
        return jnp.issubdtype(value.dtype, jnp.number)
    number = isinstance(value, numbers.Real | datetime.timedelta) and not isinstance(value, bool)
    return number or hasattr(value, "to_numpy")


def _declare(value: PyTree, domain: Domain) -> PyTree:
    """Wrap a field's number, however it was typed, as a `Parameter`."""
    if _is_numeric(value):
        return Parameter(value, spec=Spec(domain))
    if isinstance(value, eqx.Module) and not isinstance(value, HasParameters):
        # In a foreign module, only an annotation tells the weight `1` from the size `1`.
        value = with_fields(value)
        for field in dataclasses.fields(value):
            item, kind = getattr(value, field.name), str(field.type).lower()
            weight = ("float" in kind or "array" in kind) and not eqx.is_array(item)
            if weight and field.name in _fields(value) and _is_numeric(item):
                object.__setattr__(value, field.name, jnp.asarray(item, float))
    return value


def _rewrite[T: eqx.Module](module: T, visit: Callable[[str, PyTree], PyTree]) -> T:
    """Replace, in place, each leaf that `module` holds directly or through foreign pytrees."""
    specs, bounds = {}, {}
    for name in _fields(module):
        leaves, structure = jax.tree.flatten_with_path(getattr(module, name), is_declared)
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


def short_name(part: object) -> str:
    """A short name for one part of a model, such as `RBF + RBF * Periodic`."""
    if isinstance(part, Parametrised):
        return part.short_name()
    return getattr(part, "__name__", type(part).__name__)
