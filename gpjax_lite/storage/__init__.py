"""Keep models, posteriors, fits and batches in files."""

from gpjax_lite.storage.archive import load, save

__all__ = ["load", "save"]
