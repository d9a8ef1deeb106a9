"""The scikit-learn estimators beside scikit-learn's own, with a lengthscale for each column."""

import warnings

import numpy as np

from bench.harness import OURS, Case, regression


def our_estimator(task, d):
    from gpjax_lite.sklearn import GPClassifier, GPRegressor

    return GPRegressor() if task == "regression" else GPClassifier()


def their_estimator(task, d):
    from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
    from sklearn.gaussian_process.kernels import Matern, WhiteKernel

    warnings.simplefilter("ignore")
    kernel = 1.0 * Matern(np.ones(d), nu=2.5)
    if task == "regression":
        return GaussianProcessRegressor(kernel + WhiteKernel(), normalize_y=True)
    return GaussianProcessClassifier(kernel)


def cross_validation(estimator):
    def prepare(task, n, d):
        from sklearn.model_selection import cross_val_score

        model, (x, y) = estimator(task, d), regression(n, d)
        scoring = "r2" if task == "regression" else "neg_log_loss"
        if task != "regression":
            y = np.digitize(y, [0] if task == "2 classes" else [-0.5, 0.5])
        return lambda: {scoring: cross_val_score(model, x, y, cv=5, scoring=scoring).mean()}

    return prepare


CASES = [
    Case(
        f"estimator, 5 folds, {task}, n = {n}",
        {OURS: cross_validation(our_estimator), "sklearn": cross_validation(their_estimator)},
        {"task": task, "n": n, "d": 4},
        agree=("r2",) if task == "regression" else ("neg_log_loss",),
        tolerance=0.01 if task == "regression" else 0.2,
    )
    for task, n in (("regression", 400), ("2 classes", 300), ("3 classes", 150))
]
