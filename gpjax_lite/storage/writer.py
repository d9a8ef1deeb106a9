"""Describe an object as JSON and a list of plain arrays, or refuse it."""

import dataclasses
import datetime
import decimal
import enum
import functools
import inspect
import math
import uuid

import equinox as eqx
import jax
import numpy as np

from gpjax_lite._typing import JSON, Inspected
from gpjax_lite.gp.outputs import OutputsPosterior
from gpjax_lite.parameters.module import Parametrised
from gpjax_lite.parameters.spec import Bounds, Spec
from gpjax_lite.runtime.trees import is_concrete
from gpjax_lite.storage.closures import captured
from gpjax_lite.storage.names import Names, is_record

COLLECTIONS = {kind.__name__: kind for kind in (tuple, set, frozenset)}
TEXTS = {kind.__name__: kind for kind in (float, complex, decimal.Decimal, uuid.UUID)}
DECLARATIONS = ("_specs", "_bounds")  # written as `parameters`, not as fields


class Writer:
    """Collects the arrays and the names that the nodes it returns refer to."""

    def __init__(self) -> None:
        self.names = Names()
        self.arrays: list[np.ndarray] = []
        self._seen: dict[int, tuple[object, JSON]] = {}  # Holding the array keeps its id unique.

    def node(self, value: Inspected, where: str) -> JSON:
        """`where` says how to reach the value, for error messages."""
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind is list:
            return [self.node(item, f"{where}[{i}]") for i, item in enumerate(value)]
        if kind in COLLECTIONS.values():
            return {"type": kind.__name__, "items": self.node(list(value), where)}
        if kind in (slice, range):
            items = [value.start, value.stop, value.step]
            return {"type": kind.__name__, "items": self.node(items, where)}
        if kind is dict:
            items = [
                [self.node(k, where), self.node(v, f"{where}[{k!r}]")] for k, v in value.items()
            ]
            return {"type": "dict", "items": items}
        if kind in TEXTS.values():
            return {"type": kind.__name__, "text": str(value)}
        if kind is bytes:
            return {"type": "bytes", "text": value.hex()}
        if eqx.is_array(value) or isinstance(value, np.ndarray | np.generic):
            if id(value) not in self._seen:
                self._seen[id(value)] = value, self._array(value, where)
            return self._seen[id(value)][1]
        if isinstance(value, np.dtype):
            return {"type": "dtype", "text": value.name if value.kind == "V" else value.str}
        if isinstance(value, datetime.date | datetime.timedelta):
            return self._time(value, where)
        if kind.__name__ == "Period" and kind.__module__.startswith("pandas"):
            return {"type": "period", "items": [value.ordinal, value.freqstr]}
        if isinstance(value, enum.Enum):
            return {"type": "enum", "class": self.names.of(kind, where), "text": value.name}
        if isinstance(value, functools.partial):
            items = self.node([value.func, value.args, value.keywords], where)
            return {"type": "partial", "items": items, "pytree": kind is not functools.partial}
        if callable(value) and hasattr(value, "__name__"):
            if inspect.ismethod(value) or any(map(eqx.is_array, jax.tree.leaves(value))):
                raise TypeError(
                    f"{where} is a method or a wrapper, whose values would be lost. "
                    "Use the module itself, or one that holds it as a field."
                )
            return {"type": "name", "name": self._name(value, where)}
        return self._object(value, where)

    def _name(self, code: Inspected, where: str) -> str:
        name = self.names.of(code, where)
        if name in self.names.custom and (lost := dict.fromkeys(captured(code))):
            raise TypeError(
                f"{where} is a closure over {', '.join(lost)}, whose values would be lost. "
                "Hold them as fields of an equinox module, or bind them with functools.partial."
            )
        return name

    def _array(self, value: Inspected, where: str) -> JSON:
        if not is_concrete(value):
            raise TypeError(
                f"{where} is being traced by JAX. Call save outside jit, grad and vmap."
            )
        if np.ma.isMaskedArray(value):
            raise TypeError(f"{where} is a masked array. Use NaN for what is masked.")
        on_device = isinstance(value, jax.Array)
        if on_device and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            data = self.node(np.asarray(jax.random.key_data(value)), where)
            return {"type": "key", "data": data, "text": str(jax.random.key_impl(value))}
        array = np.asarray(value)
        if array.dtype.hasobject:
            items = self.node(array.ravel().tolist(), where)
            return {"type": "objects", "items": items, "shape": list(array.shape)}
        kind = "jax" if on_device else "scalar" if isinstance(value, np.generic) else "numpy"
        node = {"type": kind, "array": len(self.arrays)}
        if array.ndim and len(array) > 1 and array.strides[0] == 0:  # A batch shares this value.
            node["repeats"], array = len(array), array[0]
        if array.dtype.kind == "V" and array.dtype.names is None:  # such as bfloat16
            node["dtype"], array = array.dtype.name, array.view(f"u{array.itemsize}")
        self.arrays.append(array)
        return node | {"weak": True} if on_device and value.weak_type else node

    def _time(self, value: Inspected, where: str) -> JSON:
        if value != value or getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0):
            return self.node(value.to_numpy(), where)  # Only NumPy's types can hold it.
        if isinstance(value, datetime.timedelta):
            return {"type": "timedelta", "items": [value.days, value.seconds, value.microseconds]}
        if isinstance(value, datetime.datetime):
            zone = getattr(value.tzinfo, "key", None)
            return {"type": "datetime", "text": value.isoformat(), "zone": zone}
        return {"type": "date", "text": value.isoformat()}

    def _object(self, value: Inspected, where: str) -> JSON:
        kind, fields = type(value), _attributes(value, where)
        node = {"type": "object", "class": self._name(kind, where)}
        if kind is OutputsPosterior:  # The reader conditions again, so these may change freely.
            del fields["total"], fields["parts"]
        if isinstance(value, Parametrised):
            specs, bounds = (fields.pop(name) for name in DECLARATIONS)
            node["parameters"] = {
                name: self._declaration(spec, (bounds or {}).get(name), f"{where}.{name}")
                for name, spec in specs
            }
        return node | {"fields": {k: self.node(v, f"{where}.{k}") for k, v in fields.items()}}

    def _declaration(self, spec: Spec, bounds: Bounds | None, where: str) -> JSON:
        """Only what was declared: the entries that are neither None nor False."""
        entries = vars(spec) | {
            "domain": spec.domain and list(spec.domain),
            "prior": spec.prior and spec.prior.distribution,
            "bounds": bounds and list(bounds),
        }
        declared = {k: v for k, v in entries.items() if v is not None and v is not False}
        return {k: self.node(v, f"the {k} of {where}") for k, v in declared.items()}


def _attributes(value: Inspected, where: str) -> dict[str, Inspected]:
    """All that an object holds, provided that setting it again restores the object."""
    kind = type(value)
    if is_record(kind):
        if isinstance(value, tuple):
            return dict(zip(value._fields, value, strict=True))
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return fields if isinstance(value, eqx.Module) else getattr(value, "__dict__", {}) | fields
    try:
        object.__new__(kind)  # Fails for a class that keeps its state in C.
        if not any(getattr(base, "__slots__", ()) for base in kind.__mro__):
            return dict(vars(value))
    except TypeError:
        pass
    raise TypeError(
        f"{where} is a {kind.__module__}.{kind.__name__}, which cannot be saved. Use arrays, "
        "numbers, text, dates, plain containers, named functions, dataclasses or equinox modules."
    )
