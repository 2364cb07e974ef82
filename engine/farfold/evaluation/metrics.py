"""The table of metrics. Every table of scores, interval and report column is generated from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from farfold.evaluation.auc import compute_auc
from farfold.evaluation.score_statistics import (
    ClassificationStatistics,
    RegressionStatistics,
    average_defined,
    divide_or_nan,
)
from farfold.samples.problem import CLASSIFICATION, REGRESSION, ProblemType
from farfold_kernels.arrays import Array

_FRACTION = (0, 1)
_AT_MOST_ONE = (-np.inf, 1)
_NON_NEGATIVE = (0, np.inf)


class Metric(NamedTuple):
    """One column of a table of scores."""

    name: str
    label: str  # for readers, as it is written inside a sentence
    problem: ProblemType
    # Takes the statistics of its problem type. Returns (groups, draws) scores, or None if the column does not apply.
    compute: Callable[[Any], Array | None]
    is_main: bool = False  # whether printed summaries show it
    is_unitless: bool = False  # whether it is shown with a fixed number of decimals
    undefined_reason: str | None = None  # why it can be NaN, for the `undefined` column
    bounds: tuple[float, float] = (-np.inf, np.inf)  # an extrapolated score is clipped to these
    is_square_root: bool = False  # of a mean, so that its square is extrapolated


def _compute_r2(statistics: RegressionStatistics) -> Array:
    return 1 - divide_or_nan(statistics.mean_squared_error, statistics.observed_variance)


def _compute_slope(statistics: RegressionStatistics) -> Array:
    """Return the slope of the least-squares line of predicted on observed values."""
    return divide_or_nan(statistics.covariance, statistics.observed_variance)


def _compute_pearson_r2(statistics: RegressionStatistics) -> Array:
    return _compute_slope(statistics) * divide_or_nan(statistics.covariance, statistics.predicted_variance)


def _compute_rmse(statistics: RegressionStatistics) -> Array:
    return np.sqrt(statistics.mean_squared_error)


def _compute_rmse_percent(statistics: RegressionStatistics) -> Array:
    return divide_or_nan(100 * _compute_rmse(statistics), np.abs(statistics.observed_mean))


def _compute_concordance(statistics: RegressionStatistics) -> Array:
    """Return Lin's concordance correlation coefficient."""
    variance_sum = statistics.observed_variance + statistics.predicted_variance
    return divide_or_nan(2 * statistics.covariance, variance_sum + statistics.mean_error * statistics.mean_error)


def _compute_intercept(statistics: RegressionStatistics) -> Array:
    predicted_mean = statistics.observed_mean + statistics.mean_error
    return predicted_mean - _compute_slope(statistics) * statistics.observed_mean


def _compute_angle(statistics: RegressionStatistics) -> Array:
    """Return the angle between the 1:1 line and the fitted line, in degrees."""
    return 45 - np.degrees(np.arctan(_compute_slope(statistics)))


def _compute_adjusted_r2(statistics: RegressionStatistics) -> Array | None:
    predictor_counts = statistics.predictions.predictor_counts
    if predictor_counts is None:
        return None
    row_counts = statistics.predictions.group_sizes
    correction = divide_or_nan(row_counts - 1, row_counts - predictor_counts - 1)
    return 1 - (1 - _compute_r2(statistics)) * correction[:, None]


def _compute_accuracy(statistics: ClassificationStatistics) -> Array:
    return divide_or_nan(statistics.correct_counts.sum(axis=-1), statistics.total_count)


def _compute_balanced_accuracy(statistics: ClassificationStatistics) -> Array:
    return average_defined(divide_or_nan(statistics.correct_counts, statistics.observed_counts))


def _compute_kappa(statistics: ClassificationStatistics) -> Array:
    count_products = (statistics.observed_counts * statistics.predicted_counts).sum(axis=-1)
    chance_accuracy = divide_or_nan(count_products, statistics.total_count * statistics.total_count)
    return divide_or_nan(_compute_accuracy(statistics) - chance_accuracy, 1 - chance_accuracy)


def _compute_macro_f1(statistics: ClassificationStatistics) -> Array:
    class_scores = divide_or_nan(
        2 * statistics.correct_counts, statistics.observed_counts + statistics.predicted_counts
    )
    return average_defined(class_scores)


def _compute_brier(statistics: ClassificationStatistics) -> Array:
    return divide_or_nan(statistics.brier_sum, statistics.total_count)


# In the order of the columns. The `undefined` column gives the reason of the first metric that is NaN.
_METRIC_LIST = (
    Metric(
        "r2",
        "R²",
        REGRESSION,
        _compute_r2,
        is_main=True,
        is_unitless=True,
        undefined_reason="the observed values do not vary",
        bounds=_AT_MOST_ONE,
    ),
    Metric(
        "pearson_r2",
        "Pearson r²",
        REGRESSION,
        _compute_pearson_r2,
        is_main=True,
        is_unitless=True,
        undefined_reason="the predictions do not vary",
        bounds=_FRACTION,
    ),
    Metric("rmse", "RMSE", REGRESSION, _compute_rmse, is_main=True, is_square_root=True),
    Metric(
        "mae", "MAE", REGRESSION, lambda statistics: statistics.mean_absolute_error, is_main=True, bounds=_NON_NEGATIVE
    ),
    Metric("bias", "bias", REGRESSION, lambda statistics: statistics.mean_error, is_main=True),
    Metric(
        "rmse_percent",
        "RMSE, % of mean",
        REGRESSION,
        _compute_rmse_percent,
        undefined_reason="the observed mean is 0",
        is_square_root=True,
    ),
    Metric("concordance", "concordance", REGRESSION, _compute_concordance, is_unitless=True, bounds=_AT_MOST_ONE),
    Metric("slope", "slope", REGRESSION, _compute_slope, is_unitless=True),
    Metric("intercept", "intercept", REGRESSION, _compute_intercept),
    Metric("angle_deg", "angle from 1:1 (°)", REGRESSION, _compute_angle),
    Metric(
        "adjusted_r2",
        "adjusted R²",
        REGRESSION,
        _compute_adjusted_r2,
        is_unitless=True,
        undefined_reason="there are too few rows for the predictors",
    ),
    Metric("accuracy", "accuracy", CLASSIFICATION, _compute_accuracy, is_main=True, is_unitless=True, bounds=_FRACTION),
    Metric(
        "balanced_accuracy",
        "balanced accuracy",
        CLASSIFICATION,
        _compute_balanced_accuracy,
        is_main=True,
        is_unitless=True,
        bounds=_FRACTION,
    ),
    Metric(
        "kappa",
        "kappa",
        CLASSIFICATION,
        _compute_kappa,
        is_main=True,
        is_unitless=True,
        undefined_reason="there is only one class",
        bounds=_AT_MOST_ONE,
    ),
    Metric("f1", "F1", CLASSIFICATION, _compute_macro_f1, is_unitless=True, bounds=_FRACTION),
    Metric(
        "brier",
        "Brier score",
        CLASSIFICATION,
        _compute_brier,
        is_unitless=True,
        undefined_reason="the model gives no probabilities",
        bounds=_NON_NEGATIVE,
    ),
    Metric(
        "auc",
        "AUC",
        CLASSIFICATION,
        compute_auc,
        is_unitless=True,
        undefined_reason="only one class was observed",
        bounds=_FRACTION,
    ),
)
METRICS = {metric.name: metric for metric in _METRIC_LIST}
MAIN_METRICS = [name for name, metric in METRICS.items() if metric.is_main]
SECONDARY_METRICS = [name for name, metric in METRICS.items() if not metric.is_main]
