"""Compute the sums over a spatial weight matrix that Moran's I needs, without storing the dense matrix."""

from math import isqrt
from typing import NamedTuple

import numpy as np

from farfold.errors import validate_seed
from farfold.execution.progress import Progress
from farfold.execution.runner import Runner
from farfold.space.locations import Locations
from farfold_kernels.arrays import TILE_SIZE, Array, MoranInput, SpatialKDTree
from farfold_kernels.cpu.far_field import (
    CHUNK_COUNT,
    CentroidTree,
    FarFieldInput,
    build_centroid_tree,
    compute_far_field_sums,
    compute_node_sums,
)
from farfold_kernels.kd_tree import build_kd_tree

_TILES_PER_CHUNK = 512
_RELATIVE_JITTER = 1e-11  # as a fraction of the extent; far below any real distance between samples


class WeightSums(NamedTuple):
    """Sums over a weight matrix W whose rows sum to 1, or to 0 for a row without neighbours."""

    s0: int  # the sum of W, which is the number of rows with neighbours
    s1: float  # half the sum of (W + W')^2
    s2: float  # the sum of (row sum + column sum)^2
    cross_products: Array  # z'Wz for each column z
    pair_count: float  # half the sum of the weights before normalisation; a count if they are 0 or 1


class DistanceWeights(NamedTuple):
    """Weights that are 0 unless a pair's squared chord is greater than the minimum and at most the maximum."""

    min_squared_chord: float
    max_squared_chord: float
    is_inverse: bool  # whether a nonzero weight is 1 / distance, and not 1
    sphere_radius: float  # 0 for planar coordinates


class _WeightedValues(NamedTuple):
    """The products of the raw weight matrix with (columns, points) values in tree order."""

    sums: Array  # (columns, points)
    square_sums: Array  # (points,): of the squared weights with the first column


def _compute_squared_box_distances(lower: Array, upper: Array, other_lowers: Array, other_uppers: Array) -> Array:
    """Return the minimum squared distance from one bounding box to each of several others."""
    return (np.maximum(0, np.maximum(lower - other_uppers, other_lowers - upper)) ** 2).sum(axis=1)


