"""Convert coordinates in a coordinate reference system (CRS) to locations with undistorted distances."""

from typing import Any, NamedTuple

import numpy as np

from farfold.errors import InputError
from farfold.space.locations import Locations
from farfold_kernels.arrays import Array

PLANAR = "planar"
LON_LAT = "EPSG:4326"
_SCALE_TOLERANCE = 0.01
_SCALE_PROBE_COUNT = 1000
_MAX_COORDINATE_METERS = 1e12


class ResolvedLocations(NamedTuple):
    """Locations, and a description of their distance metric for the user."""

    locations: Locations
    distance_description: str


def is_planar(crs: Any) -> bool:
    """Return whether `crs` is the string "planar", ignoring case and surrounding whitespace."""
    return isinstance(crs, str) and crs.strip().lower() == PLANAR


def is_within_degree_range(x: Array, y: Array) -> Array:
    """Return a mask of the points whose `x` is a valid longitude (-180 to 360) and whose `y` is a valid latitude."""
    return (x >= -180) & (x <= 360) & (np.abs(y) <= 90)


def _build_spherical_locations(x: Array, y: Array) -> Locations:
    """Validate longitudes `x` and latitudes `y` in degrees, and return them as locations on the sphere."""
    invalid_indices = np.flatnonzero(~is_within_degree_range(x, y))
    if len(invalid_indices):
        index = invalid_indices[0]
        raise InputError(
            f"({x[index]:.10g}, {y[index]:.10g}) is not a longitude and latitude in degrees "
            f"({len(invalid_indices):,} of {len(x):,} locations are out of range). "
            "If the columns are swapped, set `x` and `y`. If the coordinates are projected, set `crs` to their "
            "EPSG code, or to 'planar' for metres without a reference system."
        )
    return Locations(x, y, is_spherical=True)


def _build_planar_locations(x: Array, y: Array) -> Locations:
    """Validate `x` and `y` in metres, and return them as locations on a plane."""
    max_coordinate = max(np.abs(x).max(), np.abs(y).max())
    if max_coordinate > _MAX_COORDINATE_METERS:
        raise InputError(
            f"The coordinate {max_coordinate:.3g} is too large to be in metres. "
            "If it is a fill value for missing data, add it to `na_values`."
        )
    return Locations(x, y, is_spherical=False)


def parse_crs(crs: Any) -> Any:
    """Return `crs` as a `pyproj.CRS`. Raise InputError if it is unknown or has no horizontal axes."""
    import pyproj

    try:
        parsed_crs = pyproj.CRS.from_user_input(crs)
    except pyproj.exceptions.CRSError as error:
        raise InputError(
            f"crs {crs!r} is not known. Use a reference system code such as 'EPSG:32633', or 'planar'."
        ) from error
    if (parsed_crs.is_vertical and not parsed_crs.is_compound) or parsed_crs.is_geocentric:
        raise InputError(
            f"crs {parsed_crs.name} has no east and north axes. Use a geographic or projected reference system."
        )
    return parsed_crs


def is_geographic_crs(crs: Any) -> bool:
    """Return whether coordinates in `crs` are angles. It is False for None and for "planar"."""
    if isinstance(crs, str) and crs == LON_LAT:  # avoids importing pyproj
        return True
    return crs is not None and not is_planar(crs) and parse_crs(crs).is_geographic


def _unproject_coordinates(projected_crs: Any, x: Array, y: Array) -> tuple[Array, Array]:
    """Return the longitudes and latitudes, in degrees, of `x` and `y` in the `pyproj.CRS` `projected_crs`."""
    import pyproj

    longitude, latitude = pyproj.Proj(projected_crs)(x, y, inverse=True)
    if not np.isfinite(longitude + latitude).all():
        raise InputError(
            f"Some locations are outside the valid area of {projected_crs.name}. "
            "Check `crs`, and that x and y are not swapped."
        )
    return longitude, latitude


def _estimate_max_scale_error(projected_crs: Any, x: Array, y: Array) -> float:
    """Return the maximum relative distortion of distances by `projected_crs` at the points `x`, `y`."""
    import pyproj

    # The scale factor varies smoothly, so the extreme points and a strided subset of the others are sufficient.
    extreme_indices: list[np.intp] = []
    for axis in (x, y, x + y, x - y):
        extreme_indices += [axis.argmin(), axis.argmax()]
    stride = len(x) // _SCALE_PROBE_COUNT + 1
    probe_indices = np.r_[extreme_indices, 0 : len(x) : stride]
    longitude, latitude = _unproject_coordinates(projected_crs, x[probe_indices], y[probe_indices])
    factors = pyproj.Proj(projected_crs).get_factors(longitude, latitude)
    return float(np.abs(np.r_[factors.tissot_semimajor, factors.tissot_semiminor] - 1).max())


def locate(x: Array, y: Array, crs: Any, like: Locations | None = None) -> ResolvedLocations:
    """Convert coordinates in `crs` to locations, and choose between planar and great-circle distances.

    `x` is the eastward axis, regardless of the axis order of `crs`. Projected coordinates use planar distances unless
    the scale error of the projection exceeds 1%. If `like` is given, it must have been created from the same `crs`,
    and the result uses its distance metric.
    """
    if is_planar(crs):
        return ResolvedLocations(_build_planar_locations(x, y), "planar, in metres")
    if isinstance(crs, str) and crs == LON_LAT:  # avoids importing pyproj
        return ResolvedLocations(_build_spherical_locations(x, y), "great-circle, from longitude and latitude")

    parsed_crs = parse_crs(crs)
    unit_factor = parsed_crs.axis_info[0].unit_conversion_factor  # radians or metres per coordinate unit
    if parsed_crs.is_geographic:
        degrees_per_unit = round(np.degrees(unit_factor), 12)
        locations = _build_spherical_locations(x * degrees_per_unit, y * degrees_per_unit)
        return ResolvedLocations(locations, f"great-circle, from {parsed_crs.name}")
    if parsed_crs.is_projected and like is None:
        scale_error = _estimate_max_scale_error(parsed_crs, x, y)
        if scale_error > _SCALE_TOLERANCE:
            locations = _build_spherical_locations(*_unproject_coordinates(parsed_crs, x, y))
            description = f"great-circle, as the scale of {parsed_crs.name} is off by up to {scale_error:.0%} here"
            return ResolvedLocations(locations, description)
    if parsed_crs.is_projected and like is not None and like.is_spherical:
        locations = _build_spherical_locations(*_unproject_coordinates(parsed_crs, x, y))
        return ResolvedLocations(locations, "great-circle")
    locations = _build_planar_locations(x * unit_factor, y * unit_factor)
    return ResolvedLocations(locations, f"planar, in {parsed_crs.name}")
