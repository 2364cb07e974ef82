"""Run one task for each fold, for analyses that need more from a training set than held-out predictions."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.splits import Splits
from farfold.execution.thread_limits import run_with_thread_limit
from farfold.folds.folds import Folds
from farfold_kernels.arrays import Array


class FoldTask(NamedTuple):
    """The rows of one fold, as indices into the evaluator's samples."""

    evaluator: Evaluator  # its runner has this task's fraction of the threads
    folds: Folds
    test_rows: Array
    withheld_rows: Array  # the test rows and the rows in their buffer

    @property
    def train_rows(self) -> Array:
        return np.delete(np.arange(len(self.evaluator.samples)), self.withheld_rows)

    def build_splits(self) -> Splits:
        """Return the splits that predict the test rows of this fold."""
        return self.evaluator.build_splits(self.folds, [self.test_rows])


class _SharedInput(NamedTuple):
    function: Callable[[FoldTask, Any], Any]
    arguments: Any
    evaluator: Evaluator
    folds: Folds


def _run_fold_task(shared: _SharedInput, label: int | None) -> Any:
    if label is None:
        test_rows = withheld_rows = np.empty(0, np.int64)
    else:
        test_sets = [np.flatnonzero(shared.folds.labels == label)]
        test_rows, withheld_rows = next(shared.folds.iterate_withheld_rows(shared.evaluator.runner, test_sets))
    return shared.function(FoldTask(shared.evaluator, shared.folds, test_rows, withheld_rows), shared.arguments)


def run_fold_tasks[Arguments, Result](
    evaluator: Evaluator,
    folds: Folds,
    function: Callable[[FoldTask, Arguments], Result],
    arguments: Arguments,
    *,
    includes_full_table: bool = False,
) -> Iterator[Result]:
    """Yield `function(task, arguments)` for each fold, in the order of the labels.

    `function` must be defined at module level, because tasks are sent to Dask and identified in checkpoints. With
    `includes_full_table`, the first result is that of a task that has no test rows and withholds nothing.
    """
    labels: list[int | None] = np.unique(folds.labels[folds.labels >= 0]).tolist()
    if includes_full_table:
        labels.insert(0, None)
    nested_evaluator = evaluator.with_runner(evaluator.runner.make_nested_runner(len(labels)))
    shared = _SharedInput(function, arguments, nested_evaluator, folds)
    return run_with_thread_limit(evaluator.runner, _run_fold_task, shared, labels)
