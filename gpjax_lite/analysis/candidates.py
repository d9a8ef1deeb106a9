"""Read the models that are to be compared."""

from collections.abc import Hashable, Iterable, Mapping

import numpy as np

from gpjax_lite.analysis.log_density import holding_inference
from gpjax_lite.gp.gp import GP
from gpjax_lite.model.likelihoods.base import AbstractDiscrete
from gpjax_lite.parameters.module import parameters, short_name

_PARTS = ("kernel", "mean", "likelihood", "inference", "transform")


def count_parameters(gp: GP) -> int:
    """The trained values of one dataset's model."""
    declared = parameters(holding_inference(gp)).values()
    return sum(np.size(p.value) for p in declared if not p.spec.fixed)


def read_models(models: Iterable[GP] | Mapping[Hashable, GP]) -> dict[Hashable, GP]:
    """The models by name, checked."""
    if not isinstance(models, Iterable):
        raise TypeError(f"models is a {type(models).__name__}. Pass a list or a dict of models.")
    named, found = isinstance(models, Mapping), {}
    for key, gp in models.items() if isinstance(models, Mapping) else enumerate(models):
        if not isinstance(gp, GP):
            raise TypeError(
                f"models[{key!r}] is a {type(gp).__name__}. Pass models, such as GP(Matern52())."
            )
        found[key] = gp
    if not found:
        raise ValueError("models is empty. Pass some, such as [GP(RBF()), GP(Matern12())].")
    if len({isinstance(gp.likelihood, AbstractDiscrete) for gp in found.values()}) > 1:
        raise ValueError(
            "Some models give probabilities of labels or counts, and others densities, so their "
            "scores cannot be ranked. Compare each kind on its own."
        )
    return found if named else dict(zip(_names(list(found.values())), found.values(), strict=True))


def _names(models: list[GP]) -> list[str]:
    """The kernel and whichever other parts differ, with a position if that is not enough."""
    parts = [[short_name(getattr(gp, part)) for gp in models] for part in _PARTS]
    shown = parts[:1] + [texts for texts in parts[1:] if len(set(texts)) > 1]
    names = [", ".join(texts) for texts in zip(*shown, strict=True)]
    return [name if names.count(name) == 1 else f"{name} [{i}]" for i, name in enumerate(names)]
