"""Plain calls without jit, float32, and composite and user-written kernels, at assorted sizes."""

import numpy as np

from bench.cases import exact
from bench.cases.exact import LENGTHSCALE, NOISE, evidence, jitted, moments
from bench.harness import Case, finder, regression

PERIOD, POINTS = 1.7, 700


def arrays(n, d, dtype, points=POINTS):
    return (v.astype(dtype) for v in (*regression(n, d), regression(points, d, seed=1)[0]))


def evidence_ours(n, d, dtype):
    gp, (x, y, _) = exact.ours(d), arrays(n, d, dtype)
    return lambda: {"evidence": float(gp.log_marginal_likelihood(x, y))}


def evidence_gpytorch(n, d, dtype):
    import torch

    model, objective, x, y = exact.torch_model(*regression(n, d), dtype)
    return torch.no_grad()(lambda: {"evidence": n * objective(model(x), y).item()})


def evidence_sklearn(n, d, dtype):
    model = exact.sklearn_model(d, optimizer=None).fit(*regression(n, d))
    return lambda: {"evidence": model.log_marginal_likelihood(model.kernel_.theta)}


def posterior_ours(n, d, dtype, points=POINTS):
    gp, (x, y, new) = exact.ours(d), arrays(n, d, dtype, points)

    def work():
        prediction = gp.condition(x, y).predict_f(new)
        return moments((prediction.mean, prediction.variance))

    return work


def posterior_gpytorch(n, d, dtype, points=POINTS):
    import torch

    model, _, x, _ = exact.torch_model(*regression(n, d), dtype)
    new = x.new_tensor(regression(points, d, seed=1)[0])

    @torch.no_grad()
    def work():
        prediction = model.train().eval()(new)  # Forgets the last call's factor.
        return moments((prediction.mean.cpu().numpy(), prediction.variance.cpu().numpy()))

    return work


def posterior_sklearn(n, d, dtype, points=POINTS):
    model = exact.sklearn_model(d, noise=0, alpha=NOISE, optimizer=None)
    x, y, new = arrays(n, d, dtype, points)

    def work():
        mean, std = model.fit(x, y).predict(new, return_std=True)
        return moments((mean, std**2))

    return work


def differentiated(make_kernel, n, d, dtype):
    import jax

    import gpjax_lite as gpl

    gp = gpl.GP(make_kernel(gpl), gpl.ZeroMean(), gpl.Gaussian(NOISE))
    function, (x, y, _) = jax.value_and_grad(gpl.GP.log_marginal_likelihood), arrays(n, d, dtype)
    return jitted(function, gp, x, y, report=evidence)


def differentiated_tinygp(make_kernel, parameters, n, d, dtype):
    import jax
    import tinygp

    def log_probability(parameters, noise, x, y):
        return tinygp.GaussianProcess(make_kernel(*parameters), x, diag=noise).log_probability(y)

    *parameters, noise = (np.asarray(value, dtype) for value in (*parameters, NOISE))
    function, (x, y, _) = jax.value_and_grad(log_probability, (0, 1)), arrays(n, d, dtype)
    return jitted(function, parameters, noise, x, y, report=evidence)


def composite_ours(n, d, dtype):
    def kernel(gpl):
        seasons = gpl.RBF(LENGTHSCALE, 1.0) * gpl.Periodic(1.0, 1.0, PERIOD).on(0)
        return seasons + gpl.Matern32(LENGTHSCALE, 0.5)

    return differentiated(kernel, n, d, dtype)


def composite_tinygp(n, d, dtype):
    from tinygp import kernels, transforms

    def kernel(long, variance, period, gamma, short, share):
        wave = transforms.Subspace(0, kernels.ExpSineSquared(period, gamma=gamma))
        rough = kernels.Matern32(short, distance=kernels.L2Distance())
        return variance * kernels.ExpSquared(long) * wave + share * rough

    return differentiated_tinygp(kernel, (LENGTHSCALE, 1, PERIOD, 2, LENGTHSCALE, 0.5), n, d, dtype)


def cauchy(base):
    """The same five lines make a kernel in either library."""
    import jax

    class Cauchy(base):
        lengthscale: jax.Array
        variance: jax.Array

        def evaluate(self, x1, x2):
            return self.variance / (1 + (((x1 - x2) / self.lengthscale) ** 2).sum())

    return Cauchy


def custom_ours(n, d, dtype):
    scales = np.full(d, d**0.5)
    return differentiated(lambda gpl: cauchy(gpl.AbstractKernel)(scales, 1.0), n, d, dtype)


def custom_tinygp(n, d, dtype):
    from tinygp.kernels import Kernel

    return differentiated_tinygp(cauchy(Kernel), (np.full(d, d**0.5), 1), n, d, dtype)


libraries = finder(globals())
JOBS = {
    "evidence": (libraries("evidence", "gpytorch", "sklearn"), ("evidence",)),
    "condition and predict": (libraries("posterior", "gpytorch", "sklearn"), ("mean", "variance")),
    "composite gradient": (libraries("composite", "tinygp"), ("evidence",)),
    "user-written gradient": (libraries("custom", "tinygp"), ("evidence",)),
}
CASES = [
    Case(f"call {job} n={n} d={d} {dtype}", peers, {"n": n, "d": d, "dtype": dtype}, agree, 1e-3)
    for job, (peers, agree) in JOBS.items()
    for n, d, dtype in ((90, 2, "float64"), (1300, 30, "float64"), (700, 5, "float32"))
]
CASES.append(
    Case(
        "condition and predict n=1700 m=6000",
        JOBS["condition and predict"][0],
        {"n": 1700, "d": 8, "dtype": "float64", "points": 6000},
        ("mean", "variance"),
        1e-4,
        required=2,
    )
)
