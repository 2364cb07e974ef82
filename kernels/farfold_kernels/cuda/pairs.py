"""Launch the kernels that traverse a SpatialKDTree: variogram.cu, moran.cu and nearest.cu."""

from typing import Any

import cupy
import numpy as np

from farfold_kernels.arrays import (
    TILE_SIZE,
    Array,
    MoranInput,
    NeighborIndex,
    SpatialKDTree,
    VariogramInput,
    VariogramSums,
)
from farfold_kernels.cuda.memory import get_cached_device_array, run_in_batches
from farfold_kernels.cuda.program import BLOCK_SIZE, COLUMNS_PER_THREAD, WARP_SIZE, count_blocks, load_program

# This many blocks balance their unequal loads. The number is independent of the device, so the summation order is too.
_MAX_BLOCK_COUNT = 1 << 18
_TILES_PER_WARP = WARP_SIZE // TILE_SIZE
_BYTES_PER_QUERY = 40  # three coordinates, a label and a result


def _build_tree_arguments(tree: SpatialKDTree) -> dict[str, Any]:
    """Return the fields of the CUDA struct SpatialKDTree."""
    return {
        "coordinates": get_cached_device_array(tree.coordinates),
        "lower_bounds": get_cached_device_array(tree.lower_bounds),
        "upper_bounds": get_cached_device_array(tree.upper_bounds),
        "leaf_count": len(tree.lower_bounds) // 2,
    }


def compute_variogram_sums(variogram_input: VariogramInput, tiles: range) -> VariogramSums:
    """Return the sums by distance bin over the pairs whose lower slot is in `tiles`."""
    bin_count = len(variogram_input.squared_radii)
    column_count = len(variogram_input.values)
    sine, cosine, min_squared_cosine = variogram_input.sector
    column_group_count = count_blocks(column_count, COLUMNS_PER_THREAD)
    block_count = min(
        count_blocks(len(tiles), _TILES_PER_WARP), count_blocks(_MAX_BLOCK_COUNT, bin_count * column_group_count)
    )
    partial_sums = {
        "pair_counts": cupy.empty((bin_count, block_count), np.int64),
        "distance_sums": cupy.empty((bin_count, block_count), np.float64),
        "difference_sums": cupy.empty((bin_count, column_count, block_count), np.float64),
    }
    arguments = {
        **variogram_input._asdict(),
        **_build_tree_arguments(variogram_input.tree),
        **partial_sums,
        "sine": sine,
        "cosine": cosine,
        "min_squared_cosine": min_squared_cosine,
        "column_count": column_count,
        "start_tile": tiles.start,
        "stop_tile": tiles.stop,
        "tile_count": count_blocks(len(variogram_input.tree.order), TILE_SIZE),
    }
    is_simple = column_count == 1 and not variogram_input.is_robust and not min_squared_cosine
    program = load_program("variogram.cu", SPHERICAL=variogram_input.sphere_radius > 0, SIMPLE=is_simple)
    program.launch("compute_variogram_sums", (block_count, bin_count, column_group_count), WARP_SIZE, arguments)
    return VariogramSums(**{name: sums.get().sum(axis=-1) for name, sums in partial_sums.items()})


def compute_moran_sums(moran_input: MoranInput, tile_ranges: tuple[range, range]) -> tuple[Array, Array]:
    """Return the weighted sums for both `tile_ranges`, as `cpu.compute_moran_sums` defines them.

    The weight of a pair is computed once for each of its points, so that no two threads add to the same sum.
    """
    column_count = len(moran_input.values)
    program = load_program("moran.cu", SPHERICAL=moran_input.sphere_radius > 0)
    common_arguments = {
        **moran_input._asdict(),
        **_build_tree_arguments(moran_input.tree),
        "values": cupy.asarray(moran_input.values),
        "column_count": column_count,
    }

    def compute_sums(tiles: range, other_tiles: range, uses_higher_slots: bool) -> Array:
        sums = cupy.empty((column_count, 2, len(tiles) * TILE_SIZE), np.float64)
        arguments = common_arguments | {
            "sums": sums,
            "start_tile": tiles.start,
            "stop_tile": tiles.stop,
            "other_start_tile": other_tiles.start,
            "other_stop_tile": other_tiles.stop,
            "uses_higher_slots": uses_higher_slots,
        }
        grid = (count_blocks(len(tiles), _TILES_PER_WARP), count_blocks(column_count, COLUMNS_PER_THREAD))
        program.launch("compute_moran_sums", grid, WARP_SIZE, arguments)
        return sums.get()

    lower_tiles, higher_tiles = tile_ranges
    lower_sums = compute_sums(lower_tiles, higher_tiles, uses_higher_slots=True)
    higher_sums = compute_sums(higher_tiles, lower_tiles, uses_higher_slots=False)
    return lower_sums, higher_sums


def query_nearest_points(neighbor_index: NeighborIndex, queries: Array, query_labels: Array) -> Array:
    """Return the squared distance from each of the (n, 3) `queries` to the nearest point with another label, or inf."""

    def search_batch(batch: range) -> Array:
        squared_distances = cupy.empty(len(batch), np.float64)
        arguments = _build_tree_arguments(neighbor_index.tree) | {
            "labels": get_cached_device_array(neighbor_index.labels),
            "uniform_labels": get_cached_device_array(neighbor_index.uniform_labels),
            "queries": queries[batch.start : batch.stop],
            "query_labels": query_labels[batch.start : batch.stop],
            "squared_distances": squared_distances,
            "query_count": len(batch),
        }
        load_program("nearest.cu").launch("query_nearest_points", (count_blocks(len(batch)),), BLOCK_SIZE, arguments)
        return squared_distances.get()

    return np.concatenate([np.empty(0), *run_in_batches(len(queries), _BYTES_PER_QUERY, search_batch)])
