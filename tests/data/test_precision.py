"""No cast loses the signal, and float32 does not claim more than it knows."""

import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import conditional, rbf

import gpjax_lite as gpl

N = np.arange(24)
Y = np.sin(N / 3)
EPOCH = 1_700_000_000 + 200 * N
DATES = pd.date_range("2024-01-01", periods=24, freq="200s")
BETWEEN = conditional(rbf(N, N, 3) + 0.01 * np.eye(24), rbf(N, N + 0.5, 3), 0, Y)[0]


def model(lengthscale):
    return gpl.fixed(gpl.GP(gpl.RBF(lengthscale), gpl.ZeroMean(), gpl.Gaussian(0.01)))


def test_large_integers_are_not_rounded_to_float32():
    def mean(x, y):
        return model(600.0).condition(x, y).predict_f(x + 100).mean

    for function in mean, jax.jit(mean):
        assert_allclose(function(EPOCH, Y.astype("f4")), BETWEEN, atol=1e-6)
    counts = 10**10 + N % 5
    assert np.array_equal(model(3.0).condition(N.astype("f4"), counts).data.y, counts)
    assert model(3.0).condition(N, Y.astype("f4")).data.x.dtype == np.float32


@pytest.mark.parametrize(
    ("x", "step"), [(EPOCH, 100), (1.0 * EPOCH, 100.0), (DATES, pd.Timedelta("100s"))]
)
def test_32_bit_mode_keeps_the_spacing_of_timestamps(x, step, path):
    with jax.enable_x64(False):
        gp = model(6 * step)
        posterior = gp.condition(x[:20], Y[:20]).update(x[20:], Y[20:])
        gpl.save(path, posterior)
        fits = gpl.fit_many(gp, gpl.Datasets.from_groups(0 * N, x, Y), progress=False)
        for source in posterior, gpl.load(path), fits, fits[0]:
            assert_allclose(source.predict_f(x + step).mean.ravel(), BETWEEN, atol=1e-4)
        with pytest.raises(ValueError, match="Subtract an offset"):
            gp.condition(x[:1], Y[:1]).update(x[1:], Y[1:])
        with pytest.raises(ValueError, match="Subtract an offset"):
            dataclasses.replace(gp, mean=gpl.LinearMean()).condition(x, Y)


def test_what_no_dtype_can_hold_is_refused():
    with jax.enable_x64(False), pytest.raises(ValueError, match="y varies by 4 around"):
        model(3.0).condition(N, 10**9 + N % 5)
    with jax.enable_x64(False):
        assert np.isnan(jax.jit(gpl.GP.log_marginal_likelihood)(model(600.0), EPOCH, Y))
    nanoseconds = np.datetime64("2024-01-01", "ns") + N * np.timedelta64(100, "ns")
    for x in nanoseconds, nanoseconds.astype(int):
        with pytest.raises(ValueError, match="too close, for their size"):
            model(3.0).condition(x, Y)


METHODS = gpl.Exact(), gpl.Kronecker(), gpl.Iterative(), gpl.SGPR(30)


@pytest.mark.parametrize("method", METHODS, ids=lambda method: type(method).__name__)
def test_float32_bands_hold_the_function_on_clean_data(method, rng, optimised):
    x, new = rng.uniform(0, 10, 600).astype("f4"), np.linspace(0.5, 9.5, 50)
    y = (np.sin(x) + 0.003 * rng.normal(size=600)).astype("f4")
    gp = gpl.GP(gpl.RBF(2.0, 0.6), gpl.ZeroMean(), gpl.Gaussian(9e-6), method)
    latent = gp.condition(x, y).predict_f(new)
    assert np.mean(np.abs(latent.mean - np.sin(new)) < 2 * latent.std) > 0.9
    assert latent.std.min() > 1e-4 and latent.std.max() < 3e-3


def test_a_batch_works_in_the_precision_of_its_caller():
    previous = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", False)
    try:
        with jax.enable_x64(True):
            gp = model(600.0)
            fits = gpl.fit_many(gp, [1.0 * EPOCH] * 2, [Y, Y], progress=False)
            assert_allclose(fits.predict_f(EPOCH + 100).mean, [BETWEEN] * 2, atol=1e-9)
    finally:
        jax.config.update("jax_enable_x64", previous)
