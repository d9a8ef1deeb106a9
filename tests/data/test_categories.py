"""Columns of text or categories are inputs with no order."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpjax_lite as gpl

OFFSETS = {"north": 0.0, "south": 4.0, "east": -3.0, "west": 1.0}
RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"t": RNG.uniform(0, 6, 48), "site": np.resize(list(OFFSETS), 48)})
Y = (np.sin(TABLE.t) + TABLE.site.map(OFFSETS) + RNG.normal(0, 0.05, 48)).to_numpy()
GIVEN = gpl.GP(gpl.RBF([1.5, 2.0]) + gpl.Linear(0.3, 0.1, 0.0), likelihood=gpl.Gaussian(0.1))


def covariance(a, b):
    same = np.equal.outer(a.site.to_numpy(object), b.site.to_numpy(object)).astype(float)
    r2 = np.subtract.outer(a.t.to_numpy(), b.t.to_numpy()) ** 2 / 1.5**2 + (1 - same) / 2**2
    return np.exp(-r2 / 2) + 0.1 + 0.3 * (np.outer(a.t, b.t) + same)


def expected_mean(table, y, new):
    noisy = covariance(table, table) + 0.1 * np.eye(len(y))
    return covariance(new, table) @ np.linalg.solve(noisy, y)


@pytest.mark.parametrize(
    "form",
    [
        lambda table: table,
        lambda table: table.astype({"site": "category"}),
        lambda table: table.to_dict("records"),
        lambda table: pl.DataFrame(table.to_dict("list")),
        lambda table: pl.DataFrame(table.to_dict("list")).cast({"site": pl.Categorical}),
        lambda table: pa.table(table.astype({"site": "category"})),
    ],
)
def test_levels_are_matched_by_name_and_are_all_equally_far_apart(form):
    new = pd.DataFrame({"site": ["west", "abroad", "east", "zoo"], "t": [1.0, 2.0, 3.0, 2.0]})
    found = GIVEN.condition(form(TABLE), Y).predict_f(form(new))
    np.testing.assert_allclose(found.mean, expected_mean(TABLE, Y, new), atol=1e-9)


def test_an_update_adds_levels():
    old, new = (TABLE[(TABLE.site == "east") == flag] for flag in (False, True))
    posterior = GIVEN.condition(old, Y[old.index]).update(new, Y[new.index])
    np.testing.assert_allclose(posterior.predict_f(new).mean, expected_mean(TABLE, Y, new))


def test_whole_numbers_mean_the_same_without_their_category_type():
    coded = TABLE.assign(site=TABLE.site.map({"north": 70, "south": 3, "east": 12, "west": 5}))
    posterior = GIVEN.condition(coded.astype({"site": "category"}), Y)
    for rows in (coded, coded.to_numpy()):
        np.testing.assert_allclose(posterior.predict_f(rows).mean, expected_mean(TABLE, Y, TABLE))


def test_a_fit_ignores_the_spelling_of_levels_and_widens_for_a_new_one(path):
    gp = gpl.GP(gpl.Matern52(), mean=gpl.LinearMean())
    new = pd.DataFrame({"t": 2.0, "site": ["south", "moon"]})
    gpl.save(path, gpl.fit(gp, TABLE, Y))
    band = gpl.load(path).predict_y(new)
    assert abs(band.mean[0] - 4 - np.sin(2)) < 0.15 and band.std[0] < 0.15 and band.std[1] > 1.5
    backward = [table.assign(site=table.site.str[::-1]) for table in (TABLE, new)]
    other = gpl.fit(gp, backward[0], Y).predict_y(backward[1])
    np.testing.assert_allclose([other.mean, other.std], [band.mean, band.std], rtol=1e-6)


def test_random_features_follow_the_kernel():
    posterior, new = GIVEN.condition(TABLE, Y), {"t": [1.0, 1.0], "site": ["west", "moon"]}
    draws = posterior.sample_functions(jax.random.key(0), 2000)(new)
    np.testing.assert_allclose(draws.std(0), posterior.predict_f(new).std, rtol=0.15)


@pytest.mark.parametrize("text", ["2024-01-0{}", "{}/1/2024", "{}.5", "$1,20{}", "{}", "Jan 202{}"])
def test_dates_and_numbers_left_as_text_are_refused(text):
    column = [text.format(i) for i in range(1, 6)] + ["n/a"]
    with pytest.raises(TypeError, match="looks like numbers or dates"):
        gpl.GP(gpl.RBF()).condition({"c": column}, np.arange(6.0))


def test_what_needs_an_order_is_refused():
    with pytest.raises(gpl.Unsupported, match="Periodic needs numbers.*'site'"):
        gpl.GP(gpl.Periodic()).condition(TABLE, Y)
    with pytest.raises(gpl.Unsupported, match="categories"):
        gpl.GP(gpl.RBF(), inference=gpl.KISS(8)).condition(TABLE, Y)
    with pytest.raises(gpl.Unsupported):
        gpl.GP(gpl.Matern32().on("site"), inference=gpl.StateSpace()).condition(TABLE, Y)
    with pytest.raises(ValueError, match="holds numbers, but the training data had categories"):
        GIVEN.condition(TABLE, Y).predict_f({"t": [1.0], "site": [2]})
    with pytest.raises(ValueError, match="nan in row 1"):
        GIVEN.condition(TABLE, Y).predict_f({"t": [1.0, 2.0], "site": ["west", None]})
