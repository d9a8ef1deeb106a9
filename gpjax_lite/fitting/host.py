"""What a fit needs from the process that it runs in."""

import contextlib
import functools
import threading
from collections.abc import Generator
from typing import Any

import scipy.linalg  # noqa: F401  Loads the LAPACK that JAX calls, so that it can be found.
import threadpoolctl
from tqdm import tqdm

_lock = threading.Lock()
_users: list[Any] = []  # for each running fit, the limit that the first of them set


@functools.cache
def _thread_pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()


@contextlib.contextmanager
def one_blas_thread() -> Generator[None]:
    """Keep LAPACK's idle threads from spinning on the cores that XLA's threads need."""
    with _lock:
        _users.append(_users[0] if _users else _thread_pools().limit(limits=1, user_api="blas"))
    try:
        yield
    finally:
        with _lock:
            limit = _users.pop()
            if not _users:
                limit.restore_original_limits()


def progress_bar(progress: bool | None, **options: Any) -> tqdm:
    """A bar that shows always, never, or by default once the work proves long."""
    disable = progress is not None and not progress
    return tqdm(desc="Fitting", disable=disable, delay=0 if progress else 5, leave=False, **options)
