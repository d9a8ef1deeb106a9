import gc
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import psutil
import pytest
from oracles import wave

import gpjax_lite as gpl
from bench import coverage, soundness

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


@slow
def test_a_batch_whose_method_batches_factorisations_does_not_hang(rng):
    x, y = wave(rng, 48, 1)
    gp = gpl.GP(gpl.Matern32(), inference=gpl.Iterative())
    fits = gpl.fit_many(gp, [x, x[:44]] * 4, [y, y[:44]] * 4)
    alone = gpl.fit(gpl.GP(gpl.Matern32()), x, y).log_marginal_likelihood
    np.testing.assert_allclose(fits.log_marginal_likelihood[::2], alone, atol=1e-2)
