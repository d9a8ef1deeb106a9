"""Time gpjax_lite beside its peers: `python -m bench [pattern ...]`."""

import argparse
import fnmatch
import json
import math
import os
import subprocess
import sys

import jax
import psutil

from bench.harness import OURS, cases


def run(case, library, options):
    ours = library.split()[0] in (OURS, "jax")
    python = options.statsforecast if library == "statsforecast" else options.peers
    python = sys.executable if ours else python
    command = [python, "-m", "bench.harness", case.name, library, str(options.seconds)]
    environment = os.environ | {"JAX_ENABLE_X64": "1", "JAX_TRACEBACK_FILTERING": "off"}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = str(options.cached)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen(command, text=True, env=environment, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=options.timeout)
        except subprocess.TimeoutExpired:
            for each in (*process.children(recursive=True), process):
                each.kill()  # A worker left running would slow the next timing.
            return {"absent": f"took over {options.timeout} s"}
    if process.returncode:
        return {"crashed": (errors.strip().splitlines() or ["killed"])[-1]}
    return json.loads(output.splitlines()[-1])


def duration(seconds):
    if seconds is None:
        return "-"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def report(case, options):
    """Print a case's times. Returns whether ours ran, and no peer crashed or disagreed."""
    print(f"\n{case.name}", flush=True)
    times, expected, sound = {}, {}, True
    for library in (name for name in case.libraries if fnmatch.fnmatch(name, options.library)):
        result = run(case, library, options)
        if "absent" in result:
            print(f"  {library:<22} absent ({result['absent']})", flush=True)
            continue
        if "crashed" in result:
            print(f"  {library:<22} CRASHED ({result['crashed']})", flush=True)
            sound = False
            continue
        answer = result["answer"]
        expected = answer if library == OURS else expected
        close = {"rel_tol": case.tolerance, "abs_tol": case.tolerance}
        agrees = all(
            math.isclose(answer[k], expected.get(k, answer[k]), **close) for k in case.agree
        )
        sound &= agrees or library in case.rough
        if agrees:
            times[library] = result["cold" if case.cold else "warm"]
        cold, warm = duration(result["cold"]), duration(result["warm"])
        print(
            f"  {library:<22} cold {cold:>9}  warm {warm:>9}  +{result['memory']:>5.0f} MB  "
            + ", ".join(f"{name} {value:.6g}" for name, value in answer.items())
            + ("" if agrees else "  DISAGREES"),
            flush=True,
        )
    rivals = [name for name in case.rivals or times if name in times and not name.startswith(OURS)]
    if OURS in times and rivals:
        fastest = min(rivals, key=times.get)
        ratio = times[fastest] / times[OURS]
        verdict = case.required and ("meets" if ratio >= case.required else "MISSES")
        print(f"  => {ratio:.2f}× {fastest}" + (f", {verdict} {case.required}×" if verdict else ""))
    return sound and OURS in times


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="starts of case names")
    parser.add_argument("--peers", default=sys.executable, help="the Python that has the peers")
    parser.add_argument("--statsforecast", default=sys.executable, help="the Python that has it")
    parser.add_argument("--library", default="*", help="time only the libraries that match")
    parser.add_argument("--seconds", type=float, default=2, help="how long to repeat warm calls")
    parser.add_argument("--cached", action="store_true", help="load compiled programs from disk")
    parser.add_argument("--timeout", type=float, default=900, help="for each library")
    return parser.parse_args(arguments)


def main():
    options = parse()
    print(f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}")
    sound = True
    for name, case in cases().items():
        possible = jax.default_backend() != "cpu" or not name.startswith("gpu")
        if possible and any(fnmatch.fnmatch(name, f"{pattern}*") for pattern in options.patterns):
            sound &= report(case, options)
    sys.exit(0 if sound else "Some results are missing or disagree.")


if __name__ == "__main__":
    main()
