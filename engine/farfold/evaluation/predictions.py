"""The table of held-out predictions that every validation scheme returns."""

from typing import Any

import numpy as np
import pandas as pd

from farfold.models.prediction import Prediction
from farfold.samples.problem import CLASSIFICATION, REGRESSION, ProblemType
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

PROBABILITY_PREFIX = "probability_"  # followed by the class label, in the name of a column


def get_problem_type(predictions: pd.DataFrame) -> ProblemType:
    """Return the problem type of a predictions table. Only classification has probability columns."""
    has_probabilities = any(name.startswith(PROBABILITY_PREFIX) for name in predictions.columns)
    return CLASSIFICATION if has_probabilities else REGRESSION


def compute_losses(predictions: pd.DataFrame) -> Array:
    """Return each row's squared error, or for classification 1 if its class is wrong and 0 otherwise."""
    observed = predictions["observed"].to_numpy()
    return get_problem_type(predictions).compute_losses(observed, predictions["predicted"].to_numpy())


def get_sample_indices(samples: Samples, table_rows: Any) -> Array:
    """Convert row numbers of the user's table to indices into `samples`."""
    return pd.Index(samples.rows).get_indexer(table_rows)


def build_predictions_table(
    samples: Samples, model_name: str, queries: Array, prediction: Prediction, job_columns: Any
) -> pd.DataFrame:
    """Return the predictions table of one model, sorted by sample.

    `queries` holds the sample index of each prediction, and `job_columns` maps further column names to one value for
    each. A classifier without probabilities gets NaN in the probability columns.
    """
    classes = samples.classes
    columns = {
        "row": samples.rows[queries],
        "model": model_name,
        "observed": samples.observed[queries],
        "predicted": prediction.values if classes is None else classes[prediction.values.astype(int)],
        **job_columns,
    }
    if prediction.stds is not None:
        columns["predicted_std"] = prediction.stds
    if classes is not None:
        probabilities = prediction.probabilities
        for class_index, label in enumerate(classes):
            name = f"{PROBABILITY_PREFIX}{label}"
            columns[name] = np.nan if probabilities is None else probabilities[:, class_index]
    return pd.DataFrame(columns).iloc[np.argsort(queries, kind="stable")]
