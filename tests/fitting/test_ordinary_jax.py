"""Derivatives of fits and of fixed values, and loops of one's own."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from oracles import differences

import gpjax_lite as gpl

slow = pytest.mark.slow
X = np.linspace(0, 6, 30)
Y = np.sin(X) + 0.2 * np.random.default_rng(0).normal(size=30)
GAPS = np.where(np.arange(30) == 7, np.nan, Y)
BUMP = np.cos(3 * X)


def test_a_lengthscale_follows_the_units_of_x():
    def lengthscale(unit):
        return gpl.fit(gpl.GP(gpl.RBF()), unit * X, Y).model.kernel.lengthscale

    assert_allclose(*jax.value_and_grad(lengthscale)(1.0), rtol=1e-3)


def default(p):
    return gpl.GP(gpl.Matern52(variance=gpl.fixed(p[2])), gpl.LinearMean()), GAPS, {}


class LogNormal(NamedTuple):
    median: float

    def log_prob(self, value):
        return -(jnp.log(value / self.median) ** 2) / 0.02 - jnp.log(value)


def with_prior(p):
    return gpl.GP(gpl.RBF(gpl.param(1.0, prior=LogNormal(p[2])))), Y, {}


def bounded(p):
    kernel = gpl.RBF(gpl.param(0.3, bounds=(0.1, 0.6 * p[2])))
    return gpl.GP(kernel), Y, {"objective": "marginal_likelihood"}


def by(method):
    return lambda p: (gpl.GP(gpl.RBF(), inference=method), Y, {})


def classes(p):
    kernel = gpl.RBF(variance=gpl.fixed(4 * p[2]))
    return gpl.GP(kernel, likelihood=gpl.Bernoulli(), inference=gpl.Laplace()), 1.0 * (Y > 0), {}


CASES = {
    "default": default,
    "bounded": bounded,
    "prior": with_prior,
    "loo": lambda p: (gpl.GP(gpl.RBF(variance=gpl.fixed(p[2]))), Y, {"objective": "loo"}),
    "SGPR": by(gpl.SGPR(gpl.fixed(X[::3]))),
    "Iterative": by(gpl.Iterative()),
    "Laplace": classes,
}


@slow
@pytest.mark.parametrize("case", CASES)
def test_derivatives_of_a_fit_match_differences(case):
    def results(p, make=CASES[case]):
        gp, y, options = make(p)
        # Labels cannot move, and a bump in x alone moves their optimum less than a search resolves.
        y, direction = (y, BUMP + X) if case == "Laplace" else (y + p[1] * BUMP, BUMP)
        fit = gpl.fit(gp, X + p[0] * direction, y, **options)
        latent, plain = fit.predict_f([6.5]), fit.model.condition(X, y).predict_f([6.5])
        return jnp.hstack([fit.model.kernel.lengthscale, latent.mean, latent.std, plain.mean])

    at = np.array([0.0, 0.0, 1.0])
    # A search on an estimate stops too early for differences, so Exact stands in for Iterative.
    make = by(gpl.Exact()) if case == "Iterative" else CASES[case]
    # A cubic through nine points allows for both curvature and the tolerance of each search.
    steps = np.linspace(-0.04, 0.04, 9)
    paths = ([results(at + step * axis, make) for step in steps] for axis in np.eye(3))
    expected = np.transpose([np.polyfit(steps, np.array(path), 3)[-2] for path in paths])
    assert_allclose(jax.jit(jax.jacrev(results))(at), expected, rtol=0.05, atol=0.02)


@slow
def test_a_fit_that_stopped_early_has_no_derivative():
    def lengthscale(unit):
        return gpl.fit(gpl.GP(gpl.RBF()), unit * X, Y, max_steps=1).model.kernel.lengthscale

    with pytest.warns(gpl.ConvergenceWarning):
        assert np.isnan(jax.jvp(lengthscale, (1.0,), (1.0,))[1])


def test_a_fixed_constant_has_no_gradient_and_a_traced_value_keeps_its_own():
    gp = gpl.GP(2.0 * gpl.RBF(1.0, gpl.fixed(1.0)), gpl.ConstantMean(gpl.fixed(0.1)))
    for loss in (
        lambda gp: gp.log_marginal_likelihood(X, Y),
        lambda gp: gp.condition(X, Y).predict_y(X).log_prob(Y).sum(),
        lambda gp: gp.kernel(X).sum(),
    ):
        slopes = eqx.filter_jit(eqx.filter_grad(loss))(gp)
        kernel, constant = slopes.kernel.factors
        assert kernel.variance == constant.variance == slopes.mean.value == 0 != kernel.lengthscale

    def evidence(p):
        return gpl.GP(p[0] * gpl.RBF(gpl.fixed(p[1]))).log_marginal_likelihood(X, Y)

    at = np.array([2.0, 0.7])
    assert_allclose(jax.jit(jax.grad(evidence))(at), differences(evidence, at), rtol=1e-6)


def test_unconstrain_takes_any_pytree_of_models():
    gp = gpl.GP(gpl.RBF(2.0, gpl.fixed(3.0)), gpl.ZeroMean())
    tree = {"gps": [gp], "layer": eqx.nn.Linear(1, 1, key=jax.random.key(0)), "name": "a"}
    free, rebuild = gpl.unconstrain(tree)
    assert len(free) == 4
    moved = rebuild(jax.tree.map(lambda z: z - 10, free))
    assert_allclose(moved["gps"][0].kernel.lengthscale, 2 * np.exp(-10))
    assert_allclose(moved["layer"].bias, tree["layer"].bias - 10)
    assert moved["gps"][0].kernel.variance == 3 and moved["name"] == "a"
    free, rebuild = gpl.unconstrain(tree | {"layer": gpl.fixed(tree["layer"])})
    assert len(free) == 2 and rebuild(free)["layer"].bias == tree["layer"].bias
    with pytest.raises(TypeError, match="fit.model rather than"):
        gpl.unconstrain(gp.condition(X, Y))


class Counted(gpl.AbstractStationary):
    traces = []

    def profile(self, r2):
        self.traces.append(None)
        return jnp.exp(-r2 / 2)


@pytest.mark.filterwarnings("ignore::gpjax_lite.ConvergenceWarning")
def test_an_equal_optimiser_and_a_larger_limit_compile_nothing():
    def run(rate, steps):
        optimizer = optax.sgd(optax.constant_schedule(rate))
        return gpl.fit(gpl.GP(Counted()), X, Y, optimizer=optimizer, max_steps=steps)

    first, traces = run(1e-2, 5), len(Counted.traces)
    assert np.array_equal(run(1e-2, 10**12).history[:6], first.history)
    assert len(Counted.traces) == traces
    slow_one = run(1e-6, 5000)  # Its history outgrows the first buffer.
    assert slow_one.history.shape == (5001,) and (np.diff(slow_one.history) > 0).all()
    assert slow_one.history[5] < first.history[5]


def test_an_optimiser_that_cannot_work_is_named():
    for optimizer in optax.lookahead(optax.adam(0.1), 5, 0.5), optax.contrib.sophia(0.1):
        with pytest.raises(TypeError, match="loop of your own"):
            gpl.fit(gpl.GP(gpl.RBF()), X, Y, optimizer=optimizer)


@slow
def test_predictions_of_a_batch_are_differentiable():
    fits = gpl.fit_many(gpl.GP(gpl.RBF()), [X, X[:20]], [Y, -Y[:20]], progress=False)

    def results(x):
        band = fits.predict_y([x, x + 1])
        return jnp.hstack([band.mean, band.std, fits.sample(jax.random.key(0), x)[:, 0]])

    at = np.array([1.0, 4.5])
    assert_allclose(jax.jit(jax.jacrev(results))(at), differences(results, at, 1e-5), atol=1e-5)
