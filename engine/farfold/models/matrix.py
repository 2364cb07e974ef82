"""Validate an estimator's inputs, and convert a table of predictors to a float64 matrix."""

from collections.abc import Iterable
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types
from sklearn.utils.validation import validate_data

from farfold.errors import InputError
from farfold.execution.gpu_table import GpuTable, Table, is_cudf
from farfold_kernels.array_module import get_array_module, is_on_gpu, to_host
from farfold_kernels.arrays import MAX_CODE, Array

Categories = dict[int, list[Any]]  # the sorted labels of each categorical column, by column index


class PredictorMatrix(NamedTuple):
    """Predictors with each category replaced by its code."""

    values: Array  # float64 (rows, predictors)
    categorical_mask: Array  # bool (predictors,)


def find_categories(table: Any) -> Categories:
    """Return the sorted labels of each column that holds categories or text. An array has no such columns."""
    if not isinstance(table, Table):
        return {}
    categories = {}
    for index, (name, column) in enumerate(table.items()):
        if is_on_gpu(column):
            continue
        if isinstance(column.dtype, pd.CategoricalDtype) or types.infer_dtype(column) == "string":
            labels = pd.Categorical(column.drop_duplicates().astype(object)).categories.tolist()
            if len(labels) > MAX_CODE:
                raise InputError(
                    f"Predictor {name!r} has {len(labels):,} categories, and the limit is {MAX_CODE:,}. "
                    "Merge some categories, or remove the predictor."
                )
            categories[index] = labels
    return categories


def _get_label_type(label: Any) -> str:
    if isinstance(label, str):
        return "text"
    return "numeric" if isinstance(label, Real | np.bool_) else type(label).__name__


def _check_label_types(name: Any, unseen_labels: Iterable[Any], fitted_labels: list[Any]) -> None:
    """Reject an unseen label whose type no fitted label has, such as 1 for "1": none of its type could match."""
    fitted_types = set(map(_get_label_type, fitted_labels))
    for label in unseen_labels:
        if fitted_types and _get_label_type(label) not in fitted_types:
            raise InputError(
                f"Predictor {name!r} had {' and '.join(sorted(fitted_types))} categories in fit, such as "
                f"{fitted_labels[0]!r}, but now has the {_get_label_type(label)} value {label!r}. "
                "Convert the column to the dtype that it had in fit."
            )


def fill_masked(X: Any) -> Any:
    """Return `X` with NaN for each masked value if it is a masked array, whose mask scikit-learn would discard."""
    if not isinstance(X, np.ma.MaskedArray):
        return X
    return np.ma.filled(X.astype(float if X.dtype.kind in "biuf" else object), np.nan)


def _encode_labels(name: Any, column: pd.Series, fitted_labels: list[Any]) -> Array:
    """Return the float64 code of each label in `column`: from 1 if fitted, -1 if unseen, and NaN if missing."""
    label_indices, distinct_labels = pd.factorize(column)
    fitted_indices = pd.Index(fitted_labels, dtype=object).get_indexer(distinct_labels.astype(object))
    is_unseen = fitted_indices < 0
    if is_unseen.any():
        _check_label_types(name, distinct_labels[is_unseen], fitted_labels)
    # `factorize` gives a missing label the index -1, which selects the final NaN.
    codes = np.r_[np.where(is_unseen, -1, fitted_indices + 1), np.nan]
    return codes[label_indices]


def encode_categories(X: Any, categories: Categories) -> Any:
    """Return `X` with each label replaced by its code from 1, by -1 if unseen, or by NaN if missing or masked."""
    X = fill_masked(X)
    if not categories:
        return X
    frame = pd.DataFrame(X).copy(deep=False)
    for index, labels in categories.items():
        if index < frame.shape[1]:  # scikit-learn reports a wrong column count afterwards
            frame.isetitem(index, _encode_labels(frame.columns[index], frame.iloc[:, index], labels))
    return frame if isinstance(X, pd.DataFrame) else frame.to_numpy(float)


def build_categorical_mask(categories: Categories, column_count: int) -> Array:
    """Return a boolean array that is true for each categorical column."""
    return np.isin(np.arange(column_count), list(categories))


def _build_gpu_matrix(table: GpuTable, categories: Categories) -> Array:
    """Stack the columns into a CuPy matrix. Labels are encoded on the host, and numeric columns stay on the GPU."""
    import cupy

    columns = []
    for index, (name, column) in enumerate(table.items()):
        if index in categories or not is_on_gpu(column):
            column_categories = {0: categories[index]} if index in categories else {}
            frame = encode_categories(pd.DataFrame({name: to_host(column)}), column_categories)
            column = cupy.asarray(frame.iloc[:, 0].to_numpy(float))
        columns.append(column)
    return cupy.column_stack(columns)


def to_predictor_matrix(table: Table) -> PredictorMatrix:
    """Convert a table that is already validated to a matrix on the same device."""
    categories = find_categories(table)
    if isinstance(table, GpuTable):
        values = _build_gpu_matrix(table, categories)
    else:
        values = encode_categories(table, categories).to_numpy(float)
    return PredictorMatrix(values, build_categorical_mask(categories, table.shape[1]))


def convert_cudf_frame(X: Any) -> Any:
    """Return a cuDF DataFrame as a `GpuTable`, and any other input unchanged."""
    return GpuTable.from_cudf(X) if is_cudf(X) else X


def to_host_column(column: Any, name: str = "y") -> Any:
    """Return the argument `name`, which allows no missing values, in host memory."""
    if isinstance(column, np.ma.MaskedArray) and np.ma.is_masked(column):
        raise InputError(
            f"`{name}` has {np.ma.count_masked(column):,} masked values, and cannot have missing values. "
            "Remove those rows."
        )
    return column.to_pandas() if type(column).__module__.startswith("cudf.") else to_host(column)


def _validate_gpu_matrix(estimator: Any, X: Any, categories: Categories, *, reset: bool) -> Array:
    """Validate a `GpuTable` or a CuPy array, and return it as a float64 CuPy matrix."""
    if len(X.shape) != 2 or 0 in X.shape:
        raise InputError(f"X must have a row for each sample and a column for each predictor, not shape {X.shape}.")
    # scikit-learn records or checks the column names and count on one row of zeros, so that X is not transferred.
    names = X.columns if isinstance(X, GpuTable) else None
    validate_data(estimator, pd.DataFrame(np.zeros((1, X.shape[1])), columns=names), reset=reset)
    values = _build_gpu_matrix(X, categories) if isinstance(X, GpuTable) else X.astype(np.float64, copy=False)
    if get_array_module(values).isinf(values).any():
        raise InputError("X contains infinity. If it represents a missing value, replace it with NaN.")
    return values


def validate_matrix(estimator: Any, X: Any, categories: Categories, *, reset: bool) -> Array:
    """Apply scikit-learn's input checks to `X`, and return it as a float64 matrix with its categories encoded.

    Input on the GPU stays there, unless it is an array with categories. `reset` is true in `fit`, which records the
    column names and count on `estimator`.
    """
    X = convert_cudf_frame(X)
    if categories and is_on_gpu(X):  # labels are encoded on the host
        X = to_host(X)
    if isinstance(X, GpuTable) or is_on_gpu(X):
        return _validate_gpu_matrix(estimator, X, categories, reset=reset)
    X = encode_categories(X, categories)
    return validate_data(estimator, X, reset=reset, dtype=np.float64, order="C", ensure_all_finite="allow-nan")
