"""What the data suggest for each parameter of a model: its starts, bounds, step and prior."""

import jax.numpy as jnp

from gpjax_lite.data.dataset import Data
from gpjax_lite.data.informative import informative
from gpjax_lite.fitting.mean_start import least_squares_ranges, unscaled_parameters
from gpjax_lite.inference.model import Model
from gpjax_lite.model.kernels.normal_form import factors_of
from gpjax_lite.model.likelihoods.base import AbstractDiscrete
from gpjax_lite.model.means import AbstractMean, mean_at
from gpjax_lite.parameters.module import parameters, with_values
from gpjax_lite.parameters.periodogram import period_range, without_period
from gpjax_lite.parameters.search_ranges import DataScales, SearchRange, nested
from gpjax_lite.runtime.trees import cast, stop_gradient, with_fields

_KEPT_PEAKS = 4  # of the whole periodogram, among the choices for a further period

Ranges = dict[str, SearchRange]


def search_ranges(model: Model, data: Data, has_priors: bool) -> Ranges:
    """The mean's ranges come from the targets, and the other parts' from the residuals."""
    ranges, data = {}, informative(data)
    if model.transform is not None:  # The other parts see y as the transform's middle start has it.
        found = cast(model.transform, data.y.dtype).search_ranges(DataScales.of(data))
        ranges = nested("transform", found)
        declared = parameters(model)
        middles = {
            name: jnp.asarray((where.start_min + where.start_max) / 2)
            for name, where in ranges.items()
            if declared[name].spec.left_out
        }
        model = with_values(model, middles)
    model, data, _ = model.working(data)
    scales = model.likelihood.latent_scales(DataScales.of(data))
    if has_priors and model.likelihood.log_concave:  # Priors then replace any cap on the variance.
        scales = scales._replace(
            max_variance_ratio=DataScales._field_defaults["max_variance_ratio"]
        )
    of_mean, scales = _mean_ranges(model, scales)
    for part in ("kernel", "likelihood", "inference"):
        ranges |= nested(part, getattr(model, part).search_ranges(scales))
    return model.inference.restrict_ranges(ranges | of_mean | _periods(model, scales, ranges))


def _mean_ranges(model: Model, scales: DataScales) -> tuple[Ranges, DataScales]:
    """The ranges of the mean's parameters, and the scales of what the mean leaves to the kernel."""
    declared, ranges, has_intercept = parameters(model), {}, False
    if isinstance(mean := model.mean, AbstractMean):
        ranges = nested("mean", mean.search_ranges(scales))
        name = mean.intercept_name
        has_intercept = name is not None and not declared[f"mean.{name}"].spec.fixed

    def started(ranges: Ranges) -> Model:
        """The model at the starts that the data suggest, where nothing speaks against them."""
        starts = {
            name: jnp.asarray(where.start_min, scales.data.y.dtype)
            for name, where in ranges.items()
            if declared[name].spec.left_out or where.first is not None
        }
        return with_values(model, starts)

    names, are_all = unscaled_parameters(model, ranges)
    solves = bool(names) and not isinstance(model.likelihood, AbstractDiscrete)
    if solves:
        ranges |= least_squares_ranges(started(ranges), scales.data, names)
    has_weights = any(p.spec.weight for name, p in declared.items() if name.startswith("mean"))
    if not has_weights or (solves and are_all):
        whole, x = scales.y_variance, scales.data.x
        scales = scales.with_targets(scales.data.y - mean_at(started(ranges).mean, x))
        if solves:  # Least squares may leave nothing but rounding error.
            variance = jnp.maximum(scales.variance, 1e-8 * whole)
            scales = scales._replace(variance=variance, y_variance=variance)
    else:
        has_intercept |= solves
    if not has_intercept:  # The kernel has to explain the offset too.
        scales = scales._replace(variance=scales.variance + scales.y_centre**2)
    return ranges, scales


def _periods(model: Model, scales: DataScales, ranges: Ranges) -> Ranges:
    """With several periods, each is sought in what the given and the earlier ones leave of y."""
    declared, data, found = parameters(model), stop_gradient(scales.data), {}
    factors = factors_of(model.kernel, data.x.shape[1])
    columns = {name: f.columns for f in factors if (name := f"{f.path}.period") in declared}
    y = data.y
    for i, name in enumerate(sorted(columns, key=lambda name: declared[name].spec.left_out)):
        own = scales._replace(data=with_fields(data, y=y)).on(columns[name])
        period, whole = declared[name].value, ranges.get(name)
        if declared[name].spec.left_out and whole is not None and whole.choices is not None:
            where = period_range(own, declared[name].limits, whole.per_column) if i else whole
            period = where.start_min
            if i and where.choices is not None and where.choices.shape == whole.choices.shape:
                choices = where.choices[:-_KEPT_PEAKS], whole.choices[:_KEPT_PEAKS]
                found[name] = where._replace(choices=jnp.concatenate(choices))
        if i + 1 < len(columns):
            y = without_period(own, stop_gradient(period))
    return found
