"""Find the rows within buffers around a point. Points have shape (n, 3), and a buffer includes its boundary."""

from collections.abc import Iterator

import numpy as np

from farfold_kernels.arrays import Array, BufferRings
from farfold_kernels.cpu.distances import compute_squared_distance, find_distance_bin
from farfold_kernels.cpu.jit import jit_kernel, u64


@jit_kernel
def _sort_rows_by_ring(
    points: Array,
    center: int,
    squared_radii: Array,
    row_rings: Array,
    cursors: Array,
    next_ring_distances: Array,
    sorted_rows: Array,
) -> None:
    """Fill `sorted_rows` by a counting sort, with `row_rings` as scratch memory.

    `cursors` must be zeroed, and receives the size of each buffer. `next_ring_distances` must be infinite, and receives
    the minimum squared distance in the ring outside each buffer.
    """
    ring_count = len(squared_radii)
    max_squared_radius = squared_radii[-1]
    min_outside_distance = np.inf
    for row in range(len(points)):
        squared_distance = compute_squared_distance(points, row, center)
        if squared_distance > max_squared_radius:
            row_rings[row] = ring_count
            min_outside_distance = min(min_outside_distance, squared_distance)
            continue
        ring = find_distance_bin(squared_radii, squared_distance)
        row_rings[row] = ring
        cursors[u64(ring)] += 1
        if ring:
            next_ring_distances[u64(ring - 1)] = min(next_ring_distances[u64(ring - 1)], squared_distance)
    next_ring_distances[-1] = min_outside_distance
    offset = 0
    for ring in range(ring_count):
        ring_size = cursors[ring]
        cursors[ring] = offset
        offset += ring_size
    for row in range(len(points)):
        if row_rings[row] < ring_count:
            sorted_rows[u64(cursors[row_rings[row]])] = row
            cursors[row_rings[row]] += 1


def list_buffer_rings(points: Array, centers: Array, squared_radii: Array) -> Iterator[BufferRings]:
    """Yield the nested buffers around each row in `centers`. `squared_radii` has one ascending row for each centre."""
    row_rings = np.empty(len(points), np.uint16)
    sorted_rows = np.empty(len(points), np.uint32)
    for center, center_radii in zip(centers.tolist(), squared_radii, strict=True):
        buffer_sizes = np.zeros(len(center_radii), np.int64)
        next_ring_distances = np.full(len(center_radii), np.inf)
        _sort_rows_by_ring(points, center, center_radii, row_rings, buffer_sizes, next_ring_distances, sorted_rows)
        outside_distances = np.minimum.accumulate(next_ring_distances[::-1])[::-1]
        yield BufferRings(sorted_rows[: buffer_sizes[-1]].copy(), buffer_sizes, outside_distances)


@jit_kernel
def _flag_outside_rows(
    points: Array, centers: Array, squared_radius: float, rows: Array, starts: Array, stops: Array, flags: Array
) -> None:
    for center_index in range(len(centers)):
        for offset in range(starts[center_index], stops[center_index]):
            if compute_squared_distance(points, rows[offset], centers[center_index]) > squared_radius:
                flags[center_index] = True
                break


def has_rows_outside_buffer(
    points: Array, centers: Array, squared_radius: float, rows: Array, starts: Array, stops: Array
) -> Array:
    """Return, for each i, whether any of `rows[starts[i]:stops[i]]` is outside the buffer around row `centers[i]`."""
    flags = np.zeros(len(centers), bool)
    _flag_outside_rows(points, centers, squared_radius, rows, starts, stops, flags)
    return flags


def build_train_mask(row_count: int, withheld: Array) -> Array:
    """Return a boolean array of length `row_count` that is false at the `withheld` rows."""
    train_mask = np.ones(row_count, bool)
    train_mask[withheld] = False
    return train_mask
