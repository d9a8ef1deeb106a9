"""Linear algebra that knows nothing of kernels or models."""
