"""`suggest` on mixed spaces, with failures, constraints and runs in parallel."""

import datetime
import itertools

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpjax_lite as gpl
from gpjax_lite.acquisition import pad, suggest

GP = gpl.GP(gpl.Matern52())
SPACE = {
    "lower": {"rate": 1e-5, "layers": 1},
    "upper": {"rate": 1.0, "layers": 8},
    "log": "rate",
    "integer": "layers",
    "categories": {"optimiser": ["sgd", "adam", "lion"]},
    "minimize": True,
}
RUNS = {"optimiser": ["adam", "sgd"], "rate": [1e-3, 0.1], "layers": [2, 5]}


def loss(rate, layers, optimiser):
    value = (np.log10(rate) + 3) ** 2 + (layers - 5) ** 2 / 10 + (optimiser != "lion")
    return None if rate > 0.01 else value


@pytest.mark.parametrize("table", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_table_gives_a_table_of_its_own_kind_and_types(table):
    x = table(RUNS)
    found = suggest(GP, x, [1, 2], count=3, **SPACE)
    assert type(found) is type(x) and found.shape == (3, 3)
    assert list(found.schema if table is pa.table else found.dtypes) == list(
        x.schema if table is pa.table else x.dtypes
    )
    assert suggest(GP, x[:0], [], **SPACE).shape == (1, 3)


def test_dicts_give_dicts_and_dates_give_dates():
    rows = pd.DataFrame(RUNS).to_dict("records")
    point = suggest(GP, rows, [1, 2], **SPACE)
    assert point == suggest(GP, RUNS, [1, 2], **SPACE)
    assert [type(v) for v in point.values()] == [str, float, int]
    days = pd.date_range("2024-01-01", periods=9, tz="Asia/Tokyo")
    x = pd.DataFrame({"day": days[:1], "on": True, "size": pd.Categorical([8], [8, 64])})
    found = suggest(GP, x, [1], {"day": days[0]}, {"day": days[-1]}, minimize=True, count=9)
    assert (found.dtypes[:2] == x.dtypes[:2]).all() and found.day.between(*days[[0, -1]]).all()
    assert set(found.on) == {False, True} and set(found["size"]) == {8, 64}


@pytest.mark.parametrize("seed", range(5))
def test_random_points_stay_in_the_space_and_never_repeat(seed):
    rng = np.random.default_rng(seed)
    low, count = rng.integers(1, 100), rng.integers(1, 9)
    space = {"integer": 0, "log": [0] * (seed % 2), "categories": {1: [0.5, -3]}, "minimize": True}
    arguments = GP, np.zeros((0, 2)), [], [low - 0.5], [low + count - 0.5]
    found = suggest(*arguments, count=2 * count, key=jax.random.key(seed), **space)
    assert set(map(tuple, found)) == set(itertools.product(range(low, low + count), [0.5, -3]))
    with pytest.raises(ValueError, match="Every point"):
        suggest(*arguments, pending=found, **space)


def test_after_nothing_but_failures_it_looks_elsewhere():
    x = np.linspace(0, 0.5, 6)
    assert suggest(GP, x, [None] * 6, 0, 1, minimize=True) > 0.7


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"upper": {"rate": 1e-6, "layers": 8}}, r"x\['rate'\] has the range"),
        ({"upper": {"rate": 1, "layers": 1.9}, "lower": [0.1, 1.1]}, "holds an integer"),
        ({"lower": {"rate": 0, "layers": 1}}, "above 0"),
        ({"lower": {"rate": 0.1}}, "lower has"),
        ({"lower": None}, "need their ranges"),
        ({"categories": {"optimiser": ["sgd"]}}, "'adam', which is not among"),
        ({"categories": {"optimiser": []}}, "list of its choices"),
        ({"log": "lr"}, "names the column 'lr'"),
        ({"log": "optimiser"}, "plain numbers"),
        ({"constraints": [1, 2, 3]}, "constraints has shape"),
        ({"pending": {"rate": 0.1}}, "pending lacks"),
        ({"count": 0}, "count is 0"),
    ],
)
def test_bad_spaces(change, message):
    with pytest.raises(ValueError, match=message):
        suggest(GP, pd.DataFrame(RUNS), [1, 2], **SPACE | change)


@pytest.mark.slow
def test_it_solves_a_mixed_problem_with_failures_in_batches():
    runs = []
    for _ in range(12):
        runs += suggest(GP, runs, [loss(**run) for run in runs], count=3, **SPACE)
    values = np.array([loss(**run) for run in runs], float)
    assert len({tuple(run.values()) for run in runs}) == 36
    assert np.nanmin(values) < 1e-3 and np.isnan(values).mean() < 0.3  # 0.4 by random search


