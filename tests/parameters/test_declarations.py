"""Which fields are parameters, and which of those are trained."""

import equinox as eqx
import numpy as np
from numpy.testing import assert_allclose

import gpjax_lite as gpl


def test_a_product_trains_one_scale():
    free, _ = gpl.unconstrain(3 * gpl.RBF() * gpl.Periodic() * gpl.Matern32())
    assert [name for name in free if "variance" in name] == ["factors[0].variance"]


def test_static_fields_are_not_parameters():
    class Power(gpl.AbstractKernel):
        scale: list
        degree: int = eqx.field(static=True)

        def evaluate(self, x1, x2):
            return ((x1 * self.scale) @ x2) ** self.degree

    free, _ = gpl.unconstrain(Power([1, 2], 3))
    assert list(free) == ["scale"]
    assert_allclose(free["scale"], np.log([1, 2]))
