"""Take over the fits in a checkpoint of format version 1.

Its hashes of the data and the model depend on the JAX that wrote them, and its arrays are known by
position alone. So each fit is verified: at its saved values, the present model and data must give
its saved log marginal likelihood.
"""

import functools
import hashlib
import json
from collections.abc import Callable
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpjax_lite._typing import Arrays
from gpjax_lite.batch.checkpoint import read_chunk
from gpjax_lite.batch.datasets import Indices
from gpjax_lite.batch.execute import Batch, Item, Items
from gpjax_lite.batch.identity import RunIdentity, array_bytes
from gpjax_lite.batch.jobs import Result, Task
from gpjax_lite.batch.shared import shared_names
from gpjax_lite.fitting.tolerances import STANDARD_ERRORS
from gpjax_lite.gp.operations import evidence_of
from gpjax_lite.gp.prepare import prepare
from gpjax_lite.inference.status import diagnosed, is_failed
from gpjax_lite.linalg.rounding import epsilon
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.spec import Parameter


def verified_fits(
    folder: Path,
    run: RunIdentity,
    batch: Batch,
    task: Task,
    template: Result,
    run_job: Callable[[Callable[[Items, None], Arrays], None, Batch, Indices], Arrays],
) -> list[tuple[Indices, Result]]:
    """The folder's finished fits, diagnosed anew. Failed ones are left to be fitted again."""
    refuse = functools.partial(_refusal, folder)
    saved = json.loads((folder / "run.json").read_text())
    if task.settings.goal.bayesian:
        raise refuse('its fits had no default priors, so it needs objective="marginal_likelihood"')
    if shared_names(batch.model):
        raise refuse("a search for shared parameters cannot be verified")
    if saved.get("options") != _options_hash(task) or not run.has_probes(saved.get("probes", [])):
        raise refuse("it may be for another model or other options")
    chunks = list(filter(None, map(read_chunk, sorted(folder.glob("chunk-*.npz")))))
    blanks, structure = jax.tree.flatten(eqx.filter(template, eqx.is_array))
    shapes = {f"arr_{i}": blank.shape[1:] for i, blank in enumerate(blanks)} | {"indices": ()}
    if any({name: v.shape[1:] for name, v in chunk.items()} != shapes for chunk in chunks):
        raise refuse("its results do not have this model's shapes")
    if not chunks:
        return []
    *leaves, indices = (np.concatenate([chunk[name] for chunk in chunks]) for name in shapes)
    if indices.max() >= len(batch.data):
        raise refuse("it has more datasets than were passed")
    status: np.ndarray = structure.unflatten(leaves).outcome.status
    kept = np.flatnonzero(~is_failed(status))
    if not len(kept := kept[np.argsort(indices[kept])]):
        return []
    indices, arrays = indices[kept], structure.unflatten(leaf[kept] for leaf in leaves)
    result: Result = eqx.combine(arrays, template)
    fitted = parameters(result.outcome.model)
    if not all(
        _as_declared(p, fitted.get(name), indices) for name, p in parameters(batch.model).items()
    ):
        raise refuse("its fixed values or bounds are not this model's")

    def values(chosen: Indices) -> dict[str, Array]:
        return {name: p.value[np.searchsorted(indices, chosen)] for name, p in fitted.items()}

    evidence = run_job(_evidence_at, None, batch._replace(own=values), indices)
    total, error, diagnosis = evidence
    tolerance = epsilon(total.dtype) ** 0.4 * (np.abs(total) + batch.data.lengths[indices])
    if not (np.abs(total - result.evidence) <= tolerance + 2 * STANDARD_ERRORS * error).all():
        raise refuse("its fits do not have their saved likelihoods on these data")
    outcome = result.outcome._replace(status=diagnosed(result.outcome.status, diagnosis))
    return [(indices, result._replace(outcome=outcome))]


def _refusal(folder: Path, reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint in {folder} has format version 1, and cannot be resumed: {reason}. It is "
        "untouched. Name another folder; or finish the run with the release that began it and keep "
        "the result with save, which later releases can load."
    )


def _options_hash(task: Task) -> str:
    """As version 1 computed it, from the text with which JAX then described the tuple."""
    settings, hashed = task.settings, hashlib.sha256()
    options = settings.max_steps, settings.restarts, settings.batch_size, settings.history
    *marks, objective, key = (
        "None" if v is None else "*" for v in (*options, settings.goal.score, task.key)
    )
    hashed.update(f"PyTreeDef((({', '.join(marks)}), {objective}, {key}))".encode())
    hashed.update("".join(repr(value) for value in options if value is not None).encode())
    hashed.update(b"" if settings.goal.score is None else b"<function _leave_one_out>")
    for part in () if task.key is None else array_bytes(task.key):
        hashed.update(part)
    return hashed.hexdigest()


def _as_declared(declared: Parameter, fitted: Parameter | None, indices: Indices) -> bool:
    if fitted is None:
        return False
    pairs = zip(declared.bounds or (), fitted.bounds or (), strict=True)
    pairs = [*pairs, *[(declared.value, fitted.value)] * declared.spec.fixed]
    return all(
        np.all(np.transpose(given[indices]) == np.transpose(found)) for given, found in pairs
    )


def _evidence_at(items: Items, _: None) -> Arrays:
    """Each dataset's log marginal likelihood at its own values, with its error and diagnosis."""

    def one(item: Item) -> Arrays:
        model = with_values(prepare(item.gp, item.data), item.own)
        evidence = evidence_of(model, item.data)
        return evidence.total(), jnp.asarray(evidence.error), jnp.asarray(evidence.diagnosis)

    return items.map(one)
