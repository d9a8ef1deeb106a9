"""A `GP` only holds its parts, so swapping one is the same as building the model anew."""

import dataclasses

import equinox as eqx
import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import evidence, rbf
from saving import assert_identical

import gpjax_lite as gpl

T = np.linspace(0, 6, 8)
ROWS, Y = gpl.output_rows(T, 2), np.c_[100 + np.sin(T), np.cos(T)].ravel()
PARTS = {
    "kernel": gpl.RBF(),
    "mean": gpl.ConstantMean(100.0),
    "likelihood": gpl.Gaussian(0.01),
    "inference": gpl.Exact(),
}
KERNELS = {
    "plain": gpl.RBF(),
    "gradients": gpl.WithGradients(gpl.RBF()),
    "outputs": gpl.RBF().on(0) * gpl.Coregion(2).on(1),
}


def by_tree_at(gp, name, part):
    return eqx.tree_at(lambda gp: getattr(gp, name), gp, part)


def by_replace(gp, name, part):
    return dataclasses.replace(gp, **{name: part})


each_way = pytest.mark.parametrize("swap", [by_tree_at, by_replace])


def model(**parts):
    return gpl.GP(**PARTS | parts)


@pytest.mark.parametrize("name", KERNELS)
def test_the_parts_are_kept_as_given(name):
    gp = model(kernel=KERNELS[name])
    gp.condition(ROWS, Y)
    assert_identical((gp.kernel, gp.mean), (KERNELS[name], PARTS["mean"]))
    assert_identical(gp.likelihood, PARTS["likelihood"])


@each_way
@pytest.mark.parametrize("old", KERNELS)
@pytest.mark.parametrize("new", KERNELS)
def test_a_swapped_kernel(swap, old, new):
    swapped, built = swap(model(kernel=KERNELS[old]), "kernel", KERNELS[new]), KERNELS[new]
    assert_identical(swapped, built := model(kernel=built))
    assert swapped.log_marginal_likelihood(ROWS, Y) == built.log_marginal_likelihood(ROWS, Y)


@each_way
def test_swaps_to_gradients_and_back_equal_the_dense_formulas(swap):
    lag, k = T[:, None] - T, rbf(T, T)
    gram = np.array([[k, lag * k], [-lag * k, (1 - lag**2) * k]]).transpose(2, 0, 3, 1)
    noise, residual = 0.01 * np.eye(16), Y - np.tile([100, 0], 8)  # A constant has no slope.
    there = swap(model(), "kernel", KERNELS["gradients"])
    expected = evidence(gram.reshape(16, 16) + noise, residual)
    assert_allclose(there.log_marginal_likelihood(ROWS, Y), expected)
    back = swap(there, "kernel", gpl.RBF())
    expected = evidence(rbf(ROWS, ROWS) + noise, Y - 100)
    assert_allclose(back.log_marginal_likelihood(ROWS, Y), expected)


@each_way
@pytest.mark.parametrize("old", ["gradients", "outputs"])
def test_a_kernel_swapped_in_a_posteriors_model(swap, old):
    conditioned = model(kernel=KERNELS[old]).condition(ROWS, Y).model
    swapped = swap(conditioned, "kernel", gpl.RBF())
    built = gpl.GP(gpl.RBF(), conditioned.mean, conditioned.likelihood)
    expected = evidence(rbf(ROWS, ROWS) + 0.01 * np.eye(16), Y - 100)
    assert_allclose([gp.log_marginal_likelihood(ROWS, Y) for gp in (swapped, built)], expected)


@each_way
@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("mean", gpl.LinearMean(0.5, 99.0)),
        ("mean", lambda x: 100 + x[0] ** 2),
        ("likelihood", gpl.Gaussian([0.01, 0.5])),
        ("inference", gpl.Iterative()),
    ],
    ids=["mean", "function", "likelihood", "inference"],
)
def test_any_other_part(swap, name, part):
    base = model(kernel=KERNELS["gradients"])
    swapped, built = swap(base, name, part), model(kernel=KERNELS["gradients"], **{name: part})
    assert swapped.log_marginal_likelihood(ROWS, Y) == built.log_marginal_likelihood(ROWS, Y)


@each_way
@pytest.mark.parametrize(
    ("name", "part", "error"),
    [
        ("likelihood", gpl.Poisson(), ValueError),
        ("kernel", gpl.Gaussian(), TypeError),
        ("inference", gpl.StateSpace(), ValueError),
    ],
)
def test_a_swap_is_refused_as_the_constructor_would(swap, name, part, error):
    with pytest.raises(error) as built:
        model(**{name: part}).log_marginal_likelihood(T, np.arange(8))
    with pytest.raises(error) as swapped:
        swap(model(), name, part).log_marginal_likelihood(T, np.arange(8))
    assert str(swapped.value) == str(built.value)


def test_a_swapped_value_keeps_its_declaration():
    kernel = gpl.RBF(gpl.fixed(1.0), gpl.param(2.0, bounds=(1, 3)))
    gp = model(kernel=by_tree_at(kernel, "lengthscale", 0.5))
    fitted = gpl.fit(gp, T, 100 + 50 * np.sin(T)).model.kernel
    assert (fitted.lengthscale, fitted.variance) == (0.5, 3)
