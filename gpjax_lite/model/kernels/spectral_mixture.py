"""The spectral mixture kernel, and its starts from the data's spectrum."""

import math
from typing import ClassVar, final

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from gpjax_lite._typing import Inputs, Matrix, Number, Vector
from gpjax_lite.data.reading import read_count
from gpjax_lite.linalg.gaussian import ridge
from gpjax_lite.linalg.products import matmul
from gpjax_lite.model.kernels.base import AbstractBlockKernel
from gpjax_lite.model.kernels.distance import squared_distance
from gpjax_lite.parameters.module import if_trained, parameters
from gpjax_lite.parameters.periodogram import strongest_periods
from gpjax_lite.parameters.search_ranges import DataScales, DefaultPrior, SearchRange
from gpjax_lite.parameters.spec import nonnegative, positive, real

_OBLIQUE = 4096  # how many frequencies off the axes are tried, with several columns
# A row is one start. Its entries are the number of components that begin at frequency 0 rather than
# on a peak; the lengthscale of the first of those, from 0 (shortest) to 1 (longest) on a log scale;
# and the lengthscale of the others, as a multiple of the span of the data.
_STARTS = np.array(
    [
        *((0, 0, 1), (0, 0, 0.1)),
        *((1, 0.8, 1), (1, 0.5, 0.3), (1, 0.3, 1)),
        *((2, 1.2, 1), (2, 0.8, 1), (2, 0.6, 0.1)),
    ]
)


class SpectralMixture(AbstractBlockKernel):
    """`Σ variance * exp(-r² / 2) * cos(2π frequency · (x - x'))` over the components.

    Each component is a Gaussian bump in the spectrum. Each parameter has one entry per component,
    or for `frequency` (in cycles per unit of x) and `lengthscale`, one row of columns.

    Args:
        num_components: How many bumps.
        frequency: The centre of each bump.
        lengthscale: The distance over which each component keeps its phase, in the units of x.
        variance: That of each component, in the units of y squared.

    Raises:
        ValueError: If `num_components` is not a positive integer.

    References:
        Wilson and Adams (2013), "Gaussian process kernels for pattern discovery and extrapolation".
    """

    is_stationary: ClassVar[bool | None] = True

    num_components: int = eqx.field(static=True, default=3)
    frequency: Float[Array, "*q_d"] = eqx.field(
        converter=lambda value: real(value).replace(default=1.0), default=None
    )
    lengthscale: Float[Array, "*q_d"] = eqx.field(converter=positive, default=None)
    variance: Float[Array, "*q"] = eqx.field(
        converter=lambda value: nonnegative(value).replace(several=True), default=None
    )

    def __check_init__(self) -> None:
        read_count(self.num_components, "SpectralMixture.num_components", least=1, most=1000)

    def components(self, width: int) -> tuple[Array, Array, Array]:
        """Frequencies and lengthscales of shape `(q, width)`, and variances of shape `(q,)`."""
        frequency, lengthscale = (self._table(n, width) for n in ("frequency", "lengthscale"))
        return frequency, lengthscale, self._table("variance", 1)[:, 0]

    @final
    def evaluate_block(self, x1: Inputs, x2: Inputs) -> Matrix:
        origin = jax.lax.stop_gradient(x2[:1].sum(0))  # keeps phases small, whatever the offset

        def add(total: Matrix, component: tuple[Array, Array, Array]) -> tuple[Matrix, None]:
            frequency, lengthscale, variance = component
            phases = (2 * jnp.pi * ((x - origin[None]) * frequency[None]).sum(1) for x in (x1, x2))
            a, b = (jnp.stack([jnp.cos(phase), jnp.sin(phase)]) for phase in phases)
            envelope = jnp.exp(-squared_distance(x1, x2, lengthscale, smooth=True) / 2)
            # The cosine of each difference as a matrix product, whose derivative is one too.
            return total + matmul(variance * a.T, b) * envelope, None

        zeros, components = jnp.zeros((len(x1), len(x2)), x1.dtype), self.components(x1.shape[1])
        return jax.lax.scan(jax.checkpoint(add, prevent_cse=False), zeros, components)[0]

    def evaluate_diagonal(self, x: Inputs) -> Vector:
        return jnp.full(len(x), self.components(x.shape[1])[2].sum(), x.dtype)

    def sample_spectrum(
        self, key: PRNGKeyArray, count: int, x: Inputs
    ) -> tuple[Float[Array, "count d"], Float[Array, " count"]]:
        """Angular frequencies drawn from the components in turn, and the variance of each."""
        frequency, lengthscale, variance = self.components(x.shape[1])
        first_key, normal_key = jax.random.split(key)
        which = (jax.random.randint(first_key, (), 0, len(variance)) + np.arange(count)) % len(
            variance
        )
        normal = jax.random.normal(normal_key, (count, x.shape[1]), x.dtype)
        angular = 2 * jnp.pi * frequency[which] + normal / lengthscale[which]
        return angular, variance[which] * (len(variance) / count)

    def scale_parameter_names(self) -> list[str] | None:
        return if_trained(self, "variance")

    def search_ranges(self, scales: DataScales) -> dict[str, SearchRange]:
        count, span, declared = self.num_components, scales.span, parameters(self)
        self.components(len(span))
        peaks, shares = _strongest_sinusoids(scales, count, declared["frequency"].limits)
        plain = scales.lengthscale()
        flat, height, extent = (jnp.asarray(v, span.dtype)[:, None, None] for v in _STARTS.T)
        order = jnp.arange(count, dtype=span.dtype)[:, None]
        is_flat, peak = order < flat, jnp.maximum(order - flat, 0).astype(int)[..., 0]
        # Exactly 0 would be a stationary point, which no gradient could leave.
        frequency = jnp.where(is_flat, 0.05 / span[None, None], peaks[peak])
        smooth = plain.start_min * (plain.start_max / plain.start_min) ** (height / (1 + 2 * order))
        lengthscale = jnp.where(is_flat, smooth, extent * span * len(span) ** 0.5)
        share = jnp.where(is_flat, 0.03**order, jnp.maximum(shares[peak], 1e-4)[..., None])
        variance = scales.variance * share / share.sum(1, keepdims=True)

        def choose(
            name: str, choices: Array, lower: Number, upper: Number, step: Number = 1.0
        ) -> SearchRange:
            """A range in the shape that the parameter has, or gets if it was left out."""
            full, parameter = choices.shape[1:], declared[name]
            rank = min(full[1], 2) if parameter.spec.left_out else jnp.ndim(parameter.value)

            def shaped(entries: Number) -> Array:
                entries = jnp.broadcast_to(entries, full)
                return entries if rank == 2 else entries.mean(1)

            ends = map(shaped, (choices[0], choices[0], lower, upper, step))
            return SearchRange(*ends, jax.vmap(shaped)(choices), per_column=True)

        amplitude = scales.amplitude()
        ranges = {
            "lengthscale": choose("lengthscale", lengthscale, plain.lower, plain.upper),
            "variance": choose("variance", variance, amplitude.lower, amplitude.upper),
        }
        ranges = {k: r._replace(prior=DefaultPrior(r.start_min, 3.0)) for k, r in ranges.items()}
        return ranges | {"frequency": choose("frequency", frequency, -np.inf, np.inf, 0.25 / span)}

    def _table(self, name: str, width: int) -> Float[Array, "q width"]:
        value, count = jnp.asarray(getattr(self, name)), self.num_components
        if value.shape not in ((), (count,), (count, width)):
            columns = "" if width == 1 else f", or shape {(count, width)} for {width} columns"
            raise ValueError(
                f"SpectralMixture.{name} has shape {value.shape}, but num_components is {count}. "
                f"Give one number, or one per component{columns}."
            )
        return jnp.broadcast_to(value.reshape(count if value.ndim else 1, -1), (count, width))


