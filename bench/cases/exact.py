"""Exact regression with an ARD Matérn 5/2 kernel: gradient, fit, prediction and draws."""

import warnings

import numpy as np

from bench.harness import Case, finder, load_table, regression

LENGTHSCALE, VARIANCE, NOISE = 2.0, 1.3, 0.1


def ours(d):
    import gpjax_lite as gpl

    kernel = gpl.Matern52(np.full(d, LENGTHSCALE), VARIANCE)
    return gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(NOISE))


def tiny(parameters, x):
    import tinygp

    matern = tinygp.kernels.Matern52(distance=tinygp.kernels.L2Distance())
    kernel = parameters["variance"] * tinygp.transforms.Linear(1 / parameters["scale"], matern)
    return tinygp.GaussianProcess(kernel, x, diag=parameters["noise"])


def tiny_parameters(d):
    return {"scale": np.full(d, LENGTHSCALE), "variance": VARIANCE, "noise": NOISE}


def gpjax_model(x, y, lengthscale=LENGTHSCALE, variance=VARIANCE, noise=NOISE, mean="Zero"):
    import gpjax as gpx
    import jax.numpy as jnp

    kernel = gpx.kernels.Matern52(lengthscale=jnp.full(x.shape[1], lengthscale), variance=variance)
    prior = gpx.gps.Prior(mean_function=getattr(gpx.mean_functions, mean)(), kernel=kernel)
    posterior = prior * gpx.likelihoods.Gaussian(obs_stddev=noise**0.5)
    return posterior, gpx.Dataset(jnp.asarray(x), jnp.asarray(y)[:, None])


def torch_model(x, y, dtype="float64", batch=()):
    import gpytorch
    import torch

    class Model(gpytorch.models.ExactGP):
        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean(x), self.kernel(x))

    gpytorch.settings.max_cholesky_size(10**9).__enter__()
    gpytorch.settings.fast_pred_var().__enter__()  # With Cholesky factors, it is exact.
    place = {
        "dtype": getattr(torch, dtype),
        "device": "cuda" if torch.cuda.is_available() else "cpu",
    }
    x, y = (torch.as_tensor(v, **place) for v in (x, y))
    shape = {"batch_shape": torch.Size(batch)}
    model = Model(x, y, gpytorch.likelihoods.GaussianLikelihood(**shape))
    matern = gpytorch.kernels.MaternKernel(2.5, ard_num_dims=x.shape[-1], **shape)
    model.mean, model.kernel = (
        gpytorch.means.ZeroMean(),
        gpytorch.kernels.ScaleKernel(matern, **shape),
    )
    model.to(**place)
    matern.lengthscale, model.kernel.outputscale = LENGTHSCALE, VARIANCE
    model.likelihood.noise = NOISE
    return model, gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), x, y


def sklearn_model(d, lengthscale=LENGTHSCALE, variance=VARIANCE, noise=NOISE, **options):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    warnings.simplefilter("ignore")
    kernel = variance * kernels.Matern(np.full(d, lengthscale), nu=2.5)
    if noise:
        kernel += kernels.WhiteKernel(noise)
    return GaussianProcessRegressor(kernel, **options)


def jitted(function, *arguments, report):
    """Time a JAX function under jit, with its arguments already on the device."""
    import jax

    function, arguments = jax.jit(function), jax.device_put(arguments)
    return lambda: report(jax.block_until_ready(function(*arguments)))


def evidence(result):
    return {"evidence": result[0]}


def gradient_ours(n, d, dtype="float64"):
    import jax

    gp, data = ours(d), (v.astype(dtype) for v in regression(n, d))
    function = jax.value_and_grad(lambda gp, x, y: gp.log_marginal_likelihood(x, y))
    return jitted(function, gp, *data, report=evidence)


