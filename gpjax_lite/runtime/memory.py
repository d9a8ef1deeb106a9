"""Refuse work that cannot fit in memory, before anything is allocated."""

import functools

import jax
import jax.numpy as jnp
import psutil
from jax.typing import DTypeLike

from gpjax_lite.runtime.devices import platform


@functools.cache
def memory_limit(kind: str | None) -> int:
    """Bytes of memory on a device of this platform, or of JAX's default one."""
    statistics = jax.local_devices(backend=kind)[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def require_memory(entries: float, dtype: DTypeLike, task: str, advice: str) -> None:
    """Refuse a task whose arrays cannot fit, before anything is allocated."""
    needed = entries * jnp.dtype(dtype).itemsize
    if needed > (limit := memory_limit(jax.config.jax_default_device and platform())):
        raise MemoryError(
            f"{task} needs about {needed / 2**30:,.0f} GiB, and the device has "
            f"{limit / 2**30:,.0f} GiB. {advice}"
        )
