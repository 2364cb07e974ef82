"""Cost estimates for the forest. They only size tasks and select a device, so no result depends on them."""

from math import ceil, sqrt
from typing import NamedTuple

from farfold.execution.workload import Workload
from farfold_kernels.arrays import TreeArrays

_SECONDS_PER_ROW = 3e-7  # to grow one tree on one core
_TYPICAL_MAX_FEATURES = 12  # above this, histograms dominate the time
_SECONDS_PER_VOTE = 4e-8
_LAUNCHES_PER_PREDICTOR = 2  # encoding a predictor on a GPU takes about as long as this many launches
_MIN_JOBS_PER_WARP = 64  # fewer share too few paths
_MIN_ROWS_PER_WARP = 1024  # for a full tree; twice the kernel's limit, as its warps repeat the top of the tree
_MAX_WARPS_PER_TREE = 16


class ForestCost(NamedTuple):
    """The sizes that determine the time to train a forest."""

    tree_count: int
    row_count: int
    predictor_count: int
    max_features: int

    def _estimate_training(self, full_trees_per_tree: float, warps_per_tree: float) -> Workload:
        tree_seconds = _SECONDS_PER_ROW * self.row_count * max(1, self.max_features / _TYPICAL_MAX_FEATURES)
        return Workload(
            self.tree_count * full_trees_per_tree * tree_seconds,
            warp_count=self.tree_count * warps_per_tree,
            launch_count=1 + _LAUNCHES_PER_PREDICTOR * self.predictor_count,
            transfer_bytes=8 * self.row_count * self.predictor_count,
        )

    def estimate_fit(self) -> Workload:
        """Estimate the workload of building every tree in full."""
        return self._estimate_training(1, min(_MAX_WARPS_PER_TREE, ceil(self.row_count / _MIN_ROWS_PER_WARP)))

    def estimate_shared_paths(self, training_set_count: int, job_count: int) -> Workload:
        """Estimate the workload of held-out predictions with shared paths. One warp runs all jobs of a training set."""
        warps_per_tree = min(training_set_count, ceil(job_count / _MIN_JOBS_PER_WARP))
        return self._estimate_training(sqrt(training_set_count) / 2, warps_per_tree)


def estimate_prediction(trees: TreeArrays, row_count: int, predictor_count: int) -> Workload:
    """Estimate the workload of predicting `row_count` rows with fitted `trees`."""
    # A task reads every tree, so it gets at least one row for every five leaves of the largest.
    row_seconds = min(_SECONDS_PER_VOTE * len(trees.leaf_counts), 1 / trees.leaf_counts.max())
    return Workload(
        row_count * row_seconds,
        warp_count=ceil(row_count / 32) * len(trees.leaf_counts),
        transfer_bytes=8 * row_count * predictor_count + trees.nodes.nbytes,
    )
