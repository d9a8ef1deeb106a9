"""Every form of data is read alike, and bad data are named."""

import datetime
import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import evidence, rbf

import gpjax_lite as gpl

GP = gpl.GP(gpl.RBF(3.0), gpl.ZeroMean(), gpl.Gaussian(0.1))
X = np.arange(11) ** 2 // 4 + np.arange(11)
Y = np.array([3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5])
EXPECTED = evidence(rbf(X, X, 3) + 0.1 * np.eye(11), Y)
DATES = np.datetime64("2020-01-01") + X.astype("m8[D]")

FORMS = {
    "lists": (X.tolist(), Y.tolist()),
    "columns": (X[:, None], Y[:, None]),
    "jax": (jnp.asarray(X), jnp.asarray(Y, float)),
    "pandas": (pd.DataFrame({"a": X}), pd.Series(Y)),
    "nullable": (pd.Series([*X, 99], dtype="Int64"), pd.Series([*Y, None], dtype="Float64")),
    "masked": (np.r_[X, 99], np.ma.masked_equal(np.r_[Y, -1], -1)),
    "days": (DATES, Y),
    "nanoseconds": (DATES.astype("datetime64[ns]"), Y),
    "time zone": (pd.Series(DATES).dt.tz_localize("Asia/Tokyo"), Y),
    "date objects": (DATES.tolist(), Y),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_data_gives_one_result(form):
    found = GP.log_marginal_likelihood(*FORMS[form])
    assert found.shape == () and found.dtype == np.float64
    assert_allclose(found, EXPECTED, rtol=1e-10)


def test_polars_nulls_dates_and_column_names():
    pl = pytest.importorskip("polars")
    with_null = pl.DataFrame({"a": [*X.tolist(), 99]}), pl.Series([*Y.tolist(), None])
    for x, y in with_null, (pl.DataFrame({"day": DATES}), Y):
        assert_allclose(GP.log_marginal_likelihood(x, y), EXPECTED, rtol=1e-10)
    posterior = GP.condition(pd.DataFrame({"a": X, "b": Y}), Y)
    found = posterior.predict_f(pl.DataFrame({"c": X, "b": Y, "a": X}))
    assert_allclose(found.mean, posterior.predict_f(np.column_stack([X, Y])).mean)


@pytest.mark.parametrize(
    "week", [datetime.timedelta(weeks=1), np.timedelta64(168, "h"), pd.Timedelta("7D")]
)
def test_durations_become_days(week):
    assert gpl.Periodic(period=week).period == 7
    assert gpl.RBF(gpl.fixed(week)).lengthscale == 7


def test_columns_are_matched_by_name():
    table = pd.DataFrame({"a": X, "b": Y})
    posterior = GP.condition(table, Y)
    expected = posterior.predict_f(table.to_numpy()).mean
    assert_allclose(posterior.predict_f(table[["b", "a"]]).mean, expected)
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        posterior.predict_f(table.rename(columns={"b": "c"}))
    with pytest.raises(ValueError, match=r"shape \(2,\).*shape \(11, 2\)"):
        posterior.predict_f(np.zeros(2))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([0, np.nan], [1, 2]), "x has nan in row 1"),
        (([0, np.inf], [1, 2]), "x has inf in row 1"),
        ((np.array(["2020", "NaT"], "datetime64[s]"), [1, 2]), "NaT"),
        (([0, 1], [1, -np.inf]), "y has -inf in row 1"),
        (([0, 1], [1, 2, 3]), r"y has shape \(3,\), but there are 2"),
        (([0, 1], np.ones((2, 2, 2))), r"y has shape \(2, 2, 2\)"),
        ((np.ones((2, 1, 1)), [1, 2]), r"x has shape \(2, 1, 1\)"),
        (([[0, 1], [2]], [1, 2]), "unequal length"),
        (([0, 1], [1, 2], [0.1, -0.1]), "y_std has -0.1"),
        (([0, 1], [1, 2], [0.1, np.nan]), "y_std has nan"),
        ((["a", "b"], [1, 2]), "x holds the text"),
        ((pd.Series([0, 1]), pd.Series([1, 2], index=[1, 0])), "different orders"),
        ((np.array([2**60, 2**60 + 1]), np.ones(2, np.float32)), "too close"),
    ],
)
def test_bad_data_are_named(arguments, message):
    for call in (GP.log_marginal_likelihood, GP.condition):
        with pytest.raises((ValueError, TypeError), match=message):
            call(*arguments)


def test_shapes_are_checked_under_jit():
    with pytest.raises(ValueError, match=r"y has shape \(3,\)"):
        jax.jit(gpl.GP.log_marginal_likelihood)(GP, np.zeros(2), np.zeros(3))


def test_float32_only_when_every_array_is():
    x, y = X.astype(np.float32), Y.astype(np.float32)
    assert GP.condition(x, y).predict_y(x).variance.dtype == np.float32
    assert GP.log_marginal_likelihood(x, Y.astype(float)).dtype == np.float64


def test_32_bit_mode_is_respected_and_fits():
    script = """
import jax, numpy as np, gpjax_lite as gpl
jax.config.update("jax_disable_most_optimizations", True)
x = np.linspace(0, 10, 50)
fit = gpl.fit(gpl.GP(gpl.RBF()), x, np.sin(x))
band = fit.posterior.predict_y(x + 0.1)
assert not jax.config.jax_enable_x64 and band.mean.dtype == np.float32 and fit.converged
assert np.abs(band.mean - np.sin(x + 0.1)).max() < 0.02 and (band.variance > 0).all()
"""
    environment = os.environ | {"JAX_ENABLE_X64": "0"}
    subprocess.run([sys.executable, "-W", "error", "-c", script], env=environment, check=True)
