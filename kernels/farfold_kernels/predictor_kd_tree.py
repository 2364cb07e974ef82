"""Build a k-d tree of points in predictor space, along their principal axes, and prepare queries for it."""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import Array
from farfold_kernels.kd_tree import build_kd_tree

POINTS_PER_LEAF = 64
_ROUNDOFF = 2.0**-22  # four times the unit roundoff of float32
_MAX_COORDINATE = 1e15  # the square of a larger coordinate could overflow float32


class PredictorKDTree(NamedTuple):
    """Unique points in the slots of a complete k-d tree, whose nodes are numbered as in a SpatialKDTree.

    A point's numeric axes come first. Then each categorical predictor has two axes, a code and a length, which replace
    its dummy variables: if two codes differ, the squares of both lengths are added to the squared distance.
    Searches use rotated float32 copies of the points, and use `points` when a result is within the float32 error.
    """

    points: Array  # float64 (points, axes): in slot order, not rotated
    rotation: Array  # float64 (numeric axes, numeric axes): onto the principal axes, by decreasing variance
    float32_points: Array  # float32 (leaves, axes, POINTS_PER_LEAF): rotated
    lower_bounds: Array  # float32 (nodes, axes): the bounding box of each node's rotated points
    upper_bounds: Array  # float32 (nodes, axes)
    row_counts: Array  # int32 (slots): the number of rows at each point; 0 excludes the point
    exclusion_offsets: Array  # float32 (slots): added to squared distances; inf for an excluded point, otherwise 0
    max_norm: float  # the largest distance from a point to the origin

    def select_slots(self, slots: Array) -> "PredictorKDTree":
        """Return the same tree with one row for each element of `slots`, and no other rows."""
        row_counts = np.bincount(slots, minlength=len(self.float32_points) * POINTS_PER_LEAF).astype(np.int32)
        exclusion_offsets = np.where(row_counts, 0, np.inf).astype(np.float32)
        return self._replace(row_counts=row_counts, exclusion_offsets=exclusion_offsets)


class IndexedRows(NamedTuple):
    """The result of `build_predictor_kd_tree`."""

    tree: PredictorKDTree
    slots: Array  # int64 (rows): the slot of each row's point


class PreparedQueries(NamedTuple):
    """The inputs that the search kernel of either device needs."""

    exact: Array  # float64 (queries, axes): not rotated
    rotated: Array  # float64 (queries, axes): on the tree's principal axes
    margins: Array  # float64 (queries): bounds on the error of a float32 distance to any point
    order: Array  # int64 (queries): sorted by leaf, so that consecutive queries visit the same nodes


class PredictorNeighbors(NamedTuple):
    """The result of `query_predictor_tree`."""

    distances: Array  # float64 (queries): to the nearest point
    neighbor_counts: Array  # int64 (queries): the number of rows strictly within the radius


def _rotate_points(points: Array, rotation: Array) -> Array:
    """Return a copy of `points` whose numeric axes are rotated."""
    numeric_count = len(rotation)
    rotated = points.copy()
    rotated[:, :numeric_count] = points[:, :numeric_count] @ rotation
    return rotated


def _compute_norms(points: Array, numeric_count: int) -> Array:
    """Return each point's distance from the origin."""
    numeric_axes = points[:, :numeric_count]
    category_lengths = points[:, numeric_count + 1 :: 2]
    return np.sqrt(sum(np.einsum("ij,ij->i", axes, axes) for axes in (numeric_axes, category_lengths)))


def build_predictor_kd_tree(points: Array, numeric_count: int) -> IndexedRows:
    """Build the tree of (n, axes) `points` that are centred on the origin. Category codes must be exact in float32."""
    points = np.ascontiguousarray(points + 0.0)  # the addition turns -0 into 0, so that equal points have equal bytes
    point_bytes = points.view(f"V{points[0].nbytes}").ravel()
    _, unique_indices, inverse_indices = np.unique(point_bytes, return_index=True, return_inverse=True)
    _, eigenvectors = np.linalg.eigh(points[:, :numeric_count].T @ points[:, :numeric_count])
    rotation = np.ascontiguousarray(eigenvectors[:, ::-1])
    spatial_tree = build_kd_tree(_rotate_points(points[unique_indices], rotation), POINTS_PER_LEAF)
    coordinates = np.nan_to_num(spatial_tree.coordinates, copy=False)
    leaf_coordinates = coordinates.reshape(points.shape[1], -1, POINTS_PER_LEAF).swapaxes(0, 1)
    unique_points = points[unique_indices[spatial_tree.order]]
    slots = np.argsort(spatial_tree.order)[inverse_indices]
    empty_tree = PredictorKDTree(
        points=unique_points,
        rotation=rotation,
        float32_points=np.ascontiguousarray(leaf_coordinates, np.float32),
        lower_bounds=np.ascontiguousarray(spatial_tree.lower_bounds, np.float32),
        upper_bounds=np.ascontiguousarray(spatial_tree.upper_bounds, np.float32),
        row_counts=np.empty(0, np.int32),
        exclusion_offsets=np.empty(0, np.float32),
        max_norm=float(_compute_norms(unique_points, numeric_count).max()),
    )
    return IndexedRows(empty_tree.select_slots(slots), slots)


def _find_leaves(tree: PredictorKDTree, queries: Array) -> Array:
    """Return the leaf at which each rotated query arrives when it descends the tree."""
    leaf_count = len(tree.float32_points)
    split_axes = (tree.upper_bounds[:leaf_count] - tree.lower_bounds[:leaf_count]).argmax(axis=1)
    is_right_empty = np.isinf(tree.lower_bounds[1::2, 0])
    thresholds = np.where(is_right_empty, np.inf, tree.upper_bounds[2 * np.arange(leaf_count), split_axes])
    nodes = np.ones(len(queries), np.int64)
    query_offsets = np.arange(len(queries)) * queries.shape[1]
    for _ in range(leaf_count.bit_length() - 1):
        nodes = 2 * nodes + (queries.ravel()[query_offsets + split_axes[nodes]] > thresholds[nodes])
    return nodes - leaf_count


def prepare_queries(tree: PredictorKDTree, queries: Array) -> PreparedQueries:
    """Clip, rotate and order the (n, axes) `queries`, and bound the errors of their float32 distances."""
    exact = np.ascontiguousarray(np.clip(queries, -_MAX_COORDINATE, _MAX_COORDINATE))
    rotated = _rotate_points(exact, tree.rotation)
    # Each coordinate has one rounding error relative to its size, and a sum has one for each term.
    max_distances = _compute_norms(rotated, len(tree.rotation)) + tree.max_norm
    margins = _ROUNDOFF * (2 + rotated.shape[1] / 4) * max_distances + 1 / _MAX_COORDINATE
    return PreparedQueries(exact, rotated, margins, np.argsort(_find_leaves(tree, rotated)))
