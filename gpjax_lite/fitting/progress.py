"""The progress bar of a fit."""

from typing import Any

from tqdm import tqdm


def progress_bar(progress: bool | None, **options: Any) -> tqdm:
    """A bar that shows always, never, or by default once the work proves long."""
    disable = progress is not None and not progress
    return tqdm(desc="Fitting", disable=disable, delay=0 if progress else 5, leave=False, **options)
