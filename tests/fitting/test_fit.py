import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import evidence, matern52, wave
from scipy.optimize import minimize

import gpjax_lite as gpl
from gpjax_lite.examples import mauna_loa
from gpjax_lite.examples.demo import co2_model
from gpjax_lite.fitting import fit as single

DEFAULT = gpl.GP(gpl.Matern52())
X, Y = wave(np.random.default_rng(1), 30, 2)
slow = pytest.mark.slow


@dataclasses.dataclass
class LogNormal:
    centre: float
    width: float

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(jnp.log(value), self.centre, self.width) - jnp.log(value)


def optimum(extra=lambda lengthscale: 0):
    """SciPy's optimum of the default model on X and Y."""

    def loss(z):
        gram = np.exp(z[2]) * matern52(X, X, np.exp(z[:2])) + np.exp(z[3]) * np.eye(30)
        return -evidence(gram, Y - z[4]) - extra(np.exp(z[:2]))

    return minimize(loss, [1, 2, 0, -4, 1], method="L-BFGS-B", tol=1e-12)


def test_maximum_likelihood_equals_an_independent_optimum():
    fit, best = gpl.fit(DEFAULT, X, Y, objective="marginal_likelihood"), optimum()
    assert fit.converged and fit.status == gpl.Status.CONVERGED and fit.on_bound == []
    assert_allclose(fit.log_marginal_likelihood, -best.fun, atol=1e-5)
    assert_allclose(fit.model.kernel.lengthscale, np.exp(best.x[:2]), rtol=1e-2)
    assert len(fit.history) == fit.steps + 1 and (np.diff(fit.history) >= 0).all()
    assert_allclose(fit.history[-1], fit.model.log_marginal_likelihood(X, Y))
    assert_array_equal(gpl.fit(DEFAULT, X, Y, objective="marginal_likelihood").history, fit.history)
    assert "converged" in repr(fit) and "kernel.lengthscale" in repr(fit)


@pytest.mark.parametrize("seed", range(5))
def test_the_fit_is_the_same_in_any_units(seed):
    rng = np.random.default_rng(seed)
    (x, y), units = wave(rng, 30, 2), 10 ** rng.uniform(-8, 8, 3)
    shifts = units * rng.uniform(-1e4, 1e4, 3)
    plain = gpl.fit(DEFAULT, x, y)
    scaled = gpl.fit(DEFAULT, x * units[:2] + shifts[:2], y * units[2] + shifts[2])
    unscaled = scaled.log_marginal_likelihood + 30 * np.log(units[2])
    assert_allclose(unscaled, plain.log_marginal_likelihood, atol=1e-6)
    assert_allclose(
        scaled.model.kernel.lengthscale / units[:2], plain.model.kernel.lengthscale, 1e-4
    )


def test_degenerate_data_give_usable_fits():
    one = np.where(np.arange(30) == 4, Y, np.nan)
    for y in (np.full(30, 0.1), one):
        fit = gpl.fit(DEFAULT, X, y)
        band = fit.posterior.predict_y(X[:2] + 100)
        assert fit.converged and fit.status == gpl.Status.CONSTANT
        assert_allclose(band.mean, np.nanmax(y))
        assert_allclose(band.std, 1, rtol=0.6)
    constant_column = gpl.fit(DEFAULT, X * [1, 0] + 7, Y)
    assert constant_column.converged and np.isfinite(constant_column.log_marginal_likelihood)
    with pytest.warns(gpl.ConvergenceWarning, match="prior"):
        assert gpl.fit(DEFAULT, X, Y * np.nan).log_marginal_likelihood == 0


def test_noise_free_data_end_on_the_noise_floor():
    y = np.sin(X[:, 0] / 2)
    fit = gpl.fit(DEFAULT, X, y)
    assert fit.converged and "likelihood.variance" in fit.on_bound
    assert_allclose(fit.model.likelihood.variance, 1e-8 * y.var(), rtol=1e-3)


