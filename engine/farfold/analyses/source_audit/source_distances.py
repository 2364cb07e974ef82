"""The distance of each sample from the reference source, or from a boundary."""

import os
from typing import Any, NamedTuple

import numpy as np

from farfold.analyses.source_audit.labels import Sources
from farfold.errors import InputError
from farfold.execution.nearest import compute_nearest_squared
from farfold.execution.runner import Runner
from farfold.io.inputs import make_pyogrio_path, resolve_file
from farfold.samples.samples import Samples
from farfold.space.crs import locate
from farfold.space.locations import Locations
from farfold.space.units import floor_to_round_number, format_distance
from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

_EDGE_POINT_COUNT = 100_000  # so a distance is overestimated by at most 1/200,000 of the perimeter


class _Boundary(NamedTuple):
    shape: Any  # one Shapely polygon or multipolygon
    crs: Any  # None if it is not stated


def _compute_nearest_distances(samples: Samples, targets: Locations, runner: Runner) -> Array:
    """Return the distance in metres from each sample to the nearest of `targets`."""
    index = build_neighbor_index(build_kd_tree(targets.unique_locations.points))
    return samples.locations.to_meters(compute_nearest_squared(index, samples.locations.points, runner))


def _read_boundary(boundary: Any) -> _Boundary:
    """Return the union of the polygons in a file, a GeoPandas object or a Shapely geometry."""
    import geopandas
    import shapely

    if isinstance(boundary, str | os.PathLike):
        try:
            boundary = geopandas.read_file(make_pyogrio_path(resolve_file(boundary)))
        except RuntimeError as error:
            raise InputError(f"`boundary` cannot be read ({error}). Check the path and the file.") from error
    if isinstance(boundary, shapely.Geometry):
        boundary = geopandas.GeoSeries([boundary])
    geometries = getattr(boundary, "geometry", None)
    if not isinstance(geometries, geopandas.GeoSeries) or not (shapely.area(geometries.to_numpy()) > 0).any():
        raise InputError("`boundary` holds no polygon. Give a polygon file, a GeoPandas table or a Shapely shape.")
    # Repairing a polygon can give a collection that contains a multipolygon, so two levels are unpacked.
    parts = shapely.get_parts(shapely.get_parts(shapely.make_valid(geometries.dropna().to_numpy())))
    return _Boundary(shapely.union_all(parts[shapely.area(parts) > 0]), geometries.crs)


def _compute_boundary_distances(samples: Samples, boundary: _Boundary, runner: Runner) -> Array:
    """Return the distance in metres from each sample to `boundary`, or 0 if the sample is inside it."""
    import shapely

    from farfold.io.rasters.grid import transform_coordinates

    shape, crs = boundary
    edge_points = shapely.get_coordinates(shapely.segmentize(shape, shape.length / _EDGE_POINT_COUNT))
    edge_x, edge_y = transform_coordinates(edge_points[:, 0], edge_points[:, 1], crs, samples.crs)
    if np.isnan(edge_x).any():
        raise InputError(
            "Part of `boundary` cannot be transformed to the samples' reference system. Check `crs`, or crop it."
        )
    edge_locations = locate(edge_x, edge_y, samples.crs, like=samples.locations)[0]
    distances = _compute_nearest_distances(samples, edge_locations, runner)
    sample_x, sample_y = samples.coordinates.to_numpy().T
    distances[shapely.intersects_xy(shape, *transform_coordinates(sample_x, sample_y, samples.crs, crs))] = 0
    if distances.min() > samples.locations.extent:
        raise InputError(
            f"`boundary` lies {format_distance(distances.min())} from the nearest sample. Check its reference system."
        )
    return distances


def compute_source_distances(samples: Samples, sources: Sources, boundary: Any, runner: Runner) -> Array:
    """Return each sample's distance in metres from `boundary`, or else from the reference source's samples.

    The samples of the reference source always have the distance 0.
    """
    is_reference = sources.codes == sources.reference_index
    if boundary is None:
        return _compute_nearest_distances(samples, samples.locations.take(np.flatnonzero(is_reference)), runner)
    return np.where(is_reference, 0, _compute_boundary_distances(samples, _read_boundary(boundary), runner))


def choose_distance_limits(distances: Array) -> Array:
    """Return the quartiles of `distances`, rounded down to round numbers."""
    quartiles = np.quantile(distances, [0.25, 0.5, 0.75])
    return np.unique([floor_to_round_number(quartile) if quartile else 0.0 for quartile in quartiles])
