"""Nearest-neighbour distance matching (Milà et al. 2022).

The method visits all pairs of a row and a neighbour in ascending order of distance. Here the pairs are listed and
sorted for one shell (an interval of distances) at a time, and only for the rows whose result is still unknown, so no
distance matrix is needed. All distances in this module are squared.
"""

import numpy as np

from farfold_kernels.arrays import TILE_SIZE, Array, SpatialKDTree
from farfold_kernels.cpu.distances import (
    compute_max_squared_distance,
    compute_min_squared_distance,
    compute_squared_norm,
)
from farfold_kernels.cpu.jit import jit_kernel

_PAIRS_PER_SHELL = 1_000_000
_MAX_SHELL_RETRIES = 12  # then the buffers grow, because a narrower shell cannot separate pairs at equal distances
_STACK_CAPACITY = 64  # exceeds the depth of any tree


@jit_kernel
def _list_shell_pairs(
    tree: SpatialKDTree,
    points: Array,
    rows: Array,
    shell_start: float,
    shell_stop: float,
    node_stack: Array,
    pair_distances: Array,
    pairs: Array,
) -> int:
    """List the (row, slot) `pairs` with a distance in (`shell_start`, `shell_stop`], and return their number.

    If the number is `len(pairs)` or more, the list is incomplete.
    """
    pair_count = 0
    leaf_count = len(tree.lower_bounds) // 2
    coordinates = tree.coordinates
    for row in rows:
        point = points[row]
        node_stack[0] = 1
        depth = 1
        while depth:
            depth -= 1
            node = node_stack[depth]
            lower = tree.lower_bounds[node]
            upper = tree.upper_bounds[node]
            if compute_min_squared_distance(point, point, lower, upper) > shell_stop:
                continue
            if compute_max_squared_distance(point, point, lower, upper) <= shell_start:
                continue
            if node < leaf_count:
                node_stack[depth] = 2 * node
                node_stack[depth + 1] = 2 * node + 1
                depth += 2
                continue
            for slot in range((node - leaf_count) * TILE_SIZE, (node - leaf_count + 1) * TILE_SIZE):
                distance = compute_squared_norm(
                    coordinates[0, slot] - point[0], coordinates[1, slot] - point[1], coordinates[2, slot] - point[2]
                )
                pair_index = min(pair_count, len(pair_distances) - 1)
                pair_distances[pair_index] = distance
                pairs[pair_index, 0] = row
                pairs[pair_index, 1] = slot
                pair_count += (shell_start < distance) & (distance <= shell_stop)
    return pair_count


@jit_kernel
def _match_pairs(
    pair_distances: Array,
    pairs: Array,
    slot_row_counts: Array,
    domain_distances: Array,
    train_counts: Array,
    matched_distances: Array,
    matched_count: int,
) -> int:
    """Process sorted pairs, and return the new `matched_count`.

    Each pair either removes a location from its row's training set, or sets the row's element of `matched_distances`.
    """
    row_count = len(matched_distances)
    for pair_index in range(len(pair_distances)):
        row = pairs[pair_index, 0]
        distance = pair_distances[pair_index]
        neighbor_count = slot_row_counts[pairs[pair_index, 1]] - (distance == 0)  # a row is not its own neighbour
        if matched_distances[row] < np.inf or neighbor_count == 0:
            continue
        target_distance = domain_distances[matched_count * len(domain_distances) // row_count]
        if distance < target_distance and 2 * (train_counts[row] - neighbor_count + 1) > row_count:
            train_counts[row] -= neighbor_count
        else:
            matched_distances[row] = distance
            matched_count += 1
    return matched_count


def compute_nndm_distances(
    location_tree: SpatialKDTree, row_counts: Array, points: Array, domain_distances: Array
) -> Array:
    """Return each point's squared distance to its nearest training row, after matching.

    The distribution of the result follows the sorted, squared `domain_distances`. `location_tree` holds the unique
    `points`, and `row_counts` the number of rows at each. Among points at equal distances, the first is matched first.
    """
    point_count = len(points)
    slot_row_counts = row_counts[location_tree.order]
    matched_distances = np.full(point_count, np.inf)
    train_counts = np.full(point_count, point_count - 1)
    node_stack = np.empty(_STACK_CAPACITY, np.int64)
    pair_distances = np.empty(4 * _PAIRS_PER_SHELL)
    pairs = np.empty((4 * _PAIRS_PER_SHELL, 2), np.int64)
    squared_diagonal = float((np.ptp(points, axis=0) ** 2).sum()) or 1.0
    shell_start = -1.0
    shell_width = squared_diagonal * _PAIRS_PER_SHELL / point_count**2 / 16
    matched_count = 0
    retry_count = 0
    while matched_count < point_count:
        rows = np.flatnonzero(matched_distances == np.inf)
        shell_stop = np.nextafter(max(shell_start, 0) + shell_width, np.inf)
        pair_count = _list_shell_pairs(
            location_tree, points, rows, shell_start, shell_stop, node_stack, pair_distances, pairs
        )
        shell_width *= np.clip(_PAIRS_PER_SHELL / (pair_count + 1), 0.25, 4)
        if pair_count >= len(pairs):
            retry_count += 1
            if retry_count > _MAX_SHELL_RETRIES:
                pair_distances = np.empty(pair_count + 1)
                pairs = np.empty((pair_count + 1, 2), np.int64)
            continue
        order = np.argsort(pair_distances[:pair_count], kind="stable")
        matched_count = _match_pairs(
            pair_distances[order],
            pairs[order],
            slot_row_counts,
            domain_distances,
            train_counts,
            matched_distances,
            matched_count,
        )
        shell_start = shell_stop
        retry_count = 0
    return matched_distances
