"""What a new process imports, compiles and keeps on disk."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite.data.padding import shared_size

FOLDER = """
import jax, gpjax_lite as gpl
{}
gpl.RBF()([0.0])
print(jax.config.jax_compilation_cache_dir, jax.config.jax_compilation_cache_max_size)
"""
EVIDENCE = """
import sys, jax, gpjax_lite as gpl
events = []
jax.monitoring.register_event_listener(lambda name, **_: events.append(name))
print(gpl.GP(gpl.RBF()).log_marginal_likelihood([0.0, 1.0], [1.0, 2.0]))
print(any(name.endswith("cache_hits") for name in events))
print(any(name in sys.modules for name in ("scipy.special", "narwhals", "gpjax_lite.storage")))
"""


def printed(script, home, **settings):
    environment = {k: v for k, v in os.environ.items() if "_CACHE" not in k}
    environment |= {"XDG_CACHE_HOME": str(home), **settings}
    command = [sys.executable, "-W", "error::UserWarning", "-c", script]
    return subprocess.check_output(command, env=environment, text=True).split()


@pytest.mark.slow
def test_a_later_process_loads_what_the_first_compiled(tmp_path):
    everything = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    first, later = (printed(EVIDENCE, tmp_path, **everything) for _ in range(2))
    assert first[1:] == ["False", "False"] and later == [first[0], "True", "False"]
    assert (tmp_path / "gpjax_lite").stat().st_mode & 0o777 == 0o700


@pytest.mark.slow
def test_the_cache_yields_to_the_user_and_avoids_an_unsafe_folder(tmp_path):
    own = tmp_path / "own"
    choice = f"jax.config.update('jax_compilation_cache_dir', {str(own)!r})"
    assert printed(FOLDER.format(choice), tmp_path) == [str(own), "-1"]
    assert not (tmp_path / "gpjax_lite").exists()
    (tmp_path / "file").touch()
    assert printed(FOLDER.format(""), tmp_path / "file") == ["None", "-1"]
    (tmp_path / "gpjax_lite").mkdir()
    (tmp_path / "gpjax_lite").chmod(0o777)
    assert printed(FOLDER.format(""), tmp_path) == ["None", "-1"]


@pytest.mark.slow
def test_modules_that_load_within_a_trace_do_not_disturb_it(tmp_path):
    script = """
import jax, gpjax_lite as gpl

@jax.jit
def evidence(y):
    print("traced", len([getattr(gpl, name) for name in gpl.__all__]) > 0)
    return gpl.GP(gpl.RBF()).log_marginal_likelihood(y, y)

with jax.checking_leaks():
    evidence(1.0), evidence(2.0)
"""
    assert printed(script, tmp_path) == ["traced", "True"]


def test_small_fits_share_programs_and_keep_their_own_shapes(rng, caplog):
    assert len({shared_size(n) for n in range(10, 501)}) == 8
    x = rng.uniform(0, 5, (60, 2))
    y = np.sin(x[:, 0]) + rng.normal(0, 0.1, 60)
    gpl.fit(gpl.GP(gpl.Matern52()), x[:41], y[:41]).predict_y(x[:41])
    with jax.log_compiles():
        fit = gpl.fit(gpl.GP(gpl.Matern52()), x[:50], y[:50])
        found = fit.predict_y(x)
    assert not [record for record in caplog.records if "ompil" in record.message]
    assert_allclose(fit.posterior.weights, fit.model.condition(x[:50], y[:50]).weights, rtol=1e-7)
    unpadded = jax.jit(lambda posterior: posterior.predict_y(x))(fit.posterior)
    assert_allclose([found.mean, found.variance], [unpadded.mean, unpadded.variance], rtol=1e-9)


def test_only_public_names_are_listed():
    assert set(dir(gpl)) == {*gpl.__all__, "__version__"}
    assert all(getattr(gpl, name).__name__.endswith(name) for name in gpl.__all__)
