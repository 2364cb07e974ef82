"""Parse table columns as numbers or categorical labels, and detect missing values."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from pandas.api import types

from farfold.errors import InputError
from farfold.execution.gpu_table import Table
from farfold.io.nodata import (
    DEFAULT_NODATA,
    MAX_FLOAT32_NODATA,
    Values,
    find_suspected_codes,
    format_code,
    is_nodata_code,
    select_numeric_values,
    split_values,
)
from farfold_kernels.array_module import get_array_module, is_on_gpu, to_host
from farfold_kernels.arrays import Array

_NA_STRINGS = ["", "NA", "na", "N/A", "n/a", "#N/A", "NaN", "nan", "NAN", "NULL", "null", "<NA>"]
_STRING_DTYPE = pd.StringDtype(na_value=np.nan)
_NO_UNPARSED_VALUES = pd.Series(dtype=_STRING_DTYPE)
_PROBE_ROW_COUNT = 100
_NUMBER_TEMPLATE = r"[-+]?(?:\d+{0}?\d*|{0}\d+)(?:[eE][-+]?\d+)?"  # {0} is the decimal separator
_GROUPED_NUMBER_PATTERN = r"[-+]?[1-9]\d{0,2}(?:[ ,.'’]\d{3})+(?:[.,]\d+)?"  # noqa: RUF001
_NUMBER_LIKE_PATTERN = rf"[<>~]? ?(?:{_NUMBER_TEMPLATE.format('[.,]')}|{_GROUPED_NUMBER_PATTERN}) ?%?"
_AMBIGUOUS_NUMBER_PATTERN = r"[-+]?[1-9]\d{0,2}[.,]\d{3}"  # "1,234" is either 1234 or 1.234


class _ParsedColumn(NamedTuple):
    """The result of parsing a column as numbers, before nodata values are masked."""

    numbers: Array  # float64, NaN where the value is missing or is not a number
    unparsed_values: pd.Series  # the strings that are neither numbers nor missing, indexed by row


def _is_in(numbers: Array, values: ArrayLike) -> Array:
    """Return the mask of `numbers` that occur in `values`, on the same device as `numbers`."""
    xp = get_array_module(numbers)
    return xp.isin(numbers, xp.asarray(np.asarray(values, float)))


def to_arrow(text: pd.Series) -> Any:
    """Return `text` as an Arrow ChunkedArray of strings."""
    import pyarrow as pa

    return pa.chunked_array(pa.array(text.array.astype(_STRING_DTYPE, copy=False)))


def contains_any_byte(text: pd.Series, characters: bytes) -> bool:
    """Return whether the Arrow data buffers of `text` contain any byte of `characters`.

    This is much faster than searching each string. False is exact, but True can be a false positive, because a
    buffer can extend beyond a sliced column.
    """
    buffers = (chunk.buffers()[2] for chunk in to_arrow(text).chunks)
    return any(character in data for data in map(bytes, filter(None, buffers)) for character in characters)


def _try_parse_floats(text: pd.Series) -> Array | None:
    """Cast `text` to float64 with Arrow. Return None if any non-missing value cannot be cast."""
    import pyarrow as pa

    strings = to_arrow(text)
    with suppress(pa.ArrowInvalid):
        # A failing cast still processes every value, so a short prefix is tried first.
        strings[:_PROBE_ROW_COUNT].cast(pa.float64())
        return strings.cast(pa.float64()).to_numpy()
    return None


def _normalize_unicode(text: pd.Series) -> pd.Series:
    return text if text.dropna().str.isascii().all() else text.str.normalize("NFKC")


def _count_unambiguous_decimals(text: pd.Series, separator: str) -> int:
    """Count the numbers in `text` in which `separator` can only be the decimal separator."""
    candidates = text[text.str.contains(separator, regex=False)]
    is_number = candidates.str.fullmatch(_NUMBER_TEMPLATE.format(f"[{separator}]"))
    return int((is_number & ~candidates.str.fullmatch(_AMBIGUOUS_NUMBER_PATTERN)).sum())


def check_label_spelling(name: str, labels: pd.Categorical, hint: str) -> None:
    """Raise InputError if two text `labels` of column `name` differ only in letter case or trailing points."""
    normalized_labels = labels.categories.astype("str").str.casefold().str.rstrip(".")
    if normalized_labels.has_duplicates:
        duplicate = normalized_labels[normalized_labels.duplicated()][0]
        label, other_label = labels.categories[normalized_labels == duplicate][:2]
        raise InputError(
            f"Column {name!r} has both {label!r} and {other_label!r}. If they are the same category, "
            f"use one spelling. Otherwise {hint}."
        )


class ColumnParser:
    """A parser for the columns of one table. `na_values`, `real_values` and `decimal` are as in `Samples`.

    Attributes
    ----------
    names : list of str
        The column names.
    nodata_counts : Counter
        The number of nodata values that were replaced with NaN, for each column parsed so far.
    """

    def __init__(self, frame: Table, na_values: Values, real_values: Values, decimal: str | None) -> None:
        if decimal not in (None, ".", ","):
            raise InputError(f"`decimal` must be '.' or ',', not {decimal!r}.")
        self.nodata_counts: Counter[str] = Counter()
        self.names = list(frame.columns)
        self._frame = frame
        self._decimal = decimal
        self._na_values = split_values(na_values)
        self._na_strings = _NA_STRINGS + [value for value in self._na_values if isinstance(value, str)]
        self._real_values = split_values(real_values)
        self._ignored_rows: list[int] = []
        self._parsed_columns: dict[str, _ParsedColumn] = {}

    def ignore_rows(self, rows: Sequence[int]) -> None:
        """Treat every value in `rows` as missing from now on."""
        self._ignored_rows = list(rows)

    def get_real_values(self, name: str) -> tuple[float, ...]:
        """Return the numbers in `real_values` that apply to column `name`."""
        return select_numeric_values(self._real_values, [name])

    def is_text(self, name: str) -> bool:
        """Return whether column `name` has a string or object dtype."""
        return types.is_string_dtype(self._frame[name].dtype)

    def get_text(self, name: str) -> pd.Series:
        """Return column `name` as strings without surrounding whitespace, with NaN for missing values."""
        text = pd.Series(to_host(self._frame[name]), name=name).astype("str").str.strip()
        return text.mask(text.isin(self._na_strings) | text.index.isin(self._ignored_rows))

    @cached_property
    def inferred_decimal_separator(self) -> str:
        """A comma if any text column holds numbers with unambiguous decimal commas, and a point otherwise."""
        for name in filter(self.is_text, self._frame.columns):
            column = self._frame[name]
            if types.infer_dtype(column) == "bytes" or not contains_any_byte(column, b","):
                continue
            text = self.get_text(name).dropna()
            if _count_unambiguous_decimals(text, ",") and text.str.fullmatch(_NUMBER_TEMPLATE.format(",")).mean() > 0.9:
                return ","
        return "."

    def _parse_column(self, name: str) -> _ParsedColumn:
        """Parse column `name` as numbers, and collect the values that cannot be parsed."""
        column = self._frame[name]
        if is_on_gpu(column):
            return _ParsedColumn(column, _NO_UNPARSED_VALUES)
        if types.is_numeric_dtype(column.dtype) and not types.is_complex_dtype(column.dtype):
            return _ParsedColumn(column.to_numpy(float, na_value=np.nan), _NO_UNPARSED_VALUES)

        separator = self._decimal or self.inferred_decimal_separator
        # Two fast paths avoid regular expressions: cast the raw strings, then the stripped strings with NA masked.
        if separator == "." and self._na_strings == _NA_STRINGS and (numbers := _try_parse_floats(column)) is not None:
            return _ParsedColumn(numbers, _NO_UNPARSED_VALUES)
        text = self.get_text(name)
        if separator == "." and (numbers := _try_parse_floats(text)) is not None:
            return _ParsedColumn(numbers, _NO_UNPARSED_VALUES)

        text = _normalize_unicode(text).str.replace("\N{MINUS SIGN}", "-")
        if self._decimal is None:
            point_count = _count_unambiguous_decimals(text, ".")
            comma_count = _count_unambiguous_decimals(text, ",")
            if point_count != comma_count:
                separator = "." if point_count > comma_count else ","
        is_number = text.str.fullmatch(_NUMBER_TEMPLATE.format(f"[{separator}]"))
        numbers = _try_parse_floats(text.where(is_number).str.replace(",", "."))
        return _ParsedColumn(cast(Array, numbers), text[~is_number].dropna())

    def _get_parsed_column(self, name: str) -> _ParsedColumn:
        if name not in self._parsed_columns:
            self._parsed_columns[name] = self._parse_column(name)
        numbers, unparsed_values = self._parsed_columns[name]
        if self._ignored_rows:
            numbers = numbers.copy()
            numbers[self._ignored_rows] = np.nan
            unparsed_values = unparsed_values.drop(self._ignored_rows, errors="ignore")
        return _ParsedColumn(numbers, unparsed_values)

    def get_unparsed_values(self, name: str) -> pd.Series:
        """Return the strings in column `name` that are neither numbers nor missing, indexed by row."""
        return self._get_parsed_column(name).unparsed_values

    def get_unchecked_numbers(self, name: str) -> Array:
        """Return column `name` as float64 on the host, with NaN for text. Nodata values are not masked."""
        numbers, unparsed_values = self._get_parsed_column(name)
        # A column on the GPU is copied only once.
        self._parsed_columns[name] = _ParsedColumn(to_host(numbers), unparsed_values)
        return self._parsed_columns[name].numbers

    def is_numeric(self, name: str) -> bool:
        """Return whether column `name` has a numeric dtype, or at least half of its strings resemble numbers."""
        dtype = self._frame[name].dtype
        if not self.is_text(name):
            return types.is_numeric_dtype(dtype) and not types.is_bool_dtype(dtype)
        numbers, unparsed_values = self._get_parsed_column(name)
        if unparsed_values.empty:
            return True
        non_numeric_count = len(unparsed_values) - unparsed_values.str.fullmatch(_NUMBER_LIKE_PATTERN).sum()
        value_count = np.count_nonzero(~np.isnan(numbers)) + len(unparsed_values)
        return bool(2 * non_numeric_count <= value_count)

    def parse_numbers(self, name: str, hint: str = "") -> Array:
        """Parse column `name` as `parse_device_numbers` does, and return a NumPy array."""
        return to_host(self.parse_device_numbers(name, hint))

    def parse_device_numbers(self, name: str, hint: str = "") -> Array:
        """Parse column `name` as float64, with NaN for missing values. A GPU column is returned as a CuPy array.

        Raise InputError for non-numeric, infinite or suspected nodata values. `hint` is a sentence that is appended
        to the message about a non-numeric value.
        """
        numbers, unparsed_values = self._get_parsed_column(name)
        if len(unparsed_values):
            value = unparsed_values.iloc[0]
            message = f"Column {name!r} has {value!r} in data row {unparsed_values.index[0] + 1}"
            if pd.Series([value]).str.fullmatch(_GROUPED_NUMBER_PATTERN).all():
                raise InputError(
                    f"{message}, which seems to have a thousands separator. Save the numbers without it. "
                    "If it is the decimal separator, set `decimal` to that character."
                )
            raise InputError(
                f"{message}, which is not a number ({len(unparsed_values):,} in this column). "
                f"Correct the value, or add it to `na_values` if it means missing. {hint}".rstrip()
            )
        if not is_on_gpu(numbers) and self._can_skip_nodata_checks(name, numbers):
            return numbers
        numbers = self.mask_nodata(name, numbers)
        is_infinite = np.isinf(numbers)
        if is_infinite.any():
            raise InputError(
                f"Column {name!r} is infinite in data row {int(is_infinite.argmax()) + 1}. "
                f"Correct the value, or add {float(numbers[is_infinite][0])} to `na_values` if it means missing."
            )
        self._reject_suspected_nodata(name, numbers)
        return numbers

    def _can_skip_nodata_checks(self, name: str, numbers: Array) -> bool:
        """Return whether the minimum and maximum of `numbers` prove that nothing has to be masked or rejected."""
        minimum = float(np.fmin.reduce(numbers, initial=np.nan))
        maximum = float(np.fmax.reduce(numbers, initial=np.nan))
        nodata_values = [DEFAULT_NODATA, *select_numeric_values(self._na_values, [name])]
        if any(minimum <= value <= maximum for value in nodata_values):
            return False
        return not is_nodata_code(minimum) and not is_nodata_code(maximum)

    def mask_nodata(self, name: str, numbers: Array) -> Array:
        """Return `numbers` with NaN for default nodata values and `na_values`. `nodata_counts` gets their count."""
        is_nodata = (numbers == DEFAULT_NODATA) | ((numbers <= MAX_FLOAT32_NODATA) & np.isfinite(numbers))
        is_nodata &= ~_is_in(numbers, self.get_real_values(name))
        is_nodata |= _is_in(numbers, select_numeric_values(self._na_values, [name]))
        self.nodata_counts[name] = int(is_nodata.sum())
        return get_array_module(numbers).where(is_nodata, np.nan, numbers)

    def _reject_suspected_nodata(self, name: str, numbers: Array) -> None:
        """Raise InputError if `numbers` contains a suspected nodata code."""
        present_numbers = numbers[~np.isnan(numbers)]
        if not len(present_numbers):
            return
        # The extremes are tested first, so that a column on the GPU is rarely copied to the host.
        if not is_nodata_code(float(present_numbers.min())) and not is_nodata_code(float(present_numbers.max())):
            return
        suspected = find_suspected_codes(name, to_host(present_numbers), self.get_real_values(name))
        descriptions = [
            f"{format_code(code)} in {count:,} row{'s' if count > 1 else ''}"
            for code, count in suspected.counts.items()
        ]
        if descriptions:
            raise InputError(
                f"Column {name!r} has {' and '.join(descriptions)}, far from its other values "
                f"({suspected.minimum:.6g} to {suspected.maximum:.6g}). Add the value to `na_values` if it means "
                "missing, or to `real_values` if it is a measurement."
            )

    def parse_labels(self, name: str, case_conflict_hint: str | None) -> pd.Categorical:
        """Parse column `name` as a Categorical with sorted categories.

        Labels that differ only in letter case or trailing points raise an InputError that ends with
        `case_conflict_hint`. If the hint is None, they are accepted as distinct labels.
        """
        column = self._frame[name]
        is_categorical = isinstance(column.dtype, pd.CategoricalDtype)
        if is_categorical or (not is_on_gpu(column) and types.infer_dtype(column) == "boolean"):
            codes, unique_values = pd.factorize(column)
            categories = pd.Index(unique_values.astype(object)).infer_objects()
            if categories.dtype.kind not in "biuf":
                categories = unique_values.astype("str")
            return pd.Categorical(categories).take(codes, allow_fill=True)

        numbers, unparsed_values = self._get_parsed_column(name)
        if unparsed_values.empty:
            labels = pd.Categorical(to_host(self.mask_nodata(name, numbers)))
            is_integer = (labels.categories == np.round(labels.categories)) & (np.abs(labels.categories) < 2**53)
            return labels.rename_categories(labels.categories.astype(np.int64)) if is_integer.all() else labels

        is_nodata = np.isnan(self.mask_nodata(name, numbers)) & ~np.isnan(numbers)
        labels = pd.Categorical(_normalize_unicode(self.get_text(name).mask(is_nodata)))
        if case_conflict_hint:
            check_label_spelling(name, labels, case_conflict_hint)
        return labels
