"""Scattered data by nearest neighbours."""

import numpy as np

from bench.harness import Case, finder, load_table


def satellite():
    table = load_table("heaton_satellite")
    train, test = (table[table[:, 2] == flag] for flag in (0, 1))
    # GPBoost misreads arrays that are not contiguous.
    return tuple(np.ascontiguousarray(v[:, part]) for v in (train, test) for part in (slice(2), 3))


def scores(y, mean, std):
    from scipy.stats import norm

    z = np.asarray((y - mean) / std)
    crps = std * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - np.pi**-0.5)
    return {
        "rmse": np.sqrt(np.mean((y - mean) ** 2)),
        "crps": crps.mean(),
        "coverage": np.mean(abs(z) < 1.96),
    }


def satellite_ours():
    import gpjax_lite as gpl

    x, y, new, truth = satellite()
    gp = gpl.GP(gpl.Matern12(), gpl.LinearMean(), inference=gpl.Vecchia())

    def work():
        band = gpl.fit(gp, x, y, progress=False).predict_y(new)
        return scores(truth, band.mean, band.std)

    return work


def satellite_gpboost():
    """An exponential kernel and a linear mean, with its default numbers of neighbours."""
    import gpboost

    x, y, new, truth = satellite()
    design, new_design = (np.column_stack([np.ones(len(v)), v - x.mean(0)]) for v in (x, new))

    def work():
        model = gpboost.GPModel(gp_coords=x, cov_function="exponential", gp_approx="vecchia")
        model.fit(y=y, X=design)
        found = model.predict(gp_coords_pred=new, X_pred=new_design, predict_var=True)
        return scores(truth, found["mu"], found["var"] ** 0.5)

    return work


def growth_ours(n):
    """The seconds that one likelihood and gradient take, neighbour search included."""
    import jax

    import gpjax_lite as gpl

    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (n, 2))
    y = np.sin(30 * x).sum(1) + rng.normal(0, 0.1, n)
    gp = gpl.GP(gpl.Matern32(0.1), likelihood=gpl.Gaussian(0.01), inference=gpl.Vecchia())
    gradient = jax.jit(jax.value_and_grad(gpl.GP.log_marginal_likelihood))
    return lambda: {"evidence": float(gradient(gp, x, y)[0])}


libraries = finder(globals())

CASES = [
    Case("Vecchia satellite", libraries("satellite", "gpboost"), required=4, cold=True),
    *(Case(f"Vecchia growth n={n}", libraries("growth"), {"n": n}) for n in (10**5, 10**6)),
]
