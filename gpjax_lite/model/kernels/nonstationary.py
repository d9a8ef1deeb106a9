"""Dot-product kernels, Brownian motion and white noise."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np

from gpjax_lite._typing import Inputs, Matrix, PerColumn, Scalar, Vector
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.base import AbstractTiled
from gpjax_lite.parameters.declare import nonnegative, real
from gpjax_lite.parameters.module import if_trained, one_value, per_column
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange


def _dot_product(kernel: "Linear | Polynomial", x1: Inputs, x2: Inputs) -> Matrix:
    origin, variance = (per_column(kernel, name, x1) for name in ("origin", "variance"))
    return one_value(kernel, "bias") + matmul((x1 - origin) * variance, (x2 - origin).T)


def _dot_product_ranges(scales: DataScales, degree: int) -> dict[str, SearchRange]:
    root = scales._replace(
        variance=scales.variance ** (1 / degree),
        min_variance_fraction=scales.min_variance_fraction ** (1 / degree),
    )
    return {
        "variance": root.amplitude(scales.spread**2 * len(scales.spread)),
        "bias": root.amplitude(),
        "origin": SearchRange.around(scales.centre, scales.spread, per_column=True, hold=True),
    }


class Linear(AbstractTiled):
    """`bias + variance * (x - origin) · (x' - origin)`. `fit` centres a left-out origin."""

    variance: PerColumn = eqx.field(converter=nonnegative, default=None)
    bias: Scalar = eqx.field(converter=nonnegative, default=None)
    origin: PerColumn = eqx.field(converter=real, default=None)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return _dot_product(self, x1, x2)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance", "bias")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return _dot_product_ranges(scales, 1)


class Polynomial(AbstractTiled):
    """`Linear` to the power `degree`."""

    degree: int = eqx.field(static=True, default=2)
    variance: PerColumn = eqx.field(converter=nonnegative, default=None)
    bias: Scalar = eqx.field(converter=nonnegative, default=None)
    origin: PerColumn = eqx.field(converter=real, default=None)

    def __check_init__(self) -> None:
        if not isinstance(self.degree, int | np.integer) or self.degree < 1:
            raise ValueError(f"Polynomial.degree is {self.degree!r}, but must be an integer ≥ 1.")

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return _dot_product(self, x1, x2) ** int(self.degree)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return _dot_product_ranges(scales, self.degree)


class Brownian(AbstractTiled):
    """`variance * min(s, t)` for times from 0; with several columns, the product over them."""

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        earlier = jnp.minimum(x1.T[:, :, None], x2.T[:, None, :])
        return one_value(self, "variance") * jnp.where(earlier < 0, jnp.nan, earlier).prod(0)

    def check_inputs(self, x: np.ndarray) -> None:
        if (x < 0).any():
            raise ValueError(f"Brownian starts at time 0, but x has {x.min()}. Shift x to be ≥ 0.")

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        return {"variance": scales.amplitude(scales.span.prod())}


class White(AbstractTiled):
    """Independent noise on each row: in training and `predict_y`, not in `predict_f` or draws."""

    variance: Scalar = eqx.field(converter=nonnegative, default=None)

    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        return jnp.zeros((len(x1), len(x2)), x1.dtype)

    def evaluate_white(self, x: Inputs) -> Vector:
        return jnp.full(len(x), one_value(self, "variance"), x.dtype)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")
