import jax
import numpy as np
import pandas as pd
import pytest
from hosts import run_on_hosts
from numpy.testing import assert_allclose, assert_array_equal
from oracles import best_matern52_evidence, evidence, rbf
from scipy.optimize import minimize

import gpjax_lite as gpl
from gpjax_lite.batch.schedule import Schedule, choose_sizes, plan

GP = gpl.GP(gpl.RBF())
slow = pytest.mark.slow


def series(lengths, seed=0):
    rng = np.random.default_rng(seed)
    xs = [rng.uniform(0, 8, n) for n in lengths]
    return xs, [np.sin(x + rng.normal()) + rng.normal() + 0.2 * rng.normal(size=len(x)) for x in xs]


XS, YS = series([24, 9, 17, 24, 12, 20])


@pytest.fixture(scope="module")
def fits():
    return gpl.fit_many(GP, XS, YS)


def padded(rows):
    return np.stack([np.pad(row, (0, 24 - len(row)), constant_values=np.nan) for row in rows])


def test_each_result_is_that_of_fit_alone(fits):
    for i, (x, y) in enumerate(zip(np.nan_to_num(padded(XS)), padded(YS), strict=True)):
        alone = gpl.fit(GP, x, y)
        assert_allclose(fits.log_marginal_likelihood[i], alone.log_marginal_likelihood, atol=1e-6)
    assert fits.converged.all() and fits.history is None
    assert_allclose(fits[-1].log_marginal_likelihood, fits.log_marginal_likelihood[-1])


def test_every_form_of_input(fits):
    names = np.array(["f", "e", "d", "c", "b", "a"])
    ids = np.repeat(names, list(map(len, XS)))
    table = pd.DataFrame({"id": ids, "x": np.concatenate(XS), "y": np.concatenate(YS)})
    table = table.iloc[np.argsort(table.groupby("id").cumcount(), kind="stable")]
    long = gpl.fit_many(GP, gpl.Datasets.from_groups(table.id, table.x, table.y))
    mapped = gpl.fit_many(GP, *(dict(zip(names, rows, strict=True)) for rows in (XS, YS)))
    for other in (long, mapped, gpl.fit_many(GP, padded(XS), padded(YS))):
        assert_allclose(other.log_marginal_likelihood, fits.log_marginal_likelihood)
    frame = pd.DataFrame(long.to_columns())
    assert frame.id.tolist() == list(names) and (frame.status == "CONVERGED").all()
    assert frame["kernel.lengthscale"][1] == long.by_id("e").model.kernel.lengthscale

    means = long.predict_f(gpl.Datasets.from_groups(["a", "e", "a"], [1, 2, 3])).mean
    expected = fits.predict_f([np.array(v) for v in ([], [2], [], [], [], [1, 3])]).mean
    assert_allclose(means, expected)
    assert np.isfinite(means).sum(1).tolist() == [0, 1, 0, 0, 0, 2]
    with pytest.raises(KeyError, match="'z'"):
        long.predict_f(gpl.Datasets.from_groups(["z"], [1]))


def test_hopeless_datasets_get_a_status_and_spoil_nothing(fits):
    xs = [*XS, [], [1.0], [1, 2, 3], [1, np.nan], [1, 2]]
    ys = [*YS, [], [5.0], [2, 2, 2], [1, 2], [1, np.inf]]
    with pytest.warns(gpl.ConvergenceWarning, match="5 of 11") as caught:
        mixed = gpl.fit_many(GP, xs, ys)
    assert len(caught) == 1
    assert mixed.to_columns()["status"][6:].tolist() == [
        "EMPTY",
        *["CONSTANT"] * 2,
        *["BAD_DATA"] * 2,
    ]
    assert_allclose(mixed.log_marginal_likelihood[:6], fits.log_marginal_likelihood)
    assert_allclose(mixed.predict_f([1, 2]).mean[6:, 0], [0, 5, 2, np.nan, np.nan])


def test_batched_predictions_equal_single_ones(fits):
    new, key, one = np.linspace(0, 8, 5), jax.random.key(0), fits[2].posterior
    assert_allclose(fits.predict_y(new).variance[2], one.predict_y(new).variance)
    draws = one.sample(jax.random.fold_in(key, 2), new, 3)
    assert_allclose(fits.sample(key, new, 3)[2], draws, atol=1e-8)
    loo = fits.loo().mean
    assert_allclose(loo[2, :17], one.loo().mean)
    assert loo.shape == (6, 24) and np.isnan(loo[2, 17:]).all()


@slow
def test_the_lockstep_schedule_gives_the_same_fits():
    xs, ys = series([8] * 600)
    lockstep, stream = (gpl.fit_many(GP, xs, ys, schedule=s) for s in ("lockstep", "stream"))
    assert_allclose(lockstep.log_marginal_likelihood, stream.log_marginal_likelihood, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((GP, XS[:5], YS), "xs has 5 datasets"),
        ((GP, XS[::-1], YS), "20 rows for dataset 0"),
        ((GP, XS[0], YS[0]), "use fit"),
        ((GP, np.zeros((3, 4)), np.zeros((3, 5))), r"shape \(3, 4\)"),
        ((gpl.GP(gpl.RBF(gpl.each([1, 2]))), XS, YS), "values for 2 datasets"),
    ],
)
def test_inputs_that_do_not_line_up_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        gpl.fit_many(*arguments)


