"""Generated forms of data, routes and methods, against NumPy and against the clean form."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from oracles import conditional, distance, rbf

import gpjax_lite as gpl
from gpjax_lite.sklearn import GPRegressor

ROWS, NOISE = 24, 0.05
START = np.datetime64("2024-03-09T22:00", "s")  # Clocks in New York change within these data.

# With each method, its largest error. None means that only the clean form is an oracle.
METHODS = {
    "Exact": (gpl.Exact(), 1e-6),
    "StateSpace": (gpl.StateSpace(), 1e-6),
    "Kronecker": (gpl.Kronecker(shape=(6, 4)), 1e-6),
    "Iterative": (gpl.Iterative(), 1e-3),
    "SGPR": (gpl.SGPR(gpl.fixed(ROWS)), 1e-3),
    "FITC": (gpl.FITC(gpl.fixed(ROWS)), 1e-3),
    "SVGP": (gpl.SVGP(gpl.fixed(ROWS)), 1e-3),
    "KISS": (gpl.KISS(32), 1e-2),
    "RandomFeatures": (gpl.RandomFeatures(64), None),
    "Laplace": (gpl.Laplace(), 1e-6),
}


def dates(seconds, rng):
    unit = rng.choice(["s", "ms", "us", "ns"])
    return pd.Series((START + seconds.astype("m8[s]")).astype(f"M8[{unit}]"))


def zoned(seconds, rng):
    zone = str(rng.choice(["America/New_York", "Asia/Tokyo", "UTC"]))
    return dates(seconds, rng).dt.tz_localize("UTC").dt.tz_convert(zone)


# How the first column is held, and how many seconds make one unit of it.
KINDS = {
    "epoch": (lambda seconds, rng: pd.Series(1_700_000_000 + seconds), 1),
    "hours": (lambda seconds, rng: pd.Series(seconds / 3600), 3600),
    "dates": (dates, 86_400),
    "zoned": (zoned, 86_400),
    "durations": (lambda seconds, rng: dates(seconds, rng) - START, 86_400),
}
TABLES = {
    "pandas": lambda table: table,
    "polars": pl.from_pandas,
    "arrow": lambda table: pa.Table.from_pandas(table, preserve_index=False),
    "records": lambda table: table.to_dict("records"),
    "tuples": lambda table: list(table.itertuples(index=False)),
    "series": lambda table: [row for _, row in table.astype(object).iterrows()],
}
TARGETS = {
    "array": lambda y: y,
    "list": lambda y: y.tolist(),
    "column": lambda y: y[:, None],
    "polars": pl.Series,
    "arrow": pa.array,
}


def moments(posterior, new):
    latent = posterior.predict_f(new)
    return latent.mean, latent.variance


def fitted(gp, x, y):
    return gpl.fit(gp, x(), y(), progress=False)


def by_update(gp, x, y, new):
    first, rest = slice(0, 16), slice(16, None)
    if not isinstance(gp.inference, gpl.Exact | gpl.StateSpace | gpl.Iterative | gpl.Laplace):
        first, rest = slice(None), slice(0, 0)  # These choose their approximation from the rows.
    posterior = gp.condition(x(first), y(first))
    return moments(posterior.update(x(rest, True), y(rest)) if rest.stop != 0 else posterior, new)


def by_batch(gp, x, y, new):
    fits = gpl.fit_many(
        gp, {"b": x(), "a": x(reordered=True)}, {"b": y(), "a": y()}, progress=False
    )
    return tuple(values[1] for values in moments(fits, {"b": new, "a": new}))


def by_estimator(gp, x, y, new):
    parts = {name: getattr(gp, name) for name in ("mean", "likelihood", "inference")}
    estimator = GPRegressor(gp.kernel, **parts, include_noise=False).fit(x(), np.ravel(y()))
    return moments(estimator.fit_, new)


def by_acquisition(gp, x, y, new):
    posterior = gp.condition(x(), y())
    bound = gpl.acquisition.upper_confidence_bound
    mean, upper = (bound(posterior, minimize=False, deviations=k)(new) for k in (0.0, 1.0))
    return mean, (upper - mean) ** 2


def by_file(gp, x, y, new):
    with tempfile.TemporaryDirectory() as folder:
        gpl.save(Path(folder) / "model.gpl", fitted(gp, x, y).model)
        model = gpl.load(Path(folder) / "model.gpl")
    return moments(model.condition(x(reordered=True), y()), new)


ROUTES = {
    "condition": lambda gp, x, y, new: moments(gp.condition(x(), y()), new),
    "fit": lambda gp, x, y, new: moments(fitted(gp, x, y), new),
    "update": by_update,
    "fit_many": by_batch,
    "estimator": by_estimator,
    "acquisition": by_acquisition,
    "saved model": by_file,
}


def model(name, unit):
    """It reads both columns, so that swapping them, or misreading either, changes its results."""
    hours = 3600 / unit
    kernel = gpl.Matern12(5 * hours).on(0) if name == "StateSpace" else gpl.RBF([5 * hours, 1.5])
    mean = gpl.LinearMean([0.0, 0.4], 0.0, 0.0)
    return gpl.fixed(gpl.GP(kernel, mean, gpl.Gaussian(NOISE), METHODS[name][0]))


def dense(name, x, y, new):
    def gram(a, b):
        if name == "StateSpace":
            return np.exp(-distance(a[:, 0], b[:, 0], 5))
        return rbf(a, b, np.array([5, 1.5]))

    train = gram(x, x) + NOISE * np.eye(len(x))
    change, covariance = conditional(train, gram(x, new), gram(new, new), y - 0.4 * x[:, 1])
    return 0.4 * new[:, 1] + change, np.diag(covariance)


def check(seed):
    """One generated case. Seeds in a row go through every method and every route."""
    rng = np.random.default_rng(seed)
    name, route = list(METHODS)[seed % len(METHODS)], list(ROUTES)[seed % len(ROUTES)]
    kind, target = rng.choice(list(KINDS)), rng.choice(list(TARGETS))
    train, test = rng.choice(list(TABLES), 2)
    column, unit = KINDS[kind]
    axes = 3600 * np.cumsum(rng.integers(2, 6, 6)), np.cumsum(rng.uniform(0.5, 1.5, 4))
    order = rng.permutation(ROWS)
    seconds, other = (axis.ravel()[order] for axis in np.meshgrid(*axes))
    y = np.sin(seconds / 15_000) + 0.4 * other + rng.normal(0, NOISE**0.5, ROWS)
    new = rng.integers(seconds.min(), seconds.max(), 5), rng.uniform(1, 3, 5)

    def table(form, seconds, other, reordered):
        frame = pd.DataFrame({"t": column(seconds, rng), "u": other})
        return TABLES[form](frame.assign(unused=1.0).iloc[:, ::-1] if reordered else frame)

    def x(rows=slice(None), reordered=False):
        return table(train, seconds[rows], other[rows], reordered)

    def targets(rows=slice(None)):
        return TARGETS[target](y[rows])

    found = ROUTES[route](model(name, unit), x, targets, table(test, *new, True))
    clean = np.c_[seconds / 3600, other], y, np.c_[new[0] / 3600, new[1]]
    case = f"seed {seed}: {route}, {name}, {kind} in {train} and {test}, y as {target}"
    expected = moments(model(name, 3600).condition(*clean[:2]), clean[2])
    assert_allclose(found, expected, atol=min(METHODS[name][1] or 1e-6, 1e-3), err_msg=case)
    if tolerance := METHODS[name][1]:
        assert_allclose(found, dense(name, *clean), atol=tolerance, err_msg=case)


@pytest.mark.parametrize(
    "seed", [*range(0, 70, 10), *(pytest.param(i, marks=pytest.mark.slow) for i in range(71, 91))]
)
def test_any_form_by_any_route_gives_the_right_values(seed):
    check(seed)
