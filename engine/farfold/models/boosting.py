"""Gradient boosting for regression. On a small table, scikit-learn's spends its time in Python and holds the GIL."""

from numbers import Real
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from farfold.errors import InputError, validate_integer
from farfold.execution.runner import choose_runner
from farfold.models.atomic import restore_state_on_error
from farfold.models.encoding import MAX_TREES
from farfold.models.matrix import fill_masked, to_host_column
from farfold_kernels.arrays import Array
from farfold_kernels.cpu.boosting.trees import BoostedTrees, fit_boosted_trees, predict_boosted_trees

MAX_DEPTH = 10
_SECONDS_PER_VALUE = 6e-10  # approximate, for one level of one tree; it only sets how soon Ctrl-C takes effect


def _check_fraction(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not 0 < float(value) <= 1:
        raise InputError(f"`{name}` must be a number greater than 0 and at most 1, not {value!r}.")


class BoostingRegressor(RegressorMixin, BaseEstimator):
    """Friedman's stochastic gradient boosting with squared-error loss.

    It runs on the CPU and releases the GIL. The parameters have the same meaning as those of scikit-learn's
    `GradientBoostingRegressor`. The defaults are those of the Sudan study.

    Parameters
    ----------
    n_estimators : int, default 500
        The number of trees.
    learning_rate : float, default 0.1
        The factor, in (0, 1], by which each tree's predictions are multiplied.
    subsample : float, default 0.7
        The fraction of the rows, in (0, 1], that is sampled without replacement to fit each tree.
    max_depth : int, default 3
        The maximum depth of a tree, from 1 to 10.
    random_state : int, numpy.random.RandomState or None, default 0
        The seed for the subsamples.

    Attributes
    ----------
    feature_importances_ : ndarray of shape (n_predictors,)
        Each predictor's fraction of the total decrease in squared error.
    mean_ : float
        The mean of the training target, to which the trees' predictions are added.
    predictors_, thresholds_ : ndarray of shape (n_estimators, 2 ** max_depth)
        The predictor index and the threshold of each split. Node 1 is the root, and node i has children 2i and 2i + 1.
    steps_ : ndarray of shape (n_estimators, 2 ** max_depth)
        The value of each leaf, multiplied by `learning_rate`.

    Examples
    --------
    >>> import farfold as ff
    >>> import numpy as np
    >>> X = np.arange(100.0)[:, None]
    >>> ff.BoostingRegressor().fit(X, 5.0 + (X[:, 0] > 50)).predict([[10], [90]]).round(3)
    array([5., 6.])
    """

    def __init__(
        self,
        n_estimators: int = 500,
        *,
        learning_rate: float = 0.1,
        subsample: float = 0.7,
        max_depth: int = 3,
        random_state: Any = 0,
    ) -> None:
        self.n_estimators = n_estimators
        self.learning_rate = learning_rate
        self.subsample = subsample
        self.max_depth = max_depth
        self.random_state = random_state

    @restore_state_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Fit the trees in sequence, each to the residuals of the previous ones.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            Numeric predictors, without missing values.
        y : array-like of shape (n_rows,)
            The target.

        Returns
        -------
        BoostingRegressor
            This estimator.
        """
        tree_count = validate_integer("n_estimators", self.n_estimators, 1, MAX_TREES)
        max_depth = validate_integer("max_depth", self.max_depth, 1, MAX_DEPTH)
        _check_fraction("learning_rate", self.learning_rate)
        _check_fraction("subsample", self.subsample)
        values, y = validate_data(self, fill_masked(X), to_host_column(y), dtype=np.float64, y_numeric=True)

        self.mean_ = float(np.mean(y, dtype=float))
        scale = float(np.ptp(y.astype(float))) or 1.0  # so that squared sums neither overflow nor underflow
        residuals = (y.astype(float) - self.mean_) / scale

        runner = choose_runner("cpu", workers=1, progress=False)
        chunks = runner.split_into_chunks(tree_count, _SECONDS_PER_VALUE * values.size * max_depth)
        subsample_size = max(1, int(self.subsample * len(y)))
        seed = check_random_state(self.random_state).randint(2**31)
        trees, gains = fit_boosted_trees(
            values, residuals, chunks, max_depth, subsample_size, float(self.learning_rate), seed
        )
        self.predictors_ = trees.predictors
        self.thresholds_ = trees.thresholds
        self.steps_ = trees.leaf_values * scale
        self.feature_importances_ = gains / (gains.sum() or 1)
        return self

    def predict(self, X: Any) -> Array:
        """Predict the target.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_predictors)
            The same predictors as in `fit`, without missing values.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted values.
        """
        check_is_fitted(self, "steps_")
        values = validate_data(self, fill_masked(X), reset=False, dtype=np.float64, order="C")
        return self.mean_ + predict_boosted_trees(BoostedTrees(self.predictors_, self.thresholds_, self.steps_), values)
