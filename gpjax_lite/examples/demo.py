"""Forecast the Mauna Loa CO₂ record, then a table: `python -m gpjax_lite.examples.demo`."""

import jax
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import gpjax_lite as gpl
from gpjax_lite.examples import mauna_loa

HELD_OUT_FROM = 1996
PICTURE = "forecast.png"


def co2_model() -> gpl.GP:
    """A smooth trend, a yearly season whose shape drifts, a random walk, and noise.

    `python -m bench.co2_backtest` chose it, from forecasts of the years before those held out here.
    """
    trend = gpl.RBF(lengthscale=50.0)
    season = gpl.RBF(lengthscale=100.0) * gpl.Periodic(period=gpl.fixed(1.0))
    walk = gpl.Matern12(lengthscale=gpl.fixed(100.0))  # Over decades, it does not return.
    return gpl.GP(trend + season + walk)


def forecast() -> None:
    year, ppm = mauna_loa()
    known = year < HELD_OUT_FROM
    fit = gpl.fit(co2_model(), year[known], ppm[known])
    print(fit)

    held_out = fit.predict_y(year[~known])
    lower, upper = held_out.interval(0.95)
    error = np.sqrt(np.mean((held_out.mean - ppm[~known]) ** 2))
    covered = np.mean((lower < ppm[~known]) & (ppm[~known] < upper))
    print(f"\nHeld out from {HELD_OUT_FROM}: RMSE {error:.2f} ppm, {covered:.0%} in the 95% band")

    grid = np.linspace(1988, 2012, 600)
    band = fit.predict_y(grid)
    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    axes.fill_between(grid, *band.interval(0.95), alpha=0.25, linewidth=0, label="95% band")
    axes.plot(grid, fit.sample(jax.random.key(0), grid, 4).T, "C0", lw=0.5, alpha=0.6)
    axes.plot(grid, band.mean, "C0", label="mean, and four draws")
    axes.plot(year[known], ppm[known], "k.", markersize=3, label="training")
    axes.plot(year[~known], ppm[~known], "C3.", markersize=3, label="held out")
    axes.set(xlim=(grid[0], grid[-1]), xlabel="year", ylabel="CO₂ at Mauna Loa (ppm)")
    axes.set_ylim(bottom=345)
    axes.legend(loc="upper left")
    figure.savefig(PICTURE, dpi=110)
    print(f"Saved {PICTURE}")


def sales(stores: int = 100) -> None:
    """Forecast a long table of simulated monthly sales, and check the last half year."""
    rng, months = np.random.default_rng(0), pd.date_range("2021-01-01", periods=54, freq="MS")
    keys = {"store": range(stores), "item": ["tea", "ice cream"], "month": months}
    table = pd.MultiIndex.from_product(list(keys.values()), names=list(keys)).to_frame(index=False)
    level, growth, peak = rng.uniform([3, -0.005, 0], [7, 0.015, 12], (2 * stores, 3)).T[..., None]
    t = np.arange(len(months))
    shocks = rng.normal(0, 0.02, (2 * stores, len(t))).cumsum(1) + rng.normal(
        0, 0.05, (2 * stores, len(t))
    )
    table["sold"] = (
        np.exp(level + growth * t + 0.3 * np.cos((t - peak) * np.pi / 6) + shocks).round().ravel()
    )

    known = table.month < months[-6]
    datasets = gpl.Datasets.from_table(table[known], by=["store", "item"], x="month", y="sold")
    fits = gpl.fit_many(gpl.forecaster(period=np.timedelta64(1, "Y")), datasets)
    forecasts = fits.predict_table(table[~known])
    covered = forecasts.sold.between(forecasts.lower, forecasts.upper).mean()
    print(f"\n{len(fits)} simulated series: {covered:.0%} of held-out sales in the 95% band\n")
    print(forecasts.head(12).to_string(index=False, float_format="{:.1f}".format))


if __name__ == "__main__":
    forecast()
    sales()
