"""Assign blocks or groups of rows to folds."""

import heapq

import numpy as np

from farfold.errors import validate_seed
from farfold_kernels.arrays import Array


def assign_balanced_folds(groups: Array, k: int, seed: int) -> Array:
    """Return each row's fold (int64), so that groups stay together and the `k` folds have similar row counts.

    `groups` holds each row's group index. Each group is added to the fold that has the fewest rows so far. The order
    is random but favours large groups, so that the small groups at the end can balance the folds.
    """
    group_sizes = np.bincount(groups)
    jitter = np.random.default_rng(validate_seed(seed)).uniform(0.5, 1, len(group_sizes))
    order = np.argsort(-group_sizes * jitter)
    fold_heap = [(0, fold) for fold in range(k)]  # (row count, fold)
    group_folds = np.empty(len(group_sizes), np.int64)
    for group, group_size in zip(order.tolist(), group_sizes[order].tolist(), strict=True):
        row_count, fold = fold_heap[0]
        group_folds[group] = fold
        heapq.heapreplace(fold_heap, (row_count + group_size, fold))
    return group_folds[groups]
