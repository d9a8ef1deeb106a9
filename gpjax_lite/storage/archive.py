"""The file: a zip archive of `manifest.json` and one `.npy` entry for each array."""

import json
import os
import warnings
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

import jax
import numpy as np

from gpjax_lite._typing import JSON, Inspected
from gpjax_lite.runtime.files import DAMAGE, replacing
from gpjax_lite.storage.migrations import VERSION, migrate
from gpjax_lite.storage.names import supplied
from gpjax_lite.storage.reader import Mismatch, Reader
from gpjax_lite.storage.writer import Writer

FORMAT = "gpjax-lite"
_MANIFEST = "manifest.json"


def save(path: str | os.PathLike[str], obj: object) -> None:
    """Write a model, posterior, fit or batch, or a container of them, to one file.

    The file appears whole or not at all. What `load` could not restore is refused here.

    Args:
        path: The file. One that exists is replaced.
        obj: What to save.

    Raises:
        TypeError: If `obj` holds something that cannot be saved.
        FileNotFoundError: If the folder of `path` does not exist.
        IsADirectoryError: If `path` is a folder.

    Examples:
        >>> import tempfile, gpjax_lite as gpl
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gpl.save(f"{folder}/model.gp", gpl.GP(gpl.RBF(2.0, 3.0)))
        ...     gpl.load(f"{folder}/model.gp").kernel
        RBF(lengthscale=2, variance=3)
    """
    target, writer = _read_path(path).resolve(), Writer()
    if target.is_dir():
        raise IsADirectoryError(f"path is the folder {target}. Name a file in it.")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"path is in {target.parent}, which is no folder. Create it first.")
    try:
        content = writer.node(obj, "obj")
    except RecursionError:
        raise TypeError("obj holds itself, and only a tree can be saved.") from None
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "x64": _is_64_bit(),
        "custom": sorted(writer.names.custom),
        "content": content,
    }
    with replacing(target) as file:
        _write(file, manifest, writer.arrays)


def load(
    path: str | os.PathLike[str], custom: Iterable[object] | Mapping[str, object] = ()
) -> Inspected:
    """Read what `save` wrote. Nothing is unpickled, and nothing that the file names is imported.

    Args:
        path: The file.
        custom: Your own classes and functions that it uses, or Python modules that define them.
            A mapping from the saved name serves for one that has been renamed.

    Returns:
        The object that was saved.

    Raises:
        ValueError: If the file is damaged, was not written by `save`, or has a newer format.

    Warns:
        UserWarning: If values were rounded to float32, because JAX's 64-bit mode is off.
    """
    path = _read_path(path)
    with path.open("rb") as file:
        archive, manifest = _open(file, path)
        narrow = manifest["x64"] and not _is_64_bit()
        reader = Reader(lambda i: _array(archive, i), supplied(manifest["custom"], custom), narrow)
        try:
            obj = reader.value(migrate(manifest["content"], manifest["version"]), "obj")
        except Mismatch as reason:
            raise ValueError(f"{path} {reason}.") from None
        except DAMAGE as error:
            raise ValueError(f"{path} is damaged ({error!r}). Restore it from a copy.") from error
    if reader.rounded:
        warnings.warn(f"{path} was rounded to float32, as JAX's 64-bit mode is off.", stacklevel=2)
    return obj


def _read_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path is a {type(path).__name__}. Pass a file name first.")
    return Path(path).expanduser()


def _is_64_bit() -> bool:
    return bool(jax.dtypes.canonicalize_dtype(np.float64) == np.float64)


def _write(file: IO[bytes], manifest: dict[str, JSON], arrays: list[np.ndarray]) -> None:
    """Entries carry no time, so that equal objects give equal files."""
    with zipfile.ZipFile(file, "w") as archive:
        text = json.dumps(manifest, allow_nan=False, separators=(",", ":"))
        archive.writestr(zipfile.ZipInfo(_MANIFEST), text, zipfile.ZIP_DEFLATED)
        for index, array in enumerate(arrays):
            with archive.open(zipfile.ZipInfo(f"{index}.npy"), "w", force_zip64=True) as entry:
                np.lib.format.write_array(entry, array, allow_pickle=False)


def _open(file: IO[bytes], path: Path) -> tuple[zipfile.ZipFile, dict[str, JSON]]:
    foreign = f"{path} is not a gpjax-lite file. load reads only what save wrote."
    damaged = f"{path} is truncated or damaged. Restore it from a copy."
    start = file.read(2)
    try:
        archive = zipfile.ZipFile(file)
        manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
    except DAMAGE as error:
        raise ValueError(damaged if b"PK".startswith(start) else foreign) from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(foreign)
    version = manifest.get("version")
    if isinstance(version, int) and version > VERSION:
        raise ValueError(
            f"{path} has the newer format version {version}, and this release reads up to "
            f"{VERSION}. Upgrade gpjax-lite."
        )
    if version not in range(1, VERSION + 1) or not {"x64", "custom", "content"} <= set(manifest):
        raise ValueError(damaged)
    return archive, manifest


def _array(archive: zipfile.ZipFile, index: int) -> np.ndarray:
    with archive.open(f"{index}.npy") as entry:
        array = np.lib.format.read_array(entry, allow_pickle=False)
        if entry.read(1):  # The checksum is only tested at the end of an entry.
            raise ValueError(f"{index}.npy is longer than its array")
    return array.astype(array.dtype.newbyteorder("="), copy=False)
