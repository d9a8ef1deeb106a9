"""Several outputs."""

import jax
import numpy as np
import pandas as pd
import pytest
from oracles import conditional, rbf
from scipy.stats import multivariate_normal

import gpjax_lite as gpl
from gpjax_lite.data.reading import read_data
from gpjax_lite.model.kernels.coregion import pooled_sizes


def intrinsic(count=2, rank=1):
    return gpl.RBF().on(0) * gpl.Coregion(count, rank).on(1)


def test_linear_coregionalisation_matches_numpy(rng):
    weights, own = rng.normal(size=(2, 3, 2)), rng.uniform(0.1, 1, (2, 3))
    means, noise = np.array([5.0, -2.0, 0.0]), np.array([0.1, 0.2, 0.3])
    x, new = (np.column_stack([rng.normal(size=n), np.arange(n) % 3]) for n in (14, 6))
    y, (index, new_index) = rng.normal(size=14), (v[:, 1].astype(int) for v in (x, new))

    def oracle(a, b):
        pairs = np.ix_(a[:, 1].astype(int), b[:, 1].astype(int))
        between = [(w @ w.T + np.diag(v))[pairs] for w, v in zip(weights, own, strict=True)]
        return rbf(a[:, :1], b[:, :1]) * between[0] + rbf(a[:, :1], b[:, :1], 2) * between[1]

    terms = (gpl.RBF(i + 1).on(0) * gpl.Coregion(3, 2, weights[i], own[i]).on(1) for i in range(2))
    gp = gpl.GP(sum(terms), gpl.ConstantMean(means), gpl.Gaussian(noise))
    covariance = oracle(x, x) + np.diag(noise[index])
    evidence = multivariate_normal(means[index], covariance).logpdf(y)
    np.testing.assert_allclose(jax.jit(gpl.GP.log_marginal_likelihood)(gp, x, y), evidence)
    change, spread = conditional(covariance, oracle(x, new), oracle(new, new), y - means[index])
    prediction = gp.condition(x, y).predict_y(new)
    np.testing.assert_allclose(prediction.mean, means[new_index] + change)
    np.testing.assert_allclose(prediction.variance, np.diag(spread) + noise[new_index])


def two_outputs(rng, units, offsets):
    """The second output mirrors the first, is noisier, and is seen on the left half only."""
    index = np.repeat([0, 1], 40)
    t = rng.uniform(0, 1, 80) * np.where(index, 5, 10)
    y = np.where(index, -1, 1) * np.sin(2 * t) + np.where(index, 0.15, 0.03) * rng.normal(size=80)
    return np.column_stack([t, index]), np.take(offsets, index) + np.take(units, index) * y


@pytest.mark.slow
def test_the_default_fit_is_the_same_in_any_units_of_each_output():
    new, evidences = np.column_stack([np.linspace(5, 10, 20), np.ones(20)]), []
    for units, offsets in ((1, 1), (0, 0)), ((1e6, 1e-3), (3e8, -7)), ((1e-4, 1e3), (1, 1e5)):
        fit = gpl.fit(gpl.GP(intrinsic()), *two_outputs(np.random.default_rng(0), units, offsets))
        evidences.append(fit.log_marginal_likelihood + 40 * np.log(units).sum())
        unseen = (fit.posterior.predict_f(new).mean - offsets[1]) / units[1]
        np.testing.assert_allclose(unseen, -np.sin(2 * new[:, 0]), atol=0.2)
        noise = np.sqrt(fit.model.likelihood.variance) / np.array(units)
        np.testing.assert_allclose(noise, [0.03, 0.15], rtol=0.35)
    np.testing.assert_allclose(evidences, evidences[0], atol=0.02)


def with_a_rare_level(rng, rows):
    """Four levels of one curve, with 15 rows each but the last; and new rows of that one."""
    index = np.r_[np.repeat([0, 1, 2], 15), np.full(40, 3)]
    t, phase = rng.uniform(0, 10, 85), rng.uniform(0, 6, 4)[index]
    y = 0.3 * rng.normal(size=4)[index] + np.sin(t) + 0.25 * np.sin(0.8 * t + phase)
    x, y = np.column_stack([t, index]), y + 0.15 * rng.normal(size=85)
    return x[:50], np.where(np.arange(50) < 45 + rows, y[:50], np.nan), x[50:], y[50:]


@pytest.mark.slow
@pytest.mark.parametrize("rows", [0, 1, 2])
def test_a_level_with_few_rows_borrows_from_the_others(rows, rng):
    inside, errors, widths = [], [], []
    for _ in range(8):
        x, y, new, held_out = with_a_rare_level(rng, rows)
        band = gpl.fit(gpl.GP(intrinsic(4)), x, y).predict_y(new)
        lower, upper = band.interval(0.95)
        inside.append((lower < held_out) & (held_out < upper))
        errors.append(gpl.metrics.rmse(band, held_out))
        widths.append(band.std.mean())
    assert np.mean(inside) > 0.9 and np.median(widths) < 2
    assert np.median(errors) < 0.5**0.5  # what the level's true mean alone would leave


