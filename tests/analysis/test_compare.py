"""Ranking models."""

import numpy as np
import pytest
from scipy import stats
from sine_problem import SEEN_Y, X, Y, covariance, evidence, values

import gpjax_lite as gpl
from gpjax_lite.analysis.compare import compare
from gpjax_lite.analysis.log_density import log_density
from gpjax_lite.analysis.uncertainty import uncertainty
from gpjax_lite.storage import load, save


@pytest.fixture(scope="module")
def comparison():
    return compare(
        [gpl.GP(gpl.Constant(gpl.fixed(1e-6))), gpl.GP(gpl.RBF())],
        X,
        Y,
        objective="marginal_likelihood",
    )


def test_compare_ranks_by_corrected_evidence(comparison):
    assert comparison.names == ("RBF", "Constant")
    assert comparison.parameters.tolist() == [4, 2]
    assert comparison.best is comparison.by_name("RBF")
    best = values(comparison.best.model)
    np.testing.assert_allclose(comparison.evidence[0], evidence(*best) - 2 * np.log(39))
    odds = comparison.probability[1] / comparison.probability[0]
    np.testing.assert_allclose(np.log(odds), np.diff(comparison.evidence))
    np.testing.assert_allclose(comparison.probability.sum(), 1)
    assert "RBF" in repr(comparison) and "<table>" in comparison._repr_html_()


def test_compare_scores_each_row_from_the_others(comparison):
    *parameters, mean = values(comparison.best.model)
    whole, total = covariance(*parameters), 0
    for i in range(39):
        rest = np.arange(39) != i
        weights = np.linalg.solve(whole[rest][:, rest], whole[rest, i])
        std = np.sqrt(whole[i, i] - weights @ whole[rest, i])
        total += stats.norm.logpdf(SEEN_Y[i], mean + weights @ (SEEN_Y[rest] - mean), std)
    np.testing.assert_allclose(comparison.loo[0], total)


def test_compare_prefers_the_simple_model_on_noise(rng, tmp_path):
    models = {"smooth": gpl.GP(gpl.RBF()), "flat": gpl.GP(gpl.Constant(gpl.fixed(1e-6)))}
    y = rng.normal(size=40)
    ranked = compare(models, X, y)
    assert ranked.names == ("flat", "smooth")
    assert np.diff(compare(models, X, y, by="loo").loo) <= 0
    save(tmp_path / "ranked", ranked)
    assert repr(load(tmp_path / "ranked")) == repr(ranked)


def test_compare_tells_equal_formulas_apart():
    assert compare([gpl.GP(gpl.RBF())] * 2, X, Y).names == ("RBF [0]", "RBF [1]")


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ([], {}, "models is empty"),
        (gpl.GP(gpl.RBF()), {}, "list or a dict"),
        ([gpl.RBF()], {}, r"models\[0\] is a RBF"),
        ([gpl.GP(gpl.RBF())], {"by": "aic"}, "by is 'aic'"),
    ],
)
def test_compare_refuses(models, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(models, X, Y, **options)


@pytest.mark.slow
def test_other_methods_hold_their_own_parameters():
    gp = gpl.GP(gpl.RBF(), inference=gpl.SGPR(12))
    ranked = compare([gp, gpl.GP(gpl.RBF())], X, Y)
    assert ranked.parameters.tolist() == [4, 4]
    np.testing.assert_allclose(*ranked.loo, atol=0.1)
    sparse, exact = (uncertainty(result).std for result in ranked.fits)
    np.testing.assert_allclose(list(sparse.values()), list(exact.values()), rtol=0.1)
    assert set(log_density(gp, X, Y)[1]) == set(exact)


def test_densities_are_not_ranked_against_probabilities():
    counts = gpl.GP(gpl.RBF(), likelihood=gpl.Poisson(), inference=gpl.Laplace())
    with pytest.raises(ValueError, match="cannot be ranked"):
        gpl.compare([gpl.GP(gpl.RBF()), counts], [0, 1, 2], [1, 0, 3])
