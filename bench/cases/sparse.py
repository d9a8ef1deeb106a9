"""SGPR, FITC and SVGP: one step beside the peers, and growth with n."""

import copy

import numpy as np

from bench.cases.exact import gpjax_model
from bench.harness import OURS, Case, regression

LENGTHSCALE, VARIANCE, NOISE = 2.0, 1.0, 0.1
STEPS = 20  # minibatch steps in each timed call
NEW = regression(1000, 8, seed=1)


def held_out(mean):
    return {"held-out RMSE": np.sqrt(np.mean((np.ravel(np.asarray(mean)) - NEW[1]) ** 2))}


def problem(n, m, d=8):
    x, y = regression(n, d)
    return x, y, x[:m].copy(), np.full(d, LENGTHSCALE)


def our_model(method, z, lengthscale):
    import gpjax_lite as gpl

    kernel, inference = gpl.Matern52(lengthscale, VARIANCE), getattr(gpl, method)(z)
    return gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(NOISE), inference)


def ours(method, n, m):
    import jax

    x, y, z, lengthscale = problem(n, m)
    gp, (x, y) = our_model(method, z, lengthscale), jax.device_put((x, y))
    step = jax.jit(jax.value_and_grad(lambda gp, x, y: gp.log_marginal_likelihood(x, y)))

    def work():
        value, gradient = jax.block_until_ready(step(gp, x, y))
        return {"value": value, "slope": np.linalg.norm(gradient.inference.inducing)}

    return work


def ours_steps(n, m, batch):
    """Rounds of the loop that `fit` runs, each step with its natural gradient."""
    import jax

    from gpjax_lite.data.reading import read_data
    from gpjax_lite.fitting import search
    from gpjax_lite.fitting.options import read_settings
    from gpjax_lite.gp.gp import condition
    from gpjax_lite.gp.prepare import prepare
    from gpjax_lite.runtime.jit import compiled

    x, y, z, lengthscale = problem(n, m)
    gp, data = our_model("SVGP", z, lengthscale), read_data(x, y)
    model = prepare(gp, data)
    settings = read_settings(model, n, None, 10_000, 0, "marginal_likelihood", batch)
    task, state = compiled(search.begin)(model, data, None, settings)
    advance = compiled(search.advance)

    def work():
        end = jax.block_until_ready(advance(task, state, np.int32(STEPS), settings))
        return lambda: held_out(
            condition(compiled(search.finish)(task, end).model, data).predict_f(NEW[0]).mean
        )

    return work


def torch_kernel(lengthscale):
    import gpytorch
    import torch

    torch.set_default_dtype(torch.float64)
    matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=len(lengthscale))
    kernel, likelihood = gpytorch.kernels.ScaleKernel(matern), gpytorch.likelihoods
    likelihood = likelihood.GaussianLikelihood()
    matern.lengthscale, kernel.outputscale = torch.tensor(lengthscale), VARIANCE
    likelihood.noise = NOISE
    return kernel, likelihood


def gpytorch_bound(method, n, m):
    import gpytorch
    import torch
    from linear_operator import operators

    x, y, z, lengthscale = problem(n, m)
    (base, likelihood), (x, y, z) = torch_kernel(lengthscale), map(torch.tensor, (x, y, z))
    kernel = gpytorch.kernels.InducingPointKernel(base, z, likelihood)

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(x, y, likelihood)
            self.kernel = kernel

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

    model = Model().train()
    bound = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)

    def fitc():  # GPyTorch trains only on the bound, so this joins its own parts.
        low_rank = kernel._get_covariance(x, x)
        rest = base(x, diag=True) - low_rank.diagonal() + likelihood.noise
        covariance = low_rank + operators.DiagLinearOperator(rest)
        return gpytorch.distributions.MultivariateNormal(torch.zeros(n), covariance).log_prob(y)

    def work():
        model.zero_grad()
        with gpytorch.settings.max_cholesky_size(4096):
            value = n * bound(model(x), y) if method == "SGPR" else fitc()
        value.backward()
        return {"value": value.item(), "slope": kernel.inducing_points.grad.norm().item()}

    return work


