"""A folder of finished chunks, from which a killed run goes on.

`run.json` identifies the run. Each `.npz` file holds the `indices` of some datasets and the arrays
of their results, and appears under its name only once it is complete.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from gpjax_lite.batch.datasets import Datasets, Indices
from gpjax_lite.batch.stacking import take
from gpjax_lite.fitting.optimizers import Optax
from gpjax_lite.fitting.search import Settings
from gpjax_lite.gp.gp import GP
from gpjax_lite.model.kernels.base import bind
from gpjax_lite.model.means import mean_at
from gpjax_lite.parameters.module import parameters
from gpjax_lite.runtime.files import replacing
from gpjax_lite.runtime.jit import compiled
from gpjax_lite.runtime.trees import cast

_VERSION = 1


def open_folder(path: Any, model: GP, data: Datasets, settings: Settings, key: Any) -> Path:
    """Claim a folder for this run, or check that it is this run's."""
    folder, file = Path(path), Path(path) / "run.json"
    options = (settings.max_steps, settings.restarts, settings.batch_size, settings.history)
    run = {
        "version": _VERSION,
        "data": digest(data),
        "model": digest(model),
        "options": digest((options, settings.objective, key)),
        "probes": np.nan_to_num(_probes(model, data, settings)).tolist(),
    }
    if file.exists():
        saved = json.loads(file.read_text())
        differs = [part for part in run if part != "probes" and saved.get(part) != run[part]]
        same_size = len(saved.get("probes", ())) == len(run["probes"])
        if not differs and not (same_size and np.allclose(saved["probes"], run["probes"], 1e-4, 0)):
            differs = ["model or optimizer"]
        if differs:
            raise ValueError(
                f"The checkpoint in {folder} is from another run: it differs in its "
                f"{' and '.join(differs)}. Name another folder, or delete this one."
            )
    elif any(folder.glob("**/chunk-*.npz")):
        raise ValueError(f"The checkpoint in {folder} has lost its run.json. Name another folder.")
    _barrier()
    _write(file, lambda stream: stream.write(json.dumps(run).encode()))
    return folder


def saved_chunks(folder: Path, template: Any) -> Iterator[tuple[Indices, Any]]:
    """The results in a folder, in the structure of `template`."""
    files = sorted(folder.glob("chunk-*.npz"))
    _barrier()  # Every host lists the same files, because none has written yet.
    arrays, rest = eqx.partition(template, lambda leaf: isinstance(leaf, jax.ShapeDtypeStruct))
    structure = jax.tree.structure(arrays)
    for file in files:
        with np.load(file) as saved:
            leaves = [saved[f"arr_{i}"] for i in range(structure.num_leaves)]
            yield saved["indices"], eqx.combine(structure.unflatten(leaves), rest)


def saving(folder: Path, pieces: Iterable[tuple[Indices, Any]]) -> Iterator[tuple[Indices, Any]]:
    """Pass results on, once they are safely in the folder."""
    for indices, piece in pieces:
        leaves = jax.tree.leaves(eqx.filter(piece, eqx.is_array))
        file = folder / f"chunk-{indices[0]}.npz"
        _write(file, lambda stream, a=leaves, i=indices: np.savez(stream, *a, indices=i))
        yield indices, piece


def digest(tree: Any) -> str:
    """A hash of a pytree's structure and values that is the same in every process."""
    leaves, structure = jax.tree.flatten(tree)
    hashed = hashlib.sha256(_text(structure))
    for leaf in leaves:
        if eqx.is_array(leaf) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        if eqx.is_array(leaf) and leaf.dtype.kind != "O":
            hashed.update(f"{leaf.dtype}{leaf.shape}".encode())
            hashed.update(np.ascontiguousarray(leaf).view(np.uint8).data)
        else:
            hashed.update(_text(leaf.tolist() if eqx.is_array(leaf) else leaf))
    return hashed.hexdigest()


def _text(value: Any) -> bytes:
    return re.sub(r" at 0x[0-9a-f]+", "", repr(value)).encode()


def _probes(model: GP, data: Datasets, settings: Settings) -> np.ndarray:
    """A few outputs of the parts that are code, which a hash cannot see into."""
    longest = np.argmax(data.lengths, keepdims=True)
    sample = jax.tree.map(lambda leaf: np.nan_to_num(leaf[0]), data.padded(longest, 4))
    return np.asarray(_outputs(take(model, longest[0]), sample, settings), float)


@compiled
def _outputs(gp: GP, data: Any, settings: Settings) -> jax.Array:
    gp = cast(bind(gp, data), data.x.dtype)
    outputs = [gp.kernel.evaluate_matrix(data.x, data.x).sum(), mean_at(gp.mean, data.x).sum()]
    for p in parameters(gp).values():
        if p.spec.prior:
            outputs += [p.spec.prior.distribution.log_prob(p.value * c) for c in (1, 0.9)]
    if isinstance(settings.stepper, Optax):
        z = jnp.ones(1)
        state = settings.stepper.optimizer.init(z)
        for slope in (1.0, -0.3):
            extras = {"value": z[0], "grad": slope * z, "value_fn": jnp.sum}
            change, state = settings.stepper.update(slope * z, state, z, **extras)
            outputs.append(change)
    return jnp.stack([jnp.sum(output) for output in outputs])


def _write(file: Path, write: Any) -> None:
    if jax.process_index() == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as stream:
            write(stream)


def _barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("checkpoint")
