"""One small dataset with a gap, and the evidence of an RBF model on it in NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from oracles import rbf
from scipy import stats

import gpjax_lite as gpl

_rng = np.random.default_rng(1)
X = np.sort(_rng.uniform(0, 10, 40))
Y = 5 + 2 * np.sin(X) + 0.3 * _rng.normal(size=40)
Y[7] = np.nan
SEEN_X, SEEN_Y = X[~np.isnan(Y)], Y[~np.isnan(Y)]
NEW = np.array([-1.0, 4.2, 12.0])


@dataclasses.dataclass(frozen=True)
class LogNormal:
    centre: float

    def log_prob(self, value):
        return jax.scipy.stats.norm.logpdf(jnp.log(value), self.centre) - jnp.log(value)


def covariance(lengthscale, variance, noise):
    return variance * rbf(SEEN_X, SEEN_X, lengthscale) + noise * np.eye(len(SEEN_X))


def evidence(lengthscale, variance, noise, mean):
    return stats.multivariate_normal.logpdf(
        SEEN_Y - mean, cov=covariance(lengthscale, variance, noise)
    )


def values(gp):
    return np.array(
        [gp.kernel.lengthscale, gp.kernel.variance, gp.likelihood.variance, gp.mean.value]
    )


def with_priors_and_bounds():
    kernel = gpl.RBF(gpl.param(1.5, prior=LogNormal(0.3)), gpl.param(2.0, bounds=(0.5, 9.0)))
    return gpl.GP(kernel, gpl.ConstantMean(gpl.param(4.0, (None, 20.0))), gpl.Gaussian(0.1))
