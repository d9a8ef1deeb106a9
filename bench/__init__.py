"""Benchmarks beside other GP libraries."""

import os

# JAX reads this once, when it first makes an array. The timed processes need the GPU's memory.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
# The checks compare with the CPU, which a setting such as "cuda" would hide.
if "cpu" not in (os.environ.get("JAX_PLATFORMS") or "cpu"):
    os.environ["JAX_PLATFORMS"] += ",cpu"