def _list_chunk_pairs(tree: SpatialKDTree, max_squared_chord: float, task_scale: int) -> list[tuple[range, range]]:
    """Return the pairs of chunks that may contain a pair of points within `max_squared_chord`.

    A chunk is the range of tiles under one node, and all chunks are at the same level of the tree. They do not depend
    on the thread count, so neither do the floating-point sums.
    """
    leaf_count = len(tree.lower_bounds) // 2
    tile_count = -(-len(tree.order) // TILE_SIZE)
    chunk_size = min(_TILES_PER_CHUNK * isqrt(task_scale), max(leaf_count // 4, 32) * task_scale, leaf_count)
    chunks = [range(start, min(start + chunk_size, tile_count)) for start in range(0, tile_count, chunk_size)]
    first_node = leaf_count // chunk_size
    lowers = tree.lower_bounds[first_node : first_node + len(chunks)]
    uppers = tree.upper_bounds[first_node : first_node + len(chunks)]

    chunk_pairs = []
    for index, chunk in enumerate(chunks):
        squared_distances = _compute_squared_box_distances(lowers[index], uppers[index], lowers[index:], uppers[index:])
        for offset in np.flatnonzero(squared_distances <= max_squared_chord * (1 + 1e-9)):
            chunk_pairs.append((chunk, chunks[index + offset]))
    return chunk_pairs


def _apply_exact_weights(
    tree: SpatialKDTree, values: Array, weights: DistanceWeights, runner: Runner, progress: Progress
) -> _WeightedValues:
    chunk_pairs = _list_chunk_pairs(tree, weights.max_squared_chord, runner.task_scale)
    point_count = len(tree.order)
    slot_values = np.pad(values, [(0, 0), (0, tree.coordinates.shape[1] - point_count)])
    sums = np.zeros((len(values), 2, slot_values.shape[1]))
    results = runner.run(runner.kernels.compute_moran_sums, MoranInput(tree, slot_values, *weights), chunk_pairs)
    for chunk_pair, pair_sums in zip(chunk_pairs, results, strict=True):
        for chunk, chunk_sums in zip(chunk_pair, pair_sums, strict=True):
            sums[..., chunk.start * TILE_SIZE : chunk.stop * TILE_SIZE] += chunk_sums
        progress.advance(0.5 / len(chunk_pairs))
    return _WeightedValues(sums[:, 0, :point_count], sums[0, 1, :point_count])


def _apply_far_field_weights(
    tree: CentroidTree, values: Array, weights: DistanceWeights, runner: Runner, progress: Progress
) -> _WeightedValues:
    inputs = FarFieldInput(tree, compute_node_sums(values), *weights, sums_distances=False)
    chunk_sums = []
    for sums in runner.run(compute_far_field_sums, inputs, range(CHUNK_COUNT)):
        chunk_sums.append(sums)
        progress.advance(0.5 / CHUNK_COUNT)
    sums = np.hstack(chunk_sums)[:, : len(tree.order)]
    return _WeightedValues(sums[:-1], sums[-1])


def build_pair_tree(points: Array, is_far_field: bool) -> SpatialKDTree | CentroidTree:
    """Build the tree for `compute_distance_weight_sums`. Its type selects the exact or the approximate sums."""
    return build_centroid_tree(points) if is_far_field else build_kd_tree(points)


def compute_distance_weight_sums(
    tree: SpatialKDTree | CentroidTree, z_scores: Array, weights: DistanceWeights, runner: Runner, progress: Progress
) -> WeightSums:
    """Compute the sums for weights that depend only on distance. `z_scores` has shape (points, columns).

    The first pass over the pairs computes the row sums, and the second the terms that depend on them.
    """

    def apply_weights(values: Array) -> _WeightedValues:
        if isinstance(tree, CentroidTree):
            return _apply_far_field_weights(tree, values, weights, runner, progress)
        return _apply_exact_weights(tree, values, weights, runner, progress)

    # The leading column of ones gives the row sums.
    values = np.ones((1 + z_scores.shape[1], len(z_scores)))
    values[1:] = z_scores[tree.order].T
    weighted_values, row_square_sums = apply_weights(values)
    row_sums = weighted_values[0]
    has_neighbors = row_sums > 0
    row_scales = has_neighbors / np.where(has_neighbors, row_sums, 1)
    (column_sums,), scaled_square_sums = apply_weights(row_scales[None])
    return WeightSums(
        s0=int(has_neighbors.sum()),
        s1=float((row_scales * (row_scales * row_square_sums + scaled_square_sums)).sum()),
        s2=float(((has_neighbors + column_sums) ** 2).sum()),
        cross_products=(values[1:] * weighted_values[1:] * row_scales).sum(axis=1),
        pair_count=float(row_sums.sum() / 2),
    )


def compute_nearest_weight_sums(locations: Locations, z_scores: Array, k: int, seed: int, workers: int) -> WeightSums:
    """Compute the sums for equal weights on each row's `k` nearest neighbours. `seed` breaks ties."""
    from scipy import sparse
    from scipy.spatial import KDTree

    # Jitter breaks ties at random, and lets the k-d tree split rows that have the same location.
    points = locations.points - locations.points.mean(axis=0)
    rng = np.random.default_rng(validate_seed(seed))
    points += rng.normal(0, _RELATIVE_JITTER * (locations.extent or 1), points.shape)

    # In tree order, neighbours are close in memory, so the search and the sums stay in the cache.
    order = build_kd_tree(points).order
    points = points[order]
    z_scores = z_scores[order]
    _, neighbors = KDTree(points, balanced_tree=False).query(points, k + 1, workers=workers)
    neighbors = neighbors[:, 1:]  # the nearest is the point itself

    row_count = len(z_scores)
    row_offsets = np.arange(row_count + 1) * k
    weights = sparse.csr_array((np.full(neighbors.size, 1 / k), neighbors.ravel(), row_offsets), (row_count, row_count))
    return WeightSums(
        s0=row_count,
        s1=float(((weights + weights.T).data ** 2).sum() / 2),
        s2=float(((1 + weights.sum(axis=0)) ** 2).sum()),
        cross_products=(z_scores * (weights @ z_scores)).sum(axis=0),
        pair_count=neighbors.size / 2,
    )
