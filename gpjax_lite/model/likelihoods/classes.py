"""Likelihoods of class labels."""

from typing import ClassVar, Self, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from gpjax_lite._typing import Matrix, Number, Scalar
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.reading import read_count
from gpjax_lite.linalg.cholesky import cholesky
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.likelihoods.base import CLASS_VARIANCE_GROWTH, AbstractDiscrete
from gpjax_lite.model.likelihoods.quadrature import log_expectation, sobol_normals
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange
from gpjax_lite.parameters.spec import real
from gpjax_lite.runtime.trees import is_concrete, with_fields

Logits = Float[Array, " classes"]

_MOST_CLASSES = 1000
_SOFTMAX_VARIANCE_GROWTH = 8.0  # Softmax probabilities degrade sooner than logistic ones.
_ENCODE = "pass np.unique(y, return_inverse=True)[1]"


class Bernoulli(AbstractDiscrete):
    """Labels 0 and 1, or booleans. The latent function is the log odds of a 1.

    It needs `inference=Laplace()` or `SVGP`. The mean of `predict_y` is the probability of a 1.
    """

    @property
    def largest(self) -> float:
        return 1

    def advice(self, y: np.ndarray) -> str:
        if len(labels := np.unique(y)) > 2:
            return "labels 0 and 1, or booleans. For more classes use Categorical()."
        return f"labels 0 and 1, or booleans. Pass y == {labels[-1]:g}."

    @final
    def log_prob(self, y: Scalar, f: Scalar) -> Scalar:
        return jax.nn.log_sigmoid((2 * y - 1) * f) + jnp.where(self.supports(y), 0, jnp.nan)

    def curvature(self, y: Scalar, f: Scalar) -> Scalar:
        return jax.nn.sigmoid(f) * jax.nn.sigmoid(-f)

    def variance_shift(self, y: Scalar, f: Scalar, covariance: Scalar) -> Scalar:
        return -covariance / 2 * jnp.tanh(f / 2)

    def predictive_log_prob(self, y: Scalar, latent: Normal) -> Scalar:
        value = log_expectation(lambda f: self.log_prob(y, f), latent.mean, latent.variance, 0)
        return jnp.minimum(value, 0)

    def predictive_moments(self, latent: Normal) -> tuple[Scalar, Scalar]:
        rarer = (latent.mean < 0).astype(latent.mean.dtype)  # Its probability loses no precision.
        small = jnp.exp(self.predictive_log_prob(rarer, latent))
        return jnp.where(rarer == 1, small, 1 - small), small * (1 - small)

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Scalar:
        return _indicator_quantile(probability, self.predictive_moments(latent)[0])

    def latent_scales(self, scales: DataScales) -> DataScales:
        ones = scales.data.residual(jnp.zeros(1, scales.data.y.dtype)).sum()
        return _as_logits(scales, jnp.log((ones + 0.5) / (scales.data.count - ones + 0.5)))


