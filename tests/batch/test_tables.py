"""A table in, and the same table out with predictions."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from oracles import conditional, rbf
from scipy.stats import norm

import gpjax_lite as gpl

SCALES = np.array([4.0, 1.5])
GP = gpl.fixed(gpl.GP(gpl.RBF(SCALES).on(["day", "price"]), gpl.ZeroMean(), gpl.Gaussian(0.1)))
COLUMNS = {"by": ["store", "item"], "x": ["price", "day"], "y": "sales", "y_std": "error"}
KINDS = {"pandas": lambda table: table, "polars": pl.from_pandas, "arrow": pa.Table.from_pandas}


def sales(rows, seed):
    rng = np.random.default_rng(seed)
    columns = {
        "store": rng.choice(["north", "south"], rows),
        "item": rng.integers(7, 9, rows),
        "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 30, rows), "D"),
        "price": rng.uniform(0, 5, rows),
        "error": rng.uniform(0.1, 0.3, rows),
        "sales": rng.normal(size=rows),
    }
    return pd.DataFrame(columns, index=rng.permutation(rows) + 100)


HISTORY, FUTURE = sales(50, 0), sales(9, 1)


def dense(row):
    own = HISTORY[(HISTORY.store == row.store) & (HISTORY["item"] == row.item)]
    x = np.c_[(own.day - row.day).dt.days, own.price - row.price]
    train = rbf(x, x, SCALES) + np.diag(0.1 + own.error**2)
    mean, variance = conditional(train, rbf(x, np.zeros((1, 2)), SCALES), 1, own.sales)
    std = np.sqrt(variance.item() + 0.1 + row.error**2)
    return mean.item(), std, *norm(mean.item(), std).interval(0.8)


@pytest.fixture(scope="module")
def fits():
    return gpl.fit_many(GP, gpl.Datasets.from_table(HISTORY, **COLUMNS), progress=False)


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_is_predicted_by_its_own_dataset(kind, path):
    datasets = gpl.Datasets.from_table(KINDS[kind](HISTORY), **COLUMNS)
    gpl.save(path, gpl.fit_many(GP, datasets, progress=False))
    future = KINDS[kind](FUTURE)
    found = gpl.load(path).predict_table(future, 0.8, "error")
    assert type(found) is type(future)
    results = np.transpose([found[name] for name in ("mean", "std", "lower", "upper")])
    assert_allclose(results, list(map(dense, FUTURE.itertuples())), atol=1e-9)


def test_one_fit_keeps_the_callers_rows_and_index(fits):
    own = FUTURE.assign(store="south", item=7)
    found = fits.by_id(("south", 7)).predict_table(own, 0.8, "error")
    pd.testing.assert_frame_equal(found[own.columns], own)
    assert_allclose(found.iloc[:, -4:], list(map(dense, own.itertuples())), atol=1e-9)


def test_results_name_their_columns(fits):
    columns = pd.DataFrame(fits.to_columns())
    assert list(zip(columns.store, columns["item"], strict=True)) == fits.ids.tolist()
    assert (columns["kernel.kernel.lengthscale[price]"] == 1.5).all()
    assert "day: 4, price: 1.5" in repr(fits[0])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (FUTURE.drop(columns="price"), r"lacks the columns \['price'\]"),
        (FUTURE.set_index("store"), "reset_index"),
        (FUTURE.assign(item=99), r"not fitted, such as \('\w+', 99\)"),
        (FUTURE.assign(mean=0), r"already has the columns \['mean'\]"),
        (FUTURE.to_numpy(), "Pass a data frame"),
    ],
)
def test_a_table_that_cannot_serve_is_named(fits, table, message):
    with pytest.raises((ValueError, KeyError, TypeError), match=message):
        fits.predict_table(table, y_std=0.0)
