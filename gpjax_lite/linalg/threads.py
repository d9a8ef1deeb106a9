"""Keep LAPACK to one thread: its idle ones spin for a while, on the cores that XLA needs."""

import contextlib
import functools
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg  # noqa: F401  Loads the LAPACK that JAX calls, so that it can be found.
import threadpoolctl
from jaxtyping import Array

T = TypeVar("T")

# threadpoolctl lifts a limit only for the thread that set it, so one thread makes every change.
_keeper = ThreadPoolExecutor(1)
_holders: set[object] = set()
_limit = contextlib.ExitStack()
_PROGRAMS = object()  # They hold as one, so a repeated or merged call upsets no count.


@contextlib.contextmanager
def one_blas_thread() -> Generator[None]:
    """Hold the limit while Python waits for compiled code."""
    holder = object()
    try:
        _ask(_hold, holder)
        yield
    finally:
        _ask(_release, holder)


def with_one_blas_thread(function: Callable[[Array], T], array: Array) -> T:
    """`function(array)`, holding the limit from inside a CPU program. Not differentiable.

    Only one number passes to the host at each end, and no result depends on the limit.
    """
    if _holders - {_PROGRAMS}:  # This is part of a fit, which holds it already.
        return function(array)
    result = function(array + _signal(_hold, array))
    zero = _signal(_release, *jax.tree.leaves(result))
    return jax.tree.map(lambda leaf: leaf + zero, result)


def _signal(action: Callable[[object], None], *after: Array) -> Array:
    """Zero, once the arrays are ready and the host has acted."""

    def act(number: Any) -> np.ndarray:
        _ask(action, _PROGRAMS)
        return np.zeros(number.shape, number.dtype)

    def call(number: Array) -> Array:
        return jax.pure_callback(act, number, number, vmap_method="broadcast_all")

    number = sum(array.ravel()[:1].sum() for array in after)
    return jax.lax.platform_dependent(number, cpu=call, default=jnp.zeros_like)


def _ask(action: Callable[[object], None], holder: object) -> None:
    # An executor refuses work once the main thread has ended. Others then go on without a limit.
    with contextlib.suppress(RuntimeError):
        _keeper.submit(action, holder).result()


def _hold(holder: object) -> None:
    if not _holders:
        _limit.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
    _holders.add(holder)


def _release(holder: object) -> None:
    _holders.discard(holder)
    if not _holders:
        _limit.close()


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
