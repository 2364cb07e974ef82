"""Convert coordinates that are in several reference systems, such as two UTM zones, to longitude and latitude."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from farfold.errors import InputError, format_names
from farfold.io.tables.column_names import tokenize_name
from farfold.io.tables.column_parser import ColumnParser
from farfold.space.crs import LON_LAT, is_planar, parse_crs
from farfold_kernels.arrays import Array

_ZONE_TOKENS = {"zone", "zona", "huso", "fuso", "fuseau", "utm"}
_EPSG_TOKENS = {"epsg", "srid", "crs"}
_ZONE_PATTERN = re.compile(r"(?:UTM)?\W*(?:ZONE)?\W*([1-5]?\d|60)(?:\.0)?\s*(NORTH|SOUTH|[C-HJ-NP-X])?")
_EPSG_PATTERN = re.compile(r"(?:EPSG:)?(\d{4,6})(?:\.0)?")
_EASTING_RANGE = (100_000, 900_000)
_CENTRAL_EASTING_RANGE = (350_000, 650_000)
_BAND_S_NORTHING_RANGE = (3_540_000, 4_435_000)  # the latitude band S, from 32°N to 40°N
_MIN_PLAIN_ZONE = 10  # smaller numbers in a column that is only named "zone" are usually strata of the survey


def _is_within(values: Array, bounds: tuple[int, int]) -> Array:
    return (values >= bounds[0]) & (values <= bounds[1])


def _is_zone_column(name: str, labels: Sequence[str], x: Array) -> bool:
    """Return whether the distinct `labels` of column `name` are two or more UTM zones of the eastings `x`."""
    matches = [match for label in labels if (match := _ZONE_PATTERN.fullmatch(label))]
    numbers = sorted({int(match[1]) for match in matches})
    if len(matches) < len(labels) or not _is_within(x, _EASTING_RANGE).all():
        return False
    hemispheres = {_is_northern(match[2]) for match in matches if match[2]}
    if len(numbers) < 2 and len(hemispheres) < 2:
        return False
    return "utm" in tokenize_name(name) or numbers[0] >= _MIN_PLAIN_ZONE


def _is_northern(letter: str) -> bool:
    """Return whether a hemisphere or a latitude band is northern. "S" is read as the southern hemisphere."""
    return letter >= "N" and not letter.startswith("S")


def _get_zone_crs(name: str, label: str, y: Array, crs: Any) -> str:
    """Return the CRS of the rows with the zone `label`, whose northings are `y`. `crs` can give the hemisphere."""
    match = _ZONE_PATTERN.fullmatch(label)
    assert match is not None
    letter = match[2]
    if not letter or (letter == "S" and _is_within(y, _BAND_S_NORTHING_RANGE).all()):
        crs_zone = None if crs is None or is_planar(crs) else parse_crs(crs).utm_zone
        if crs_zone is None:
            raise InputError(
                f"Column {name!r} has several UTM zones, and {label!r} does not determine the hemisphere. Set `crs` to "
                "one of the zones, such as 'EPSG:32633' for 33 north or 'EPSG:32733' for 33 south. If the column "
                "does not describe the coordinates, add it to `drop`."
            )
        letter = crs_zone[-1]
    return f"EPSG:{(32600 if _is_northern(letter) else 32700) + int(match[1])}"


def convert_mixed_zones(
    parser: ColumnParser, candidate_names: Sequence[str], x: Array, y: Array, crs: Any
) -> tuple[str, Array, Array] | None:
    """Return the name of a column with several UTM zones or EPSG codes, and the longitudes and latitudes of the rows.

    Return None if `candidate_names` has no such column.
    """
    is_present = ~np.isnan(x + y)
    for name in candidate_names:
        words = set(tokenize_name(name))
        if not words & (_ZONE_TOKENS | _EPSG_TOKENS):
            continue
        labels = pd.Categorical(parser.get_text(name).str.upper().where(is_present))
        epsg_matches = [match for label in labels.categories if (match := _EPSG_PATTERN.fullmatch(label))]
        has_epsg_codes = bool(words & _EPSG_TOKENS) and len(epsg_matches) == len(labels.categories) > 1
        if not has_epsg_codes and not _is_zone_column(name, list(labels.categories), x[is_present]):
            continue
        if (unlabeled_rows := np.flatnonzero(is_present & labels.isna())).size:
            raise InputError(
                f"Column {name!r} gives the zone of each location, but it is empty in data rows "
                f"{format_names(unlabeled_rows + 1, 5)}. Fill in the zone, or add the column to `drop`."
            )
        from farfold.io.rasters.grid import transform_coordinates  # it needs pyproj, unlike other planar tables

        longitudes = np.full(len(x), np.nan)
        latitudes = np.full(len(x), np.nan)
        for code, label in enumerate(labels.categories):
            rows = labels.codes == code
            zone_crs = f"EPSG:{epsg_matches[code][1]}" if has_epsg_codes else _get_zone_crs(name, label, y[rows], crs)
            longitudes[rows], latitudes[rows] = transform_coordinates(x[rows], y[rows], parse_crs(zone_crs), LON_LAT)
        return name, longitudes, latitudes
    return None


def check_single_zone(x: Array, y: Array, names: Sequence[str]) -> None:
    """Raise InputError if coordinates without a CRS lie only along both edges of a UTM zone, at shared northings.

    That is the pattern of one site that straddles the border between two zones.
    """
    is_present = ~np.isnan(x + y)
    x = x[is_present]
    y = y[is_present]
    is_west = x < _CENTRAL_EASTING_RANGE[0]
    is_at_edges = _is_within(x, _EASTING_RANGE).all() and not _is_within(x, _CENTRAL_EASTING_RANGE).any()
    if not is_at_edges or is_west.all() or not is_west.any():
        return
    if y[is_west].min() < y[~is_west].max() and y[~is_west].min() < y[is_west].max():
        raise InputError(
            f"{names[0]!r} is up to {x[is_west].max():,.0f} or from {x[~is_west].min():,.0f}, with nothing between, so "
            "the rows seem to be in two UTM zones. Add a column utm_zone with values such as 33N. If they are in one "
            "reference system, set `crs`."
        )
