"""Impurity importance: each predictor's fraction of the gain of a fitted tree model."""

import copy
from contextlib import suppress
from typing import Any

import numpy as np
from sklearn.dummy import DummyClassifier
from sklearn.pipeline import Pipeline

from farfold.models.boosters import build_escape_table, list_boosters
from farfold.models.capabilities import is_from_library
from farfold.models.forest import Forest
from farfold.models.preprocessing import INDICATOR_SEPARATOR
from farfold_kernels.arrays import Array


def _find_final_estimator(model: Any, columns: list[str]) -> tuple[Any, list[str]]:
    """Return the fitted estimator that predicts for `model`, and its input columns, which are empty if unknown."""
    columns = list(getattr(model, "feature_names_in_", columns))
    if isinstance(model, Pipeline):
        if len(model) == 1:
            return _find_final_estimator(model[-1], columns)
        output_columns = []
        with suppress(AttributeError, ValueError):  # a step cannot name its output
            output_columns = list(model[:-1].get_feature_names_out(columns))
        return _find_final_estimator(model[-1], output_columns)
    for attribute in ("best_estimator_", "regressor_", "classifier_"):
        if hasattr(model, attribute):
            return _find_final_estimator(getattr(model, attribute), columns)
    return model, columns


def _get_gains(estimator: Any) -> Array | None:
    """Return the total gain of each input column, at any scale, or None if `estimator` does not record it."""
    if is_from_library(estimator, "lightgbm"):  # its default importance is the split count
        return estimator.booster_.feature_importance("gain")
    if is_from_library(estimator, "xgboost") and estimator.booster != "gblinear":  # its default is the mean gain
        estimator = copy.copy(estimator)
        estimator.importance_type = "total_gain"
        return estimator.feature_importances_
    if list_boosters(estimator):  # a meta-estimator would aggregate those defaults
        return None
    return getattr(estimator, "feature_importances_", None)


def _find_predictor(column: str, names: list[str]) -> str | None:
    """Return the predictor in `names` that has `column` as one of its 0/1 columns, or None."""
    matches = [name for name in names if column.startswith(name + INDICATOR_SEPARATOR)]
    return max(matches, key=len, default=None)


def compute_impurity_importance(model: Any, names: list[str]) -> Array:
    """Return the fraction of the gain of `model` for each predictor in `names`, including that of its 0/1 columns.

    The fractions sum to 1, or are all 0 if the model has no split. They are all NaN if the model records no gain,
    or if its columns cannot be traced to the predictors.
    """
    estimator, columns = _find_final_estimator(model, names)
    if isinstance(estimator, DummyClassifier):  # it replaces any model on a training set with one class
        return np.zeros(len(names))
    gains = _get_gains(estimator)
    if gains is None or len(gains) != len(columns):
        return np.full(len(names), np.nan)

    escape_table = build_escape_table(model)
    index_by_name = {name.translate(escape_table): index for index, name in enumerate(names)}
    totals = np.zeros(len(names))
    for column, gain in zip(columns, gains, strict=True):
        column = str(column).translate(escape_table)
        predictor = column if column in index_by_name else _find_predictor(column, list(index_by_name))
        if predictor is None:
            return np.full(len(names), np.nan)
        totals[index_by_name[predictor]] += gain
    if isinstance(estimator, Forest):  # already normalized, and dividing again would change the last bits
        return totals
    return totals / (totals.sum() or 1)