@pytest.mark.parametrize("schedule", [Schedule.STREAM, Schedule.LOCKSTEP])
def test_many_lengths_need_few_programs(schedule, rng):
    lengths = np.exp(rng.uniform(0, 6, 20_000)).astype(int)
    chunks = list(plan(lengths, np.arange(20_000), schedule, workers=2, cuts=True))
    assert len({chunk.layout for chunk in chunks}) <= len(choose_sizes(lengths)) <= 8
    assert sorted(np.concatenate([chunk.indices for chunk in chunks])) == list(range(20_000))
    assert all(lengths[c.indices].max() <= c.layout.sizes[-1] for c in chunks)


@slow
def test_values_by_dataset_known_noise_and_a_second_batch():
    scales, stds = np.linspace(1, 2, 6), [np.full(len(x), 0.1) for x in XS]
    gp = gpl.GP(gpl.RBF(gpl.fixed(gpl.each(scales)), gpl.param(bounds=(0.01, 50))))
    first = gpl.fit_many(gp, XS, YS, y_std=stds, history=True, objective="marginal_likelihood")
    assert_array_equal(first.model.kernel.lengthscale, scales)
    alone = gpl.fit(
        gpl.GP(gpl.RBF(gpl.fixed(2.0))), XS[5], YS[5], y_std=0.1, objective="marginal_likelihood"
    )
    assert_allclose(first[5].history[-1], alone.log_marginal_likelihood, atol=1e-4)
    second = gpl.fit_many(
        first.model, XS, YS, y_std=0.1, restarts=0, objective="marginal_likelihood"
    )
    assert_allclose(second.log_marginal_likelihood, first.log_marginal_likelihood, atol=1e-3)
    assert second.steps.sum() < first.steps.sum() / 3


@pytest.mark.parametrize("common", [True, pytest.param(False, marks=slow)])
def test_shared_parameters_maximise_the_summed_likelihood(common, rng):
    xs = [XS[0]] * 6 if common else XS
    ys = [np.sin(x + i) + i + 0.2 * rng.normal(size=len(x)) for i, x in enumerate(xs)]
    noise = gpl.param(shared=True) if common else None
    gp = gpl.GP(gpl.param(gpl.RBF(), shared=True), likelihood=gpl.Gaussian(noise))
    fits = gpl.fit_many(gp, xs[0] if common else xs, ys, objective="marginal_likelihood")

    def loss(z):
        noises = np.exp(z[8:] * np.ones(6))
        return -sum(
            evidence(np.exp(z[1]) * rbf(x, x, np.exp(z[0])) + noise * np.eye(len(x)), y - mean)
            for x, y, mean, noise in zip(xs, ys, z[2:8], noises, strict=True)
        )

    best = minimize(loss, [0.5, 0, *range(6), *[-3] * (1 if common else 6)], method="BFGS")
    assert_allclose(fits.log_marginal_likelihood.sum(), -best.fun, atol=1e-3)
    assert_allclose(fits.model.kernel.lengthscale, np.full(6, np.exp(best.x[0])), rtol=1e-2)
    assert_allclose(fits.predict_f([1.0]).mean[3], fits[3].posterior.predict_f([1.0]).mean)


@slow
@pytest.mark.exhaustive
def test_m3_series_reach_their_best_optimum(public_file):
    """Every sixth series, against a dense grid. The README states this share."""
    table = np.loadtxt(public_file("many_m3"), str, delimiter=",", skiprows=1)
    starts = np.flatnonzero(table[1:, 0] != table[:-1, 0]) + 1
    series = np.split(table[:, 1:].astype(float), starts)[::6]
    xs, ys = ([rows[:, i] for rows in series] for i in range(2))
    fits = gpl.fit_many(
        gpl.GP(gpl.Matern52()), xs, ys, progress=False, objective="marginal_likelihood"
    )
    excess = fits.log_marginal_likelihood - list(map(best_matern52_evidence, xs, ys))
    assert len(series) == 501 and fits.converged.all()
    assert np.mean(excess > -0.1) >= 0.996
    assert excess.max() < 0.1  # A value above the grid's best would be a wrong one.


WORKER = """
(folder,) = arguments
data = np.load(f"{folder}/data.npz")
fits = gpl.fit_many(gpl.GP(gpl.RBF()), data["x"], data["y"], checkpoint=f"{folder}/run")
results = fits.log_marginal_likelihood, fits.predict_f([1.0]).mean[:, 0]
np.savez(f"{folder}/{process}.npz", *results, devices=jax.device_count())
"""


@slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_several_devices_and_hosts(hosts, fits, tmp_path):
    np.savez(tmp_path / "data.npz", x=padded(XS), y=padded(YS))
    assert run_on_hosts(WORKER, hosts, 2, tmp_path) == [0] * hosts
    for process in range(hosts):
        found = np.load(tmp_path / f"{process}.npz")
        assert found["devices"] == 2 * hosts
        assert_allclose(found["arr_0"], fits.log_marginal_likelihood, atol=1e-6)
        assert_allclose(found["arr_1"], fits.predict_f([1.0]).mean[:, 0], atol=1e-5)