def test_an_interrupted_fit_keeps_its_best_point(monkeypatch, capsys):
    advance, calls = single._advance, []

    def interrupt_second_round(*arguments):
        calls.append(1)
        if len(calls) > 1:
            raise KeyboardInterrupt
        return advance(*arguments)

    monkeypatch.setattr(single, "_advance", interrupt_second_round)
    with pytest.warns(gpl.ConvergenceWarning, match="interrupted"):
        fit = gpl.fit(DEFAULT, X, Y, progress=True, objective="marginal_likelihood")
    assert not fit.converged and "Fitting" in capsys.readouterr().err
    assert_allclose(fit.log_marginal_likelihood, fit.history[-1])


def test_fixed_values_bounds_and_priors():
    prior = LogNormal(0.0, 0.3)
    fit = gpl.fit(
        gpl.GP(gpl.Matern52(gpl.param(prior=prior))), X, Y, objective="marginal_likelihood"
    )
    best = optimum(lambda lengthscale: prior.log_prob(lengthscale).sum())
    assert_allclose(fit.model.kernel.lengthscale, np.exp(best.x[:2]), rtol=1e-3)
    assert_allclose(fit.log_marginal_likelihood, fit.model.log_marginal_likelihood(X, Y))

    kernel = gpl.Matern52(gpl.param(0.7, bounds=(0.5, 1)), gpl.fixed(0.1 + 0.2))
    fit = gpl.fit(gpl.GP(kernel), X, Y)
    assert fit.model.kernel.variance == 0.1 + 0.2
    assert fit.model.kernel.lengthscale == 1 and fit.on_bound == ["kernel.lengthscale"]


def test_any_optax_optimiser_and_a_step_limit():
    adam = gpl.fit(DEFAULT, X, Y, optimizer=optax.adam(0.1), objective="marginal_likelihood")
    assert_allclose(adam.log_marginal_likelihood, -optimum().fun, atol=1e-3)
    with pytest.warns(gpl.ConvergenceWarning, match="max_steps"):
        short = gpl.fit(DEFAULT, X, Y, max_steps=2, restarts=0)
    assert short.status == gpl.Status.MAX_STEPS and short.steps == 2


def test_under_vmap_a_failure_is_a_status():
    ys = np.stack([Y, np.where(np.arange(30) == 3, np.inf, Y)])
    fits = jax.jit(jax.vmap(lambda y: gpl.fit(DEFAULT, X, y)))(ys)
    assert fits.status.tolist() == [gpl.Status.CONVERGED, gpl.Status.BAD_DATA]
    alone = gpl.fit(DEFAULT, X, Y).log_marginal_likelihood
    assert_allclose(fits.log_marginal_likelihood, [alone, np.nan], atol=1e-5)
    means = jax.vmap(lambda posterior: posterior.predict_f(X).mean)(fits.posterior)
    assert np.isfinite(means[0]).all() and np.isnan(means[1]).all()


def test_a_period_is_found(rng):
    x = rng.uniform(0, 100, 60)
    fit = gpl.fit(gpl.GP(gpl.Periodic()), x, np.sin(2 * np.pi * x / 5) + 0.2 * rng.normal(size=60))
    assert_allclose(fit.model.kernel.period, 5, rtol=2e-3)


def test_own_loop_from_init_and_unconstrain():
    start = gpl.init(gpl.GP(gpl.Matern52(variance=2)), X, Y)
    assert start.kernel.variance == 2 and start.kernel.lengthscale.shape == (2,)
    free, rebuild = gpl.unconstrain(start)
    adam = optax.adam(0.1)

    def step(state, _):
        gradient = jax.grad(lambda free: -rebuild(free).log_marginal_likelihood(X, Y))(state[0])
        change, moments = adam.update(gradient, state[1])
        return (optax.apply_updates(state[0], change), moments), None

    (free, _), _ = jax.lax.scan(step, (free, adam.init(free)), length=600)
    assert_allclose(rebuild(free).log_marginal_likelihood(X, Y), -optimum().fun, atol=1e-3)


@slow
def test_a_fit_with_no_finite_value_raises():
    with pytest.raises(FloatingPointError, match="no finite value"):
        gpl.fit(gpl.GP(gpl.RBF(), mean=lambda x: jnp.log(-x[0])), X, Y)


