"""Many small datasets, each with its own hyperparameters."""

import functools
import os
import warnings

import numpy as np

from bench.cases.exact import sklearn_model, torch_model
from bench.harness import Case, load_table


def collection(name, every=1):
    """The ids, and for each id its rows of numbers."""
    table = load_table(name, str)
    starts = np.flatnonzero(np.r_[True, table[1:, 0] != table[:-1, 0]])
    return table[starts, 0][::every], np.split(table[:, 1:].astype(float), starts[1:])[::every]


def best_evidence(x, y, fits_mean):
    """An independent optimum for a Matérn 5/2 kernel, around a fitted mean or the sample's."""
    from scipy.optimize import minimize_scalar

    distance, ratio = np.abs(x[:, None] - x), np.geomspace(1e-14, 1e8, 500)[:, None]

    def best(log_lengthscale):
        r = 5**0.5 * distance / np.exp(log_lengthscale)
        values, vectors = np.linalg.eigh((1 + r + r**2 / 3) * np.exp(-r))
        spectrum = np.maximum(values, 0) + ratio
        u, v = vectors.T @ (y - y.mean()), vectors.sum(0)
        shift = (u * v / spectrum).sum(1, keepdims=True) / (v**2 / spectrum).sum(1, keepdims=True)
        shift *= fits_mean
        scale = ((u - shift * v) ** 2 / spectrum).mean(1)
        scale = np.maximum(scale, 1e-8 * y.var() / ratio[:, 0])
        fit = ((u - shift * v) ** 2 / spectrum).sum(1) / scale
        return -(fit + np.log(2 * np.pi * scale[:, None] * spectrum).sum(1)).min() / 2

    grid = np.log(np.geomspace(np.diff(np.unique(x)).min() / 10, np.ptp(x) * 300, 48))
    values = np.array([best(point) for point in grid])
    top = values.argmax()
    bounds = grid[max(top - 1, 0)], grid[min(top + 1, len(grid) - 1)]
    return max(values[top], -minimize_scalar(lambda t: -best(t), bounds=bounds).fun)


def waves(count, n):
    """Noisy sines of random frequency, phase and noise."""
    rng = np.random.default_rng(0)
    x, (frequency, phase, noise) = rng.uniform(0, 6, (count, n)), rng.random((3, count, 1))
    return x, np.sin((0.5 + 2 * frequency) * x + 6 * phase) + rng.normal(
        0, 0.05 + noise / 2, x.shape
    )


def m3(judged, every=None, generated=None, fits_mean=True):
    """The series, and a function from their evidences to the share near their model's optimum."""
    if generated:
        xs, ys = waves(*generated)
    else:
        series = collection("many_m3", every)[1]
        xs, ys = [s[:, 0] for s in series], [s[:, 1] for s in series]
    best = np.array([best_evidence(xs[i], ys[i], fits_mean) for i in range(0, len(xs), judged)])
    return xs, ys, lambda found: {"near best": np.mean(np.asarray(found)[::judged] > best - 0.1)}


def m3_ours(objective="posterior", **which):
    import gpjax_lite as gpl

    xs, ys, quality = m3(**which)
    gp = gpl.GP(gpl.Matern52())
    return lambda: quality(
        gpl.fit_many(gp, xs, ys, progress=False, objective=objective).log_marginal_likelihood
    )


def sklearn_fit(x, y, y_std=None):
    """scikit-learn's evidence in the data's units, from inputs and targets scaled to unit size."""
    unit = y.std() or 1.0
    known = 1e-10 if y_std is None else (y_std / unit) ** 2
    model = sklearn_model(1, 1.0, 1.0, 0.1, normalize_y=True, alpha=known)
    model.fit(((x - x.mean()) / (x.std() or 1.0))[:, None], y)
    return model.log_marginal_likelihood_value_ - len(y) * np.log(unit)


def sklearn_loop(*columns):
    from joblib import Parallel, delayed

    return Parallel(os.cpu_count())(
        delayed(sklearn_fit)(*row) for row in zip(*columns, strict=True)
    )


def m3_sklearn(**which):
    xs, ys, quality = m3(fits_mean=False, **which)
    return lambda: quality(sklearn_loop(xs, ys))


def standardised(xs, ys):
    """Padded arrays of unit scale, the mask, and what the scaling takes from each evidence."""
    mask = np.arange(max(map(len, xs))) < np.array([len(x) for x in xs])[:, None]
    padded = np.zeros((2, *mask.shape))
    for rows, values in zip(padded, (xs, ys), strict=True):
        rows[mask] = np.concatenate([(v - v.mean()) / v.std() for v in values])
    return *padded, mask, np.array([len(y) * np.log(y.std()) for y in ys])


