"""Time each speed threshold, and each fast path, against its alternatives on the default device.

`python -m bench.tuning [name ...]` prints each alternative's time over the present one's. A fast
path is worth its code only if going without it costs over 10% on some work.
"""

import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import gpjax_lite as gpl
from bench.cases import exact, iterative, many, posterior, sparse, structured
from bench.harness import regression
from gpjax_lite.runtime import jit
from gpjax_lite.runtime.tuning import NEVER, TUNINGS, tuning


def forget_programs():
    jax.clear_caches()
    jit._compile_once.cache_clear()


def series_work(kernel, n, predict):
    x, y = jax.device_put(structured.series(n))
    gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(0.1), gpl.StateSpace())
    if predict:
        return lambda: gp.condition(x, y).predict_f(x).variance
    return partial(jax.jit(jax.grad(gpl.GP.log_marginal_likelihood)), gp, x, y)


def count_intervals(m):
    x, y = regression(100, 1)
    gp = gpl.GP(gpl.Matern52(1.0, 1.0), likelihood=gpl.Poisson(), inference=gpl.Laplace())
    return partial(gp.condition(x, np.round(np.exp(y))).predict_y(regression(m, 1)[0]).interval)


def batch(count, n):
    gp, data = gpl.GP(gpl.Matern52()), many.waves(count, n)
    return lambda: gpl.fit_many(gp, *data, progress=False).steps


def first_fits(*sizes):
    def work():
        forget_programs()
        return [
            gpl.fit(gpl.GP(gpl.Matern52()), *regression(n, 2), progress=False).steps for n in sizes
        ]

    return work


def first_iterative(n):
    def work():
        forget_programs()
        return iterative.ours("gradient", n, 8)()

    return work


def each(work, *sizes):
    return [
        partial(work, *size) if isinstance(size, tuple) else partial(work, size) for size in sizes
    ]


def gradients(*sizes):
    return each(exact.gradient_ours, *((n, 8) for n in sizes))


PREDICTIONS = each(exact.predict_ours, (200, 8, 500), (700, 8, 700), (2048, 8, 6000))
LOO = each(posterior.loo_ours, (1024, 8, False))
SGPR = each(sparse.ours, ("SGPR", 20_000, 512))
ITERATIVE = each(iterative.ours, ("gradient", 3000, 8))
KISS = each(iterative.ours, ("gradient", 10_000, 2, 64))
FEATURES = each(posterior.features_ours, (10_000, 4, 512))
THREE, SIX = gpl.Matern52(1.0, 1.0), gpl.Matern52(1.0, 1.0) + gpl.Matern52(5.0, 1.0)
WIDE = THREE + gpl.Periodic(1.0, 1.0, 6.0) * gpl.Matern12(50.0, 1.0)
SERIES = each(series_work, (THREE, 100_000, False), (SIX, 100_000, False))
SMOOTHING = each(series_work, (THREE, 100_000, True), (SIX, 100_000, True))
BATCH = each(batch, (1000 if jax.default_backend() == "cpu" else 100_000, 32))

# For each threshold, the values to try (or factors of the present one), and the work it affects.
HALF_AND_DOUBLE = (0.5, 2.0)
THRESHOLDS = {
    "least_tile": (HALF_AND_DOUBLE, gradients(160, 300, 512, 700)),
    "usual_tile": (HALF_AND_DOUBLE, gradients(2048, 3000)),
    "most_tiles": (HALF_AND_DOUBLE, gradients(6000)),
    "batched_tile": ((0, NEVER), gradients(300, 512, 1100, 2048)),
    "inverse_by_product": ((False, True), gradients(128, 240, 2048)),
    "halved_inverse": ((0, NEVER), gradients(64, 128, 240)),
    "cholesky_block": ((*HALF_AND_DOUBLE, NEVER), each(exact.sample_ours, (200, 8, 2000, 16))),
    "inverse_block": ((*HALF_AND_DOUBLE, NEVER), LOO),
    "solve_block": ((*HALF_AND_DOUBLE, NEVER), PREDICTIONS),
    "symmetric_block": ((NEVER,), SGPR + FEATURES + each(exact.sample_ours, (2048, 8, 2000, 256))),
    "chunk_scale": ((4.0,), PREDICTIONS[-1:] + SGPR),
    "product_tile": (HALF_AND_DOUBLE, ITERATIVE),
    "neighbour_chunk": ((0.5, 4.0), ITERATIVE),
    "sparse_group": ((1, NEVER), KISS),
    "quadrature_chunk": ((0.25, 4.0), each(count_intervals, 2000)),
    "parallel_scan": ((False, True), SERIES[:1]),
    "narrow_state": ((0,), SERIES),
    "smoothed_state": ((0, 7), SMOOTHING),
    "smoother_batch": ((1, 0.25, 4.0), SMOOTHING + each(series_work, (WIDE, 20_000, True))),
    "unrolled": ((1, 12), KISS + each(series_work, (WIDE, 2000, False))),
    "lockstep": ((False, True), BATCH),
    "lockstep_chunk": ((0.25,), BATCH if tuning().lockstep else []),
    "lockstep_round": ((0.25, 4.0), BATCH if tuning().lockstep else []),
}