def gpytorch_steps(n, m, batch):
    import gpytorch
    import torch

    x, y, z, lengthscale = problem(n, m)
    (kernel, likelihood), (x, y, z) = torch_kernel(lengthscale), map(torch.tensor, (x, y, z))

    class Model(gpytorch.models.ApproximateGP):
        def __init__(self):
            q = gpytorch.variational.CholeskyVariationalDistribution(m)
            super().__init__(gpytorch.variational.VariationalStrategy(self, z, q, True))
            self.kernel = kernel

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(torch.zeros(len(x)), self.kernel(x))

    model = Model().train()
    bound = gpytorch.mlls.VariationalELBO(likelihood, model, n)
    bound(model(x[:batch]), y[:batch])  # The first call sets q to the prior.
    start = copy.deepcopy(bound.state_dict())

    def work():
        bound.load_state_dict(start)
        optimizer = torch.optim.Adam(bound.parameters(), 0.01)
        for rows in torch.randint(n, (STEPS, batch)):
            optimizer.zero_grad()
            (-bound(model(x[rows]), y[rows])).backward()
            optimizer.step()
        return lambda: held_out(model.eval()(torch.tensor(NEW[0])).mean.detach())

    return work


def gpjax_objective(family, objective, n, m):
    """The model's arrays, the data, the objective of both, and a way back to the model."""
    import equinox as eqx
    import gpjax as gpx
    import paramax

    x, y, z, _ = problem(n, m)
    model, data = gpjax_model(x, y, LENGTHSCALE, VARIANCE, NOISE)
    q = getattr(gpx.variational_families, family)(model=model, inducing_inputs=data.X[: len(z)])
    arrays, rest = eqx.partition(q, eqx.is_inexact_array)

    def rebuilt(arrays):
        return paramax.unwrap(eqx.combine(arrays, rest))

    def value(arrays, data):
        return getattr(gpx.objectives, objective)(rebuilt(arrays), data)

    return arrays, data, value, rebuilt


def gpjax_bound(method, n, m):
    import jax

    arrays, data, bound, _ = gpjax_objective("CollapsedVariationalGaussian", "collapsed_elbo", n, m)
    step = jax.jit(jax.value_and_grad(bound))

    def work():
        value, gradient = jax.block_until_ready(step(arrays, data))
        return {"value": value, "slope": np.linalg.norm(jax.tree.leaves(gradient.inducing_inputs))}

    return work


def gpjax_steps(n, m, batch):
    import jax
    import optax
    from gpjax.fit import get_batch

    arrays, data, bound, rebuilt = gpjax_objective("WhitenedVariationalGaussian", "elbo", n, m)
    optimizer, keys = optax.adam(0.01), jax.random.split(jax.random.key(0), STEPS)

    @jax.jit
    def steps(arrays, data):
        def step(state, key):
            gradient = jax.grad(lambda q: -bound(q, get_batch(data, batch, key)))(state[0])
            change, inner = optimizer.update(gradient, state[1])
            return (optax.apply_updates(state[0], change), inner), None

        return jax.lax.scan(step, (arrays, optimizer.init(arrays)), keys)[0]

    def work():
        end, _ = jax.block_until_ready(steps(arrays, data))
        return lambda: held_out(rebuilt(end)(NEW[0]).mean)

    return work


def bound_case(method, n, peers, required):
    name = f"{method.lower()} and gradient, n = {n:,}, m = 512"
    arguments, agree = {"method": method, "n": n, "m": 512}, ("value", "slope")
    return Case(name, {OURS: ours} | peers, arguments, agree, 1e-4, required)


CASES = [
    bound_case("SGPR", 20_000, {"gpytorch": gpytorch_bound, "gpjax": gpjax_bound}, 2.5),
    bound_case("SGPR", 200_000, {}, None),
    bound_case("FITC", 20_000, {"gpytorch": gpytorch_bound}, 1.0),
    bound_case("FITC", 200_000, {}, None),
    *(
        Case(
            f"svgp, {STEPS} steps of 1,024 rows, n = {n:,}, m = 512",
            {OURS: ours_steps, "gpytorch": gpytorch_steps, "gpjax": gpjax_steps},
            {"n": n, "m": 512, "batch": 1024},
            required=1.5,
        )
        for n in (20_000, 200_000)
    ),
]
