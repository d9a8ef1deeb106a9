"""Mark a model's per-column values with the names of their columns."""

import numpy as np

from gpjax_lite._typing import ColumnNames
from gpjax_lite.data.labels import Labels
from gpjax_lite.inference.model import AbstractModel
from gpjax_lite.model.kernels.nonstationary import Linear, Polynomial
from gpjax_lite.model.kernels.normal_form import factors_of
from gpjax_lite.model.kernels.spectral_mixture import SpectralMixture
from gpjax_lite.model.means import LinearMean
from gpjax_lite.parameters.spec import Parameter


def column_labels(model: AbstractModel, names: ColumnNames) -> dict[str, Labels]:
    """For each parameter that may have one value for each of several columns, their names."""
    if not names:
        return {}
    seen = {}
    if isinstance(model.mean, LinearMean):
        seen = {"mean.slope": names, "mean.origin": names}
    for kernel, path, columns in factors_of(model.kernel, len(names)):
        if isinstance(kernel, SpectralMixture):  # Its first axis is one of components.
            continue
        is_dot_product = isinstance(kernel, Linear | Polynomial)
        for field in ("variance", "origin") if is_dot_product else ("lengthscale", "period"):
            seen[f"{path}.{field}"] = tuple(names[i] for i in columns)
    return {name: Labels(own) for name, own in seen.items() if len(own) > 1}


def labelled(parameter: Parameter, labels: Labels | None) -> Parameter:
    """The parameter with these labels, if it has one value for each."""
    fits = labels is not None and labels.fit(np.shape(parameter.value))
    return parameter.replace(labels=labels) if fits else parameter
