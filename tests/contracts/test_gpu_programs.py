"""What can be known about the GPU without one: its programs, and the script that checks it."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import gpjax_lite as gpl
from bench.gpu_check import TOLERANCE, method_errors
from bench.methods import METHODS, problem, results

slow = pytest.mark.slow


def assert_suits_a_gpu(function, *arguments):
    text = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    for line in re.findall(r".*stablehlo\.(?:dot_general|convolution).*f32>.*", text):
        assert "HIGHEST" in line, line
    for shape in re.findall(r"tensor<((?:\d+x){2,})f64>", text):
        # The optimiser keeps a few vectors of parameters in float64; data have 300 rows.
        assert np.prod([int(size) for size in shape[:-1].split("x")]) < 2000, shape


@pytest.fixture
def gpu_choices(monkeypatch):
    """Make the package choose the block sizes and algorithms that it would on a GPU."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    "name", [n if n == "Exact" else pytest.param(n, marks=slow) for n in METHODS]
)
def test_cuda_programs_have_no_callback_tf32_or_float64_matrix(name, gpu_choices):
    gp, x, y = problem(name, np.float32)
    assert_suits_a_gpu(results, gp, x, y)
    assert_suits_a_gpu(lambda *arguments: gpl.fit(*arguments, max_steps=20).model, gp, x, y)


@slow
def test_the_tiled_cuda_program_of_a_large_matrix(gpu_choices):
    gp, x = problem("Exact", np.float32)[0], np.zeros((9000, 20), np.float32)
    text = jax.jit(jax.grad(gpl.GP.log_marginal_likelihood)).trace(gp, x, x[:, 0])
    text = text.lower(lowering_platforms=("cuda",)).as_text()
    assert "9000x9000" not in text and not re.search(r"\d+x\d+xf64", text)
    assert all("HIGHEST" in line for line in re.findall(r".*dot_general.*", text))


@slow
@pytest.mark.parametrize("name", METHODS)
def test_float32_is_close_to_float64(name):
    assert method_errors(name)["float32"] < TOLERANCE["float32"]


def gpu_check(*options):
    command = [sys.executable, "-m", "bench.gpu_check", *options]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


def test_the_check_fails_without_a_gpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    done = gpu_check()
    assert done.returncode == 1 and "no GPU" in done.stderr


@slow
def test_the_check_rehearses_on_a_cpu():
    done = gpu_check("--cpu")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(" ok") == 2 and done.stdout.count("=>") == 2, done.stdout
