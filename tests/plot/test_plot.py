"""Each plot shows the numbers that it claims to, and renders."""

import jax
import numpy as np
import pandas as pd
import pytest

import gpjax_lite as gpl

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("agg")
plt = pytest.importorskip("matplotlib.pyplot")
plot = pytest.importorskip("gpjax_lite.plot")

X = np.linspace(0, 5, 20)
Y = np.sin(X) + 0.1 * np.random.default_rng(0).normal(size=20)
GRID = np.linspace(-1, 6, 20)
AWKWARD = r"cost $\nothing^$"  # Rendering this as mathematics would raise.


@pytest.fixture(autouse=True)
def render():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def model(lengthscale=1.0):
    return gpl.GP(gpl.RBF(lengthscale) + gpl.Linear(), likelihood=gpl.Gaussian(0.01))


@pytest.fixture(scope="module")
def posterior():
    return model().condition(X, Y)


def curves(ax):
    return {line.get_label(): line.get_ydata() for line in ax.lines}


def test_posterior_shows_the_data_the_mean_both_bands_and_draws(posterior):
    _, given = plt.subplots()
    ax = plot.posterior(posterior, GRID[::-1], level=0.9, draws=2, ax=given)
    assert ax is given
    np.testing.assert_array_equal(curves(ax)["data"], Y)
    np.testing.assert_allclose(curves(ax)["mean"], posterior.predict_f(GRID).mean)
    np.testing.assert_allclose(curves(ax)["draws"], posterior.sample(jax.random.key(0), GRID, 2)[0])
    for band, predict in zip(
        ax.collections, (posterior.predict_f, posterior.predict_y), strict=True
    ):
        heights = np.unique(band.get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(heights, np.sort(np.ravel(predict(GRID).interval(0.9))))


def test_dates_show_as_dates_and_names_as_text():
    table = pd.DataFrame({AWKWARD: pd.date_range("2020-01-01", periods=20, freq="90D")})
    posterior = model(300.0).condition(table, np.where(X > 4, np.nan, Y), y_std=0.1)
    for x in table, None:
        ax = plot.posterior(posterior, x)
        ax.figure.canvas.draw()
        assert ax.get_xlabel() == AWKWARD
        assert "2022" in [label.get_text() for label in ax.get_xticklabels()]
        assert len(curves(ax)["data"]) == 16


def test_a_slice_shows_the_rows_of_one_output():
    rows = gpl.output_rows(X[:10], 2)
    posterior = gpl.GP(gpl.RBF().on(0) * gpl.Coregion(2).on(1)).condition(rows, Y)
    np.testing.assert_array_equal(curves(plot.posterior(posterior, rows[1::2]))["data"], Y[1::2])
    curve = plot.posterior(posterior, along=0).lines[0]
    np.testing.assert_array_equal(curve.get_xdata(), np.sort(posterior.data.x[:, 0]))


@pytest.mark.slow
def test_terms_and_batches_with_covariates():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.repeat([1, 2], 20), "price": rng.uniform(1, 2, 40)})
    table["day"], table["shop"] = np.tile(np.arange(20), 2).astype("M8[D]"), [AWKWARD, "b"] * 20
    table["y"] = np.tile(Y, 2) - table.price + (table.shop == "b")
    kernel = gpl.RBF(4.0).on("day") + gpl.Linear().on("price") + gpl.RBF().on("shop")
    gp = gpl.GP(gpl.fixed(kernel), likelihood=gpl.Gaussian(gpl.fixed(0.01)))
    fits = gpl.fit_many(
        gp, gpl.Datasets.from_table(table, by="id", x=["price", "day", "shop"], y="y")
    )
    assert [ax.get_xlabel() for ax in plot.terms(fits[0])] == ["day", "price", "shop"]
    for ax, rows in zip(plot.datasets(fits), (table[:20], table[20:]), strict=True):
        assert ax.get_xlabel() == "day"
        np.testing.assert_allclose(ax.lines[0].get_ydata(), fits.predict_table(rows)["mean"])


def test_surface_shows_the_mean_and_the_standard_deviation_over_the_data():
    posterior = gpl.GP(gpl.RBF([1, 2])).condition(np.column_stack([100 + X, Y]), Y)
    mean, std = plot.surface(posterior)
    (left, right), (bottom, _) = mean.get_xlim(), mean.get_ylim()
    assert 99 < left < 100 and 105 < right < 106
    corner = posterior.predict_f([[right, bottom]])
    for ax, expected in (mean, corner.mean), (std, corner.std):
        np.testing.assert_allclose(ax.collections[0].get_array()[0, -1], expected)


