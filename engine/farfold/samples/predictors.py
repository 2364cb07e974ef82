"""Select the predictor columns of a table, and parse them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.api import types

from farfold.errors import InputError
from farfold.execution.gpu_table import GpuTable, Table
from farfold.io.tables.column_names import is_identifier_name, is_partition_name
from farfold.io.tables.column_parser import ColumnParser, check_label_spelling
from farfold.samples.leakage import Column
from farfold.samples.metadata_columns import (
    MIN_ROW_COUNT,
    is_numeric_date,
    is_text_date,
)
from farfold.samples.probe import MAX_PROBE_ROW_COUNT, Probe
from farfold_kernels.array_module import get_array_module
from farfold_kernels.arrays import MAX_CODE, Array

COORDINATE_COPY_REASON = "a copy of the coordinates"
DATE_REASON = "date"
PARTITION_REASON = "a division into folds"

_MAX_INFERRED_CATEGORIES = 64
_DATE_PROBE_VALUE_COUNT = 50
_MAX_REPORTED_ERROR_COUNT = 10
_TARGET_COPY_CORRELATION = 0.99


class PredictorSelection(NamedTuple):
    """The parsed predictors, and the candidate columns that were excluded."""

    table: Table
    exclusion_reasons: dict[str, str]  # by column name


def _has_unsupported_dtype(column: Any) -> bool:
    """Return whether `column` holds dates, times, complex numbers, geometries or bytes."""
    if column.dtype.kind in "mMc" or column.dtype.name == "geometry":
        return True
    return types.is_object_dtype(column.dtype) and types.infer_dtype(column) in ("bytes", "date", "datetime", "time")


def find_unparsed_exclusion(frame: Table, parser: ColumnParser, name: str) -> str | None:
    """Return the reason to exclude a column that need not be parsed to recognise it, or None."""
    column = frame[name]
    if _has_unsupported_dtype(column):
        return "not numbers or text"
    if is_identifier_name(name):
        return "identifier"
    if is_partition_name(name):
        return PARTITION_REASON
    if parser.is_text(name) or isinstance(column.dtype, pd.CategoricalDtype):
        probe_values = column.iloc[:: len(column) // MAX_PROBE_ROW_COUNT + 1].dropna().astype("str").str.strip()
        probe_values = probe_values[probe_values != ""]
        if is_text_date(probe_values.iloc[:: len(probe_values) // _DATE_PROBE_VALUE_COUNT + 1]):
            return DATE_REASON
    return None


def _parse_predictor(parser: ColumnParser, name: str, rows: Array, is_categorical: bool) -> Column:
    """Return the given `rows` of column `name`, as float64 or as a Categorical."""
    if not is_categorical and parser.is_numeric(name):
        numbers = parser.parse_device_numbers(name, hint="Alternatively, add the column to `categorical` or `drop`.")
        return numbers if len(rows) == len(numbers) else numbers[rows]
    labels = parser.parse_labels(name, case_conflict_hint=None)
    return labels if len(rows) == len(labels) else labels[rows].remove_unused_categories()


def _find_parsed_exclusion(name: str, column: Column, is_categorical: bool, probe: Probe) -> str | None:
    """Return the reason to exclude a parsed column from the default predictors, or None to include it."""
    is_missing = column.isna() if isinstance(column, pd.Categorical) else np.isnan(column)
    if is_missing.all():
        return "empty"
    if isinstance(column, pd.Categorical):
        category_count = len(column.categories)
        if category_count == 1 and not is_missing.any():
            return "constant"
        if is_categorical:
            return None
        if category_count > min(_MAX_INFERRED_CATEGORIES, max(len(column) // 2, 5)):
            return f"text with {category_count:,} different values"
        return "identifier" if probe.is_identifier(name, column) else None

    if (column == column[0]).all():
        return "constant"
    probe_values = probe.take(column)
    if is_numeric_date(name, probe_values[~np.isnan(probe_values)]):
        return DATE_REASON
    return "identifier" if probe.is_identifier(name, column) else None


def _check_categories(frame: Table, name: str, labels: pd.Categorical, is_categorical: bool) -> None:
    """Raise InputError if predictor `name` has too many categories, or inferred ones that differ only in spelling."""
    if len(labels.categories) > MAX_CODE:
        raise InputError(
            f"Predictor {name!r} has {len(labels.categories):,} categories, but the limit is {MAX_CODE:,}. "
            "Merge categories, or remove the predictor."
        )
    if not is_categorical and not isinstance(frame[name].dtype, pd.CategoricalDtype):
        check_label_spelling(name, labels, "add the column to `categorical`")


def _combine_errors(errors: list[InputError]) -> InputError:
    """Return one error for several columns, so that the user can correct all of them at once."""
    lines = [str(error) for error in errors[:_MAX_REPORTED_ERROR_COUNT]]
    if len(errors) > len(lines):
        lines.append(f"{len(errors) - len(lines):,} more columns are invalid.")
    return InputError("\n".join(lines))


def read_predictors(
    frame: Table,
    parser: ColumnParser,
    rows: Array,
    names: Sequence[str],
    categorical_names: Sequence[str],
    probe: Probe | None,
) -> PredictorSelection:
    """Parse the given `rows` of the columns `names` as predictors, on the same device as `frame`.

    Columns that are not measurements are excluded. If the user listed `names`, `probe` is None and none is excluded.
    """
    columns = {}
    exclusion_reasons = {}
    errors = []
    for name in names:
        is_categorical = name in categorical_names
        if probe and not is_categorical and (reason := find_unparsed_exclusion(frame, parser, name)):
            exclusion_reasons[name] = reason
            continue
        try:
            if _has_unsupported_dtype(frame[name]):
                raise InputError(
                    f"Predictor {name!r} has the unsupported type {frame[name].dtype}. "
                    "Convert it to numbers or text, or remove it."
                )
            column = _parse_predictor(parser, name, rows, is_categorical)
            if probe and (reason := _find_parsed_exclusion(name, column, is_categorical, probe)):
                exclusion_reasons[name] = reason
                continue
            if isinstance(column, pd.Categorical):
                _check_categories(frame, name, column, is_categorical)
            columns[name] = column
        except InputError as error:
            errors.append(error)
    if errors:
        raise _combine_errors(errors)
    for name in probe.find_coordinate_copies(columns) if probe else []:
        exclusion_reasons[name] = COORDINATE_COPY_REASON
        del columns[name]
    if isinstance(frame, GpuTable):
        return PredictorSelection(GpuTable.from_columns(columns, len(rows)), exclusion_reasons)
    return PredictorSelection(pd.DataFrame(columns, index=pd.RangeIndex(len(rows))), exclusion_reasons)


def _compute_correlation(predictor: Array, target: Array) -> float:
    """Compute Pearson's correlation over the rows in which `predictor` is not NaN."""
    is_missing = np.isnan(predictor)
    if is_missing.any():
        predictor = predictor[~is_missing]
        target = target[~is_missing]
    if not len(predictor):
        return np.nan
    predictor = predictor - predictor.mean()
    target = target - target.mean()
    return float((predictor * target).sum() / np.sqrt((predictor * predictor).sum()) / np.sqrt((target * target).sum()))


def find_target_copies(target: Array, predictors: Table) -> list[str]:
    """Return the names of the numeric predictors that are almost a linear function of `target`."""
    numeric_columns = {
        name: getattr(column, "values", column) for name, column in predictors.items() if column.dtype.kind == "f"
    }
    if len(target) < MIN_ROW_COUNT or not numeric_columns:
        return []
    xp = get_array_module(next(iter(numeric_columns.values())))
    target = xp.asarray(target)
    with np.errstate(all="ignore"):
        correlations = {name: _compute_correlation(column, target) for name, column in numeric_columns.items()}
    return [name for name, correlation in correlations.items() if abs(correlation) > _TARGET_COPY_CORRELATION]
