"""Predict the jobs of splits without refitting: with the forest, or with the training mean."""

from collections import defaultdict
from itertools import pairwise
from math import ceil
from typing import Any, NamedTuple

import joblib
import numpy as np

from farfold.evaluation.row_order import reorder_forest_input, reorder_jobs
from farfold.evaluation.splits import Splits, list_training_sets
from farfold.execution.gpu_table import Table
from farfold.execution.runner import Runner
from farfold.models.category_order import find_ranked_rows
from farfold.models.forest import Forest, ForestPrediction
from farfold.models.forest_table import ForestTable, ForestTarget
from farfold.models.matrix import to_predictor_matrix
from farfold_kernels.arrays import Array, PredictionJobs


class _PathTaskInput(NamedTuple):
    kernel: Any
    table: ForestTable
    jobs: PredictionJobs


class _PathTask(NamedTuple):
    job_indices: Array | slice  # of jobs whose training sets have the same statistics
    tree_indices: range
    uses_ranks: bool = False  # whether the jobs use the ordered categories of those statistics


def _build_train_mask(row_count: int, jobs: PredictionJobs, job_index: int) -> Array:
    train_mask = np.ones(row_count, bool)
    train_mask[jobs.withheld[jobs.starts[job_index] : jobs.stops[job_index]]] = False
    return train_mask


def _compute_training_means(target: ForestTarget, jobs: PredictionJobs) -> Array:
    """Return the (jobs, outputs) training means. Withheld targets do not affect even the rounding."""
    if target.sample_weights is not None:
        job_ranges = list_training_sets(jobs)
        train_masks = (_build_train_mask(len(target.y), jobs, job_range.start) for job_range in job_ranges)
        return np.repeat(list(map(target.compute_weighted_mean, train_masks)), list(map(len, job_ranges)), axis=0)
    fixed_point_target, scale = target.encode()
    train_sums = []
    for digits in fixed_point_target.digits.T:
        prefix_sums = np.r_[0, np.cumsum(digits[jobs.withheld])]
        train_sums.append(digits.sum() - (prefix_sums[jobs.stops] - prefix_sums[jobs.starts]))
    return scale.compute_means(np.column_stack(train_sums), len(target.y) - (jobs.stops - jobs.starts))


def predict_training_mean(target: ForestTarget, splits: Splits) -> Array:
    """Return the mean of each output over each job's training rows, with the shape (jobs, outputs)."""
    return np.vstack([_compute_training_means(target, jobs) for jobs in splits.iterate_batches()])


def _plan_tasks(table: ForestTable, jobs: PredictionJobs, tree_chunks: list[range]) -> list[_PathTask]:
    """Group the jobs by the statistics of their training sets, and give each group its fraction of the tasks."""
    if not table.has_statistics:
        return [_PathTask(slice(None), chunk) for chunk in tree_chunks]
    groups = defaultdict(list)
    for job_range in list_training_sets(jobs):
        statistics = table.compute_statistics(_build_train_mask(table.row_count, jobs, job_range.start))
        job_indices = np.arange(job_range.start, job_range.stop)
        if statistics.category_ranks:
            is_ranked = find_ranked_rows(table.get_row_ranks(statistics, jobs.queries[job_indices]).values())
            groups[joblib.hash(statistics), True].append(job_indices[is_ranked])
            job_indices = job_indices[~is_ranked]
        groups[joblib.hash(statistics.without_ranks()), False].append(job_indices)
    tasks = []
    for (_, uses_ranks), index_lists in groups.items():
        job_indices = np.concatenate(index_lists)
        if not len(job_indices):
            continue
        chunk_count = ceil(len(tree_chunks) * len(job_indices) / len(jobs.queries))
        boundaries = [tree_chunks[-1].stop * index // chunk_count for index in range(chunk_count + 1)]
        tasks += [_PathTask(job_indices, range(start, stop), uses_ranks) for start, stop in pairwise(boundaries)]
    return tasks


def _select_jobs(jobs: PredictionJobs, job_indices: Array) -> PredictionJobs:
    """Return some of `jobs` with only their own withheld rows, because a kernel copies all of those for each tree."""
    starts = jobs.starts[job_indices]
    stops = jobs.stops[job_indices]
    list_starts, list_indices, job_counts = np.unique(starts, return_inverse=True, return_counts=True)
    list_stops = stops[np.cumsum(job_counts) - 1]
    withheld = np.concatenate([jobs.withheld[start:stop] for start, stop in zip(list_starts, list_stops, strict=True)])
    shifts = (list_stops - np.cumsum(list_stops - list_starts))[list_indices]
    return PredictionJobs(withheld, starts - shifts, stops - shifts, jobs.queries[job_indices])


def _compute_votes(task_input: _PathTaskInput, task: _PathTask) -> Array:
    kernel, table, jobs = task_input
    if isinstance(task.job_indices, slice):
        return kernel(table.base_input, jobs, task.tree_indices)
    jobs = _select_jobs(jobs, task.job_indices)
    statistics = table.compute_statistics(_build_train_mask(table.row_count, jobs, 0))
    forest_input = table.build_input(statistics if task.uses_ranks else statistics.without_ranks())
    return kernel(forest_input, jobs, task.tree_indices)


def predict_with_shared_paths(
    model_name: str,
    forest: Forest,
    predictors: Table,
    target: ForestTarget,
    splits: Splits,
    runner: Runner,
    needs_stds: bool = False,
) -> ForestPrediction:
    """Return the predictions that a refit of `forest` for each job would give."""
    cost = forest.estimate_cost(*predictors.shape)
    runner = runner.select_device(cost.estimate_shared_paths(splits.fit_count, len(splits.queries)))
    table = forest.encode_table(to_predictor_matrix(predictors), target, runner, needs_stds)
    # Statistics are by original row, and a leaf's spread is a float sum that depends on the order of its rows.
    if runner.device == "cpu" and not table.has_statistics and not needs_stds:
        table = table._replace(base_input=reorder_forest_input(table.base_input, splits.row_order))
    column_count = table.base_input.spread_scale.count_vote_columns(table.scale.offsets.size)
    batch_predictions = []
    with runner.track_progress(f"{splits.label}: {model_name}", len(splits.queries) * forest.n_estimators) as progress:
        for jobs in splits.iterate_batches():
            workload = cost.estimate_shared_paths(len(list_training_sets(jobs)), len(jobs.queries))
            tasks = _plan_tasks(table, jobs, runner.split_workload(forest.n_estimators, workload))
            task_input = _PathTaskInput(runner.kernels.compute_path_votes, table, reorder_jobs(jobs, table.base_input))
            votes = np.zeros((len(jobs.queries), column_count), np.int64)
            for task, task_votes in zip(tasks, runner.run(_compute_votes, task_input, tasks), strict=True):
                votes[task.job_indices] += task_votes
                progress.advance(len(task.tree_indices) * len(task_votes))
            means, stds = ForestPrediction.from_votes(votes, table.scale, needs_stds)
            voter_counts = votes[:, -1:]
            if not voter_counts.all():  # with few trees and few rows, every bootstrap sample can be empty
                means = np.where(voter_counts, means, _compute_training_means(target, jobs))
            batch_predictions.append(ForestPrediction(means, stds))
    return ForestPrediction.from_chunks(batch_predictions)
