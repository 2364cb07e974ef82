"""Distances in predictor space: to the nearest point, to the points within a radius, and between all pairs.

A packet of 16 similar queries traverses the k-d tree together, one query per SIMD lane. At a leaf, each query whose
result can still change is compared with all of the leaf's points at once. That is done in float32, with a margin for
the rounding error. A point within the margin is measured again in float64, so the results equal a brute-force search.
"""

from typing import Any, NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from farfold_kernels.arrays import Array
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline, u64
from farfold_kernels.cpu.simd import (
    FLOAT32_LANE_COUNT,
    SimdVector,
    add_square,
    compute_sqrt_float32,
    load,
    reduce_min_float32,
    select,
    store,
    to_bitmask,
)
from farfold_kernels.predictor_kd_tree import POINTS_PER_LEAF, PredictorKDTree, PredictorNeighbors, prepare_queries

LeafVectors = tuple[SimdVector, SimdVector, SimdVector, SimdVector]  # one lane for each point of a leaf

_LANES = FLOAT32_LANE_COUNT
_AXES_PER_CHECK = 8  # between two checks of whether all points of a leaf are already too far away
_MAX_POINT_STRIDE = 16  # for thinning within a leaf; stronger thinning skips leaves
_STACK_CAPACITY = 64  # exceeds the depth of any tree

# Offsets of the vectors in `_QueryPacket.limits`. The three limits are squared distances.
_ZERO = 0  # a float32 vector of zeros
_SEARCH_LIMIT = _LANES  # a point at or above this cannot change the query's result
_INNER_LIMIT = 2 * _LANES  # a point below this is certainly within the radius
_OUTER_LIMIT = 3 * _LANES  # a point below this may be within the radius
_MARGIN = 4 * _LANES  # the error bound of a float32 distance

# Rows of `_QueryPacket.nearest`.
_EXACT = 0  # the minimum squared distance so far
_NEAREST_LIMIT = 1  # a float32 squared distance below this may be the minimum


class _QueryPacket(NamedTuple):
    """The state of the queries that traverse the tree together."""

    coordinates: Array  # float32 (axes * _LANES): the rotated queries, one vector per axis
    limits: Array  # float32 (5 * _LANES): see the offsets above
    neighbor_counts: Array  # int32 (_LANES * _LANES): a vector of partial counts for each query
    nearest: Array  # float64 (2, _LANES): see the rows above
    node_stack: Array  # int64 (_STACK_CAPACITY): nodes to visit
    bound_stack: Array  # float32 (_STACK_CAPACITY * _LANES): each query's squared distance to each of those nodes


@jit_llvm_inline
def _add_numeric_axes(
    tree: PredictorKDTree, leaf: int, query: Array, stride: int, start_axis: int, stop_axis: int, sums: LeafVectors
) -> LeafVectors:
    """Add a range of axes to the squared distances from a query to a leaf. Axis i of it is `query[i * stride]`."""
    points = tree.float32_points
    sum0, sum1, sum2, sum3 = sums
    for axis in range(start_axis, stop_axis):
        offset = (leaf * points.shape[1] + axis) * POINTS_PER_LEAF
        coordinate = query[u64(axis * stride)]
        sum0 = add_square(sum0, load(points, offset) - coordinate)
        sum1 = add_square(sum1, load(points, offset + _LANES) - coordinate)
        sum2 = add_square(sum2, load(points, offset + 2 * _LANES) - coordinate)
        sum3 = add_square(sum3, load(points, offset + 3 * _LANES) - coordinate)
    return sum0, sum1, sum2, sum3


@jit_llvm_inline
def _load_leaf(slot_values: Array, leaf: int) -> LeafVectors:
    offset = leaf * POINTS_PER_LEAF
    return (
        load(slot_values, offset),
        load(slot_values, offset + _LANES),
        load(slot_values, offset + 2 * _LANES),
        load(slot_values, offset + 3 * _LANES),
    )


@jit_llvm_inline
def _add_category(total: SimdVector, points: Array, offset: int, code: float, squared_length: float) -> SimdVector:
    """Add both squared lengths to `total` in the lanes where the codes at `offset` differ from `code`."""
    mismatch_total = add_square(total + squared_length, load(points, offset + POINTS_PER_LEAF))
    return select(load(points, offset) == code, total, mismatch_total)


