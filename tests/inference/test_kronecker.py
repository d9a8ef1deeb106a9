import functools

import jax
import numpy as np
import pytest

import gpjax_lite as gpl
from gpjax_lite.inference.kronecker.method import Kronecker

slow = pytest.mark.slow
close = functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-9)

SMOOTH = gpl.RBF([4.0, 6.0], 2.0)  # Most of its eigenvalues are 0 in floating point.
CIRCULANT = gpl.Periodic(0.8, period=16.0).on(0) * gpl.Matern32(1e-3).on(1)  # All repeat.
MIXED = gpl.RBF([1.0, 2.0]).on([2, 0]) * (gpl.Matern52(2.0) + gpl.Linear(0.1)).on(
    1
) * 1.5 + gpl.White(0.05)


def model(kernel, inference, noise=0.1):
    return gpl.GP(kernel, gpl.ConstantMean(0.3), gpl.Gaussian(noise), inference)


def grid(shape=(16, 5), seed=0):
    """The nodes of a grid in a random order, targets, and some new points."""
    rng = np.random.default_rng(seed)
    x = rng.permutation(np.indices(shape, float).reshape(len(shape), -1).T)
    y = np.sin(x.sum(1) / 3) + 0.3 * rng.normal(size=len(x))
    return x, y, np.r_[rng.uniform(-1, 6, (5, len(shape))), x[:2]]


def agree(function, shape=None, **tolerance):
    found, expected = (jax.tree.leaves(function(m)) for m in (Kronecker(shape), gpl.Exact()))
    for a, b in zip(found, expected, strict=True):
        close(a, b, **tolerance)


@pytest.mark.parametrize("kernel", [SMOOTH, pytest.param(CIRCULANT, marks=slow)])
def test_evidence_and_its_gradient_survive_repeated_eigenvalues(kernel):
    x, y, _ = grid()
    evidence = jax.jit(jax.value_and_grad(gpl.GP.log_marginal_likelihood, argnums=(0, 2)))
    agree(lambda inference: evidence(model(kernel, inference), x, y), (16, 5))


def test_posterior_equals_the_dense_formulas_in_three_columns():
    for seed in range(3):
        x, y, new = grid((4, 6, 3), seed)
        posterior = model(MIXED, Kronecker()).condition(x, y, y_std=0.2)
        gram = np.asarray(MIXED(np.r_[x, new]))
        train, cross = gram[:72, :72] + 0.14 * np.eye(72), gram[72:, :72]
        inverse = np.linalg.inv(train)
        covariance = gram[72:, 72:] - 0.05 * np.eye(7) - cross @ inverse @ cross.T
        weights = inverse @ (y - 0.3)
        evidence = weights @ (y - 0.3) + np.linalg.slogdet(2 * np.pi * train)[1]
        close(posterior.log_marginal_likelihood, -evidence / 2)
        close(posterior.predict_f(new).mean, 0.3 + cross @ weights)
        close(posterior.predict_f(new).variance, np.diag(covariance))
        close(posterior.predict_f(new, full_cov=True).covariance, covariance)
        close(posterior.loo().mean, y - weights / np.diag(inverse))
        assert posterior.jitter == 0


def test_missing_rows_count_as_deleted():
    x, y, new = grid()
    gp, kept = model(SMOOTH, Kronecker()), x[:, 0] != 3
    expected = model(SMOOTH, gpl.Exact()).log_marginal_likelihood(x[kept], y[kept])
    close(gp.log_marginal_likelihood(x, np.where(kept, y, np.nan)), expected)
    prior = gp.condition(x[:0], y[:0])
    assert prior.log_marginal_likelihood == 0
    close(prior.predict_f(new).variance, 2.0)


def test_without_noise_it_interpolates():
    x = grid()[0]
    y = np.sin(x.sum(1) / 6)
    posterior = model(SMOOTH, Kronecker(), noise=0.0).condition(x, y)
    close(posterior.predict_f(x).mean, y, atol=1e-5)
    close(posterior.predict_f(x).variance, 0, atol=1e-9)
    assert 0 < posterior.jitter < 1e-11


def test_traced_data_need_a_shape_and_give_nan_if_they_lack_it():
    x, y, _ = (v.astype(np.float32) for v in grid())
    evidence = jax.jit(gpl.GP.log_marginal_likelihood)
    with pytest.raises(ValueError, match="shape="):
        evidence(model(SMOOTH, Kronecker()), x, y)
    gp = model(SMOOTH, Kronecker((16, 5)))
    assert evidence(gp, x, y).dtype == np.float32
    close(evidence(gp, x, y), gp.log_marginal_likelihood(*grid()[:2]), rtol=1e-4)
    assert np.isnan(evidence(gp, x[:, ::-1], y))
    assert np.isnan(evidence(gp, x, np.where(y > 1, np.nan, y)))


