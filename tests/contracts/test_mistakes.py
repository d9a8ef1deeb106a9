"""A newcomer's usual mistakes get an error that says what to write instead."""

import jax
import numpy as np
import pandas as pd
import pytest

import gpjax_lite as gpl
from gpjax_lite.data.labels import position_of
from gpjax_lite.gp.importance import importance

X = np.linspace(0, 5, 12)
Y = np.sin(X)
GP = gpl.GP(gpl.RBF(1.0, 1.0), gpl.ZeroMean(), gpl.Gaussian(0.1))
TABLE = pd.DataFrame({"id": ["a", "b"] * 6, "t": X, "y": Y})
YEAR = np.timedelta64(1, "Y")


def dates(frequency, count=60, start="1965-01-01"):
    return pd.DataFrame({"day": pd.date_range(start, periods=count, freq=frequency)})


def runs_by_times(kernel):
    runs = np.random.default_rng(0).uniform(size=(4, 2))
    x = np.column_stack([runs.repeat(3, 0), np.tile([0.0, 1, 2], 4)])
    return gpl.GP(kernel, inference=gpl.Kronecker()).condition(x, Y)


MISTAKES = {
    "gp.fit": (lambda: GP.fit(X, Y), r"gpjax_lite\.fit\(gp, x, y\)"),
    "predict": (lambda: GP.condition(X, Y).predict(X), "Use predict_y"),
    "unpacking": (lambda: [*GP.condition(X, Y).predict_y(X)], "Use its mean, std"),
    "another name": (lambda: gpl.Matern, "Matern32"),
    "model class": (lambda: gpl.fit(gpl.GP, X, Y), r"as in GP\("),
    "part class": (lambda: gpl.GP(gpl.RBF(), likelihood=gpl.Bernoulli), r"as in Bernoulli\("),
    "term class": (lambda: gpl.RBF() + gpl.White, r"Write White\(\)"),
    "part out of place": (lambda: gpl.GP(gpl.RBF(), gpl.Gaussian()), "as likelihood="),
    "data as parts": (lambda: gpl.GP(X), "kernel is a ndarray"),
    "seed": (lambda: gpl.fit(GP, X, Y, key=0), r"jax\.random\.key\(0\)"),
    "no key": (lambda: GP.condition(X, Y).sample(X, 5), "it comes first"),
    "x transposed": (lambda: gpl.fit(GP, np.stack([X, X]), Y), r"x\.T"),
    "ys transposed": (lambda: gpl.fit_many(GP, X, np.stack([Y] * 3, 1)), r"ys\.T"),
    "both transposed": (lambda: gpl.fit_many(GP, X[:, None], np.stack([Y] * 3, 1)), r"ys\.T"),
    "long table": (lambda: gpl.fit_many(GP, TABLE), "from_table"),
    "column for name": (
        lambda: gpl.Datasets.from_table(TABLE, by="id", x=TABLE.t, y="y"),
        "column's name",
    ),
    "name for column": (lambda: gpl.fit(GP, X, "y"), "not its name"),
    "gap": (lambda: gpl.fit(GP, {"a": X, "b": np.where(X > 4, np.nan, X)}, Y), "column 'b'"),
    "numbers as text": (lambda: gpl.fit(GP, X, Y.astype(str)), "to_numeric"),
    "dates as text": (lambda: gpl.fit(GP, {"d": ["Jan 1 2000", "Feb 1 2000"]}, [1, 2]), "Parse"),
    "duration as text": (lambda: gpl.Periodic(period="365D"), r"Timedelta\('365D'\)"),
    "exposure as values": (lambda: gpl.Poisson(exposure=TABLE.t), "pass its name"),
    "misspelt id": (lambda: position_of(np.array(["mining", "trade"]), "minnig"), "mean mining"),
    "year for date": (
        lambda: GP.condition(dates("YS", 12, "1970"), Y).predict_y({"day": [1978]}),
        "Pass dates",
    ),
    "runs on a grid": (lambda: runs_by_times(gpl.RBF()), r"\(runs, times\)"),
    "runs in one factor": (
        lambda: runs_by_times(gpl.Matern52().on([0, 1]) * gpl.Matern52().on(2)),
        r"\(runs, times\)",
    ),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_the_error_says_what_to_do(name):
    mistake, advice = MISTAKES[name]
    with pytest.raises((AttributeError, KeyError, TypeError, ValueError), match=advice):
        mistake()


@pytest.mark.parametrize(
    ("frequency", "rows", "unit"),
    [("MS", 12, "Y"), ("QS", 4, "Y"), ("W", 52, "Y"), ("h", 24, "D"), ("h", 168, "W")],
)
def test_a_period_that_counts_rows_of_dates_is_refused(frequency, rows, unit):
    x, y, advice = dates(frequency), np.arange(60.0), rf"timedelta64\(1, '{unit}'\)"
    with pytest.raises(ValueError, match=advice):
        gpl.fit(gpl.forecaster(rows), x, y)
    with pytest.raises(ValueError, match=advice):
        gpl.fit_many(gpl.GP(gpl.Periodic(period=rows)), x, [y, y])


def test_a_year_is_no_period_for_years_as_numbers():
    with pytest.raises(ValueError, match="such as 1 for years"):
        gpl.fit(gpl.forecaster(YEAR), 1990 + X, Y)


@pytest.mark.parametrize(
    ("frequency", "period"), [("D", 7), ("h", 1), ("12h", 14), ("D", 12), ("MS", YEAR), ("D", YEAR)]
)
def test_a_period_in_days_is_accepted(frequency, period):
    gp = gpl.GP(gpl.Periodic(1.0, 1.0, gpl.fixed(period)), gpl.ZeroMean(), gpl.Gaussian(0.1))
    found = gpl.init(gp, dates(frequency, 12), Y).kernel.period
    assert found == pytest.approx(365.2425 if period is YEAR else period)


def test_results_point_to_their_parts():
    fits = gpl.fit_many(GP, X, {"a": Y, "b": -Y}, restarts=0, progress=False)
    assert "a" in fits and "c" not in fits
    with pytest.raises(TypeError, match=r"by_id\('a'\)"):
        fits["a"]
    for name, advice in ("loo", r"posterior\.loo"), ("kernel", r"model\.kernel"):
        with pytest.raises(AttributeError, match=advice):
            getattr(fits[0], name)


def test_an_exposure_has_no_importance_and_no_share_passes_one():
    gp = gpl.GP(gpl.RBF(1.0, 1.0), likelihood=gpl.Poisson(exposure="n"), inference=gpl.Laplace())
    shares = importance(gp.condition({"n": 1 + X, "t": X}, np.arange(12)))
    assert list(shares) == ["t"] and 0.8 < shares["t"] <= 1


def test_an_old_kind_of_key_is_accepted():
    assert GP.sample(jax.random.PRNGKey(0), X).shape == (1, 12)
