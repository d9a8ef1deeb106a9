"""Each workaround is still needed, and does its job. When a need is gone, delete the workaround."""

import gc
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import evidence, rbf

import gpjax_lite as gpl
from gpjax_lite.runtime import workarounds
from gpjax_lite.runtime.workarounds import map_count, map_limit

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="the limit on memory maps is Linux's"),
    pytest.mark.usefixtures("on_cpu"),
]
GP = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.1))


def compile_a_program(n):
    x = np.arange(n, dtype=float)
    expected = evidence(rbf(x, x) + 0.1 * np.eye(n), np.sin(x))
    assert_allclose(GP.log_marginal_likelihood(x, np.sin(x)), expected)


@pytest.fixture
def limit(monkeypatch):
    """A limit on maps that a few programs reach."""
    compile_a_program(2)
    jax.clear_caches()
    gc.collect()
    limit = map_count() + 150
    monkeypatch.setattr(workarounds, "map_limit", lambda: limit + 30)
    monkeypatch.setattr(workarounds, "_SPARE_MAPS", 30)
    monkeypatch.setattr(workarounds.PROGRAMS, "_maps_after_clearing", 0)
    return limit


def test_programs_hold_memory_maps_for_as_long_as_they_are_cached(limit, monkeypatch):
    monkeypatch.setattr(workarounds.PROGRAMS, "make_room", lambda: None)
    for n in range(3, 15):
        compile_a_program(n)
    gc.collect()
    assert map_count() > limit + 150


def test_the_librarys_programs_are_dropped_before_the_limit(limit):
    for n in range(3, 15):
        compile_a_program(n)
        assert map_count() <= limit + 150  # The last program comes on top of the limit.


def test_the_users_programs_are_never_dropped(limit):
    compiled = []

    def listen(event, duration, fun_name=None, **_):
        compiled.extend([fun_name] if "backend_compile" in event else [])

    @jax.jit
    def own(x):
        return jnp.sin(x)

    @jax.jit
    def own_with_the_library(x):
        return GP.log_marginal_likelihood(x, x)

    def compilations():
        compiled.clear()
        own(np.arange(2.0))
        own_with_the_library(np.arange(2.0))
        compile_a_program(3)
        return set(compiled)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        first = compilations()
        assert compilations() == set()
        for n in range(4, 15):
            compile_a_program(n)
        last = compilations()
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    users = {"jit(own)", "jit(own_with_the_library)"}
    assert users <= first
    assert last and not last & users


NEAR_THE_LIMIT = """
import mmap, resource, sys, jax, numpy as np, gpjax_lite as gpl
from gpjax_lite.runtime import workarounds
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_platforms", "cpu")

def compile_a_program(n):
    gpl.GP(gpl.RBF()).log_marginal_likelihood(np.arange(n), np.ones(n))

compile_a_program(2)
workarounds._SPARE_MAPS = 400
if sys.argv[1] == "without":
    workarounds.PROGRAMS.make_room = lambda: None
taken = [mmap.mmap(-1, 1) for _ in range(workarounds.map_limit() - workarounds.map_count() - 700)]
try:
    taken += [mmap.mmap(-1, 1) for _ in range(1000)]
    print("unlimited")
    sys.exit()
except OSError:
    print("limited", flush=True)
for n in range(3, 50):
    compile_a_program(n)
"""


@pytest.mark.slow
def test_xla_crashes_at_the_limit_without_the_workaround():
    if map_limit() > 2**20:
        pytest.skip("this machine's limit on memory maps is too high to reach")

    def run(mode):
        command = [sys.executable, "-c", NEAR_THE_LIMIT, mode]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    crashed = run("without")
    if crashed.stdout == "unlimited\n":
        pytest.skip("this sandbox does not enforce the limit on memory maps")
    assert crashed.stdout == "limited\n" and crashed.returncode != 0
    survived = run("with")
    assert survived.returncode == 0, survived.stderr
