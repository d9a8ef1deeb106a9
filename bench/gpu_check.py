"""Check every inference method on the GPU against float64 on the CPU, then time it there."""

import argparse
import contextlib
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

import gpjax_lite as gpl
from bench.__main__ import parse, report
from bench.cases.gpu import CASES
from bench.cases.many import waves
from bench.methods import METHODS, problem, results

BUDGET = 540  # seconds
TOLERANCE = {"float64": 1e-5, "float32": 1e-2}
# Rows that take other code paths.
LARGE = {"Exact": 5000, "Iterative": 5000, "StateSpace": 20_000, "Vecchia": 20_000}


def method_errors(name, rows=300):
    """For each dtype, the largest error over the size of the quantity."""

    def on(device, dtype):
        with jax.default_device(device):  # The CPU then also takes its own algorithms.
            return jax.jit(results)(*problem(name, dtype, rows))

    expected, errors = on(jax.devices("cpu")[0], "float64"), {}
    for dtype in TOLERANCE:
        found = on(jax.devices()[0], dtype)
        gaps = (
            np.abs(np.subtract(found[k], v)) / max(np.abs(v).max(), 1) for k, v in expected.items()
        )
        errors[dtype] = np.max([gap.max() for gap in gaps])
    return errors


def batch_error(count):
    """How far a wide batch's evidences are from those of its first and last models on the CPU."""
    x, y = waves(count, 16)
    fits = gpl.fit_many(gpl.GP(gpl.Matern52()), x, y, schedule="lockstep", progress=False)
    with jax.default_device(jax.devices("cpu")[0]):
        ends = [0, 1, count // 2, -1]
        alone = [gpl.fit(gpl.GP(gpl.Matern52()), x[i], y[i]).log_marginal_likelihood for i in ends]
    return np.abs(fits.log_marginal_likelihood[ends] - np.array(alone)).max()


class Tee:
    """Writes to the terminal and to a file at once, so that a run that is cut short leaves both."""

    def __init__(self, file):
        self.streams = sys.stdout, file

    def write(self, text):
        for stream in self.streams:
            stream.write(text)
        self.flush()

    def flush(self):
        for stream in self.streams:
            stream.flush()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse at small sizes, with no GPU")
    parser.add_argument("--output", default="gpu-check.txt", help="the file for the results")
    options = parser.parse_args()
    rehearsal = options.cpu
    if jax.default_backend() == "cpu" and not rehearsal:
        sys.exit("JAX sees no GPU. Install the cuda12 or cuda13 extra, or rehearse with --cpu.")
    with open(options.output, "w") as file, contextlib.redirect_stdout(Tee(file)):
        passed = check(rehearsal)
    sys.exit(0 if passed else "Some results are wrong or missing.")


def check(rehearsal):
    """Correctness comes first, and then the timings for as long as the budget lasts."""
    began = time.monotonic()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    problems = [("Exact", 300)] if rehearsal else [*((n, 300) for n in METHODS), *LARGE.items()]
    passed = True
    with ThreadPoolExecutor(8) as pool:  # Compilation takes most of the time.
        checks = pool.map(lambda each: method_errors(*each), problems)
        for (name, rows), errors in zip(problems, checks, strict=True):
            good = all(errors[dtype] < limit for dtype, limit in TOLERANCE.items())
            found = ", ".join(f"{dtype} {error:.1e}" for dtype, error in errors.items())
            print(f"{name:<16}n={rows:<8}{found}  {'ok' if good else 'WRONG'}", flush=True)
            passed &= good
    error = batch_error(8 if rehearsal else 40_000)
    print(f"{'fit_many':<26}float64 {error:.1e}  {'ok' if error < 1e-3 else 'WRONG'}")
    passed &= error < 1e-3

    for case in (case for case in CASES if ("rehearsal" in case.name) == rehearsal):
        share = (BUDGET - (time.monotonic() - began)) / len(case.libraries)
        if share < 10:
            print(f"\n{case.name}: out of time; run `python -m bench '{case.name}'`")
        else:
            passed &= report(case, parse(["--seconds", "0.5", "--timeout", f"{share:.0f}"]))
    return passed


if __name__ == "__main__":
    main()
