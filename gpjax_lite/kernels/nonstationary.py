"""Dot-product kernels, Brownian motion and white noise."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite.kernels.base import (
    AbstractTiled,
    Diagonal,
    Inputs,
    Matrix,
    Scalar,
)
from gpjax_lite.linalg.blocks import matmul
from gpjax_lite.params.declare import nonnegative, real
from gpjax_lite.params.module import if_trained, one_value, per_column
from gpjax_lite.params.ranges import Range, Summary

PerColumn = Float[Array, "*d"]


def _dot_product(kernel: "Linear | Polynomial", x1: Inputs, x2: Inputs) -> Matrix:
    origin, variance = (per_column(kernel, name, x1) for name in ("origin", "variance"))
    return one_value(kernel, "bias") + matmul((x1 - origin) * variance, (x2 - origin).T)


def _dot_product_ranges(summary: Summary, degree: int) -> dict[str, Range]:
    root = summary._replace(
        variance=summary.variance ** (1 / degree), least_share=summary.least_share ** (1 / degree)
    )
    return {
        "variance": root.amplitude(summary.spread**2 * len(summary.spread)),
        "bias": root.amplitude(),
        "origin": Range.around(summary.centre, summary.spread, per_column=True, hold=True),
    }


class Linear(AbstractTiled):
    """`bias + variance * (x - origin) · (x' - origin)`. `fit` centres a left-out origin."""

    variance: PerColumn = eqx.field(converter=nonnegative, default=None)
    bias: Scalar = eqx.field(converter=nonnegative, default=None)
    origin: PerColumn = eqx.field(converter=real, default=None)

    def tile(self, x1: Inputs, x2: Inputs) -> Matrix:
        return _dot_product(self, x1, x2)

    def amplitudes(self) -> list[str] | None:
        return if_trained(self, "variance", "bias")

    def ranges(self, summary: Summary) -> dict[str, Range]:
        return _dot_product_ranges(summary, 1)


class Polynomial(AbstractTiled):
    """`Linear` to the power `degree`."""

    degree: int = eqx.field(static=True, default=2)
    variance: PerColumn = eqx.field(converter=nonnegative, default=None)
    bias: Scalar = eqx.field(converter=nonnegative, default=None)
    origin: PerColumn = eqx.field(converter=real, default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.degree, int | np.integer) or self.degree < 1:
            raise ValueError(f"Polynomial.degree is {self.degree!r}, but must be an integer ≥ 1.")

    def tile(self, x1: Inputs, x2: Inputs) -> Matrix:
        return _dot_product(self, x1, x2) ** int(self.degree)

    def ranges(self, summary: Summary) -> dict[str, Range]:
        return _dot_product_ranges(summary, self.degree)


class Brownian(AbstractTiled):
    """`variance * min(s, t)` for times from 0; with several columns, the product over them."""

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    def tile(self, x1: Inputs, x2: Inputs) -> Matrix:
        earlier = jnp.minimum(x1.T[:, :, None], x2.T[:, None, :])
        return one_value(self, "variance") * jnp.where(earlier < 0, jnp.nan, earlier).prod(0)

    def check_inputs(self, x: np.ndarray) -> None:
        if (x < 0).any():
            raise ValueError(f"Brownian starts at time 0, but x has {x.min()}. Shift x to be ≥ 0.")

    def amplitudes(self) -> list[str] | None:
        return if_trained(self, "variance")

    def ranges(self, summary: Summary) -> dict[str, Range]:
        return {"variance": summary.amplitude(summary.span.prod())}


class White(AbstractTiled):
    """Independent noise on each row: in training and `predict_y`, not in `predict_f` or draws."""

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    def tile(self, x1: Inputs, x2: Inputs) -> Matrix:
        return jnp.zeros((len(x1), len(x2)), x1.dtype)

    def white(self, x: Inputs) -> Diagonal:
        return jnp.full(len(x), one_value(self, "variance"), x.dtype)

    def amplitudes(self) -> list[str] | None:
        return if_trained(self, "variance")
