"""Rebuild an object from its description, without calling any constructor."""

import dataclasses
import datetime
import functools
import json
import zoneinfo
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from gpjax_lite._typing import JSON, Inspected
from gpjax_lite.batch.datasets import Datasets
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.stacking import as_each
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.precision import check_inputs_survive
from gpjax_lite.gp.gp import Posterior, condition
from gpjax_lite.gp.outputs import OutputsPosterior
from gpjax_lite.parameters.module import Parametrised
from gpjax_lite.parameters.spec import Bounds, Domain, Prior, Spec
from gpjax_lite.storage.registry import PREFIX, built_in
from gpjax_lite.storage.writer import COLLECTIONS, DECLARATIONS, TEXTS

_FROM_ITEMS = {"slice": slice, "range": range, "timedelta": datetime.timedelta}
_FROM_TEXT: dict[str, Callable[[str], object]] = {
    **TEXTS,
    "bytes": bytes.fromhex,
    "date": datetime.date.fromisoformat,
    "dtype": jnp.dtype,
}
_BLUR = 1e-3  # the share of a column's range by which rounding may move its values


class Mismatch(Exception):
    """The file is intact, but this process cannot represent what it describes."""


class Reader:
    """With `narrow`, it brings a 64-bit file to 32 bits. `rounded` says if a value changed."""

    def __init__(
        self, array: Callable[[int], np.ndarray], custom: dict[str, Inspected], narrow: bool
    ):
        self._array, self._named, self._narrow = array, custom | built_in(), narrow
        self._priors: dict[str, Prior] = {}  # One object for each, since some compare by identity.
        self.rounded = False

    def value(self, node: JSON, where: str) -> Inspected:
        if isinstance(node, list):
            return [self.value(item, where) for item in node]
        if not isinstance(node, dict):
            return node
        items = self.value(node.get("items"), where)
        match kind := node["type"]:
            case "object":
                return self._object(node, where)
            case "jax" | "numpy" | "scalar":
                return self._numbers(node, where)
            case "objects":
                return np.fromiter(items, object, len(items)).reshape(node["shape"])
            case "key":
                return jax.random.wrap_key_data(self.value(node["data"], where), impl=node["text"])
            case "dict":
                return dict(items)
            case "name":
                return self._lookup(node["name"])
            case "enum":
                return self._lookup(node["class"]).__members__[node["text"]]
            case "partial":
                partial = jax.tree_util.Partial if node["pytree"] else functools.partial
                return partial(items[0], *items[1], **items[2])
            case "datetime":
                time = datetime.datetime.fromisoformat(node["text"])
                return time.astimezone(zoneinfo.ZoneInfo(node["zone"])) if node["zone"] else time
            case "period":
                import pandas  # Only its users have such ids.

                return pandas.Period(ordinal=items[0], freq=items[1])
            case _ if kind in COLLECTIONS:
                return COLLECTIONS[kind](items)
            case _ if kind in _FROM_ITEMS:
                return _FROM_ITEMS[kind](*items)
        return _FROM_TEXT[kind](node["text"])

    def _lookup(self, name: str) -> Inspected:
        if name not in self._named:
            raise Mismatch(f"uses {name}, which is unknown here. Upgrade the package that has it")
        return self._named[name]

    def _numbers(self, node: JSON, where: str) -> Inspected:
        array = self._array(node["array"])
        if "dtype" in node:
            array = array.view(jnp.dtype(node["dtype"]))
        on_device = node["type"] == "jax"
        label = where.endswith((".ids", ".columns", ".names")) or where.startswith("the labels")
        if self._narrow and (on_device or (array.dtype == np.float64 and not label)):
            array = self._narrowed(array, where)
        if "repeats" in node:
            array = np.broadcast_to(array, (node["repeats"], *array.shape))
        if not on_device:
            return array[()] if node["type"] == "scalar" else array
        return jax.device_put(array.item() if node.get("weak") and not array.ndim else array)

    def _narrowed(self, exact: np.ndarray, where: str) -> np.ndarray:
        with np.errstate(over="ignore"):
            near = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype))
        if np.array_equal(near, exact, equal_nan=True):
            return near
        size, limits = np.abs(exact[np.isfinite(exact)]).max(), np.finfo(np.float32)
        if exact.dtype.kind != "f" or not float(limits.tiny) <= size <= float(limits.max):
            raise _too_wide(where)
        self.rounded = True
        return near

    def _object(self, node: JSON, where: str) -> Inspected:
        kind, stored = self._lookup(node["class"]), dict(node["fields"])
        state = stored.pop("state") if kind is Posterior else None
        fields = {name: self.value(item, f"{where}.{name}") for name, item in stored.items()}
        if self._narrow and kind in (Data, Datasets):
            x, y = (self._array(stored[name]["array"]) for name in ("x", "y"))
            _check_rounding(x, y, fields.get("offsets"), where)
        if kind is Posterior:
            return self._posterior(fields, state, where)
        if kind is OutputsPosterior:
            return OutputsPosterior.of(
                *(fields[k] for k in ("model", "prepared", "data", "widths"))
            )
        if issubclass(kind, Parametrised):
            fields |= zip(DECLARATIONS, self._declarations(node["parameters"], where), strict=True)
        if kind is Fits:  # Before format version 3, its model did not know the ids.
            fields["model"] = as_each(fields["model"], fields["data"].ids)
        return _build(kind, fields)

    def _posterior(self, fields: dict[str, Inspected], state: JSON, where: str) -> Posterior:
        """The state only saves time. If its layout or precision has changed, it is made anew."""
        if state is not None and not self._narrow:
            try:
                return _build(Posterior, fields | {"state": self.value(state, f"{where}.state")})
            except Mismatch:
                pass
        compute = condition
        for _ in fields["data"].y.shape[:-1]:
            compute = eqx.filter_vmap(compute)
        return _build(
            Posterior, fields | {"state": compute(fields["prepared"], fields["data"]).state}
        )

    def _declarations(
        self, nodes: dict[str, JSON], where: str
    ) -> tuple[tuple[tuple[str, Spec], ...], dict[str, Bounds] | None]:
        specs, bounds = {}, {}
        for name, node in nodes.items():
            entries = {k: self.value(v, f"the {k} of {where}.{name}") for k, v in node.items()}
            if "bounds" in entries:
                bounds[name] = tuple(entries.pop("bounds"))
            if "domain" in entries:
                entries["domain"] = Domain(*entries["domain"])
            if "prior" in entries:
                prior = Prior(entries["prior"])
                entries["prior"] = self._priors.setdefault(json.dumps(node["prior"]), prior)
            specs[name] = Spec(**entries)
        return tuple(specs.items()), bounds or None


