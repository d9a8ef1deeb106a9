"""Work in pieces that stay in cache and keep memory flat."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import psutil
from jaxtyping import Array

# Derivative rules are traced outside `compiled`, so they ask for full precision themselves.
matmul = functools.partial(jnp.matmul, precision="highest")


def on_cpu() -> bool:
    """Only ever used to choose block sizes: every choice is correct on every device."""
    return jax.default_backend() == "cpu"


def rows_at_once(width: int, entries: int = 2**18, least: int = 512) -> int:
    """How many rows of this width make about `entries` numbers on a CPU, or 64 times as many."""
    return max(entries * (1 if on_cpu() else 64) // max(width, 1), least)


def split_rows(array: Array, count: int, size: int, **padding: Any) -> Array:
    """Shape `(count, size, ...)`, padded at the end as `jnp.pad` would."""
    widths = [(0, count * size - len(array))] + [(0, 0)] * (array.ndim - 1)
    return jnp.pad(array, widths, **padding).reshape(count, size, *array.shape[1:])


def map_rows(function: Callable[..., Any], *arrays: Array, size: int) -> Any:
    """Apply a row-wise function to at most `size` rows at a time, in derivatives too."""
    rows = len(arrays[0])
    if rows <= size:
        return function(*arrays)
    count = math.ceil(rows / size)
    chunks = [split_rows(array, count, math.ceil(rows / count), mode="edge") for array in arrays]
    results = jax.lax.map(jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False), chunks)
    return jax.tree.map(lambda result: result.reshape(-1, *result.shape[2:])[:rows], results)


@functools.cache
def memory_limit() -> int:
    """Bytes of memory on the default device."""
    statistics = jax.local_devices()[0].memory_stats() or {}
    return statistics.get("bytes_limit") or psutil.virtual_memory().total


def require_memory(entries: float, dtype: Any, task: str, advice: str | Callable[[], str]) -> None:
    """Refuse a task whose arrays cannot fit, before anything is allocated."""
    needed = entries * jnp.dtype(dtype).itemsize
    if needed > memory_limit():
        raise MemoryError(
            f"{task} needs about {needed / 2**30:,.0f} GiB, and the device has "
            f"{memory_limit() / 2**30:,.0f} GiB. {advice if isinstance(advice, str) else advice()}"
        )
