"""Build a complete k-d tree by splitting each node into equal slot ranges along its longest axis."""

import numpy as np

from farfold_kernels.arrays import Array, SpatialKDTree
from farfold_kernels.cpu.forest.sampling import draw_integer
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline, u64


@jit_llvm_inline
def _select_by_rank(keys: Array, rank: int) -> float:
    """Return the key with the zero-based `rank`, by quickselect. This overwrites `keys`."""
    start = 0
    stop = len(keys)
    while True:
        pivot = keys[u64(start + draw_integer(start, stop, stop - start))]  # pseudo-random, so no input order is slow
        lower_stop = start
        tie_count = 0
        for i in range(start, stop):
            key = keys[u64(i)]
            keys[u64(i)] = keys[u64(lower_stop)]
            keys[u64(lower_stop)] = key
            lower_stop += key < pivot
            tie_count += key == pivot
        if rank < lower_stop:
            stop = lower_stop
        elif rank < lower_stop + tie_count:
            return pivot
        else:  # continue with the keys above the pivot, and remove its ties
            previous_stop = stop
            rank -= tie_count
            start = lower_stop
            stop = start
            for i in range(start, previous_stop):
                key = keys[u64(i)]
                keys[u64(stop)] = key
                stop += key > pivot


@jit_llvm_inline
def _permute_values(values: Array, destinations: Array, scratch: Array) -> None:
    """Move `values[i]` to index `destinations[i]`, in place."""
    for i in range(len(values)):
        scratch[destinations[i]] = values[i]
    for i in range(len(values)):
        values[i] = scratch[i]


@jit_llvm_inline
def _compute_destinations(keys: Array, left_size: int, destinations: Array, scratch: Array) -> None:
    """Fill `destinations` with the stable partition that moves the `left_size` smallest keys to the front."""
    for i in range(len(keys)):
        scratch[i] = keys[i]
    pivot = _select_by_rank(scratch[: len(keys)], left_size)
    remaining_left_ties = left_size
    for i in range(len(keys)):
        remaining_left_ties -= keys[i] < pivot
    left_count = 0
    for i in range(len(keys)):
        is_left_tie = (keys[i] == pivot) & (remaining_left_ties > 0)
        is_left = int((keys[i] < pivot) | is_left_tie)
        destinations[i] = is_left * left_count + (1 - is_left) * (left_size + i - left_count)  # avoids a branch
        left_count += is_left
        remaining_left_ties -= is_left_tie


@jit_kernel
def _partition_levels(tree: SpatialKDTree, destinations: Array, scratch: Array, order_scratch: Array) -> None:
    """Compute the bounds of each node and partition its points, level by level from the root."""
    order, coordinates, lower_bounds, upper_bounds = tree
    slots_per_node = coordinates.shape[1]
    level_start = 1  # the first node of the level
    while level_start < len(lower_bounds):
        for start in range(0, len(order), slots_per_node):
            node = level_start + start // slots_per_node
            stop = min(start + slots_per_node, len(order))
            split_axis = 0
            for axis in range(len(coordinates)):
                lower = np.inf
                upper = -np.inf
                for value in coordinates[axis, start:stop]:
                    lower = lower if lower < value else value
                    upper = upper if upper > value else value
                lower_bounds[node, axis] = lower
                upper_bounds[node, axis] = upper
                if upper - lower > upper_bounds[node, split_axis] - lower_bounds[node, split_axis]:
                    split_axis = axis
            if 2 * level_start < len(lower_bounds) and stop - start > slots_per_node // 2:
                _compute_destinations(coordinates[split_axis, start:stop], slots_per_node // 2, destinations, scratch)
                _permute_values(order[start:stop], destinations, order_scratch)
                for axis in range(len(coordinates)):
                    if lower_bounds[node, axis] < upper_bounds[node, axis]:
                        _permute_values(coordinates[axis, start:stop], destinations, scratch)
        slots_per_node //= 2
        level_start *= 2


def partition_tree(tree: SpatialKDTree) -> None:
    """Sort the finite points of `tree` into tree order in place, and set the bounds of its non-empty nodes."""
    point_count = len(tree.order)
    _partition_levels(tree, np.empty(point_count, np.uint32), np.empty(point_count), np.empty(point_count, np.int64))
