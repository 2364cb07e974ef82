"""The values that mean missing data, in tables and in rasters: those that the user lists, and suspected ones."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.io.tables.column_names import has_direction_name, normalize_name
from farfold_kernels.arrays import Array

Values = float | str | Iterable[float | str] | None

DEFAULT_NODATA = -9999.0
MAX_FLOAT32_NODATA = -3.39e38  # covers the float32 minimum, however it was rounded

_MIN_IMPLAUSIBLE_MAGNITUDE = 9.9e19  # just below 1e20, the fill value of climate models. NetCDF's is 9.97e36.
_REPEATED_DIGIT_PATTERN = re.compile(r"-9|-?9{2,}(\.9+)?|-(8{3,}|7{3,})")
_MODIS_CODES = {-3000, *range(249, 255), *range(32761, 32767)}
_INTEGER_LIMITS = {-128, 255, -32768, -32767, 32767, 65535, -(2**31), 1 - 2**31, 2**31 - 1, 2**32 - 1}
_LISTED_CODES = {-1, -999.25, -9998, *_MODIS_CODES, *_INTEGER_LIMITS}
_SHORT_CODES = {-9, 99, 99.9, 99.99, *range(249, 256)}  # common as measurements, so they need stronger evidence
_MIN_REPEATED_GAP = 0.2  # as a fraction of the range of the other values
_MIN_OTHER_VALUE_COUNT = 10  # with fewer values, their range says too little about a single extreme


class SuspectedCodes(NamedTuple):
    """The result of `find_suspected_codes`."""

    counts: dict[float, int]  # the number of occurrences of each code
    minimum: float  # of the other values
    maximum: float


def split_values(values: Values) -> list[float | str]:
    """Convert None, a scalar, an iterable or a comma-separated string to a list."""
    if values is None:
        return []
    if isinstance(values, str):
        return [value.strip() for value in values.split(",")]
    return list(values) if isinstance(values, Iterable) else [values]


def select_numeric_values(values: Values, names: Iterable[str]) -> tuple[float, ...]:
    """Return the numbers in `values` that apply to a column or band that has one of `names`.

    A plain number applies everywhere. The text "NAME=NUMBER" applies only to that name.
    """
    normalized_names = set(map(normalize_name, names))
    numbers = []
    for value in split_values(values):
        if isinstance(value, str) and "=" in value:
            name, _, value = value.rpartition("=")
            if normalize_name(name) not in normalized_names:
                continue
        numbers.append(float(pd.to_numeric(value, errors="coerce")))
    return tuple(number for number in numbers if not np.isnan(number))


def format_code(code: float) -> str:
    """Return the shortest text that parses as exactly `code`, so that users can copy it to `na_values`."""
    return repr(code).removesuffix(".0")


def list_new_entries(name: str, numbers: Iterable[float], values: Values) -> list[str]:
    """Return "NAME=NUMBER" for each of `numbers` that `values` does not already list for `name`."""
    listed_numbers = select_numeric_values(values, [name])
    return [f"{name}={format_code(number)}" for number in numbers if number not in listed_numbers]


def is_nodata_code(value: float) -> bool:
    """Return whether programs commonly use `value` for missing data, as they do -999 and integer limits."""
    if value in _LISTED_CODES or abs(value) >= _MIN_IMPLAUSIBLE_MAGNITUDE:
        return True
    # Seven digits undo the rounding of a code such as -999.9 to float32.
    return bool(_REPEATED_DIGIT_PATTERN.fullmatch(f"{value:.0f}" if value.is_integer() else f"{value:.7g}"))


def find_suspected_codes(name: str, values: Array, real_values: Iterable[float]) -> SuspectedCodes:
    """Find the nodata codes that are extremes of the column or band `name`, and too distant to be measurements.

    Any code can also be a measurement, so callers ask the user instead of masking it.
    """
    distinct_values, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    start = 0
    stop = len(distinct_values)
    while start < stop and is_nodata_code(float(distinct_values[start])):
        start += 1
    while start < stop and is_nodata_code(float(distinct_values[stop - 1])):
        stop -= 1
    if start == stop:
        return SuspectedCodes({}, np.nan, np.nan)

    minimum = float(distinct_values[start])
    maximum = float(distinct_values[stop - 1])
    value_range = maximum - minimum
    has_reliable_range = counts[start:stop].sum() >= _MIN_OTHER_VALUE_COUNT
    suspected_counts = {}
    for index in [*range(start), *range(stop, len(distinct_values))]:
        code = float(distinct_values[index])
        gap = max(minimum - code, code - maximum)
        is_repeated = counts[index] > 1
        is_only_negative = code < 0 <= minimum
        if code == -1:  # among whole numbers it is ordinary, and in an aspect it marks flat terrain
            is_fractional = (distinct_values % 1).any()
            is_suspected = is_repeated and is_only_negative and is_fractional and not has_direction_name(name)
        elif code in _SHORT_CODES:
            is_suspected = has_reliable_range and is_repeated and (is_only_negative or 0 < value_range < gap)
        elif has_reliable_range:
            is_suspected = is_only_negative or gap > value_range * (_MIN_REPEATED_GAP if is_repeated else 1)
        else:
            is_suspected = is_repeated and gap > value_range
        if is_suspected and code not in real_values:
            suspected_counts[code] = int(counts[index])
    return SuspectedCodes(suspected_counts, minimum, maximum)
