import pickle

import jax
import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn import datasets
from sklearn.base import clone
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import gpjax_lite as gpl
from gpjax_lite.sklearn import GPClassifier, GPRegressor

_rng = np.random.default_rng(0)
X, NEW = _rng.uniform(0, 4, (50, 2)), _rng.uniform(0, 4, (5, 2))
Y = np.sin(X[:, 0]) * X[:, 1] + 0.2 * _rng.normal(size=50)


@pytest.fixture(scope="module")
def regressor():
    return GPRegressor().fit(X, Y)


@pytest.mark.parametrize("include_noise", [True, False])
def test_predictions_equal_scikit_learns(include_noise):
    regressor = GPRegressor(objective="marginal_likelihood").fit(X, Y)
    model = regressor.fit_.model
    noise, level = float(model.likelihood.variance), float(model.mean.value)
    kernel = float(model.kernel.variance) * kernels.Matern(
        np.array(model.kernel.lengthscale), nu=2.5
    )
    kernel, alpha = (kernel + kernels.WhiteKernel(noise), 0) if include_noise else (kernel, noise)
    theirs = GaussianProcessRegressor(kernel, alpha=alpha, optimizer=None).fit(X, Y - level)
    ours = pickle.loads(pickle.dumps(regressor)).set_params(include_noise=include_noise)
    np.testing.assert_allclose(ours.predict(NEW), theirs.predict(NEW) + level, rtol=1e-8)
    for option in ({"return_std": True}, {"return_cov": True}):
        expected = theirs.predict(NEW, **option)[1]
        np.testing.assert_allclose(ours.predict(NEW, **option)[1], expected, atol=1e-8)
    np.testing.assert_allclose(
        ours.log_marginal_likelihood_value_, theirs.log_marginal_likelihood_value_
    )
    draws, (mean, std) = ours.sample_y(NEW, 4000), ours.predict(NEW, return_std=True)
    np.testing.assert_allclose((draws.mean(1) - mean) / std, 0, atol=0.06)
    np.testing.assert_allclose(draws.std(1), std, rtol=0.05)
    np.testing.assert_array_equal(draws, ours.sample_y(NEW, 4000))


def test_several_targets_have_scikit_learns_shapes(regressor):
    both = GPRegressor().fit(X, np.column_stack([Y, 10 - 3 * Y]))
    mean, std = regressor.predict(NEW, return_std=True)
    np.testing.assert_allclose(both.predict(NEW), np.column_stack([mean, 10 - 3 * mean]), 1e-4)
    np.testing.assert_allclose(both.predict(NEW, return_std=True)[1], std[:, None] * [1, 3], 1e-4)
    assert both.predict(NEW, return_cov=True)[1].shape == (5, 5, 2)
    assert both.sample_y(NEW, 4000).shape == (5, 2, 4000)


def test_folds_of_a_pipeline_share_compiled_code(regressor, caplog):
    regressor.predict(NEW)
    with jax.log_compiles():
        scores = cross_val_score(make_pipeline(StandardScaler(), GPRegressor()), X, Y, cv=3)
    assert [record for record in caplog.records if "ompil" in record.message] == []
    assert scores.min() > 0.9


def test_clone_keeps_declarations():
    kernel = gpl.RBF(gpl.param(2.0, bounds=(1, 3))) + gpl.White(gpl.fixed(0.1))
    copy = clone(GPRegressor(kernel, inference=gpl.SGPR(5)))
    assert jax.tree.structure(copy.kernel) == jax.tree.structure(kernel)
    assert jax.tree.leaves(copy.kernel) == jax.tree.leaves(kernel)


def test_mistakes_are_named(regressor):
    with pytest.raises(TypeError, match="one of gpjax_lite's"):
        GPRegressor(kernels.RBF()).fit(X, Y)
    with pytest.raises(RuntimeError, match="At most one"):
        regressor.predict(NEW, return_std=True, return_cov=True)
    with pytest.raises(ValueError, match="only one class"):
        GPClassifier().fit(X, ["a"] * 50)


@pytest.mark.slow
def test_named_columns_and_known_noise():
    pd = pytest.importorskip("pandas")
    table, std = pd.DataFrame(X, columns=["a", "b"]), np.linspace(0.1, 0.5, 50)
    kernel = gpl.Matern52().on("b")
    ours = GPRegressor(kernel).fit(table, Y, y_std=std)
    band = gpl.fit(gpl.GP(kernel), table, Y, y_std=std).posterior.predict_y(table, std)
    found = ours.predict(table, return_std=True, y_std=std)
    np.testing.assert_allclose(found, [band.mean, band.std], atol=1e-4)


@pytest.mark.slow
def test_grid_search_in_other_processes():
    grid = {"gpregressor__kernel": [gpl.Linear(), gpl.RBF()]}
    pipeline = make_pipeline(StandardScaler(), GPRegressor())
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, refit=False, error_score="raise").fit(
        X, Y
    )
    assert isinstance(search.best_params_["gpregressor__kernel"], gpl.RBF)


@pytest.mark.slow
@pytest.mark.parametrize(
    "classes", [["versicolor", "virginica"], ["setosa", "versicolor", "virginica"]]
)
def test_classifier_on_iris(classes):
    iris = datasets.load_iris()
    labels = iris.target_names[iris.target]
    x, y = iris.data[np.isin(labels, classes)], labels[np.isin(labels, classes)]
    classifier = pickle.loads(pickle.dumps(GPClassifier().fit(x[::2], y[::2])))
    assert classifier.classes_.tolist() == classes
    assert classifier.score(x[1::2], y[1::2]) > 0.9
    assert log_loss(y[1::2], classifier.predict_proba(x[1::2])) < 0.3


@pytest.mark.slow
@parametrize_with_checks([GPRegressor(), GPClassifier()])
def test_scikit_learns_checks(estimator, check):
    check(estimator)
