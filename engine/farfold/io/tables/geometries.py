"""Parse geometries stored as text: WKT, and GeoJSON as in the .geo column of Earth Engine exports."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from pandas.api import types

from farfold.errors import InputError, format_names
from farfold.execution.gpu_table import Table
from farfold.io.tables.column_parser import ColumnParser, contains_any_byte
from farfold.space.crs import LON_LAT, is_within_degree_range

_WKT_PATTERN = re.compile(
    r"(?i)(SRID=\d+;)?(MULTI)?(POINT|LINESTRING|POLYGON|GEOMETRYCOLLECTION)( ?[ZM]+)? ?(\(|EMPTY)"
)
_GEOJSON_PATTERN = re.compile(r'(?s)\{.*"(coordinates|geometries)"')
_EPSG_CODE_PATTERN = r"(?i)(?:^SRID=|EPSG:+)(\d+)"
_PROBE_VALUE_COUNT = 20
_MAX_PLACEHOLDER_LENGTH = 5  # strings such as "NA" and "NULL" are not probed


class ParsedGeometries(NamedTuple):
    """The geometries of a text column, with their CRS."""

    geometries: Any  # an array of Shapely geometries, with None for missing values
    crs: Any  # None if it cannot be determined
    note: str = ""  # a message for the user if the CRS was inferred from the coordinates


def find_geometry_columns(frame: Table, names: Sequence[str]) -> list[str]:
    """Return the columns in `names` that have WKT or GeoJSON among their first non-empty values."""
    geometry_names = []
    for name in names:
        column = frame[name]
        is_text = types.is_string_dtype(column.dtype) and types.infer_dtype(column) == "string"
        if not is_text or not contains_any_byte(column, b"({"):
            continue
        lengths = column.str.len().to_numpy(float, na_value=0)
        probe_rows = np.flatnonzero(lengths > _MAX_PLACEHOLDER_LENGTH)[:_PROBE_VALUE_COUNT]
        probe_values = map(str.strip, column.iloc[probe_rows].tolist())
        if any(_WKT_PATTERN.match(value) or _GEOJSON_PATTERN.match(value) for value in probe_values):
            geometry_names.append(name)
    return geometry_names


def _is_likely_geographic(geometries: Any) -> bool:
    """Return whether all coordinates are valid degrees, and most have over 3 decimals, which is unusual for metres."""
    import shapely

    points = shapely.get_coordinates(geometries)
    if not len(points) or not is_within_degree_range(*points.T).all():
        return False
    return bool(np.mean(np.round(points, 3) != points) > 0.5)


def parse_geometries(parser: ColumnParser, name: str) -> ParsedGeometries:
    """Parse column `name` as WKT or GeoJSON, and determine its CRS. Raise InputError for an invalid geometry."""
    import shapely

    text = parser.get_text(name)
    is_geojson = text.str.startswith("{").any()
    strings = text.str.replace(r"(?i)^SRID=\d+;", "", regex=True).to_numpy(object, na_value=None)
    parse_strings = shapely.from_geojson if is_geojson else shapely.from_wkt
    geometries = parse_strings(strings, on_invalid="ignore")
    is_invalid = shapely.is_missing(geometries) & text.notna().to_numpy()
    if is_invalid.any():
        row_index = is_invalid.argmax()
        raise InputError(
            f"Column {name!r} has {text.iloc[row_index][:60]!r} in data row {row_index + 1}, which is not a valid "
            f"geometry ({is_invalid.sum():,} in this column). Correct or delete the value. "
            "Spreadsheet programs can truncate long values."
        )

    row_codes = text[text.notna() & ~shapely.is_empty(geometries)].str.extract(_EPSG_CODE_PATTERN)[0]
    epsg_codes = (row_codes.fillna("4326") if is_geojson else row_codes.dropna()).unique()
    if len(epsg_codes) > 1:
        raise InputError(
            f"Column {name!r} mixes the EPSG codes {format_names(epsg_codes)}. Export it in one reference system."
        )
    if len(epsg_codes):
        return ParsedGeometries(geometries, f"EPSG:{epsg_codes[0]}")
    if _is_likely_geographic(geometries):
        note = f"{name!r} has no CRS and its values resemble degrees, so it was read as longitude and latitude."
        return ParsedGeometries(geometries, LON_LAT, note)
    return ParsedGeometries(geometries, crs=None)
