import os
from pathlib import Path

import jax
import numpy as np
import pytest
from saving import MODEL, X, Y

import gpjax_lite  # noqa: F401  Turns on 64-bit mode before any test module makes an array.

# The tests are small, so compiling them is what takes the time.
jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def posterior():
    """A small one, for the tests that define none of their own."""
    return MODEL.condition(X, Y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gpl"


@pytest.fixture
def public_data():
    """Load `(x, y)` from the folder that GPJAX_LITE_DATA names, or skip the test."""

    def load(name):
        folder = os.environ.get("GPJAX_LITE_DATA")
        paths = list(Path(folder).glob(f"{name}.csv*")) if folder else []
        if not paths:
            pytest.skip(f"needs {name}.csv in GPJAX_LITE_DATA")
        table = np.loadtxt(paths[0], delimiter=",", skiprows=1, ndmin=2)
        return table[:, :-1], table[:, -1]

    return load
