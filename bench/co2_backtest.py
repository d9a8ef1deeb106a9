"""Six-year forecasts of CO₂ from several cut-off years: `python -m bench.co2_backtest`.

The demo's model has the best log density among those whose 95% band holds 90% of the months after
every cut-off. The last column, which is what the demo shows, plays no part in that choice.
"""

import numpy as np

import gpjax_lite as gpl
from gpjax_lite.examples import mauna_loa
from gpjax_lite.examples.demo import HELD_OUT_FROM, co2_model

YEARS = 6
CUT_OFFS = (*range(1970, HELD_OUT_FROM - YEARS + 1, 4), HELD_OUT_FROM)


def candidates():
    trend, season = gpl.RBF(50.0), gpl.RBF(100.0) * gpl.Periodic(period=gpl.fixed(1.0))
    kernels = {
        "RBF + RationalQuadratic": trend + gpl.RationalQuadratic(1.0),
        "RBF + Matern12": trend + gpl.Matern12(),
        "RBF + Matern32 + Matern12": trend + gpl.Matern32() + gpl.Matern12(),
        "Matern52 + Matern12": gpl.Matern52() + gpl.Matern12(),
        "Matern32 + Matern12": gpl.Matern32() + gpl.Matern12(),
        "Matern32": gpl.Matern32(),
        "Polynomial + Matern12": gpl.Polynomial() + gpl.Matern12(),
    }
    return {"the demo's": co2_model()} | {k: gpl.GP(v + season) for k, v in kernels.items()}


def scores(gp, cut_off):
    """The coverage and the mean log density of the months that follow."""
    year, ppm = mauna_loa()
    fit = gpl.fit(gp, year, np.where(year < cut_off, ppm, np.nan), progress=False)
    band, truth = fit.predict_y(year), np.where(abs(year - cut_off - 3) <= YEARS / 2, ppm, np.nan)
    return gpl.metrics.coverage(band, truth), gpl.metrics.log_predictive_density(band, truth)


if __name__ == "__main__":
    print(f"{'':<28}", *CUT_OFFS, " log density before", HELD_OUT_FROM)
    for name, gp in candidates().items():
        coverage, density = np.array([scores(gp, cut_off) for cut_off in CUT_OFFS]).T
        shares = (f"{share:4.0%}" for share in coverage)
        print(f"{name:<28}", *shares, f" {density[:-1].mean():.2f}", flush=True)
