"""Kernels of warped inputs."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import multivariate_normal

import gpjax_lite as gpl

GRID = np.linspace(0, 3, 12)


class Step(eqx.Module):
    sharpness: jax.Array
    place: jax.Array

    def __call__(self, x):
        return jnp.tanh(self.sharpness * (x - self.place))


def test_warped_is_the_kernel_of_the_warped_inputs(rng):
    network = eqx.nn.MLP(3, 2, 4, 1, key=jax.random.key(0))
    kernel = gpl.Warped(gpl.RBF([0.5, 0.1], 2.0) + gpl.White(0.3), network)
    x, y = rng.normal(size=(8, 3)), rng.normal(size=8)
    features = np.asarray(jax.vmap(network)(x)) / [0.5, 0.1]
    expected = 2 * np.exp(-cdist(features, features, "sqeuclidean") / 2) + 0.3 * np.eye(8)
    np.testing.assert_allclose(kernel(x), expected, rtol=1e-12)
    np.testing.assert_allclose(kernel.diag(x), 2.3)
    assert kernel(x.astype("f4")).dtype == np.float32
    evidence = multivariate_normal(cov=expected + np.eye(8)).logpdf(y)
    np.testing.assert_allclose(gpl.GP(kernel).log_marginal_likelihood(x, y), evidence)


@pytest.mark.slow
def test_a_warp_trains_and_restarts_keep_its_weights(rng):
    x = np.linspace(-1, 1, 60)
    y = 50 * np.tanh(15 * (x - 0.2)) + 0.5 * rng.normal(size=60)
    gp = gpl.GP(gpl.Warped(gpl.RBF(5.0), Step(jnp.array(3.0), jnp.array(0.0))))
    warp = gpl.fit(gp, x, y).model.kernel.warp
    assert warp.sharpness > 6
    np.testing.assert_allclose(warp.place, 0.2, atol=0.01)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpjax_lite.ConvergenceWarning")
def test_every_start_has_the_given_network(rng):
    network = eqx.nn.MLP(1, 2, 8, 1, jnp.tanh, key=jax.random.key(0))
    x = np.linspace(-1, 1, 60)
    y = np.sign(x) + 0.05 * rng.normal(size=60)
    gp = gpl.GP(gpl.Warped(gpl.RBF(), network))
    untrained = gpl.fit(gp, x, y, max_steps=0, restarts=3, key=jax.random.key(1))
    assert eqx.tree_equal(untrained.model.kernel.warp, network)
    trained, plain = gpl.fit(gp, x, y, max_steps=100), gpl.fit(gpl.GP(gpl.RBF()), x, y)
    assert trained.log_marginal_likelihood > plain.log_marginal_likelihood + 30


@pytest.mark.slow
def test_a_plain_warp_fits_as_the_warped_data_do(rng):
    x = np.exp(rng.uniform(0, 14, 60))
    y = np.sin(np.log(x)) + 0.1 * rng.normal(size=60)
    warped = gpl.fit(gpl.GP(gpl.Warped(gpl.RBF(), jnp.log)), x, y)
    plain = gpl.fit(gpl.GP(gpl.RBF()), np.log(x), y)
    np.testing.assert_allclose(warped.log_marginal_likelihood, plain.log_marginal_likelihood)


def test_warped_checks_its_inputs():
    with pytest.raises(ValueError, match=r"warp is not finite at \[0.\], in row 0"):
        gpl.Warped(gpl.RBF(), jnp.log)(GRID)
    with pytest.raises(ValueError, match="Brownian starts at time 0"):
        gpl.Warped(gpl.Brownian(), jnp.negative)(GRID)
    with pytest.raises(TypeError, match=r"Warped\(RBF\(\), warp\)"):
        gpl.Warped(jnp.log, gpl.RBF())
