"""A batch's predictions know which axis holds the points, whatever the other axes' lengths."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import wave

import gpjax_lite as gpl

X, Y = wave(np.random.default_rng(0), 15)
LABELS = (X[:, 0] // 2).astype(int)


def points(*counts):
    return [np.linspace(1, 4, count) for count in counts]


def batch(likelihood, y, inference):
    gp = gpl.GP(gpl.fixed(gpl.RBF(1.0, 2.0)), likelihood=likelihood, inference=inference)
    return gpl.fit_many(gp, [X, X + 0.1], [y, y], restarts=0)


@pytest.fixture(scope="module")
def regressions():
    return batch(gpl.Gaussian(), Y, gpl.Exact())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("likelihood", "y"),
    [(gpl.Categorical(3), LABELS), (gpl.Heteroscedastic(), Y)],
    ids=["three classes", "two latent functions"],
)
def test_as_many_points_as_classes_or_latent_functions(likelihood, y):
    fits = batch(likelihood, y, gpl.Laplace())
    for longest in (2, 3):
        new = points(longest, 1)
        found, alone = fits.predict_y(new), fits[1].posterior.predict_y(new[1])
        scores = found.log_prob(np.ones((2, longest)))
        assert_allclose(scores[1, :1], alone.log_prob(np.ones(1)), rtol=1e-6, equal_nan=False)
        assert_allclose(found.mean[1, :1], alone.mean, rtol=1e-6, equal_nan=False)
        assert np.isfinite(scores[0]).all() and np.isnan(found.mean[1, 1:]).all()


@pytest.mark.parametrize("samples", [2, 3])
def test_as_many_points_as_draws_or_datasets(regressions, samples):
    key, new = jax.random.key(0), points(samples, 1)
    draws = regressions.sample(key, new, samples)
    assert draws.shape == (2, samples, samples)
    assert np.isfinite(draws[0]).all() and np.isfinite(draws[1, :, 0]).all()
    assert np.isnan(draws[1, :, 1:]).all()
    found, alone = regressions.predict_y(new), regressions[1].posterior.predict_y(new[1])
    assert_allclose(found.variance[1], np.r_[alone.variance, [np.nan] * (samples - 1)])


def test_as_many_common_points_as_datasets(regressions):
    found = regressions.predict_f(np.array([1.0, 4.0])).mean
    assert_allclose(found, [regressions[i].posterior.predict_f([1.0, 4.0]).mean for i in range(2)])
    assert_allclose(regressions.predict_f(np.array([[[1.0]], [[4.0]]])).mean[:, 0], np.diag(found))
    with pytest.raises(ValueError, match="could mean two things"):
        regressions.predict_f(np.array([[1.0], [4.0]]))


@pytest.mark.slow
def test_as_many_lengthscales_as_datasets(rng):
    """Only `each` gives values by dataset: a plain list is one lengthscale for each column."""
    (x, y), values = wave(rng, 15, 2), [1.0, 3.0]
    for lengthscale, expected in ((values, [values, values]), (gpl.each(values), values)):
        fits = gpl.fit_many(gpl.GP(gpl.RBF(gpl.fixed(lengthscale))), [x, x], [y, y], restarts=0)
        assert fits.model.kernel.lengthscale.tolist() == expected
        alone = gpl.fit(gpl.GP(gpl.RBF(gpl.fixed(expected[1]))), x, y, restarts=0)
        assert_allclose(fits.log_marginal_likelihood[1], alone.log_marginal_likelihood, atol=1e-4)
