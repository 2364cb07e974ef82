"""Ward's hierarchical clustering in linear memory.

Two clusters that are reciprocal nearest neighbours under Ward's criterion are merged eventually, whichever other
merges come first. Each round therefore merges all such pairs, and finds them with a k-d tree of the centroids.
"""

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from farfold_kernels.arrays import Array

_MAX_CANDIDATES_PER_QUERY = 4_000_000  # bounds the memory of one k-d tree query
_INITIAL_NEIGHBOR_COUNT = 6
_NEIGHBOR_GROWTH_FACTOR = 3
_MAX_SERIAL_QUERIES = 5000


class _NearestClusters(NamedTuple):
    """For each cluster, the other cluster with the lowest merge cost."""

    indices: Array
    merge_costs: Array  # the increase in the within-cluster sum of squares


class WardOrder(NamedTuple):
    """A Ward dendrogram. Cutting `order` at the q - 1 largest `merge_costs` gives q clusters."""

    order: Array  # point indices, such that every cluster is a contiguous run
    merge_costs: Array  # element i is the cost of the merge that joins order[i] and order[i + 1]


def _find_nearest_clusters(centroids: Array, sizes: Array, workers: int) -> _NearestClusters:
    """Find each cluster's nearest neighbour under Ward's criterion. Ties are broken by a fixed order of the pairs."""
    tree = KDTree(centroids, balanced_tree=False)
    cluster_count = len(centroids)
    nearest = np.empty(cluster_count, np.int64)
    merge_costs = np.empty(cluster_count)
    priorities = np.random.default_rng(cluster_count).permutation(cluster_count)
    unresolved = np.arange(cluster_count)
    neighbor_count = _INITIAL_NEIGHBOR_COUNT
    while len(unresolved):
        neighbor_count = min(neighbor_count, cluster_count)
        chunk_count = len(unresolved) * neighbor_count // _MAX_CANDIDATES_PER_QUERY + 1
        resolved_masks = []
        for chunk in np.array_split(unresolved, chunk_count):
            query_workers = workers if len(chunk) > _MAX_SERIAL_QUERIES else 1
            distances, neighbors = tree.query(centroids[chunk], neighbor_count, workers=query_workers)
            chunk_sizes = sizes[chunk, None]
            is_self = neighbors == chunk[:, None]
            costs = np.where(is_self, np.inf, distances**2 / (1 / chunk_sizes + 1 / sizes[neighbors]))
            merge_costs[chunk] = costs.min(axis=1)
            # XOR is symmetric, so both clusters of a pair give it the same key.
            pair_keys = priorities[neighbors] ^ priorities[chunk, None]
            tie_break_keys = np.where(costs == merge_costs[chunk, None], pair_keys, 2 * cluster_count)
            nearest[chunk] = neighbors[np.arange(len(chunk)), tie_break_keys.argmin(axis=1)]
            # No cluster beyond the queried neighbours can have a merge cost below this bound.
            cost_bounds = distances[:, -1] ** 2 / (1 / chunk_sizes[:, 0] + 1 / sizes.min())
            resolved_masks.append((merge_costs[chunk] < cost_bounds) | (neighbor_count == cluster_count))
        unresolved = unresolved[~np.concatenate(resolved_masks)]
        neighbor_count *= _NEIGHBOR_GROWTH_FACTOR
    return _NearestClusters(nearest, merge_costs)


def compute_ward_order(points: Array, counts: Array, workers: int) -> WardOrder:
    """Compute the Ward dendrogram of distinct `points` with the weights `counts`, using `workers` threads."""
    centroids = points - points.mean(axis=0)
    sizes = counts.astype(float)
    # Each cluster is a linked list of points, and a merge concatenates two lists.
    heads = np.arange(len(points))
    tails = np.arange(len(points))
    next_points = np.arange(len(points))
    link_costs = np.zeros(len(points))
    while len(centroids) > 1:
        nearest, merge_costs = _find_nearest_clusters(centroids, sizes, workers)
        cluster_indices = np.arange(len(centroids))
        left = np.flatnonzero((nearest[nearest] == cluster_indices) & (nearest > cluster_indices))
        right = nearest[left]
        next_points[tails[left]] = heads[right]
        link_costs[tails[left]] = merge_costs[left]
        tails[left] = tails[right]
        right_fractions = sizes[right] / (sizes[left] + sizes[right])
        centroids[left] += (centroids[right] - centroids[left]) * right_fractions[:, None]
        sizes[left] += sizes[right]
        centroids = np.delete(centroids, right, axis=0)
        sizes = np.delete(sizes, right)
        heads = np.delete(heads, right)
        tails = np.delete(tails, right)

    order = [int(heads[0])]
    links = next_points.tolist()
    for _ in range(len(points) - 1):
        order.append(links[order[-1]])
    return WardOrder(np.array(order), link_costs[order[:-1]])
