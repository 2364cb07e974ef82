"""Predict the jobs of splits with any estimator, by refitting it for each training set."""

import time
from collections.abc import Callable
from math import ceil
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from farfold.evaluation.splits import Splits, list_training_sets
from farfold.execution.gpu_table import GpuTable, Table
from farfold.execution.progress import format_duration
from farfold.execution.runner import Runner
from farfold.execution.thread_limits import run_with_thread_limit
from farfold.models.adapter import ModelAdapter
from farfold.models.capabilities import supports_arrays
from farfold.models.fitted import fit_estimator
from farfold.models.prediction import Prediction
from farfold.samples.samples import Samples
from farfold_kernels.array_module import get_array_module, to_host
from farfold_kernels.arrays import Array, PredictionJobs

_MAX_TASKS = 500  # above this, a task makes several fits
_MIN_REPORTED_SECONDS = 10


class _TrainingData(NamedTuple):
    predictors: Table | Array
    target: Any


class _RefitTaskInput(NamedTuple):
    model: ModelAdapter
    data: _TrainingData
    classes: Array | None
    sample_weights: Array | None
    build_train_mask: Callable[[int, Array], Array]  # the kernel, on the device that holds the predictors
    jobs: PredictionJobs


class _RefitTaskResult(NamedTuple):
    prediction: Prediction
    seconds_per_fit: float


def _concatenate_predictions(predictions: list[Prediction]) -> Prediction:
    """Concatenate `predictions` as float64. The rows of a fit that gave no probabilities get NaN."""
    values = np.concatenate([prediction.values for prediction in predictions], dtype=float)
    known_probabilities = [probabilities for _, probabilities, _ in predictions if probabilities is not None]
    if not known_probabilities:
        return Prediction(values)
    class_count = known_probabilities[0].shape[1]
    all_probabilities = [
        np.full((len(chunk_values), class_count), np.nan) if probabilities is None else probabilities
        for chunk_values, probabilities, _ in predictions
    ]
    return Prediction(values, np.vstack(all_probabilities))


def _refit_training_set(task_input: _RefitTaskInput, job_range: range) -> Prediction:
    """Fit the training set of the jobs in `job_range`, and predict those jobs."""
    model, (predictors, target), classes, sample_weights, build_train_mask, jobs = task_input
    withheld_rows = jobs.withheld[jobs.starts[job_range.start] : jobs.stops[job_range.start]]
    device_mask = build_train_mask(len(target), withheld_rows)
    train_mask = to_host(device_mask)
    if isinstance(predictors, GpuTable):
        train_predictors = predictors.take(get_array_module(device_mask).flatnonzero(device_mask))
    else:
        train_predictors = predictors[train_mask]
    queries = jobs.queries[job_range.start : job_range.stop].astype(np.int64)
    test_predictors = predictors[queries] if isinstance(predictors, np.ndarray) else predictors.take(queries)
    train_weights = None if sample_weights is None else sample_weights[train_mask]
    fitted = fit_estimator(
        model.name, clone(model.estimator), train_predictors, target[train_mask], classes, train_weights
    )
    return fitted.predict(test_predictors, fitted.has_probabilities)


def _refit_training_sets(task_input: _RefitTaskInput, job_ranges: list[range]) -> _RefitTaskResult:
    """Refit the model for each of `job_ranges`. Return the predictions and the mean time of a fit."""
    start_time = time.monotonic()
    predictions = [_refit_training_set(task_input, job_range) for job_range in job_ranges]
    return _RefitTaskResult(_concatenate_predictions(predictions), (time.monotonic() - start_time) / len(job_ranges))


def _prepare_training_data(model: ModelAdapter, samples: Samples, runner: Runner) -> _TrainingData:
    """Return the predictors and the target in the form with which `model` is fastest."""
    if model.requires_gpu:
        return _TrainingData(samples.get_device_predictors(runner), samples.observed)
    predictors, target = samples.to_xy()
    # scikit-learn's validation of a DataFrame takes longer than a small fit.
    if supports_arrays(model.estimator) and predictors.select_dtypes("category").empty:
        return _TrainingData(np.ascontiguousarray(predictors.to_numpy(float)), samples.observed)
    return _TrainingData(predictors, target)


def predict_with_refits(
    model: ModelAdapter, samples: Samples, splits: Splits, runner: Runner, job_mask: Array
) -> Prediction:
    """Predict the jobs in `job_mask`, which selects either all or none of the jobs of each training set.

    The first fit is timed, so that the user gets an early estimate of the total time.
    """
    data = _prepare_training_data(model, samples, runner)
    kernels = (runner if isinstance(data.predictors, GpuTable) else runner.to_cpu()).kernels
    fit_count = min(splits.fit_count, int(job_mask.sum()))
    fits_per_task = ceil(fit_count / _MAX_TASKS)
    concurrency = runner.concurrency if model.requires_gpu else runner.thread_count
    predictions: list[Prediction] = []
    job_offset = 0
    with runner.track_progress(f"{splits.label}: {model.name}", job_mask.sum()) as progress:
        for jobs in splits.iterate_batches():
            job_ranges = [job_range for job_range in list_training_sets(jobs) if job_mask[job_offset + job_range.start]]
            job_offset += len(jobs.queries)
            tasks = [job_ranges[:1]] if job_ranges and not predictions else []  # the first fit is a task of its own
            for start in range(len(tasks), len(job_ranges), fits_per_task):
                tasks.append(job_ranges[start : start + fits_per_task])
            task_input = _RefitTaskInput(
                model, data, samples.classes, samples.sample_weights, kernels.build_train_mask, jobs
            )
            for prediction, seconds_per_fit in run_with_thread_limit(runner, _refit_training_sets, task_input, tasks):
                total_seconds = seconds_per_fit * ceil(fit_count / concurrency)
                if not predictions and fit_count > 1 and total_seconds > _MIN_REPORTED_SECONDS:
                    progress.print_status(
                        f"{splits.label}: refitting {model.name} {fit_count:,} times, "
                        f"in about {format_duration(total_seconds)}."
                    )
                predictions.append(prediction)
                progress.advance(len(prediction.values))
    return _concatenate_predictions(predictions)