@pytest.mark.parametrize(
    ("rows", "unit", "pooled"), [(2, 0.1, True), (2, 1e-8, False), (11, 0.5, False)]
)
def test_only_a_size_that_chance_could_explain_is_pooled(rows, unit, pooled):
    index = np.r_[np.zeros(100, int), np.ones(rows, int)]
    y = np.where(index, unit, 1) * (-1.0) ** np.arange(len(index))
    scales = gpl.DataScales.of(read_data(index, y))
    std = np.sqrt(pooled_sizes(scales, index, 3))
    np.testing.assert_allclose(std[np.array([0, 2])], [1, y.std()])
    assert std[1] > 0.5 if pooled else std[1] == pytest.approx(unit, rel=1e-3)


@pytest.mark.slow
def test_linear_coregionalisation_separates_two_lengthscales(rng):
    t = rng.uniform(0, 10, 150)
    index, units = np.arange(150) % 3, np.array([1, 1e4, 1e-2])
    mixing = np.array([[1, 0.3], [-1, 0.5], [0.2, -1]])
    y = (mixing[index] * np.column_stack([np.sin(t / 1.5), np.sin(6 * t)])).sum(1)
    x, y = np.column_stack([t, index]), units[index] * (50 + y + 0.03 * rng.normal(size=150))
    linear = gpl.fit(gpl.GP(intrinsic(3) + intrinsic(3)), x, y)
    short, long = sorted(term.factors[0].kernel.lengthscale for term in linear.model.kernel.terms)
    assert long > 4 * short
    np.testing.assert_allclose(np.sqrt(linear.model.likelihood.variance) / units, 0.03, rtol=0.4)


@pytest.mark.slow
def test_named_columns_float32_and_an_output_without_data(rng):
    x, y = (v.astype("f4") for v in two_outputs(rng, (100, 0.1), (1000, 0)))
    table = pd.DataFrame({"output": x[:, 1].astype(int), "t": x[:, 0]})
    kernel = gpl.Matern52().on("t") * gpl.Coregion(3).on("output")
    fit = gpl.fit(gpl.GP(kernel), table, y)
    prediction = fit.posterior.predict_y(pd.DataFrame({"t": [7.0, 7.0], "output": [1, 2]}))
    assert prediction.mean.dtype == np.float32
    assert np.isfinite(prediction.variance).all()
    np.testing.assert_allclose(prediction.mean[0], -0.1 * np.sin(14), atol=0.03)
    assert fit.model.sample(jax.random.key(0), table, 2).shape == (2, 80)


def test_given_numbers_stay_shared_and_declarations_are_kept():
    shared = gpl.GP(intrinsic(), gpl.ConstantMean(1.0), gpl.Gaussian(0.1))
    assert (type(shared.mean), type(shared.likelihood)) == (gpl.ConstantMean, gpl.Gaussian)
    bounded = gpl.GP(intrinsic(), likelihood=gpl.Gaussian(gpl.param(bounds=(0.5, 2))))
    assert "unset, bounds (0.5, 2)" in repr(bounded)
    again = gpl.GP(bounded.kernel, bounded.mean, bounded.likelihood)
    assert jax.tree.structure(again) == jax.tree.structure(bounded)
    assert "kernel.factors[0].kernel.variance" not in gpl.unconstrain(shared)[0]


def test_white_times_coregion_is_noise_for_each_output():
    noise = gpl.White() * gpl.Coregion(2, 1, gpl.fixed(0.0), [0.1, 0.2])
    np.testing.assert_allclose(noise([0, 1, 1]), np.diag([0.1, 0.2, 0.2]))


@pytest.mark.parametrize("index", [2, -1, 0.5])
def test_indices_outside_the_outputs_are_refused(index):
    gp, good = gpl.GP(intrinsic()), [[0.0, 0], [1.0, 1]]
    message = f"2 outputs, but the index column of x has {index} in row 1.*from 0 to 1"
    bad = [[0.0, 0], [1.0, index]]
    with pytest.raises(ValueError, match=message):
        gpl.fit(gp, bad, [1, 2])
    with pytest.raises(ValueError, match=message):
        gp.condition(good, [1, 2]).predict_f(bad)


def test_traced_indices_outside_the_outputs_give_nan():
    diagonal = jax.jit(lambda x: gpl.Coregion(2).diag(x))(np.array([-1.0, 0, 1, 2]))
    np.testing.assert_array_equal(diagonal, [np.nan, 2, 2, np.nan])


def test_coregion_refuses_wrong_shapes():
    with pytest.raises(ValueError, match=r"\.on\(column\)"):
        (gpl.RBF() * gpl.Coregion(2))(np.zeros((3, 2)))
    with pytest.raises(ValueError, match=r"weights has shape \(3,\)"):
        gpl.Coregion(2, 1, [1, 2, 3])([0])
    with pytest.raises(ValueError, match="rank is 3"):
        gpl.Coregion(2, 3)
    with pytest.raises(ValueError, match=r"Gaussian.variance has shape \(3,\).*2 outputs"):
        gpl.GP(intrinsic(), likelihood=gpl.Gaussian([1, 2, 3])).condition([[0, 0]], [1])


def test_output_rows_pair_with_a_flattened_table():
    np.testing.assert_array_equal(gpl.output_rows([5, 7], 2), [[5, 0], [5, 1], [7, 0], [7, 1]])