def test_kernel_shows_the_gram_matrix_and_draws():
    heat, draws = plot.kernel(gpl.RBF().on(AWKWARD), pd.DataFrame({AWKWARD: X}), draws=3)
    expected = np.exp(-(np.subtract.outer(X, X) ** 2) / 2)
    np.testing.assert_allclose(heat.collections[0].get_array(), expected)
    assert len(draws.lines) == 3


def test_terms_add_up_to_the_mean(posterior):
    axes = plot.terms(posterior, GRID)
    assert [ax.get_title("left") for ax in axes] == ["RBF", "Linear"]
    total = sum(ax.lines[0].get_ydata() for ax in axes)
    np.testing.assert_allclose(total, posterior.predict_f(GRID).mean)
    with pytest.raises(ValueError, match="needs 2 matplotlib axes"):
        plot.terms(posterior, GRID, axes=axes[0])


def test_evidence_follows_the_parameter(posterior):
    shown = curves(plot.evidence(posterior, "lengthscale", [0.5, 2]))
    expected = [model(value).log_marginal_likelihood(X, Y) for value in (0.5, 2.0)]
    np.testing.assert_allclose(shown["log marginal likelihood"], expected)
    np.testing.assert_allclose(
        shown["data fit"] + shown["complexity"] + shown["constant"], expected
    )
    assert plot.evidence(posterior, "likelihood.variance").get_xscale() == "log"
    assert plot.evidence(posterior, "mean.value").get_xscale() == "linear"
    with pytest.raises(ValueError, match=r"Choose from .*terms\[0\].variance"):
        plot.evidence(posterior, "variance")
    with pytest.raises(ValueError, match="must be finite and above 0"):
        plot.evidence(posterior, "lengthscale", [-1, 1])


def test_calibration_tells_honest_intervals_from_narrow_ones(rng, posterior):
    prediction, y = gpl.Normal(np.zeros(4000), np.ones(4000)), rng.normal(size=4000)
    y[:10] = np.nan
    levels = np.linspace(0.05, 0.95, 19)
    np.testing.assert_allclose(
        curves(plot.calibration(prediction, y))["observed"], levels, atol=0.03
    )
    assert (curves(plot.calibration(prediction, 2 * y))["observed"] < levels).all()
    inside = np.abs(Y - posterior.loo().mean) < 1.959964 * posterior.loo().std
    assert curves(plot.calibration(posterior))["observed"][-1] == pytest.approx(inside.mean())


@pytest.mark.slow
def test_classes_show_as_probabilities():
    for likelihood, y, label in (
        (gpl.Bernoulli(), X > 2, "mean"),
        (gpl.Categorical(), X // 2, "class 1"),
    ):
        posterior = gpl.GP(gpl.RBF(), likelihood=likelihood, inference=gpl.Laplace()).condition(
            X, y
        )
        prediction = posterior.predict_y(X)
        expected = prediction.mean if label == "mean" else prediction.mean[:, 1]
        np.testing.assert_allclose(curves(plot.posterior(posterior, X))[label], expected)
        assert curves(plot.calibration(prediction, y))["observed"][-1] == 1


@pytest.mark.slow
def test_history_is_the_fit_s():
    fit = gpl.fit(gpl.GP(gpl.RBF()), X, Y)
    np.testing.assert_array_equal(plot.history(fit).lines[0].get_ydata(), fit.history)
    assert plot.posterior(fit).get_xlim()[1] > 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::gpjax_lite.ConvergenceWarning")
def test_datasets_shows_each_under_its_id_and_a_failed_one_with_its_status():
    ys = {AWKWARD: Y, "short": 3 * Y[:15], "broken": np.where(X > 4, np.inf, Y)}
    fits = gpl.fit_many(gpl.GP(gpl.RBF()), {id: X[: len(y)] for id, y in ys.items()}, ys)
    titles = [ax.get_title() for ax in plot.datasets(fits)]
    assert titles == [AWKWARD, "short", "broken (BAD_DATA)"]
    (ax,) = plot.datasets(fits, ["short"], GRID)
    np.testing.assert_allclose(curves(ax)["mean"], fits.predict_f(GRID).mean[1], atol=1e-8)
    with pytest.raises(KeyError, match="No dataset has the id 'other'"):
        plot.datasets(fits, "other")
    with pytest.raises(ValueError, match="history=True"):
        plot.history(fits[0])


def test_a_model_without_data_is_refused():
    with pytest.raises(TypeError, match="posterior is a GP"):
        plot.posterior(model())
