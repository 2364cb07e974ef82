"""Find the rows of a table that summarise other rows, such as a total, a subtotal or a mean."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd
from pandas.api import types

from farfold.execution.gpu_table import Table
from farfold.io.tables.column_parser import ColumnParser, to_arrow
from farfold_kernels.arrays import Array

_LABEL_PATTERN = (
    r"^\s*(?:.*\b(?:sub-?)?totale?s?\b.*|sum|summe|suma|soma|somme|gesamt|overall|count|mean|average|avg|median"
    r"|min|minimum|max|maximum|sd|std|stdev|std\.? ?dev|standard deviation)[\s:.]*$"
)
_LABEL_COLUMN_COUNT = 3  # the label of a subtotal is in one of the first columns
_MAX_FOOTER_ROW_COUNT = 10
_MIN_SUMMARIZED_ROW_COUNT = 5  # for a row without a label
_RELATIVE_TOLERANCE = 2e-4


def _get_footer_start(frame: Table) -> int:
    return len(frame) - min(_MAX_FOOTER_ROW_COUNT, len(frame) // 3)


def _match_labels(text: pd.Series) -> Array:
    """Return a mask of the labels in `text`. pandas would use Python's regular expressions, which are far slower."""
    import pyarrow.compute

    matches = pyarrow.compute.match_substring_regex(to_arrow(text), _LABEL_PATTERN, ignore_case=True)
    return np.asarray(matches.fill_null(False))


def _find_labeled_rows(frame: Table) -> Array:
    """Return the indices of the rows with a label such as "Total" in a first column, or anywhere in the footer."""
    is_labeled = np.zeros(len(frame), bool)
    for index, (_, column) in enumerate(frame.items()):
        if not types.is_string_dtype(column.dtype) or types.infer_dtype(column) == "bytes":
            continue
        start = 0 if index < _LABEL_COLUMN_COUNT else _get_footer_start(frame)
        is_match = _match_labels(column[start:])
        # A label in the footer that also occurs above it is a category.
        if is_match.any() and not column[:start].isin(column[start:][is_match]).any():
            is_labeled[start:] |= is_match
    return np.flatnonzero(is_labeled)


def _is_summary(value: float, other_values: Array) -> bool:
    """Return whether `value` is the sum or the mean of `other_values`, possibly rounded for display."""
    other_values = other_values[np.isfinite(other_values)]
    if not len(other_values):
        return False
    statistics = np.array([other_values.sum(), other_values.mean()])
    is_close = np.isclose(value, statistics, rtol=_RELATIVE_TOLERANCE, atol=0)
    return bool(is_close.any() or any(value in statistics.round(decimals) for decimals in (1, 2, 3)))


def find_summary_rows(frame: Table, parser: ColumnParser, target: str, coordinate_names: Sequence[str]) -> list[int]:
    """Return the indices of the summary rows of `frame`.

    A label such as "total" can also be an ordinary category. Labels therefore count only if each is in the footer of
    the table, or in a row whose target is the sum or the mean of the rows since the previous label. Without labels,
    the last row is a summary if its target and both of its coordinates are.
    """
    labeled_rows = _find_labeled_rows(frame).tolist()
    target_values = parser.get_unchecked_numbers(target)
    if labeled_rows:
        footer_start = _get_footer_start(frame)
        are_summaries = all(
            row >= footer_start or _is_summary(target_values[row], target_values[previous_row + 1 : row])
            for previous_row, row in pairwise([-1, *labeled_rows])
        )
        return labeled_rows if are_summaries else []
    if not coordinate_names or len(frame) <= _MIN_SUMMARIZED_ROW_COUNT:
        return []
    columns = [target_values, *map(parser.get_unchecked_numbers, coordinate_names)]
    is_summary = all(_is_summary(column[-1], column[:-1]) and column[-1] not in column[:-1] for column in columns)
    return [len(frame) - 1] if is_summary else []
