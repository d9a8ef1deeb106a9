import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, stats

import gpjax_lite as gpl
from gpjax_lite import metrics
from gpjax_lite.model.distributions import AbstractPrediction

MEAN, STD = np.array([0.0, 1.0, -2.0, 5.0]), np.array([1.0, 0.5, 2.0, 0.1])
Y = np.array([0.3, 2.5, -4.0, 5.0])
NORMAL = gpl.Normal(jnp.asarray(MEAN), jnp.asarray(STD**2))
ALL = metrics.rmse, metrics.log_predictive_density, metrics.crps, metrics.coverage


class Logistic(AbstractPrediction):
    mean: jax.Array
    variance: jax.Array

    def quantile(self, probability):
        return self.mean + STD * jax.scipy.special.logit(probability)

    def log_prob(self, y):
        return jax.scipy.stats.logistic.logpdf(y, self.mean, STD)


def crps_by_definition(family):
    def one(y, mean, std):
        law = family(mean, std)
        below = integrate.quad(lambda t: law.cdf(t) ** 2, y - 40 * std, y)[0]
        return below + integrate.quad(lambda t: law.sf(t) ** 2, y, y + 40 * std)[0]

    return np.mean(list(map(one, Y, MEAN, STD, strict=True)))


def test_scores_of_a_gaussian():
    expected = np.sqrt(np.mean((Y - MEAN) ** 2)), stats.norm.logpdf(Y, MEAN, STD).mean()
    found = [metric(NORMAL, Y) for metric in ALL]
    assert_allclose(found, [*expected, crps_by_definition(stats.norm), 0.75])
    assert metrics.coverage(NORMAL, Y, 0.5) == 0.5


def test_crps_of_any_other_prediction():
    logistic = Logistic(jnp.asarray(MEAN), (np.pi * STD) ** 2 / 3)
    assert_allclose(metrics.crps(logistic, Y), crps_by_definition(stats.logistic), rtol=2e-4)


def test_crps_of_a_certain_prediction_is_the_absolute_error():
    certain = gpl.Normal(jnp.asarray(MEAN), jnp.zeros(4))
    assert_allclose(metrics.crps(certain, Y), np.abs(Y - MEAN).mean())


@pytest.mark.parametrize("metric", ALL)
def test_nan_is_skipped_and_each_dataset_gets_a_score(metric):
    batch = jax.tree.map(lambda v: jnp.stack([v, v]), NORMAL)
    expected = metric(NORMAL, Y[:, None]), metric(NORMAL.marginal(slice(3)), Y[:3])
    assert_allclose(jax.jit(metric)(batch, np.stack([Y, [*Y[:3], np.nan]])), expected)


def test_bad_input_is_refused():
    with pytest.raises(ValueError, match=r"y has shape \(3,\)"):
        metrics.rmse(NORMAL, Y[:3])
    with pytest.raises(TypeError, match="what predict_y or loo returns"):
        metrics.rmse(Y, NORMAL)
