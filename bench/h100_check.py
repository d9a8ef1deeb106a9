"""Compile the library for an H100 without one, and check what the compiler reports.

Nothing is run. Autotuning is off, and the peak memory leaves out cuSOLVER's workspace.
"""

import argparse
import dataclasses
import re
import sys
import time
from typing import NamedTuple
from unittest import mock

import equinox as eqx
import jax
import numpy as np
from jax.experimental import topologies

import gpjax_lite as gpl
from bench.methods import METHODS, problem
from gpjax_lite.fitting import search
from gpjax_lite.fitting.options import read_settings
from gpjax_lite.gp.gp import read_for
from gpjax_lite.gp.prepare import prepare

DTYPES = ("float64", "float32")
SLOWEST_STATE_SPACE = 6  # times the compile time of Exact's gradient
MOST_OPERATIONS = 100  # in a step of an exact fit
MOST_MATRICES = 2.2  # in `condition`. The library's memory check allows for 4.
# On more rows, Vecchia's search calls the host, which cannot be compiled without a card.
MANY_ROWS = {"Exact": 16_384, "Laplace": 16_384, "Vecchia": 300}

# The SXM card with 80 GB, in the fields of XLA's GpuDeviceInfoProto.
_CARD = {
    "name": '"NVIDIA H100 80GB HBM3"',
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "dnn_version": '"9.10.0"',
    "cub_version": '"3.1.2"',
    **{f"registers_per_{unit}_limit": 2**16 for unit in ("core", "block")},
    **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **{f"block_dim_limit_{a}": 2**n - 1 for a, n in zip("xyz", (31, 16, 16), strict=True)},
    **{f"{part}_version": '"13.0.0"' for part in ("driver", "runtime", "compile_time_toolkit")},
}
_TARGET = (
    f"gpu_device_info {{ {' '.join(f'{k}: {v}' for k, v in _CARD.items())} }} "
    'platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 10 }'
)


class Program(NamedTuple):
    seconds: float  # of the processor, to compile it
    peak: int  # bytes
    operations: int  # with each loop's body counted once
    step: int  # those of them that are inside a loop

    def __str__(self):
        return f"{self.seconds:5.1f} s {self.peak / 1e6:9.1f} MB {self.operations:5} operations"


