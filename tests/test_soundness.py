import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import psutil
import pytest
import threadpoolctl
from oracles import wave

import gpjax_lite as gpl
from bench import coverage, soundness
from gpjax_lite import hazards

slow = pytest.mark.slow


@pytest.mark.parametrize("kinds", [soundness.KINDS[:2], pytest.param(soundness.KINDS, marks=slow)])
def test_hard_problems_end_in_finite_results(kinds):
    outcomes = {seed: soundness.outcome(seed, kinds) for seed in range(50 * len(kinds))}
    assert [seed for seed, found in outcomes.items() if found == "UNSOUND"] == []
    assert sum("float" in found for found in outcomes.values()) <= len(outcomes) // 100


@slow
@pytest.mark.parametrize("name", coverage.EXACT)
def test_intervals_cover_at_their_rate(name):
    assert coverage.known(name) == pytest.approx(0.95, abs=0.007)  # Three standard errors.


def evidence(seed):
    x, y = wave(np.random.default_rng(seed), soundness.ROWS, 2)
    return float(gpl.fit(gpl.GP(gpl.Matern52()), x, y).log_marginal_likelihood)


def test_fits_from_several_threads_equal_those_from_one():
    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threadpoolctl.threadpool_info()
        with ThreadPoolExecutor(6) as pool:
            together = list(pool.map(evidence, range(30), timeout=300))
        assert threadpoolctl.threadpool_info() == before
    assert together == list(map(evidence, range(30)))


@slow
def test_a_thousand_fits_leave_nothing_behind():
    def usage_after(seeds):
        assert np.isfinite(list(map(evidence, seeds))).all()
        gc.collect()
        process = psutil.Process()
        return np.array([len(jax.live_arrays()), process.num_threads(), process.memory_info().rss])

    before = usage_after(range(50))
    assert (usage_after(range(1000)) - before <= [0, 0, 20 * 2**20]).all()


def test_similar_sizes_share_a_search():
    searches = []

    def listen(event, duration, fun_name=None, **_):
        searches.append(fun_name == "jit(advance)" and "backend_compile" in event)

    x, y = wave(np.random.default_rng(0), soundness.ROWS, 2)
    evidence(0)
    jax.monitoring.register_event_duration_secs_listener(listen)
    found = gpl.fit(gpl.GP(gpl.Matern52()), x[:-3], y[:-3])
    jax.monitoring.unregister_event_duration_listener(listen)
    assert searches and not any(searches) and len(found.posterior.weights) == len(y) - 3


@pytest.mark.skipif(sys.platform != "linux", reason="the limit is Linux's")
def test_compiled_code_is_dropped_before_memory_maps_run_out(monkeypatch):
    def maps():
        return len(Path("/proc/self/maps").read_text().splitlines())

    jax.clear_caches()
    monkeypatch.setattr(hazards, "MOST_MAPS", limit := maps() + 100)
    for n in range(2, 14):
        assert np.isfinite(gpl.GP(gpl.RBF()).log_marginal_likelihood(np.arange(n), np.ones(n)))
        assert maps() <= limit + 100  # The program in use is compiled again.


def test_gradients_that_call_the_host_run_from_several_threads(rng):
    x, y = wave(rng, 360, 2)

    def evidence(lengthscale):
        return gpl.GP(gpl.RBF(lengthscale)).log_marginal_likelihood(x, y)

    slope, lengths = jax.jit(jax.grad(evidence)), np.array([1.0, 2.0])
    before = threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(lambda v: float(slope(v)), np.tile(lengths, 6), timeout=300))
    assert threadpoolctl.threadpool_info() == before
    expected = [(evidence(v + 1e-5) - evidence(v - 1e-5)) / 2e-5 for v in lengths]
    np.testing.assert_allclose(found, expected * 6, rtol=1e-6)
    np.testing.assert_allclose(jax.vmap(slope)(lengths), expected, rtol=1e-6)


def test_programs_with_batched_factorisations_take_turns():
    def program(shape):
        def looped(matrix):
            return jax.lax.fori_loop(0, 2, lambda _, v: jax.numpy.linalg.cholesky(v), matrix)

        return jax.make_jaxpr(looped)(np.ones(shape)).jaxpr

    assert hazards.batches_lapack(program((3, 2, 2)))
    assert not hazards.batches_lapack(program((1, 2, 2)))


def test_long_scatters_are_found_inside_loops():
    def program(count):
        def add(_, total):
            return total.at[np.arange(count) % 3].add(1)

        return jax.make_jaxpr(lambda v: jax.lax.fori_loop(0, 2, add, v))(np.ones(3)).jaxpr

    assert hazards.scatters_much(program(1000))
    assert not hazards.scatters_much(program(10))


@slow
def test_a_batch_whose_method_batches_factorisations_does_not_hang(rng):
    x, y = wave(rng, 48, 1)
    gp = gpl.GP(gpl.Matern32(), inference=gpl.Iterative())
    fits = gpl.fit_many(gp, [x, x[:44]] * 4, [y, y[:44]] * 4)
    alone = gpl.fit(gpl.GP(gpl.Matern32()), x, y).log_marginal_likelihood
    np.testing.assert_allclose(fits.log_marginal_likelihood[::2], alone, atol=1e-2)


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_predict():
    script = """
import threading, numpy as np, gpjax_lite as gpl
x = np.linspace(0, 9, 600)
posterior = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(0.01)).condition(x, np.sin(x))
def serve():
    threading.main_thread().join()
    print(np.abs(posterior.predict_f(x).mean - np.sin(x)).max())
threading.Thread(target=serve).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not done.stderr
    assert float(done.stdout) < 0.05
