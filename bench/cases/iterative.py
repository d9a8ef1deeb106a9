"""Iterative and KISS beside GPyTorch, at n and 10 n."""

import contextlib
import functools

import numpy as np

from bench.harness import OURS, Case, regression

NOISE, POINTS = 0.09, 500


def problem(n, d, grid):
    """Data, test points and a lengthscale. GPyTorch's grids take product kernels, hence RBF."""
    x, y = regression(n + POINTS, d)
    inside = np.clip(x[n:], x[:n].min(0), x[:n].max(0))
    return x[:n], y[:n], inside, np.full(d, 0.5 if grid else 3.0)


def ours(task, n, d, grid=None):
    import jax

    import gpjax_lite as gpl

    x, y, new, lengthscale = problem(n, d, grid)
    kernel = (gpl.RBF if grid else gpl.Matern52)(lengthscale, 1.0)
    inference = gpl.KISS(grid) if grid else gpl.Iterative()
    gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(NOISE), inference)
    differentiated = jax.jit(jax.value_and_grad(gpl.GP.log_marginal_likelihood))

    def gradient():
        value, slopes = jax.block_until_ready(differentiated(gp, x, y))
        return {"per row": value / n, "noise slope": slopes.likelihood.variance * NOISE / n}

    def predict():
        prediction = gp.condition(x, y).predict_f(new)
        return summarise(np.asarray(prediction.mean), np.asarray(prediction.variance))

    return gradient if task == "gradient" else predict


def summarise(mean, variance):
    return {"mean size": np.abs(mean).mean(), "log variance": np.log(variance).mean()}


def with_gpytorch(task, n, d, grid=None, cholesky=False, cached=False, tight=True):
    """With `tight`, its tolerances are tightened until it can agree with the exact answer."""
    import gpytorch
    import torch
    from gpytorch import kernels, settings

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    x, y, new, lengthscale = map(torch.tensor, problem(n, d, grid))
    base = kernels.RBFKernel(ard_num_dims=d) if grid else kernels.MaternKernel(2.5, ard_num_dims=d)
    base.lengthscale = lengthscale
    kernel = kernels.ScaleKernel(kernels.GridInterpolationKernel(base, grid, d) if grid else base)
    kernel.outputscale = 1.0
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    likelihood.noise = NOISE

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

    model = Model(x, y, likelihood)
    model.kernel = kernel
    evidence = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def gradient():
        model.zero_grad()
        value = evidence(model(x), y)
        value.backward()
        slope = likelihood.raw_noise.grad / torch.sigmoid(likelihood.raw_noise)
        return {"per row": value.item(), "noise slope": slope.item() * NOISE}

    def predict():
        model.train().eval()  # Forgets the last call's solves.
        with torch.no_grad():
            prediction = model(new)
            return summarise(prediction.mean.numpy(), prediction.variance.numpy())

    def work():
        with contextlib.ExitStack() as stack:
            stack.enter_context(settings.max_cholesky_size(n if cholesky else 0))
            stack.enter_context(settings.fast_pred_var(cached))
            for setting in tight * (
                settings.cg_tolerance(0.01),
                settings.eval_cg_tolerance(1e-4),
                settings.max_preconditioner_size(100),
                settings.min_preconditioning_size(0),
                settings.max_lanczos_quadrature_iterations(50),
                settings.num_trace_samples(16),
                settings.max_root_decomposition_size(400),
            ):
                stack.enter_context(setting)
            return gradient() if task == "gradient" else predict()

    return work


def case(task, n, d, grid=None):
    method = f"KISS {task}, {d}-D" if grid else f"Iterative {task}"
    libraries = {OURS: ours, "gpytorch": with_gpytorch}
    libraries["gpytorch defaults"] = functools.partial(with_gpytorch, cached=True, tight=False)
    if not grid:
        libraries["gpytorch cholesky"] = functools.partial(with_gpytorch, cholesky=True)
    elif task == "prediction":
        libraries["gpytorch LOVE"] = functools.partial(with_gpytorch, cached=True)
    agree = ("per row", "noise slope") if task == "gradient" else ("mean size", "log variance")
    arguments = {"task": task, "n": n, "d": d, "grid": grid}
    name, rivals = f"{method}, n = {n:,} rows", ("gpytorch", "gpytorch defaults", "gpytorch LOVE")
    rough = rivals[1:] if grid else rivals  # Without a grid, its Cholesky solver is the referee.
    return Case(name, libraries, arguments, agree, tolerance=5e-3, rivals=rivals, rough=rough)


TASKS = ("gradient", "prediction")
CASES = [
    *(case(task, n, 8) for task in TASKS for n in (1_000, 10_000)),
    *(case("gradient", n, 1, 1000) for n in (10_000, 100_000)),
    *(case(task, n, 2, 64) for task in TASKS for n in (10_000, 100_000)),
]
