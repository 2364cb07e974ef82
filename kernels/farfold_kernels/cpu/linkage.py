"""Complete-linkage clustering up to a maximum diameter, in linear memory.

The nearest-neighbour chain algorithm follows each cluster to its nearest neighbour until two clusters are mutual
nearest neighbours, and merges them. No distance is stored. A cluster is represented in the k-d tree by its head, the
point with the lowest original index. No cluster is nearer than its head, so the search can skip distant nodes.
Ties go to the head with the lower original index. All distances in this module are squared.
"""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import TILE_SIZE, Array, SpatialKDTree
from farfold_kernels.cpu.distances import (
    compute_max_squared_distance,
    compute_min_squared_distance,
    compute_squared_distance,
)
from farfold_kernels.cpu.jit import jit_function, jit_kernel, jit_llvm_inline
from farfold_kernels.kd_tree import build_kd_tree

_MAX_UNPRUNED_PAIRS = 64  # with this few candidate pairs, comparing them all is faster than pruning
_STACK_CAPACITY = 128  # exceeds twice the depth of any tree


class _ClusterState(NamedTuple):
    """The state of the clustering. Points and heads are identified by their slots in `tree`."""

    tree: SpatialKDTree
    points: Array  # float64 (points, 3): in tree order
    parents: Array  # int64 (points): the head into which a head was merged, or the point itself
    next_members: Array  # int64 (points): the next point in the cluster's linked list, or -1
    tails: Array  # int64 (points): the last point of a head's cluster; -1 if it is not the head of an active cluster
    lower_bounds: Array  # float64 (points, 3): the bounding box of a head's cluster
    upper_bounds: Array  # float64 (points, 3)
    active_cluster_counts: Array  # int64 (nodes): the heads in each tree node whose clusters can still merge
    chain: Array  # int64 (points): the nearest-neighbour chain of heads
    node_stack: Array  # int64 (_STACK_CAPACITY): tree nodes to visit
    farthest_candidates: Array  # int64 (2, points): the points of two clusters that can be in their farthest pair
    candidate_bounds: Array  # float64 (2, 2, 3): the lower and upper bounds of each cluster's candidates


@jit_function
def _compute_linkage_distance(state: _ClusterState, head: int, other_head: int, max_distance: float) -> float:
    """Return the distance between the farthest points of two clusters, or any value above `max_distance` if it is."""
    points = state.points
    candidates = state.farthest_candidates
    bounds = state.candidate_bounds
    distance = 0.0
    candidate_count = 0
    other_count = 0
    farthest_point = other_head
    # The farthest point of each cluster in turn, from the previous such point, gives a tight lower bound.
    for side in range(2):
        member = other_head if side else head
        origin = farthest_point
        other_count = candidate_count
        candidate_count = 0
        for axis in range(3):
            bounds[side, 0, axis] = state.lower_bounds[member, axis]
            bounds[side, 1, axis] = state.upper_bounds[member, axis]
        while member >= 0:
            member_distance = compute_squared_distance(points, member, origin)
            if member_distance >= distance:
                distance = member_distance
                farthest_point = member
                if distance > max_distance:
                    return distance
            candidates[side, candidate_count] = member
            candidate_count += 1
            member = state.next_members[member]
    # Retain only the points that can exceed that bound, given the other cluster's box. The boxes shrink as a result.
    side = 1
    stalled_pass_count = 0
    while candidate_count * other_count > _MAX_UNPRUNED_PAIRS and stalled_pass_count < 2:
        retained_count = 0
        lower = bounds[side, 0]
        upper = bounds[side, 1]
        for axis in range(3):
            lower[axis] = np.inf
            upper[axis] = -np.inf
        for i in range(candidate_count):
            candidate = candidates[side, i]
            point = points[candidate]
            if compute_max_squared_distance(point, point, bounds[1 - side, 0], bounds[1 - side, 1]) > distance:
                candidates[side, retained_count] = candidate
                retained_count += 1
                for axis in range(3):
                    coordinate = point[axis]
                    lower[axis] = min(lower[axis], coordinate)
                    upper[axis] = max(upper[axis], coordinate)
        stalled_pass_count = stalled_pass_count + 1 if 8 * retained_count > 7 * candidate_count else 0
        side = 1 - side
        candidate_count = other_count
        other_count = retained_count
    for i in range(candidate_count):
        for j in range(other_count):
            distance = max(distance, compute_squared_distance(points, candidates[side, i], candidates[1 - side, j]))
        if distance > max_distance:
            break
    return distance


