"""Check the options that `fit` and `fit_many` share, and fill in their defaults."""

from typing import TypedDict

import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from gpjax_lite.data.reading import MOST_COUNT, read_count
from gpjax_lite.data.schema import Schema
from gpjax_lite.fitting.loop import Settings
from gpjax_lite.fitting.objective import OBJECTIVES
from gpjax_lite.fitting.optax_identity import ByValue
from gpjax_lite.fitting.optimizers import LBFGS, Optax, Staged
from gpjax_lite.gp.column_labels import column_labels, labelled
from gpjax_lite.gp.gp import GP
from gpjax_lite.gp.prepare import check_parts, wrong_part
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.inference.model import AbstractModel, Model
from gpjax_lite.model.multioutput import match_gradients, without_outputs
from gpjax_lite.parameters.module import parameters
from gpjax_lite.parameters.spec import Parameter
from gpjax_lite.runtime.errors import Unsupported
from gpjax_lite.runtime.trees import is_concrete, with_fields

_MOST_RESTARTS = 1000


class FitOptions(TypedDict, total=False):
    """The options of `fit`, for a function that passes them on."""

    optimizer: optax.GradientTransformation | None
    max_steps: int
    restarts: int | None
    objective: str
    batch_size: int | None
    progress: bool | None


class KeyedFitOptions(FitOptions, total=False):
    """`FitOptions` and `key`, for a function that has no key of its own."""

    key: PRNGKeyArray | None


def read_model(gp: GP) -> GP:
    """The model, with its parameters under the names that they have once fitted.

    A left-out value that was since replaced by `tree_at` counts as given.
    """
    if not isinstance(gp, GP):
        raise wrong_part("gp", gp, "GP(Matern52())")
    check_parts(gp)

    def visit(_: str, p: Parameter) -> Parameter:
        readable = p.spec.left_out and is_concrete(p.value)
        return (
            p.replace(p.value) if readable and np.any(np.asarray(p.value) != p.spec.default) else p
        )

    return with_fields(gp, mean=match_gradients(gp.kernel, gp.mean)).map_parameters(visit)


def as_fitted(gp: GP, model: Model, schema: Schema) -> GP:
    """`gp` as the user wrote it, with the parameters and method of `model`, for these columns."""
    values, likelihood = parameters(model), without_outputs(model.mean, model.likelihood)[1]
    resolved = with_fields(
        gp, likelihood=likelihood, inference=model.inference, schema=schema.for_model()
    )
    labels = column_labels(model, schema.names)  # They stay with a part that is taken out.
    return resolved.map_parameters(lambda name, _: labelled(values[name], labels.get(name)))


def defaulted_names(gp: AbstractModel, settings: Settings) -> tuple[str, ...]:
    """The parameters that get default priors, where they have any."""
    left_out = (name for name, p in parameters(gp).items() if p.spec.left_out)
    return tuple(left_out) if settings.goal.bayesian else ()


def read_settings(
    gp: AbstractModel,
    rows: int,
    optimizer: optax.GradientTransformation | None,
    max_steps: int,
    restarts: int | None,
    objective: str,
    batch_size: int | None,
    history: bool = True,
) -> Settings:
    if objective not in OBJECTIVES:
        raise ValueError(f"objective is {objective!r}. Choose from {list(OBJECTIVES)}.")
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"optimizer is {optimizer!r}. Pass one such as optax.adam(0.05).")
    max_steps = min(read_count(max_steps, "max_steps", most=np.inf), MOST_COUNT)
    batch_size = _read_batch_size(batch_size, gp.inference, rows)
    if batch_size is not None:
        optimizer = optimizer or _minibatch_adam(max_steps)
    if optimizer is not None:
        chosen = Optax(ByValue(optimizer), batch_size is not None, max_steps if batch_size else 0)
    elif any(p.spec.weight and not p.spec.fixed for p in parameters(gp).values()):
        chosen = Staged()
    else:
        chosen = LBFGS()
    if restarts is not None or optimizer is not None:
        restarts = read_count(restarts or 0, "restarts", most=_MOST_RESTARTS)
    return Settings(chosen, max_steps, restarts, OBJECTIVES[objective], batch_size, history)


def _read_batch_size(batch_size: int | None, method: AbstractInference, rows: int) -> int | None:
    """None if each step takes all the rows."""
    if batch_size is None:
        return None
    batch_size = read_count(batch_size, "batch_size", least=1, most=np.inf)
    if not method.accepts_minibatches:
        raise Unsupported(
            f"{type(method).__name__} uses every row at every step. Drop batch_size, or use SVGP "
            "or Vecchia."
        )
    return batch_size if batch_size < rows else None


def _minibatch_adam(steps: int) -> optax.GradientTransformation:
    return optax.adam(optax.cosine_decay_schedule(0.05, max(steps, 1)), b2=0.99)