def _strongest_sinusoids(
    scales: DataScales, count: int, limits: tuple[Number, ...]
) -> tuple[Float[Array, "count d"], Float[Array, " count"]]:
    """The frequencies of the strongest sinusoids, and each one's share of the variance.

    Each is sought in the residuals from a trend and the earlier ones, so no side lobe hides it.
    """
    data, span = scales.data, scales.span
    weight = data.observed.astype(span.dtype)[:, None]
    t = weight * (data.x - scales.centre[None]) / span[None]
    lower, upper = (jnp.asarray(limit, span.dtype) for limit in limits)
    periods = 1 / jnp.maximum(-lower, upper).max(), 1 / jnp.maximum(lower, 0).min()
    oblique = _oblique_cycles(t, data.count)
    y = data.residual(scales.y_centre) / jnp.sqrt(scales.y_variance)
    trend = jnp.concatenate([weight, t, t**2], axis=1)

    def wave(cycles: Array, rows: slice = slice(None)) -> Float[Array, "n 2"]:
        phase = 2 * jnp.pi * (t[rows] @ cycles)
        return weight[rows] * jnp.stack([jnp.cos(phase), jnp.sin(phase)], axis=1)

    def extract(
        state: tuple[Array, Array], i: Array
    ) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        waves, left = state
        along = span[None] / strongest_periods(scales.with_targets(left), periods)
        on_axes = along[:, None] * jnp.eye(len(span), dtype=span.dtype)[None]
        cycles = jnp.concatenate([on_axes.reshape(-1, len(span)), oblique])
        rows = slice(None, None, math.ceil(len(y) * len(cycles) / 2**22))
        power = jax.lax.map(lambda c: (_project(wave(c, rows), left[rows]) ** 2).sum(), cycles)
        best = cycles[jnp.argmax(power)]
        # A drifting amplitude and phase make up for the frequency lying between grid points.
        drift = (t @ best / jnp.linalg.norm(best))[:, None]
        waves = waves.at[:, i].set(jnp.concatenate([wave(best), drift * wave(best)], axis=1))
        rest = y - _project(jnp.concatenate([trend, waves.reshape(len(y), -1)], axis=1), y)
        return (waves, rest), (best / span, data.average(left**2 - rest**2))

    start = jnp.zeros((len(y), count, 4), y.dtype), y - _project(trend, y)
    return jax.lax.scan(extract, start, jnp.arange(count))[1]


def _oblique_cycles(t: Inputs, rows: Array) -> Float[Array, "_ d"]:
    """Random frequencies off the axes, in cycles per span, up to what the data can resolve."""
    d = t.shape[1]
    points = np.random.default_rng(0).uniform(-1, 1, (_OBLIQUE if d > 1 else 0, d))
    reach = jnp.minimum(rows ** (1 / d) / 2, (2 * _OBLIQUE) ** (1 / d) / 6)
    return reach * points.astype(t.dtype)


def _project(basis: Float[Array, "n m"], y: Float[Array, " n"]) -> Float[Array, " n"]:
    """The least-squares fit of `y`, for basis functions of about unit size."""
    return basis @ ridge(basis, y, 1e-3)
