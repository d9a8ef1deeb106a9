"""Names, indexes, ids and kinds are matched or refused, on every route."""

import dataclasses
import datetime
import pickle

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gpjax_lite as gpl
from gpjax_lite.sklearn import GPClassifier, GPRegressor

GP = gpl.fixed(gpl.GP(gpl.RBF(3.0), gpl.ZeroMean(), gpl.Gaussian(0.01)))
N = np.arange(12)
Y = np.sin(N / 3)
DAYS = pd.date_range("2021-03-01", periods=12)
TOKYO = DAYS.tz_localize("Asia/Tokyo")
TABLE = pd.DataFrame({"a": N / 2, "b": 7.0 * (N % 5)})
G = gpl.Datasets.from_groups


def many(*arguments, gp=GP, **options):
    return gpl.fit_many(gp, *arguments, progress=False, **options)


KIND_ROUTES = {
    "predict": lambda train, test: GP.condition(train, Y).predict_f(test),
    "update": lambda train, test: GP.condition(train, Y).update(test, Y),
    "gram": GP.kernel,
    "datasets": lambda train, test: many([train, test], [Y, Y]),
    "batch": lambda train, test: many(train, [Y, Y]).predict_f(G([0] * 12, test)),
    "outputs": lambda train, test: GP.condition(gpl.output_rows(train, 1), Y).predict_f(
        gpl.output_rows(test, 1)[:3]
    ),
    "box": lambda train, test: gpl.acquisition.suggest(
        GP, train, Y, test[0], test[-1], minimize=True
    ),
    "estimator": lambda train, test: (
        GPRegressor(GP.kernel, mean=GP.mean, likelihood=GP.likelihood)
        .fit(pd.DataFrame({"t": train}), Y)
        .predict(pd.DataFrame({"t": test}))
    ),
}


@pytest.mark.parametrize("route", KIND_ROUTES)
def test_another_kind_of_column_is_refused(route):
    ticks = DAYS.as_unit("s").astype("int64")
    for train, test in (
        *((DAYS, other) for other in (DAYS - DAYS[0], ticks, N, 2021 + N / 365, TOKYO)),
        (N, DAYS),
        (TOKYO, DAYS),
    ):
        with pytest.raises(ValueError, match="holds .* but .* had"):
            KIND_ROUTES[route](train, test)


def test_numbers_near_the_dates_are_days():
    posterior, days = GP.condition(DAYS, Y), 18_687.0 + N
    expected = posterior.predict_f(DAYS).mean
    assert_allclose(posterior.predict_f(days).mean, expected)
    assert_allclose(jax.jit(lambda x: posterior.predict_f(x).mean)(days), expected)


def test_a_fitted_model_keeps_its_columns(path):
    model = gpl.init(gpl.GP(gpl.RBF() + gpl.Linear(), gpl.LinearMean()), TABLE, Y)
    gpl.save(path, model)
    expected = model.log_marginal_likelihood(TABLE.to_numpy(), Y)
    copies = gpl.load(path), dataclasses.replace(model), model.condition(TABLE, Y).model
    rebuilt = gpl.GP(model.kernel, model.mean, model.likelihood)
    for copy in (model, gpl.fixed(model), rebuilt, *copies):
        assert_allclose(copy.log_marginal_likelihood(TABLE[["b", "a"]], Y), expected, rtol=1e-10)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        model.condition(TABLE.rename(columns={"b": "c"}), Y)
    with pytest.raises(ValueError, match="holds durations"):
        GP.condition(DAYS, Y).model.condition(DAYS - DAYS[0], Y)


def test_values_that_are_given_by_name_follow_their_columns():
    named = gpl.GP(gpl.RBF(pd.Series({"b": 9.0, "a": 2.0})), gpl.LinearMean(TABLE.std()[::-1]))
    plain = gpl.GP(gpl.RBF([2.0, 9.0]), gpl.LinearMean(TABLE.std().to_numpy()))
    expected = plain.log_marginal_likelihood(TABLE, Y)
    assert_allclose(named.log_marginal_likelihood(TABLE, Y), expected)
    assert_allclose(gpl.init(named, TABLE, Y).kernel.lengthscale, [2, 9])


def test_output_rows_keep_names():
    gp = gpl.GP(gpl.RBF([2.0, 9.0]).on(["a", "b"]) * gpl.Coregion(2).on("output"))
    posterior = gp.condition(gpl.output_rows(TABLE, 2), np.c_[Y, -Y].ravel())
    rows = gpl.output_rows(TABLE[["b", "a"]], 2)
    expected = posterior.predict_f(gpl.output_rows(TABLE.to_numpy(), 2)).mean
    for copy in rows, rows[:, :], rows.copy(), pickle.loads(pickle.dumps(rows)):
        assert_allclose(posterior.predict_f(copy).mean, expected)


