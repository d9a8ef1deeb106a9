"""The names under which a file refers to this library's classes, and to common outside ones.

The keys belong to the file format. A class may move or be renamed in the code while its key stays.
"""

import functools
import inspect
from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp

from gpjax_lite.acquisition.functions import (
    LogExpectedImprovement,
    Thompson,
    UpperConfidenceBound,
    VarianceReduction,
)
from gpjax_lite.acquisition.optimize import Maximum
from gpjax_lite.analysis.average import Averaged, Mixture
from gpjax_lite.analysis.compare import Comparison
from gpjax_lite.analysis.compare_many import Comparisons
from gpjax_lite.analysis.diagnose import Diagnosis
from gpjax_lite.analysis.linear_regression import LinearPosterior
from gpjax_lite.analysis.uncertainty import Uncertainty
from gpjax_lite.batch.datasets import Datasets
from gpjax_lite.batch.fits import Fits
from gpjax_lite.batch.selection import Selected, Selection
from gpjax_lite.data.dataset import Data
from gpjax_lite.data.labels import Labels
from gpjax_lite.data.outputs import OutputData, Units
from gpjax_lite.data.schema import Kind, Schema
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.function_samples import FitDraws, Functions
from gpjax_lite.gp.gp import GP, Posterior
from gpjax_lite.gp.linearisation import Linearisation, Tails
from gpjax_lite.gp.outputs import NormalOutputs, OutputsPosterior, StudentOutputs
from gpjax_lite.inference.evidence import Evidence, EvidenceParts
from gpjax_lite.inference.exact import Exact, ExactState
from gpjax_lite.inference.inducing.base import Basis
from gpjax_lite.inference.inducing.collapsed import FITC, SGPR, SparseState
from gpjax_lite.inference.inducing.svgp import SVGP, VariationalState
from gpjax_lite.inference.kriging import Kriging, LocalSmoother
from gpjax_lite.inference.kronecker.algebra import KroneckerMatrix
from gpjax_lite.inference.kronecker.method import Kronecker, KroneckerState
from gpjax_lite.inference.laplace.method import Laplace, LaplaceState
from gpjax_lite.inference.laplace.newton import Mode
from gpjax_lite.inference.laplace.sites import Sites
from gpjax_lite.inference.matrix_free.grid import Bordered, Circulant, Lattice
from gpjax_lite.inference.matrix_free.interpolated import (
    GridSystem,
    InterpolatedCovariance,
    WeightedColumns,
)
from gpjax_lite.inference.matrix_free.iterative import Iterative, IterativeState, TiledCovariance
from gpjax_lite.inference.matrix_free.kiss import KISS, KISSState
from gpjax_lite.inference.matrix_free.preconditioners import Deflation
from gpjax_lite.inference.model import Model
from gpjax_lite.inference.pathwise import FeatureSums
from gpjax_lite.inference.random_features import FeatureState, RandomFeatures
from gpjax_lite.inference.smoothers import KernelExpansion, Reconditioned
from gpjax_lite.inference.state_space.block_kalman import Piece
from gpjax_lite.inference.state_space.block_smoother import Ends, Smoother
from gpjax_lite.inference.state_space.method import StateSpace, StateSpaceState
from gpjax_lite.inference.state_space.row_kalman import RowSmoother
from gpjax_lite.inference.state_space.scan import Segment
from gpjax_lite.inference.status import Status
from gpjax_lite.inference.vecchia.method import Vecchia, VecchiaState
from gpjax_lite.linalg.low_rank import Weights
from gpjax_lite.linalg.operators import Dense, NormalMatrix, Sparse
from gpjax_lite.model.categories import Category
from gpjax_lite.model.distributions import Normal
from gpjax_lite.model.kernels.algebra import Constant, OnColumns, OnOtherColumns, Product, Sum
from gpjax_lite.model.kernels.basis_functions import BasisFunctions
from gpjax_lite.model.kernels.coregion import Coregion
from gpjax_lite.model.kernels.derivatives import WithGradients
from gpjax_lite.model.kernels.feature_map import FeatureMap
from gpjax_lite.model.kernels.nonstationary import Brownian, Linear, Polynomial, White
from gpjax_lite.model.kernels.periodic import Periodic
from gpjax_lite.model.kernels.spectral_mixture import SpectralMixture
from gpjax_lite.model.kernels.stationary import (
    RBF,
    Matern12,
    Matern32,
    Matern52,
    PoweredExponential,
    RationalQuadratic,
)
from gpjax_lite.model.kernels.warped import Warped
from gpjax_lite.model.likelihoods.classes import Bernoulli, Categorical
from gpjax_lite.model.likelihoods.counts import Binomial, NegativeBinomial
from gpjax_lite.model.likelihoods.gamma import Gamma
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.likelihoods.heteroscedastic import Heteroscedastic
from gpjax_lite.model.likelihoods.poisson import Poisson
from gpjax_lite.model.likelihoods.predictive import Predictive
from gpjax_lite.model.likelihoods.student_t import StudentT
from gpjax_lite.model.means import ConstantMean, DeclaredMean, LinearMean, ZeroMean
from gpjax_lite.model.multioutput import (
    GradientMean,
    OutputMean,
    OutputNoise,
    Outputs,
    OutputStudentT,
)
from gpjax_lite.model.other_columns import OtherColumnsMean
from gpjax_lite.model.student import Student
from gpjax_lite.model.transforms import BoxCox, Log, Transformed, YeoJohnson
from gpjax_lite.parameters.population import Population
from gpjax_lite.parameters.spec import Domain, Parameter, Relative, Spec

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
    "DeclaredMean": DeclaredMean,
    "Outputs": Outputs,
    "Model": Model,
    "ZeroMean": ZeroMean,
    "ConstantMean": ConstantMean,
    "LinearMean": LinearMean,
    "OutputMean": OutputMean,
    "GradientMean": GradientMean,
    "Gaussian": Gaussian,
    "OutputNoise": OutputNoise,
    "StudentT": StudentT,
    "OutputStudentT": OutputStudentT,
    "Heteroscedastic": Heteroscedastic,
    "Bernoulli": Bernoulli,
    "Categorical": Categorical,
    "Poisson": Poisson,
    "NegativeBinomial": NegativeBinomial,
    "Binomial": Binomial,
    "Gamma": Gamma,
    "OnOtherColumns": OnOtherColumns,
    "OtherColumnsMean": OtherColumnsMean,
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
    "Vecchia": Vecchia,
    "Log": Log,
    "BoxCox": BoxCox,
    "YeoJohnson": YeoJohnson,
    "Relative": Relative,
    "Population": Population,
    "Units": Units,
    "Category": Category,
    "Parameter": Parameter,
    "Spec": Spec,
    "Domain": Domain,
}
_RESULTS = {
    "Data": Data,
    "Schema": Schema,
    "Kind": Kind,
    "Labels": Labels,
    "Datasets": Datasets,
    "OutputData": OutputData,
    "Posterior": Posterior,
    "OutputsPosterior": OutputsPosterior,
    "Fit": Fit,
    "Fits": Fits,
    "Status": Status,
    "Evidence": Evidence,
    "EvidenceParts": EvidenceParts,
    "Normal": Normal,
    "Student": Student,
    "NormalOutputs": NormalOutputs,
    "StudentOutputs": StudentOutputs,
    "Transformed": Transformed,
    "Linearisation": Linearisation,
    "Tails": Tails,
    "KernelExpansion": KernelExpansion,
    "Reconditioned": Reconditioned,
    "LocalSmoother": LocalSmoother,
    "Kriging": Kriging,
    "FitDraws": FitDraws,
    "Predictive": Predictive,
    "Mixture": Mixture,
    "Functions": Functions,
    "FeatureMap": FeatureMap,
    "Weights": Weights,
    "LinearPosterior": LinearPosterior,
    "Averaged": Averaged,
    "Comparison": Comparison,
    "Comparisons": Comparisons,
    "Selection": Selection,
    "Selected": Selected,
    "Uncertainty": Uncertainty,
    "Diagnosis": Diagnosis,
    "LogExpectedImprovement": LogExpectedImprovement,
    "UpperConfidenceBound": UpperConfidenceBound,
    "Thompson": Thompson,
    "VarianceReduction": VarianceReduction,
    "Maximum": Maximum,
    "FeatureSums": FeatureSums,
}
# Names that earlier releases wrote, and today's name of each.
_ALIASES = {"Compound": "Predictive", "_Sums": "FeatureSums"}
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
    "Bordered": Bordered,
    "Deflation": Deflation,
    "Dense": Dense,
    "Sparse": Sparse,
    "SparseState": SparseState,
    "VariationalState": VariationalState,
    "Basis": Basis,
    "FeatureState": FeatureState,
    "LaplaceState": LaplaceState,
    "VecchiaState": VecchiaState,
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
    table |= {PREFIX + old: table[PREFIX + new] for old, new in _ALIASES.items()}
    table |= {f"jax.numpy.{name}": getattr(jnp, name) for name in _ARITHMETIC}
    table |= {f"builtins.{kind.__name__}": kind for kind in (bool, int, float)}
    for module in (jax.nn, eqx.nn):
        public = {name: v for name, v in vars(module).items() if not name.startswith("_")}
        table |= {f"{module.__name__}.{name}": v for name, v in public.items() if callable(v)}
    table["equinox.Partial"] = eqx.Partial
    table["equinox.identity"] = inspect.signature(eqx.nn.MLP).parameters["final_activation"].default
    return table
