"""The progress bar of a fit."""

import threading

from tqdm import tqdm


class _Bar(tqdm):
    """With a lock between threads. tqdm's own is between processes, and starts a helper process."""


_Bar.set_lock(threading.RLock())


def progress_bar(progress: bool | None, unit: str, total: int | None = None) -> tqdm:
    """A bar that shows always, never, or by default after five seconds."""
    disable, delay = progress is not None and not progress, 0 if progress else 5
    return _Bar(desc="Fitting", total=total, unit=unit, disable=disable, delay=delay, leave=False)
