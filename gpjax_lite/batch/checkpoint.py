"""A folder of finished chunks, from which a killed run goes on.

`run.json` has the format's `version` and the run's identity. Each `chunk-*.npz` has the `indices`
of some datasets and their results as named arrays. A file appears only once it is complete.
"""

import functools
import json
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array

from gpjax_lite._typing import CheckedArray
from gpjax_lite.batch.datasets import Indices
from gpjax_lite.batch.identity import RunIdentity
from gpjax_lite.batch.jobs import Result
from gpjax_lite.fitting.search import Outcome
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.files import DAMAGE, replacing

_VERSION = 2


def version_of(folder: Path) -> int | None:
    """The format version of the checkpoint in a folder, if there is one."""
    file = folder / "run.json"
    try:
        return int(json.loads(file.read_text())["version"]) if file.exists() else None
    except (ValueError, LookupError, TypeError) as error:
        raise ValueError(f"{file} is damaged. Restore it, or name another folder.") from error


def claim(folder: Path, run: RunIdentity) -> Path:
    """Take a folder for this run, or check that it is this run's."""
    file, version = folder / "run.json", version_of(folder)
    if version is None and any(folder.glob("**/chunk-*.npz")):
        raise ValueError(f"The checkpoint in {folder} has lost its run.json. Name another folder.")
    if version not in (None, _VERSION):
        raise ValueError(
            f"The checkpoint in {folder} has format version {version}, and this release reads up "
            f"to {_VERSION}. Upgrade gpjax-lite."
        )
    if version is not None:
        saved = json.loads(file.read_text())
        differs = [
            part for part in ("data", "model", "options") if saved[part] != getattr(run, part)
        ]
        if differs or not run.has_probes(saved["probes"]):
            raise ValueError(
                f"The checkpoint in {folder} is from another run: it differs in its "
                f"{' and '.join(differs) or 'model or optimizer'}. "
                "Name another folder, or delete this one. One from before the default priors "
                'needs objective="marginal_likelihood".'
            )
    _barrier()
    if version is None:
        text = json.dumps({"version": _VERSION} | run._asdict())
        _write(file, lambda stream: stream.write(text.encode()))
    _barrier()
    return folder


def saved_chunks(folder: Path, template: Result) -> Iterator[tuple[Indices, Result]]:
    """The results in a folder, in the structure of `template`. Damaged ones are fitted again."""
    files = sorted(folder.glob("chunk-*.npz"))
    _barrier()  # Every host lists the same files, because none has written yet.
    expected = {"indices": (), **{k: v.shape[1:] for k, v in _as_arrays(template).items()}}
    for arrays in filter(None, map(read_chunk, files)):
        if {name: v.shape[1:] for name, v in arrays.items()} != expected:
            continue
        yield arrays["indices"], _from_arrays(arrays, template)


def read_chunk(file: Path) -> dict[str, np.ndarray] | None:
    """A file's arrays by name, or None if it is damaged."""
    try:
        with file.open("rb") as stream, np.load(stream) as saved:
            return dict(saved)
    except DAMAGE:
        return None


def saving(
    folder: Path, pieces: Iterable[tuple[Indices, Result]]
) -> Iterator[tuple[Indices, Result]]:
    """Pass results on, once they are safely in the folder."""
    for indices, result in pieces:
        write = functools.partial(np.savez, indices=indices, **_as_arrays(result))
        _write(folder / f"chunk-{indices[0]}.npz", write)
        yield indices, result


def _as_arrays(result: Result) -> dict[str, CheckedArray]:
    """The result's arrays by name. The names are part of the file format."""
    outcome = result.outcome
    arrays = {name: getattr(outcome, name) for name in ("status", "steps", "history", "objective")}
    arrays |= {"evidence": result.evidence}
    arrays |= {} if result.counted is None else {"counted": result.counted}
    arrays |= {f"gradient {name}": v for name, v in (result.gradient or {}).items()}
    arrays |= {f"on_bound {name}": v for name, v in outcome.on_bound.items()}
    arrays |= {f"width {name}": v for name, v in (outcome.widths or {}).items()}
    for name, parameter in parameters(outcome.model).items():
        arrays[f"value {name}"] = parameter.value
        arrays |= zip((f"lower {name}", f"upper {name}"), parameter.bounds or (), strict=False)
    return arrays


def _from_arrays(arrays: dict[str, CheckedArray], template: Result) -> Result:
    def named(kind: str, names: Iterable[str]) -> dict[str, Array]:
        return {name: arrays[f"{kind} {name}"] for name in names}

    def restored(name: str, parameter: Parameter) -> Parameter:
        bounds = parameter.bounds and (arrays[f"lower {name}"], arrays[f"upper {name}"])
        return Parameter(arrays[f"value {name}"], bounds, parameter.spec)

    outcome = Outcome(
        template.outcome.model.map_parameters(restored),
        *(arrays[name] for name in ("status", "steps", "history")),
        named("on_bound", template.outcome.on_bound),
        arrays["objective"],
        template.outcome.widths and named("width", template.outcome.widths),
    )
    gradient = template.gradient and named("gradient", template.gradient)
    return Result(outcome, arrays["evidence"], arrays.get("counted"), gradient)


def _write(file: Path, write: Callable[[BinaryIO], object]) -> None:
    if jax.process_index() == 0:
        file.parent.mkdir(parents=True, exist_ok=True)
        with replacing(file) as stream:
            write(stream)


def _barrier() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("checkpoint")
