"""Benchmarks beside other GP libraries."""

import os

# JAX reads this once, when it first makes an array. The timed processes need the GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
