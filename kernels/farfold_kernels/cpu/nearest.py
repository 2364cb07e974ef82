"""Find the distance from each query to the nearest point of a k-d tree."""

import numpy as np

from farfold_kernels.arrays import TILE_SIZE, Array, NeighborIndex
from farfold_kernels.cpu.distances import compute_min_squared_distance, compute_squared_norm
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline
from farfold_kernels.cpu.simd import LANE_COUNT, load, reduce_max, select

_STACK_CAPACITY = 64  # exceeds the depth of any tree


@jit_llvm_inline
def _search_tile(index: NeighborIndex, start_slot: int, query: Array, label: int, min_distance: float) -> float:
    """Return the minimum of `min_distance` and the squared distances to the tile's points that have another label."""
    coordinates = index.tree.coordinates
    slot_count = coordinates.shape[1]
    for slot in range(start_slot, start_slot + TILE_SIZE, LANE_COUNT):
        x = load(coordinates, slot)
        y = load(coordinates, slot_count + slot)
        z = load(coordinates, 2 * slot_count + slot)
        distances = compute_squared_norm(x - query[0], y - query[1], z - query[2])
        distances = select(load(index.labels, slot) == label, min_distance, distances)
        distances = select(distances < min_distance, distances, min_distance)  # also removes the NaN of empty slots
        min_distance = -reduce_max(distances * -1.0)
    return min_distance


@jit_kernel
def _search_tree(
    index: NeighborIndex, queries: Array, labels: Array, node_stack: Array, bound_stack: Array, squared_distances: Array
) -> None:
    """Search depth first, nearer child first. `bound_stack` holds the minimum squared distance of each stacked node."""
    lower_bounds = index.tree.lower_bounds
    upper_bounds = index.tree.upper_bounds
    leaf_count = len(index.uniform_labels) // 2
    for query_index in range(len(queries)):
        query = queries[query_index]
        min_distance = np.inf
        node_stack[0] = 1
        bound_stack[0] = 0.0
        depth = 1
        while depth:
            depth -= 1
            node = node_stack[depth]
            if bound_stack[depth] >= min_distance or index.uniform_labels[node] == labels[query_index]:
                continue
            if node >= leaf_count:
                start_slot = (node - leaf_count) * TILE_SIZE
                min_distance = _search_tile(index, start_slot, query, labels[query_index], min_distance)
                continue
            left = 2 * node
            left_bound = compute_min_squared_distance(query, query, lower_bounds[left], upper_bounds[left])
            right_bound = compute_min_squared_distance(query, query, lower_bounds[left + 1], upper_bounds[left + 1])
            node_stack[depth] = left + (left_bound <= right_bound)
            node_stack[depth + 1] = left + (left_bound > right_bound)
            bound_stack[depth] = max(left_bound, right_bound)
            bound_stack[depth + 1] = min(left_bound, right_bound)
            depth += 2
        squared_distances[query_index] = min_distance


def query_nearest_points(neighbor_index: NeighborIndex, queries: Array, query_labels: Array) -> Array:
    """Return the squared distance from each of the (n, 3) `queries` to the nearest point with another label, or inf."""
    squared_distances = np.empty(len(queries))
    node_stack = np.empty(_STACK_CAPACITY, np.int64)
    _search_tree(neighbor_index, queries, query_labels, node_stack, np.empty(_STACK_CAPACITY), squared_distances)
    return squared_distances
