"""Approximate the weighted sums over each point's neighbours in linear time, by a dual-tree traversal.

The tree has one point in each leaf. The tile of node i consists of its TILE_SIZE descendants that start at node
i * TILE_SIZE, and each of those acts as one point at its centroid. Two tiles are evaluated against each other if that
changes no chord length by more than the fraction DISTANCE_TOLERANCE, and are split otherwise. The traversal is
symmetric, so the sums are exact for one symmetric matrix of such distances.
"""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import TILE_SIZE, Array
from farfold_kernels.cpu.distances import (
    compute_max_squared_distance,
    compute_min_squared_distance,
    compute_slot_distances,
    convert_chord_to_distance,
)
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline
from farfold_kernels.cpu.simd import LANE_COUNT, broadcast, load, select, store
from farfold_kernels.kd_tree import build_kd_tree

DISTANCE_TOLERANCE = 0.1
CHUNK_COUNT = 64  # subtrees, each of which is one task
_STACK_CAPACITY = CHUNK_COUNT + 256  # exceeds the start nodes plus three entries for each level of any tree
_ROW_PADDING = 2 * TILE_SIZE  # without it, the rows of an array by node would all map to the same cache sets


class CentroidTree(NamedTuple):
    """A complete k-d tree with one slot in each leaf. Node i has the children 2i and 2i + 1."""

    order: Array  # int64 (points): the original index of the point in each slot
    centroids: Array  # float64 (3, nodes): NaN for an empty node
    lower_bounds: Array  # float64 (tiles, 3): the bounding box of each node that has a tile; +inf if it is empty
    upper_bounds: Array  # float64 (tiles, 3)
    tile_radii: Array  # float64 (tiles): no point of a tile is farther from the centroid that replaces it


class FarFieldInput(NamedTuple):
    """Points and their values, and the definition of a pair's weight, for `compute_far_field_sums`."""

    tree: CentroidTree
    node_sums: Array  # float64 (columns, at least nodes): the result of `compute_node_sums`
    min_squared_distance: float  # the weight is 0 if the squared chord length is at most this
    max_squared_distance: float  # the weight is 0 if the squared chord length exceeds this
    is_inverse_distance: bool  # whether any other weight is 1 / distance, and not 1
    sphere_radius: float  # distances follow a sphere with this radius; 0 selects Euclidean distances
    sums_distances: bool  # whether a pair's second weight is its distance, and not its squared weight