@jit_llvm_inline
def _find_nearest_cluster(state: _ClusterState, head: int, max_distance: float) -> int:
    """Return the head of the nearest active cluster within `max_distance` of the cluster of `head`, or -1."""
    tree = state.tree
    node_stack = state.node_stack
    point = state.points[head]
    leaf_count = len(tree.lower_bounds) // 2
    head_leaf = leaf_count + head // TILE_SIZE
    # The head's leaf is on top of the stack, above its sibling and the siblings of its ancestors.
    depth = 0
    node = head_leaf
    while node:
        depth += 1
        node //= 2
    node = head_leaf
    node_stack[depth - 1] = node
    for i in range(depth - 2, -1, -1):
        node_stack[i] = node ^ 1
        node //= 2
    nearest_head = -1
    while depth:
        depth -= 1
        node = node_stack[depth]
        if state.active_cluster_counts[node] == 0:
            continue
        if compute_min_squared_distance(point, point, tree.lower_bounds[node], tree.upper_bounds[node]) > max_distance:
            continue
        if node < leaf_count:
            node_stack[depth] = 2 * node
            node_stack[depth + 1] = 2 * node + 1
            depth += 2
            continue
        start_slot = (node - leaf_count) * TILE_SIZE
        for other_head in range(start_slot, min(start_slot + TILE_SIZE, len(state.points))):
            if other_head == head or state.tails[other_head] < 0:
                continue
            if compute_squared_distance(state.points, head, other_head) > max_distance:
                continue
            max_extent = 0.0
            for axis in range(3):
                max_extent = max(
                    max_extent,
                    state.upper_bounds[head, axis] - state.lower_bounds[other_head, axis],
                    state.upper_bounds[other_head, axis] - state.lower_bounds[head, axis],
                )
            if max_extent * max_extent > max_distance:
                continue
            distance = _compute_linkage_distance(state, head, other_head, max_distance)
            if distance < max_distance or (
                distance == max_distance and (nearest_head < 0 or tree.order[other_head] < tree.order[nearest_head])
            ):
                nearest_head = other_head
                max_distance = distance
    return nearest_head


@jit_llvm_inline
def _remove_active_cluster(state: _ClusterState, head: int) -> None:
    """Exclude `head` from later searches."""
    state.tails[head] = -1
    node = len(state.active_cluster_counts) // 2 + head // TILE_SIZE
    while node:
        state.active_cluster_counts[node] -= 1
        node //= 2


@jit_kernel
def _merge_clusters(state: _ClusterState, squared_diameter: float) -> None:
    """Merge mutual nearest neighbours until every further merge would exceed `squared_diameter`."""
    chain = state.chain
    chain_length = 0
    next_start = 0
    while next_start < len(state.points):
        if chain_length == 0 and state.tails[next_start] < 0:
            next_start += 1
            continue
        if chain_length == 0:
            chain[0] = next_start
            chain_length = 1
        current = chain[chain_length - 1]
        neighbor = _find_nearest_cluster(state, current, squared_diameter)
        if neighbor < 0:
            _remove_active_cluster(state, current)
            chain_length -= 1
        elif chain_length > 1 and neighbor == chain[chain_length - 2]:
            is_current_first = state.tree.order[current] < state.tree.order[neighbor]
            head = current if is_current_first else neighbor
            merged_head = neighbor if is_current_first else current
            state.next_members[state.tails[head]] = merged_head
            state.tails[head] = state.tails[merged_head]
            lower = state.lower_bounds
            upper = state.upper_bounds
            for axis in range(3):
                lower[head, axis] = min(lower[current, axis], lower[neighbor, axis])
                upper[head, axis] = max(upper[current, axis], upper[neighbor, axis])
            state.parents[merged_head] = head
            chain_length -= 2
            _remove_active_cluster(state, merged_head)
        else:
            chain[chain_length] = neighbor
            chain_length += 1


def _count_node_points(point_count: int, leaf_count: int) -> Array:
    """Return the number of points in each node of a k-d tree."""
    counts = np.zeros(2 * leaf_count, np.int64)
    counts[leaf_count:] = np.bincount(np.arange(point_count) // TILE_SIZE, minlength=leaf_count)
    for level_size in leaf_count >> np.arange(1, leaf_count.bit_length()):
        counts[level_size : 2 * level_size] = counts[2 * level_size : 4 * level_size].reshape(-1, 2).sum(axis=1)
    return counts


def cluster_complete_linkage(points: Array, squared_diameter: float) -> Array:
    """Cluster the unique (n, 3) `points`, and return the index of the first point of each point's cluster."""
    tree = build_kd_tree(points)
    point_count = len(points)
    slot_points = points[tree.order]
    state = _ClusterState(
        tree=tree,
        points=slot_points,
        parents=np.arange(point_count),
        next_members=np.full(point_count, -1),
        tails=np.arange(point_count),
        lower_bounds=slot_points.copy(),
        upper_bounds=slot_points.copy(),
        active_cluster_counts=_count_node_points(point_count, len(tree.lower_bounds) // 2),
        chain=np.empty(point_count, np.int64),
        node_stack=np.empty(_STACK_CAPACITY, np.int64),
        farthest_candidates=np.empty((2, point_count), np.int64),
        candidate_bounds=np.empty((2, 2, 3)),
    )
    _merge_clusters(state, squared_diameter)
    heads = state.parents
    while (heads[heads] != heads).any():
        heads = heads[heads]
    head_indices = np.empty(point_count, np.int64)
    head_indices[tree.order] = tree.order[heads]
    return head_indices
