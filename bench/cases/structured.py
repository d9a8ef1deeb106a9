"""State-space inference on a line, and Kronecker inference on a grid."""

import numpy as np

from bench.harness import Case, load_table

LENGTHSCALE, VARIANCE, NOISE = 1.3, 2.0, 0.1


def series(n):
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, n / 10, n))
    return x, np.sin(x) + 0.3 * rng.normal(size=n)


def surface(side):
    """The ticks of each axis, the nodes and the targets."""
    rng = np.random.default_rng(0)
    ticks = np.sort(rng.uniform(0, side / 10, (2, side)))
    x = np.stack(np.meshgrid(*ticks, indexing="ij"), axis=-1).reshape(-1, 2)
    return ticks, x, np.sin(x[:, 0]) * np.cos(x[:, 1] / 2) + 0.3 * rng.normal(size=len(x))


def differentiated(evidence, parameters, *data):
    """Time the value and gradient in the lengthscale, the variance and the noise."""
    import jax

    step, data = jax.jit(jax.value_and_grad(evidence)), jax.device_put(data)

    def work():
        value, gradient = jax.device_get(step(np.array(parameters), *data))
        return {"evidence": value, "slope": gradient[0]}

    return work


def line_model(p):
    import gpjax_lite as gpl

    return gpl.GP(gpl.Matern32(p[0], p[1]), gpl.ZeroMean(), gpl.Gaussian(p[2]), gpl.StateSpace())


def line_tiny(p, x):
    import tinygp

    kernel = tinygp.kernels.quasisep.Matern32(scale=p[0], sigma=p[1] ** 0.5)
    return tinygp.GaussianProcess(kernel, x, diag=p[2], assume_sorted=True)


def line_gradient_ours(n):
    import gpjax_lite  # noqa: F401

    def evidence(p, x, y):
        return line_model(p).log_marginal_likelihood(x, y)

    return differentiated(evidence, [LENGTHSCALE, VARIANCE, NOISE], *series(n))


def line_gradient_tiny(n):
    def evidence(p, x, y):
        return line_tiny(p, x).log_probability(y)

    return differentiated(evidence, [LENGTHSCALE, VARIANCE, NOISE], *series(n))


def line_gradient_gpjax(n):
    import equinox as eqx
    import gpjax as gpx
    import paramax
    from gpjax.state_space import StateSpacePrior, state_space_mll

    kernel = gpx.kernels.Matern32(lengthscale=LENGTHSCALE, variance=VARIANCE)
    prior = StateSpacePrior(mean_function=gpx.mean_functions.Zero(), kernel=kernel)
    model = paramax.unwrap(prior * gpx.likelihoods.Gaussian(obs_stddev=NOISE**0.5))

    def trained(m):
        return m.prior.kernel.lengthscale, m.prior.kernel.variance, m.likelihood.obs_stddev

    def evidence(p, x, y):
        moved = eqx.tree_at(trained, model, (p[0], p[1], p[2] ** 0.5))
        return state_space_mll(moved, gpx.Dataset(x[:, None], y[:, None]))

    return differentiated(evidence, [LENGTHSCALE, VARIANCE, NOISE], *series(n))


def smoothed(predict, n):
    import jax

    predict, data = jax.jit(predict), jax.device_put(series(n))

    def work():
        mean, variance = jax.device_get(predict(np.array([LENGTHSCALE, VARIANCE, NOISE]), *data))
        return {"mean": np.abs(mean).mean(), "variance": variance.mean()}

    return work


def line_prediction_ours(n):
    import gpjax_lite  # noqa: F401

    def predict(p, x, y):
        prediction = line_model(p).condition(x, y).predict_f(x)
        return prediction.mean, prediction.variance

    return smoothed(predict, n)


def line_prediction_tiny(n):
    return smoothed(lambda p, x, y: line_tiny(p, x).predict(y, return_var=True), n)


def grid_gradient_ours(side):
    import gpjax_lite as gpl

    def evidence(p, x, y):
        kernel = gpl.Matern52(p[0], p[1]).on(0) * gpl.Matern52(p[0], 1.0).on(1)
        gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(p[2]), gpl.Kronecker((side, side)))
        return gp.log_marginal_likelihood(x, y)

    return differentiated(evidence, [LENGTHSCALE, VARIANCE, NOISE], *surface(side)[1:])


def grid_gradient_torch(side):
    """GPyTorch's own exact route: a Kronecker operator plus a constant diagonal."""
    import gpytorch
    import torch
    from linear_operator import operators

    ticks, _, y = (torch.as_tensor(v) for v in surface(side))
    matern = gpytorch.kernels.MaternKernel(2.5).double()
    matern.lengthscale = torch.tensor(1.0, dtype=y.dtype)
    matern.requires_grad_(False)

    def work():
        p = torch.tensor([LENGTHSCALE, VARIANCE, NOISE], dtype=y.dtype, requires_grad=True)
        first, second = (matern(t[:, None] / p[0]).to_dense() for t in ticks)
        covariance = operators.KroneckerProductLinearOperator(p[1] * first, second)
        covariance += operators.ConstantDiagLinearOperator(p[2:], len(y))
        value = gpytorch.distributions.MultivariateNormal(0 * y, covariance).log_prob(y)
        value.backward()
        return {"evidence": value.item(), "slope": p.grad[0].item()}

    return work


def fit_ours(name):
    import gpjax_lite as gpl

    if name in ("vic_elec", "volcano"):
        table = load_table(name)
        x, y = table[:, :-1], table[:, -1]
    else:
        x, y = series(10**6) if name == "a million points" else surface(1000)[1:]
    daily, weekly = (gpl.Periodic(period=gpl.fixed(hours)) for hours in (24.0, 168.0))
    gp = {
        "vic_elec": gpl.GP(gpl.Matern32() + daily + weekly, inference=gpl.StateSpace()),
        "a million points": gpl.GP(gpl.Matern32(), inference=gpl.StateSpace()),
        "volcano": gpl.GP(gpl.Matern52().on(0) * gpl.Matern52().on(1), inference=gpl.Kronecker()),
        "a 1000 x 1000 grid": gpl.GP(gpl.RBF(), inference=gpl.Kronecker()),
    }[name]

    def work():
        fit = gpl.fit(gp, x, y, progress=False)
        found = {"evidence": float(fit.log_marginal_likelihood), "steps": fit.steps}
        return found | {"converged": fit.converged, "on bound": len(fit.on_bound)}

    return work


CASES = [
    *(
        Case(
            f"state-space gradient n={n}",
            {
                "gpjax_lite": line_gradient_ours,
                "tinygp": line_gradient_tiny,
                "gpjax": line_gradient_gpjax,
            },
            {"n": n},
            agree=("evidence", "slope"),
            tolerance=1e-4,  # GPJax adds a jitter.
            required=required,
        )
        for n, required in ((10**5, 1.0), (400_000, 10.0))
    ),
    *(
        Case(
            f"state-space prediction n={n}",
            {"gpjax_lite": line_prediction_ours, "tinygp": line_prediction_tiny},
            {"n": n},
            agree=("mean", "variance"),
        )
        for n in (10**5, 10**6)
    ),
    *(
        Case(
            f"kronecker gradient {side} x {side}",
            {"gpjax_lite": grid_gradient_ours, "gpytorch": grid_gradient_torch},
            {"side": side},
            agree=("evidence", "slope"),
        )
        for side in (316, 1000)
    ),
    *(
        Case(f"structured fit of {name}", {"gpjax_lite": fit_ours}, {"name": name}, cold=True)
        for name in ("a million points", "vic_elec", "volcano", "a 1000 x 1000 grid")
    ),
]
