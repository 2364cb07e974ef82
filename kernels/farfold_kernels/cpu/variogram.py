"""Compute sums over all pairs of points, by distance bin.

Each tile of points traverses the k-d tree. A node beyond the last bin is skipped. A node that lies within one bin needs
only its moments and the sum of the distances. The remaining pairs are evaluated tile against tile, one bin at a time.
"""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import TILE_SIZE, Array, VariogramInput, VariogramSums
from farfold_kernels.cpu.distances import (
    compute_max_squared_distance,
    compute_min_squared_distance,
    compute_slot_distances,
    compute_squared_norm,
    convert_chord_to_distance,
    find_distance_bin,
)
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline
from farfold_kernels.cpu.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast,
    compute_sqrt,
    get_lane_indices,
    load,
    select,
    store,
)

_PAIRS_PER_TILE_PAIR = TILE_SIZE * TILE_SIZE
_STACK_CAPACITY = 64  # exceeds the depth of any tree


class _Accumulator(NamedTuple):
    """The fields of VariogramSums with a partial sum in each SIMD lane, and scratch memory."""

    pair_counts: Array  # int64 (bins, LANE_COUNT)
    distance_sums: Array  # float64 (bins, LANE_COUNT)
    difference_sums: Array  # float64 (bins, columns, LANE_COUNT)
    pair_distances: Array  # float64 (2 * _PAIRS_PER_TILE_PAIR): the squared chords of two tiles, then their distances
    node_stack: Array  # int64 (_STACK_CAPACITY, 2): a node to visit, and its number of slots


@jit_llvm_inline
def _is_in_sector(inputs: VariogramInput, slot: int, other_slot: int) -> SimdVector:
    """Return a mask of the pairs whose direction is in the sector. On a sphere, the bearing is at the midpoint."""
    coordinates = inputs.tree.coordinates
    sine, cosine, min_squared_cosine = inputs.sector
    x = load(coordinates, other_slot)
    y = load(coordinates, coordinates.shape[1] + other_slot)
    z = load(coordinates, 2 * coordinates.shape[1] + other_slot)
    east = x - coordinates[0, slot]
    north = y - coordinates[1, slot]
    if inputs.sphere_radius:
        x_sum = x + coordinates[0, slot]
        y_sum = y + coordinates[1, slot]
        z_sum = z + coordinates[2, slot]
        east = north * x_sum - east * y_sum
        north = (z - coordinates[2, slot]) * compute_sqrt(compute_squared_norm(x_sum, y_sum, z_sum))
    projection = east * sine + north * cosine
    return (east * east + north * north) * min_squared_cosine <= projection * projection


@jit_llvm_inline
def _accumulate_node(
    inputs: VariogramInput, sums: _Accumulator, tile: int, node: int, start_slot: int, slot_count: int, bin_index: int
) -> None:
    """Add all pairs between `tile` and `node` from their moments. Every pair must be in the bin `bin_index`."""
    leaf = len(inputs.tree.lower_bounds) // 2 + tile
    distance_sum = broadcast(0.0)
    for other_slot in range(start_slot, start_slot + slot_count, LANE_COUNT):
        for slot in range(tile * TILE_SIZE, (tile + 1) * TILE_SIZE):
            squared_chord = compute_slot_distances(inputs.tree.coordinates, slot, other_slot)
            distance_sum += convert_chord_to_distance(squared_chord, inputs.sphere_radius)
    bin_offset = bin_index * LANE_COUNT
    store(sums.distance_sums, bin_offset, load(sums.distance_sums, bin_offset) + distance_sum)
    pair_count = TILE_SIZE * slot_count
    sums.pair_counts[bin_index, 0] += pair_count
    for column in range(len(inputs.values)):
        mean_difference = inputs.means[leaf, column] - inputs.means[node, column]
        mean_square = inputs.variances[leaf, column] + inputs.variances[node, column] + mean_difference**2
        sums.difference_sums[bin_index, column, 0] += pair_count * mean_square


