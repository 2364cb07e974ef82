"""cuML's random forest as scikit-learn estimators with the parameters of farfold's forest."""

import threading
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from threadpoolctl import threadpool_limits

from farfold.errors import InputError, validate_integer, validate_seed
from farfold.execution import device
from farfold.models.atomic import restore_state_on_error
from farfold.models.encoding import MAX_TREES
from farfold.models.forest import resolve_max_features
from farfold.models.matrix import to_host_column, validate_matrix
from farfold_kernels.array_module import get_array_module, to_host
from farfold_kernels.arrays import Array

_MAX_BINS = 128
_STREAM_COUNT = 4
_GPU_LOCK = threading.Lock()  # one fit saturates the GPU, and allocates memory as if no other fit were running


def check_cuml() -> None:
    """Raise InputError unless cuML is installed and a GPU is usable."""
    problem = device.find_gpu().problem if find_spec("cuml") else f"cuML is not installed; {device.INSTALL_HINT}"
    if problem:
        raise InputError(f"Model 'cuml' needs cuML and a GPU, but {problem}. Otherwise set `model` to 'forest'.")


class CumlForest(BaseEstimator):
    """Base class of `CumlRegressor` and `CumlClassifier`."""

    def __init__(
        self, n_estimators: int = 500, *, max_features: Any = 1 / 3, node_size: int = 5, random_state: int = 0
    ) -> None:
        self.n_estimators = n_estimators
        self.max_features = max_features
        self.node_size = node_size
        self.random_state = random_state

    def build_cuml_parameters(self, row_count: int, predictor_count: int) -> dict[str, Any]:
        """Return the keyword arguments of cuML's estimator for a table of the given size.

        Every count is a built-in int, because cuML reads any other type of number as a fraction.
        """
        tree_count = validate_integer("n_estimators", self.n_estimators, 1, MAX_TREES)
        max_features = resolve_max_features(self.max_features, predictor_count)
        node_size = validate_integer("node_size", self.node_size, 1, 2**30)
        return {
            "n_estimators": tree_count,
            # cuML stores a fraction and rounds the count down. Adding 0.5 prevents an off-by-one rounding error.
            "max_features": min(1.0, (max_features + 0.5) / predictor_count),
            "min_samples_split": node_size + 1,  # both count bootstrap draws, and not distinct rows
            "min_samples_leaf": 1,
            "max_depth": None,
            "n_bins": min(_MAX_BINS, row_count),
            "n_streams": _STREAM_COUNT,
            "random_state": validate_seed(self.random_state),
            "output_type": "numpy",
        }

    def _validate_predictors(self, X: Any, *, reset: bool) -> Array:
        values = validate_matrix(self, X, {}, reset=reset)
        if get_array_module(values).isnan(values).any():
            raise InputError(
                "X contains NaN, but cuML's forest accepts no missing values. Fill them, or use farfold's forest."
            )
        return values

    def _fit(self, class_name: str, X: Any, target: Array) -> None:
        """Fit the estimator `cuml.ensemble.<class_name>`, and store it as `forest_`."""
        check_cuml()
        values = self._validate_predictors(X, reset=True)
        forest_class = getattr(import_module("cuml.ensemble"), class_name)
        self.forest_ = forest_class(**self.build_cuml_parameters(*values.shape))
        # cuML uses at most one stream per OpenMP thread, and farfold's and Dask's workers limit OpenMP to one thread.
        with _GPU_LOCK, threadpool_limits(_STREAM_COUNT, user_api="openmp"):
            self.forest_.fit(values, target)
        self.feature_importances_ = np.asarray(to_host(self.forest_.feature_importances_), float)

    def _call_forest(self, method_name: str, X: Any) -> Array:
        """Call a prediction method of the fitted cuML estimator, and return its result as float64 on the host."""
        check_is_fitted(self, "forest_")
        values = self._validate_predictors(X, reset=False)
        with _GPU_LOCK:
            return np.asarray(getattr(self.forest_, method_name)(values), float)


