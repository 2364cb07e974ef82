"""Launch the kernels of buffers.cu."""

from collections.abc import Iterator
from typing import Any

import cupy
import numpy as np

from farfold_kernels.arrays import Array, BufferRings
from farfold_kernels.cuda.memory import get_cached_device_array
from farfold_kernels.cuda.program import BLOCK_SIZE, WARP_SIZE, count_blocks, load_program

MAX_ROWS_PER_LAUNCH = 1 << 24  # bounds the memory of the lists, on the device and the host


def _list_ring_rows(arguments: dict[str, Any], ring_sizes: Array) -> list[Array]:
    """Return the rows in each centre's largest buffer, sorted by ring."""
    ring_starts = np.cumsum(ring_sizes) - ring_sizes.ravel()
    lists = {"cursors": cupy.asarray(ring_starts), "rows": cupy.empty(int(ring_sizes.sum()), np.uint32)}
    load_program("buffers.cu").launch("list_ring_rows", (len(ring_sizes),), WARP_SIZE, arguments | lists)
    return np.split(lists["rows"].get(), np.cumsum(ring_sizes.sum(axis=1))[:-1])


def list_buffer_rings(points: Array, centers: Array, squared_radii: Array) -> Iterator[BufferRings]:
    """Yield the nested buffers around each row in `centers`. `squared_radii` has one ascending row for each centre."""
    arguments = {
        "points": get_cached_device_array(points),
        "centers": centers,
        "squared_radii": squared_radii,
        "row_count": len(points),
        "ring_count": squared_radii.shape[1],
    }
    counts = {
        "ring_sizes": cupy.zeros(squared_radii.shape, np.int64),
        "min_distance_bits": cupy.asarray(np.full(squared_radii.shape, np.inf).view(np.uint64)),
    }
    load_program("buffers.cu").launch("count_ring_rows", (len(centers),), WARP_SIZE, arguments | counts)
    ring_sizes = counts["ring_sizes"].get()
    buffer_sizes = np.cumsum(ring_sizes, axis=1)
    ring_distances = counts["min_distance_bits"].get().view(np.float64)
    outside_distances = np.minimum.accumulate(ring_distances[:, ::-1], axis=1)[:, ::-1]

    launch_indices = np.cumsum(buffer_sizes[:, -1]) // MAX_ROWS_PER_LAUNCH
    for launch_index in np.unique(launch_indices):
        batch = launch_indices == launch_index
        batch_arguments = arguments | {"centers": centers[batch], "squared_radii": squared_radii[batch]}
        rows = _list_ring_rows(batch_arguments, ring_sizes[batch])
        yield from map(BufferRings._make, zip(rows, buffer_sizes[batch], outside_distances[batch], strict=True))


def has_rows_outside_buffer(
    points: Array, centers: Array, squared_radius: float, rows: Array, starts: Array, stops: Array
) -> Array:
    """Return, for each i, whether any of `rows[starts[i]:stops[i]]` is outside the buffer around row `centers[i]`."""
    flags = cupy.empty(len(centers), bool)
    arguments = {
        "points": get_cached_device_array(points),
        "centers": centers,
        "squared_radius": squared_radius,
        "rows": rows,
        "starts": starts,
        "stops": stops,
        "flags": flags,
    }
    load_program("buffers.cu").launch("has_rows_outside_buffer", (len(centers),), WARP_SIZE, arguments)
    return flags.get()


def build_train_mask(row_count: int, withheld: Array) -> Array:
    """Return a boolean array that is false at the `withheld` rows. It stays on the device, with the table to filter."""
    train_mask = cupy.ones(row_count, bool)
    arguments = {"withheld": withheld, "train_mask": train_mask, "withheld_count": len(withheld)}
    load_program("buffers.cu").launch("build_train_mask", (count_blocks(len(withheld)),), BLOCK_SIZE, arguments)
    return train_mask