@jit_llvm_inline
def _add_categorical_axes(
    tree: PredictorKDTree, leaf: int, query: Array, stride: int, sums: LeafVectors
) -> LeafVectors:
    """Add all categorical predictors to the squared distances from a query to a leaf."""
    points = tree.float32_points
    sum0, sum1, sum2, sum3 = sums
    for axis in range(len(tree.rotation), points.shape[1], 2):
        offset = (leaf * points.shape[1] + axis) * POINTS_PER_LEAF
        code = query[u64(axis * stride)]
        squared_length = query[u64(axis * stride + stride)] ** 2
        sum0 = _add_category(sum0, points, offset, code, squared_length)
        sum1 = _add_category(sum1, points, offset + _LANES, code, squared_length)
        sum2 = _add_category(sum2, points, offset + 2 * _LANES, code, squared_length)
        sum3 = _add_category(sum3, points, offset + 3 * _LANES, code, squared_length)
    return sum0, sum1, sum2, sum3


@jit_llvm_inline
def _select_min(left: SimdVector, right: SimdVector) -> SimdVector:
    return select(left < right, left, right)


@jit_llvm_inline
def _compute_lane_minima(sums: LeafVectors) -> SimdVector:
    return _select_min(_select_min(sums[0], sums[1]), _select_min(sums[2], sums[3]))


@jit_llvm_inline
def _mask_points_below(sums: LeafVectors, limit: float) -> int:
    """Return a uint64 in which bit i is set if the sum of the leaf's point i is below `limit`."""
    lower_mask = to_bitmask(sums[0] < limit) | to_bitmask(sums[1] < limit) << u64(_LANES)
    return lower_mask | to_bitmask(sums[2] < limit) << u64(2 * _LANES) | to_bitmask(sums[3] < limit) << u64(3 * _LANES)


@jit_llvm_inline
def _find_lowest_bit(mask: int) -> Any:
    return np.int64(trailing_zeros(mask))


@jit_llvm_inline
def _compute_box_distances(tree: PredictorKDTree, node: int, coordinates: Array, zero: SimdVector) -> SimdVector:
    """Return a lower bound on the squared distance from each query of a packet to the points of `node`."""
    total = zero
    for axis in range(len(tree.rotation)):
        values = load(coordinates, axis * _LANES)
        lower = tree.lower_bounds[u64(node), axis]
        upper = tree.upper_bounds[u64(node), axis]
        clipped = select(values < upper, values, upper)
        total = add_square(total, values - select(clipped > lower, clipped, lower))
    for axis in range(len(tree.rotation), tree.float32_points.shape[1], 2):
        codes = load(coordinates, axis * _LANES)
        lower = tree.lower_bounds[u64(node), axis]
        upper = tree.upper_bounds[u64(node), axis]
        min_length = tree.lower_bounds[u64(node), axis + 1]
        mismatch_total = add_square(total + min_length**2, load(coordinates, (axis + 1) * _LANES))
        total = select((codes < lower) | (codes > upper), mismatch_total, total)
    return total


@jit_llvm_inline
def _compute_exact_distance(tree: PredictorKDTree, slot: int, query: Array) -> float:
    """Return the float64 squared distance from the unrotated `query` to the point in `slot`."""
    total = 0.0
    point = tree.points[u64(slot)]
    for axis in range(len(tree.rotation)):
        total += (point[axis] - query[axis]) ** 2
    for axis in range(len(tree.rotation), len(query), 2):
        total += (point[axis] != query[axis]) * (point[axis + 1] ** 2 + query[axis + 1] ** 2)
    return total


@jit_llvm_inline
def _add_margin(squared_distance: float, margin: float) -> float:
    return (np.sqrt(squared_distance) + margin) ** 2