# For each fast path without a threshold: where it is used, its plain replacement, and the work.
FAST_PATHS = {
    "sine": (
        "gpjax_lite.model.kernels.random_features.sine",
        lambda turns: jnp.sin(2 * np.pi * turns),
        FEATURES + each(posterior.functions_ours, (1024, 4, 10_000, 16)),
    ),
    "hash": (
        "gpjax_lite.linalg.sequences._hash",
        jnp.vectorize(lambda number: jax.random.bits(jax.random.key(number), dtype=jnp.uint32)),
        each(first_iterative, 300),
    ),
    "compile_together": (
        "gpjax_lite.fitting.fit.compile_together",
        lambda *arguments: None,
        each(first_fits, 150),
    ),
}


_work = None  # in a worker process: the function to time


def prepare(name, value, index):
    """In a worker process, put an alternative in force, and compile one piece of work."""
    global _work
    warnings.simplefilter("ignore", gpl.ConvergenceWarning)
    if name in THRESHOLDS:
        TUNINGS.update(dict.fromkeys(TUNINGS, tuning()._replace(**{name: value})))
    elif value == "without":
        mock.patch(*FAST_PATHS[name][:2]).start()
    _work = (THRESHOLDS | FAST_PATHS)[name][-1][index]()
    jax.block_until_ready(_work())


def seconds():
    """In a worker process, the least time of the calls that fit in a tenth of a second."""
    times = []
    while sum(times) < 0.1:
        began = time.perf_counter()
        jax.block_until_ready(_work())
        times.append(time.perf_counter() - began)
    return min(times)


def alternatives(name):
    """The present choice, and then the others."""
    if name in FAST_PATHS:
        return ["with", "without"]
    present = getattr(tuning(), name)
    scale = 256 if present == NEVER else present
    values = [int(scale * v) if isinstance(v, float) else v for v in THRESHOLDS[name][0]]
    return list(dict.fromkeys([present, *values]))


def compare(name):
    """Each choice has a process, and they take turns, so that a noisy machine treats them alike."""
    values = alternatives(name)
    pools = [ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for _ in values]
    labels = ["never" if value == NEVER else value for value in values]
    print(name, labels[0])
    for index, build in enumerate((THRESHOLDS | FAST_PATHS)[name][-1]):
        pairs = zip(pools, values, strict=True)
        for ready in [pool.submit(prepare, name, value, index) for pool, value in pairs]:
            ready.result()
        rounds, began = [], time.perf_counter()
        while len(rounds) < 2 or time.perf_counter() - began < 3:
            rounds.append([pool.submit(seconds).result() for pool in pools])
        best = np.min(rounds, axis=0)
        ratios = [f"{label}: {t / best[0]:.2f}" for label, t in zip(labels, best, strict=True)]
        sizes = [size for size in build.args if isinstance(size, int | str)]
        print(f"  {build.func.__name__}{sizes} {best[0] * 1e3:.4g} ms;", *ratios[1:], flush=True)
    for pool in pools:
        pool.shutdown()


def main():
    assert set(THRESHOLDS) == set(tuning()._fields)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for name in sys.argv[1:] or THRESHOLDS | FAST_PATHS:
        compare(name)


if __name__ == "__main__":
    main()
