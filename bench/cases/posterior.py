"""Around the posterior: function draws, updates, leave-one-out, terms and random features."""

import numpy as np

from bench.cases.exact import (
    LENGTHSCALE,
    NOISE,
    VARIANCE,
    gpjax_model,
    gpjax_posterior,
    jitted,
    moments,
    ours,
    spread,
    torch_model,
)
from bench.harness import Case, finder, regression


def functions_ours(n, d, m, draws):
    import jax

    posterior, new = ours(d).condition(*regression(n, d)), regression(m, d, seed=1)[0]
    return lambda: spread(posterior.sample_functions(jax.random.key(0), draws)(new))


def functions_gpjax(n, d, m, draws):
    import jax

    posterior = gpjax_posterior(n, d)

    def sample(posterior, key, new):  # 1,024 frequencies are our 2,048 features.
        return posterior.sample_approx(draws, key, 1024)(new).T

    return jitted(sample, posterior, jax.random.key(0), regression(m, d, seed=1)[0], report=spread)


def update_ours(n, d, rows):
    posterior, (x, y) = ours(d).condition(*regression(n, d)), regression(rows, d, seed=1)

    def work():
        prediction = posterior.update(x, y).predict_f(x + 0.1)
        return moments((prediction.mean, prediction.variance))

    return work


def update_gpytorch(n, d, rows):
    import gpytorch
    import torch

    model, _, x, _ = torch_model(*regression(n, d))
    x, y = (x.new_tensor(v) for v in regression(rows, d, seed=1))
    gpytorch.settings.fast_pred_var().__enter__()  # With Cholesky factors, its cache is exact.
    torch.no_grad()(model.eval())(x)

    @torch.no_grad()
    def work():
        prediction = model.get_fantasy_model(x, y)(x + 0.1)
        return moments((prediction.mean.cpu().numpy(), prediction.variance.cpu().numpy()))

    return work


def score(result):
    return {"score": result[0]}


def _with_gradient(function, gradient):
    import jax

    return jax.value_and_grad(function) if gradient else lambda *arguments: [function(*arguments)]


def loo_ours(n, d, gradient):
    function = _with_gradient(lambda gp, x, y: gp.condition(x, y).loo().log_prob(y).sum(), gradient)
    return jitted(function, ours(d), *regression(n, d), report=score)


def loo_gpjax(n, d, gradient):
    import equinox as eqx
    import gpjax as gpx
    import paramax

    model, data = gpjax_model(*regression(n, d))
    arrays, rest = eqx.partition(model, eqx.is_inexact_array)

    def objective(arrays, data):
        return gpx.objectives.conjugate_loocv(paramax.unwrap(eqx.combine(arrays, rest)), data)

    return jitted(_with_gradient(objective, gradient), arrays, data, report=score)


def loo_gpytorch(n, d, gradient):
    import gpytorch
    import torch

    model, _, x, y = torch_model(*regression(n, d))
    objective = gpytorch.mlls.LeaveOneOutPseudoLikelihood(model.likelihood, model)

    @torch.set_grad_enabled(gradient)
    def work():
        value = objective(model(x), y) * n
        if gradient:
            model.zero_grad()
            value.backward()
        return {"score": value.item()}

    return work


def terms_ours(n, m):
    import gpjax_lite as gpl

    gp = gpl.GP(gpl.RBF(LENGTHSCALE) + gpl.Matern32(0.3), gpl.ZeroMean(), gpl.Gaussian(NOISE))
    posterior, new = gp.condition(*regression(n, 1)), regression(m, 1, seed=1)[0]
    return lambda: moments(np.swapaxes([(t.mean, t.variance) for t in posterior.terms(new)], 0, 1))


def terms_tinygp(n, m):
    import tinygp

    (x, y), new = regression(n, 1), regression(m, 1, seed=1)[0]
    terms = tinygp.kernels.ExpSquared(LENGTHSCALE), tinygp.kernels.Matern32(0.3)

    def predict(gp, y, new):
        parts = [gp.predict(y, new, kernel=term, return_var=True) for term in terms]
        return tuple(zip(*parts, strict=True))

    gp = tinygp.GaussianProcess(terms[0] + terms[1], x, diag=NOISE)
    return jitted(predict, gp, y, new, report=moments)


def features_ours(n, d, count):
    import jax

    import gpjax_lite as gpl

    kernel = gpl.RBF(np.full(d, LENGTHSCALE), VARIANCE)
    gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(NOISE), gpl.RandomFeatures(count))
    function = jax.value_and_grad(lambda gp, x, y: gp.log_marginal_likelihood(x, y) / n)
    return jitted(function, gp, *regression(n, d), report=lambda r: {"evidence per row": r[0]})


def features_gpytorch(n, d, count):
    import gpytorch
    import torch

    torch.manual_seed(0)
    model, objective, x, y = torch_model(*regression(n, d))
    features = gpytorch.kernels.RFFKernel(count // 2, d, ard_num_dims=d)
    model.kernel.base_kernel = features.to(x)
    features.lengthscale = LENGTHSCALE

    def work():
        model.zero_grad()
        value = objective(model(x), y)
        value.backward()
        return {"evidence per row": value.item()}

    return work


libraries = finder(globals())
MOMENTS = ("mean", "variance")

CASES = [
    *(
        Case(
            f"function draws n={n} m={m}",
            libraries("functions", "gpjax"),
            {"n": n, "d": 4, "m": m, "draws": draws},
            ("variance",),
            0.01,
        )
        for n, m, draws in [(200, 500, 256), (1024, 10_000, 256)]
    ),
    Case(
        "update n=2048 rows=8",
        libraries("update", "gpytorch"),
        {"n": 2048, "d": 8, "rows": 8},
        MOMENTS,
    ),
    *(
        Case(
            f"loo {'gradient' if gradient else 'value'} n=1024",
            libraries("loo", "gpjax", "gpytorch"),
            {"n": 1024, "d": 8, "gradient": gradient},
            ("score",),
            1e-4,
        )
        for gradient in (False, True)
    ),
    Case("terms n=1024 m=2000", libraries("terms", "tinygp"), {"n": 1024, "m": 2000}, MOMENTS),
    *(
        Case(
            f"random features n={n} count=512",
            libraries("features", "gpytorch"),
            {"n": n, "d": 4, "count": 512},
            ("evidence per row",),
            0.02,
        )
        for n in (10_000, 100_000)
    ),
]