@jit_llvm_inline
def _visit_leaf(tree: PredictorKDTree, leaf: int, lane: int, query: Array, radius: float, packet: _QueryPacket) -> None:
    """Update the minimum distance and the neighbour count of the query in `lane` with the points of `leaf`."""
    limits = packet.limits
    neighbor_counts = packet.neighbor_counts
    nearest = packet.nearest
    numeric_count = len(tree.rotation)
    rotated_query = packet.coordinates[lane:]
    sums = _add_categorical_axes(tree, leaf, rotated_query, _LANES, _load_leaf(tree.exclusion_offsets, leaf))
    search_limit = limits[_SEARCH_LIMIT + lane]
    for start_axis in range(0, numeric_count, _AXES_PER_CHECK):
        stop_axis = min(start_axis + _AXES_PER_CHECK, numeric_count)
        sums = _add_numeric_axes(tree, leaf, rotated_query, _LANES, start_axis, stop_axis, sums)
        if not to_bitmask(_compute_lane_minima(sums) < search_limit):
            return
    if radius > 0:
        inner_limit = limits[_INNER_LIMIT + lane]
        row_counts = _load_leaf(tree.row_counts, leaf)
        counts = load(neighbor_counts, lane * _LANES)
        counts += select(sums[0] < inner_limit, row_counts[0], 0) + select(sums[1] < inner_limit, row_counts[1], 0)
        counts += select(sums[2] < inner_limit, row_counts[2], 0) + select(sums[3] < inner_limit, row_counts[3], 0)
        store(neighbor_counts, lane * _LANES, counts)
        uncertain_mask = _mask_points_below(sums, limits[_OUTER_LIMIT + lane]) & ~_mask_points_below(sums, inner_limit)
        while uncertain_mask:
            slot = leaf * POINTS_PER_LEAF + _find_lowest_bit(uncertain_mask)
            uncertain_mask &= uncertain_mask - u64(1)
            is_inside = np.sqrt(_compute_exact_distance(tree, slot, query)) < radius
            neighbor_counts[lane * _LANES] += tree.row_counts[slot] * is_inside
    if to_bitmask(_compute_lane_minima(sums) < nearest[_NEAREST_LIMIT, lane]):
        margin = limits[_MARGIN + lane]
        leaf_limit = _add_margin(reduce_min_float32(_compute_lane_minima(sums)), 2 * margin)
        candidate_mask = _mask_points_below(sums, min(nearest[_NEAREST_LIMIT, lane], leaf_limit))
        while candidate_mask:
            slot = leaf * POINTS_PER_LEAF + _find_lowest_bit(candidate_mask)
            candidate_mask &= candidate_mask - u64(1)
            nearest[_EXACT, lane] = min(nearest[_EXACT, lane], _compute_exact_distance(tree, slot, query))
        nearest[_NEAREST_LIMIT, lane] = _add_margin(nearest[_EXACT, lane], margin)
        limits[_SEARCH_LIMIT + lane] = max(nearest[_NEAREST_LIMIT, lane], limits[_OUTER_LIMIT + lane])


@jit_llvm_inline
def _init_lane(packet: _QueryPacket, lane: int, rotated_query: Array, margin: float, radius: float) -> None:
    """Load a query into `lane` of the packet, and reset that lane's state."""
    for axis in range(len(rotated_query)):
        packet.coordinates[axis * _LANES + lane] = rotated_query[axis]
    packet.limits[_MARGIN + lane] = margin
    packet.limits[_SEARCH_LIMIT + lane] = np.inf
    packet.limits[_INNER_LIMIT + lane] = max(radius - margin, 0) ** 2
    packet.limits[_OUTER_LIMIT + lane] = (radius + margin) ** 2 if radius > 0 else 0
    packet.nearest[_EXACT, lane] = np.inf
    packet.nearest[_NEAREST_LIMIT, lane] = np.inf
    store(packet.neighbor_counts, lane * _LANES, 0)


@jit_kernel
def _search_tree(
    tree: PredictorKDTree,
    exact_queries: Array,
    rotated_queries: Array,
    margins: Array,
    query_order: Array,
    radius: float,
    packet: _QueryPacket,
    distances: Array,
    neighbor_counts: Array,
) -> None:
    """Fill `distances`, and add to `neighbor_counts`, for one packet of queries at a time."""
    node_stack = packet.node_stack
    bound_stack = packet.bound_stack
    leaf_count = len(tree.float32_points)
    zero = load(packet.limits, _ZERO)
    for start in range(0, len(query_order), _LANES):
        query_indices = query_order[start : start + _LANES]
        store(packet.limits, _SEARCH_LIMIT, 0)  # so that an unused lane is never active
        for lane in range(len(query_indices)):
            _init_lane(packet, lane, rotated_queries[query_indices[lane]], margins[query_indices[lane]], radius)
        node_stack[0] = 1
        store(bound_stack, 0, 0)
        depth = 1
        while depth:
            depth -= 1
            node = node_stack[depth]
            active_mask = to_bitmask(load(bound_stack, depth * _LANES) < load(packet.limits, _SEARCH_LIMIT))
            if active_mask and node < leaf_count:
                left_bounds = _compute_box_distances(tree, 2 * node, packet.coordinates, zero)
                right_bounds = _compute_box_distances(tree, 2 * node + 1, packet.coordinates, zero)
                lowest_active_bit = active_mask & (~active_mask + u64(1))  # that query decides the order
                is_left_first = (to_bitmask(left_bounds <= right_bounds) & lowest_active_bit) != 0
                left_depth = depth + is_left_first
                right_depth = depth + 1 - is_left_first
                node_stack[left_depth] = 2 * node
                node_stack[right_depth] = 2 * node + 1
                store(bound_stack, left_depth * _LANES, left_bounds)
                store(bound_stack, right_depth * _LANES, right_bounds)
                depth += 2
                continue
            while active_mask:
                lane = _find_lowest_bit(active_mask)
                active_mask &= active_mask - u64(1)
                _visit_leaf(tree, node - leaf_count, lane, exact_queries[query_indices[lane]], radius, packet)
        for lane in range(len(query_indices)):
            distances[query_indices[lane]] = np.sqrt(packet.nearest[_EXACT, lane])
            for i in range(_LANES):
                neighbor_counts[query_indices[lane]] += packet.neighbor_counts[lane * _LANES + i]