def _too_wide(where: str) -> Mismatch:
    return Mismatch(
        f"holds 64-bit values in {where} that 32 bits cannot stand for, and JAX's 64-bit mode is "
        "off. Load it without JAX_ENABLE_X64=0"
    )


def _check_rounding(x: np.ndarray, y: np.ndarray, offsets: np.ndarray | None, where: str) -> None:
    """Refuse data in which float32 would blur or merge the rows of any one dataset."""
    if offsets is None:
        offsets = np.arange(0, y.size + 1, y.shape[-1])
    for name, rows in (("x", x.reshape(-1, x.shape[-1])), ("y", y.reshape(-1, 1))):
        starts = np.unique(offsets[offsets < len(rows)]) if len(rows) == y.size else [0]
        rows = np.where(np.isfinite(rows), rows, np.nan)
        if not rows.size:
            continue
        extent = np.fmax.reduceat(rows, starts) - np.fmin.reduceat(rows, starts)
        error = np.fmax.reduceat(np.abs(rows.astype(np.float32) - rows), starts)
        if ((error > _BLUR * extent) & (extent > 0)).any():
            raise _too_wide(f"{where}.{name}")
        if name == "x":
            kept = np.flatnonzero(~np.isnan(rows).any(1))
            try:
                groups = np.searchsorted(starts, kept, "right")
                check_inputs_survive(rows[kept], np.float32, "x", groups, spacing=False)
            except ValueError:
                raise _too_wide(f"{where}.x") from None


def _build(kind: Inspected, fields: dict[str, Inspected]) -> Inspected:
    """An instance with these fields. One that the class has gained since takes its default."""
    if issubclass(kind, tuple):
        names, fields = kind._fields, kind._field_defaults | fields
    elif dataclasses.is_dataclass(kind):
        declared = dataclasses.fields(kind)
        plain = [field for field in declared if not field.metadata.get("converter")]
        fields = {f.name: f.default for f in plain if f.default is not dataclasses.MISSING} | fields
        names = [field.name for field in declared]
        names = names if issubclass(kind, eqx.Module) else {*names, *fields}
    else:
        names = fields
    if changed := sorted(set(names) ^ set(fields)):
        own = kind.__module__.startswith(PREFIX)
        advice = "Upgrade gpjax-lite" if own else "Supply the class as it was when saved"
        raise Mismatch(f"and the class {kind.__name__} differ in the fields {changed}. {advice}")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, (fields[name] for name in names))
    instance = object.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(instance, name, value)
    return instance