def count_operations(text):
    """The kernels, library calls and copies in a compiled program, and those within loops."""
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%(\S+) \([^\n]*\{\n(.*?)^\}", text))

    def count(name, in_loops):
        total = 0
        for line in bodies[name].splitlines():
            kind = re.search(r"[\])}] ([a-z-]+)\(", line)[1]
            total += not in_loops and kind in ("fusion", "custom-call", "copy", "sort")
            if kind in ("while", "conditional", "call"):
                inner = [n for n in re.findall(r"%([\w.-]+)", line)[1:] if n in bodies]
                total += sum(count(n, in_loops and kind != "while") for n in inner)
        return total

    entry = re.search(r"(?m)^ENTRY %(\S+)", text)[1]
    return count(entry, False), count(entry, True)


def compiled(function, *arguments):
    card = topologies.get_topology_desc(platform="cuda", target_config=_TARGET, topology="1x1x1")
    place = jax.NamedSharding(jax.sharding.Mesh(np.array(card.devices), "card"), jax.P())
    is_array = lambda v: eqx.is_array(v) or isinstance(v, jax.ShapeDtypeStruct)  # noqa: E731
    arrays, rest = eqx.partition(arguments, is_array)
    shapes = jax.tree.map(lambda v: jax.ShapeDtypeStruct(v.shape, v.dtype, sharding=place), arrays)
    jitted = jax.jit(lambda own: eqx.filter(function(*eqx.combine(own, rest)), eqx.is_array))
    with jax.default_matmul_precision("highest"):
        lowered = jitted.lower(shapes)
    began = time.process_time()
    program = lowered.compile({"xla_gpu_autotune_level": 0})
    seconds, plan = time.process_time() - began, program.memory_analysis()
    peak = plan.argument_size_in_bytes + plan.output_size_in_bytes + plan.temp_size_in_bytes
    return Program(seconds, peak, *count_operations(program.as_text()))


def gradient(name, dtype, rows=300):
    return compiled(eqx.filter_grad(gpl.GP.log_marginal_likelihood), *problem(name, dtype, rows))


def search_loop(name, dtype, rows=300, datasets=None):
    """The loop of a default `fit`, or that of `fit_many` for so many datasets side by side."""
    gp, x, y = problem(name, dtype, rows)
    gp = dataclasses.replace(gp, kernel=type(gp.kernel)(), likelihood=type(gp.likelihood)())
    data = read_for(gp, x, y, None)
    model = prepare(gp, data)
    settings = read_settings(model, len(y), None, 1000, None, "posterior", None, not datasets)
    begun = eqx.filter_eval_shape(search.begin, model, data, None, settings)

    def advance(*begun):
        return search.advance(*begun, search.UNLIMITED, settings)

    if datasets is None:
        return compiled(advance, *begun)
    shapes, rest = eqx.partition(begun, lambda v: isinstance(v, jax.ShapeDtypeStruct))
    shapes = jax.tree.map(lambda v: jax.ShapeDtypeStruct((datasets, *v.shape), v.dtype), shapes)
    return compiled(eqx.filter_vmap(advance), *eqx.combine(shapes, rest))


def memory_check_holds(name, dtype):
    """`condition`'s peak on many rows, and whether a device with less memory is refused.

    A peak under a GiB always passes, since the check counts only what can be large.
    """
    arguments = problem(name, dtype, MANY_ROWS.get(name, 10**6))
    peak = compiled(gpl.GP.condition, *arguments).peak
    jax.clear_caches()
    with mock.patch("gpjax_lite.runtime.memory.memory_limit", lambda kind: peak - 1):
        try:
            eqx.filter_eval_shape(gpl.GP.condition, *arguments)
        except MemoryError:
            return peak, True
    return peak, peak < 2**30


def check_method(name, dtype):
    print(f"{name} {dtype}\n  gradient {gradient(name, dtype)}", flush=True)
    print(f"  fit      {search_loop(name, dtype)}", flush=True)
    print(f"  fit_many {search_loop(name, dtype, datasets=64)}", flush=True)
    peak, holds = memory_check_holds(name, dtype)
    verdict = "" if holds else ", ABOVE the memory check"
    print(f"  condition on many rows {peak / 1e6:.1f} MB{verdict}", flush=True)
    return holds


def targets(dtype):
    """Each target's name, the figure found, and its limit."""
    exact = gradient("Exact", dtype).seconds
    for rows in (1000, 10**6):
        ratio = gradient("StateSpace", dtype, rows).seconds / exact
        yield f"compile time of StateSpace over Exact, n={rows:,}", ratio, SLOWEST_STATE_SPACE
    yield "operations in a step of fit", search_loop("Exact", dtype, 200).step, MOST_OPERATIONS
    batch = search_loop("Exact", dtype, 32, datasets=4096)
    yield "operations in a step of fit_many", batch.step, None
    rows = 32_768
    peak = compiled(gpl.GP.condition, *problem("Exact", dtype, rows)).peak
    yield "matrices in condition", peak / rows**2 / np.dtype(dtype).itemsize, MOST_MATRICES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["targets", *METHODS], help="what to compile")
    jax.config.update("jax_enable_compilation_cache", False)
    passed = True
    for name, dtype in ((name, dtype) for name in parser.parse_args().names for dtype in DTYPES):
        if name != "targets":
            passed &= check_method(name, dtype)
            continue
        for target, found, limit in targets(dtype):
            verdict = "" if limit is None else f" {'meets' if found <= limit else 'MISSES'} {limit}"
            print(f"{dtype} {target}: {found:.3g}{verdict}", flush=True)
            passed &= limit is None or found <= limit
    sys.exit(0 if passed else "A target is missed.")


if __name__ == "__main__":
    # The library chooses its algorithms by the default backend, and its memory limit by the host.
    with (
        mock.patch("jax.default_backend", lambda: "gpu"),
        mock.patch("gpjax_lite.runtime.memory.host_memory", lambda: _CARD["device_memory_size"]),
    ):
        main()
