"""Updating a batch, ranking models in it, and learning across its datasets."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import gpjax_lite as gpl

GP = gpl.GP(gpl.Matern52())


def sensors(ids, rows, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"id": np.repeat(ids, rows), "t": rng.uniform(0, 6, len(ids) * rows)})
    return table.assign(y=np.sin(table.t) + rng.normal(0, 0.1, len(table)))


def read(table):
    return gpl.Datasets.from_table(table, by="id", x="t", y="y")


def draws(count, rows, seed):
    """From an RBF process whose lengthscale is about 1, with a noise variance of 0.04."""
    rng = np.random.default_rng(seed)
    x, lengths = rng.uniform(0, 5, (count, rows)), np.exp(rng.normal(0, 0.1, (count, 1, 1)))
    matrix = np.exp(-(((x[:, None] - x[..., None]) / lengths) ** 2) / 2) + 0.04 * np.eye(rows)
    return x, (np.linalg.cholesky(matrix) @ rng.normal(size=(count, rows, 1)))[..., 0]


@pytest.mark.slow
def test_an_update_refits_only_what_changed_and_equals_a_fit_to_all_rows(path):
    old, new = sensors(list("abc"), 20), sensors(list("zb"), 3, seed=1)
    new = pd.concat([new, sensors(["z"], 18, seed=2)])
    gpl.save(path, gpl.fit_many(GP, read(old), history=True))
    before = gpl.load(path)
    after, whole = before.update(read(new)), gpl.fit_many(GP, read(pd.concat([old, new])))
    assert after.ids.tolist() == list("abcz") and len(before.data.y) == 60
    lengthscales = (fits.model.kernel.lengthscale[[0, 2]] for fits in (before, after))
    np.testing.assert_array_equal(*lengthscales)
    start, end = after.history[1, [0, after.steps[1]]]
    assert 0 <= end - start < 0.5  # It began near its optimum.
    pd.testing.assert_frame_equal(after.predict_table(new), whole.predict_table(new), atol=2e-3)
    with pytest.raises(KeyError, match="such as 'z'.*fits.update"):
        before.predict_table(new)
    with pytest.raises(TypeError, match="by_id"):
        before["a"]


@pytest.mark.slow
def test_a_new_id_owes_nothing_to_the_starts_of_the_others():
    fits = gpl.fit_many(GP, read(sensors(list("abc"), 20)))
    again = gpl.fit_many(fits.model, read(sensors(list("abc"), 20)))
    assert repr(again.shared) == repr(fits.shared)


def test_an_update_keeps_values_that_were_fixed_for_each_dataset():
    (x, y), noise = draws(3, 10, seed=0), gpl.Gaussian(gpl.fixed(gpl.each([0.1, 0.2, 0.3])))
    gp = gpl.GP(gpl.fixed(gpl.RBF()), gpl.ZeroMean(), noise)
    fits = gpl.fit_many(gp, x[:, :8], y[:, :8])
    after = fits.update({1: x[1, 8:]}, {1: y[1, 8:]})
    expected = fits[1].model.log_marginal_likelihood(x[1], y[1])
    np.testing.assert_allclose(after.log_marginal_likelihood[1], expected)
    for rows, message in (([x[0]], "no ids"), ({"1": x[0]}, "Convert"), ({7: x[0]}, "has none")):
        with pytest.raises(ValueError, match=message):
            fits.update(rows, rows)


def test_ids_of_several_columns_match_in_any_order_of_those():
    table = sensors([0, 1], 12).assign(shop=lambda t: 1 - t.id)
    fits = gpl.fit_many(GP, gpl.Datasets.from_table(table, by=["id", "shop"], x="t", y="y"))
    swapped = gpl.Datasets.from_table(table[:12], by=["shop", "id"], x="t")
    assert np.isfinite(fits.predict_y(swapped).mean).all(1).tolist() == [True, False]


@pytest.mark.slow
def test_compare_chooses_for_each_dataset(path):
    rng, t = np.random.default_rng(0), np.linspace(0, 6, 30)
    ys = {"wave": np.sin(t) + rng.normal(0, 0.02, 30), "walk": np.exp(rng.normal(size=30).cumsum())}
    table = pd.DataFrame({"id": np.repeat(list(ys), 30), "t": np.tile(t, 2)})
    table["y"] = np.concatenate([ys["wave"] + 2, ys["walk"]])
    models = {"rough": gpl.GP(gpl.Matern12(), transform=gpl.Log()), "smooth": gpl.GP(gpl.RBF())}
    gpl.save(path, gpl.compare(models, read(table)))
    ranked = gpl.load(path)
    assert ranked.best.to_columns()["model"].tolist() == ["smooth", "rough"]
    alone = gpl.compare(models, t, ys["walk"])
    np.testing.assert_allclose(ranked.evidence[1], alone.evidence, atol=1e-2)
    assert len(pd.DataFrame(ranked.to_columns())) == 4 and "best for" in repr(ranked)
    upper = ranked.best.predict_y(t).interval()[1]
    np.testing.assert_allclose(upper[1], alone.best.predict_y(t).interval()[1], rtol=1e-2)
    np.testing.assert_allclose(ranked.best.predict_table(table[::-1]).upper[::-1], upper.ravel())


@pytest.mark.slow
def test_short_series_gain_from_a_pooled_prior_and_so_do_new_ones(path):
    def density(fits, x, y):
        band = fits.predict_y(x[:, 6:, None])
        lower, upper = band.interval()
        return band.log_prob(y[:, 6:]).mean(), ((lower < y[:, 6:]) & (y[:, 6:] < upper)).mean()

    (x, y), plain = draws(300, 16, seed=0), gpl.GP(gpl.RBF())
    noise = gpl.Gaussian(gpl.param(pooled=True))
    fits = gpl.fit_many(
        gpl.GP(gpl.param(gpl.RBF(), pooled=True), likelihood=noise), x[:, :6], y[:, :6]
    )
    np.testing.assert_allclose(np.median(fits.model.kernel.lengthscale), 1, rtol=0.25)
    gpl.save(path, fits.shared)
    new = draws(300, 16, seed=1)
    later = gpl.fit_many(gpl.load(path), new[0][:, :6], new[1][:, :6])
    for pooled, (xs, ys) in ((fits, (x, y)), (later, new)):
        score, covered = density(pooled, xs, ys)
        assert score > density(gpl.fit_many(plain, xs[:, :6], ys[:, :6]), xs, ys)[0] + 0.15
        assert 0.9 < covered < 0.98


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["stream", "lockstep"])
def test_a_shared_network_is_learned_jointly_and_stored_once(schedule, path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (60, 24, 3))
    y = np.sin(4 * (x[..., 0] - x[..., 1]) + rng.uniform(0, 6, (60, 1))) + rng.normal(
        0, 0.05, (60, 24)
    )
    network = eqx.nn.Linear(3, 1, key=jax.random.key(0))
    gp = gpl.GP(gpl.Warped(gpl.RBF(), gpl.param(network, shared=True)))
    fits = gpl.fit_many(gp, x[:40, :16], y[:40, :16], batch_size=8, schedule=schedule)
    (weight,) = fits.model.kernel.warp.weight
    np.testing.assert_allclose(weight / weight[0], [1, -1, 0], atol=0.03)
    gpl.save(path, fits)
    more = {i: (x[i, :16], y[i, :16]) for i in range(40, 60)}
    fits = gpl.load(path).update(*({i: pair[k] for i, pair in more.items()} for k in (0, 1)))
    np.testing.assert_array_equal(fits.shared.kernel.warp.weight, weight[None])
    assert np.median(np.abs(fits.predict_f(x[:, 16:]).mean - y[:, 16:])) < 0.1


def test_a_shared_value_is_stored_once_and_fixed_for_new_datasets(path):
    kernel = gpl.Matern52(gpl.param(shared=True), gpl.fixed(1.0))
    gp = gpl.GP(kernel, gpl.ZeroMean(), gpl.Gaussian(gpl.fixed(0.04)))
    gpl.save(path, gpl.fit_many(gp, *draws(20, 8, seed=0)))
    fits = gpl.load(path)
    assert fits.model.kernel.lengthscale.strides[0] == 0
    alone = gpl.fit(fits.shared, *(v[0] for v in draws(1, 8, seed=1)))
    assert alone.model.kernel.lengthscale == fits.model.kernel.lengthscale[0]
