"""Models and posteriors as tables."""

import numpy as np

import gpjax_lite as gpl


def test_names_stay_text_in_html():
    gp = gpl.GP(gpl.RBF(gpl.fixed(2.5)).on("<b>"))
    assert "<b>" not in gp._repr_html_() and "&lt;b&gt;" in gp._repr_html_()
    assert ["kernel.kernel.lengthscale", "2.5", "fixed"] in map(str.split, repr(gp).splitlines())


def test_printing_shows_values_and_the_unit_of_dates():
    days = np.array(["2020-01-01", "2020-01-02"], "M8[D]")
    posterior = gpl.GP(gpl.RBF(1e-3)).condition(days, [1, 3])
    assert "dates count in days" in repr(posterior)
    assert repr(posterior.predict_f(days)) == "Normal(mean=[0.5, 1.5], variance=[0.5, 0.5])"
