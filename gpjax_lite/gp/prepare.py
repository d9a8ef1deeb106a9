"""From a user's model and data to what inference needs, and the checks on what it returns."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from gpjax_lite._typing import AnyArray, CheckedArray, Inputs, UserArray
from gpjax_lite.data.dataset import Data, Points
from gpjax_lite.data.outputs import OutputData
from gpjax_lite.data.reading import read_std
from gpjax_lite.data.tables import check_alignment
from gpjax_lite.gp.advice import alternatives
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.model import AbstractModel, Model
from gpjax_lite.inference.status import ConvergenceWarning, Status, is_converged, is_failed
from gpjax_lite.model.categories import categories_of
from gpjax_lite.model.kernels.base import (
    AbstractKernel,
    bind,
    is_kernel,
    is_shift_invariant_kernel,
    nested_kernels,
)
from gpjax_lite.model.kernels.derivatives import WithGradients
from gpjax_lite.model.likelihoods.base import AbstractDiscrete, AbstractLikelihood
from gpjax_lite.model.means import AbstractMean, ConstantMean, ZeroMean
from gpjax_lite.model.multioutput import match_outputs
from gpjax_lite.model.other_columns import without_column
from gpjax_lite.model.transforms import AbstractTransform
from gpjax_lite.parameters.module import holding_constants, in_column_order, parameters
from gpjax_lite.runtime.errors import Unsupported, warn
from gpjax_lite.runtime.memory import require_memory
from gpjax_lite.runtime.trees import assemble, is_concrete, with_fields

_CONSTANT_MEANS = (ZeroMean, ConstantMean)


def is_shift_invariant(gp: AbstractModel) -> bool:
    """Whether adding a constant to a column of x is known to change nothing in the model."""
    means = (v for v in jax.tree.leaves(gp.parts, _is_mean) if _is_mean(v))
    if not (_is_mean(gp.mean) and all(type(mean) in _CONSTANT_MEANS for mean in means)):
        return False
    kernels = filter(is_kernel, jax.tree.leaves(gp.parts, is_kernel))
    return gp.inference.is_shift_invariant and all(map(is_shift_invariant_kernel, kernels))


def _is_mean(node: object) -> bool:
    return isinstance(node, AbstractMean)


def check_parts(gp: AbstractModel) -> None:
    """Refuse a part of the wrong kind."""
    for name, valid, example in (
        ("kernel", isinstance(gp.kernel, AbstractKernel), "Matern52()"),
        ("mean", callable(gp.mean) and not isinstance(gp.mean, type), "ConstantMean(0.5)"),
        ("likelihood", isinstance(gp.likelihood, AbstractLikelihood), "Gaussian(0.1)"),
        ("inference", isinstance(gp.inference, AbstractInference), "Exact()"),
        ("transform", isinstance(gp.transform, AbstractTransform | None), "Log()"),
    ):
        if not valid:
            raise wrong_part(name, getattr(gp, name), example)
    _, *inner = nested_kernels(gp.kernel)
    if any(isinstance(kernel, WithGradients) for kernel in inner):
        raise ValueError(
            f"The kernel is {gp.kernel.short_name()}, but WithGradients has to enclose all of it. "
            "Write WithGradients(k1 + k2) or WithGradients(k1 * k2)."
        )


def wrong_part(name: str, part: object, example: str) -> TypeError:
    """The error for an argument that should have been something like `example`."""
    if isinstance(part, type):
        return TypeError(f"{name} is a class. Pass an instance, as in {part.__name__}(...).")
    homes = {"likelihood": AbstractLikelihood, "inference": AbstractInference}
    advice = [f"Pass it as {home}=." for home, kind in homes.items() if isinstance(part, kind)]
    found = repr(part) if isinstance(part, str | int | float) else f"a {type(part).__name__}"
    return TypeError(f"{name} is {found}. {(*advice, f'Pass one such as {example}.')[0]}")


def match_parts(gp: AbstractModel, inputs: Data | Points) -> Model:
    """The parts, checked against these inputs and matched to their columns and to one another."""
    check_parts(gp)
    gp = holding_constants(gp)
    likelihood, column = type(gp.likelihood).with_column_of(gp.likelihood, inputs)
    kernel, mean = without_column(gp.kernel, gp.mean, column, inputs.x.shape[-1])
    kernel, mean, likelihood = bind((kernel, mean, likelihood), inputs)
    if inputs.schema.names and isinstance(mean, AbstractMean):
        mean = in_column_order(mean, inputs.schema.names)
        mean = type(mean).with_categories(mean, categories_of(inputs.schema))
    mean, likelihood = match_outputs(kernel, mean, likelihood, inputs.x.shape[-1])
    parts = {"kernel": kernel, "mean": mean, "likelihood": likelihood}
    rest = {"inference": gp.inference, "transform": gp.transform, "population": gp.population}
    return assemble(Model, **parts, **rest)


def prepare(gp: AbstractModel, data: Data) -> Model:
    """Check a model against its data, and settle everything in it that depends on them."""
    # This runs on every call, and equinox takes longer to bind a method than most hooks take to
    # run. So hooks are called through their classes, here and in the helpers.
    model = match_parts(gp, data)
    likelihood, method = type(model.likelihood).resolve(model.likelihood, data), model.inference
    model = with_fields(model, likelihood=likelihood)
    check_targets(model, data)
    try:
        return with_fields(model, inference=type(method).resolve(method, model, data))
    except MemoryError as error:
        raise MemoryError(f"{error}{alternatives(model, data)}") from None


def check_targets(model: Model, data: Data) -> None:
    """Refuse targets that the likelihood, or any transform, cannot take."""
    if model.transform is not None:
        return _check_transformed(model, data)
    if isinstance(data, OutputData):
        return _check_outputs(model, data)
    if is_concrete(data.y):
        type(model.likelihood).check_targets(model.likelihood, np.asarray(data.y))
    return None


def _check_outputs(model: Model, data: OutputData) -> None:
    rows, count = data.outputs.shape
    if not model.is_gaussian:
        raise Unsupported(
            f"y has shape {rows, count}, and several outputs need a Gaussian likelihood. Pass "
            f"shape ({rows},), or use fit_many with a dataset for each output."
        )
    if not data.aligned and isinstance(model.inference, Exact):
        task, advice = "A factorisation for each output", "Drop the rows that have a NaN."
        require_memory(4 * count * rows**2, data.y.dtype, task, advice)


def _check_transformed(model: Model, data: Data) -> None:
    name = f"transform={type(model.transform).__name__}()"
    if isinstance(model.likelihood, AbstractDiscrete) or isinstance(model.kernel, WithGradients):
        raise Unsupported(f"{name} is for measured values, not labels, counts or slopes. Drop it.")
    if isinstance(data, OutputData):
        raise Unsupported(f"{name} takes one output. Transform y yourself, or use fit_many.")
    if data.y_std is not None:
        raise Unsupported(
            f"{name} takes no y_std. Transform y yourself, and pass errors on that scale: for "
            "log(y), they are y_std / y."
        )
    needs_positive = model.transform is not None and not model.transform.takes_any_sign
    if needs_positive and is_concrete(data.y) and (bad := np.asarray(data.y) <= 0).any():
        raise ValueError(
            f"y holds {np.asarray(data.y)[bad][0]:g} ({bad.sum()} bad in all), but {name} needs "
            "positive values. Add a constant to y, or use NaN for a value that was not observed."
        )


def require_single(gp: AbstractModel) -> None:
    for name, parameter in parameters(gp).items():
        rank = parameter.spec.each_ndim
        if rank is not None and jnp.ndim(parameter.value) > rank:
            raise ValueError(
                f"{name} has one value per dataset, which needs fit_many. "
                "For a single dataset of a batch, use fits[i].model."
            )


def warn_unless_converged(subject: str, method: AbstractInference, code: Status | AnyArray) -> None:
    """Warn, at the user's own line, of a concrete status that is neither converged nor an error."""
    if isinstance(code, Status) and not (is_converged(code) or is_failed(code)):
        warn(f"{subject} {method.explain(code)}.", ConvergenceWarning)


def checked(result: Array) -> Array:
    """The result, unless it is concrete and holds NaN."""
    if is_concrete(result) and np.isnan(np.asarray(result)).any():
        raise FloatingPointError(
            "The covariance is not positive semi-definite, or the model returns NaN at these "
            "inputs. Check the parameter values and any kernel or mean of your own, and use "
            "float64 if the data are float32."
        )
    return result


def read_new_std(
    data: Data, x: UserArray, y_std: UserArray | None, rows: int
) -> CheckedArray | None:
    """The known noise of new observations at `x`, which has so many rows."""
    require_std(data, y_std)
    check_alignment({"x": x, "y_std": y_std})
    return None if y_std is None else read_std(y_std, rows, data.y.dtype)


def require_std(data: Data, y_std: UserArray | None) -> None:
    if y_std is None and data.y_std is not None:
        raise ValueError(
            "The model was trained with y_std, so new observations need theirs too. "
            "Pass y_std (0 is allowed), or use predict_f for the function without noise."
        )


def require_joint(x: Inputs) -> None:
    task = f"A joint distribution over {len(x):,} points"
    require_memory(3 * len(x) ** 2, x.dtype, task, "Use fewer points, or sample_functions.")
