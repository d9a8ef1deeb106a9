"""A hook that inference would follow on some routes only is refused when its class is defined."""

from typing import ClassVar

import numpy as np
import pytest

import gpjax_lite as gpl


@pytest.mark.parametrize(
    ("kind", "name", "message"),
    [
        (gpl.Matern32, "evaluate_matrix", "does not always call"),
        (gpl.Matern32, "evaluate_diagonal", "does not always call"),
        (gpl.Periodic, "circle", "Subclass AbstractKernel"),
        (gpl.Periodic, "state_space", "Subclass AbstractKernel"),
        (gpl.Gaussian, "own_variance_at", "Subclass AbstractLikelihood"),
        (gpl.Gaussian, "predictive_moments", "Subclass AbstractLikelihood"),
        (gpl.AbstractKernel, "white", "now called evaluate_white"),
        (gpl.RBF, "ranges", "now called search_ranges"),
    ],
)
def test_methods(kind, name, message):
    with pytest.raises(TypeError, match=message):
        type(kind)("Own", (kind,), {name: lambda self, *_: 0.0})


def test_a_class_variable_under_its_old_name():
    with pytest.raises(TypeError, match="now called shift_invariant"):

        class Own(gpl.AbstractLikelihood):
            scores: ClassVar[bool] = True


def test_a_held_periodic_with_too_few_harmonics_is_no_silent_result():
    class Holder(gpl.AbstractKernel):
        kernel: gpl.AbstractKernel

        def evaluate(self, x1, x2):
            return self.kernel.evaluate(x1, x2)

        def state_space(self):
            return self.kernel.state_space()

    gp, x = gpl.GP(Holder(gpl.Periodic(0.03)), inference=gpl.StateSpace()), np.linspace(0, 3, 9)
    assert gp.evidence(x, np.sin(x)).status == gpl.Status.FAILED
    with pytest.raises(FloatingPointError):
        gp.log_marginal_likelihood(x, np.sin(x))