def gradient_tinygp(n, d):
    import jax

    function = jax.value_and_grad(lambda parameters, x, y: tiny(parameters, x).log_probability(y))
    return jitted(function, tiny_parameters(d), *regression(n, d), report=evidence)


def gradient_gpjax(n, d):
    import equinox as eqx
    import gpjax as gpx
    import jax
    import paramax

    model, data = gpjax_model(*regression(n, d))
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def objective(arrays, data):
        return gpx.objectives.conjugate_mll(paramax.unwrap(eqx.combine(arrays, rest)), data)

    return jitted(jax.value_and_grad(objective), arrays, data, report=evidence)


def gradient_gpytorch(n, d, dtype="float64"):
    model, objective, x, y = torch_model(*regression(n, d), dtype)

    def work():
        model.zero_grad()
        value = objective(model(x), y) * n
        value.backward()
        model.likelihood.raw_noise.grad.item()
        return {"evidence": value.item()}

    return work


def gradient_sklearn(n, d):
    model = sklearn_model(d, optimizer=None).fit(*regression(n, d))
    return lambda: evidence(model.log_marginal_likelihood(model.kernel_.theta, eval_gradient=True))


def training_data(table=None, n=None, d=None):
    if table is None:
        return regression(n, d)
    values = load_table(table)
    return values[:, :-1], values[:, -1]


def scaled_data(**source):
    """With inputs of unit scale, which the peers' starting values assume."""
    x, y = training_data(**source)
    return (x - x.mean(0)) / x.std(0), y


def fit_ours(**source):
    import gpjax_lite as gpl

    x, y = training_data(**source)
    return lambda: {"evidence": gpl.fit(gpl.GP(gpl.Matern52()), x, y).log_marginal_likelihood}


def fit_sklearn(**source):
    x, y = scaled_data(**source)
    model = sklearn_model(x.shape[1], 1.0, 1.0, 1.0, normalize_y=True)
    unit = len(y) * np.log(y.std())
    return lambda: {"evidence": model.fit(x, y).log_marginal_likelihood_value_ - unit}


def fit_gpjax(**source):
    import gpjax as gpx

    model, data = gpjax_model(*scaled_data(**source), 1.0, 1.0, 1.0, "Constant")

    def loss(model, data):
        return -gpx.objectives.conjugate_mll(model, data)

    def work():
        _, history = gpx.fit_scipy(model=model, objective=loss, train_data=data, verbose=False)
        return {"evidence": -history[-1]}

    return work


def moments(result):
    return {"mean": np.abs(result[0]).mean(), "variance": np.asarray(result[1]).mean()}


def predict_ours(n, d, m):
    posterior, new = ours(d).condition(*regression(n, d)), regression(m, d, seed=1)[0]

    def work():
        prediction = posterior.predict_f(new)
        return moments((prediction.mean, prediction.variance))

    return work


def predict_tinygp(n, d, m):
    x, y = regression(n, d)

    def predict(gp, y, new):
        return gp.predict(y, new, return_var=True)

    gp = tiny(tiny_parameters(d), x)
    return jitted(predict, gp, y, regression(m, d, seed=1)[0], report=moments)


def gpjax_posterior(n, d):
    import paramax

    model, data = gpjax_model(*regression(n, d))
    return paramax.unwrap(model).condition(data)


def predict_gpjax(n, d, m):
    def predict(posterior, new):
        prediction = posterior(new, covariance="diagonal")
        return prediction.mean, prediction.variance

    return jitted(predict, gpjax_posterior(n, d), regression(m, d, seed=1)[0], report=moments)


def predict_gpytorch(n, d, m):
    import torch

    model, _, x, _ = torch_model(*regression(n, d))
    model.eval()
    new = x.new_tensor(regression(m, d, seed=1)[0])

    @torch.no_grad()
    def work():
        prediction = model(new)
        return moments((prediction.mean.cpu().numpy(), prediction.variance.cpu().numpy()))

    return work


