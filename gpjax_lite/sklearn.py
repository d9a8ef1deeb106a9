"""scikit-learn estimators: thin layers over `fit`."""

import datetime
from typing import Self, cast

import jax
import numpy as np
import optax
from jaxtyping import PRNGKeyArray

from gpjax_lite._typing import Inspected, UserArray
from gpjax_lite.data.conversion import LabelledRows, as_points
from gpjax_lite.data.dataset import Points
from gpjax_lite.data.padding import pad_rows, padded_arrays
from gpjax_lite.data.reading import read_count, read_std
from gpjax_lite.data.tables import check_alignment, column_names, row_names
from gpjax_lite.fitting.fit import fit
from gpjax_lite.fitting.result import Fit
from gpjax_lite.gp.gp import GP, read_for
from gpjax_lite.inference.base import AbstractInference
from gpjax_lite.inference.exact import Exact
from gpjax_lite.inference.laplace.method import Laplace
from gpjax_lite.model.distributions import AbstractPrediction, Normal
from gpjax_lite.model.kernels.base import AbstractKernel
from gpjax_lite.model.kernels.stationary import Matern52
from gpjax_lite.model.likelihoods.base import AbstractLikelihood
from gpjax_lite.model.likelihoods.classes import Bernoulli, Categorical
from gpjax_lite.model.likelihoods.gaussian import Gaussian
from gpjax_lite.model.means import ConstantMean, Mean
from gpjax_lite.model.student import Student

try:
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_array, check_is_fitted, check_X_y, validate_data
except ImportError as error:
    raise ImportError(
        'The estimators need scikit-learn: pip install "gpjax-lite[sklearn]".'
    ) from error

RandomState = int | np.random.RandomState | None


class _Estimator(BaseEstimator):
    """Rows are padded to a few sizes, so that folds and searches share compiled code."""

    kernel: AbstractKernel | None
    mean: Mean | None
    inference: AbstractInference | None
    optimizer: optax.GradientTransformation | None
    max_steps: int
    restarts: int | None
    objective: str
    random_state: RandomState

    def _fit(
        self,
        likelihood: AbstractLikelihood,
        x: UserArray,
        y: UserArray,
        y_std: UserArray | None,
    ) -> Fit:
        kernel = Matern52() if self.kernel is None else self.kernel
        if not isinstance(kernel, AbstractKernel):
            raise TypeError(f"kernel is {kernel!r}. Pass one of gpjax_lite's, such as Matern52().")
        default = Exact() if isinstance(likelihood, Gaussian) else Laplace()
        inference = default if self.inference is None else self.inference
        gp = GP(kernel, ConstantMean() if self.mean is None else self.mean, likelihood, inference)
        if inference.accepts_padding:
            x, y, *std = padded_arrays(read_for(gp, x, y, y_std))
            y_std = next(iter(std), None)
        return fit(
            gp,
            x,
            y,
            y_std=y_std,
            optimizer=self.optimizer,
            max_steps=self.max_steps,
            restarts=self.restarts,
            objective=self.objective,
            key=None if self.random_state is None else _key(self.random_state),
            progress=False,
        )

    def _read(self, X: UserArray) -> np.ndarray:
        check_is_fitted(self, "fit_")
        return self._validate(X, reset=False)

    def _validate(self, X: Inspected, reset: bool) -> np.ndarray:
        """`X` after scikit-learn's checks, as an array that remembers what its columns were."""
        if not _has_schema(X):
            return validate_data(self, X, reset=reset, dtype=np.float64)
        numbers, schema = as_points(X, "X")
        validate_data(self, X if column_names(X) else numbers, reset=reset, skip_check_array=True)
        x = check_array(numbers, dtype=np.float64, estimator=self, input_name="X")
        return LabelledRows.of(Points(x, schema))


class GPRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Gaussian-process regression on raw units: it needs no scaling, `alpha` or `normalize_y`.

    Args:
        kernel: By default `Matern52()`, with a lengthscale for each column.
        mean: By default `ConstantMean()`.
        likelihood: By default `Gaussian()`, whose noise is learned.
        inference: By default `Exact()`, or `Laplace()` for a likelihood that is not Gaussian.
        include_noise: Whether `return_std`, `return_cov` and `sample_y` describe new
            observations, as with scikit-learn's `WhiteKernel`, or the function without noise.
        optimizer: As in `fit`, and so are `max_steps`, `restarts` and `objective`.
        random_state: Varies the starts. With None, the fit is deterministic.

    Attributes:
        fit_: The `Fit`. With several targets, it is a list of one for each, and so is `kernel_`.
        kernel_: The fitted kernel.
        log_marginal_likelihood_value_: In the units of `y`, summed over targets.
    """

    def __init__(
        self,
        kernel: AbstractKernel | None = None,
        *,
        mean: Mean | None = None,
        likelihood: AbstractLikelihood | None = None,
        inference: AbstractInference | None = None,
        include_noise: bool = True,
        optimizer: optax.GradientTransformation | None = None,
        max_steps: int = 1000,
        restarts: int | None = None,
        objective: str = "posterior",
        random_state: RandomState = None,
    ):
        self.kernel = kernel
        self.mean = mean
        self.likelihood = likelihood
        self.inference = inference
        self.include_noise = include_noise
        self.optimizer = optimizer
        self.max_steps = max_steps
        self.restarts = restarts
        self.objective = objective
        self.random_state = random_state

    def fit(self, X: UserArray, y: UserArray, y_std: UserArray | None = None) -> Self:
        """Fit each column of `y` on its own.

        Args:
            X: Inputs, of shape `(n, d)`, or a table.
            y: Targets, of shape `(n,)` or `(n, targets)`.
            y_std: The standard deviation of known noise, in the units of y: one number, or one per
                row.

        Returns:
            This estimator.

        Raises:
            ValueError: If shapes do not match, or a value is NaN or infinite.
        """
        check_alignment({"X": X, "y": y, "y_std": y_std})
        x = self._validate(X, reset=True)
        y = check_X_y(x, y, multi_output=True, y_numeric=True, estimator=self)[1]
        likelihood = Gaussian() if self.likelihood is None else self.likelihood
        targets = np.asarray(y, float).reshape(len(x), -1).T
        fits = [self._fit(likelihood, x, target, y_std) for target in targets]
        kernels = [result.model.kernel for result in fits]
        self.fit_, self.kernel_ = (fits[0], kernels[0]) if len(fits) == 1 else (fits, kernels)
        self.log_marginal_likelihood_value_ = sum(float(f.log_marginal_likelihood) for f in fits)
        return self

    def predict(
        self,
        X: UserArray,
        return_std: bool = False,
        return_cov: bool = False,
        y_std: UserArray | None = 0.0,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictive mean, and if asked its standard deviation or covariance.

        Args:
            X: Inputs, of shape `(m, d)`, or a table with the training columns.
            return_std: Whether to give the standard deviation too, in the shape of the mean.
            return_cov: Whether to give the covariance too: `(m, m)` or `(m, m, targets)`.
            y_std: The standard deviation of known noise in the new rows: one number, or one per
                row. It counts only with `include_noise`.

        Returns:
            The mean, of shape `(m,)` or `(m, targets)`, alone or paired with what was asked for.

        Raises:
            NotFittedError: If `fit` has not been called.
            RuntimeError: If both `return_std` and `return_cov` are set.
        """
        if return_std and return_cov:
            raise RuntimeError("At most one of return_std or return_cov can be requested.")
        rows, predictions = self._predictions(X, return_cov, y_std)
        mean = _join([np.asarray(p.mean)[:rows] for p in predictions])
        if return_cov:
            return mean, _join(
                [np.asarray(_joint(p).covariance)[:rows, :rows] for p in predictions]
            )
        if return_std:
            return mean, _join([np.asarray(p.variance)[:rows] ** 0.5 for p in predictions])
        return mean

    def score(self, X: UserArray, y: UserArray, sample_weight: UserArray | None = None) -> float:
        """The coefficient of determination, R².

        Args:
            X: Inputs, of shape `(m, d)`, or a table with the training columns.
            y: The true targets, of shape `(m,)` or `(m, targets)`.
            sample_weight: The weight of each row, of shape `(m,)`.

        Returns:
            At most 1, averaged over the targets.
        """
        check_alignment({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, y, sample_weight)

    def sample_y(
        self, X: UserArray, n_samples: int = 1, random_state: RandomState = 0
    ) -> np.ndarray:
        """Joint draws from the posterior, with noise if `include_noise` is set.

        Args:
            X: Inputs, of shape `(m, d)`, or a table with the training columns.
            n_samples: How many draws.
            random_state: A seed or a `RandomState`. With None, the draws differ at each call.

        Returns:
            Shape `(m, n_samples)` or `(m, targets, n_samples)`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        count, random = read_count(n_samples, "n_samples"), check_random_state(random_state)
        rows, predictions = self._predictions(X, True, 0.0)
        draws = [np.asarray(_joint(p).sample(_key(random), count)).T[:rows] for p in predictions]
        return _join(draws, axis=1)

    def _predictions(
        self, X: UserArray, joint: bool, y_std: UserArray | None
    ) -> tuple[int, list[AbstractPrediction]]:
        x = self._read(X)
        fits = self.fit_ if isinstance(self.fit_, list) else [self.fit_]
        check_alignment({"X": X, "y_std": y_std})
        std = read_std(y_std, len(x), x.dtype)
        needed = std.any() or fits[0].posterior.data.y_std is not None
        points, std = pad_rows(x), pad_rows(std) if needed else None
        if self.include_noise:
            return len(x), [f.posterior.predict_y(points, std, joint) for f in fits]
        return len(x), [f.posterior.predict_f(points, joint) for f in fits]


class GPClassifier(ClassifierMixin, _Estimator):
    """Gaussian-process classification: `Bernoulli` for two classes, and `Categorical` for more.

    Args:
        kernel: By default `Matern52()`, with a lengthscale for each column.
        mean: By default `ConstantMean()`.
        inference: By default `Laplace()`.
        optimizer: As in `fit`, and so are `max_steps`, `restarts` and `objective`.
        random_state: Varies the starts. With None, the fit is deterministic.

    Attributes:
        classes_: The labels, in the order of `predict_proba`'s columns.
        fit_: The `Fit`, on the labels' positions in `classes_`.
        kernel_: The fitted kernel.
        log_marginal_likelihood_value_: Its approximation by `inference`.
    """

    def __init__(
        self,
        kernel: AbstractKernel | None = None,
        *,
        mean: Mean | None = None,
        inference: AbstractInference | None = None,
        optimizer: optax.GradientTransformation | None = None,
        max_steps: int = 1000,
        restarts: int | None = None,
        objective: str = "posterior",
        random_state: RandomState = None,
    ):
        self.kernel = kernel
        self.mean = mean
        self.inference = inference
        self.optimizer = optimizer
        self.max_steps = max_steps
        self.restarts = restarts
        self.objective = objective
        self.random_state = random_state

    def fit(self, X: UserArray, y: UserArray) -> Self:
        """Fit to labels of any type.

        Args:
            X: Inputs, of shape `(n, d)`, or a table.
            y: Labels, of shape `(n,)`.

        Returns:
            This estimator.

        Raises:
            ValueError: If shapes do not match, an input is NaN or infinite, or `y` is continuous or
                has only one class.
        """
        check_alignment({"X": X, "y": y})
        x = self._validate(X, reset=True)
        y = check_X_y(x, y, estimator=self)[1]
        check_classification_targets(y)
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y has only one class, {classes[0]}. Pass examples of two or more.")
        likelihood = Bernoulli() if len(classes) == 2 else Categorical(len(classes))
        self.fit_ = self._fit(likelihood, x, labels, None)
        self.classes_, self.kernel_ = classes, self.fit_.model.kernel
        self.log_marginal_likelihood_value_ = float(self.fit_.log_marginal_likelihood)
        return self

    def predict_proba(self, X: UserArray) -> np.ndarray:
        """Each class's probability, averaged over the uncertainty of the latent function.

        Args:
            X: Inputs, of shape `(m, d)`, or a table with the training columns.

        Returns:
            Shape `(m, classes)`, in the order of `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        x = self._read(X)
        chances = np.array(self.fit_.posterior.predict_y(pad_rows(x)).mean)[: len(x)]
        return chances if chances.ndim == 2 else np.column_stack([1 - chances, chances])

    def predict(self, X: UserArray) -> np.ndarray:
        """The most probable label.

        Args:
            X: Inputs, of shape `(m, d)`, or a table with the training columns.

        Returns:
            Shape `(m,)`, with entries from `classes_`.

        Raises:
            NotFittedError: If `fit` has not been called.
        """
        chances = self.predict_proba(X)
        return self.classes_[chances.argmax(axis=1)]

    def score(self, X: UserArray, y: UserArray, sample_weight: UserArray | None = None) -> float:
        """The share of labels that `predict` gets right.

        Args:
            X: Inputs, of shape `(m, d)`, or a table with the training columns.
            y: The true labels, of shape `(m,)`.
            sample_weight: The weight of each row, of shape `(m,)`.

        Returns:
            A number from 0 to 1.
        """
        check_alignment({"X": X, "y": y, "sample_weight": sample_weight})
        return super().score(X, y, sample_weight)


def _has_schema(X: Inspected) -> bool:
    """Whether it has names, or dates or durations, which scikit-learn would read as raw ticks."""
    if column_names(X) or row_names(X) or isinstance(X, LabelledRows):
        return True
    first = X[0] if isinstance(X, np.ndarray | list | tuple) and np.iterable(X) and len(X) else ()
    times = datetime.date | datetime.timedelta | np.datetime64 | np.timedelta64
    return np.iterable(first) and any(isinstance(item, times) for item in first)


def _joint(prediction: AbstractPrediction) -> Normal | Student:
    """A prediction made with `full_cov`, which only Gaussian noise allows."""
    return cast(Normal | Student, prediction)


def _key(random_state: RandomState) -> PRNGKeyArray:
    return jax.random.key(check_random_state(random_state).randint(2**31 - 1))


def _join(targets: list[np.ndarray], axis: int = -1) -> np.ndarray:
    """A writable array, with an axis for the targets if there are several."""
    return np.array(targets[0]) if len(targets) == 1 else np.stack(targets, axis)
