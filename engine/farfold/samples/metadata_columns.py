"""Recognise columns that describe a row instead of measuring its environment: dates, identifiers and coordinates.

A model can use such a column to recognise neighbouring rows, and a map has no values for it.
"""

import re
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.io.tables.column_names import normalize_name, tokenize_name
from farfold.space.locations import EARTH_RADIUS_METERS, Locations
from farfold_kernels.arrays import Array

MIN_ROW_COUNT = 10  # with fewer rows, a predictor can resemble any of these by chance

_YEAR = r"(?:1[89]|20)\d\d"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?"
_DATE_PATTERN = re.compile(
    "|".join(
        [
            rf"(?<![\w.]){_YEAR}\D{{1,2}}\d\d?(?!\d)",  # 2020-05-01, 2020/5, 2020-W05
            rf"(?<![\w.]){_YEAR}\d{{4}}[T _]\d",  # 20200501T1030
            rf"^[a-z]{_YEAR}[0-3]\d\d$",  # A2020122, as in the names of MODIS files
            rf"^\D*(\d\d?\D{{1,3}}){{1,2}}{_YEAR}(?!\d)",  # 01.05.2020, 05/2020
            r"^\d\d?[-/.]\d\d?[-/.]\d\d(?![\d.])",  # 01/05/20
            rf"^\d\d?\D{{3,20}}{_YEAR}(?!\d)",  # 1 de mayo de 2020
            rf"(?<![a-z]){_MONTH}\W{{1,2}}\d|^\d\d?\W?{_MONTH}(?![a-z])",  # May 2020, 01-May
            r"^\d\d?:\d\d(?!\d)",  # 10:30
        ]
    ),
    re.IGNORECASE,
)
_MIN_DATE_FRACTION = 0.8  # the other values can be remarks such as "unknown"
_DATE_WORDS = {"date", "dates", "datetime", "timestamp", "datum", "fecha"}
# These denote a date only if the name has no other words, unlike `travel_time` or `survey_area`.
_EVENT_WORDS = {
    *("time", "day", "data", "when", "start", "end", "at", "on", "of", "delta", "system", "serial", "excel", "obs"),
    *("visit", "visited", "survey", "surveyed", "census", "sample", "sampled", "sampling", "collected", "collection"),
    *("measured", "observed", "recorded", "acquired", "acquisition", "created", "event"),
}
_MAX_DAY_OF_YEAR = 366
_MIN_EXPECTED_TIES = 10  # a measurement would then have no ties with a probability of exp(-10)
_MIN_IDENTIFIER_MAGNITUDE = 1e12
_COORDINATE_PROBE_COUNT = 200
_MIN_COORDINATE_ROW_COUNT = 20
_LINEAR_TERM_COUNT = 4
_MAX_STRAIGHT_CURVATURE = 2e-4  # as a fraction of the variance. It allows for rounding to 1/70 of the extent.
_MAX_GRADIENT_ERROR = 0.25
_MAX_AXIS_COSINE = 0.5


def is_text_date(values: pd.Series) -> bool:
    """Return whether the strings `values`, which are not missing, are dates or times in any common spelling."""
    date_count = sum(bool(_DATE_PATTERN.search(value)) for value in values)
    return date_count > _MIN_DATE_FRACTION * len(values)


def is_numeric_date(name: str, values: Array) -> bool:
    """Return whether `values`, which are not missing, are dates such as 20200501, or serial numbers of days or seconds.

    Only `name` distinguishes a serial number from a measurement. A day of the year, as of flowering, is a measurement.
    """
    words = {token for token in tokenize_name(name) if not token.isdigit()}
    if words & _DATE_WORDS or (words and words <= _EVENT_WORDS):
        return bool(len(values) and values.min() > _MAX_DAY_OF_YEAR)
    if len(values) < MIN_ROW_COUNT or (values % 1).any() or not 18e6 < values.min() <= values.max() < 21e6:
        return False
    return bool(pd.to_datetime(values.astype(np.int64).astype(str), format="%Y%m%d", errors="coerce").notna().all())


def are_distinct_integers(values: Array, location_codes: Array) -> bool:
    """Return whether `values`, which are not missing, are whole numbers that differ for every row or location."""
    if len(values) < MIN_ROW_COUNT or (values % 1).any():
        return False
    return pd.Index(values).is_unique or identifies_locations(values, location_codes)


def is_numbering(name: str, values: Array) -> bool:
    """Return whether the distinct whole numbers `values` are identifiers, and not a measurement without ties.

    They are if they count from 0 or 1, if `name` ends in "id", if they are too large for a measurement, or if a
    measurement in the same range would certainly have ties.
    """
    distinct_values = pd.unique(values)
    if distinct_values[0] in (0, 1) and (np.diff(distinct_values) == 1).all():
        return True
    expected_tie_count = len(distinct_values) * (len(distinct_values) - 1) / 2 / (np.ptp(values) + 1)
    is_named = normalize_name(name).endswith("id")
    return bool(is_named or values.min() > _MIN_IDENTIFIER_MAGNITUDE or expected_tie_count > _MIN_EXPECTED_TIES)