@jit_llvm_inline
def _accumulate_tile_pair(
    inputs: VariogramInput, sums: _Accumulator, start_slot: int, other_start_slot: int, start_bin: int, stop_bin: int
) -> None:
    """Add all pairs between the tiles that start at two slots. A squared chord of NaN excludes a pair from all bins."""
    pair_distances = sums.pair_distances
    values = inputs.values
    for offset in range(0, _PAIRS_PER_TILE_PAIR, LANE_COUNT):
        slot = start_slot + offset // TILE_SIZE
        other_slot = other_start_slot + offset % TILE_SIZE
        squared_chord = compute_slot_distances(inputs.tree.coordinates, slot, other_slot)
        squared_chord = select(get_lane_indices() + other_slot > slot, squared_chord, np.nan)
        if inputs.sector[2]:
            squared_chord = select(_is_in_sector(inputs, slot, other_slot), squared_chord, np.nan)
        store(pair_distances, offset, squared_chord)
        distance = convert_chord_to_distance(squared_chord, inputs.sphere_radius)
        store(pair_distances, _PAIRS_PER_TILE_PAIR + offset, distance)
    for bin_index in range(start_bin, stop_bin):
        lower_edge = inputs.squared_radii[bin_index - 1] if bin_index else -1.0
        upper_edge = inputs.squared_radii[bin_index]
        for column in range(len(values)):
            pair_count = broadcast(0)
            distance_sum = broadcast(0.0)
            difference_sum = broadcast(0.0)
            for offset in range(0, _PAIRS_PER_TILE_PAIR, LANE_COUNT):
                is_in_bin = (load(pair_distances, offset) > lower_edge) & (load(pair_distances, offset) <= upper_edge)
                other_values = load(values, column * values.shape[1] + other_start_slot + offset % TILE_SIZE)
                difference = other_values - values[column, start_slot + offset // TILE_SIZE]
                square = difference * difference
                term = compute_sqrt(compute_sqrt(square)) if inputs.is_robust else square
                difference_sum += select(is_in_bin, term, 0.0)
                if column == 0:
                    pair_count += select(is_in_bin, 1, 0)
                    distance_sum += select(is_in_bin, load(pair_distances, _PAIRS_PER_TILE_PAIR + offset), 0.0)
            column_offset = (bin_index * len(values) + column) * LANE_COUNT
            bin_offset = bin_index * LANE_COUNT
            store(sums.difference_sums, column_offset, load(sums.difference_sums, column_offset) + difference_sum)
            store(sums.pair_counts, bin_offset, load(sums.pair_counts, bin_offset) + pair_count)
            store(sums.distance_sums, bin_offset, load(sums.distance_sums, bin_offset) + distance_sum)


@jit_kernel
def _accumulate_tiles(inputs: VariogramInput, sums: _Accumulator, start_tile: int, stop_tile: int) -> None:
    """Traverse the tree once for each tile."""
    lower_bounds = inputs.tree.lower_bounds
    upper_bounds = inputs.tree.upper_bounds
    node_stack = sums.node_stack
    leaf_count = len(lower_bounds) // 2
    point_count = len(inputs.tree.order)
    bin_count = len(inputs.squared_radii)
    can_use_moments = not (inputs.is_robust or inputs.sector[2])
    for tile in range(start_tile, stop_tile):
        lower = lower_bounds[leaf_count + tile]
        upper = upper_bounds[leaf_count + tile]
        tile_start = tile * TILE_SIZE
        node_stack[0, 0] = 1
        node_stack[0, 1] = leaf_count * TILE_SIZE
        depth = 1
        while depth:
            depth -= 1
            node = node_stack[depth, 0]
            slot_count = node_stack[depth, 1]
            node_start = node * slot_count - leaf_count * TILE_SIZE
            node_stop = node_start + slot_count
            if node_stop <= tile_start or node_start >= point_count:  # a pair is counted from its lower tile
                continue
            min_distance = compute_min_squared_distance(lower, upper, lower_bounds[node], upper_bounds[node])
            min_bin = find_distance_bin(inputs.squared_radii, min_distance)
            if min_bin == bin_count:
                continue
            max_distance = compute_max_squared_distance(lower, upper, lower_bounds[node], upper_bounds[node])
            max_bin = find_distance_bin(inputs.squared_radii, max_distance)
            if can_use_moments and min_bin == max_bin and node_start > tile_start and node_stop <= point_count:
                _accumulate_node(inputs, sums, tile, node, node_start, slot_count, min_bin)
            elif slot_count == TILE_SIZE:
                _accumulate_tile_pair(inputs, sums, tile_start, node_start, min_bin, min(max_bin + 1, bin_count))
            else:
                node_stack[depth, 0] = 2 * node + 1
                node_stack[depth, 1] = slot_count // 2
                node_stack[depth + 1, 0] = 2 * node
                node_stack[depth + 1, 1] = slot_count // 2
                depth += 2


def compute_variogram_sums(variogram_input: VariogramInput, tiles: range) -> VariogramSums:
    """Return the sums by distance bin over the pairs whose lower slot is in `tiles`."""
    bin_count = len(variogram_input.squared_radii)
    sums = _Accumulator(
        pair_counts=np.zeros((bin_count, LANE_COUNT), np.int64),
        distance_sums=np.zeros((bin_count, LANE_COUNT)),
        difference_sums=np.zeros((bin_count, len(variogram_input.values), LANE_COUNT)),
        pair_distances=np.empty(2 * _PAIRS_PER_TILE_PAIR),
        node_stack=np.empty((_STACK_CAPACITY, 2), np.int64),
    )
    _accumulate_tiles(variogram_input, sums, tiles.start, tiles.stop)
    return VariogramSums(
        sums.pair_counts.sum(axis=-1), sums.distance_sums.sum(axis=-1), sums.difference_sums.sum(axis=-1)
    )
