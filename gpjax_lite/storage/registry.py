"""The names under which a file refers to this library's classes, and to common outside ones.

The keys belong to the file format. A class may move or be renamed in the code while its key stays.
"""

import functools
import inspect
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from gpjax_lite.acquisition.scores import (
    LogExpectedImprovement,
    Thompson,
    UpperConfidenceBound,
    VarianceReduction,
)
from gpjax_lite.acquisition.search import Maximum
from gpjax_lite.batch.datasets import Datasets
from gpjax_lite.batch.fits import Fits
from gpjax_lite.conditioned.functions import FeatureSums, Functions
from gpjax_lite.conditioned.reading import EvidenceParts
from gpjax_lite.data import Data
from gpjax_lite.fitting.single import Fit
from gpjax_lite.fitting.status import Status
from gpjax_lite.gp import GP
from gpjax_lite.inference.base import Evidence
from gpjax_lite.inference.exact import Exact, ExactState
from gpjax_lite.inference.kronecker import Kronecker, KroneckerState
from gpjax_lite.inference.laplace.method import Laplace, LaplaceState
from gpjax_lite.inference.laplace.mode import Mode
from gpjax_lite.inference.laplace.sites import Sites
from gpjax_lite.inference.matrix_free.iterative import Iterative, IterativeState, TiledCovariance
from gpjax_lite.inference.matrix_free.kiss import (
    KISS,
    GridSystem,
    InterpolatedCovariance,
    KISSState,
    WeightedColumns,
)
from gpjax_lite.inference.random_features import FeatureState, RandomFeatures
from gpjax_lite.inference.sparse.collapsed import FITC, SGPR, SparseState
from gpjax_lite.inference.sparse.inducing import Basis
from gpjax_lite.inference.sparse.svgp import SVGP, VariationalState
from gpjax_lite.inference.state_space.kalman import Piece
from gpjax_lite.inference.state_space.lanes import RowSmoother
from gpjax_lite.inference.state_space.method import StateSpace, StateSpaceState
from gpjax_lite.inference.state_space.smoother import Ends, Smoother
from gpjax_lite.kernels.base import Constant, OnColumns, Product, Sum
from gpjax_lite.kernels.coregion import Coregion
from gpjax_lite.kernels.diagnostics import Diagnosis
from gpjax_lite.kernels.features import BasisFunctions, Warped
from gpjax_lite.kernels.gradients import WithGradients
from gpjax_lite.kernels.mixture import SpectralMixture
from gpjax_lite.kernels.nonstationary import Brownian, Linear, Polynomial, White
from gpjax_lite.kernels.spectral import FeatureMap
from gpjax_lite.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    Periodic,
    PoweredExponential,
    RationalQuadratic,
)
from gpjax_lite.likelihoods.classes import Bernoulli, Categorical
from gpjax_lite.likelihoods.gaussian import Gaussian
from gpjax_lite.likelihoods.heteroscedastic import Heteroscedastic
from gpjax_lite.likelihoods.poisson import Poisson
from gpjax_lite.likelihoods.predictive import Compound
from gpjax_lite.likelihoods.student_t import StudentT
from gpjax_lite.linalg.kronecker import KroneckerMatrix
from gpjax_lite.linalg.lattice import Circulant, Lattice
from gpjax_lite.linalg.lowrank import Weights
from gpjax_lite.linalg.operators import Dense, NormalMatrix, Sparse
from gpjax_lite.linalg.segments import Segment
from gpjax_lite.linalg.whitening import Deflation
from gpjax_lite.means import ConstantMean, LinearMean, ZeroMean
from gpjax_lite.outputs import GradientMean, OutputMean, OutputNoise, SameOutput
from gpjax_lite.params.declare import Domain, Parameter, Spec
from gpjax_lite.posterior import Posterior
from gpjax_lite.predictions import Normal
from gpjax_lite.selection.averaging import Averaged, Mixture
from gpjax_lite.selection.comparison import Comparison
from gpjax_lite.selection.curvature import Uncertainty
from gpjax_lite.weight_space import LinearPosterior

PREFIX = "gpjax_lite."