def identifies_locations(values: Array, location_codes: Array) -> bool:
    """Return whether each of several locations has one of `values`, which no other location has."""
    pairs = pd.DataFrame({"value": values, "location": location_codes}).drop_duplicates()
    return len(pairs) >= MIN_ROW_COUNT // 2 and pairs["value"].is_unique and pairs["location"].is_unique


class _Trend(NamedTuple):
    """The linear trend of a column that is a smooth function of location."""

    gradient: complex  # per unit of the known coordinates, with x as the real part and y as the imaginary part
    is_straight: bool  # whether the trend alone describes the column


def _build_polynomial_terms(locations: Locations) -> Array:
    """Return the terms of a cubic polynomial in the coordinates. The first `_LINEAR_TERM_COUNT` are the linear ones."""
    x = (locations.x + 180) % 360 - 180 if locations.is_spherical else locations.x
    u = (x - x.mean()) * (np.cos(np.radians(locations.y)).mean() if locations.is_spherical else 1)
    v = locations.y - locations.y.mean()
    u, v = np.array([u, v]) / (np.hypot(u.std(), v.std()) or 1)
    longitude_step = (x < 0) & locations.is_spherical  # for longitudes from 0 to 360
    higher_terms = [u ** (degree - power) * v**power for degree in (2, 3) for power in range(degree + 1)]
    return np.column_stack([u, v, np.ones(len(u)), longitude_step, *higher_terms])


def _fit_trend(values: Array, terms: Array, distances: Array, max_curvature: float) -> _Trend | None:
    """Return the trend of `values` if it leaves at most `max_curvature` of their variance, and the rest is smooth.

    Smoothness is tested on the differences between nearest neighbours, because any variable that only differs between
    a few clusters has a good overall fit.
    """
    values = values - values.mean()
    linear_terms = terms[:, :_LINEAR_TERM_COUNT]
    coefficients = np.linalg.lstsq(linear_terms, values)[0]
    linear_residuals = values - linear_terms @ coefficients
    if linear_residuals.var() >= max_curvature * values.var():
        return None
    neighbors = distances.argmin(axis=1)

    def is_locally_small(residuals: Array) -> bool:
        error = np.median(np.abs(residuals - residuals[neighbors]))
        return bool(error < _MAX_GRADIENT_ERROR * np.median(np.abs(values - values[neighbors])))

    if not is_locally_small(values - terms @ np.linalg.lstsq(terms, values)[0]):
        return None
    is_straight = linear_residuals.var() < _MAX_STRAIGHT_CURVATURE * values.var() and is_locally_small(linear_residuals)
    return _Trend(complex(*coefficients[:2]), bool(is_straight))


def _are_axes(trend: _Trend, other_trend: _Trend) -> bool:
    """Return whether two trends are about perpendicular and equally steep, as the axes of a projection are."""
    ratio = trend.gradient / (other_trend.gradient or np.nan)
    return 1 / 2 < abs(ratio) < 2 and abs(ratio.real) < _MAX_AXIS_COSINE * abs(ratio)


def find_coordinate_copies(columns: Mapping[str, Array], locations: Locations) -> list[str]:
    """Return the names of the numeric `columns` that are coordinates of `locations`, in any projection or unit.

    One column must be linear in the known coordinates. Two adjacent columns that are perpendicular axes can also be
    curved, by an amount that grows with the extent, as a projection is. A smooth gradient of climate is neither.
    """
    rows = np.unique(locations.unique_locations.inverse_indices, return_index=True)[1]
    rows = rows[:: len(rows) // _COORDINATE_PROBE_COUNT + 1]
    locations = locations.take(rows)
    terms = _build_polynomial_terms(locations)
    distances = locations.compute_distances(locations.points[:, None], locations.points)
    np.fill_diagonal(distances, np.inf)
    max_curvature = min(0.2, 10 * _MAX_STRAIGHT_CURVATURE + 0.1 * (locations.extent / EARTH_RADIUS_METERS) ** 2)

    trends = {}
    for name, column in columns.items():
        is_present = ~np.isnan(column[rows])
        if is_present.sum() >= _MIN_COORDINATE_ROW_COUNT:
            present_distances = distances if is_present.all() else distances[np.ix_(is_present, is_present)]
            trends[name] = _fit_trend(column[rows][is_present], terms[is_present], present_distances, max_curvature)
    copy_names = [name for name, trend in trends.items() if trend and trend.is_straight]
    for (name, trend), (next_name, next_trend) in pairwise(trends.items()):
        if trend and next_trend and _are_axes(trend, next_trend):
            copy_names += [name, next_name]
    return list(dict.fromkeys(copy_names))
