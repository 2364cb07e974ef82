"""The statistics from which metrics are computed, for every group of predictions and every bootstrap draw at once.

Nearly every metric is a function of sums over rows. One pass therefore serves any grouping, and a bootstrap only
reweights the sums of its blocks. Unless stated otherwise, arrays have the shape (groups, draws).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.evaluation.predictions import PROBABILITY_PREFIX
from farfold_kernels.arrays import Array


def divide_or_nan(numerator: Array, denominator: Array) -> Array:
    """Return the ratio, or NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def average_defined(values: Array) -> Array:
    """Return the mean along the last axis of the values that are not NaN, or NaN if there are none."""
    return divide_or_nan(np.nansum(values, axis=-1), (~np.isnan(values)).sum(axis=-1))


@dataclass(frozen=True, eq=False)
class GroupedPredictions:
    """A predictions table, with the grouping and the weights of its rows.

    Attributes
    ----------
    table : DataFrame
    group_indices : int array (rows,)
    group_sizes : int array (groups,)
    row_weights : float array (rows,)
    block_indices : int array (rows,)
        The bootstrap block of each row.
    block_weights : float array (draws, blocks)
        How often each draw takes each block.
    predictor_counts : float array (groups,) or None
        The number of predictors of each group's model, if it is known.
    """

    table: pd.DataFrame
    group_indices: Array
    group_sizes: Array
    row_weights: Array
    block_indices: Array
    block_weights: Array
    predictor_counts: Array | None

    def sum_terms(self, terms: list[Array]) -> Array:
        """Return the weighted sums, of shape (groups, draws, terms), of `terms` that have one value for each row."""
        group_count = len(self.group_sizes)
        block_count = self.block_weights.shape[1]
        cell_indices = self.group_indices * block_count + self.block_indices
        sums = [np.bincount(cell_indices, term * self.row_weights, group_count * block_count) for term in terms]
        return self.block_weights @ np.column_stack(sums).reshape(group_count, block_count, -1)

    def list_group_rows(self) -> list[Array]:
        """Return the row indices of each group."""
        return np.split(np.argsort(self.group_indices), np.cumsum(self.group_sizes)[:-1])


class RegressionStatistics(NamedTuple):
    """Weighted moments of the observed values, the predicted values and the errors (predicted minus observed)."""

    predictions: GroupedPredictions
    observed_mean: Array
    observed_variance: Array
    predicted_variance: Array
    covariance: Array
    mean_error: Array
    mean_absolute_error: Array
    mean_squared_error: Array


class ClassificationStatistics(NamedTuple):
    """Weighted counts by class, and the class probabilities of each row."""

    predictions: GroupedPredictions
    observed_counts: Array  # (groups, draws, classes)
    predicted_counts: Array  # (groups, draws, classes)
    correct_counts: Array  # (groups, draws, classes)
    total_count: Array
    brier_sum: Array
    probabilities: Array  # (rows, probability columns)
    is_observed_class: Array  # bool (rows, probability columns)


def compute_regression_statistics(predictions: GroupedPredictions) -> RegressionStatistics:
    """Return the moments of each group and draw."""
    observed_column = predictions.table["observed"]
    predicted_column = predictions.table["predicted"]
    # After centring on the group's median, an offset costs no precision and a constant has a variance of exactly 0.
    observed, predicted = (
        (column - column.groupby(predictions.group_indices).transform("median")).to_numpy()
        for column in (observed_column, predicted_column)
    )
    errors = (predicted_column - observed_column).to_numpy()
    terms = {
        "observed": observed,
        "predicted": predicted,
        "observed_square": observed * observed,
        "predicted_square": predicted * predicted,
        "product": observed * predicted,
        "error": errors,
        "absolute_error": np.abs(errors),
        "squared_error": errors * errors,
        "uncentered_observed": observed_column.to_numpy(),
    }
    sums = predictions.sum_terms([np.ones(len(observed)), *terms.values()])
    mean = dict(zip(terms, np.moveaxis(divide_or_nan(sums[..., 1:], sums[..., :1]), -1, 0), strict=True))
    return RegressionStatistics(
        predictions,
        observed_mean=mean["uncentered_observed"],
        observed_variance=mean["observed_square"] - mean["observed"] * mean["observed"],
        predicted_variance=mean["predicted_square"] - mean["predicted"] * mean["predicted"],
        covariance=mean["product"] - mean["observed"] * mean["predicted"],
        mean_error=mean["error"],
        mean_absolute_error=mean["absolute_error"],
        mean_squared_error=mean["squared_error"],
    )


def compute_classification_statistics(predictions: GroupedPredictions) -> ClassificationStatistics:
    """Return the class counts of each group and draw."""
    table = predictions.table
    probability_columns = pd.Index([name for name in table.columns if name.startswith(PROBABILITY_PREFIX)])
    probabilities = table[probability_columns].to_numpy(float)
    observed_codes, observed_labels = pd.factorize(table["observed"])
    label_columns = probability_columns.get_indexer([f"{PROBABILITY_PREFIX}{label}" for label in observed_labels])
    is_observed_class = label_columns[observed_codes][:, None] == np.arange(len(probability_columns))
    # By convention, the Brier score of two classes counts only one of them.
    brier_divisor = 2 if len(probability_columns) == 2 else 1
    brier_terms = ((probabilities - is_observed_class) ** 2).sum(axis=1) / brier_divisor

    codes, classes = pd.factorize(pd.concat([table["observed"], table["predicted"]]))
    is_observed, is_predicted = np.split(codes == np.arange(len(classes))[:, None], 2, axis=1)
    sums = predictions.sum_terms([*is_observed, *is_predicted, *(is_observed & is_predicted), brier_terms])
    observed_counts, predicted_counts, correct_counts = np.split(sums[..., :-1], 3, axis=-1)
    return ClassificationStatistics(
        predictions,
        observed_counts=observed_counts,
        predicted_counts=predicted_counts,
        correct_counts=correct_counts,
        total_count=observed_counts.sum(axis=-1),
        brier_sum=sums[..., -1],
        probabilities=probabilities,
        is_observed_class=is_observed_class,
    )
