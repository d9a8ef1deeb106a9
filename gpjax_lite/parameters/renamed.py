"""Refuse a hook under a name that it had in 0.1.0, which the library would never call."""

import inspect

_ANY_PART = {"ranges": "search_ranges", "amplitudes": "scale_parameter_names"}
_RENAMED = {
    "AbstractKernel": _ANY_PART
    | {
        "tile": "evaluate_block",
        "gram": "evaluate_matrix",
        "variances": "evaluate_diagonal",
        "white": "evaluate_white",
    },
    "AbstractStationary": {"smooth": "has_smooth_profile"},
    "AbstractMean": _ANY_PART | {"level": "intercept_name"},
    "AbstractLikelihood": _ANY_PART
    | {
        "latents": "latent_priors",
        "latent_summary": "latent_scales",
        "scores": "shift_invariant",
        "conditionally_gaussian": "mode_objective",
    },
    "AbstractGaussian": {"noise": "noise_variance_at"},
    "AbstractInference": {
        "ranges": "search_ranges",
        "narrow": "restrict_ranges",
        "start_training": "trainer",
        "training_step": "trainer",
        "check": "explain",
    },
}


def refuse_renamed_hooks(kind: type) -> None:
    """A field may have any of these names, and so may a helper of a class that has the new hook."""
    annotations = inspect.get_annotations(kind).items()
    own = vars(kind).keys() - {name for name, hint in annotations if "ClassVar" not in str(hint)}
    for base in kind.__mro__[1:]:
        for old, new in _RENAMED.get(base.__name__, {}).items():
            if old in own and new not in own:
                raise TypeError(
                    f"{kind.__name__}.{old} would be ignored: that hook is now called {new}. "
                    "Rename it, or give it another name if it is only a helper."
                )
