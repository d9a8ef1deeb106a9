"""Rounding excuses a failed line search only if it can explain the gain that was missed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gpjax_lite as gpl


class WrongSlope(gpl.AbstractKernel):
    lengthscale: float

    def evaluate(self, x1, x2):
        lengthscale = 2 * jax.lax.stop_gradient(self.lengthscale) - self.lengthscale
        r = 3**0.5 * jnp.abs(x1 - x2).sum() / lengthscale
        return (1 + r) * jnp.exp(-r)


@pytest.mark.parametrize(("dtype", "noise"), [("float32", 4e-4), ("float64", 0.0)])
def test_a_wrong_gradient_stalls_however_little_noise_there_is(dtype, noise, rng):
    x = np.linspace(0, 6, 120, dtype=dtype)
    y = np.sin(2 * x) + rng.normal(0, 0.02, 120).astype(dtype)
    gp = gpl.GP(WrongSlope(30.0), gpl.ZeroMean(), gpl.Gaussian(gpl.fixed(noise)))
    with pytest.warns(gpl.ConvergenceWarning, match="stalled"):
        assert gpl.fit(gp, x, y, restarts=0).status == gpl.Status.STALLED
