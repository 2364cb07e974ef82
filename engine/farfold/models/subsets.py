"""Adjust the parameters of a model that refer to its predictors, so that it can be fitted on a subset of them."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
from sklearn.base import clone

from farfold.io.tables.column_names import find_column
from farfold.models.capabilities import (
    has_base_class,
    has_categorical_selection,
    list_estimators,
    list_search_grids,
    resolve_columns,
)
from farfold.models.strata import Stratification

# These reject an integer `max_features` above the column count. scikit-learn's trees and forests accept one.
_BOUNDED_MAX_FEATURES_CLASSES = {"Forest", "CumlForest", "BaseBagging"}
_ONE_TO_ONE_CLASSES = {"OneToOneFeatureMixin", "Pipeline", "SimpleImputer"}


def _restrict_columns(selection: Any, names: list[str], subset: list[str], indexes_predictors: bool) -> Any:
    """Return `selection` without the predictors outside `subset`.

    Indices or a mask become indices into `subset` if `indexes_predictors`, and are otherwise returned unchanged.
    """
    if np.ndim(selection) != 1:  # a callable, a slice or a scalar
        return selection
    if all(isinstance(column, str) for column in selection):
        return [column for column in selection if column in subset or column not in names]
    if not indexes_predictors:
        return selection
    return [subset.index(column) for column in resolve_columns(selection, names) if column in subset]


def _is_one_to_one(step: Any) -> bool:
    """Return whether a ColumnTransformer's `step` gives one output column for each input column."""
    return all(
        has_base_class(estimator, _ONE_TO_ONE_CLASSES) and not getattr(estimator, "add_indicator", False)
        for estimator in list_estimators(step)
    )


def _trace_output_columns(transformer: Any, names: list[str]) -> list[str] | None:
    """Return the predictor behind each output column of a ColumnTransformer, or None if that depends on the data."""
    selected_columns = []
    output_columns = []
    for _, step, selection in transformer.transformers:
        if np.ndim(selection) != 1 or not _is_one_to_one(step):
            return None
        columns = resolve_columns(selection, names)
        selected_columns += columns
        if step != "drop":
            output_columns += columns
    if transformer.remainder == "drop":
        return output_columns
    remaining_columns = [name for name in names if name not in selected_columns]
    return output_columns + remaining_columns if _is_one_to_one(transformer.remainder) else None


def _trace_model_columns(column_transformers: list[Any], names: list[str]) -> list[str] | None:
    """Return the predictor behind each column that `categorical_features` indexes, or None if that is unknown."""
    if not column_transformers:
        return names
    return _trace_output_columns(column_transformers[0], names) if len(column_transformers) == 1 else None


def reindex_column_selections(model: Any, names: list[str], subset: list[str]) -> Any:
    """Return a clone of `model` whose column selections refer to the columns `subset` in place of `names`."""
    model = clone(model)
    estimators = list_estimators(model)
    # After the first ColumnTransformer, indices refer to its output and not to the predictors.
    column_transformers = [estimator for estimator in estimators if has_base_class(estimator, {"ColumnTransformer"})]
    old_columns = _trace_model_columns(column_transformers, names)
    for index, transformer in enumerate(column_transformers):
        transformer.transformers = [
            (step_name, step, _restrict_columns(selection, names, subset, indexes_predictors=index == 0))
            for step_name, step, selection in transformer.transformers
        ]
    new_columns = _trace_model_columns(column_transformers, subset)
    for estimator in filter(has_categorical_selection, estimators):
        selection = estimator.categorical_features
        if old_columns is None or new_columns is None:
            estimator.categorical_features = _restrict_columns(selection, names, subset, indexes_predictors=False)
        else:
            estimator.categorical_features = _restrict_columns(
                selection, old_columns, new_columns, indexes_predictors=True
            )
    return model


def _cap_count(max_features: Any, column_count: int) -> Any:
    return min(int(max_features), column_count) if isinstance(max_features, Integral) else max_features


def _cap_max_features(model: Any, column_count: int) -> None:
    """Lower each integer `max_features` of `model`, and of its search grids, to at most `column_count`."""
    estimators = list_estimators(model)
    bounded = [estimator for estimator in estimators if has_base_class(estimator, _BOUNDED_MAX_FEATURES_CLASSES)]
    if not bounded:
        return
    for estimator in bounded:
        estimator.max_features = _cap_count(estimator.max_features, column_count)
    for estimator in estimators:
        for grid in list_search_grids(estimator):
            for key, candidates in grid.items():
                if key.split("__")[-1] == "max_features" and np.iterable(candidates):
                    grid[key] = [_cap_count(candidate, column_count) for candidate in candidates]


def _restrict_bins(bins: Mapping[Any, Any], names: list[str], subset: list[str]) -> dict[str, Any]:
    """Return the `bins` of a `Stratification`, by predictor name, without the predictors outside `subset`."""
    named_bins = {
        names[int(key)] if key in range(len(names)) else find_column(key, names, "bins"): value
        for key, value in bins.items()
    }
    return {name: value for name, value in named_bins.items() if name in subset}


def restrict_model(model: Any, names: list[str], subset: list[str]) -> Any:
    """Return a clone of `model`, which is configured for the predictors `names`, for the predictors `subset`."""
    model = reindex_column_selections(model, names, subset)
    _cap_max_features(model, len(subset))
    for estimator in list_estimators(model):
        if isinstance(estimator, Stratification) and isinstance(estimator.bins, Mapping):
            estimator.bins = _restrict_bins(estimator.bins, names, subset)
    return model
