"""Fits to rare classes and small counts, beside scikit-learn: `python -m bench.rare_events`.

Arguments choose among the tables: binary, classes, counts and real.
"""

import sys
import warnings

import numpy as np
from scipy import optimize, special, stats
from sklearn import datasets
from sklearn.gaussian_process import GaussianProcessClassifier, kernels
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import gpjax_lite as gpl
from bench.harness import Absent, load_table

REPEATS = {30: 30, 100: 15, 300: 6, 1000: 3}  # data sets for each number of rows
PREVALENCES = (0.01, 0.03, 0.1, 0.5)
SIGNALS = (  # The data sets take these in turn.
    lambda x: 2 * x[:, 0],
    lambda x: 2 * np.sin(2 * x[:, 0]) + x[:, 1],
    lambda x: 0 * x[:, 0],
)
NEW = np.random.default_rng(0).normal(size=(1000, 2))


def ours(likelihood, xs, ys, new):
    gp = gpl.GP(gpl.Matern52(), likelihood=likelihood, inference=gpl.Laplace())
    with warnings.catch_warnings(action="ignore"):  # of data sets without an event
        fits = gpl.fit_many(gp, list(xs), [1.0 * y for y in ys], progress=False)
    if not fits.converged.all():
        print(f"  ({np.sum(~fits.converged)} of {len(xs)} did not converge)")
    return fits.predict_y(new)


def theirs(x, y, new):
    model = GaussianProcessClassifier(kernels.ConstantKernel() * kernels.Matern(nu=2.5))
    with warnings.catch_warnings(action="ignore"):
        return make_pipeline(StandardScaler(), model).fit(x, y).predict_proba(new)


def chances(signal, prevalence, classes):
    """Class probabilities as a function of x. The last class has this prevalence."""

    def at(x, offset):
        common = [0 * x[:, 0], 2 * x[:, 1]][: classes - 1]
        return special.softmax(np.column_stack([*common, offset + signal(x)]), axis=1)

    offset = optimize.brentq(lambda b: at(NEW, b)[:, -1].mean() - prevalence, -30, 30)
    return lambda x: at(x, offset)


def labelled(rng, truth, rows):
    """Rows in which every class occurs, as scikit-learn needs."""
    while True:
        x = rng.normal(size=(rows, 2))
        drawn = rng.multinomial(1, truth(x))
        if drawn.any(0).all():
            return x, drawn.argmax(1)


def prevalence_table(likelihood, classes, sizes):
    print("rows  prevalence  in sample   mean rate: ours, sklearn   log loss: ours, sklearn")
    for rows in sizes:
        for prevalence in PREVALENCES:
            rng = np.random.default_rng([rows, round(100 * prevalence)])
            truths = [chances(SIGNALS[i % 3], prevalence, classes) for i in range(REPEATS[rows])]
            xs, ys = zip(*(labelled(rng, truth, rows) for truth in truths), strict=True)
            found = np.asarray(ours(likelihood, xs, ys, NEW).mean)
            found = np.stack([1 - found, found], axis=-1) if classes == 2 else found
            both = np.array([found, [theirs(x, y, NEW) for x, y in zip(xs, ys, strict=True)]])
            truth = np.array([truth(NEW) for truth in truths])
            rate = both[..., -1].mean((1, 2))
            loss = -(truth * np.log(both.clip(1e-12))).sum(-1).mean((1, 2))
            print(
                f"{rows:4}{prevalence:12.2f}{np.mean(np.array(ys) == classes - 1):11.3f}"
                f"{rate[0]:18.3f}{rate[1]:9.3f}{loss[0]:17.4f}{loss[1]:9.4f}",
                flush=True,
            )


def binary():
    prevalence_table(gpl.Bernoulli(), 2, REPEATS)


def classes():
    prevalence_table(gpl.Categorical(3), 3, (30, 100, 300))


def counts():
    """scikit-learn has no GP for counts, so the baseline is a constant rate."""
    print("rows        rate  in sample   mean rate: ours   log loss: ours, constant, truth")
    for rows, repeats in REPEATS.items():
        for level in PREVALENCES:
            rng = np.random.default_rng([rows, round(100 * level)])
            signals, xs = SIGNALS * (repeats // 3), rng.normal(size=(repeats, rows, 2))
            pairs = zip(signals, xs, strict=True)
            rates = np.exp([signal(np.vstack([NEW, x])) / 2 for signal, x in pairs])
            rates *= level / rates[:, : len(NEW)].mean(1, keepdims=True)
            held_out, ys = np.split(rng.poisson(rates), [len(NEW)], axis=1)
            found = ours(gpl.Poisson(), xs, ys, NEW)
            constant = (ys.sum(1, keepdims=True) + 0.5) / rows
            others = (stats.poisson.logpmf(held_out, r) for r in (constant, rates[:, : len(NEW)]))
            loss = [-np.mean(scores) for scores in (found.log_prob(held_out), *others)]
            print(
                f"{rows:4}{level:12.2f}{ys.mean():11.3f}{np.mean(found.mean):18.3f}"
                f"{loss[0]:17.4f}{loss[1]:10.4f}{loss[2]:7.4f}",
                flush=True,
            )


def real_sets():
    for name in ("iris", "wine", "breast_cancer"):
        yield name, *getattr(datasets, f"load_{name}")(return_X_y=True)
    x, y = datasets.load_digits(return_X_y=True)
    yield "digits: 8 or not", x, y == 8
    x, y = datasets.load_diabetes(return_X_y=True)
    yield "diabetes: top 5%", x, y > np.quantile(y, 0.95)
    for name in ("pima", "banana_400"):
        try:
            table = load_table(name)
        except Absent:
            continue
        yield name, table[:, :-1], table[:, -1]


def real(splits=6):
    print("data                rows   log loss: ours, sklearn")
    for name, x, y in real_sets():
        y, rng = y.astype(int), np.random.default_rng(0)
        count = int(y.max()) + 1
        for rows in (30, 100):
            orders = (rng.permutation(len(y)) for _ in range(10 * splits))
            orders = np.array([o for o in orders if len(set(y[o[:rows]])) == count][:splits])
            train, test = orders[:, :rows], orders[:, rows : rows + 400]
            likelihood = gpl.Bernoulli() if count == 2 else gpl.Categorical(count)
            found = ours(likelihood, x[train], y[train], list(x[test])).log_prob(y[test])
            other = [
                np.log(theirs(x[a], y[a], x[b])[range(len(b)), y[b]])
                for a, b in zip(train, test, strict=True)
            ]
            print(f"{name:<20}{rows:4}{-np.mean(found):17.3f}{-np.mean(other):9.3f}", flush=True)


if __name__ == "__main__":
    for table in (binary, classes, counts, real):
        if table.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n{table.__name__}")
            table()
