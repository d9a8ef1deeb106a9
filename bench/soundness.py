"""Run the tests' generated problems on more seeds: `python -m bench.soundness [hard] [forms]`."""

import collections
import importlib
import sys
from pathlib import Path

import jax
import numpy as np

TESTS = Path(__file__).parents[1] / "tests"


def main(hard=2000, forms=140):
    """A wrong value stops it, and names its seed."""
    sys.path += map(str, (TESTS, TESTS / "fitting", TESTS / "contracts"))
    problems, sweep = map(importlib.import_module, ("test_hard_problems", "test_soundness"))
    kinds = [(oracle, dtype) for oracle in problems.MODELS for dtype in (np.float64, np.float32)]
    outcomes = (problems.outcome(seed, *kinds[seed % len(kinds)]) for seed in range(hard))
    print("Hard arithmetic:", dict(collections.Counter(outcomes)), flush=True)
    jax.config.update("jax_disable_most_optimizations", True)  # Nearly every case compiles.
    for seed in range(forms):
        sweep.check(seed)
    print(f"Forms, routes and methods: {forms} right")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
