"""Laplace's approximation at given parameter values, against dense NumPy and scikit-learn."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize, special, stats
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

import gpjax_lite as gpl

RNG = np.random.default_rng(1)
X, NEW = np.sort(RNG.uniform(0, 6, 24)), np.array([0.5, 2.2, 7.0])
CURVE = np.sin(X) + 0.2 * RNG.normal(size=24)
CASES = {
    "Bernoulli": (gpl.Bernoulli(), 1.0 * (CURVE > 0.1)),
    "Categorical": (gpl.Categorical(3, [0.3, 0.0, -0.2]), 1.0 * np.digitize(CURVE, [-0.4, 0.4])),
    "Poisson": (gpl.Poisson(), 1.0 * RNG.poisson(np.exp(2 + 3 * CURVE))),
    "StudentT": (gpl.StudentT(4.0, 0.2), CURVE + 5 * (np.arange(24) % 9 == 4)),
    "Heteroscedastic": (gpl.Heteroscedastic(gpl.RBF(2.0), gpl.ConstantMean(-3.0)), CURVE),
}


def cases(*quick):
    """Each name, with each way to make its model."""
    plain = [pytest.param(n, model, marks=() if n in quick else pytest.mark.slow) for n in CASES]
    names = "Bernoulli", "Categorical", "Poisson"
    return plain + [pytest.param(n, corrected, marks=pytest.mark.slow) for n in names]


def model(likelihood, lengthscale=1.2, variance=3.0, mean=0.4):
    return gpl.GP(gpl.RBF(lengthscale, variance), gpl.ConstantMean(mean), likelihood, gpl.Laplace())


def corrected(likelihood, *values, **named):
    plain = model(likelihood, *values, **named)
    return gpl.GP(plain.kernel, plain.mean, likelihood, gpl.Laplace(corrected=True))


def gram(a, b):
    return 3 * np.exp(-((a[:, None] - b) ** 2) / (2 * 1.2**2))


class Noise(gpl.AbstractLikelihood):
    variance: float

    def log_prob(self, y, f):
        return jax.scipy.stats.norm.logpdf(y, f, self.variance**0.5)


def test_evidence_gradient_and_probabilities_match_scikit_learn(rng):
    x = rng.normal(size=(300, 2))  # enough rows for several tiles
    y = np.sin(2 * x[:, 0]) + x[:, 1] + rng.logistic(size=300) / 3 > 0
    theirs = GaussianProcessClassifier(9.0 * kernels.RBF([0.8, 2.0]), optimizer=None).fit(x, y)
    value, slopes = theirs.log_marginal_likelihood(theirs.kernel_.theta, eval_gradient=True)
    gp = model(gpl.Bernoulli(), np.array([0.8, 2.0]), 9.0, 0.0)
    found, gradient = jax.value_and_grad(lambda gp: gp.log_marginal_likelihood(x, y))(gp)
    assert found == pytest.approx(value, abs=1e-7)
    in_logs = np.r_[gradient.kernel.variance * 9, gradient.kernel.lengthscale * np.array([0.8, 2])]
    np.testing.assert_allclose(in_logs, slopes, rtol=1e-6)
    posterior = gp.condition(x, y)
    assert posterior.log_marginal_likelihood == pytest.approx(value, abs=1e-7)
    chance = theirs.predict_proba(x[:9] + 0.1)[:, 1]
    np.testing.assert_allclose(posterior.predict_y(x[:9] + 0.1).mean, chance, atol=5e-4)


def test_a_gaussian_density_gives_exact_inference():
    kernel, y = gpl.RBF(1.2, 3.0) + gpl.White(0.02), np.where(X < 0.5, np.nan, CURVE)
    std = np.linspace(0, 0.3, 24)
    exact = gpl.GP(kernel, likelihood=gpl.Gaussian(0.1), inference=gpl.Laplace())
    exact = exact.condition(X, y, std)
    own = gpl.GP(kernel, likelihood=Noise(0.1), inference=gpl.Laplace()).condition(X, y, std)
    assert isinstance(exact.model.inference, gpl.Exact)
    assert own.log_marginal_likelihood == pytest.approx(exact.log_marginal_likelihood)
    for found, expected in (
        (own.predict_f(NEW, full_cov=True), exact.predict_f(NEW, full_cov=True)),
        (own.loo().latent.with_noise(0.1), exact.loo()),
    ):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-8), found, expected)


def test_categorical_matches_dense_algebra():
    likelihood, y = CASES["Categorical"]
    prior, hot, f = np.kron(gram(X, X), np.eye(3)), np.eye(3)[y.astype(int)], np.zeros(72)
    for _ in range(30):
        chance = special.softmax(f.reshape(24, 3) + np.asarray(likelihood.offsets), axis=1)
        curvature = linalg.block_diag(*(np.diag(p) - np.outer(p, p) for p in chance))
        system = np.eye(72) + curvature @ prior
        weights = np.linalg.solve(system, curvature @ f + (hot - chance).ravel())
        f = prior @ weights
    evidence = (hot * np.log(chance)).sum() - (weights @ f + np.linalg.slogdet(system)[1]) / 2
    cross = np.kron(gram(NEW, X), np.eye(3))
    mean = (cross @ weights).reshape(3, 3) + 0.4
    joint = np.kron(gram(NEW, NEW), np.eye(3))
    joint -= cross @ np.linalg.solve(system, curvature) @ cross.T
    blocks = joint.reshape(3, 3, 3, 3)

    posterior = model(likelihood).condition(X, y)
    assert posterior.log_marginal_likelihood == pytest.approx(evidence)
    latent = posterior.predict_f(NEW, full_cov=True)
    np.testing.assert_allclose(latent.mean, mean, atol=1e-7)
    np.testing.assert_allclose(latent.variance, np.diag(joint).reshape(3, 3), atol=1e-7)
    np.testing.assert_allclose(latent.covariance, np.einsum("icjc->cij", blocks), atol=1e-7)
    prediction = posterior.predict_y(NEW)
    np.testing.assert_allclose(prediction.latent.covariance, np.einsum("icid->icd", blocks), 1e-6)
    draws = np.asarray(posterior.sample(jax.random.key(0), NEW, 40_000))
    np.testing.assert_allclose(np.cov(draws.reshape(-1, 9).T), joint, atol=0.08)
    averaged = special.softmax(draws + np.asarray(likelihood.offsets), axis=2).mean(0)
    np.testing.assert_allclose(prediction.mean, averaged, atol=0.01)


@pytest.mark.slow
def test_two_classes_are_a_bernoulli_of_twice_the_variance():
    y = np.where(X < 0.5, np.nan, CASES["Bernoulli"][1])
    two = model(gpl.Categorical(offsets=[0, 0.4]), variance=1.5).condition(X, y)
    one = model(gpl.Bernoulli()).condition(X, y)
    assert two.log_marginal_likelihood == pytest.approx(one.log_marginal_likelihood)
    np.testing.assert_allclose(two.loo().mean[:, 1], one.loo().mean, atol=1e-3)


@pytest.mark.slow
def test_student_t_finds_a_maximum_and_ignores_outliers():
    likelihood, y = CASES["StudentT"]
    f = np.asarray(model(likelihood).condition(X, y).predict_f(X).mean)
    slope = 5 * (y - f) / (4 * 0.2**2 + (y - f) ** 2)
    np.testing.assert_allclose(0.4 + gram(X, X) @ slope, f, atol=1e-6)
    clean = model(gpl.Gaussian(0.2**2)).condition(X, np.where(y == CURVE, y, np.nan))
    np.testing.assert_allclose(f, clean.predict_f(X).mean, atol=0.1)


@pytest.mark.parametrize(("name", "make"), cases())
def test_derivatives_match_finite_differences(name, make, rng):
    likelihood, y = CASES[name]
    y = np.where(np.arange(24) == 7, np.nan, y)
    start = make(likelihood), jnp.asarray(X)
    direction = jax.tree.map(lambda v: rng.normal(size=v.shape), start)

    def outputs(t):
        gp, x = jax.tree.map(lambda v, d: v + t * d, start, direction)
        latent = gp.condition(x, y).predict_f(NEW)
        return gp.log_marginal_likelihood(x, y) + latent.mean.sum() + latent.variance.sum()

    both = jax.jit(jax.value_and_grad(outputs))
    np.testing.assert_allclose(both(0.0)[1], (both(1e-5)[0] - both(-1e-5)[0]) / 2e-5, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [model, corrected])
def test_second_derivatives(make):
    y = CASES["Poisson"][1]

    def evidence(lengthscale):
        return make(gpl.Poisson(), lengthscale).log_marginal_likelihood(X, y)

    both = jax.jit(lambda t: jax.jvp(jax.grad(evidence), (t,), (1.0,)))
    np.testing.assert_allclose(both(1.2)[1], (both(1.2001)[0] - both(1.1999)[0]) / 2e-4, 1e-5)


@pytest.mark.parametrize(("name", "make"), cases("Heteroscedastic"))
def test_padding_has_no_effect_and_float32_stays_close(name, make):
    likelihood, y = CASES[name]
    gp = make(likelihood)
    padded = (np.r_[v, np.full(3, fill)].astype("f4") for v, fill in ((X, 2.0), (y, np.nan)))
    narrow, wide = gp.condition(*padded), gp.condition(X, y)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(narrow.state)} == {"float32", "bool"}
    np.testing.assert_allclose(narrow.log_marginal_likelihood, wide.log_marginal_likelihood, 1e-3)
    found, expected = narrow.predict_f(NEW), wide.predict_f(NEW)
    assert found.mean.shape == ((3, 3) if name == "Categorical" else (3,))
    np.testing.assert_allclose(found.mean, expected.mean, atol=0.02)
    np.testing.assert_allclose(found.variance, expected.variance, rtol=0.02)


@pytest.mark.parametrize("make", [model, pytest.param(corrected, marks=pytest.mark.slow)])
def test_no_rows_give_the_prior_and_traced_bad_labels_give_nan(make):
    gp, ys = make(gpl.Bernoulli()), jnp.array([[np.nan, np.nan], [1, np.nan], [1, 2]])

    def summary(y):
        posterior = gp.condition(X[:2], y)
        return posterior.log_marginal_likelihood, posterior.predict_f(NEW)

    evidence, latent = jax.jit(jax.vmap(summary))(ys)
    assert evidence[0] == pytest.approx(0, abs=1e-12) and -1 < evidence[1] < 0
    assert np.isnan(evidence[2]) and np.isnan(latent.mean[2]).all()
    np.testing.assert_allclose([latent.mean[0], latent.variance[0]], [[0.4] * 3, [3] * 3])


def test_huge_counts_far_from_the_prior_mean():
    y = np.round(1e8 * np.exp(np.sin(X)))
    gp = gpl.GP(gpl.Matern32(1.0, 50.0), gpl.ZeroMean(), gpl.Poisson(), gpl.Laplace())
    np.testing.assert_allclose(gp.condition(X, y).predict_f(X).mean, np.log(y), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("make", [model, corrected])
def test_the_gpu_program_has_no_callback_and_no_rough_product(make):
    likelihood, y = CASES["Categorical"]
    x, y = X.astype("f4"), y.astype("f4")
    gp = jax.tree.map(lambda v: v.astype("f4"), make(likelihood))
    gradient = jax.jit(jax.grad(lambda gp: gp.log_marginal_likelihood(x, y)))
    text = gradient.trace(gp).lower(lowering_platforms=("cuda",)).as_text()
    assert "callback" not in text
    assert all("HIGHEST" in line for line in text.splitlines() if "dot_general" in line)


def test_the_correction_is_the_best_gaussian_for_counts():
    x, y = np.array([0.0, 1, 2.5, 4]), np.array([0.0, 0, 3, 0])
    prior, lower = gram(x, x), np.tril_indices(4)

    def parts(z):
        root = np.zeros((4, 4))
        root[lower] = z[4:]
        return z[:4], root @ root.T

    def loss(z):
        mean, covariance = parts(z)
        expected = y * mean - np.exp(mean + np.diag(covariance) / 2) - special.gammaln(y + 1)
        ratio = np.linalg.solve(prior, covariance)
        distance = (mean - 0.4) @ np.linalg.solve(prior, mean - 0.4)
        return (np.trace(ratio) + distance - 4 - np.linalg.slogdet(ratio)[1]) / 2 - expected.sum()

    best = optimize.minimize(loss, np.r_[np.zeros(4), np.eye(4)[lower]], tol=1e-9)
    posterior = corrected(gpl.Poisson()).condition(x, y)
    latent = posterior.predict_f(x, full_cov=True)
    assert posterior.log_marginal_likelihood == pytest.approx(-best.fun, abs=1e-8)
    np.testing.assert_allclose(latent.mean, parts(best.x)[0], atol=1e-5)
    np.testing.assert_allclose(latent.covariance, parts(best.x)[1], atol=1e-5)


class Probit(gpl.AbstractLikelihood):
    log_concave = True

    def log_prob(self, y, f):
        return jax.scipy.special.log_ndtr((2 * y - 1) * f)


@pytest.mark.parametrize(
    ("likelihood", "link", "level"),
    [
        (gpl.Bernoulli(), special.expit, -4.0),
        pytest.param(Probit(), special.ndtr, -3.0, marks=pytest.mark.slow),
    ],
)
def test_the_correction_calibrates_a_rare_class(likelihood, link, level, rng):
    """The exact posterior comes from weighing draws of the prior by their likelihood."""
    y = 1.0 * (np.arange(24) == 9)
    chances = link(rng.multivariate_normal(np.full(24, level), gram(X, X), 200_000))
    weights = np.where(y, chances, 1 - chances).prod(1)
    exact = (weights @ chances).mean() / weights.sum()
    found, plain = (make(likelihood, mean=level).condition(X, y) for make in (corrected, model))
    assert found.predict_y(X).mean.mean() == pytest.approx(exact, rel=0.1)
    assert plain.predict_y(X).mean.mean() > 1.3 * exact
    shortfall = np.log(weights.mean()) - found.log_marginal_likelihood
    assert shortfall > 0
    if isinstance(likelihood, gpl.Bernoulli):  # The shifts of others are right to first order only.
        assert shortfall < 0.25


def test_the_corrected_evidence_does_not_reward_a_huge_variance():
    """With independent rows, the exact evidence is a product of integrals in one variable."""
    y, f = 1.0 * (np.arange(24) == 9), np.linspace(-150, 150, 30_001)
    chance = np.trapezoid(special.expit(f) * stats.norm.pdf(f, -12, 200**0.5), f)
    exact = np.log(chance) + 23 * np.log1p(-chance)
    values = {"lengthscale": 1e-5, "variance": 200.0, "mean": -12.0}
    bound, plain = (
        make(gpl.Bernoulli(), **values).condition(X, y).log_marginal_likelihood
        for make in (corrected, model)
    )
    assert bound < exact < plain - 3


@pytest.mark.slow
def test_two_corrected_classes_are_a_bernoulli_of_twice_the_variance():
    y = np.where(X < 0.5, np.nan, CASES["Bernoulli"][1])
    two = corrected(gpl.Categorical(offsets=[0, 0.4]), variance=1.5).condition(X, y)
    one = corrected(gpl.Bernoulli()).condition(X, y)
    assert two.log_marginal_likelihood == pytest.approx(one.log_marginal_likelihood)
    np.testing.assert_allclose(two.loo().mean[:, 1], one.loo().mean, atol=1e-3)


def test_a_likelihood_that_is_not_log_concave_is_not_corrected():
    likelihood, y = CASES["StudentT"]
    found, plain = (make(likelihood).log_marginal_likelihood(X, y) for make in (corrected, model))
    assert found == plain
