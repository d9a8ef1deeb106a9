import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from oracles import distance, matern52, rbf
from sklearn.gaussian_process import kernels as sk

import gpjax_lite as gpl

SCALES = np.array([0.7, 1.9])


class Laplacian(gpl.AbstractKernel):
    lengthscale: float = 1
    variance: float = 1

    def evaluate(self, x1, x2):
        return self.variance * jnp.exp(-jnp.linalg.norm(x1 - x2) / self.lengthscale)


class Cauchy(gpl.AbstractStationary):
    def profile(self, r2):
        return 1 / (1 + r2)


def periodic(a, b):
    return np.exp(-2 * (np.sin(np.pi * (a[:, None] - b) / 1.3) ** 2 / SCALES**2).sum(-1))


def linear(a, b):
    return 0.4 + 2 * (a - 1) @ (b - 1).T


FORMULAS = {
    "RBF": (gpl.RBF(SCALES, 2), 2 * sk.RBF(SCALES)),
    "Matern12": (gpl.Matern12(SCALES), sk.Matern(SCALES, nu=0.5)),
    "Matern32": (gpl.Matern32(SCALES), sk.Matern(SCALES, nu=1.5)),
    "Matern52": (gpl.Matern52(SCALES), sk.Matern(SCALES, nu=2.5)),
    "RationalQuadratic": (gpl.RationalQuadratic(0.8, alpha=3), sk.RationalQuadratic(0.8, 3)),
    "PoweredExponential": (
        gpl.PoweredExponential(SCALES, power=1.5),
        lambda a, b: np.exp(-(distance(a, b, SCALES) ** 1.5)),
    ),
    "Periodic": (gpl.Periodic(SCALES, period=1.3), periodic),
    "Linear": (gpl.Linear(2, bias=0.4, origin=1), linear),
    "Polynomial": (gpl.Polynomial(3, 2, 0.4, 1), lambda a, b: linear(a, b) ** 3),
    "Brownian": (gpl.Brownian(2).on(1), lambda a, b: 2 * np.minimum(a[:, 1:], b[:, 1])),
    "composite": (
        3 * (gpl.RBF().on(0) + gpl.Constant(0.5)) * gpl.Matern52(),
        lambda a, b: 3 * (rbf(a[:, 0], b[:, 0]) + 0.5) * matern52(a, b),
    ),
    "own kernel": (Laplacian(2, 3), lambda a, b: 3 * np.exp(-distance(a, b, 2))),
    "own profile": (Cauchy(lengthscale=SCALES), lambda a, b: 1 / (1 + distance(a, b, SCALES) ** 2)),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula_and_gradient_with_coincident_points(name, rng):
    kernel, formula = FORMULAS[name]
    x = rng.uniform(0, 3, (6, 2))
    x[5] = x[0]

    @jax.jit
    def results(kernel, x):
        return kernel(x), kernel.diag(x), jax.grad(lambda k: k(x).sum())(kernel)

    # A fixed constant, as in `c * k`, has no gradient.
    kernel = kernel.map_parameters(lambda _, p: p.replace(fixed=False))
    gram, diagonal, gradient = results(kernel, x)
    assert_allclose(gram, formula(x, x), rtol=1e-12)
    assert_allclose(diagonal, np.diag(gram), rtol=1e-12)
    up, down = (
        results(jax.tree.map(lambda v, c=c: v * c, kernel), x)[0] for c in (1.00001, 0.99999)
    )
    slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(kernel), strict=True))
    assert_allclose(slope, (up - down).sum() / 2e-5, rtol=1e-6)


def test_distance_is_euclidean():
    assert_allclose(gpl.Matern52()([[0, 0]], [[1, 1]]), [[0.31728]], atol=5e-6)


@pytest.mark.parametrize(
    ("kernel", "derivatives"),
    [
        (gpl.RBF(), [0, -1, 0, 3]),
        (gpl.Matern52(), [0, -5 / 3, 0, 25]),
        (gpl.Matern32(), [0, -3]),
        (gpl.Periodic(period=2 * np.pi), [0, -1]),
    ],
)
def test_derivatives_at_zero_distance_are_exact(kernel, derivatives):
    def derivative(t):
        return kernel.evaluate(t[None], jnp.array([0.5]))

    for expected in derivatives:
        derivative = jax.grad(derivative)
        assert_allclose(jax.jit(derivative)(0.5), expected, atol=1e-12)


def test_periodic_on_a_grid_is_positive_semidefinite():
    grid = np.stack(np.meshgrid(np.arange(4.0), np.arange(4.0)), -1).reshape(-1, 2)
    assert np.linalg.eigvalsh(gpl.Periodic(period=2.7)(grid)).min() > -1e-12


def test_a_kernel_on_one_column_ignores_the_other(rng):
    x = rng.normal(size=(6, 2))
    kernel = 2 * gpl.RBF().on(0) + (gpl.Linear() * gpl.Matern32()).on([0])
    moved = x + [0, 1] * rng.normal(size=(6, 2))
    assert_array_equal(kernel(x), kernel(moved))
    assert_array_equal(kernel.diag(x), kernel.diag(moved))
    table = pd.DataFrame(x[:, ::-1], columns=["b", "a"])
    assert_allclose(gpl.RBF().on("a")(table), rbf(x[:, 0], x[:, 0]))


def test_float32_distances_survive_an_offset():
    near_zero = np.linspace(0, 1, 513, dtype=np.float32)
    kernel = gpl.Matern52(0.1) + gpl.Periodic(period=0.25)
    gram = kernel(near_zero + 500)
    assert gram.dtype == np.float32
    assert_allclose(gram, kernel(near_zero), atol=1e-6)


def test_white_belongs_to_rows():
    kernel, x = gpl.RBF() * (gpl.White(0.5) + gpl.Constant(1.0)), np.array([0.0, 0.0, 1.0])
    assert_allclose(kernel(x, x), rbf(x, x))
    assert_allclose(kernel(x), rbf(x, x) + 0.5 * np.eye(3))
    assert_allclose(kernel.diag(x), 1.5)


def test_many_columns_and_many_rows(rng):
    a, b, scales = rng.normal(size=(700, 37)), rng.normal(size=(300, 37)), rng.uniform(3, 9, 37)
    assert_allclose(gpl.Matern52(scales)(a, b), matern52(a, b, scales), rtol=1e-12)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: gpl.PoweredExponential(power=3), "at most 2"),
        (lambda: gpl.RBF(variance=-1), "RBF.variance is -1"),
        (lambda: gpl.RBF(0), "above 0"),
        (lambda: gpl.RBF(np.nan), "finite"),
        (lambda: -2 * gpl.RBF(), "at least 0"),
        (lambda: gpl.RBF([1, 2, 3])(np.zeros(4)), r"shape \(3,\).*1 column"),
        (
            lambda: jax.jit(lambda x: gpl.RBF([1, 2, 3]).diag(x))(np.zeros(4)),
            r"shape \(3,\).*1 column",
        ),
        (lambda: gpl.Brownian()([-1.0, 1.0]), "Shift x"),
        (lambda: gpl.RBF().on(2)(np.zeros((3, 2))), "2 unnamed"),
        (lambda: gpl.Polynomial(1.5), "integer"),
    ],
)
def test_bad_kernels_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
