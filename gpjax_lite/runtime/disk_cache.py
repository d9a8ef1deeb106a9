"""Keep compiled programs on disk, so that a later process need not compile them again.

This only configures JAX's own cache. Its keys include the processor's features, the kind of device
and JAX's version, so unlike machines can share a folder, and with a size limit it locks the folder
around each read and write.
"""

import contextlib
import functools
import os
from pathlib import Path

import jax

_LIMIT = 2**27  # bytes. JAX lists every entry at each write, so a larger cache would slow it.
_LEAST_SECONDS = 0.05  # of compilation


@functools.cache
def keep_programs_on_disk() -> None:
    """Use a private folder, unless the user has configured the cache or none can be written.

    It is called at the library's first compilation. At import, the size limit might come to apply
    to a folder that the user chooses afterwards, and evict their programs.
    """
    if (
        jax.config.jax_compilation_cache_dir is not None
        or not jax.config.jax_enable_compilation_cache
    ):
        return
    with contextlib.suppress(OSError, RuntimeError):  # The home is read-only, or there is none.
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "gpjax_lite"
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if not _is_private(folder):
            return
        jax.config.update("jax_compilation_cache_dir", str(folder))
        for name, default, value in (
            ("jax_compilation_cache_max_size", -1, _LIMIT),
            ("jax_persistent_cache_min_compile_time_secs", 1.0, _LEAST_SECONDS),
        ):
            if name.upper() not in os.environ and getattr(jax.config, name) == default:
                jax.config.update(name, value)


def _is_private(folder: Path) -> bool:
    """Whoever can write to the folder can make this process run any code."""
    status = folder.stat()
    is_own = os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & 0o077)
    return is_own and os.access(folder, os.W_OK)
