"""What a benchmark is, and how one library's part of it is timed in a process of its own."""

import dataclasses
import importlib
import importlib.util
import json
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

OURS = "gpjax_lite"
_FEW = 2  # seconds: shorter warm calls run three times at least, as a second call may compile
_LONG = 20  # seconds: such a first call, with nothing to compile, stands for the warm one too


@dataclasses.dataclass
class Case:
    """One row of the results.

    Each entry of `libraries` imports its library, takes `arguments`, prepares untimed work, and
    returns the function to time. That function waits for its result and returns a dictionary of
    numbers, or a function that finds them untimed. Those named in `agree` must match ours within
    `tolerance`; all are printed.
    A name such as "gpytorch batched" needs the module named by its first word.
    """

    name: str
    libraries: dict[str, Callable]
    arguments: dict = dataclasses.field(default_factory=dict)
    agree: tuple[str, ...] = ()
    tolerance: float = 1e-6
    required: float | None = 1.0  # the least ratio of the fastest peer's time to ours
    cold: bool = False  # whether the ratio is of first calls, compilation included
    rivals: tuple[str, ...] | None = None  # the peers that the ratio is against; None for all
    rough: tuple[str, ...] = ()  # peers that may disagree, and then do not count for the ratio


class Absent(Exception):
    """A data set that the case needs is not at hand."""


def load_table(name, dtype=float):
    """The entries of `name`.csv or .csv.gz in the folder that GPJAX_LITE_DATA names."""
    folder = os.environ.get("GPJAX_LITE_DATA", "")
    for path in Path(folder).glob(f"{name}.csv*") if folder else ():
        return np.loadtxt(path, dtype, delimiter=",", skiprows=1, ndmin=2)
    raise Absent(f"no {name}.csv in GPJAX_LITE_DATA")


def regression(n, d, seed=0):
    """A smooth function of standard normal inputs, with noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, d))
    return x, np.sin(x @ np.linspace(1, 0.2, d)) + 0.3 * rng.normal(size=n)


def finder(names):
    """Given a module's names, `libraries(job, *peers)` finds `job_ours` and each `job_peer`."""

    def libraries(job, *peers):
        return {OURS: names[f"{job}_ours"]} | {peer: names[f"{job}_{peer}"] for peer in peers}

    return libraries


def cases():
    """Every case by name, from the `CASES` of each module in cases/."""
    paths = sorted(Path(__file__).with_name("cases").glob("[!_]*.py"))
    modules = (importlib.import_module(f"bench.cases.{path.stem}") for path in paths)
    return {case.name: case for module in modules for case in module.CASES}


def _peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def measure(case, library, seconds):
    """Time the first call, then repeat for about `seconds` and take the median."""
    if importlib.util.find_spec(library.split()[0]) is None:
        return {"absent": "not installed"}
    try:
        work = case.libraries[library](**case.arguments)
    except Absent as reason:
        return {"absent": str(reason)}
    before, times = _peak_megabytes(), []
    while len(times) < 2 or sum(times[1:]) < (seconds if len(times) > 3 else max(seconds, _FEW)):
        began = time.perf_counter()
        answer = work()
        times.append(time.perf_counter() - began)
        if case.cold or (times[0] > _LONG and "jax" not in sys.modules):
            break
    memory, answer = _peak_megabytes() - before, answer() if callable(answer) else answer
    return {
        "cold": times[0],
        "warm": None if case.cold else statistics.median(times[1:] or times),
        "memory": memory,
        "answer": {name: float(value) for name, value in answer.items()},
    }


if __name__ == "__main__":
    from bench import harness  # The cases' classes belong to the imported module.

    name, library, seconds = sys.argv[1:]
    print(json.dumps(harness.measure(harness.cases()[name], library, float(seconds))))
