"""Find the cells that polygons cover, with exact coverage fractions, and average bands over them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
import shapely

from farfold.io.rasters.band_kinds import decode_directions, encode_directions, infer_band_kind
from farfold.io.rasters.grid import Grid
from farfold.io.rasters.resampling import get_native_source
from farfold.io.rasters.sources import Band, read_cells
from farfold.io.rasters.stack import Stack
from farfold_kernels.arrays import Array

_BATCH_CELL_COUNT = 1 << 20
_CELLS_PER_VERTEX = 4  # the memory of a vertex, in cells of a bounding box
_MIN_COVERAGE = 1e-6  # a smaller fraction of a cell is a rounding error along a shared edge


class Coverage(NamedTuple):
    """Pairs of a polygon and a cell that it overlaps."""

    polygon_indices: Array
    rows: Array
    columns: Array
    fractions: Array  # of the cell's area


def _enumerate_repeats(counts: Array) -> tuple[Array, Array]:
    """Return each index of `counts` as often as its count, and the rank of each repeat from 0."""
    indices = np.repeat(np.arange(len(counts)), counts)
    return indices, np.arange(len(indices)) - (np.cumsum(counts) - counts)[indices]


def to_cell_coordinates(geometries: Array, crs: object, grid: Grid) -> Array:
    """Return `geometries`, which are in `crs`, as valid geometries with (column, row) coordinates on `grid`."""
    points, owners = shapely.get_coordinates(geometries, return_index=True)
    rows, columns = grid.to_fractional_rowcol(points[:, 0], points[:, 1], crs)
    if grid.is_geographic and grid.transform.a:
        # Each longitude is wrapped separately, which would stretch a geometry on the seam around the globe.
        period = 360 / abs(grid.transform.a)
        steps = np.where(np.diff(owners, prepend=-1) == 0, np.diff(np.nan_to_num(columns), prepend=0), 0)
        wrap_counts = np.cumsum(np.round(steps / period))
        columns -= period * (wrap_counts - wrap_counts[np.searchsorted(owners, owners)])
    transformed = shapely.set_coordinates(geometries.copy(), np.nan_to_num(np.column_stack([columns, rows])))
    transformed[owners[np.isnan(columns + rows)]] = shapely.Polygon()
    is_invalid = ~shapely.is_valid(transformed)
    transformed[is_invalid] = shapely.make_valid(transformed[is_invalid], method="structure", keep_collapsed=False)
    return np.asarray(transformed)


def _split_into_pieces(polygons: Array, grid: Grid) -> tuple[Array, Array]:
    """Return single polygons within `grid` whose bounding boxes fit in a batch, and their indices in `polygons`."""
    pieces, indices = shapely.get_parts(polygons, return_index=True)
    left, top, right, bottom = shapely.bounds(pieces).T
    height, width = grid.shape
    is_inside = (left >= 0) & (top >= 0) & (right <= width) & (bottom <= height)
    is_ready = is_inside & ((right - left + 3) * (bottom - top + 2) <= _BATCH_CELL_COUNT)
    needs_cutting = ~is_ready & (right > 0) & (bottom > 0) & (left < width) & (top < height)

    top = top[needs_cutting].clip(0, height)
    bottom = bottom[needs_cutting].clip(0, height)
    strip_heights = np.ceil(_BATCH_CELL_COUNT / np.minimum(right - left + 3, width)[needs_cutting])
    cut_indices, ranks = _enumerate_repeats(np.ceil((bottom - np.floor(top)) / strip_heights).astype(int))
    strip_tops = np.floor(top)[cut_indices] + ranks * strip_heights[cut_indices]
    strips = shapely.box(0, strip_tops, width, np.minimum(strip_tops + strip_heights[cut_indices], height))
    cut_pieces, strip_indices = shapely.get_parts(
        shapely.intersection(pieces[needs_cutting][cut_indices], strips), return_index=True
    )
    pieces = np.concatenate([pieces[is_ready], cut_pieces])
    indices = np.concatenate([indices[is_ready], indices[needs_cutting][cut_indices][strip_indices]])
    has_area = shapely.area(pieces) > 0
    order = np.argsort(shapely.bounds(pieces[has_area])[:, 1])  # so that each batch reads one strip of the raster
    return pieces[has_area][order], indices[has_area][order]


def _split_edges(starts: Array, ends: Array) -> tuple[Array, Array, Array]:
    """Cut the (n, 2) edges where they cross a cell border. Return the edge index, start and end of each segment."""
    edge_count = len(starts)
    edge_indices = [np.arange(edge_count)]
    positions = [np.zeros(edge_count)]
    for start, end in zip(starts.T, ends.T, strict=True):
        first_border = np.floor(np.minimum(start, end)) + 1
        indices, ranks = _enumerate_repeats((np.ceil(np.maximum(start, end)) - first_border).clip(0).astype(int))
        edge_indices.append(indices)
        positions.append((first_border[indices] + ranks - start[indices]) / (end - start)[indices])
    # Positions are below 1, so one key sorts by edge and then along it. Most keys are already in order.
    order = np.argsort(np.concatenate(edge_indices) + np.concatenate(positions) / 2, kind="stable")
    indices = np.concatenate(edge_indices)[order]
    start_positions = np.concatenate(positions)[order]
    end_positions = np.where(np.diff(indices, append=-1) == 0, np.roll(start_positions, -1), 1)
    directions = (ends - starts)[indices]
    origins = starts[indices]
    return indices, origins + start_positions[:, None] * directions, origins + end_positions[:, None] * directions


def _compute_coverage(pieces: Array) -> Coverage:
    """Return the cells that single polygons overlap, by Green's theorem.

    A segment of the boundary within one cell adds its signed height to all cells to its right in the same row, and to
    the part of its own cell that is to its right. The rows of all bounding boxes lie end to end in one array, so one
    cumulative sum gives every fraction.
    """
    left, top, right, bottom = np.floor(shapely.bounds(pieces)).astype(np.int64).T
    widths = right - left + 2
    sizes = widths * (bottom - top + 1)
    offsets = np.cumsum(sizes) - sizes
    rings, ring_owners = shapely.get_rings(shapely.orient_polygons(pieces, exterior_cw=True), return_index=True)
    vertices, vertex_rings = shapely.get_coordinates(rings, return_index=True)
    is_edge = vertex_rings[:-1] == vertex_rings[1:]
    edge_indices, starts, ends = _split_edges(vertices[:-1][is_edge], vertices[1:][is_edge])

    owners = ring_owners[vertex_rings[:-1][is_edge]][edge_indices]
    middle_x, middle_y = ((starts + ends) / 2).T
    columns = np.floor(middle_x).astype(np.int64).clip(left[owners], right[owners])
    rows = np.floor(middle_y).astype(np.int64).clip(top[owners], bottom[owners])
    cell_indices = offsets[owners] + (rows - top[owners]) * widths[owners] + columns - left[owners]
    heights = ends[:, 1] - starts[:, 1]
    increments = np.bincount(cell_indices, heights * (columns + 1 - middle_x), sizes.sum())
    increments += np.bincount(cell_indices + 1, heights * (middle_x - columns), sizes.sum())
    fractions = np.cumsum(increments)

    all_owners = np.repeat(np.arange(len(pieces)), sizes)
    # The threshold is relative for a polygon that is smaller than a cell.
    covered_indices = np.flatnonzero(
        fractions > _MIN_COVERAGE * np.minimum(shapely.area(pieces), 1)[all_owners] + 1e-11
    )
    owners = all_owners[covered_indices]
    row_offsets, column_offsets = np.divmod(covered_indices - offsets[owners], widths[owners])
    return Coverage(owners, top[owners] + row_offsets, left[owners] + column_offsets, fractions[covered_indices])


def iterate_coverage(polygons: Array, grid: Grid) -> Iterator[Coverage]:
    """Yield the cells that `polygons`, from `to_cell_coordinates`, overlap, in batches of a limited size."""
    pieces, polygon_indices = _split_into_pieces(polygons, grid)
    left, top, right, bottom = shapely.bounds(pieces).T
    costs = (right - left + 3) * (bottom - top + 2) + _CELLS_PER_VERTEX * shapely.get_num_coordinates(pieces)
    batch_starts = np.flatnonzero(np.diff(np.cumsum(costs) // _BATCH_CELL_COUNT)) + 1
    for batch in np.split(np.arange(len(pieces)), batch_starts) if len(pieces) else []:
        coverage = _compute_coverage(pieces[batch])
        yield coverage._replace(polygon_indices=polygon_indices[batch][coverage.polygon_indices])


def infer_band_kinds(stack: Stack) -> list[Band]:
    """Return the bands of `stack`, marked as directions or as classes where their names and values say so."""
    return [infer_band_kind(get_native_source(source), band) for source, band in stack.layers]


def average_over_polygons(stack: Stack, polygons: Array, crs: object) -> Array:
    """Return the (polygons, bands) area-weighted means of the valid cells, with NaN where there are none.

    A categorical band gives the class with the largest area, and a band of directions gives their circular mean.
    """
    bands = infer_band_kinds(stack)
    sums = np.zeros((len(bands), 2, len(polygons)))
    weight_sums = np.zeros((len(bands), len(polygons)))
    class_areas: list[list[pd.Series]] = [[] for _ in bands]
    for indices, rows, columns, weights in iterate_coverage(to_cell_coordinates(polygons, crs, stack.grid), stack.grid):
        if stack.grid.is_geographic:
            weights = weights * np.cos(stack.grid.to_xy(rows + 0.5, columns + 0.5)[1] * stack.grid.unit)
        band_values = (values for group in stack.group_by_source() for values in read_cells(*group, rows, columns))
        for index, (band, values) in enumerate(zip(bands, band_values, strict=True)):
            is_valid = ~np.isnan(values)
            if band.categorical:
                class_areas[index].append(pd.Series(weights).groupby([indices, values]).sum())
                continue
            components = encode_directions(band, values[is_valid]) if band.angle_range else [values[is_valid]]
            for component_sums, component in zip(sums[index], components, strict=False):
                np.add.at(component_sums, indices[is_valid], weights[is_valid] * component)
            np.add.at(weight_sums[index], indices[is_valid], weights[is_valid])

    means = sums / np.where(weight_sums > 0, weight_sums, np.nan)[:, None]
    for band, band_means, batches in zip(bands, means, class_areas, strict=True):
        if band.angle_range:
            band_means[0] = decode_directions(band, band_means)
        elif batches:
            areas = pd.concat(batches).groupby(level=[0, 1]).sum().sort_values(ascending=False, kind="stable")
            largest = areas.index[~areas.index.get_level_values(0).duplicated()]
            band_means[0, largest.get_level_values(0)] = largest.get_level_values(1)
    return np.asarray(means[:, 0].T)
