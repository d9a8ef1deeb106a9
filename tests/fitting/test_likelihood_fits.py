"""Default fits with each likelihood, judged on data that they have not seen."""

import jax
import numpy as np
import pytest
from scipy import special
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessClassifier, kernels

import gpjax_lite as gpl

GRID = np.linspace(0.3, 9.7, 133)


def model(likelihood):
    return gpl.GP(gpl.Matern52(), likelihood=likelihood, inference=gpl.Laplace())


def fit(likelihood, x, y, rows=133, **options):
    """Padded, so that data sets of one width share a compilation."""
    x = np.reshape(x, (len(x), -1))
    x, y = np.pad(x, ((0, rows - len(x)), (0, 0))), np.r_[y, np.full(rows - len(y), np.nan)]
    return gpl.fit(model(likelihood), x, y, **options)


def log_loss(result, x, y):
    return -float(result.posterior.predict_y(x).log_prob(y).mean())


@pytest.mark.slow
def test_nearly_separable_classes_stay_calibrated(rng):
    x = rng.normal(size=(1000, 2))
    y = x[:, 0] + x[:, 1] > 0
    result = fit(gpl.Bernoulli(), x[:100], y[:100], rows=200)
    plain = fit(gpl.Bernoulli(), x[:100], y[:100], rows=200, objective="marginal_likelihood")
    assert (result.on_bound, plain.on_bound) == ([], ["kernel.variance"])
    # Without its bound, plain Laplace gives about 0.2.
    assert log_loss(result, x[100:], y[100:]) < log_loss(plain, x[100:], y[100:]) < 0.12

    moved = fit(gpl.Bernoulli(), x[:100] * [1e4, 1e-3] + 5e4, ~y[:100], rows=200)
    np.testing.assert_allclose(moved.log_marginal_likelihood, result.log_marginal_likelihood, 1e-4)
    one_class = fit(gpl.Bernoulli(), x[:100], np.ones(100), rows=200)
    assert one_class.posterior.predict_y(x[100:]).mean.min() > 0.95


@pytest.mark.parametrize(
    "likelihood",
    [
        gpl.Bernoulli(),
        pytest.param(gpl.Poisson(), marks=pytest.mark.slow),
        pytest.param(gpl.Categorical(2), marks=pytest.mark.slow),
    ],
)
def test_isolated_events_are_predicted_at_their_rate(likelihood):
    """Jeffreys's prior on a constant rate gives (events + ½) / rows."""
    x = np.linspace(0, 10, 60)
    for rows in ([], [30], [10, 30], [5, 17, 30, 44, 52]):
        result = gpl.fit(model(likelihood), x, 1.0 * np.isin(np.arange(60), rows))
        rate = np.reshape(result.posterior.predict_y(GRID).mean, (len(GRID), -1))[:, -1]
        assert result.converged and not result.on_bound
        assert max(len(rows) - 0.5, 0.1) < 60 * rate.mean() < len(rows) + 1
        assert 60 * rate.max() < 2 * (len(rows) + 0.5)


@pytest.mark.slow
def test_a_rare_class_is_calibrated_and_beats_scikit_learn(rng):
    xs, new = rng.normal(size=(4, 250, 3)), rng.normal(size=(2000, 3))
    ys = rng.uniform(size=(4, 250)) < special.expit(2 * xs[..., 0] - 5.5)
    truth = special.expit(2 * new[:, 0] - 5.5)
    fits = gpl.fit_many(model(gpl.Bernoulli()), list(xs), list(1.0 * ys))
    ours = np.asarray(fits.predict_y(new).mean)
    np.testing.assert_allclose(fits[0].posterior.predict_y(new).mean, ours[0], rtol=1e-4)
    peer = GaussianProcessClassifier(1.0 * kernels.RBF())
    theirs = np.array(
        [peer.fit(x, y).predict_proba(new)[:, 1] for x, y in zip(xs, ys, strict=True)]
    )
    scores = [np.mean(truth * np.log(p) + (1 - truth) * np.log1p(-p)) for p in (ours, theirs)]
    assert ours.mean() == pytest.approx(truth.mean(), rel=0.3) and scores[0] > scores[1]

    more = fits[0].posterior.update(xs[1], 1.0 * ys[1]).predict_y(new).mean
    assert more.mean() == pytest.approx(ys[:2].mean(), rel=0.3)


def test_banana(public_data):
    """Each half predicts the other. One is far noisier, so alone it rewards timid predictions."""
    x, y = public_data("banana_400")
    peer, ours, theirs = GaussianProcessClassifier(1.0 * kernels.Matern([1, 1], nu=2.5)), 0, 0
    for seen in np.arange(400) % 2 == [[0], [1]]:
        chances = peer.fit(x[seen], y[seen]).predict_proba(x[~seen])
        theirs -= np.log(chances[range(200), y[~seen].astype(int)]).mean()
        ours += log_loss(fit(gpl.Bernoulli(), x[seen], y[seen], rows=200), x[~seen], y[~seen])
        plain = fit(gpl.Bernoulli(), x[seen], y[seen], rows=200, objective="marginal_likelihood")
        assert plain.log_marginal_likelihood > peer.log_marginal_likelihood_value_
    assert ours < theirs


@pytest.mark.slow
def test_pima(public_data):
    x, y = public_data("pima")
    result = gpl.fit(model(gpl.Bernoulli()), x[:200], y[:200])
    assert log_loss(result, x[200:], y[200:]) < 0.48  # The class frequencies alone give 0.63.
    assert np.mean((result.posterior.predict_y(x[200:]).mean > 0.5) != y[200:]) < 0.23


