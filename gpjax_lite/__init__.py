"""Gaussian processes in JAX: raw data in, honest predictions out."""


class _OwnModules:
    """Stands for all of the package's modules, so that each is imported when it is first used."""

    def __contains__(self, name: str) -> bool:
        return name.startswith(f"{__name__}.")


__lazy_modules__ = _OwnModules()

import importlib
import os
from types import ModuleType

import jax

from gpjax_lite.analysis.average import average
from gpjax_lite.analysis.compare import Comparison, compare
from gpjax_lite.analysis.compare_many import Comparisons
from gpjax_lite.analysis.diagnose import Diagnosis, diagnose
from gpjax_lite.analysis.linear_regression import LinearPosterior, linear_regression
from gpjax_lite.analysis.log_density import log_density
from gpjax_lite.analysis.sample_spectrum import sample_spectrum
from gpjax_lite.analysis.uncertainty import uncertainty
from gpjax_lite.batch.datasets import Datasets
from gpjax_lite.batch.fit_many import fit_many
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.selection import Selection
from gpjax_lite.data.dataset import Data
from gpjax_lite.fitting.fit import fit, init
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.forecaster import forecaster
from gpjax_lite.gp.function_samples import Functions
from gpjax_lite.gp.gp import GP, Posterior
from gpjax_lite.gp.outputs import OutputsPosterior
from gpjax_lite.inference.base import AbstractInference, AbstractTrainer
from gpjax_lite.inference.evidence import Evidence
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.inducing.collapsed import FITC, SGPR
from gpjax_lite.inference.inducing.svgp import SVGP
from gpjax_lite.inference.kronecker.method import Kronecker
from gpjax_lite.inference.laplace.method import Laplace
from gpjax_lite.inference.latent_state import AbstractLatentState
from gpjax_lite.inference.matrix_free.iterative import Iterative
from gpjax_lite.inference.matrix_free.kiss import KISS
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.random_features import RandomFeatures
from gpjax_lite.inference.solver_state import AbstractSolverState
from gpjax_lite.inference.state import AbstractProjectionState, AbstractState
from gpjax_lite.inference.state_space.method import StateSpace
from gpjax_lite.inference.status import ConvergenceWarning, Status
from gpjax_lite.inference.vecchia.method import Vecchia
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.algebra import Constant
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.basis_functions import BasisFunctions
from gpjax_lite.model.kernels.coregion import Coregion, output_rows
from gpjax_lite.model.kernels.derivatives import WithGradients
from gpjax_lite.model.kernels.nonstationary import Brownian, Linear, Polynomial, White
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.kernels.spectral_mixture import SpectralMixture
from gpjax_lite.model.kernels.state_space import StateSpaceForm
from gpjax_lite.model.kernels.stationary import (
    RBF,
    AbstractStationary,
    Matern12,
    Matern32,
    Matern52,
    PoweredExponential,
    RationalQuadratic,
)
from gpjax_lite.model.kernels.warped import Warped
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.classes import Bernoulli, Categorical
from gpjax_lite.model.likelihoods.counts import Binomial, NegativeBinomial
from gpjax_lite.model.likelihoods.gamma import Gamma
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.likelihoods.heteroscedastic import Heteroscedastic
from gpjax_lite.model.likelihoods.poisson import Poisson
from gpjax_lite.model.likelihoods.student_t import StudentT
from gpjax_lite.model.means import AbstractMean, ConstantMean, LinearMean, ZeroMean
from gpjax_lite.model.student import Student
from gpjax_lite.model.transforms import BoxCox, Log, YeoJohnson
from gpjax_lite.parameters.bijectors import unconstrain
from gpjax_lite.parameters.declare import each, fixed, param
from gpjax_lite.parameters.search_ranges import DataScales, DefaultPrior, SearchRange
from gpjax_lite.parameters.spec import Relative
from gpjax_lite.runtime.errors import Unsupported, missing_attribute
from gpjax_lite.storage import load, save

__all__ = [
    "AbstractInference", "AbstractKernel", "AbstractLatentState", "AbstractLikelihood",
    "AbstractMean", "AbstractProjectionState", "AbstractSolverState", "AbstractState",
    "AbstractStationary", "AbstractTrainer", "BasisFunctions", "Bernoulli", "Binomial", "BoxCox",
    "Brownian", "Categorical", "Comparison", "Comparisons", "Constant", "ConstantMean",
    "ConvergenceWarning", "Coregion", "Data", "DataScales", "Datasets", "DefaultPrior", "Diagnosis",
    "Evidence", "Exact", "FITC", "Fit", "Fits", "Functions", "GP", "Gamma", "Gaussian",
    "Heteroscedastic", "Iterative", "KISS", "Kronecker", "Laplace", "Linear", "LinearMean",
    "LinearPosterior", "Log", "Matern12", "Matern32", "Matern52", "Model", "NegativeBinomial",
    "Normal", "OutputsPosterior", "Periodic", "Poisson", "Polynomial", "Posterior",
    "PoweredExponential", "RBF", "RandomFeatures", "RationalQuadratic", "Relative", "SGPR", "SVGP",
    "SearchRange", "Selection", "SpectralMixture", "StateSpace", "StateSpaceForm", "Status",
    "Student", "StudentT", "Unsupported", "Vecchia", "Warped", "White", "WithGradients",
    "YeoJohnson", "ZeroMean", "acquisition", "average", "compare", "diagnose", "each", "fit",
    "fit_many", "fixed", "forecaster", "init", "linear_regression", "load", "log_density",
    "metrics", "output_rows", "param", "sample_spectrum", "save", "uncertainty", "unconstrain",
]  # fmt: skip

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)
# This module adds to the key of JAX's caches. Done later, that would recompile the user's programs.
importlib.import_module(f"{__name__}.runtime.devices")

__version__ = "0.1.0"

_ELSEWHERE: dict[tuple[str, ...], str] = {
    ("Matern", "MaternKernel"): "Use Matern12, Matern32 or Matern52.",
    ("SquaredExponential", "ExpSquared", "RBFKernel"): "Use RBF.",
    ("WhiteKernel",): "Noise is in the likelihood, Gaussian(), which is the default.",
    ("GPRegressor", "GPClassifier"): "Import it from gpjax_lite.sklearn.",
    ("suggest", "maximize"): "Use gpjax_lite.acquisition.{name}.",
}


def __getattr__(name: str) -> ModuleType:
    """Import a public module when it is first used. The last three need an extra."""
    if name in ("acquisition", "metrics", "optuna", "plot", "sklearn"):
        return importlib.import_module(f"{__name__}.{name}")
    raise missing_attribute(f"module {__name__!r}", name, _ELSEWHERE)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
