"""Many fits in one process: from threads, without leaks, and sharing compiled code."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
from oracles import rbf_evidence_and_slopes, wave

import gpjax_lite as gpl

slow = pytest.mark.slow
ROWS = 24


def evidence(seed):
    x, y = wave(np.random.default_rng(seed), ROWS, 2)
    return float(gpl.fit(gpl.GP(gpl.Matern52()), x, y).log_marginal_likelihood)


def test_fits_from_several_threads_equal_those_from_one():
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(evidence, range(30), timeout=300))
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


@slow
def test_a_batch_whose_method_batches_factorisations_does_not_hang(rng):
    x, y = wave(rng, 48, 1)
    gp = gpl.GP(gpl.Matern32(), inference=gpl.Iterative())
    fits = gpl.fit_many(gp, [x, x[:44]] * 4, [y, y[:44]] * 4)
    alone = gpl.fit(gpl.GP(gpl.Matern32()), x, y).log_marginal_likelihood
    np.testing.assert_allclose(fits.log_marginal_likelihood[::2], alone, atol=1e-2)


def test_gradients_from_several_threads_and_under_vmap(rng):
    (x, y), lengthscales = wave(rng, 360, 2), np.array([[1.0, 2.0], [2.0, 0.5]])

    @jax.jit
    @jax.grad
    def slope(lengthscale):
        gp = gpl.GP(gpl.RBF(lengthscale, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.1))
        return gp.log_marginal_likelihood(x, y)

    expected = [rbf_evidence_and_slopes(x, y, v, 1, 0.1)[1]["lengthscale"] for v in lengthscales]
    batched = jax.jit(jax.vmap(slope))
    with ThreadPoolExecutor(6) as pool:
        single = list(pool.map(lambda v: np.asarray(slope(v)), [*lengthscales] * 6, timeout=300))
        together = list(pool.map(lambda v: np.asarray(batched(v)), [lengthscales] * 6, timeout=300))
    np.testing.assert_allclose(single, expected * 6, rtol=1e-8)
    np.testing.assert_allclose(together, [expected] * 6, rtol=1e-8)


@slow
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
