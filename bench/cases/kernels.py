"""The likelihood and its gradient for spectral mixtures, networks, outputs and derivatives."""

import itertools

import numpy as np

from bench.cases.exact import evidence
from bench.harness import Case, finder, regression

NOISE = 0.1
FREQUENCY, LENGTHSCALE = np.array([0.1, 0.4, 0.9, 1.5]), np.array([3.0, 2.0, 1.0, 0.5])
VARIANCE = np.array([1.0, 0.5, 0.3, 0.2])
WEIGHTS, OWN = np.random.default_rng(0).normal(size=(4, 2)), np.array([0.1, 0.2, 0.3, 0.4])


def layers(d, hidden):
    rng, pairs = np.random.default_rng(0), itertools.pairwise((d, *hidden, 2))
    return [(rng.normal(size=(b, a)) / a**0.5, 0.1 * rng.normal(size=b)) for a, b in pairs]


def with_outputs(n):
    x, y = regression(n, 2)
    return np.column_stack([x, np.arange(n) % len(OWN)]), y


def with_gradients(n, d):
    rng = np.random.default_rng(0)
    return rng.normal(size=(n, d)), rng.normal(size=(n, d + 1))


def ours(kernel, x, y):
    import jax

    import gpjax_lite as gpl

    gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(NOISE))
    function = jax.jit(jax.value_and_grad(lambda gp, x, y: gp.log_marginal_likelihood(x, y)))
    arguments = jax.device_put((gp, x, y))
    return lambda: evidence(jax.block_until_ready(function(*arguments)))


def theirs(modules, covariance, x, y):
    """`covariance(x)` is built from `modules`, and has a row for each entry of `y`."""
    import gpytorch
    import torch

    gpytorch.settings.max_cholesky_size(10**9).__enter__()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    model = torch.nn.ModuleList([likelihood, *modules]).to(device)
    likelihood.noise = NOISE
    x, y = (torch.as_tensor(v, device=device) for v in (x, y))

    def work():
        model.zero_grad()
        prior = gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), covariance(x))
        value = likelihood(prior).log_prob(y)
        value.backward()
        likelihood.raw_noise.grad.item()
        return {"evidence": value.item()}

    return work


def torch_kernels():
    import gpytorch
    import torch

    torch.set_default_dtype(torch.float64)
    return torch, gpytorch.kernels


def mixture_ours(n):
    import gpjax_lite as gpl

    return ours(gpl.SpectralMixture(4, FREQUENCY, LENGTHSCALE, VARIANCE), *regression(n, 1))


def mixture_gpytorch(n):
    torch, kernels = torch_kernels()
    kernel = kernels.SpectralMixtureKernel(4)
    kernel.mixture_weights = torch.tensor(VARIANCE)
    kernel.mixture_means = torch.tensor(FREQUENCY).reshape(4, 1, 1)
    kernel.mixture_scales = torch.tensor(1 / (2 * np.pi * LENGTHSCALE)).reshape(4, 1, 1)
    return theirs([kernel], kernel, *regression(n, 1))


def network_ours(n, d, hidden):
    import equinox as eqx
    import jax

    import gpjax_lite as gpl

    class Network(eqx.Module):
        layers: list

        def __call__(self, x):
            for weight, bias in self.layers[:-1]:
                x = jax.nn.relu(weight @ x + bias)
            return self.layers[-1][0] @ x + self.layers[-1][1]

    return ours(gpl.Warped(gpl.RBF(1.0), Network(layers(d, hidden))), *regression(n, d))


def network_gpytorch(n, d, hidden):
    torch, kernels = torch_kernels()
    network, kernel = torch.nn.Sequential(), kernels.ScaleKernel(kernels.RBFKernel())
    kernel.outputscale, kernel.base_kernel.lengthscale = 1.0, 1.0
    for weight, bias in layers(d, hidden):
        linear = torch.nn.Linear(*weight.shape[::-1])
        linear.weight.data, linear.bias.data = torch.tensor(weight), torch.tensor(bias)
        network.extend([linear, torch.nn.ReLU()])
    network = network[:-1]
    return theirs([network, kernel], lambda x: kernel(network(x)), *regression(n, d))


def outputs_ours(n):
    import gpjax_lite as gpl

    return ours(gpl.RBF(1.0).on([0, 1]) * gpl.Coregion(4, 2, WEIGHTS, OWN).on(2), *with_outputs(n))


def outputs_gpytorch(n):
    from linear_operator import to_linear_operator

    torch, kernels = torch_kernels()
    rbf, index = kernels.RBFKernel(), kernels.IndexKernel(4, rank=2)
    rbf.lengthscale, index.var = 1.0, torch.tensor(OWN)
    index.covar_factor.data = torch.tensor(WEIGHTS)

    def covariance(x):  # Dense factors multiply faster than lazy ones.
        return to_linear_operator(rbf(x[:, :2]).to_dense() * index(x[:, 2:].long()).to_dense())

    return theirs([rbf, index], covariance, *with_outputs(n))


def derivatives_ours(n, d):
    import gpjax_lite as gpl

    x, y = with_gradients(n, d)
    return ours(gpl.WithGradients(gpl.RBF(np.ones(d))), gpl.output_rows(x, d + 1), y.ravel())


def derivatives_gpytorch(n, d):
    _, kernels = torch_kernels()
    kernel = kernels.ScaleKernel(kernels.RBFKernelGrad(ard_num_dims=d))
    kernel.outputscale, kernel.base_kernel.lengthscale = 1.0, 1.0
    x, y = with_gradients(n, d)
    return theirs([kernel], kernel, x, y.ravel())


def case(name, job, **arguments):
    libraries = finder(globals())(job, "gpytorch")
    return Case(f"kernel {name}", libraries, arguments, ("evidence",))


CASES = [
    case("spectral mixture n=200", "mixture", n=200),
    case("spectral mixture n=1024", "mixture", n=1024),
    case("network 64-64 n=1024", "network", n=1024, d=8, hidden=(64, 64)),
    case("network 1000-500-50 n=1024", "network", n=1024, d=18, hidden=(1000, 500, 50)),
    case("4 outputs n=1024", "outputs", n=1024),
    case("derivatives n=256 d=3", "derivatives", n=256, d=3),
    case("derivatives n=64 d=15", "derivatives", n=64, d=15),
]
