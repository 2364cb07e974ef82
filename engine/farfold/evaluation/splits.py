"""Splits: the form to which every validation scheme is reduced.

A job predicts one sample from a training set that is the table without some withheld rows.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.execution.nearest import compute_nearest_squared
from farfold.execution.runner import Runner
from farfold.folds.folds import Folds
from farfold.space.locations import Locations
from farfold_kernels.arrays import Array, PredictionJobs, SpatialKDTree
from farfold_kernels.kd_tree import build_kd_tree, build_neighbor_index

_MAX_WITHHELD_ROWS_PER_BATCH = 4_000_000  # each thread holds one or two copies of a batch's lists


class JobSegment(NamedTuple):
    """Jobs that each withhold a prefix of the same list of rows."""

    withheld_rows: Array
    queries: Array  # (jobs,): the sample that each job predicts
    prefix_lengths: Array  # (jobs,): how many of `withheld_rows` each job withholds


@dataclass(frozen=True, eq=False)
class Splits:
    """All jobs of one validation scheme.

    Attributes
    ----------
    label : str
        The name of the scheme, for progress and notes.
    queries : int array (jobs,)
        The sample that each job predicts.
    table : DataFrame
        For each job: its fold, or its radius and repeat, and then `nearest_train_m` and `n_train`.
    fit_count : int
        The number of training sets.
    iterate_batches : callable
        Yields all jobs in order, in batches that fit in memory.
    row_order : int array (samples,)
        A permutation of the samples in which neighbours are close together.
    """

    label: str
    queries: Array
    table: pd.DataFrame
    fit_count: int
    iterate_batches: Callable[[], Iterator[PredictionJobs]]
    row_order: Array


class _FoldGeometry(NamedTuple):
    nearest_squared: Array  # (jobs,): the squared distance to the nearest training row
    withheld_counts: list[int]  # for each fold


def list_training_sets(jobs: PredictionJobs) -> list[range]:
    """Return the ranges of consecutive jobs that withhold the same rows."""
    boundaries = np.flatnonzero((np.diff(jobs.starts) != 0) | (np.diff(jobs.stops) != 0)) + 1
    return [range(start, stop) for start, stop in pairwise([0, *boundaries, len(jobs.queries)])]


def _concatenate_segments(segments: list[JobSegment]) -> PredictionJobs:
    row_lists, query_lists, prefix_lengths = zip(*segments, strict=True)
    segment_starts = np.cumsum([0, *map(len, row_lists[:-1])])
    starts = np.repeat(segment_starts, [len(queries) for queries in query_lists])
    withheld_rows = np.concatenate(row_lists).astype(np.uint32, copy=False)
    queries = np.concatenate(query_lists).astype(np.uint32, copy=False)
    return PredictionJobs(withheld_rows, starts, starts + np.concatenate(prefix_lengths), queries)


def batch_jobs(segments: Iterable[JobSegment], row_count: int) -> Iterator[PredictionJobs]:
    """Yield the jobs of `segments` in order, in batches whose lists of withheld rows fit in memory."""
    capacity = max(_MAX_WITHHELD_ROWS_PER_BATCH, 2 * row_count)
    batch: list[JobSegment] = []
    withheld_count = 0
    for segment in segments:
        if batch and withheld_count + len(segment.withheld_rows) > capacity:
            yield _concatenate_segments(batch)
            batch = []
            withheld_count = 0
        batch.append(segment)
        withheld_count += len(segment.withheld_rows)
    yield _concatenate_segments(batch)


def _measure_buffered_folds(
    folds: Folds, test_sets: list[Array], points: Array, tree: SpatialKDTree, runner: Runner
) -> _FoldGeometry:
    """Return the distances to the nearest training rows, and the withheld row counts, of folds with buffers."""
    assert folds.squared_radii is not None
    nearest_squared = []
    withheld_counts = []
    single_row_buffers = folds.find_single_row_buffers(test_sets, runner)
    for test_rows, withheld_rows in folds.iterate_withheld_rows(runner, test_sets):
        withheld_counts.append(len(withheld_rows))
        if len(test_rows) == 1 and folds.squared_radii[test_rows[0]] >= 0:
            _, _, outside_squared = next(single_row_buffers)
            nearest_squared.append(outside_squared)
        else:
            # The search returns the nearest point with another label, so the withheld rows get the label 1.
            labels = np.bincount(withheld_rows, minlength=len(points))
            index = build_neighbor_index(tree, labels)
            nearest_squared.append(compute_nearest_squared(index, points[test_rows], runner, labels[test_rows]))
    return _FoldGeometry(np.concatenate(nearest_squared), withheld_counts)


def build_fold_splits(
    folds: Folds, locations: Locations, runner: Runner, test_sets: list[Array] | None = None
) -> Splits:
    """Return a job for each test row, which withholds its fold and that fold's buffer.

    `test_sets` selects some of the folds, by their test rows.
    """
    points = locations.points
    tree = build_kd_tree(points)
    tree_ranks = np.argsort(tree.order)
    # Neighbouring folds become consecutive jobs, because they share most of their paths through the trees.
    sorted_test_sets = sorted(
        folds.list_test_sets() if test_sets is None else test_sets, key=lambda test_rows: tree_ranks[test_rows[0]]
    )
    test_counts = [len(test_rows) for test_rows in sorted_test_sets]
    queries = np.concatenate(sorted_test_sets).astype(np.uint32)
    if folds.squared_radii is None:
        labels = folds.labels + 1
        sorted_queries = tree.order[np.sort(tree_ranks[queries])]  # in this order, searches hit the CPU cache
        nearest_by_row = np.empty(len(points))
        nearest_by_row[sorted_queries] = compute_nearest_squared(
            build_neighbor_index(tree, labels), points[sorted_queries], runner, labels[sorted_queries]
        )
        geometry = _FoldGeometry(nearest_by_row[queries], test_counts)
    else:
        geometry = _measure_buffered_folds(folds, sorted_test_sets, points, tree, runner)
    table = {
        "fold": folds.labels[queries],
        "nearest_train_m": locations.to_meters(geometry.nearest_squared),
        "n_train": len(points) - np.repeat(geometry.withheld_counts, test_counts),
    }

    def iterate_batches() -> Iterator[PredictionJobs]:
        segments = (
            JobSegment(withheld_rows, test_rows, np.full(len(test_rows), len(withheld_rows)))
            for test_rows, withheld_rows in folds.iterate_withheld_rows(runner, sorted_test_sets)
        )
        return batch_jobs(segments, len(points))

    return Splits(folds.title, queries, pd.DataFrame(table), len(sorted_test_sets), iterate_batches, tree.order)
