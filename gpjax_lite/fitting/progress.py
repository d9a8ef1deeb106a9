"""The progress bar of a fit."""

from tqdm import tqdm


def progress_bar(progress: bool | None, unit: str, total: int | None = None) -> tqdm:
    """A bar that shows always, never, or by default after five seconds."""
    disable, delay = progress is not None and not progress, 0 if progress else 5
    return tqdm(desc="Fitting", total=total, unit=unit, disable=disable, delay=delay, leave=False)