def compute_node_sums(slot_values: Array) -> Array:
    """Return the sum in each node of the (columns, points) `slot_values`, which are in tree order."""
    column_count, point_count = slot_values.shape
    level_size = 1 << (point_count - 1).bit_length()
    sums = np.zeros((column_count, 2 * level_size + _ROW_PADDING))
    sums[:, level_size : level_size + point_count] = slot_values
    while level_size > 1:
        children = sums[:, level_size : 2 * level_size]
        sums[:, level_size // 2 : level_size] = children[:, ::2] + children[:, 1::2]
        level_size //= 2
    return sums


def build_centroid_tree(points: Array) -> CentroidTree:
    """Build the tree of the (n, 3) `points`. There must be at least CHUNK_COUNT * TILE_SIZE."""
    order, _, lower_bounds, upper_bounds = build_kd_tree(points, leaf_size=1)
    sums = compute_node_sums(np.vstack([np.ones(len(points)), points[order].T]))[:, : len(lower_bounds)]
    # Clipping removes rounding errors, so that the centroid of equal points is at a distance of exactly 0 from them.
    centroids = np.clip(sums[1:] / np.where(sums[0] > 0, sums[0], np.nan), lower_bounds.T, upper_bounds.T)
    radii = np.linalg.norm(np.maximum(centroids - lower_bounds.T, upper_bounds.T - centroids), axis=0)
    tile_radii = np.nan_to_num(radii).reshape(-1, TILE_SIZE).max(axis=1)
    tiles = slice(len(tile_radii))
    return CentroidTree(
        order, np.ascontiguousarray(centroids), lower_bounds[tiles].copy(), upper_bounds[tiles].copy(), tile_radii
    )


@jit_llvm_inline
def _accumulate_tile_pair(
    inputs: FarFieldInput, tile: int, other_tile: int, sums: Array, chunk_tile: int, weights: Array
) -> None:
    """Add the weighted values of `other_tile` to the sums of `tile`, whose index within its chunk is `chunk_tile`."""
    node_sums = inputs.node_sums
    other_start = other_tile * TILE_SIZE
    for lane_start in range(0, TILE_SIZE, LANE_COUNT):
        second_sum = broadcast(0.0)
        for j in range(TILE_SIZE):
            squared_chord = compute_slot_distances(
                inputs.tree.centroids, other_start + j, tile * TILE_SIZE + lane_start
            )
            is_neighbor = (squared_chord > inputs.min_squared_distance) & (squared_chord <= inputs.max_squared_distance)
            if inputs.is_inverse_distance:
                weight = select(is_neighbor, 1.0 / convert_chord_to_distance(squared_chord, inputs.sphere_radius), 0.0)
            else:
                weight = select(is_neighbor, 1.0, 0.0)
            if inputs.sums_distances:
                second_weight = select(is_neighbor, convert_chord_to_distance(squared_chord, inputs.sphere_radius), 0.0)
            else:
                second_weight = weight * weight
            second_sum += second_weight * node_sums[0, other_start + j]
            store(weights, j * LANE_COUNT, weight)
        offset = chunk_tile * TILE_SIZE + lane_start
        for column in range(len(node_sums)):
            total = broadcast(0.0)
            for j in range(TILE_SIZE):
                total += load(weights, j * LANE_COUNT) * node_sums[column, other_start + j]
            store(sums, offset, load(sums, offset) + total)
            offset += sums.shape[1]
        store(sums, offset, load(sums, offset) + second_sum)


@jit_llvm_inline
def _push_pair(stack: Array, depth: int, tile: int, chunk_tile: int, other_tile: int) -> int:
    stack[depth, 0] = tile
    stack[depth, 1] = chunk_tile
    stack[depth, 2] = other_tile
    return depth + 1


@jit_kernel
def _traverse_chunk(inputs: FarFieldInput, chunk_index: int, sums: Array, stack: Array, weights: Array) -> None:
    """Fill `sums`, whose nodes are numbered from 1 at the chunk's root, and then add each node to its children."""
    lower = inputs.tree.lower_bounds
    upper = inputs.tree.upper_bounds
    radii = inputs.tree.tile_radii
    depth = 0
    for other_tile in range(CHUNK_COUNT, 2 * CHUNK_COUNT):
        depth = _push_pair(stack, depth, CHUNK_COUNT + chunk_index, 1, other_tile)
    while depth:
        depth -= 1
        tile = stack[depth, 0]
        chunk_tile = stack[depth, 1]
        other_tile = stack[depth, 2]
        min_distance = compute_min_squared_distance(lower[tile], upper[tile], lower[other_tile], upper[other_tile])
        if min_distance > inputs.max_squared_distance or min_distance == np.inf:  # it is infinite for an empty node
            continue
        max_distance = compute_max_squared_distance(lower[tile], upper[tile], lower[other_tile], upper[other_tile])
        if max_distance <= inputs.min_squared_distance:
            continue
        if (radii[tile] + radii[other_tile]) ** 2 <= DISTANCE_TOLERANCE**2 * min_distance:
            _accumulate_tile_pair(inputs, tile, other_tile, sums, chunk_tile, weights)
            continue
        # The tile with the larger radius is split into two. If the radii are equal, both are.
        shift = int(radii[tile] >= radii[other_tile])
        other_shift = int(radii[other_tile] >= radii[tile])
        for side in range(1 + shift):
            for other_side in range(1 + other_shift):
                other_child = (other_tile << other_shift) + other_side
                depth = _push_pair(stack, depth, (tile << shift) + side, (chunk_tile << shift) + side, other_child)
    for row in range(len(sums)):
        for node in range(2, sums.shape[1] - _ROW_PADDING):
            sums[row, node] += sums[row, node >> 1]


def get_chunk_values(inputs: FarFieldInput, chunk_index: int) -> Array:
    """Return the (columns, slots) values of one chunk. Empty slots hold 0."""
    chunk_size = inputs.tree.centroids.shape[1] // (2 * CHUNK_COUNT)
    start = (CHUNK_COUNT + chunk_index) * chunk_size
    return inputs.node_sums[:, start : start + chunk_size]


def compute_far_field_sums(inputs: FarFieldInput, chunk_index: int) -> Array:
    """Return float64 (columns + 1, slots): the sums over the neighbours of each slot of one chunk.

    A row holds the sums of weight * value for one column. The last holds those of second weight * value for column 0.
    """
    values = get_chunk_values(inputs, chunk_index)
    column_count, chunk_size = values.shape
    sums = np.zeros((column_count + 1, 2 * chunk_size + _ROW_PADDING))
    _traverse_chunk(
        inputs, chunk_index, sums, np.empty((_STACK_CAPACITY, 3), np.int64), np.empty(TILE_SIZE * LANE_COUNT)
    )
    slot_sums = sums[:, chunk_size : 2 * chunk_size].copy()
    if inputs.min_squared_distance < 0:  # each point has been counted as its own neighbour
        slot_sums[:-1] -= values
        if not inputs.sums_distances:
            slot_sums[-1] -= values[0]
    return slot_sums
