import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import scipy.linalg
import scipy.special

import gpjax_lite as gpl
from gpjax_lite.inference.state_space.method import StateSpace
from gpjax_lite.inference.state_space.process import Process
from gpjax_lite.model.kernels.normal_form import sum_of_products
from gpjax_lite.model.kernels.state_space import shortest_lengthscale

slow = pytest.mark.slow
close = functools.partial(np.testing.assert_allclose, rtol=1e-8, atol=1e-9)

SIMPLE = gpl.Matern32(1.3, 2.0)
TREND = gpl.Matern52(1.3, 2.0) + gpl.Linear(0.1, 0.2, 3.0) + gpl.White(0.02)
SEASONAL = (
    gpl.Matern12(9.0) * gpl.Periodic(0.9, period=3.0)
    + gpl.Brownian(0.2) * gpl.Matern32(4.0)
    + gpl.Periodic(0.4, period=5.0)
)


def model(kernel, inference, noise=0.1):
    return gpl.GP(kernel, gpl.ConstantMean(0.3), gpl.Gaussian(noise), inference)


def pair(kernel, noise=0.1, **options):
    return model(kernel, StateSpace(**options), noise), model(kernel, gpl.Exact(), noise)


def messy(seed=0, n=200):
    """Unsorted, with repeated and missing rows, and new points outside, between and on them."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 20, n)
    x[:30] = x[30:60]
    y = np.sin(x) + 0.3 * rng.normal(size=n)
    y[rng.integers(n, size=15)] = np.nan
    new = np.r_[rng.uniform(0, 23, 12), x[:3], np.sort(x[~np.isnan(y)])[49:51], 0, 40, 40]
    return x, y, new


def agree(function, ours, exact, **tolerance):
    found, expected = (jax.tree.leaves(function(each)) for each in (ours, exact))
    for a, b in zip(found, expected, strict=True):
        close(a, b, **tolerance)


@pytest.mark.parametrize(
    "kernel",
    [
        gpl.Matern12(0.7, 2.0) + gpl.Matern32(3.0) + gpl.Matern52(0.2) + gpl.Constant(0.4),
        gpl.Matern52(2.0) * (gpl.Brownian(0.3) + gpl.Polynomial(3, 0.01, 0.5, 2.0)),
        2.0 * gpl.Periodic(1.2, period=3.0) * gpl.Periodic(0.8, period=7.0),
    ],
)
def test_state_space_form_has_the_kernels_covariance(kernel, rng):
    t = rng.uniform(0, 10, 8)

    @jax.jit
    def covariance(t):
        products = sum_of_products(kernel, 1)
        process = Process.of(
            products,
            {f.path: 16 for p in products for f in p if isinstance(f.kernel, gpl.Periodic)},
            t.dtype,
        )
        weights = jnp.concatenate([term.variances for term in process.static] or [t[:0]])
        features = process.features(t)
        return process.gram(jnp.array(-np.inf), t, t) + features.T * weights @ features

    close(covariance(t), kernel(t))


def test_short_steps_keep_their_relative_accuracy():
    lags = np.logspace(-9, 2, 60)
    process = Process.of(sum_of_products(gpl.Matern52(5**0.5), 1), {}, float)
    found = jax.jit(process.variances)(np.zeros(60), lags)
    close(found, scipy.special.gammainc(5, 2 * lags), rtol=1e-11, atol=0)


@pytest.mark.parametrize(
    ("kernel", "parallel"),
    [
        (SIMPLE, False),
        pytest.param(TREND, True, marks=slow),
        pytest.param(SEASONAL, False, marks=slow),
    ],
)
def test_evidence_and_its_gradient_equal_exact(kernel, parallel):
    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1))
    def evidence(gp, y, x, std):
        return gp.log_marginal_likelihood(x, y, std)

    for seed in range(3):
        x, y, _ = messy(seed)
        arguments = {"y": y, "x": x, "std": np.linspace(0, 0.5, len(x))}
        agree(lambda gp, a=arguments: evidence(gp, *a.values()), *pair(kernel, parallel=parallel))


@pytest.mark.parametrize(
    ("kernel", "parallel"),
    [
        (TREND, False),
        pytest.param(SEASONAL, False, marks=slow),
        pytest.param(SIMPLE, True, marks=slow),
    ],
)
def test_posterior_equals_the_dense_formulas(kernel, parallel):
    for seed in range(3):
        x, y, new = messy(seed)
        posterior = model(kernel, StateSpace(parallel=parallel)).condition(x, y)
        seen = ~np.isnan(y)
        gram = np.asarray(kernel(np.r_[x, new]))
        train = gram[:200, :200][seen][:, seen] + 0.1 * np.eye(seen.sum())
        inverse, cross = np.linalg.inv(train), gram[200:, :200][:, seen]
        weights = inverse @ (y[seen] - 0.3)
        covariance = np.asarray(kernel(new, new)) - cross @ inverse @ cross.T
        evidence = weights @ (y[seen] - 0.3) + np.linalg.slogdet(2 * np.pi * train)[1]

        marginals, joint = posterior.predict_f(new), posterior.predict_f(new, full_cov=True)
        close(posterior.log_marginal_likelihood, -evidence / 2)
        close([marginals.mean, joint.mean], 2 * [0.3 + cross @ weights])
        close(marginals.variance, np.diag(covariance))
        close(joint.covariance, covariance)
        held_out = posterior.loo()
        close(np.asarray(held_out.mean)[seen], y[seen] - weights / np.diag(inverse))
        close(np.asarray(held_out.variance)[seen], 1 / np.diag(inverse))
        assert posterior.jitter == 0


@pytest.fixture(scope="module")
def simple_posterior():
    return model(SIMPLE, StateSpace()).condition(*messy()[:2])


def test_many_new_points_in_any_order(simple_posterior, rng):
    new = np.r_[rng.uniform(-5, 25, 2000), rng.normal(7, 0.01, 3000)]
    exact = model(SIMPLE, gpl.Exact()).condition(*messy()[:2])
    agree(lambda posterior: posterior.predict_y(new), simple_posterior, exact)


@slow
@pytest.mark.parametrize(
    "kernel",
    [gpl.Brownian(0.2) * gpl.Matern32(4.0) + gpl.Matern12(0.5) + gpl.Constant(2.0), SIMPLE],
)
def test_derivatives_of_predictions_equal_exact(kernel):
    x, y, new = messy(1)

    @jax.jit
    @functools.partial(jax.value_and_grad, argnums=(0, 1, 2))
    def score(gp, y, new):
        return gp.condition(x, y).predict_y(new).log_prob(jnp.sin(new)).sum()

    agree(lambda gp: score(gp, y, np.r_[new[:12], 0.5, 40]), *pair(kernel), rtol=1e-7)


@slow
@pytest.mark.parametrize(
    ("dtype", "noise", "error"), [(np.float32, 1e-2, 1e-4), (float, 1e-9, 1e-6), (float, 0, 1e-6)]
)
def test_predictions_on_dense_rows_with_little_noise(dtype, noise, error):
    x, new = np.linspace(0, 10, 3000).astype(dtype), np.linspace(0, 10, 777).astype(dtype)
    ours, exact = pair(gpl.Matern52(2.0), noise)
    found = ours.condition(x, np.sin(x)).predict_f(new)
    expected = exact.condition(x.astype(float), np.sin(x)).predict_f(new)
    assert found.mean.dtype == dtype
    close(found.mean, expected.mean, atol=error)
    close(found.variance, expected.variance, atol=error / 100)


def test_no_observations_give_the_prior(simple_posterior):
    posterior = simple_posterior.model.condition(messy()[0], np.full(200, np.nan))
    prediction = posterior.predict_y(np.linspace(-5, 25, 5000))
    assert posterior.log_marginal_likelihood == 0
    close(prediction.mean, 0.3)
    close(prediction.variance, 2.1)


@pytest.mark.parametrize("repeated", [False, True])
def test_without_noise_it_interpolates(repeated):
    x = np.repeat(np.linspace(0, 20, 50), 4) if repeated else np.linspace(0, 20, 200)
    x, new = np.sort(np.roll(x, 1)[1:].tolist() + [21.0]), np.linspace(-1, 22, 5000)
    ours, exact = pair(SIMPLE, noise=0.0)
    posterior, distinct = ours.condition(x, np.sin(x)), np.unique(x)
    expected = exact.condition(distinct, np.sin(distinct))
    agree(lambda p: p.predict_y(new), posterior, expected, atol=1e-6)
    assert (posterior.jitter > 0) == repeated
    assert posterior.jitter < 1e-11
    assert np.isfinite(ours.log_marginal_likelihood(x, np.sin(x)))


def test_float32_is_accurate_on_dense_data_with_an_offset(rng):
    x = (1000 + np.arange(20_000) / 1024).astype(np.float32)
    y = (np.sin(x) + 0.1 * rng.normal(size=len(x))).astype(np.float32)
    gp = model(gpl.Matern52(3.0), StateSpace(), noise=0.01)
    single = gp.log_marginal_likelihood(x, y)
    assert single.dtype == np.float32
    close(single, gp.log_marginal_likelihood(x.astype(float), y.astype(float)), rtol=1e-4)


def test_gpu_program_has_no_callback_rounded_product_or_dense_matrix():
    gp, x = model(SEASONAL, StateSpace(parallel=True)), np.ones(512, np.float32)
    traced = jax.jit(gpl.GP.log_marginal_likelihood).trace(gp, x, x)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text
    assert "x512x512xf" not in text.replace("<", "x")


@pytest.mark.parametrize(
    ("gp", "width", "message"),
    [
        (model(gpl.RBF() + gpl.Matern12(), StateSpace()), 1, "cannot represent RBF.*Exact"),
        (model(gpl.Matern32(), StateSpace()), 2, r"columns \[0, 1\].*Kronecker"),
        (model(gpl.Matern32([1.0, 2.0]), StateSpace()), 1, "lengthscale has shape"),
        (model(gpl.Periodic(0.1), StateSpace(harmonics=8)), 1, "8 harmonics.*Raise harmonics"),
        (model(gpl.Periodic(1e-4), StateSpace()), 1, "1024 harmonics.*Iterative"),
        (model(gpl.Periodic() * gpl.Periodic() * gpl.Periodic(), StateSpace()), 1, "limit"),
        (
            gpl.GP(SIMPLE, likelihood=gpl.Gaussian(kernel=SIMPLE), inference=StateSpace()),
            1,
            "Exact",
        ),
    ],
)
def test_refusals_name_a_remedy(gp, width, message):
    with pytest.raises(ValueError, match=message):
        gp.log_marginal_likelihood(np.ones((5, width)), np.ones(5))


@pytest.mark.parametrize("options", [{"harmonics": 0}, {"harmonics": 2.5}, {"parallel": "yes"}])
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        StateSpace(**options)


@slow
def test_a_short_periodic_lengthscale_is_served_even_if_it_is_traced():
    x, y, _ = messy(n=70)
    ours, exact = pair(gpl.Periodic(0.06, period=3.0))
    agree(jax.grad(lambda gp: gp.log_marginal_likelihood(x, y)), ours, exact, rtol=1e-6)

    def results(gp):
        posterior = gp.condition(x, y)
        latent = posterior.predict_f(x[:5] + 0.01)
        evidence = gp.log_marginal_likelihood(x, y), posterior.log_marginal_likelihood
        return *evidence, latent.mean, latent.variance

    agree(jax.jit(results), ours, exact, rtol=1e-6)
    beyond = jax.jit(gpl.GP.evidence)(pair(gpl.Periodic(0.004, period=3.0))[0], x, y)
    assert np.isfinite(beyond.total()) and beyond.status == gpl.Status.FEW_HARMONICS


@slow
def test_part_of_a_period_with_little_noise_equals_exact(rng):
    x = rng.uniform(0, 2.5, 400)
    y = np.sin(x) + 1e-4 * rng.normal(size=400)
    models = pair(gpl.Periodic(period=2 * np.pi), noise=1e-8)
    agree(lambda gp: gp.log_marginal_likelihood(x, y), *models, rtol=1e-7)


def pulses(rng):
    """A pattern of period 2 that is sharper than a few harmonics resolve."""
    x = np.sort(rng.uniform(0, 20, 120))
    return x, (x % 2 < 0.2) + 0.03 * rng.normal(size=120)


@slow
def test_a_fit_stays_within_the_series_and_says_so(rng):
    x, y = pulses(rng)
    kernel = gpl.Periodic(period=gpl.fixed(2.0))
    with pytest.warns(gpl.ConvergenceWarning, match=r"StateSpace\(harmonics=16\)"):
        fit = gpl.fit(gpl.GP(kernel, inference=StateSpace(harmonics=8)), x, y)
    assert fit.on_bound == ["kernel.lengthscale"]
    found = jax.tree.map(float, fit.model)
    weights = scipy.special.ive(np.arange(-8, 9), found.kernel.lengthscale**-2)
    assert 1e-7 < 1 - weights.sum() < 1e-6  # the share of the variance that the series leaves out

    series = np.cos(np.pi * (x[:, None] - x)[..., None] * np.arange(-8, 9)) @ weights
    gram = found.kernel.variance * series + found.likelihood.variance * np.eye(120)
    close(fit.log_marginal_likelihood, oracles.evidence(gram, y - found.mean.value))


@pytest.mark.parametrize("harmonics", [8, pytest.param(32, marks=slow)])
def test_at_the_harmonic_limit_it_equals_exact(harmonics, rng):
    x, y = pulses(rng)
    kernel = gpl.Periodic(1.002 * shortest_lengthscale(harmonics), period=2.0)
    ours, exact = (gp.condition(x, y) for gp in pair(kernel, harmonics=harmonics))
    agree(lambda posterior: posterior.log_marginal_likelihood, ours, exact, rtol=1e-4)
    agree(lambda posterior: posterior.predict_f(x + 0.05), ours, exact, atol=1e-4)


@slow
def test_with_little_noise_the_error_is_as_documented_and_more_harmonics_remove_it(rng):
    x, y = pulses(rng)
    kernel = gpl.Periodic(1.01 * shortest_lengthscale(8), 15.0, 2.0)

    def error(harmonics):
        gps = pair(kernel, noise=0.007, harmonics=harmonics)
        return abs(np.subtract(*(gp.log_marginal_likelihood(x, y) for gp in gps)))

    assert error(8) < 5e-6 * len(x) * 15.0 / 0.007
    assert error(16) < 1e-6


@slow
def test_second_derivatives_and_those_of_predictions_equal_exact():
    x, y, new = messy()

    def summary(inference):
        def evidence(lengthscale):
            return model(gpl.Matern32(lengthscale), inference).log_marginal_likelihood(x, y)

        def predicted(lengthscale, new):
            prediction = model(gpl.Matern32(lengthscale), inference).condition(x, y).predict_f(new)
            return (prediction.mean + prediction.variance).sum()

        return jax.jit(jax.hessian(evidence))(1.3), jax.jit(jax.grad(predicted, (0, 1)))(1.3, new)

    agree(summary, StateSpace(), gpl.Exact(), rtol=1e-7)


@slow
def test_draws_and_solves_equal_exact_on_a_chosen_column():
    t, y, new = messy(n=70)
    x, new = np.c_[np.cos(t), t], np.c_[new, new][:12]

    def summary(gp):
        posterior = gp.condition(x, y)
        return posterior.sample(jax.random.key(0), new, 3), posterior.smoother_weights(new)

    agree(summary, *pair(SIMPLE.on(1)), atol=1e-7)


@slow
def test_fit_many_finds_the_optima_of_exact():
    xs, ys, _ = zip(*(messy(seed, n) for seed, n in enumerate((150, 140, 135))), strict=True)

    def summary(inference):
        fits = gpl.fit_many(gpl.GP(gpl.Matern32(), inference=inference), list(xs), list(ys))
        assert fits.converged.all()
        return fits.log_marginal_likelihood, fits.predict_f(np.linspace(0, 20, 7))

    agree(summary, StateSpace(), gpl.Exact(), atol=1e-3)


@slow
def test_a_million_points_match_a_banded_solver(rng):
    """Matérn 1/2 has a tridiagonal precision, which gives an oracle at any size."""
    n, noise = 10**6, 0.1
    x = np.cumsum(rng.uniform(0.01, 0.2, n))
    y, decay = np.sin(x) + 0.3 * rng.normal(size=n), np.exp(-np.diff(x) / 1.5)
    fresh = np.r_[1, 1 - decay**2]
    diagonal = 1 / fresh + np.r_[decay**2 / fresh[1:], 0] + 1 / noise
    factor = scipy.linalg.cholesky_banded([np.r_[0, -decay / fresh[1:]], diagonal])
    mean = scipy.linalg.cho_solve_banded((factor, False), y / noise)
    logs = 2 * np.log(factor[1]).sum() + np.log(2 * np.pi * noise * fresh).sum()

    gp = gpl.GP(gpl.Matern12(1.5), gpl.ZeroMean(), gpl.Gaussian(noise), StateSpace())
    close(gp.log_marginal_likelihood(x, y), -(y @ (y - mean) / noise + logs) / 2)
    close(gp.condition(x, y).predict_f(x).mean, mean)