_MODELS = {
    "GP": GP,
    "RBF": RBF,
    "Matern12": Matern12,
    "Matern32": Matern32,
    "Matern52": Matern52,
    "RationalQuadratic": RationalQuadratic,
    "PoweredExponential": PoweredExponential,
    "Periodic": Periodic,
    "Linear": Linear,
    "Polynomial": Polynomial,
    "Brownian": Brownian,
    "Constant": Constant,
    "White": White,
    "SpectralMixture": SpectralMixture,
    "BasisFunctions": BasisFunctions,
    "Warped": Warped,
    "Coregion": Coregion,
    "WithGradients": WithGradients,
    "Sum": Sum,
    "Product": Product,
    "OnColumns": OnColumns,
    "SameOutput": SameOutput,
    "ZeroMean": ZeroMean,
    "ConstantMean": ConstantMean,
    "LinearMean": LinearMean,
    "OutputMean": OutputMean,
    "GradientMean": GradientMean,
    "Gaussian": Gaussian,
    "OutputNoise": OutputNoise,
    "StudentT": StudentT,
    "Heteroscedastic": Heteroscedastic,
    "Bernoulli": Bernoulli,
    "Categorical": Categorical,
    "Poisson": Poisson,
    "Exact": Exact,
    "StateSpace": StateSpace,
    "Kronecker": Kronecker,
    "Iterative": Iterative,
    "KISS": KISS,
    "RandomFeatures": RandomFeatures,
    "SGPR": SGPR,
    "FITC": FITC,
    "SVGP": SVGP,
    "Laplace": Laplace,
    "Parameter": Parameter,
    "Spec": Spec,
    "Domain": Domain,
}
_RESULTS = {
    "Data": Data,
    "Datasets": Datasets,
    "Posterior": Posterior,
    "Fit": Fit,
    "Fits": Fits,
    "Status": Status,
    "Evidence": Evidence,
    "EvidenceParts": EvidenceParts,
    "Normal": Normal,
    "Compound": Compound,
    "Mixture": Mixture,
    "Functions": Functions,
    "FeatureMap": FeatureMap,
    "Weights": Weights,
    "LinearPosterior": LinearPosterior,
    "Averaged": Averaged,
    "Comparison": Comparison,
    "Uncertainty": Uncertainty,
    "Diagnosis": Diagnosis,
    "LogExpectedImprovement": LogExpectedImprovement,
    "UpperConfidenceBound": UpperConfidenceBound,
    "Thompson": Thompson,
    "VarianceReduction": VarianceReduction,
    "Maximum": Maximum,
    "_Sums": FeatureSums,
}
# A posterior's state only saves time. If a name here is dropped, `load` conditions again.
_STATES = {
    "ExactState": ExactState,
    "KroneckerState": KroneckerState,
    "KroneckerMatrix": KroneckerMatrix,
    "StateSpaceState": StateSpaceState,
    "Smoother": Smoother,
    "RowSmoother": RowSmoother,
    "Ends": Ends,
    "Piece": Piece,
    "Segment": Segment,
    "IterativeState": IterativeState,
    "TiledCovariance": TiledCovariance,
    "KISSState": KISSState,
    "InterpolatedCovariance": InterpolatedCovariance,
    "Lattice": Lattice,
    "Circulant": Circulant,
    "Deflation": Deflation,
    "Dense": Dense,
    "Sparse": Sparse,
    "SparseState": SparseState,
    "VariationalState": VariationalState,
    "Basis": Basis,
    "FeatureState": FeatureState,
    "LaplaceState": LaplaceState,
    "Mode": Mode,
    "Sites": Sites,
    "GridSystem": GridSystem,
    "WeightedColumns": WeightedColumns,
    "NormalMatrix": NormalMatrix,
}

# Only arithmetic: the rest of jax.numpy includes functions that read and write files.
_ARITHMETIC = (
    *("abs", "arcsinh", "arctan", "cos", "cosh", "exp", "expm1", "log", "log10", "log1p", "mean"),
    *("negative", "ravel", "sin", "sinh", "sqrt", "square", "squeeze", "sum", "tanh"),
    *("bfloat16", "float16", "float32", "float64", "int32", "int64"),
)


@functools.cache
def built_in() -> dict[str, Callable[..., object]]:
    """Everything that loads without being supplied. The first name of an object is written."""
    table: dict[str, Callable[..., object]] = {
        PREFIX + name: kind for name, kind in (_MODELS | _RESULTS | _STATES).items()
    }
    table |= {f"jax.numpy.{name}": getattr(jnp, name) for name in _ARITHMETIC}
    table |= {f"builtins.{kind.__name__}": kind for kind in (bool, int, float)}
    for module in (jax.nn, eqx.nn):
        public = {name: v for name, v in vars(module).items() if not name.startswith("_")}
        table |= {f"{module.__name__}.{name}": v for name, v in public.items() if callable(v)}
    table["equinox.Partial"] = eqx.Partial
    table["equinox.identity"] = inspect.signature(eqx.nn.MLP).parameters["final_activation"].default
    return table
