"""Refuse work that cannot fit in memory, before anything is allocated."""

import functools

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from gpjax_lite.runtime.devices import platform
from gpjax_lite.runtime.host import host_memory


@functools.cache
def memory_limit(kind: str | None) -> int:
    """Bytes of memory on a device of this platform, or of JAX's default one."""
    statistics = jax.local_devices(backend=kind)[0].memory_stats() or {}
    return statistics.get("bytes_limit") or host_memory()


def require_memory(
    entries: float, dtype: DTypeLike, task: str, advice: str, limit: int | None = None
) -> None:
    """Refuse a task whose arrays cannot fit on the device, or else within `limit` bytes."""
    needed = entries * jnp.dtype(dtype).itemsize
    if needed > (limit := limit or memory_limit(jax.config.jax_default_device and platform())):
        raise MemoryError(
            f"{task} needs about {needed / 2**30:,.1f} GiB, and the device has "
            f"{limit / 2**30:,.1f} GiB. {advice}"
        )
