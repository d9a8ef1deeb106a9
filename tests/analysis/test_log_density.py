"""The log density that a sampler is given."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize, stats
from sine_problem import X, Y, evidence, values, with_priors_and_bounds

import gpjax_lite as gpl
from gpjax_lite.analysis.log_density import log_density


def test_log_density_adds_priors_and_the_jacobian(rng):
    declared = with_priors_and_bounds()
    function, start, rebuild = log_density(declared, X, Y)
    np.testing.assert_allclose(values(rebuild(start)), values(declared))
    flat, unflatten = ravel_pytree(start)
    for z in flat + rng.normal(size=(3, 4)):
        at = values(rebuild(unflatten(z)))
        slopes = (
            values(rebuild(unflatten(z + 1e-6))) - values(rebuild(unflatten(z - 1e-6)))
        ) / 2e-6
        prior = stats.lognorm.logpdf(at[0], 1, scale=np.exp(0.3))
        expected = evidence(*at) + prior + np.log(np.abs(slopes)).sum()
        np.testing.assert_allclose(function(unflatten(z)), expected, rtol=1e-8)
    gradient = ravel_pytree(jax.jit(jax.grad(function))(start))[0]
    numeric = optimize.approx_fprime(flat, lambda z: float(function(unflatten(z))), 1e-6)
    np.testing.assert_allclose(gradient, numeric, rtol=1e-3, atol=1e-3)
    np.testing.assert_allclose(values(jax.jit(rebuild)(start)), values(declared))
    assert function(start | {"kernel.lengthscale": jnp.nan * start["mean.value"]}) == -np.inf
    with pytest.raises(ValueError, match="like the start"):
        function({"kernel.lengthscale": 0.0})


def test_log_density_without_priors_does_not_run_away():
    given = gpl.init(gpl.GP(gpl.Matern32()), X, Y)  # Only left-out values have default priors.
    function, start, rebuild = log_density(given, X, Y)
    assert 0.3 < rebuild(start).kernel.lengthscale < 30

    def along_the_spline_limit(distance):
        steps = {"kernel.lengthscale": distance, "kernel.variance": 3 * distance}
        return function({name: z + steps.get(name, 0.0) for name, z in start.items()})

    assert along_the_spline_limit(5.0) < along_the_spline_limit(0.0) - 50
