import numpy as np
import pandas as pd
import pytest
import scipy.stats

import gpjax_lite as gpl

YEAR = np.timedelta64(1, "Y")


@pytest.mark.parametrize("power", [0.0, 0.5, 2.0])
def test_yeo_johnson_matches_scipy(power):
    y, transform = np.array([-7.0, -0.1, 0.0, 0.3, 40.0]), gpl.YeoJohnson(power, 2.0)
    z = scipy.stats.yeojohnson(y / 2, power)
    np.testing.assert_allclose(transform(y), z, atol=1e-12)
    np.testing.assert_allclose(transform.inverse(z), y, atol=1e-12)
    slopes = (scipy.stats.yeojohnson((y + 1e-7) / 2, power) - z) / 1e-7
    plain = gpl.GP(gpl.RBF()).log_marginal_likelihood(np.arange(5.0), z)
    found = gpl.GP(gpl.RBF(), transform=transform).log_marginal_likelihood(np.arange(5.0), y)
    np.testing.assert_allclose(found, plain + np.log(slopes).sum(), atol=1e-5)


@pytest.mark.parametrize("level", [400.0, 0.0])
def test_it_forecasts_trend_and_season_from_dates_whatever_the_sign_or_unit(level):
    """The yardstick is least squares on the true terms, which the forecaster is not told."""
    month, dates = np.arange(72), pd.date_range("2019-01-01", periods=72, freq="MS")
    terms = np.c_[np.ones(72), month, np.sin(month * np.pi / 6), np.cos(month * np.pi / 6)]
    scores = []
    for seed in range(8):
        y = terms @ [level, 0.8, 20, 0] + np.random.default_rng(seed).normal(0, 2, 72)
        band = gpl.fit(gpl.forecaster(YEAR), dates[:60], y[:60]).predict_y(dates[60:])
        ideal, (lower, upper) = terms[60:] @ np.linalg.lstsq(terms[:60], y[:60])[0], band.interval()
        inside = (lower < y[60:]) & (y[60:] < upper)
        scores.append([abs(band.mean - y[60:]), abs(ideal - y[60:]), inside, upper - lower])
    error, least, coverage, width = np.mean(scores, (0, 2))
    assert error < 1.5 * least < 3 and coverage > 0.9 and width < 20
    scaled = gpl.fit(gpl.forecaster(YEAR), dates[:60], 1e6 * y[:60]).predict_y(dates[60:])
    np.testing.assert_allclose(scaled.mean, 1e6 * band.mean, rtol=1e-4)


def test_further_columns_have_to_be_named():
    with pytest.raises(ValueError, match="covariates="):
        gpl.fit(gpl.forecaster(12), np.ones((30, 2)), np.ones(30))
    with pytest.raises(ValueError, match="period is 0"):
        gpl.forecaster(0)


@pytest.mark.slow
def test_it_beats_the_winner_of_m3_on_quarterly_series(public_file):
    table = pd.read_csv(public_file("many_m3"))
    table = table[table.id.str.startswith("Q")]
    table = table.assign(x=table.groupby("id").cumcount())
    is_test = table.groupby("id").cumcount(ascending=False) < 8
    train = table[~is_test]
    fits = gpl.fit_many(gpl.forecaster(4), gpl.Datasets.from_table(train, by="id", x="x", y="y"))
    test = fits.predict_table(table[is_test])
    scale = train.groupby("id").y.diff(4).abs().groupby(train.id).mean()
    assert ((test.y - test["mean"]).abs().groupby(test.id).mean() / scale).mean() < 1.087
    assert test.y.between(test.lower, test.upper).mean() > 0.9
