"""Find the coordinates of a table and their coordinate reference system (CRS)."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from farfold.errors import InputError, format_names
from farfold.execution.gpu_table import Table, to_host_frame
from farfold.io.tables.angles import has_angles, parse_angles
from farfold.io.tables.column_names import find_column, find_coordinate_pairs, infer_geographic_axis
from farfold.io.tables.column_parser import ColumnParser
from farfold.io.tables.geometries import find_geometry_columns, parse_geometries
from farfold.samples.location_checks import (
    check_decimal_degrees,
    check_degrees_are_not_projected,
    check_mistyped_rows,
    find_false_origins,
)
from farfold.samples.utm_zones import check_single_zone, convert_mixed_zones
from farfold.space.crs import LON_LAT, PLANAR, is_geographic_crs, is_within_degree_range
from farfold_kernels.arrays import Array


class AmbiguousCrsError(InputError):
    """The coordinates have no CRS, and their values are plausible both as degrees and as metres."""


class Coordinates(NamedTuple):
    """The coordinates of every row of a table."""

    x: Array  # float64, NaN where missing
    y: Array
    names: tuple[str, str]  # the column names of x and y
    crs: Any
    notes: tuple[str, ...] = ()  # messages for the user on what was assumed or converted
    geometries: Any = None  # the Shapely geometry of each row, unless all of them are points
    source_names: tuple[str, ...] = ()  # the columns from which longitudes and latitudes were computed


def _compute_centroids(geometries: Any, name: str, crs: Any, note: str = "") -> Coordinates:
    """Return the centroids of the geometry column `name`, with NaN for missing or empty geometries."""
    import shapely

    geometries = np.array(geometries)
    points = geometries.copy()
    needs_centroid = shapely.get_type_id(points) > shapely.GeometryType.POINT
    points[needs_centroid] = shapely.centroid(points[needs_centroid])
    points[shapely.is_empty(points)] = None
    if shapely.is_missing(points).all():
        raise InputError(
            f"All geometries in column {name!r} are empty. Export the table again with its locations. "
            "In Earth Engine, pass geometries: true to sample or sampleRegions."
        )
    return Coordinates(
        x=shapely.get_x(points),
        y=shapely.get_y(points),
        names=(f"{name} x", f"{name} y"),
        crs=crs,
        notes=(note,) if note else (),
        geometries=geometries if needs_centroid.any() else None,
    )


def _parse_geometry_coordinates(
    parser: ColumnParser, geometry_names: list[str], candidate_names: Sequence[str], crs: Any
) -> Coordinates:
    """Return the centroids of the only WKT or GeoJSON column, preferring columns in `candidate_names`."""
    names = [name for name in geometry_names if name in candidate_names] or geometry_names
    if len(names) > 1:
        raise InputError(f"Several columns contain geometries: {format_names(names)}. Add all but one to `drop`.")
    parsed = parse_geometries(parser, names[0])
    if crs is None:
        return _compute_centroids(parsed.geometries, names[0], parsed.crs, parsed.note)
    return _compute_centroids(parsed.geometries, names[0], crs)


def _parse_xy_coordinates(parser: ColumnParser, x: str, y: str, crs: Any) -> Coordinates:
    """Parse the columns `x` and `y`. If `crs` is None, the names or the notation of degrees imply EPSG:4326."""
    x = find_column(x, parser.names, "x")
    y = find_column(y, parser.names, "y")
    axes = {infer_geographic_axis(x), infer_geographic_axis(y)}
    is_reversed = axes == {"x", "y"} and infer_geographic_axis(x) == "y"
    # Values beyond 90 cannot be latitudes, so they confirm that the headers are the wrong way round.
    if x == y or (is_reversed and not (np.abs(parser.get_unchecked_numbers(x)) > 90).mean() > 0.5):
        raise InputError(
            f"`x` is {x!r} and `y` is {y!r}. Set `x` to the eastward coordinate and `y` to the northward coordinate. "
            "If the headers are swapped, correct them in the table."
        )
    if has_angles(parser, x) or has_angles(parser, y):
        return Coordinates(parse_angles(parser, x, "EW"), parse_angles(parser, y, "NS"), (x, y), crs or LON_LAT)
    x_values = parser.parse_numbers(x)
    y_values = parser.parse_numbers(y)
    if crs is None and axes == {"x", "y"}:
        check_decimal_degrees(x_values, y_values, (x, y))
        crs = LON_LAT
    return Coordinates(x_values, y_values, (x, y), crs)


def _detect_coordinates(frame: Table, parser: ColumnParser, candidate_names: Sequence[str], crs: Any) -> Coordinates:
    """Read the coordinates from a GeoPandas geometry, or else from conventional names, or else from WKT or GeoJSON."""
    geometry_names = [name for name in candidate_names if frame[name].dtype.name == "geometry"]
    if geometry_names:
        geometries = to_host_frame(frame).geometry if len(geometry_names) > 1 else frame[geometry_names[0]]
        return _compute_centroids(geometries, geometries.name, geometries.array.crs if crs is None else crs)

    # If the only coordinate columns are in `drop`, the user means to exclude them as predictors, not as coordinates.
    pairs = find_coordinate_pairs(candidate_names) or find_coordinate_pairs(frame.columns)
    if pairs:
        # An explicit `crs` could refer to any of the pairs, so their rank does not resolve the ambiguity.
        alternatives = [f"{pair.x} and {pair.y}" for pair in pairs if pair.rank == pairs[0].rank or crs is not None]
        if len(alternatives) > 1:
            raise InputError(f"The coordinates could be {format_names(alternatives)}. Set `x` and `y` to one pair.")
        return _parse_xy_coordinates(parser, pairs[0].x, pairs[0].y, crs)

    if text_geometry_names := find_geometry_columns(frame, frame.columns):
        return _parse_geometry_coordinates(parser, text_geometry_names, candidate_names, crs)
    raise InputError(
        f"No coordinates were found among {format_names(frame.columns, 30)}. Set `x` and `y` to the coordinate "
        "columns, rename those columns to lon and lat or to x and y, or add a WKT column."
    )


def _convert_zones(parser: ColumnParser, candidate_names: Sequence[str], coordinates: Coordinates) -> Coordinates:
    """Return `coordinates` as longitudes and latitudes if a column gives them several zones, and else unchanged."""
    other_names = [name for name in candidate_names if name not in coordinates.names]
    converted = convert_mixed_zones(parser, other_names, coordinates.x, coordinates.y, coordinates.crs)
    if converted is None:
        return coordinates
    zone_name, longitudes, latitudes = converted
    x_name, y_name = coordinates.names
    return Coordinates(
        x=longitudes,
        y=latitudes,
        names=(f"{x_name} as lon", f"{y_name} as lat"),
        crs=LON_LAT,
        notes=(f"{zone_name!r} has several zones, so the coordinates were converted to longitude and latitude.",),
        source_names=(x_name, y_name, zone_name),
    )


def _assume_planar_crs(coordinates: Coordinates) -> Coordinates:
    """Return `coordinates`, which have no CRS, as planar metres. Raise AmbiguousCrsError if they could be degrees."""
    is_valid = ~np.isnan(coordinates.x + coordinates.y)
    names = " and ".join(map(repr, coordinates.names))
    degree_fraction = is_within_degree_range(coordinates.x, coordinates.y)[is_valid].mean()
    if degree_fraction > 0.9 and np.nanmedian(np.abs(coordinates.y)) <= 90:
        raise AmbiguousCrsError(
            f"{names} could be degrees or metres. Set `crs` to 'EPSG:4326' for longitude and latitude, "
            "or to 'planar' for metres."
        )
    check_single_zone(coordinates.x, coordinates.y, coordinates.names)
    note = f"{names} have no CRS, so they were read as planar metres."
    return coordinates._replace(crs=PLANAR, notes=(*coordinates.notes, note))


def find_coordinates(
    frame: Table, parser: ColumnParser, candidate_names: Sequence[str], x: str | None, y: str | None, crs: Any
) -> Coordinates:
    """Return the checked coordinates of `frame` from the columns `x` and `y`, or detect them if both are None.

    Detection prefers the columns in `candidate_names`. Coordinates without a CRS are assumed to be planar metres,
    unless they could be degrees, which raises AmbiguousCrsError.
    """
    if x is not None and y is not None:
        coordinates = _parse_xy_coordinates(parser, x, y, crs)
    elif x is None and y is None:
        coordinates = _detect_coordinates(frame, parser, candidate_names, crs)
    else:
        raise InputError("Set both `x` and `y`, or neither.")
    if np.isnan(coordinates.x + coordinates.y).all():
        return coordinates

    is_geographic = is_geographic_crs(coordinates.crs)
    is_false_origin = find_false_origins(coordinates.x, coordinates.y, is_geographic)
    if is_false_origin.any():
        note = f"The location (0, 0) is far from the others, so it was treated as missing ({is_false_origin.sum():,})."
        x_values = np.where(is_false_origin, np.nan, coordinates.x)
        coordinates = coordinates._replace(x=x_values, notes=(*coordinates.notes, note))
    real_values = parser.get_real_values(coordinates.names[0])
    check_mistyped_rows(coordinates.x, coordinates.y, coordinates.names, is_geographic, real_values)
    if is_geographic:
        return coordinates
    if coordinates.geometries is None:
        coordinates = _convert_zones(parser, candidate_names, coordinates)
    if coordinates.crs is None:
        return _assume_planar_crs(coordinates)
    has_degree_names = all(map(infer_geographic_axis, coordinates.names))
    check_degrees_are_not_projected(coordinates.x, coordinates.y, coordinates.names, coordinates.crs, has_degree_names)
    return coordinates