@pytest.mark.slow
@pytest.mark.parametrize("noise", [gpl.Gaussian(), gpl.Gaussian(gpl.fixed(0.0))])
def test_an_optimum_on_the_edge_is_evaluated_once(noise):
    x, gp = np.array([0.1, 0.35, 0.6, 0.8]), gpl.GP(gpl.Matern52(), likelihood=noise)
    for _ in range(12):
        x = np.r_[x, suggest(gp, x, 5 - 2 * x, 0, 1, minimize=True)]
    assert x[4] == 1 and np.diff(np.sort(x)).min() > 1e-4


@pytest.mark.slow
def test_pending_points_padding_and_noise():
    x = np.array([0.0, 0.3, 0.55, 1.0])
    y = np.cos(9 * x)
    first = suggest(GP, x, y, 0, 1, minimize=True)
    assert first == suggest(GP, *pad(x, y), 0, 1, minimize=True)
    assert abs(suggest(GP, x, y, 0, 1, minimize=True, pending=first) - first) > 0.02
    again = suggest(GP, [0, 1, 2, 2], [5, 3, 1, 1.2], 0, 2, integer=0, minimize=True)
    assert again in (0, 1, 2)


@pytest.mark.slow
@pytest.mark.parametrize("acquisition", ["log_expected_improvement", "upper_confidence_bound"])
def test_a_constraint_moves_the_optimum_even_from_an_infeasible_start(acquisition):
    x = np.array([0.7, 0.8, 0.95])
    for _ in range(10):
        limit = np.sin(3 * x - 0.9) * (x < 0.6) + x * (x >= 0.6)
        options = {"minimize": False, "constraints": limit, "acquisition": acquisition}
        x = np.r_[x, suggest(GP, x, np.sin(x), 0, 1, **options)]
    assert x[x <= 0.3].max() > 0.29


@pytest.mark.slow
def test_a_column_in_which_the_model_refuses_fractions_is_whole():
    gp = gpl.GP(gpl.Matern52().on(0) * gpl.Coregion(3).on(1))
    x = np.c_[np.linspace(0, 1, 9), np.arange(9) % 3]
    found = suggest(gp, x, np.sin(5 * x[:, 0]) + x[:, 1], 0, [1, 2], minimize=True, count=3)
    assert set(found[:, 1]) <= {0, 1, 2}


TYPED = {
    "pandas": (pd.concat, pd.DataFrame({"c": pd.Categorical([16], [16, 32, 64]), "n": np.int8(1)})),
    "polars": (
        pl.concat,
        pl.DataFrame({"c": ["a"], "n": [1]}, {"c": pl.Enum([*"abc"]), "n": pl.UInt8}),
    ),
    "arrow": (
        pa.concat_tables,
        pa.table({"c": pa.array(["a"], pa.large_string()), "n": pa.array([1], pa.uint8())}),
    ),
}


@pytest.mark.parametrize("library", TYPED)
def test_tables_join_until_the_space_is_covered(library):
    (join, x), categories = TYPED[library], {"c": [*"abc"]} if library == "arrow" else None
    for _ in range(5):
        options = {"integer": "n", "categories": categories, "minimize": True}
        x = join([x, suggest(GP, x, np.ones(len(x)), 1, 2, **options)])
    assert len(set(zip(np.asarray(x["c"]), np.asarray(x["n"]), strict=True))) == 6


def test_days_booleans_and_tuples_keep_their_kinds():
    days = [datetime.date(2020, 1, day) for day in (1, 2, 3)]
    found = suggest(
        GP, pl.DataFrame({"d": days[:1]}), [1], days[0], days[2], minimize=True, count=2
    )
    assert sorted(found["d"]) == days[1:]
    space, runs = {"categories": {"widths": [(64,), (64, 64)]}, "minimize": True}, []
    for _ in range(4):
        runs.append(suggest(GP, runs, [1] * len(runs), {"on": False}, {"on": True}, **space))
    assert {(run["on"], len(run["widths"])) for run in runs} == {(0, 1), (0, 2), (1, 1), (1, 2)}


def test_with_no_runs_no_column_is_lost():
    choices = {"categories": {"c": ["a", "b"]}, "minimize": True}
    assert list(suggest(GP, pd.DataFrame(), [], 0, {"u": 1}, **choices)) == ["u", "c"]
    with pytest.raises(ValueError, match="as dicts"):
        suggest(GP, [], [], [0, 0], [1, 1], **choices)
    with pytest.raises(TypeError, match="integers"):
        suggest(GP, [], [], 0, 1, minimize=True, integers=0)
