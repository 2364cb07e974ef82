"""Grow the full trees of a forest in parallel tasks, at once or when they are first needed."""

from collections.abc import Callable
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import numpy as np

from farfold.execution.runner import Runner
from farfold.execution.workload import Workload
from farfold_kernels.arrays import Array, ForestInput, FullTreesResult, TreeArrays, concatenate_trees

_NO_OOB_QUERIES = np.empty(0, np.uint32)


class _TaskInput(NamedTuple):
    kernel: Callable[..., FullTreesResult]
    forest_input: ForestInput
    train_mask: Array
    oob_queries: Array


def _build_trees(task_input: _TaskInput, tree_indices: range) -> FullTreesResult:
    """Return the kernel's trees, gains by predictor and out-of-bag votes for `tree_indices`."""
    return task_input.kernel(task_input.forest_input, task_input.train_mask, tree_indices, task_input.oob_queries)


class TreeGrower(NamedTuple):
    """What all sets of trees of one fit have in common."""

    tree_count: int
    train_mask: Array  # selects from the first rows of a `ForestInput`
    runner: Runner
    workload: Workload

    def grow_trees(self, forest_input: ForestInput, oob_queries: Array) -> FullTreesResult:
        """Build all trees. `oob_queries` is as for the kernel `build_full_trees`."""
        runner = self.runner
        padded_mask = np.pad(self.train_mask, (0, len(forest_input.predictors.values) - len(self.train_mask)))
        task_input = _TaskInput(runner.kernels.build_full_trees, forest_input, padded_mask, oob_queries)
        chunks = runner.split_workload(self.tree_count, self.workload)
        tree_chunks = []
        gain_chunks = []
        oob_votes = np.zeros((1, 1), np.int64)
        with runner.track_progress("Growing the forest", len(chunks)) as progress:
            for trees, gains, votes in runner.run(_build_trees, task_input, chunks):
                oob_votes = oob_votes + votes
                tree_chunks.append(trees)
                gain_chunks.append(gains)
                progress.advance(1)
        return FullTreesResult(concatenate_trees(tree_chunks), np.vstack(gain_chunks), oob_votes)

    def defer_trees(self, forest_input: ForestInput) -> "DeferredTrees":
        """Return trees that are grown on first use. The arrays that the caller of `fit` can modify are copied."""
        predictors = forest_input.predictors._replace(values=forest_input.predictors.values.copy())
        copied_input = forest_input._replace(predictors=predictors)
        grower = self._replace(train_mask=self.train_mask.copy(), runner=replace(self.runner, shows_progress=False))
        return DeferredTrees(lambda: grower.grow_trees(copied_input, _NO_OOB_QUERIES).trees)


class DeferredTrees:
    """Trees, or a function that grows them. The function runs at most once, even with several threads."""

    def __init__(self, source: TreeArrays | Callable[[], TreeArrays]) -> None:
        self._source = source
        self._lock = Lock()

    def get_trees(self) -> TreeArrays:
        with self._lock:
            if not isinstance(self._source, TreeArrays):
                self._source = self._source()
            return self._source
