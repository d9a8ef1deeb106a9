"""What a posterior does beyond predicting, with every method where it must agree with Exact."""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gpjax_lite as gpl
from gpjax_lite import metrics
from gpjax_lite.inference.inducing.collapsed import FITC, SGPR
from gpjax_lite.inference.inducing.svgp import SVGP
from gpjax_lite.inference.kronecker.method import Kronecker
from gpjax_lite.inference.matrix_free.iterative import Iterative
from gpjax_lite.inference.matrix_free.kiss import KISS
from gpjax_lite.inference.random_features import RandomFeatures
from gpjax_lite.inference.state_space.method import StateSpace

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
X, NEW = RNG.uniform(0, 4, 12), np.linspace(0.3, 3.7, 5)
Y = np.where(np.arange(12) == 3, np.nan, 10 + np.sin(2 * X))
GP = gpl.GP(gpl.Matern52(1.0) + gpl.Matern52(3.0), gpl.ConstantMean(9.0), gpl.Gaussian(0.05))

READINGS = {
    "loo": lambda p: p.loo(),
    "weights": lambda p: p.weights,
    "smoother": lambda p: p.smoother_weights(NEW),
    "freedom": lambda p: p.degrees_of_freedom,
    "terms": lambda p: p.terms(NEW),
    "gradient": lambda p: p.predict_gradient(NEW),
}
METHODS = {  # each with its tolerance
    "SGPR": (SGPR(X), 1e-6),
    "RandomFeatures": (RandomFeatures(1024), 2e-2),
    "StateSpace": (StateSpace(), 1e-7),
    "Kronecker": (Kronecker(), 1e-7),
    "Iterative": (Iterative(), 1e-5),
    "FITC": (FITC(X), 1e-6),
    "KISS": (KISS(200), 2e-2),
}


def cases(*quick):
    return [n if n in quick else pytest.param(n, marks=pytest.mark.slow) for n in METHODS]


def model(name):
    return dataclasses.replace(GP, inference=METHODS[name][0])


def assert_moments(posterior, count=4000):
    draws, exact = posterior.sample_functions(KEY, count)(NEW), posterior.predict_f(NEW)
    scaled = np.asarray((draws - exact.mean) / exact.std)
    assert_allclose([scaled.mean(0), scaled.std(0) - 1], 0, atol=5 / count**0.5)


@pytest.mark.parametrize("name", cases("SGPR"))
def test_readings_agree_with_exact(name):
    posterior, exact = model(name).condition(X, Y), GP.condition(X, Y)
    for reading, read in READINGS.items():
        if name == "KISS" and reading in ("loo", "freedom"):
            with pytest.raises(ValueError, match=r"KISS cannot give .* Use inference=Exact\(\)"):
                read(posterior)
            continue
        for found, expected in zip(
            *map(jax.tree.leaves, map(read, (posterior, exact))), strict=True
        ):
            assert_allclose(found, expected, atol=METHODS[name][1], err_msg=reading)


@pytest.mark.parametrize("name", cases("SGPR"))
def test_function_draws_have_the_posterior_moments(name):
    assert_moments(model(name).condition(X, Y))


@pytest.mark.parametrize("name", cases("SGPR"))
def test_update_conditions_on_all_the_rows(name):
    gp = model(name)
    updated = gp.condition(X[:9], Y[:9]).update(X[9:], Y[9:])
    assert_allclose(updated.log_marginal_likelihood, gp.condition(X, Y).log_marginal_likelihood)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_draws_through_crowded_inducing_points(dtype):
    gp = gpl.GP(gpl.RBF(), gpl.ConstantMean(10.0), gpl.Gaussian(0.01), SGPR(np.linspace(0, 4, 50)))
    assert_moments(gp.condition(X.astype(dtype), Y.astype(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("method", [gpl.Laplace(), SVGP(X[:6])], ids=["Laplace", "SVGP"])
def test_a_classifier(method):
    gp = gpl.GP(GP.kernel, likelihood=gpl.Bernoulli(), inference=method)
    posterior = gp.condition(X, np.where(np.isnan(Y), np.nan, Y > 10))
    assert_moments(posterior)
    mean = posterior.predict_f(NEW).mean
    assert_allclose(sum(term.mean for term in posterior.terms(NEW)), mean, atol=1e-10)
    slope = (posterior.predict_f(NEW + 1e-7).mean - mean) / 1e-7
    assert_allclose(posterior.predict_gradient(NEW).mean[:, 0], slope, atol=1e-5)
    with pytest.raises(ValueError, match="cannot give degrees of freedom"):
        _ = posterior.degrees_of_freedom
    with pytest.raises(ValueError, match="y holds 3"):
        posterior.update(1.0, 3)


@pytest.mark.slow
def test_class_scores_are_not_one_function():
    labels = np.arange(12) % 3
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Categorical(3), inference=gpl.Laplace())
    posterior = gp.condition(X, labels)
    with pytest.raises(ValueError, match="sample_functions needs one latent function"):
        posterior.sample_functions(KEY)
    prediction = posterior.predict_y(X)
    expected = np.log(prediction.mean[np.arange(12), labels]).mean()
    assert_allclose(metrics.log_predictive_density(prediction, labels), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="Classes have no order"):
        metrics.rmse(prediction, labels)