@slow
def test_own_kernel_and_network_mean_train():
    class Own(gpl.AbstractKernel):
        width: int = 1
        size: int = 1

        def evaluate(self, x1, x2):
            return self.size * jnp.exp(-jnp.sum((x1 - x2) ** 2) / (2 * self.width**2))

    own, built_in = (
        gpl.fit(gpl.GP(kernel), X, Y, objective="marginal_likelihood")
        for kernel in (Own(), gpl.RBF(1))
    )
    assert_allclose(own.log_marginal_likelihood, built_in.log_marginal_likelihood, atol=1e-4)
    network = eqx.nn.Linear(2, "scalar", key=jax.random.key(0))
    trained, linear = (
        gpl.fit(gpl.GP(gpl.RBF(), mean), X, Y, objective="marginal_likelihood")
        for mean in (network, gpl.LinearMean())
    )
    assert_allclose(trained.log_marginal_likelihood, linear.log_marginal_likelihood, atol=1e-3)


@slow
@pytest.mark.parametrize("gp", [gpl.GP(gpl.Linear()), gpl.GP(gpl.RBF(), gpl.LinearMean())])
def test_a_trend_far_from_zero(gp, rng):
    x = rng.uniform(0, 10, 40)
    y = 3 * x + rng.normal(size=40)
    near, far = (gpl.fit(gp, x + c, y).posterior.predict_y([12 + c]) for c in (0, 55_000))
    assert_allclose([far.mean, far.std], [near.mean, near.std], rtol=1e-6)


@slow
def test_wide_columns_and_large_targets(rng):
    x = rng.uniform(0, 200, (60, 7))
    y = 15_000 + 4000 * np.sin(x[:, 0] / 40) + 5 * x[:, 1] + 100 * rng.normal(size=60)
    raw = gpl.fit(DEFAULT, x, y).posterior.predict_f(x + 5).mean
    scaled = gpl.fit(DEFAULT, (x - x.mean(0)) / x.std(0), (y - y.mean()) / y.std()).posterior
    scaled = scaled.predict_f((x + 5 - x.mean(0)) / x.std(0)).mean
    assert_allclose(raw, scaled * y.std() + y.mean(), rtol=1e-5)


@slow
def test_mauna_loa_forecast():
    year, ppm = mauna_loa()
    known = year < 1996
    band = gpl.fit(co2_model(), year[known], ppm[known]).posterior.predict_y(year[~known])
    assert np.sqrt(np.mean((band.mean - ppm[~known]) ** 2)) < 2


@slow
@pytest.mark.parametrize(
    ("name", "best"),
    [
        ("mcycle", -622.49),
        ("airline", -709.19),
        ("meuse", -1059.16),
        ("uciraw_yacht", -215.47),
        ("uciraw_concrete", -3195.37),
    ],
)
def test_best_known_optima_in_raw_units(name, best, public_data):
    assert (
        gpl.fit(
            DEFAULT, *public_data(name), objective="marginal_likelihood"
        ).log_marginal_likelihood
        > best - 0.5
    )


@slow
def test_published_snelson_optimum(public_data):
    x, y = public_data("snelson")
    fit = gpl.fit(
        gpl.GP(gpl.RBF(), gpl.ZeroMean()), x, y - y.mean(), objective="marginal_likelihood"
    )
    kernel, noise = fit.model.kernel, fit.model.likelihood.variance
    assert_allclose(fit.log_marginal_likelihood, -55.5647, atol=1e-4)
    assert_allclose(
        [kernel.variance, kernel.lengthscale, noise], [0.68328, 0.59676, 0.079595], 1e-3
    )


@slow
@pytest.mark.parametrize(
    ("name", "published"), [("uci_yacht", 0.16 + 0.11), ("uci_concrete", 4.95 + 0.77)]
)
@pytest.mark.exhaustive
def test_published_cross_validated_error(name, published, public_data):
    (x, y), folds = public_data(name), public_data(f"{name}_fold")[1]
    errors = []
    for test in folds == np.unique(folds)[:, None]:
        fit = gpl.fit(gpl.GP(gpl.RBF()), x, np.where(test, np.nan, y))
        errors.append(np.sqrt(np.mean((fit.posterior.predict_f(x).mean - y)[test] ** 2)))
    assert np.mean(errors) < published
