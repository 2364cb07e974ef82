"""Samples that cover an area: polygons, multi-points and circular plots."""

from typing import Any

import numpy as np
import pandas as pd
import pyproj
import shapely

from farfold.errors import MAX_ROWS, InputError
from farfold.io.rasters.grid import Grid, is_unknown_crs, transform_coordinates
from farfold.io.rasters.opening import align_stack
from farfold.io.rasters.polygon_cells import average_over_polygons, iterate_coverage, to_cell_coordinates
from farfold.io.rasters.stack import Stack
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array

_CIRCLE_VERTEX_COUNT = 32
_CIRCLE_BATCH_SIZE = 20_000
_CENTER_OFFSET = 0.5 + 1e-7  # in cells. The excess assigns a centre on a shared edge to exactly one polygon.
_FULL_COVERAGE = 1 - 1e-6


def _build_circles(x: Array, y: Array, crs: Any, diameter: float) -> Array:
    """Return polygons in `crs` that are circles on the ground, with `diameter` in metres, around `x` and `y`."""
    centers = np.column_stack([x, y])
    # The vertices lie slightly outside the circle, so that the polygon has the area of the circle.
    step = 2 * np.pi / _CIRCLE_VERTEX_COUNT
    radius = diameter / 2 * np.sqrt(step / np.sin(step))
    east, north = radius * np.eye(2)[:, None]
    geodetic_crs = None if is_unknown_crs(crs) else pyproj.CRS.from_user_input(crs).geodetic_crs
    if geodetic_crs is not None:
        longitudes, latitudes = transform_coordinates(x, y, crs, geodetic_crs)
        geod = pyproj.Geod(ellps="WGS84")
        offsets = []
        for azimuth in (90, 0):
            ends = geod.fwd(longitudes, latitudes, np.full(len(x), azimuth), np.full(len(x), radius))
            end_longitudes = longitudes + (ends[0] - longitudes + 180) % 360 - 180
            offsets.append(np.column_stack(transform_coordinates(end_longitudes, ends[1], geodetic_crs, crs)) - centers)
        east, north = offsets
    angles = step * np.arange(_CIRCLE_VERTEX_COUNT)[:, None]
    vertices = centers[:, None] + np.cos(angles) * east[:, None] + np.sin(angles) * north[:, None]
    return np.asarray(shapely.polygons(vertices))


def covers_areas(samples: Samples) -> bool:
    """Return whether rasters are averaged over footprints or polygons for `samples`, instead of read at points."""
    return samples.footprint is not None or samples.geometries is not None


def read_sample_values(stack: Stack, samples: Samples) -> Array:
    """Return the (samples, bands) values of `stack`: the cell at a point, and the mean over a polygon or footprint."""
    if samples.grid is not None:
        stack = align_stack(stack, samples.grid, "the raster of the target")
    x, y = samples.coordinates.to_numpy().T
    values = stack.sample_points(x, y, samples.crs)
    is_polygon = np.zeros(len(samples), bool)
    if samples.geometries is not None:
        is_polygon = shapely.get_dimensions(samples.geometries) == 2
        values[is_polygon] = average_over_polygons(stack, samples.geometries[is_polygon], samples.crs)
    if samples.footprint is not None:
        # Circles are built in the CRS of the rasters, so that only their centres are transformed.
        crs = stack.crs or samples.crs
        x, y = transform_coordinates(x, y, samples.crs, crs)
        point_indices = np.flatnonzero(~is_polygon & ~np.isnan(x))
        point_indices = point_indices[np.argsort(y[point_indices])]  # so that each batch reads one strip of the rasters
        for start in range(0, len(point_indices), _CIRCLE_BATCH_SIZE):
            batch = point_indices[start : start + _CIRCLE_BATCH_SIZE]
            values[batch] = average_over_polygons(
                stack, _build_circles(x[batch], y[batch], crs, samples.footprint), crs
            )
    return values


def _find_cell_centers(polygons: Array, crs: Any, grid: Grid) -> tuple[Array, Array]:
    """Return the centres of the cells of `grid` that `polygons` contain, as points in `crs`, and their polygons."""
    cell_polygons = to_cell_coordinates(polygons, crs, grid)
    cell_count = shapely.area(shapely.clip_by_rect(cell_polygons, 0, 0, grid.shape[1], grid.shape[0])).sum()
    if cell_count > MAX_ROWS:
        raise InputError(
            f"The polygons cover about {cell_count:,.0f} cells, but the limit is {MAX_ROWS:,} samples. "
            "Use smaller polygons, or points inside them."
        )
    shapely.prepare(cell_polygons)
    batches = [np.empty((3, 0), int)]
    for indices, rows, columns, fractions in iterate_coverage(cell_polygons, grid):
        is_inside = fractions > _FULL_COVERAGE
        is_partial = ~is_inside
        is_inside[is_partial] = shapely.contains_xy(
            cell_polygons[indices[is_partial]], columns[is_partial] + _CENTER_OFFSET, rows[is_partial] + _CENTER_OFFSET
        )
        batches.append(np.array([indices, rows, columns])[:, is_inside])
    # Two parts of one polygon can overlap the same cell.
    indices, rows, columns = pd.DataFrame(np.concatenate(batches, axis=1).T).drop_duplicates().to_numpy().T
    x, y = transform_coordinates(*grid.to_xy(rows + 0.5, columns + 0.5), grid.crs, crs)
    return shapely.points(x, y), indices


def expand_geometries(frame: pd.DataFrame, samples: Samples, grid: Grid) -> tuple[pd.DataFrame, Array] | None:
    """Repeat each row of `frame` for the points of a multi-point, or for the cells of a polygon that has a class.

    `samples` was built from `frame`. Return the new table and the original row of each of its rows, or None if no row
    has such a geometry. A polygon that contains no cell centre gives one point inside it.
    """
    if samples.geometries is None:
        return None
    geometries = samples.geometries
    is_multipoint = shapely.get_type_id(geometries) == shapely.GeometryType.MULTIPOINT
    is_class_polygon = (shapely.get_dimensions(geometries) == 2) & samples.problem.is_classification
    if not (is_multipoint | is_class_polygon).any():
        return None
    points, multipoint_indices = shapely.get_parts(geometries[is_multipoint], return_index=True)
    centers, polygon_indices = _find_cell_centers(geometries[is_class_polygon], samples.crs, grid)
    expanded_rows = np.r_[
        samples.rows[is_multipoint][multipoint_indices], samples.rows[is_class_polygon][polygon_indices]
    ]

    single_geometries = np.full(len(frame), None)
    single_geometries[samples.rows] = geometries
    single_geometries[samples.rows[is_class_polygon]] = shapely.point_on_surface(geometries[is_class_polygon])
    single_rows = np.setdiff1d(np.arange(len(frame)), expanded_rows)
    rows = np.r_[single_rows, expanded_rows]
    order = np.argsort(rows, kind="stable")
    new_geometries = np.concatenate([single_geometries[single_rows], points, centers])[order]

    import geopandas

    geometry_name = samples.coordinates.columns[0].removesuffix(" x")
    table = pd.DataFrame(frame).take(rows[order]).reset_index(drop=True)
    table[geometry_name] = geopandas.GeoSeries(new_geometries, crs=None if is_unknown_crs(samples.crs) else samples.crs)
    return geopandas.GeoDataFrame(table, geometry=geometry_name), rows[order]
