"""What identifies a run of `fit_many`, in the same way in every process and release of JAX."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gpjax_lite._typing import AnyArray
from gpjax_lite.batch.datasets import Datasets
from gpjax_lite.batch.execute import Batch
from gpjax_lite.batch.jobs import Task
from gpjax_lite.batch.stacking import take
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.loop import Settings
from gpjax_lite.fitting.objective import OBJECTIVES
from gpjax_lite.fitting.optimizers import Optax
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import match_parts
from gpjax_lite.model.means import mean_at
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.spec import Prior
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast


class RunIdentity(NamedTuple):
    """Hashes of the values, and `probes`: a few outputs of the parts that are code."""

    data: str
    model: str
    options: str
    probes: list[float]

    def has_probes(self, probes: list[float]) -> bool:
        return len(probes) == len(self.probes) and np.allclose(probes, self.probes, 1e-4, 0)


def identify(batch: Batch, task: Task) -> RunIdentity:
    settings, probes = task.settings, _probes(batch.model, batch.data, task.settings)
    objective = next(name for name, value in OBJECTIVES.items() if value == settings.goal)
    options = settings.max_steps, settings.restarts, settings.batch_size, settings.history
    hashes = map(
        fingerprint, (_described(batch.data), batch.model, (*options, objective, task.key))
    )
    return RunIdentity(*hashes, np.nan_to_num(probes).tolist())


def _described(data: Datasets) -> tuple[str, dict[str, object]]:
    """The fields that identify the data in a checkpoint of format version 2."""
    fields = {name: getattr(data, name) for name in ("ids", "offsets", "x", "y")}
    optional = {
        "y_std": data.y_std,
        "columns": data.schema.names,
        "dates": data.schema.dates or None,
        "levels": data.schema.levels or None,
        "origins": data.schema.origins or None,
    }
    return "Datasets", fields | {name: v for name, v in optional.items() if v is not None}


def fingerprint(value: object) -> str:
    """A hash of values, and of the names of the classes and fields that hold them."""
    hashed = hashlib.sha256()
    for part in _serialise(value):
        hashed.update(part)
    return hashed.hexdigest()


def array_bytes(array: AnyArray) -> Iterator[bytes | memoryview]:
    """An array's dtype and shape, and then its contents."""
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(jnp.asarray(array))
    yield f"{array.dtype}{array.shape}".encode()
    yield np.ascontiguousarray(array).view(np.uint8).data


def _serialise(value: object) -> Iterator[bytes | memoryview]:
    """A field that has its default is left out, so that a class may gain such fields."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        value = value.tolist()
    if isinstance(value, jax.Array | np.ndarray):
        yield from array_bytes(value)
    elif isinstance(value, Prior):
        yield from _serialise(value.distribution)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((field, getattr(value, field.name)) for field in dataclasses.fields(value))
        given = {f.name: v for f, v in fields if eqx.is_array(v) or not _is_default(v, f.default)}
        yield from _serialise((type(value).__name__, given))
    elif isinstance(value, dict | list | tuple):
        items = sorted(value.items(), key=lambda v: str(v[0])) if isinstance(value, dict) else value
        yield f"[{len(items)}]".encode()
        for item in items:
            yield from _serialise(item)
    elif not jax.tree_util.all_leaves([value]):  # another library's pytree
        yield from _serialise((type(value).__name__, jax.tree.leaves(value)))
    elif callable(value) or type(value).__repr__ is object.__repr__:  # The probes cover code.
        yield getattr(value, "__name__", type(value).__name__).encode()
    else:
        yield f"{value!r};".encode()


def _is_default(value: object, default: object) -> bool:
    return isinstance(value, str | int | float | tuple | None) and repr(value) == repr(default)


def _probes(model: GP, data: Datasets, settings: Settings) -> np.ndarray:
    longest = np.argmax(data.lengths, keepdims=True)
    sample = jax.tree.map(lambda leaf: np.nan_to_num(leaf[0]), data.padded(longest, 4))
    return np.asarray(_outputs(take(model, longest[0]), sample, settings), float)


@compiled
def _outputs(gp: GP, data: Data, settings: Settings) -> jax.Array:
    model = cast(match_parts(gp, data), data.x.dtype)
    outputs: list[ArrayLike] = [
        model.kernel.evaluate_matrix(data.x, data.x).sum(),
        mean_at(model.mean, data.x).sum(),
    ]
    for p in parameters(model).values():
        if p.spec.prior:
            outputs += [p.spec.prior.distribution.log_prob(p.value * c) for c in (1, 0.9)]
    if isinstance(settings.optimizer, Optax):
        z = jnp.ones(1)
        state = settings.optimizer.optimizer.init(z)
        for slope in (1.0, -0.3):
            extras = {"value": z[0], "grad": slope * z, "value_fn": jnp.sum}
            change, state = settings.optimizer.optimizer.update(slope * z, state, z, **extras)
            outputs += jax.tree.leaves(change)
    return jnp.stack([jnp.sum(output) for output in outputs])