class CumlRegressor(RegressorMixin, CumlForest):
    """cuML's random forest for a numeric target, with the parameters of `ForestRegressor`.

    Fitting needs cuML and a GPU. Missing values and categories are not accepted.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees.
    max_features : int, float, "sqrt", "log2" or None, default 1/3
        The number of predictors sampled at each node. A fraction is rounded down, to at least 1. None means all.
    node_size : int, default 5
        A node with at most this many bootstrap draws is a leaf.
    random_state : int, default 0
        The seed.

    Attributes
    ----------
    forest_ : cuml.ensemble.RandomForestRegressor
        The fitted cuML estimator.
    feature_importances_ : ndarray of shape (n_predictors,)
        The impurity importance of each predictor.

    Examples
    --------
    >>> import farfold as ff
    >>> from farfold.models.cuml_forest import CumlRegressor
    >>> samples = ff.demo_landscape(n=100).samples
    >>> model = CumlRegressor(100, node_size=10)
    >>> model
    CumlRegressor(n_estimators=100, node_size=10)
    >>> result = ff.cross_validate(samples, ff.random_folds(samples), model)  # doctest: +SKIP
    """

    @restore_state_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Fit the forest on the GPU.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            Numeric predictors without missing values, on the host or on the GPU.
        y : array-like of shape (n_rows,)
            The target.

        Returns
        -------
        CumlRegressor
            This estimator.
        """
        self._fit("RandomForestRegressor", X, np.asarray(to_host_column(y)).astype(float))
        return self

    def predict(self, X: Any) -> Array:
        """Predict the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            The same predictors as in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted values.
        """
        return self._call_forest("predict", X)


class CumlClassifier(ClassifierMixin, CumlForest):
    """cuML's random forest for classes, with the parameters of `ForestClassifier`.

    Fitting needs cuML and a GPU. Missing values and categorical predictors are not accepted.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees.
    max_features : int, float, "sqrt", "log2" or None, default "sqrt"
        The number of predictors sampled at each node. A fraction is rounded down, to at least 1. None means all.
    node_size : int, default 1
        A node with at most this many bootstrap draws is a leaf.
    random_state : int, default 0
        The seed.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The sorted class labels.
    forest_ : cuml.ensemble.RandomForestClassifier
        The fitted cuML estimator.
    feature_importances_ : ndarray of shape (n_predictors,)
        The impurity importance of each predictor.

    Examples
    --------
    >>> import farfold as ff
    >>> from farfold.models.cuml_forest import CumlClassifier
    >>> model = CumlClassifier(100)
    >>> model
    CumlClassifier(n_estimators=100)
    >>> model.fit([[0], [1], [8], [9]], ["grass", "grass", "forest", "forest"]).classes_  # doctest: +SKIP
    array(['forest', 'grass'], dtype='<U6')
    """

    def __init__(
        self, n_estimators: int = 500, *, max_features: Any = "sqrt", node_size: int = 1, random_state: int = 0
    ) -> None:
        super().__init__(n_estimators, max_features=max_features, node_size=node_size, random_state=random_state)

    @restore_state_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Fit the forest on the GPU.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            Numeric predictors without missing values, on the host or on the GPU.
        y : array-like of shape (n_rows,)
            The class labels.

        Returns
        -------
        CumlClassifier
            This estimator.
        """
        self.classes_, class_indices = np.unique(np.asarray(to_host_column(y)), return_inverse=True)
        self._fit("RandomForestClassifier", X, class_indices.astype(np.int32))
        return self

    def predict_proba(self, X: Any) -> Array:
        """Predict the probability of each class.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            The same predictors as in `fit`.

        Returns
        -------
        ndarray of shape (n_rows, n_classes)
            The probabilities, in the order of `classes_`.
        """
        return self._call_forest("predict_proba", X)

    def predict(self, X: Any) -> Array:
        """Predict the most probable class.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            The same predictors as in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted labels.
        """
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]