def query_predictor_tree(tree: PredictorKDTree, queries: Array, radius: float = 0.0) -> PredictorNeighbors:
    """Find the nearest point to each of the (n, axes) `queries`, and count the rows strictly within `radius`."""
    distances = np.empty(len(queries))
    neighbor_counts = np.zeros(len(queries), np.int64)
    packet = _QueryPacket(
        coordinates=np.zeros(queries.shape[1] * _LANES, np.float32),
        limits=np.zeros(_MARGIN + _LANES, np.float32),
        neighbor_counts=np.empty(_LANES * _LANES, np.int32),
        nearest=np.empty((2, _LANES)),
        node_stack=np.empty(_STACK_CAPACITY, np.int64),
        bound_stack=np.zeros(_STACK_CAPACITY * _LANES, np.float32),
    )
    _search_tree(tree, *prepare_queries(tree, queries), float(radius), packet, distances, neighbor_counts)
    return PredictorNeighbors(distances, neighbor_counts)


@jit_kernel
def _sum_leaf_distances(
    tree: PredictorKDTree,
    weights: Array,
    start_leaf: int,
    point_stride: int,
    leaf_stride: int,
    scratch: Array,
    sums: Array,
) -> None:
    """Add each leaf's weighted distances to `sums`. Pairs within a leaf are all used, and other pairs are thinned."""
    zero = load(scratch, 0)
    numeric_count = len(tree.rotation)
    leaf_count = len(weights) // POINTS_PER_LEAF
    for leaf in range(start_leaf, start_leaf + len(sums)):
        leaf_points = tree.float32_points[leaf].reshape(-1)
        other_leaf = leaf
        while other_leaf < leaf_count:
            total = zero
            other_weights = _load_leaf(weights, other_leaf)
            stride = 1 if other_leaf == leaf else point_stride
            for point in range((leaf + other_leaf) % stride, POINTS_PER_LEAF, stride):
                query = leaf_points[point:]
                squares = _add_categorical_axes(tree, other_leaf, query, POINTS_PER_LEAF, (zero, zero, zero, zero))
                squares = _add_numeric_axes(tree, other_leaf, query, POINTS_PER_LEAF, 0, numeric_count, squares)
                lower_sum = compute_sqrt_float32(squares[0]) * other_weights[0]
                lower_sum += compute_sqrt_float32(squares[1]) * other_weights[1]
                upper_sum = compute_sqrt_float32(squares[2]) * other_weights[2]
                upper_sum += compute_sqrt_float32(squares[3]) * other_weights[3]
                total += (lower_sum + upper_sum) * weights[leaf * POINTS_PER_LEAF + point]
            store(scratch, _LANES, total)
            scale = 0.5 if other_leaf == leaf else point_stride * leaf_stride  # a pair within a leaf occurs twice
            for lane in range(_LANES):
                sums[leaf - start_leaf] += scratch[_LANES + lane] * scale
            other_leaf += 1 + leaf % leaf_stride if other_leaf == leaf else leaf_stride


def compute_distance_sums(tree: PredictorKDTree, leaf_indices: range, thinning: int) -> Array:
    """Return, for each leaf, the sum of the distances from its rows to each other and to the rows of later leaves.

    `thinning` is a power of two. Above 1, the sum is estimated from about one pair in `thinning`, sampled evenly over
    points and leaves.
    """
    point_stride = min(thinning, _MAX_POINT_STRIDE)
    leaf_stride = thinning // point_stride | 1
    used_slot_count = -(-len(tree.points) // POINTS_PER_LEAF) * POINTS_PER_LEAF
    weights = tree.row_counts[:used_slot_count].astype(np.float32)
    sums = np.zeros(len(leaf_indices))
    scratch = np.zeros(2 * _LANES, np.float32)
    _sum_leaf_distances(tree, weights, leaf_indices.start, point_stride, leaf_stride, scratch, sums)
    return sums
