"""The weights of the predictors in the dissimilarity index."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from farfold.errors import InputError
from farfold.io.tables.column_names import find_column
from farfold.models.fitted import FittedModel
from farfold.random_streams import APPLICABILITY_WEIGHT_ROWS, create_generator
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

_MAX_PERMUTED_ROWS = 2000
_PERMUTATION_COUNT = 3


def validate_weights(weights: Any, predictor_names: list[str]) -> pd.Series:
    """Convert "equal", a list, a dict or a Series to a weight for each predictor. An omitted predictor gets 0."""
    if isinstance(weights, str) and weights == "equal":
        return pd.Series(1.0, predictor_names)
    if isinstance(weights, Mapping | pd.Series):
        weights_by_name = {find_column(name, predictor_names, "weights"): weight for name, weight in weights.items()}
        weights = [weights_by_name.get(name, 0) for name in predictor_names]
    values = pd.to_numeric(np.ravel(weights), errors="coerce").astype(float)
    is_valid = np.isfinite(values) & (values >= 0)
    if len(values) != len(predictor_names) or not is_valid.all() or not values.any():
        raise InputError(
            f"`weights` must be 'equal', or a number of 0 or more for each of the {len(predictor_names):,} predictors. "
            "At least one weight must be greater than 0."
        )
    return pd.Series(values, predictor_names)


def _compute_permutation_importance(model: FittedModel, samples: Samples, seed: int) -> Array:
    """Return the mean decrease in score on a subset of the training rows when each predictor is permuted."""
    from sklearn.inspection import permutation_importance

    predictors, target = samples.to_xy()
    rows = create_generator(seed, APPLICABILITY_WEIGHT_ROWS).permutation(len(samples))[:_MAX_PERMUTED_ROWS]
    result = permutation_importance(
        model.estimator,
        predictors.iloc[rows],
        target.iloc[rows],
        scoring="neg_mean_squared_error" if samples.problem.is_regression else "accuracy",
        n_repeats=_PERMUTATION_COUNT,
        random_state=seed,
    )
    return result.importances_mean


def compute_model_weights(model: FittedModel, samples: Samples, seed: int) -> pd.Series:
    """Return the impurity importances of `model` or, if it has none, its permutation importances.

    Negative importances become 0. If none is positive, all weights are 1.
    """
    importances = model.compute_impurity_importance(samples.predictors)
    if np.isnan(importances).any():
        importances = _compute_permutation_importance(model, samples, seed)
    weights = np.maximum(importances, 0) if np.max(importances) > 0 else 1.0
    return pd.Series(weights, samples.predictors)
