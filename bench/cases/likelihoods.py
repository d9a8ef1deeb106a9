"""Binary classification by Laplace's approximation, against scikit-learn's."""

import numpy as np

from bench.harness import OURS, Case


def _labels(n, d):
    """Training and test halves, with a smooth log odds."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2 * n, d))
    odds = 4 * np.sin(1.5 * x @ np.linspace(1, 0.2, d)) + 2 * x[:, 0] * x[:, -1]
    y = (rng.logistic(size=2 * n) < odds).astype(float)
    return x[:n], y[:n], x[n:], y[n:]


def _scores(evidence, chance, y):
    loss = -np.log(np.where(y == 1, chance, 1 - chance)).mean()
    return {"evidence": evidence, "log loss": loss}


def ours(n, d, tune):
    import gpjax_lite as gpl

    x, y, x_test, y_test = _labels(n, d)
    kernel, mean = (gpl.RBF(), gpl.ConstantMean()) if tune else (gpl.RBF(1, 9), gpl.ZeroMean())
    gp = gpl.GP(kernel, mean, gpl.Bernoulli(), gpl.Laplace())

    def work():
        posterior = gpl.fit(gp, x, y, progress=False).posterior if tune else gp.condition(x, y)
        chance = np.asarray(posterior.predict_y(x_test).mean)
        return _scores(posterior.log_marginal_likelihood, chance, y_test)

    return work


def sklearn(n, d, tune):
    from sklearn.gaussian_process import GaussianProcessClassifier
    from sklearn.gaussian_process.kernels import RBF

    x, y, x_test, y_test = _labels(n, d)
    options = {} if tune else {"optimizer": None}
    model = GaussianProcessClassifier(1.0 * RBF(np.ones(d)) if tune else 9.0 * RBF(1.0), **options)

    def work():
        chance = model.fit(x, y).predict_proba(x_test)[:, 1]
        return _scores(model.log_marginal_likelihood_value_, chance, y_test)

    return work


CASES = [
    Case(
        "Laplace classification, given values, n = 2,000",
        {OURS: ours, "sklearn": sklearn},
        {"n": 2000, "d": 2, "tune": False},
        agree=("evidence",),
        required=2.0,
    ),
    *(
        Case(
            f"Laplace classification, default fit, d = {d}, n = 2,000",
            {OURS: ours, "sklearn": sklearn},
            {"n": 2000, "d": d, "tune": True},
            required=2.0,
        )
        for d in (2, 5)
    ),
]
