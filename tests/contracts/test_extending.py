"""A user's own parts: an override is honoured or refused, and a field is only a field."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import conditional, distance, evidence, rbf, wave
from scipy.optimize import minimize

import gpjax_lite as gpl

slow = pytest.mark.slow
KEY = jax.random.key(0)
X, Y = wave(np.random.default_rng(0), 20)
NEW = np.linspace(-1, 7, 5)[:, None]

FORMULAS = {
    gpl.AbstractKernel: ("evaluate", "evaluate_block", "profile", "__call__", "diag"),
    gpl.AbstractMean: ("__call__",),
    gpl.AbstractLikelihood: ("log_prob",),
    gpl.AbstractInference: ("condition",),
}


def built_in_formulas():
    exported = (getattr(gpl, name) for name in gpl.__all__ if not name.startswith("Abstract"))
    for kind in (kind for kind in exported if isinstance(kind, type)):
        for base, names in FORMULAS.items():
            yield from ((kind, n) for n in names if issubclass(kind, base) and hasattr(kind, n))


def test_no_built_in_formula_can_be_overridden():
    cases, accepted = [*built_in_formulas(), (gpl.AbstractStationary, "evaluate")], []
    for kind, name in cases:
        try:
            type(kind)("Own", (kind,), {name: lambda self, *_: 0.0})
        except TypeError as error:
            assert f".{name}," in str(error)
        else:
            accepted.append(f"{kind.__name__}.{name}")
    assert len(cases) > 80 and accepted == []


@pytest.mark.parametrize(
    ("kind", "name"), [(gpl.RBF, "profile"), (gpl.Gaussian, "log_prob"), (gpl.RBF, "__call__")]
)
def test_a_refused_override_names_a_public_base(kind, name):
    with pytest.raises(TypeError, match=name) as refusal:
        type(kind)("Own", (kind,), {name: lambda self, *_: 0.0})
    assert set(re.findall(r"Subclass (\w+)", str(refusal.value))) <= set(gpl.__all__)


def test_an_override_from_a_mixin_is_refused_too():
    class Doubled(eqx.Module):
        def evaluate(self, x1, x2):
            return 2 * super().evaluate(x1, x2)

    with pytest.raises(TypeError, match="Own overrides .*evaluate"):

        class Own(Doubled, gpl.RBF):
            pass


def test_an_override_of_a_users_own_kernel_is_honoured():
    class First(gpl.AbstractKernel):
        def evaluate(self, x1, x2):
            return jnp.exp(-jnp.sum((x1 - x2) ** 2) / 2)

    class Second(First):
        def evaluate(self, x1, x2):
            return 2 * super().evaluate(x1, x2) + 1

    gram = 2 * rbf(X, X) + 1
    assert_allclose(Second()(X), gram)
    assert_allclose(Second().diag(X), 3)
    gp = gpl.GP(Second(), gpl.ZeroMean(), gpl.Gaussian(0.1))
    assert_allclose(gp.log_marginal_likelihood(X, Y), evidence(gram + 0.1 * np.eye(20), Y))


def test_a_subclass_that_changes_no_formula_is_its_parent():
    class Named(gpl.Matern32):
        label: str = eqx.field(static=True, default="trend", kw_only=True)

    own, parent = (gpl.GP(kind(2.0), inference=gpl.StateSpace()) for kind in (Named, gpl.Matern32))
    assert own.log_marginal_likelihood(X, Y) == parent.log_marginal_likelihood(X, Y)


def test_a_field_that_hides_a_method_is_refused():
    class Own(gpl.AbstractKernel):
        evaluate_white: float = 1.0

        def evaluate(self, x1, x2):
            return x1 @ x2

    with pytest.raises(TypeError, match="Own.evaluate_white"):
        Own()


class Bumps(gpl.AbstractKernel):
    """Its fields have names that a fitting hook might have taken."""

    amplitudes: float
    variances: float

    def evaluate(self, x1, x2):
        return self.amplitudes * jnp.exp(-jnp.sum((x1 - x2) ** 2) / (2 * self.variances))


class Ramp(gpl.AbstractMean):
    level: float

    def __call__(self, x):
        return self.level * x[0]


@pytest.mark.parametrize("route", ["fit", pytest.param("fit_many", marks=slow)])
def test_fields_named_level_amplitudes_and_variances_are_trained(route):
    def loss(z):
        gram = np.exp(z[0]) * rbf(X, X, np.exp(z[1] / 2)) + np.exp(z[2]) * np.eye(20)
        return -evidence(gram, Y - z[3] * X[:, 0])

    gp, best = gpl.GP(Bumps(1, 1), Ramp(0)), minimize(loss, [0, 1, -4, 0], method="BFGS")
    fit = (
        gpl.fit(gp, X, Y, objective="marginal_likelihood")
        if route == "fit"
        else gpl.fit_many(gp, [X], [Y], objective="marginal_likelihood")[0]
    )
    kernel = fit.model.kernel
    assert_allclose(fit.log_marginal_likelihood, -best.fun, atol=1e-4)
    assert_allclose([kernel.amplitudes, kernel.variances], np.exp(best.x[:2]), rtol=2e-2)
    assert_allclose(fit.model.mean.level, best.x[3], rtol=1e-2)


class Oscillation(gpl.AbstractKernel):
    """A damped cosine, known only by its values."""

    lengthscale: float = 4.0
    period: float = 5.0
    variance: float = 1.5

    def evaluate(self, x1, x2):
        lag = jnp.abs(x1[0] - x2[0])
        wave = jnp.cos(2 * jnp.pi * lag / self.period)
        return self.variance * jnp.exp(-lag / self.lengthscale) * wave


class Registered(Oscillation):
    def state_space(self):
        def transition(lag):
            cos, sin = (f(2 * jnp.pi * lag / self.period) for f in (jnp.cos, jnp.sin))
            return jnp.exp(-lag / self.lengthscale) * jnp.array([[cos, -sin], [sin, cos]])

        return gpl.StateSpaceForm.stationary(transition, self.variance * jnp.eye(2))

    def sample_spectrum(self, key, count, x):
        spread = jax.random.cauchy(key, (count, 1), x.dtype) / self.lengthscale
        return 2 * jnp.pi / self.period + spread, jnp.full(count, self.variance / count)


def oscillation(a, b, period=5.0):
    return 1.5 * np.exp(-distance(a, b, 4.0)) * np.cos(2 * np.pi * distance(a, b, period))


def combined(a, b):
    return 0.5 * oscillation(a, b) * np.exp(-distance(a, b, 9.0)) + oscillation(a, b, 2.0)


COMBINED = 0.5 * Registered() * gpl.Matern12(9.0) + Registered(period=2.0)
KERNELS = pytest.mark.parametrize(
    ("kernel", "oracle"),
    [(Registered(), oscillation), pytest.param(COMBINED, combined, marks=slow)],
    ids=["alone", "combined"],
)


def model(kernel, inference):
    return gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(0.1), inference)


def dense_posterior(oracle):
    train = oracle(X, X) + 0.1 * np.eye(20)
    return evidence(train, Y), *conditional(train, oracle(X, NEW), oracle(NEW, NEW), Y)


@KERNELS
def test_a_users_state_space_form(kernel, oracle):
    posterior = model(kernel, gpl.StateSpace()).condition(X, Y)
    latent = posterior.predict_f(NEW, full_cov=True)
    found = posterior.log_marginal_likelihood, latent.mean, latent.covariance
    for value, expected in zip(found, dense_posterior(oracle), strict=True):
        assert_allclose(value, expected, atol=1e-9)


def test_the_gradient_through_a_users_state_space_form():
    def dense(period):
        return evidence(oscillation(X, X, period) + 0.1 * np.eye(20), Y)

    gradient = jax.jit(jax.grad(gpl.GP.log_marginal_likelihood))
    found = gradient(model(Registered(), gpl.StateSpace()), X, Y).kernel.period
    assert_allclose(found, (dense(5 + 1e-5) - dense(5 - 1e-5)) / 2e-5, rtol=1e-6)


@KERNELS
def test_a_users_spectrum(kernel, oracle):
    frequencies, variances = gpl.sample_spectrum(kernel, KEY, 40_000)
    lags = np.linspace(0, 6, 13)
    error = 4 * oracle([0], [0]).item() / 40_000**0.5
    assert_allclose(variances @ np.cos(frequencies * lags), oracle([0], lags)[0], atol=error)


@slow
@KERNELS
def test_features_and_function_draws_from_a_users_spectrum(kernel, oracle):
    _, mean, covariance = dense_posterior(oracle)
    std = np.sqrt(np.diag(covariance))
    posterior = model(kernel, gpl.Exact()).condition(X, Y)
    draws = posterior.sample_functions(KEY, 2000, num_features=8192)(NEW)
    assert_allclose([(draws.mean(0) - mean) / std, draws.std(0) / std - 1], 0, atol=0.1)
    prior = model(kernel, gpl.RandomFeatures(2048)).condition(X, np.nan * Y)
    error = 3 * oracle([0], [0]).item() / 1024**0.5  # of a mean over 1,024 cosines
    assert_allclose(prior.predict_f(NEW, full_cov=True).covariance, oracle(NEW, NEW), atol=error)


def test_a_users_own_features_are_used():
    class Quadratic(gpl.AbstractKernel):
        def evaluate(self, x1, x2):
            return 1 + (x1[0] * x2[0]) ** 2

        def random_features(self, key, count, x):
            return jnp.concatenate([jnp.ones_like(x), x**2], axis=1)

    found = model(Quadratic(), gpl.RandomFeatures(8)).log_marginal_likelihood(X, Y)
    assert_allclose(found, evidence(1 + (X @ X.T) ** 2 + 0.1 * np.eye(20), Y))


@pytest.mark.parametrize(
    "inference", [gpl.StateSpace(), gpl.RandomFeatures(8)], ids=["states", "features"]
)
def test_without_the_hook_a_method_refuses_the_kernel(inference):
    gp = model(gpl.Matern32() + Oscillation(), inference)
    with pytest.raises(ValueError, match="Oscillation"):
        gp.log_marginal_likelihood(X, Y)
