"""Sizes that cannot fit are refused before any work."""

import jax
import numpy as np
import pytest

import gpjax_lite as gpl
from gpjax_lite.runtime import host, memory

GP = gpl.GP(gpl.RBF(3.0), gpl.ZeroMean(), gpl.Gaussian(0.1))


def test_a_size_beyond_memory_is_refused():
    x = np.zeros(3_000_000)
    with pytest.raises(MemoryError, match=r"inference=StateSpace.* or SGPR.* or KISS"):
        gpl.fit(gpl.GP(gpl.Matern32()), x, x)
    grid = np.indices((1000, 1000)).reshape(2, -1).T
    with pytest.raises(MemoryError, match=r"inference=Kronecker.* or SGPR.* or KISS"):
        gpl.fit(gpl.GP(gpl.RBF()), grid, grid[:, 0])
    with pytest.raises(MemoryError, match=r"inference=Vecchia\(\) or SGPR.* or Iterative"):
        gpl.fit(gpl.GP(gpl.Linear()), grid, grid[:, 0])
    with pytest.raises(MemoryError, match="fewer points"):
        GP.sample(jax.random.key(0), x, 1)


def test_counts_past_a_limit_are_refused():
    x, key = np.linspace(0, 10, 30), jax.random.key(0)
    posterior = GP.condition(x, x)
    for count in 2 * 10**9, 10**12:
        for call in (
            lambda n: GP.sample(key, x, n),
            lambda n: posterior.sample(key, x, n),
            lambda n: posterior.predict_f(x, True).sample(key, n),
            lambda n: gpl.output_rows(x, n),
            lambda n: gpl.fit(GP, x, x, restarts=n),
            lambda n: gpl.StateSpace(harmonics=n),
            gpl.Polynomial,
            gpl.SpectralMixture,
            gpl.Coregion,
        ):
            with pytest.raises((MemoryError, ValueError), match="GiB|past the limit"):
                call(count)


def test_a_fit_is_refused_by_its_real_peak_before_it_searches(monkeypatch):
    x = np.linspace(0, 10, 700)
    monkeypatch.setattr(memory, "memory_limit", lambda kind: 4.1 * 700**2 * 8)
    monkeypatch.setattr("gpjax_lite.fitting.fit._drive", pytest.fail)
    with pytest.raises(MemoryError, match="This fit needs"):
        gpl.fit(GP, x, x, objective="loo")


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/job/step", {"job/memory.max": "4096", "job/step/memory.max": "max"}),
        ("0::/", {"memory.max": "4096"}),
        ("4:memory:/job\n1:cpu:/", {"memory/job/memory.limit_in_bytes": "4096"}),
    ],
)
def test_a_container_limits_memory(membership, files, tmp_path, monkeypatch):
    for name, text in (files | {"self": membership, "cpu.max": "50000 100000"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "GROUPS", tmp_path)
    monkeypatch.setattr(host, "MEMBERSHIP", tmp_path / "self")
    assert host.host_memory() == 4096
    assert host.core_count() == 1 or "memory:" in membership
