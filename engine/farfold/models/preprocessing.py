"""Add the preprocessing that an estimator needs for the samples' categories, missing values and column names."""

from typing import Any, Self

import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from farfold.execution.gpu_table import GpuTable, Table
from farfold.models.boosters import build_escape_table, insert_booster_inputs
from farfold.models.capabilities import find_unsupported_categories, supports_missing_values
from farfold.models.forest import has_shared_paths
from farfold.models.subsets import reindex_column_selections

INDICATOR_SEPARATOR = "="


def _format_indicator_name(column: str, label: Any) -> str:
    return f"{column}{INDICATOR_SEPARATOR}{label!r}"


class Preprocessor(BaseEstimator):
    """Fill `imputed_columns` with their training medians, and replace `encoded_columns` with 0/1 columns.

    The 0/1 columns come last and the others keep their order, because a model may refer to columns by index.
    """

    def __init__(self, imputed_columns: list[str], encoded_columns: list[str]) -> None:
        self.imputed_columns = imputed_columns
        self.encoded_columns = encoded_columns

    def fit(self, X: pd.DataFrame, y: Any = None) -> Self:
        self.retained_columns_ = X.columns.drop(self.encoded_columns)
        self.medians_ = X[self.imputed_columns].dropna(axis=1, how="all").median()
        self.medians_ = self.medians_.reindex(self.imputed_columns, fill_value=0)
        if self.encoded_columns:
            self.encoder_ = OneHotEncoder(
                handle_unknown="ignore", sparse_output=False, feature_name_combiner=_format_indicator_name
            )
            self.encoder_.set_output(transform="pandas").fit(X[self.encoded_columns])
        return self

    def transform(self, X: pd.DataFrame) -> pd.DataFrame:
        retained = X[self.retained_columns_].fillna(self.medians_)
        if not self.encoded_columns:
            return retained
        return pd.concat([retained, self.encoder_.transform(X[self.encoded_columns])], axis=1)


def wrap_with_preprocessing(name: str, model: Any, predictors: Table) -> tuple[Any, list[str]]:
    """Return `model` behind the steps that it needs for `predictors`, and a note on each step that changes the data.

    The steps are fitted with the model, on training rows only. `model` itself is not modified.
    """
    if has_shared_paths(model):
        return model, []
    names = list(predictors.columns)
    host_columns = predictors.host_columns if isinstance(predictors, GpuTable) else predictors
    category_dtypes = dict(host_columns.select_dtypes("category").dtypes)
    steps: list[Any] = []
    notes = []

    imputed_columns = []
    if not supports_missing_values(model):
        numeric_columns = [column for column in names if column not in category_dtypes]
        imputed_columns = [column for column in numeric_columns if (predictors[column] != predictors[column]).any()]
    if imputed_columns:
        notes.append(f"{name} takes no missing values, so it got each training set's medians in their place.")

    encoded_columns = find_unsupported_categories(model, names, category_dtypes)
    if encoded_columns:
        notes.append(f"{name} takes no categories, so it got a 0/1 column for each.")
        retained_columns = [column for column in names if column not in encoded_columns]
        model = reindex_column_selections(model, names, retained_columns)
    if imputed_columns or encoded_columns:
        steps.append(Preprocessor(imputed_columns, encoded_columns))

    escape_table = build_escape_table(model)
    has_rejected_names = any(column.translate(escape_table) != column for column in names)
    if escape_table and (category_dtypes or has_rejected_names):
        model, booster_steps = insert_booster_inputs(model)
        steps += booster_steps
    return make_pipeline(*steps, model) if steps else model, notes
