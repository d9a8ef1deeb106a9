"""Models and posteriors as tables."""

import numpy as np
import pytest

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


def test_a_kernel_shows_its_values_and_a_missing_method_its_remedy():
    kernel = gpl.Periodic([0.5, 2], period=gpl.fixed(7))
    assert repr(kernel) == "Periodic(lengthscale=[0.5, 2], period=fixed(7))"
    with pytest.raises(AttributeError, match=r"fit\(gp, x, y\)"):
        gpl.GP(kernel).fit([0], [1])
