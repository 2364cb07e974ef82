"""Stratification: the upscaling method with which Mascaro et al. (2014) compared the random forest."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from farfold.errors import MAX_ROWS, InputError, validate_integer
from farfold.io.tables.column_names import find_column
from farfold.models.atomic import restore_state_on_error
from farfold.models.matrix import encode_categories, find_categories, to_host_column
from farfold_kernels.arrays import Array

_DEFAULT_BIN_COUNTS = (8, 4, 3, 2)
_MAX_BINS = 10_000

BinEdges = dict[int, Array | None]  # by column index, most important first; None for a categorical column


def _compute_quantile_edges(column: Array, bin_count: int) -> Array:
    """Return the distinct inner edges of `bin_count` quantile bins, ignoring NaN."""
    valid_values = column[~np.isnan(column)]
    if not len(valid_values):
        return valid_values
    return np.unique(np.quantile(valid_values, np.arange(1, bin_count) / bin_count))


def _compute_class_edges(column: Array) -> Array:
    """Return edges that give a bin to each distinct value, and to each interval between two of them."""
    codes = np.unique(column[~np.isnan(column)])
    return np.union1d(codes, np.nextafter(codes, np.inf))


def _assign_bins(column: Array, edges: Array | None) -> Array:
    """Return each value's bin index from 1, with 0 for a missing value and -1 for an unseen category.

    A bin includes its lower edge. If `edges` is None, the column holds category codes, which are the bin indices.
    """
    bin_indices = column if edges is None else 1 + np.searchsorted(edges, column, "right")
    return np.where(np.isnan(column), 0, bin_indices).astype(np.int64)


def _compute_stratum_keys(parent_strata: Array, column: Array, edges: Array | None) -> Array:
    """Return an int64 key for each row, which combines its stratum at the previous level with its bin in `column`."""
    return (parent_strata << 32) + _assign_bins(column, edges)


def _compute_explained_squares(bin_indices: Array, y: Array) -> float:
    """Return the between-bin sum of squares of `y`."""
    deviation_sums = np.bincount(bin_indices, y - y.mean())
    row_counts = np.bincount(bin_indices)
    return float((deviation_sums**2 / np.maximum(row_counts, 1)).sum())


class Stratification(RegressorMixin, BaseEstimator):
    """Predict the training median of each stratum, which is one combination of predictor bins and classes.

    A stratum with too few training rows uses the median of a coarser stratum. That one omits the last predictor, or
    the last two, and so on.

    Parameters
    ----------
    bins : dict, optional
        The predictors to use, by name or column index, with the most important first. Each value is a number of
        quantile bins, a list of bin edges, or "classes". The default is every categorical predictor, and the four
        numeric predictors that explain most of the training target's variance, in 8, 4, 3 and 2 bins. They are all
        sorted by the variance that they explain.
    min_samples : int, default 5
        The minimum number of training rows for a stratum to use its own median.

    Attributes
    ----------
    categories_ : dict of int to list
        The sorted labels of each categorical predictor, by column index.
    edges_ : dict of int to ndarray or None
        The bin edges of each predictor in use, by column index. A categorical predictor has None.
    levels_ : list of (ndarray, ndarray)
        For each entry of `edges_`, the keys and medians of the strata that it and the earlier entries define.
        A stratum with fewer than `min_samples` rows has the median NaN.
    median_ : float
        The median of the training target, which is predicted if no stratum has enough rows.
    n_strata_ : int
        The number of strata that have training rows, at the finest level.

    Examples
    --------
    >>> import farfold as ff
    >>> import pandas as pd
    >>> X = pd.DataFrame({"elevation": [10, 20, 300, 400, 500]})
    >>> ff.Stratification({"elevation": [100]}, min_samples=1).fit(X, [1, 3, 10, 20, 90]).predict(X)
    array([ 2.,  2., 20., 20., 20.])
    """

    categorical_features = "from_dtype"  # scikit-learn's convention for an estimator that accepts categories

    def __init__(self, bins: Mapping[Any, Any] | None = None, *, min_samples: int = 5) -> None:
        self.bins = bins
        self.min_samples = min_samples

    def _select_default_edges(self, values: Array, y: Array) -> BinEdges:
        """Return the edges of every categorical predictor and of the numeric ones that explain most of `y`."""

        def score_predictor(index: int) -> float:
            column = values[:, index]
            edges = None if index in self.categories_ else _compute_quantile_edges(column, _DEFAULT_BIN_COUNTS[0])
            return _compute_explained_squares(_assign_bins(column, edges), y)

        edges_by_column: BinEdges = {}
        remaining_bin_counts = list(_DEFAULT_BIN_COUNTS)
        for index in sorted(range(values.shape[1]), key=score_predictor, reverse=True):
            if index in self.categories_:
                edges_by_column[index] = None
            elif remaining_bin_counts:
                edges_by_column[index] = _compute_quantile_edges(values[:, index], remaining_bin_counts.pop(0))
        return edges_by_column

    def _resolve_column_index(self, key: Any, column_count: int) -> int:
        """Return the column index for a key of `bins`."""
        names = list(getattr(self, "feature_names_in_", []))
        if isinstance(key, Integral) or not names:
            return validate_integer("bins", key, 0, column_count - 1)
        return names.index(find_column(key, names, "bins"))

    def _resolve_edges(self, values: Array, bins: Any) -> BinEdges:
        """Return the edges that the parameter `bins` specifies."""
        if not isinstance(bins, Mapping):
            raise InputError(
                "`bins` must be a dict, such as {'habitat': 'classes', 'elevation': 4, 'slope': [1.5]}, "
                f"not {bins!r}."
            )
        edges_by_column: BinEdges = {}
        for key, specification in bins.items():
            index = self._resolve_column_index(key, values.shape[1])
            if index in self.categories_:
                edges = None
            elif isinstance(specification, str) and specification == "classes":
                edges = _compute_class_edges(values[:, index])
            elif np.ndim(specification) == 0:
                bin_count = validate_integer("bins", specification, 1, _MAX_BINS)
                edges = _compute_quantile_edges(values[:, index], bin_count)
            else:
                edges = np.unique(pd.to_numeric(np.ravel(specification), errors="coerce").astype(float))
                if np.isnan(edges).any():
                    raise InputError(f"In `bins`, the edges of {key!r} must be numbers, not {specification!r}.")
            edges_by_column[index] = edges
        return edges_by_column

    @restore_state_on_error
    def fit(self, X: Any, y: Any) -> Self:
        """Define the strata, and compute the median of `y` in each.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The predictors. Text and category columns are categorical. Missing values have a bin of their own.
        y : array-like of shape (n_rows,)
            The target.

        Returns
        -------
        Stratification
            This estimator.
        """
        self.categories_ = find_categories(X)
        min_samples = validate_integer("min_samples", self.min_samples, 1, MAX_ROWS)
        X = encode_categories(X, self.categories_)
        y = to_host_column(y)
        values, y = validate_data(self, X, y, dtype=np.float64, ensure_all_finite="allow-nan", y_numeric=True)
        y = y.astype(float)

        if self.bins is None:
            self.edges_ = self._select_default_edges(values, y)
        else:
            self.edges_ = self._resolve_edges(values, self.bins)
        self.median_ = float(np.median(y))
        self.levels_ = []
        strata = np.zeros(len(y), np.int64)
        for index, edges in self.edges_.items():
            strata, keys = pd.factorize(_compute_stratum_keys(strata, values[:, index], edges), sort=True)
            medians = pd.Series(y).groupby(strata).median().to_numpy()
            self.levels_.append((keys, np.where(np.bincount(strata) >= min_samples, medians, np.nan)))
        self.n_strata_ = int(strata.max()) + 1
        return self

    def predict(self, X: Any) -> Array:
        """Predict for each row the median of its finest stratum that has at least `min_samples` training rows.

        Parameters
        ----------
        X : array-like or DataFrame of shape (n_rows, n_predictors)
            The same predictors as in `fit`.

        Returns
        -------
        ndarray of shape (n_rows,)
            The predicted values.
        """
        check_is_fitted(self, "levels_")
        X = encode_categories(X, self.categories_)
        values = validate_data(self, X, reset=False, dtype=np.float64, ensure_all_finite="allow-nan")
        predictions = np.full(len(values), self.median_)
        active_rows = np.arange(len(values))
        strata = np.zeros(len(values), np.int64)
        for (index, edges), (keys, medians) in zip(self.edges_.items(), self.levels_, strict=True):
            strata = pd.Index(keys).get_indexer(_compute_stratum_keys(strata, values[active_rows, index], edges))
            has_median = (strata >= 0) & ~np.isnan(medians[strata])
            active_rows = active_rows[has_median]
            strata = strata[has_median]
            predictions[active_rows] = medians[strata]
        return predictions

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.regressor_tags.poor_score = True
        return tags
