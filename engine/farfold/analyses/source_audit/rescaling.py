"""Cross-validate with the target rescaled for each source, by scales that are fitted on each training set."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd

from farfold.analyses.source_audit.labels import Sources
from farfold.evaluation.evaluator import Evaluator
from farfold.evaluation.fold_tasks import FoldTask, run_fold_tasks
from farfold.folds.folds import Folds
from farfold_kernels.arrays import Array

_MIN_TRAIN_ROWS = 5  # of one source, to estimate its spread
_PERCENTILES = np.arange(5, 100, 5)


class LinearRescaling(NamedTuple):
    """For each source, the linear function that rescales its target."""

    slope: Array
    intercept: Array
    is_estimated: Array  # False if the source had too few rows, and got a fallback


type RescalingFitter = Callable[[Array, Array, Sources], LinearRescaling]  # takes the training targets and source codes


class _RescalingTaskInput(NamedTuple):
    fit_rescaling: RescalingFitter
    sources: Sources


def compute_source_means(target: Array, codes: Array, source_count: int, weights: Array | None = None) -> Array:
    """Return the mean of `target` for each source code. A source without rows gets the overall mean."""
    totals = np.bincount(codes, weights, source_count)
    sums = np.bincount(codes, target if weights is None else target * weights, source_count)
    return np.where(totals > 0, sums / np.where(totals > 0, totals, 1), np.average(target, weights=weights))


def _group_by_source(target: Array, codes: Array, sources: Sources) -> dict[int, Array]:
    """Return the values of each scorable source that has enough of them, and whose values vary."""
    values_by_source = {}
    for source_index in np.flatnonzero(sources.is_scorable).tolist():
        values = target[codes == source_index]
        if len(values) >= _MIN_TRAIN_ROWS and np.ptp(values):
            values_by_source[source_index] = values
    return values_by_source


def fit_standardization(target: Array, codes: Array, sources: Sources) -> LinearRescaling:
    """Rescale each source to a mean of 0 and an SD of 1. A source with too few rows uses the pooled SD."""
    source_count = len(sources.names)
    means = compute_source_means(target, codes, source_count)
    standard_deviations = np.full(source_count, np.std(target - means[codes]) or 1.0)
    is_estimated = np.zeros(source_count, bool)
    for source_index, values in _group_by_source(target, codes, sources).items():
        standard_deviations[source_index] = np.std(values, ddof=1)
        is_estimated[source_index] = True
    return LinearRescaling(1 / standard_deviations, -means / standard_deviations, is_estimated)


def fit_calibration(target: Array, codes: Array, sources: Sources) -> LinearRescaling:
    """Regress the reference's percentiles on each source's. A source with too few rows is only shifted to its mean."""
    source_count = len(sources.names)
    means = compute_source_means(target, codes, source_count)
    rescaling = LinearRescaling(
        slope=np.ones(source_count),
        intercept=means[sources.reference_index] - means,
        is_estimated=np.zeros(source_count, bool),
    )
    values_by_source = _group_by_source(target, codes, sources)
    if sources.reference_index not in values_by_source:
        return rescaling
    reference_percentiles = np.percentile(values_by_source.pop(sources.reference_index), _PERCENTILES)
    rescaling.is_estimated[sources.reference_index] = True
    for source_index, values in values_by_source.items():
        percentiles = np.percentile(values, _PERCENTILES)
        if np.ptp(percentiles):
            slope = np.cov(percentiles, reference_percentiles)[0, 1] / np.var(percentiles, ddof=1)
            rescaling.slope[source_index] = slope
            rescaling.intercept[source_index] = reference_percentiles.mean() - slope * percentiles.mean()
            rescaling.is_estimated[source_index] = True
    return rescaling


def _predict_rescaled_fold(task: FoldTask, task_input: _RescalingTaskInput) -> pd.DataFrame:
    samples = task.evaluator.samples
    codes = task_input.sources.codes
    train_rows = task.train_rows
    rescaling = task_input.fit_rescaling(samples.y[train_rows], codes[train_rows], task_input.sources)
    rescaled_samples = samples.with_target(rescaling.slope[codes] * samples.y + rescaling.intercept[codes])
    predictions = task.evaluator.with_samples(rescaled_samples).predict(task.build_splits()).table
    scored_rows = task.test_rows[rescaling.is_estimated[codes[task.test_rows]]]
    return predictions[predictions["row"].isin(samples.rows[scored_rows])]


def predict_rescaled(
    evaluator: Evaluator,
    fit_rescaling: RescalingFitter,
    sources: Sources,
    folds: Folds,
    advance_progress: Callable[[float], None],
) -> pd.DataFrame:
    """Return held-out predictions on the new scale, for the test rows whose source had its own rescaling.

    The amounts that are passed to `advance_progress` sum to 1.
    """
    fold_count = folds.get_n_splits()
    tables = []
    for table in run_fold_tasks(evaluator, folds, _predict_rescaled_fold, _RescalingTaskInput(fit_rescaling, sources)):
        tables.append(table)
        advance_progress(1 / fold_count)
    return pd.concat(tables, ignore_index=True)
