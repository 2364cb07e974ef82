"""Build k-d trees of locations, and the kernel inputs that contain such a tree."""

import numpy as np

from farfold_kernels.arrays import MIXED_LABELS, TILE_SIZE, Array, NeighborIndex, SpatialKDTree, VariogramInput


def build_kd_tree(points: Array, leaf_size: int = TILE_SIZE) -> SpatialKDTree:
    """Build the k-d tree of finite `points` with shape (n, axes). It is built on the host for both devices."""
    from farfold_kernels.cpu.kd_tree_builder import partition_tree

    if np.isnan(points).any():  # the median would be undefined, and the kernel would write out of bounds
        raise ValueError("Cannot build a k-d tree: `points` has a missing coordinate (NaN). Remove those points.")
    point_count, axis_count = points.shape
    leaf_count = 1 << ((point_count - 1) // leaf_size).bit_length()
    coordinates = np.full((axis_count, leaf_count * leaf_size), np.nan)
    coordinates[:, :point_count] = points.T
    tree = SpatialKDTree(
        order=np.arange(point_count),
        coordinates=coordinates,
        lower_bounds=np.full((2 * leaf_count, axis_count), np.inf),
        upper_bounds=np.full((2 * leaf_count, axis_count), -np.inf),
    )
    partition_tree(tree)
    return tree


def to_tree_order(tree: SpatialKDTree, values: Array) -> Array:
    """Convert `values` with shape (n, columns) to shape (columns, slots) in tree order, padded with zeros."""
    slot_values = np.zeros((values.shape[1], tree.coordinates.shape[1]))
    slot_values[:, : len(values)] = values[tree.order].T
    return slot_values


def build_neighbor_index(tree: SpatialKDTree, labels: Array | None = None) -> NeighborIndex:
    """Prepare `tree` for nearest-neighbour queries. A query can exclude points by their non-negative `labels`."""
    slot_labels = np.zeros(tree.coordinates.shape[1], np.int64)
    if labels is not None:
        slot_labels[: len(labels)] = labels[tree.order]
        slot_labels[len(labels) :] = labels[tree.order[-1]]
    level_size = len(tree.lower_bounds) // 2
    uniform_labels = np.full(2 * level_size, MIXED_LABELS)
    tile_labels = slot_labels.reshape(-1, TILE_SIZE)
    is_uniform = (tile_labels == tile_labels[:, :1]).all(axis=1)
    uniform_labels[level_size:] = np.where(is_uniform, tile_labels[:, 0], MIXED_LABELS)
    while level_size > 1:
        left, right = uniform_labels[level_size : 2 * level_size].reshape(-1, 2).T
        uniform_labels[level_size // 2 : level_size] = np.where(left == right, left, MIXED_LABELS)
        level_size //= 2
    return NeighborIndex(tree, slot_labels, uniform_labels)


def build_variogram_input(
    points: Array,
    values: Array,
    squared_radii: Array,
    sphere_radius: float,
    is_robust: bool,
    sector: tuple[float, float, float],
) -> VariogramInput:
    """Build the k-d tree of `points`, with the mean and variance of the (n, columns) `values` in each node."""
    tree = build_kd_tree(points)
    slot_values = to_tree_order(tree, values - np.median(values, axis=0))
    column_count = len(slot_values)
    level_size = len(tree.lower_bounds) // 2
    tile_values = slot_values.reshape(column_count, -1, TILE_SIZE)
    means, variances = np.zeros((2, 2 * level_size, column_count))
    means[level_size:] = tile_values.mean(axis=2).T
    variances[level_size:] = tile_values.var(axis=2).T
    while level_size > 1:
        left = slice(level_size, 2 * level_size, 2)
        right = slice(level_size + 1, 2 * level_size, 2)
        parents = slice(level_size // 2, level_size)
        means[parents] = (means[left] + means[right]) / 2
        variances[parents] = (variances[left] + variances[right]) / 2 + ((means[left] - means[right]) / 2) ** 2
        level_size //= 2
    return VariogramInput(tree, slot_values, means, variances, squared_radii, sphere_radius, is_robust, sector)
