"""What can be known about the GPU without one: the programs that it would be given."""

import re

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl

slow = pytest.mark.slow
METHODS = {
    "Exact": gpl.Exact(),
    "StateSpace": gpl.StateSpace(parallel=True),
    "Kronecker": gpl.Kronecker(shape=(20, 15)),
    "Iterative": gpl.Iterative(),
    "SGPR": gpl.SGPR(np.linspace(0, 6, 12)),
    "FITC": gpl.FITC(np.linspace(0, 6, 12)),
    "SVGP": gpl.SVGP(np.linspace(0, 6, 12)),
    "RandomFeatures": gpl.RandomFeatures(64),
    "KISS": gpl.KISS(64),
    "Laplace": gpl.Laplace(),
}


def problem(name, dtype):
    """A model and 300 rows, which are enough to tell arrays of data from those of parameters."""
    x, kernel = np.linspace(0, 6, 300)[:, None], gpl.Matern52(1.2, 0.9)
    if name == "Kronecker":
        x, kernel = np.indices((20, 15)).reshape(2, -1).T * 0.3, gpl.RBF(1.2, 0.9)
    y = np.sin(x.sum(1)) + np.random.default_rng(0).normal(0, 0.3, 300)
    likelihood, y = (gpl.Bernoulli(), y > 0) if name == "Laplace" else (gpl.Gaussian(0.1), y)
    gp = gpl.GP(kernel, likelihood=likelihood, inference=METHODS[name])
    return gp, x.astype(dtype), y.astype(dtype)


def results(gp, x, y):
    evidence, gradient = jax.value_and_grad(gpl.GP.log_marginal_likelihood)(gp, x, y)
    band = gp.condition(x, y).predict_y(x[::30] + 0.1)
    return evidence, gradient.kernel.lengthscale, band.mean, band.variance


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def assert_suits_a_gpu(function, *arguments):
    text = for_cuda(function, *arguments)
    assert "callback" not in text
    for line in re.findall(r".*stablehlo\.(?:dot_general|convolution).*f32>.*", text):
        assert "HIGHEST" in line, line
    for shape in re.findall(r"tensor<((?:\d+x){2,})f64>", text):
        # The optimiser keeps a few vectors of parameters in float64.
        assert np.prod([int(size) for size in shape[:-1].split("x")]) < 2000, shape


@pytest.mark.parametrize(
    "name", [n if n == "Exact" else pytest.param(n, marks=slow) for n in METHODS]
)
def test_cuda_programs_have_no_callback_tf32_or_float64_matrix(name, use_thresholds):
    use_thresholds("accelerator")
    gp, x, y = problem(name, np.float32)
    assert_suits_a_gpu(results, gp, x, y)
    assert_suits_a_gpu(lambda *arguments: gpl.fit(*arguments, max_steps=20).model, gp, x, y)


@slow
def test_the_tiled_cuda_program_of_a_large_matrix(use_thresholds):
    use_thresholds("accelerator")
    gp, x = problem("Exact", np.float32)[0], np.zeros((9000, 20), np.float32)
    text = for_cuda(jax.grad(gpl.GP.log_marginal_likelihood), gp, x, x[:, 0])
    assert "9000x9000" not in text and not re.search(r"\d+x\d+xf64", text)
    assert all("HIGHEST" in line for line in re.findall(r".*dot_general.*", text))


@slow
@pytest.mark.parametrize("name", METHODS)
def test_float32_on_an_accelerator_is_close_to_float64_on_a_cpu(name, use_thresholds):
    expected = jax.jit(results)(*problem(name, np.float64))
    use_thresholds("accelerator")
    for found, value in zip(jax.jit(results)(*problem(name, np.float32)), expected, strict=True):
        assert_allclose(found, value, rtol=0, atol=1e-2 * max(np.abs(value).max(), 1))