def test_an_index_is_no_column_and_a_series_keeps_its_name():
    table = TABLE[["a"]].set_axis(N**2)
    posterior = GP.condition(pa.Table.from_pandas(table), Y)
    assert posterior.log_marginal_likelihood == GP.log_marginal_likelihood(table, Y)
    with pytest.raises(ValueError, match=r"lacks the columns \['a'\]"):
        posterior.predict_f(TABLE.b)


X, SERIES = pd.Series(N / 2), pd.Series(Y)
INDEX_ROUTES = {
    "y": lambda other: GP.condition(X, other),
    "y_std": lambda other: GP.condition(N, SERIES, abs(other)),
    "new y_std": lambda other: GP.condition(N, Y).predict_y(X, abs(other)),
    "update": lambda other: GP.condition(N, Y).update(X, other),
    "dict": lambda other: GP.condition({"a": X}, other),
    "rows": lambda other: GP.condition([row for _, row in TABLE.iterrows()], other),
    "score": lambda other: GPRegressor().score(TABLE, other),
    "groups": lambda other: G(other > 0, N, SERIES),
    "wide": lambda other: many(X, pd.DataFrame({"a": other, "b": other})),
    "own": lambda other: many({"a": X, "b": X}, {"b": other, "a": SERIES}),
    "batch y_std": lambda other: many(N, [SERIES, SERIES], y_std=[SERIES**2, abs(other)]),
    "regressor": lambda other: GPRegressor().fit(TABLE, other),
    "classifier": lambda other: GPClassifier().fit(TABLE, other > 0),
}


@pytest.mark.parametrize("route", INDEX_ROUTES)
def test_rows_with_other_labels_are_refused(route):
    for other in SERIES[::-1], SERIES.set_axis(N + 1):
        with pytest.raises(ValueError, match="different (orders|indexes)"):
            INDEX_ROUTES[route](other)


def test_wide_tables_of_x_and_y_pair_up_by_name():
    xs = pd.DataFrame({"b": N / 2, "a": N * 2.0})
    fits = many(xs, pd.DataFrame({"a": Y, "b": -Y}))
    expected = [GP.log_marginal_likelihood(xs.a, Y), GP.log_marginal_likelihood(xs.b, -Y)]
    assert_allclose(fits.log_marginal_likelihood, expected)


def test_values_of_a_batch_follow_their_ids(path):
    means = gpl.each({"c": 3.0, "b": 2.0, "a": 1.0})
    gp = dataclasses.replace(GP, mean=gpl.ConstantMean(gpl.fixed(means)))
    fits = many(N, {"a": Y, "b": Y, "c": Y}, gp=gp)
    assert_array_equal(fits.model.mean.value, [1, 2, 3])
    gpl.save(path, fits.model)
    for model in fits.model, gpl.load(path), gpl.GP(GP.kernel, fits.model.mean, GP.likelihood):
        assert_array_equal(many(N, {"c": Y, "a": Y}, gp=model).model.mean.value, [3, 1])
    with pytest.raises(ValueError, match="none for 1 of these datasets, such as 'd'"):
        many(N, {"a": Y, "b": Y, "d": Y}, gp=fits.model)


def test_ids_of_time_match_in_any_type(path):
    day = pd.Series(DAYS[:2].as_unit("ns").repeat(6))
    tokyo = day.dt.tz_localize("Asia/Tokyo")
    for ids, same, second in (
        (day, day.dt.as_unit("s"), datetime.date(2021, 3, 2)),
        (day - day[0], (day - day[0]).dt.as_unit("ms"), pd.Timedelta("1D")),
        (day.dt.to_period("D"), day.dt.to_period("D"), pd.Period("2021-03-02")),
        (tokyo, pl.from_pandas(tokyo), TOKYO[1].tz_convert("UTC")),
    ):
        gpl.save(path, many(G(ids, N, Y)))
        fits = gpl.load(path)
        expected = GP.condition(N[6:], Y[6:]).predict_f(N[:6]).mean
        assert_allclose(fits.by_id(second).predict_f(N[:6]).mean, expected)
        assert_allclose(fits.predict_f(G(same[::-1], N.tolist())).mean[1], expected)
    with pytest.raises(KeyError, match="not fitted"):
        fits.predict_f(G(day, N))


def test_the_estimators_read_dates_at_any_resolution():
    table = pd.DataFrame({"t": DAYS.as_unit("ns"), "u": N % 2})
    estimator = GPRegressor(GP.kernel, mean=GP.mean, likelihood=GP.likelihood).fit(table, Y)
    expected = GP.condition(np.c_[N, N % 2], Y).predict_f(np.c_[N, N % 2]).mean
    assert_allclose(estimator.predict(table.astype({"t": "M8[s]"})), expected, atol=1e-9)