def predict_sklearn(n, d, m):
    model = sklearn_model(d, noise=0, alpha=NOISE, optimizer=None).fit(*regression(n, d))
    new = regression(m, d, seed=1)[0]

    def work():
        mean, std = model.predict(new, return_std=True)
        return moments((mean, std**2))

    return work


def spread(draws):
    return {"variance": np.asarray(draws).var(0).mean()}


def sample_ours(n, d, m, draws):
    import jax

    posterior, new = ours(d).condition(*regression(n, d)), regression(m, d, seed=1)[0]
    return lambda: spread(posterior.sample(jax.random.key(0), new, draws))


def sample_tinygp(n, d, m, draws):
    import jax

    x, y = regression(n, d)

    def sample(gp, y, new):
        return gp.condition(y, new).gp.sample(jax.random.key(0), (draws,))

    return jitted(sample, tiny(tiny_parameters(d), x), y, regression(m, d, 1)[0], report=spread)


def sample_gpjax(n, d, m, draws):
    import jax

    def sample(posterior, new):
        return posterior(new).sample(jax.random.key(0), (draws,))

    return jitted(sample, gpjax_posterior(n, d), regression(m, d, seed=1)[0], report=spread)


def sample_gpytorch(n, d, m, draws):
    import torch

    model, _, x, _ = torch_model(*regression(n, d))
    model.eval()
    new = x.new_tensor(regression(m, d, seed=1)[0])
    return torch.no_grad()(lambda: spread(model(new).sample(torch.Size([draws])).cpu()))


def sample_sklearn(n, d, m, draws):
    model = sklearn_model(d, noise=0, alpha=NOISE, optimizer=None).fit(*regression(n, d))
    return lambda: spread(model.sample_y(regression(m, d, seed=1)[0], draws).T)


libraries = finder(globals())
GRADIENT = libraries("gradient", "tinygp", "gpjax", "gpytorch", "sklearn")
PREDICT = libraries("predict", "tinygp", "gpjax", "gpytorch", "sklearn")
SAMPLE = libraries("sample", "tinygp", "gpjax", "gpytorch", "sklearn")
FIT = libraries("fit", "sklearn", "gpjax")

CASES = [
    *(
        Case(f"gradient n={n} d={d}", GRADIENT, {"n": n, "d": d}, ("evidence",), 1e-4, required)
        for n, d, required in [
            (128, 4, 2),
            (512, 8, 4),
            (2048, 8, 5),
            (4096, 8, 3.5),
            (300, 1, 1),
            (1100, 100, 1),
        ]
    ),
    Case(
        "gradient float32 n=2048 d=8",
        libraries("gradient", "gpytorch"),
        {"n": 2048, "d": 8, "dtype": "float32"},
        ("evidence",),
        1e-3,
    ),
    Case(
        "fit concrete",
        libraries("fit", "sklearn"),
        {"table": "uciraw_concrete"},
        ("evidence",),
        0.01,
        required=1.5,
        cold=True,
    ),
    Case("fit n=150 d=2", FIT, {"n": 150, "d": 2}, ("evidence",), 0.05),
    Case("fit n=700 d=3", FIT, {"n": 700, "d": 3}, ("evidence",), 0.05),
    Case(
        "predict n=2048 m=10000",
        PREDICT,
        {"n": 2048, "d": 8, "m": 10_000},
        ("mean", "variance"),
        1e-4,
        1.2,
    ),
    Case("predict n=200 m=500", PREDICT, {"n": 200, "d": 2, "m": 500}, ("mean", "variance"), 1e-4),
    Case(
        "sample n=2048 m=2000",
        SAMPLE,
        {"n": 2048, "d": 8, "m": 2000, "draws": 256},
        ("variance",),
        0.02,
        2,
    ),
    Case(
        "sample n=200 m=300",
        SAMPLE,
        {"n": 200, "d": 2, "m": 300, "draws": 256},
        ("variance",),
        0.02,
    ),
]