@pytest.mark.slow
def test_three_classes_without_an_argument(rng):
    x = rng.uniform(0, 10, 400)
    chances = special.softmax(np.c_[3 * np.sin(x), 3 * np.cos(x), 0 * x], axis=1)
    y = rng.multinomial(1, chances).argmax(1)
    result = gpl.fit(model(gpl.Categorical()), x[:120], y[:120])
    assert log_loss(result, x[120:], y[120:]) < -np.log(chances[range(400), y])[120:].mean() + 0.1
    assert result.model.likelihood.latent_count == 3


@pytest.mark.slow
def test_counts_of_any_size(rng, public_data):
    for level in (-1, 2, 12):
        rate = np.exp(level + np.sin(GRID))
        latent = fit(gpl.Poisson(), GRID, rng.poisson(rate)).posterior.predict_f(GRID)
        assert gpl.metrics.rmse(latent, np.log(rate)) < min(0.6, np.exp(-level / 2))
    x, y = public_data("coal")
    early, late = fit(gpl.Poisson(), x, y).posterior.predict_y([1870, 1920]).mean
    assert 2.5 < early < 4 and 0.5 < late < 1.2


@pytest.mark.slow
def test_student_t_recovers_a_curve_among_gross_outliers(rng):
    y = np.sin(GRID) + 0.1 * rng.normal(size=133)
    y[rng.permutation(133)[:13]] += 8 * rng.normal(size=13)
    robust, plain = (
        gpl.metrics.rmse(fit(likelihood, GRID, y).posterior.predict_f(GRID), np.sin(GRID))
        for likelihood in (gpl.StudentT(), gpl.Gaussian())
    )
    assert robust < 0.05 and plain > 0.2
    scaled = fit(gpl.StudentT(), GRID, 1e3 * y + 1e6).posterior.predict_f(GRID)
    np.testing.assert_allclose(
        gpl.metrics.rmse(scaled, 1e3 * np.sin(GRID) + 1e6), 1e3 * robust, 0.01
    )


@pytest.mark.slow
def test_heteroscedastic_intervals_cover_in_quiet_and_noisy_parts(rng):
    std, inside = 0.03 * np.exp(0.3 * GRID), []
    for _ in range(12):
        y = np.sin(GRID) + std * rng.normal(size=133)
        lower, upper = fit(gpl.Heteroscedastic(), GRID, y).posterior.predict_y(GRID).interval(0.9)
        inside.append(np.diff(norm.cdf([lower, upper], np.sin(GRID), std), axis=0)[0])
    for half in np.array_split(np.array(inside), 2, axis=1):
        assert half.mean() == pytest.approx(0.9, abs=0.05)


@pytest.mark.slow
def test_heteroscedastic_beats_constant_noise_on_mcycle(rng, public_data):
    x, y = public_data("mcycle")
    folds, scores, inside = rng.permutation(133) % 5, np.zeros((2, 133)), np.zeros(133)
    for held_out in folds == np.arange(5)[:, None]:
        for i, likelihood in enumerate((gpl.Gaussian(), gpl.Heteroscedastic())):
            prediction = fit(likelihood, x, np.where(held_out, np.nan, y)).posterior.predict_y(x)
            scores[i, held_out] = prediction.log_prob(y)[held_out]
        lower, upper = prediction.interval(0.9)
        inside[held_out] = ((lower < y) & (y < upper))[held_out]
    assert scores[1].mean() > scores[0].mean() + 0.25
    quiet = x[:, 0] < 14
    assert 0.8 < inside[quiet].mean() < 1 and 0.85 < inside[~quiet].mean() < 0.96


@pytest.mark.slow
def test_a_users_likelihood_fits_raw_data(rng):
    class Gamma(gpl.AbstractLikelihood):
        shape: float = 1.0

        def log_prob(self, y, f):
            return jax.scipy.stats.gamma.logpdf(y, self.shape, scale=jax.numpy.exp(f) / self.shape)

    level = 9 + np.sin(GRID)
    result = fit(Gamma(), GRID, rng.gamma(20, np.exp(level) / 20))
    assert 14 < result.model.likelihood.shape < 28
    assert gpl.metrics.rmse(result.posterior.predict_f(GRID), level) < 0.1


@pytest.mark.slow
def test_a_batch_predicts_as_its_members_do(rng):
    xs = [np.sort(rng.uniform(0, 10, n)) for n in (30, 28, 27)]
    ys = [np.digitize(x + rng.normal(size=len(x)), [3, 7][: 1 + i]) for i, x in enumerate(xs)]
    fits = gpl.fit_many(model(gpl.Categorical()), xs, ys)
    prediction = fits.predict_y(np.array([1.0, 5.0, 9.0, 9.5]))
    assert fits.converged.all() and prediction.mean.shape == (3, 4, 3)
    assert prediction.mean[0, :, 2].max() < 0.01  # a class that this dataset lacks
    np.testing.assert_array_equal(prediction.mean[1].argmax(1), [0, 1, 2, 2])
    single, y = fits[1].posterior.predict_y([1.0, 5.0, 9.0, 9.5]), np.array([0, 2, 1, 2])
    np.testing.assert_allclose(prediction.log_prob(y)[1], single.log_prob(y), rtol=1e-5)