class Categorical(AbstractDiscrete):
    """Labels 0 to `num_classes - 1`, with probabilities `softmax(f + offsets)`.

    Each class has its own latent function, and all share the kernel. Left out, `num_classes` is
    one more than the largest label.

    Args:
        num_classes: How many classes there are.
        offsets: A constant for each class, which lets some be more common than others.

    Raises:
        ValueError: If `num_classes` is not an integer of at least 2.
    """

    shift_invariant: ClassVar[bool] = True

    num_classes: int | None = eqx.field(static=True, default=None)
    offsets: Float[Array, "*classes"] = eqx.field(converter=real, default=None)

    def __check_init__(self) -> None:
        if self.num_classes is not None:
            read_count(self.num_classes, "num_classes", least=2, most=10_000)

    @property
    def latent_count(self) -> int:
        if not self._given_count:
            raise ValueError(
                "Categorical() counts its classes from y, which is traced here. "
                "Pass their number, as in Categorical(3)."
            )
        return self._given_count

    @property
    def function_shape(self) -> tuple[int, ...]:
        return (self.latent_count,)

    @property
    def largest(self) -> float:
        return (self._given_count or _MOST_CLASSES) - 1

    @property
    def _given_count(self) -> int | None:
        return self.num_classes or (np.shape(self.offsets) or (None,))[-1]

    def advice(self, y: np.ndarray) -> str:
        return (
            f"whole labels from 0 to {self.largest}. To number any others, {_ENCODE}; "
            "to allow more classes, set num_classes."
        )

    def resolve(self, data: Data) -> Self:
        AbstractDiscrete.resolve(self, data)
        if self.num_classes is not None or not (self._given_count or is_concrete(data.y)):
            return self
        count = self._given_count
        if count is None:
            self.check_targets(y := np.asarray(data.y))
            count = int(np.nanmax(y, initial=1)) + 1
        return with_fields(self, num_classes=count)

    @final
    def log_prob(self, y: Scalar, f: Logits) -> Scalar:
        return self._pick(y, jax.nn.log_softmax(self._shifted(f)))

    def curvature(self, y: Scalar, f: Logits) -> Logits:
        """The probabilities p. The Hessian is `p pᵀ - diag(p)`, as `shift_invariant` implies."""
        return jax.nn.softmax(self._shifted(f))

    def variance_shift(self, y: Scalar, f: Logits, covariance: Matrix) -> Logits:
        """Half the variance of each score's distance from their average under the probabilities."""
        chances = self.curvature(y, f)
        with_average = matmul(covariance, chances)
        return (jnp.diagonal(covariance) + (chances * with_average).sum()) / 2 - with_average

    def predictive_log_prob(self, y: Scalar, latent: Normal) -> Scalar:
        return self._pick(y, self._log_probabilities(latent))

    def predictive_moments(self, latent: Normal) -> tuple[Logits, Logits]:
        """The mean and variance of each class's indicator."""
        probabilities = jnp.exp(self._log_probabilities(latent))
        return probabilities, probabilities * (1 - probabilities)

    def predictive_quantile(self, probability: Scalar, latent: Normal) -> Logits:
        return _indicator_quantile(probability, self.predictive_moments(latent)[0])

    def latent_scales(self, scales: DataScales) -> DataScales:
        return _as_logits(scales, 0)._replace(max_variance_ratio=_SOFTMAX_VARIANCE_GROWTH)

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        zeros = jnp.zeros(self.latent_count, scales.data.y.dtype)
        return {"offsets": SearchRange.around(zeros, 2.0, per_column=True)}

    def _shifted(self, f: Logits) -> Logits:
        if jnp.shape(self.offsets) not in ((), f.shape):
            raise ValueError(
                f"Categorical.offsets has shape {jnp.shape(self.offsets)}, but there are "
                f"{len(f)} classes. Give one number, or one per class."
            )
        return f + self.offsets

    def _pick(self, y: Scalar, values: Logits) -> Scalar:
        return values[y.astype(int)] + jnp.where(self.supports(y), 0, jnp.nan)

    def _log_probabilities(self, latent: Normal) -> Logits:
        """The log of the mean softmax. It depends only on the differences from the first class."""
        full = latent.covariance
        assert full is not None
        covariance = full[1:, 1:] - full[1:, :1] - full[:1, 1:] + full[0, 0]
        root, _ = cholesky(covariance, latent.variance.max(keepdims=True) + 1e-6)
        changes = matmul(sobol_normals(len(root), 1024).astype(root.dtype), root.T)
        f = self._shifted(latent.mean)[None] + jnp.pad(changes, ((0, 0), (1, 0)))
        return jax.nn.log_softmax(jax.nn.logsumexp(jax.nn.log_softmax(f), axis=0))


def _as_logits(scales: DataScales, centre: Number) -> DataScales:
    """The labels, scaled to a standard deviation of 2 around `centre`."""
    standard = (scales.data.y - scales.y_centre) / scales.y_variance**0.5
    return scales.with_targets(centre + 2 * standard)._replace(
        max_variance_ratio=CLASS_VARIANCE_GROWTH
    )


def _indicator_quantile(probability: Scalar, chance: Array) -> Array:
    return (probability > 1 - chance) + 0 * chance