def m3_gpytorch(**which):
    """Batch mode needs equal lengths, so each length is a batch."""
    import torch

    xs, ys, quality = m3(fits_mean=False, **which)
    x, y, mask, unit = standardised(xs, ys)

    def work():
        found, lengths = np.zeros(len(xs)), mask.sum(1)
        for n in np.unique(lengths).tolist():
            same = lengths == n
            batch = [int(same.sum())]
            model, objective, a, b = torch_model(x[same, :n, None], y[same, :n], batch=batch)
            optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
            for _ in range(100):
                optimizer.zero_grad()
                (-(values := objective(model(a), b) * n)).sum().backward()
                optimizer.step()
            found[same] = values.detach().cpu().numpy()
        return quality(found - unit)

    return work


def m3_jax(**which):
    """What one would write by hand: 100 Adam steps under vmap, on padded series."""
    import jax
    import jax.numpy as jnp
    import optax

    xs, ys, quality = m3(**which)
    x, y, mask, unit = standardised(xs, ys)

    def loss(z, x, y, mask):
        r = 5**0.5 * jnp.abs(x[:, None] - x) / jnp.exp(z[0])
        gram = jnp.exp(z[1]) * (1 + r + r**2 / 3) * jnp.exp(-r) * mask[:, None] * mask
        factor = jnp.linalg.cholesky(gram + jnp.diag(jnp.where(mask, jnp.exp(z[2]), 1)))
        white = jax.scipy.linalg.solve_triangular(factor, (y - z[3]) * mask, lower=True)
        constant = mask.sum() * np.log(2 * np.pi)
        return (white @ white + constant) / 2 + jnp.log(jnp.diag(factor)).sum()

    @jax.jit
    @jax.vmap
    def fit(*data):
        adam, z = optax.adam(0.1), jnp.array([0.0, 0.0, -2.3, 0.0])

        def step(_, state):
            change, moments = adam.update(jax.grad(loss)(state[0], *data), state[1])
            return state[0] + change, moments

        return -loss(jax.lax.fori_loop(0, 100, step, (z, adam.init(z)))[0], *data)

    return lambda: quality(fit(x, y, mask) - unit)


def supernovae():
    return ([s[:, i] for s in collection("many_supernovae_r")[1]] for i in (0, 2, 1))


def supernovae_ours():
    import gpjax_lite as gpl

    warnings.simplefilter("ignore", gpl.ConvergenceWarning)
    gp, (xs, ys, stds) = gpl.GP(gpl.Matern52()), supernovae()

    def work():
        fits = gpl.fit_many(gp, xs, ys, y_std=stds, progress=False)
        return {"mean evidence": fits.log_marginal_likelihood.mean()}

    return work


def supernovae_sklearn():
    columns = list(supernovae())
    return lambda: {"mean evidence": np.mean(sklearn_loop(*columns))}


def periods_ours():
    import gpjax_lite as gpl

    ids, stars = collection("many_rrlyrae_r")
    published = {row[0]: float(row[2]) for row in load_table("rrlyrae_periods", str)}
    xs, stds, ys = ([star[:, i] for star in stars] for i in range(3))
    gp = gpl.GP(gpl.Periodic(period=gpl.param(bounds=(0.2, 1.2))))

    def work():
        found = gpl.fit_many(gp, xs, ys, y_std=stds, progress=False).model.kernel.period
        return {"published period": np.mean(np.abs(found / [published[i] for i in ids] - 1) < 1e-3)}

    return work


def scale_ours(count, n):
    """The memory beyond the data and the results should not grow with the count."""
    import gpjax_lite as gpl

    warnings.simplefilter("ignore", gpl.ConvergenceWarning)
    rng, x = np.random.default_rng(0), np.linspace(0, 6, n)
    ys = rng.standard_normal((count, n))
    ys *= 0.1
    ys += np.sin(x)

    def work():
        fits = gpl.fit_many(gpl.GP(gpl.Matern52()), x, ys, progress=False)
        return {"converged": fits.converged.mean(), "data MB": ys.nbytes / 2**20}

    return work


# "Near best" is of the marginal likelihood, which the default fit does not set out to maximise.
PLAIN = {"gpjax_lite plain": functools.partial(m3_ours, "marginal_likelihood")}
M3 = {"gpjax_lite": m3_ours, **PLAIN, "sklearn": m3_sklearn}
BATCHED = {"gpjax_lite": m3_ours, **PLAIN, "gpytorch batched": m3_gpytorch, "jax vmap": m3_jax}

CASES = [
    Case("many m3 sixth", M3, {"every": 6, "judged": 1}, required=6),
    Case("many m3 all", M3, {"every": 1, "judged": 5}, required=4, cold=True),
    Case("many batched", BATCHED, {"generated": (256, 48), "judged": 2}),
    Case("many supernovae", {"gpjax_lite": supernovae_ours, "sklearn": supernovae_sklearn}),
    Case("many periods", {"gpjax_lite": periods_ours}, cold=True),
    *(
        Case(
            f"many scale {count:,}",
            {"gpjax_lite": scale_ours},
            {"count": count, "n": 12},
            cold=True,
        )
        for count in (100_000, 1_000_000)
    ),
]
