"""Parse the target of a table, which determines the problem type, and the weights of its rows."""

import numpy as np
import pandas as pd

from farfold.errors import InputError, format_names
from farfold.io.class_codes import NumberKind, infer_number_kind
from farfold.io.tables.column_parser import ColumnParser
from farfold_kernels.arrays import Array


def parse_target(parser: ColumnParser, name: str, task: str | None) -> Array | pd.Categorical:
    """Parse column `name` as float64 for regression or as a Categorical for classification. None infers `task`."""
    if task not in (None, "regression", "classification"):
        raise InputError(f"`task` must be 'regression' or 'classification', not {task!r}.")
    if task == "regression" or (task is None and parser.is_numeric(name)):
        numbers = parser.parse_numbers(name, hint="If the target contains classes, set `task` to 'classification'.")
        kind = NumberKind.QUANTITY if task else infer_number_kind(name, numbers)
        if kind is NumberKind.QUANTITY:
            return numbers
        if kind is NumberKind.AMBIGUOUS:
            values = [f"{value:.0f}" for value in np.unique(numbers[~np.isnan(numbers)])]
            raise InputError(
                f"The target {name!r} has only the whole numbers {format_names(values)}, which could be class codes or "
                "a quantity. Set `task` to 'classification' or 'regression'."
            )
        return parser.parse_labels(name, case_conflict_hint=None)
    labels = parser.parse_labels(name, None if task else "set `task` to 'classification'")
    if task is None and len(labels.categories) > max(len(labels) // 2, 10):
        raise InputError(
            f"The target {name!r} is text with {len(labels.categories):,} different values in {len(labels):,} rows, "
            f"such as {format_names(labels.categories[:2])}. Check `target`, or set `task` to 'classification'."
        )
    return labels


def parse_weights(parser: ColumnParser, name: str, rows: Array) -> Array:
    """Return the given `rows` of column `name`. Raise InputError if a weight is missing or negative, or all are 0."""
    weights = parser.parse_numbers(name)[rows]
    invalid_indices = np.flatnonzero(~(weights >= 0))
    if len(invalid_indices):
        raise InputError(
            f"The weight {name!r} is missing or negative in data row {rows[invalid_indices[0]] + 1} "
            f"({len(invalid_indices):,} in this column). Give each sample a weight of 0 or more."
        )
    if not weights.any():
        raise InputError(f"Every value of the weight {name!r} is 0. Give some samples a positive weight.")
    return weights
