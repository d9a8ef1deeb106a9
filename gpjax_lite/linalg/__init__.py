"""Linear algebra on arrays. It knows no kernels or models."""
