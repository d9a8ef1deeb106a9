import os
from pathlib import Path

import jax
import numpy as np
import pytest
import threadpoolctl
from saving import MODEL, X, Y

# Importing the package turns on 64-bit mode, before any test module makes an array.
from gpjax_lite.runtime import tuning

# The tests are small, so compiling them is what takes the time.
jax.config.update("jax_disable_most_optimizations", True)
# No test, here or in a process that it starts, may depend on what another has left on disk.
jax.config.update("jax_enable_compilation_cache", False)
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"


@pytest.fixture(autouse=True, scope="session")
def one_thread_for_the_oracles():
    """On busy cores, NumPy's and SciPy's BLAS threads wait for each other. JAX uses neither."""
    with threadpoolctl.threadpool_limits(1, "blas"):
        yield


@pytest.fixture(autouse=True, scope="module")
def drop_compiled_programs():
    """They hold memory maps, and XLA aborts a process that reaches `vm.max_map_count`."""
    yield
    jax.clear_caches()


@pytest.fixture
def optimised():
    """Compile with XLA's default optimisations, as users do."""
    jax.config.update("jax_disable_most_optimizations", False)
    jax.clear_caches()
    yield
    jax.config.update("jax_disable_most_optimizations", True)
    jax.clear_caches()


@pytest.fixture
def use_thresholds(monkeypatch):
    """A function that makes the package choose sizes and algorithms as on a kind of device."""
    tables = dict(tuning.TUNINGS)

    def use(kind, **sizes):
        for name in tables:
            monkeypatch.setitem(tuning.TUNINGS, name, tables[kind]._replace(**sizes))
        jax.clear_caches()

    yield use
    jax.clear_caches()


@pytest.fixture
def on_cpu():
    """For a test whose bounds hold for a CPU's chunk sizes or code, on any machine."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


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
def public_file():
    """Find a table in the folder that GPJAX_LITE_DATA names, or skip the test."""

    def find(name):
        folder = os.environ.get("GPJAX_LITE_DATA")
        paths = list(Path(folder).glob(f"{name}.csv*")) if folder else []
        if not paths:
            pytest.skip(f"needs {name}.csv in GPJAX_LITE_DATA")
        return paths[0]

    return find


@pytest.fixture
def public_data(public_file):
    """Load such a table as `(x, y)`."""

    def load(name):
        table = np.loadtxt(public_file(name), delimiter=",", skiprows=1, ndmin=2)
        return table[:, :-1], table[:, -1]

    return load
