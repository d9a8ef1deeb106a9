import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import gpjax_lite as gpl
from gpjax_lite import metrics
from gpjax_lite.inference.random_features import RandomFeatures

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(30, 2)), RNG.normal(size=(5, 2))
Y = np.where(np.arange(30) == 0, np.nan, 10 + np.sin(X.sum(1)) + 0.2 * RNG.normal(size=30))
STD = RNG.uniform(0, 0.3, 30)
EXACT = gpl.GP(
    gpl.RBF([1.0, 2.0], 1.5) + gpl.White(0.01), gpl.ConstantMean(9.0), gpl.Gaussian(0.05)
)


def model(count, **options):
    return dataclasses.replace(EXACT, inference=RandomFeatures(count, **options))


@pytest.fixture(scope="module")
def posterior():
    return model(16).condition(X, Y, STD)


def test_it_is_the_gp_of_its_features(posterior):
    phi = np.asarray(
        jax.jit(lambda p: p.state.features(EXACT.kernel, np.r_[X[1:], NEW]))(posterior)
    )
    k, cross = phi[:29] @ phi[:29].T + np.diag(0.06 + STD[1:] ** 2), phi[29:] @ phi[:29].T
    assert phi.shape == (34, 16)
    evidence = stats.multivariate_normal.logpdf(Y[1:] - 9, cov=k)
    assert_allclose(posterior.log_marginal_likelihood, evidence)
    found = posterior.predict_f(NEW, full_cov=True)
    assert_allclose(found.mean, 9 + cross @ np.linalg.solve(k, Y[1:] - 9))
    assert_allclose(found.covariance, phi[29:] @ phi[29:].T - cross @ np.linalg.solve(k, cross.T))


def test_the_key_alone_decides_the_features(posterior):
    same, other = (model(16, key=jax.random.key(1)).condition(X, Y, STD) for _ in range(2))
    assert same.log_marginal_likelihood == other.log_marginal_likelihood
    assert same.log_marginal_likelihood != posterior.log_marginal_likelihood


@pytest.mark.parametrize(
    ("kernel", "tolerance"),
    [
        (gpl.RBF([1.0, 2.0]), 1e-3),
        pytest.param(gpl.Matern52(0.7).on(0), 0.01, marks=pytest.mark.slow),
    ],
)
def test_many_features_give_the_exact_evidence_and_gradient(kernel, tolerance):
    y = 10 + np.sin(X[:, 0]) + STD
    evaluate = jax.jit(jax.value_and_grad(lambda gp: gp.log_marginal_likelihood(X, y)))
    found, expected = (
        evaluate(dataclasses.replace(gp, kernel=kernel)) for gp in (model(1024), EXACT)
    )
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert_allclose(a, b, rtol=tolerance)


@pytest.mark.slow
def test_noise_free_data_are_interpolated():
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Gaussian(0.0), inference=RandomFeatures(64))
    x = np.linspace(0, 5, 12)
    posterior = gp.condition(x, np.sin(x))
    assert posterior.jitter > 0
    assert_allclose(posterior.predict_f(x).mean, np.sin(x), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "dtype"), [(gpl.RBF(), "f4"), (gpl.Matern32(), "f8")])
def test_a_fit_in_raw_units_over_several_blocks(kernel, dtype):
    x = np.random.default_rng(1).uniform(0, 100, 12_000)
    y = 5e3 + 100 * np.sin(x / 8) + 10 * np.random.default_rng(2).normal(size=len(x))
    x, y = (x + 5e3).astype(dtype), y.astype(dtype)
    fit = gpl.fit(gpl.GP(kernel, inference=RandomFeatures(64)), x[:6000], y[:6000])
    prediction = fit.posterior.predict_y(x[6000:])
    assert prediction.mean.dtype == dtype
    assert metrics.rmse(prediction, y[6000:]) < 10.3
    assert 0.94 < metrics.coverage(prediction, y[6000:]) < 0.96


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(ValueError, match="RandomFeatures.count is 0"):
        RandomFeatures(0)
    with pytest.raises(TypeError, match="jax.random.key"):
        RandomFeatures(8, key=3)
    with pytest.raises(MemoryError, match="fewer features"):
        model(10**7).condition(X, Y)
    with pytest.raises(ValueError, match="Laplace"):
        dataclasses.replace(model(8), likelihood=gpl.Bernoulli()).condition(X, X[:, 0] > 0)
