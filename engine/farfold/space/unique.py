"""Find the unique rows of a matrix faster than `np.unique(axis=0)`, which compares rows as structured records."""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import Array


class UniqueLocations(NamedTuple):
    """The unique rows of an (n, d) array of points.

    Attributes
    ----------
    points : ndarray of shape (unique_count, d)
        The unique points in lexicographic order.
    inverse_indices : ndarray of shape (n,)
        For each input row, its index in `points`.
    counts : ndarray of shape (unique_count,)
        The number of input rows at each unique point.
    """

    points: Array
    inverse_indices: Array
    counts: Array


def find_unique_rows(points: Array) -> UniqueLocations:
    """Return the unique rows of the (n, d) array `points`, with their inverse indices and counts.

    The rows are ranked by one column at a time. A column that is constant within each rank is not sorted.
    """
    ranks = np.zeros(len(points), np.int64)
    rank_count = 1
    for column in map(np.ascontiguousarray, points.T):
        value_by_rank = np.empty(rank_count)
        value_by_rank[ranks] = column
        if (value_by_rank[ranks] != column).any():
            keys = column if rank_count == 1 else ranks * len(points) + np.unique(column, return_inverse=True)[1]
            ranks = np.unique(keys, return_inverse=True)[1]
            rank_count = int(ranks.max()) + 1
    counts = np.bincount(ranks)
    representative_indices = np.empty(len(counts), np.int64)
    representative_indices[ranks] = np.arange(len(points))
    return UniqueLocations(points.take(representative_indices, axis=0), ranks, counts)
