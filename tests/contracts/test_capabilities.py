"""All that a posterior can be asked, with every method: the answer is right, or is refused."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from methods import (
    METHODS,
    NEW,
    SEEN,
    THETA,
    X,
    Y,
    dense_summary,
    every_method,
    gram,
    kernel_terms,
    model,
)
from numpy.testing import assert_allclose
from oracles import conditional, differences

import gpjax_lite as gpl
from gpjax_lite import metrics

KEY = jax.random.key(0)
NOISE, MEAN = THETA[2:4]
TRAIN, RESIDUAL = gram(X[SEEN], X[SEEN]) + NOISE * np.eye(11), Y[SEEN] - MEAN
INVERSE = np.linalg.inv(TRAIN)


def given_data(kernel, new=NEW):
    return conditional(TRAIN, kernel(X[SEEN], new), kernel(new, new), RESIDUAL)


def dense_loo():
    """Each row is deleted in turn. The one that was not observed is predicted from all."""

    def without(row):
        rest = SEEN & (np.arange(12) != row)
        train, new = gram(X[rest], X[rest]) + NOISE * np.eye(rest.sum()), X[[row]]
        change, variance = conditional(train, gram(X[rest], new), gram(new, new), Y[rest] - MEAN)
        return MEAN + change[0], NOISE + variance[0, 0]

    return np.transpose([without(row) for row in range(12)])[:, SEEN]


def dense_terms():
    terms = (given_data(lambda a, b, i=i: kernel_terms(a, b)[i]) for i in range(2))
    return [(change, np.diag(covariance)) for change, covariance in terms]


def dense_gradient():
    """Matérn 5/2 has a slope of variance 5 / 3ℓ²."""
    cross = differences(lambda shift: gram(X[SEEN], NEW + shift), np.zeros(1))[..., 0]
    prior = 5 / 3 * (THETA[1] / THETA[0] ** 2 + 1 / 9) * np.eye(5)
    change, covariance = conditional(TRAIN, cross, prior, RESIDUAL)
    return change[:, None], np.diag(covariance)[:, None]


def moments(prediction):
    return np.array([prediction.mean, prediction.variance])


def spread(values):
    """Zeros in the row that was not observed."""
    return np.insert(values, 3, 0, axis=-1)


# Each reading, and its value by dense formulas.
READINGS = {
    "joint": (lambda p: p.predict_f(NEW, full_cov=True).covariance, given_data(gram)[1]),
    "noisy": (lambda p: p.predict_y(NEW).variance, np.diag(given_data(gram)[1]) + NOISE),
    "loo": (lambda p: moments(p.loo())[:, SEEN], dense_loo()),
    "weights": (lambda p: p.weights, spread(INVERSE @ RESIDUAL)),
    "smoother": (lambda p: p.smoother_weights(NEW), spread(gram(NEW, X[SEEN]) @ INVERSE)),
    "freedom": (lambda p: p.degrees_of_freedom, 11 - NOISE * np.trace(INVERSE)),
    "terms": (lambda p: [moments(term) for term in p.terms(NEW)], dense_terms()),
    "gradient": (lambda p: moments(p.predict_gradient(NEW)), dense_gradient()),
}


@functools.cache
def conditioned(name):
    return model(name).condition(X, Y)


def assert_moments(posterior, count=4000):
    draws, exact = posterior.sample_functions(KEY, count)(NEW), posterior.predict_f(NEW)
    scaled = np.asarray((draws - exact.mean) / exact.std)
    assert_allclose([scaled.mean(0), scaled.std(0) - 1], 0, atol=5 / count**0.5)


@every_method("SGPR", "own")
@pytest.mark.parametrize("reading", READINGS)
def test_a_reading_is_right_or_refused(name, reading):
    (read, expected), method = READINGS[reading], METHODS[name]
    if reading in method.lacks:
        refusal = rf"{type(method.inference).__name__} cannot give .* Use inference=Exact\(\)"
        with pytest.raises(gpl.Unsupported, match=refusal):
            read(conditioned(name))
    else:
        with jax.numpy_rank_promotion("raise"):
            assert_allclose(read(conditioned(name)), expected, rtol=0, atol=method.error)


@every_method("SGPR", "own")
def test_draws_have_the_posterior_moments(name):
    assert conditioned(name).status is gpl.Status.CONVERGED
    assert_moments(conditioned(name))
    (change, covariance), draws = given_data(gram), conditioned(name).sample(KEY, NEW, 4000)
    scaled = np.linalg.solve(np.linalg.cholesky(covariance), (draws - MEAN - change).T)
    assert_allclose(scaled @ scaled.T / 4000, np.eye(5), atol=0.1)


@every_method("SGPR", "own")
def test_update_conditions_on_all_the_rows(name):
    gp = model(name)
    if name == "Kronecker":  # Its grid grows.
        gp = dataclasses.replace(gp, inference=gpl.Kronecker())
    updated = gp.condition(X[:9], Y[:9]).update(X[9:], Y[9:])
    assert_allclose(updated.log_marginal_likelihood, conditioned(name).log_marginal_likelihood)
    expected = dense_summary(THETA)[1:].reshape(2, 5)
    assert_allclose(moments(updated.predict_f(NEW)), expected, atol=METHODS[name].error)


@every_method("SGPR", "own")
def test_the_inputs_of_an_unobserved_row_have_no_effect(name):
    moved, expected = model(name).condition(np.where(SEEN, X, -1e6), Y), conditioned(name)
    assert_allclose(moved.log_marginal_likelihood, expected.log_marginal_likelihood, rtol=1e-9)
    assert_allclose(moments(moved.predict_f(NEW)), moments(expected.predict_f(NEW)), rtol=1e-9)


def test_a_users_method_fits_as_exact_does():
    y = Y + 0.2 * np.cos(40 * X)
    own, exact = (gpl.GP(gpl.RBF(), inference=METHODS[n].inference) for n in ("own", "Exact"))
    assert_allclose(*(gpl.fit(gp, X, y).history[-1] for gp in (own, exact)), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_draws_through_crowded_inducing_points(dtype):
    gp = gpl.GP(
        gpl.RBF(), gpl.ConstantMean(10.0), gpl.Gaussian(0.01), gpl.SGPR(np.linspace(0, 4, 50))
    )
    assert_moments(gp.condition(X.astype(dtype), Y.astype(dtype)))


@pytest.mark.slow
@pytest.mark.parametrize("method", [gpl.Laplace(), gpl.SVGP(X[:6])], ids=["Laplace", "SVGP"])
def test_a_classifier(method):
    gp = gpl.GP(model("Exact").kernel, likelihood=gpl.Bernoulli(), inference=method)
    posterior = gp.condition(X, np.where(np.isnan(Y), np.nan, Y > 10))
    assert_moments(posterior)
    mean = posterior.predict_f(NEW).mean
    assert_allclose(sum(term.mean for term in posterior.terms(NEW)), mean, atol=1e-10)
    slope = (posterior.predict_f(NEW + 1e-7).mean - mean) / 1e-7
    assert_allclose(posterior.predict_gradient(NEW).mean[:, 0], slope, atol=1e-5)
    with pytest.raises(gpl.Unsupported, match="cannot give degrees of freedom"):
        _ = posterior.degrees_of_freedom
    with pytest.raises(ValueError, match="y holds 3"):
        posterior.update(1.0, 3)


@pytest.mark.slow
def test_class_scores_are_not_one_function():
    labels = np.arange(12) % 3
    gp = gpl.GP(gpl.RBF(), likelihood=gpl.Categorical(3), inference=gpl.Laplace())
    posterior = gp.condition(X, labels)
    with pytest.raises(gpl.Unsupported, match="sample_functions needs one latent function"):
        posterior.sample_functions(KEY)
    prediction = posterior.predict_y(X)
    expected = np.log(prediction.mean[np.arange(12), labels]).mean()
    assert_allclose(metrics.log_predictive_density(prediction, labels), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="Classes have no order"):
        metrics.rmse(prediction, labels)