@pytest.mark.parametrize(
    ("kernel", "shape", "change", "message"),
    [
        (SMOOTH, None, lambda x, y: (x[1:], y[1:]), "holes.*Iterative"),
        (SMOOTH, None, lambda x, y: (x, np.r_[np.nan, y[1:]]), "holes.*Iterative"),
        (SMOOTH, None, lambda x, y: (np.r_[x[1:], x[-1:]], y), "repeat.*Iterative"),
        (SMOOTH, None, lambda x, y: (x, y, x[:, 0]), "y_std.*Iterative"),
        (SMOOTH + gpl.White() * gpl.Linear(), None, lambda x, y: (x, y), "White.*Iterative"),
        (SMOOTH, (5, 16), lambda x, y: (x, y), r"grid of \(16, 5\)"),
        (gpl.Matern52(), None, lambda x, y: (x, y), "Matern52 joins.*Iterative"),
        (gpl.RBF().on(0) + gpl.RBF().on(1), None, lambda x, y: (x, y), "joins.*Iterative"),
    ],
)
def test_refusals_name_a_remedy(kernel, shape, change, message):
    with pytest.raises(ValueError, match=message):
        model(kernel, Kronecker(shape)).condition(*change(*grid()[:2]))


@slow
def test_gradients_of_predictions_survive_repeated_eigenvalues():
    x, y, new = grid()

    @jax.jit
    @functools.partial(jax.grad, argnums=(0, 1))
    def gradient(gp, new):
        posterior = gp.condition(x, y)
        parts = posterior.predict_f(new), posterior.predict_f(new, full_cov=True), posterior.loo()
        return sum((leaf**3).sum() for leaf in jax.tree.leaves(parts))

    agree(lambda inference: gradient(model(CIRCULANT, inference), new))


@slow
def test_hessian_equals_exact():
    x, y, _ = grid()

    def evidence(p, inference):
        return model(gpl.RBF(p[:2]), inference, p[2]).log_marginal_likelihood(x, y)

    hessian = jax.jit(jax.hessian(evidence))
    agree(lambda inference: hessian(np.array([4.0, 6.0, 0.1]), inference), rtol=1e-6)


@slow
def test_fit_finds_the_optimum_of_exact_and_serves_other_grids():
    def summary(inference):
        fit = gpl.fit(gpl.GP(gpl.RBF(), inference=inference), *grid()[:2])
        return fit.log_marginal_likelihood, fit.model.log_marginal_likelihood(*grid((3, 4))[:2])

    agree(summary, atol=1e-2)


@slow
def test_volcano_is_interpolated_to_within_a_metre(public_data):
    x, y = public_data("volcano")
    kernel = gpl.Matern52().on(0) * gpl.Matern52().on(1)
    fit = gpl.fit(gpl.GP(kernel, inference=Kronecker()), x, y)
    assert fit.converged
    assert np.std(fit.posterior.loo().mean - y) < 1


@pytest.mark.slow
@pytest.mark.parametrize("quantity", ["evidence", "loo", "slope"])
def test_second_derivatives_at_repeated_eigenvalues(quantity, rng):
    """The grid covers whole periods evenly, and a change in the period splits the eigenvalues."""
    x = np.stack(np.meshgrid(np.arange(8) / 4, np.arange(5.0)), -1).reshape(-1, 2)
    y = np.sin(2 * x.sum(1)) + rng.normal(0, 0.1, 40)

    def result(p, method):
        kernel = gpl.Periodic(*p[:3]).on(0) * gpl.Matern32(p[3]).on(1)
        posterior = gpl.GP(kernel, likelihood=gpl.Gaussian(p[4]), inference=method).condition(x, y)
        if quantity == "slope":
            return jax.grad(lambda at: posterior.predict_f(at).std[0])(np.array([[0.3, 1.2]]))
        if quantity == "loo":
            return posterior.loo().log_prob(y).sum()
        return posterior.log_marginal_likelihood

    derivative = jax.jacfwd if quantity == "slope" else jax.hessian
    found, expected = (
        jax.jit(derivative(lambda p, method=method: result(p, method)))(
            np.array([0.8, 1.3, 1, 2, 0.1])
        )
        for method in (gpl.Kronecker(shape=(8, 5)), gpl.Exact())
    )
    np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-9)


def test_an_update_off_the_grid_stays_exact():
    x, new = np.indices((5, 4)).reshape(2, -1).T, [[1.5, 2.5]]
    found, expected = (
        gpl.GP(gpl.RBF(), inference=method).condition(x, x[:, 0]).update(new, [1.0]).predict_f(x)
        for method in (gpl.Kronecker(), gpl.Exact())
    )
    np.testing.assert_allclose(found.mean, expected.mean)
