"""Compute the weighted sums over each point's neighbours, from which Moran's I and its variance follow.

The weight of a pair is computed once, and is added to the sums of both of its points.
"""

import numpy as np

from farfold_kernels.arrays import TILE_SIZE, Array, MoranInput
from farfold_kernels.cpu.distances import (
    compute_max_squared_distance,
    compute_min_squared_distance,
    compute_slot_distances,
    convert_chord_to_distance,
)
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline
from farfold_kernels.cpu.simd import LANE_COUNT, broadcast, get_lane_indices, load, select, store


@jit_llvm_inline
def _compute_weights(moran_input: MoranInput, start_slot: int, other_start_slot: int, weights: Array) -> None:
    """Fill the flat (TILE_SIZE, TILE_SIZE) `weights` between two tiles. It is 0 unless the other slot is higher."""
    for offset in range(0, TILE_SIZE * TILE_SIZE, LANE_COUNT):
        slot = start_slot + offset // TILE_SIZE
        other_slot = other_start_slot + offset % TILE_SIZE
        squared_chord = compute_slot_distances(moran_input.tree.coordinates, slot, other_slot)
        is_neighbor = (
            (squared_chord > moran_input.min_squared_distance)
            & (squared_chord <= moran_input.max_squared_distance)
            & (get_lane_indices() + other_slot > slot)
        )
        if moran_input.is_inverse_distance:
            weight = 1.0 / convert_chord_to_distance(squared_chord, moran_input.sphere_radius)
        else:
            weight = broadcast(1.0)
        store(weights, offset, select(is_neighbor, weight, 0.0))


@jit_llvm_inline
def _accumulate_tile_pair(
    values: Array,
    start_slot: int,
    other_start_slot: int,
    weights: Array,
    lane_sums: Array,
    other_sums: Array,
    other_offset: int,
) -> None:
    """Add the weighted `values` of one column to the sums of both tiles.

    `lane_sums` (2, TILE_SIZE, LANE_COUNT) belongs to the first tile. The other tile's part of `other_sums` (2, slots)
    starts at `other_offset`.
    """
    for j in range(0, TILE_SIZE, LANE_COUNT):
        other_values = load(values, other_start_slot + j)
        weighted_sum = broadcast(0.0)
        squared_weight_sum = broadcast(0.0)
        for i in range(TILE_SIZE):
            weight = load(weights, i * TILE_SIZE + j)
            weighted_value = weight * values[start_slot + i]
            weighted_other_values = weight * other_values
            weighted_sum += weighted_value
            squared_weight_sum += weight * weighted_value
            lane_offset = i * LANE_COUNT
            store(lane_sums, lane_offset, load(lane_sums, lane_offset) + weighted_other_values)
            lane_offset += TILE_SIZE * LANE_COUNT
            store(lane_sums, lane_offset, load(lane_sums, lane_offset) + weight * weighted_other_values)
        offset = other_offset + j
        store(other_sums, offset, load(other_sums, offset) + weighted_sum)
        offset += other_sums.shape[1]
        store(other_sums, offset, load(other_sums, offset) + squared_weight_sum)


@jit_kernel
def _accumulate_tiles(
    moran_input: MoranInput, start_tile: int, other_start_tile: int, lane_sums: Array, other_sums: Array, weights: Array
) -> None:
    """Accumulate each pair of tiles whose bounding boxes allow a non-zero weight."""
    leaf_count = len(moran_input.tree.lower_bounds) // 2
    lower = moran_input.tree.lower_bounds[leaf_count:]
    upper = moran_input.tree.upper_bounds[leaf_count:]
    for tile in range(start_tile, start_tile + len(lane_sums)):
        for other_tile in range(max(tile, other_start_tile), other_start_tile + other_sums.shape[2] // TILE_SIZE):
            min_distance = compute_min_squared_distance(lower[tile], upper[tile], lower[other_tile], upper[other_tile])
            if min_distance > moran_input.max_squared_distance:
                continue
            max_distance = compute_max_squared_distance(lower[tile], upper[tile], lower[other_tile], upper[other_tile])
            if max_distance <= moran_input.min_squared_distance:
                continue
            _compute_weights(moran_input, tile * TILE_SIZE, other_tile * TILE_SIZE, weights)
            for column in range(len(moran_input.values)):
                _accumulate_tile_pair(
                    moran_input.values[column],
                    tile * TILE_SIZE,
                    other_tile * TILE_SIZE,
                    weights,
                    lane_sums[tile - start_tile, column],
                    other_sums[column],
                    (other_tile - other_start_tile) * TILE_SIZE,
                )


def compute_moran_sums(moran_input: MoranInput, tile_ranges: tuple[range, range]) -> tuple[Array, Array]:
    """Sum over the pairs whose lower slot is in `tile_ranges[0]` and whose higher slot is in `tile_ranges[1]`.

    Return a float64 array (columns, 2, slots) for each range. It holds each point's sum of weight * neighbour's value,
    and its sum of weight^2 * neighbour's value.
    """
    tiles, other_tiles = tile_ranges
    column_count = len(moran_input.values)
    lane_sums = np.zeros((len(tiles), column_count, 2, TILE_SIZE, LANE_COUNT))
    other_sums = np.zeros((column_count, 2, len(other_tiles) * TILE_SIZE))
    weights = np.empty(TILE_SIZE * TILE_SIZE)
    _accumulate_tiles(moran_input, tiles.start, other_tiles.start, lane_sums, other_sums, weights)
    sums = np.moveaxis(lane_sums @ np.ones(LANE_COUNT), 0, 2).reshape(column_count, 2, -1)
    return sums, other_sums
