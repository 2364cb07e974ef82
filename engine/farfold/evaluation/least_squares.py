"""Predict the jobs of splits by least squares, as scikit-learn's refits would, with one shared QR factorisation.

A set of rows is summarised by the R factor of its QR factorisation, and further rows can be merged into that factor.
The training sets are bisected recursively, and each step merges the rows that none of its sets withholds. No row is
ever subtracted, so a withheld target does not affect even the rounding.
"""

from collections.abc import Iterator
from math import ceil
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from farfold.evaluation.splits import Splits, list_training_sets
from farfold.execution.runner import Runner
from farfold.execution.thread_limits import run_with_thread_limit
from farfold.samples.samples import Samples
from farfold_kernels.arrays import Array, PredictionJobs

# Relative to its scale, a column's spread or a singular value is rounding error below the first tolerance, and real
# above the second. Between them, scikit-learn's result depends on its version and its rounding, so it is refitted.
_ZERO_TOLERANCE = 1e-12
_CONDITIONING_TOLERANCE = 1e-5
_VALUES_PER_MERGE = 100_000  # so that one QR update stays in the CPU cache
_MAX_SETS_PER_TASK = 1024
_MAX_FACTOR_VALUES_PER_TASK = 2_000_000


class _DesignMatrix(NamedTuple):
    """The samples, prepared for the factorisation. Categories are one-hot columns."""

    # (rows, columns): ones, the centred predictors with 0 where missing, a 0/1 column for each incomplete predictor
    # that marks its missing values, and the target.
    values: Array
    weighted_values: Array  # `values`, with each row multiplied by the square root of its sample weight
    centers: Array  # (predictors,)
    incomplete_predictors: Array  # the indices of the predictors that have missing values
    sorted_values: Array  # (incomplete predictors, rows), with NaN last
    ranks: Array  # int32 (incomplete predictors, rows): each row's index in `sorted_values`
    valid_counts: Array  # (incomplete predictors,): the number of rows that have a value
    is_standardized: bool  # whether the model scales its predictors, which changes a minimum-norm solution


class _LinearFits(NamedTuple):
    """The fitted models of several training sets."""

    predictor_means: Array  # (sets, predictors)
    target_means: Array  # (sets,)
    slopes: Array  # (sets, predictors); NaN for a set that must be refitted


def _build_design_matrix(samples: Samples, is_standardized: bool) -> _DesignMatrix:
    predictors = samples.to_xy()[0].set_axis(range(len(samples.predictors)), axis=1)
    values = pd.get_dummies(predictors, dummy_na=True).to_numpy(float)
    subsample = values[:: len(values) // 1000 + 1]
    centers = np.nan_to_num(pd.DataFrame(subsample).median().to_numpy())
    values = values - centers
    is_missing = np.isnan(values)
    incomplete_predictors = np.flatnonzero(is_missing.any(axis=0))
    order = np.argsort(values[:, incomplete_predictors].T, axis=1)
    sorted_values = np.take_along_axis(values[:, incomplete_predictors].T, order, axis=1)
    values[is_missing] = 0
    indicators = is_missing[:, incomplete_predictors]
    matrix = np.ascontiguousarray(np.column_stack([np.ones(len(values)), values, indicators, samples.y]))
    return _DesignMatrix(
        values=matrix,
        weighted_values=matrix if samples.sample_weights is None else matrix * np.sqrt(samples.sample_weights)[:, None],
        centers=centers,
        incomplete_predictors=incomplete_predictors,
        sorted_values=sorted_values,
        ranks=np.argsort(order, axis=1).astype(np.int32),
        valid_counts=len(values) - indicators.sum(axis=0),
        is_standardized=is_standardized,
    )


def _compute_training_medians(design: _DesignMatrix, withheld_rows: Array) -> Array:
    """Return the median of each incomplete predictor without `withheld_rows`.

    A predictor without any training value is constant after imputation, so its fill value does not matter.
    """
    withheld_ranks = np.sort(design.ranks[:, withheld_rows], axis=1)
    train_counts = design.valid_counts - (withheld_ranks < design.valid_counts[:, None]).sum(axis=1)
    train_counts_below = withheld_ranks - np.arange(len(withheld_rows))
    # Convert the two middle ranks among the training rows to ranks among all rows.
    middle_ranks = [
        train_rank + (train_counts_below <= train_rank[:, None]).sum(axis=1)
        for train_rank in ((train_counts - 1) // 2, train_counts // 2)
    ]
    middle_indices = np.where(train_counts > 0, middle_ranks, 0).T
    return np.nan_to_num(np.take_along_axis(design.sorted_values, middle_indices, axis=1).mean(axis=1))


def _compute_r_factors(matrix: Array, withheld_rows: Array, starts: Array, stops: Array) -> Iterator[Array]:
    """Yield the R factor of each training set, which is `matrix` without the rows `withheld_rows[start:stop]`."""
    column_count = matrix.shape[1]
    rows_per_merge = max(_VALUES_PER_MERGE // column_count, 8 * column_count)
    withheld_mask = np.empty(len(matrix), bool)
    # Each entry has a range of training sets, the factor of the rows merged so far, and the rows not yet merged.
    stack: list[tuple[range, Any, Array]] = [
        (range(len(starts)), np.zeros((column_count, column_count)), np.arange(len(matrix)))
    ]
    while stack:
        sets, r_factor, pending_rows = stack.pop()
        withheld_start = starts[sets.start : sets.stop].min()
        withheld_stop = stops[sets.start : sets.stop].max()
        withheld_mask[pending_rows] = False
        withheld_mask[withheld_rows[withheld_start:withheld_stop]] = True
        is_withheld = withheld_mask[pending_rows]
        common_rows = pending_rows[~is_withheld]
        pending_rows = pending_rows[is_withheld]
        for start in range(0, len(common_rows), rows_per_merge):
            merged_rows = matrix[common_rows[start : start + rows_per_merge]]
            r_factor = np.linalg.qr(np.concatenate([r_factor, merged_rows]), mode="r")
        if len(sets) == 1:
            yield r_factor
        else:
            middle = (sets.start + sets.stop) // 2
            stack.append((range(middle, sets.stop), r_factor, pending_rows))
            stack.append((range(sets.start, middle), r_factor, pending_rows))


def _solve_factors(design: _DesignMatrix, r_factors: Array, medians: Array) -> _LinearFits:
    """Return the minimum-norm solution for each of `r_factors`, with missing values replaced by its `medians`."""
    predictor_count = len(design.centers)
    root_row_counts = r_factors[:, :1, 0]  # the signed square root of each set's row count, or total weight
    imputed = r_factors[..., 1 : 1 + predictor_count].copy()
    fill_terms = r_factors[..., 1 + predictor_count : -1] * medians[:, None]
    magnitudes = np.linalg.norm(imputed, axis=1)
    imputed[..., design.incomplete_predictors] += fill_terms
    magnitudes[:, design.incomplete_predictors] += np.linalg.norm(fill_terms, axis=1)

    # The first row of a factor holds the means, and the other rows hold the centred columns.
    spreads = np.linalg.norm(imputed[:, 1:], axis=1)
    is_varying = spreads > _ZERO_TOLERANCE * magnitudes
    uncentered_magnitudes = magnitudes + np.abs(root_row_counts * design.centers)
    needs_refit = is_varying & (spreads < _CONDITIONING_TOLERANCE * uncentered_magnitudes)
    needs_refit |= ~np.isfinite(magnitudes)

    scales = is_varying / np.where(is_varying & design.is_standardized, spreads, 1)
    scaled = np.nan_to_num(imputed[:, 1:] * scales[:, None])
    left_vectors, singular_values, right_vectors = np.linalg.svd(scaled, full_matrices=False)
    is_nonzero = singular_values > _ZERO_TOLERANCE * singular_values[:, :1]
    needs_refit |= is_nonzero & (singular_values < _CONDITIONING_TOLERANCE * singular_values[:, :1])
    projections = np.einsum("sij,si->sj", left_vectors, r_factors[:, 1:, -1])
    components = projections / np.where(is_nonzero, singular_values, np.inf)
    slopes = np.einsum("sj,sjk->sk", components, right_vectors) * scales
    return _LinearFits(
        predictor_means=imputed[:, 0] / root_row_counts,
        target_means=r_factors[:, 0, -1] / root_row_counts[:, 0],
        slopes=np.where(needs_refit.any(axis=1, keepdims=True), np.nan, slopes),
    )


def _predict_training_sets(task_input: tuple[_DesignMatrix, PredictionJobs], job_ranges: list[range]) -> Array:
    """Predict the jobs of consecutive training sets. All jobs of a set that must be refitted get NaN."""
    design, jobs = task_input
    first_jobs = [job_range.start for job_range in job_ranges]
    starts = jobs.starts[first_jobs]
    stops = jobs.stops[first_jobs]
    medians = np.zeros((len(job_ranges), len(design.incomplete_predictors)))
    if len(design.incomplete_predictors):
        for set_index, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            medians[set_index] = _compute_training_medians(design, jobs.withheld[start:stop])
    set_indices = np.repeat(np.arange(len(job_ranges)), [len(job_range) for job_range in job_ranges])
    predictor_count = len(design.centers)
    with np.errstate(all="ignore"):  # a set whose sums overflow is refitted
        r_factors = np.array(list(_compute_r_factors(design.weighted_values, jobs.withheld, starts, stops)))
        fits = _solve_factors(design, r_factors, medians)
        queries = design.values[jobs.queries[job_ranges[0].start : job_ranges[-1].stop], 1:-1]
        queries[:, design.incomplete_predictors] += queries[:, predictor_count:] * medians[set_indices]
        centered_queries = queries[:, :predictor_count] - fits.predictor_means[set_indices]
        predicted = fits.target_means[set_indices] + np.einsum("ij,ij->i", centered_queries, fits.slopes[set_indices])
    failed_sets = set_indices[~np.isfinite(predicted)]
    return np.where(np.isin(set_indices, failed_sets), np.nan, predicted)


def supports_shared_qr(estimator: Any, samples: Samples) -> bool:
    """Return whether `estimator` is ordinary least squares, and `samples` has enough rows for sharing to be faster."""
    from sklearn.linear_model import LinearRegression

    steps = [step for _, step in estimator.steps] if type(estimator) is Pipeline else [estimator]
    if [type(step) for step in steps] not in ([LinearRegression], [StandardScaler, LinearRegression]):
        return False
    if any(step.get_params() != type(step)().get_params() for step in steps):
        return False
    column_count = sum(
        len(dtype.categories) if isinstance(dtype, pd.CategoricalDtype) else 1 for dtype in samples.to_xy()[0].dtypes
    )
    return 2 * column_count < len(samples)


def predict_with_shared_qr(model_name: str, estimator: Any, samples: Samples, splits: Splits, runner: Runner) -> Array:
    """Return each job's prediction, or NaN if its training set is so nearly collinear that it must be refitted."""
    design = _build_design_matrix(samples, is_standardized=type(estimator) is Pipeline and len(estimator) == 2)
    sets_per_task = min(_MAX_SETS_PER_TASK, ceil(_MAX_FACTOR_VALUES_PER_TASK / design.values.shape[1] ** 2))
    predictions = []
    with runner.track_progress(f"{splits.label}: {model_name}", len(splits.queries)) as progress:
        for jobs in splits.iterate_batches():
            job_ranges = list_training_sets(jobs)
            tasks = [job_ranges[start : start + sets_per_task] for start in range(0, len(job_ranges), sets_per_task)]
            for task_predictions in run_with_thread_limit(runner, _predict_training_sets, (design, jobs), tasks):
                predictions.append(task_predictions)
                progress.advance(len(task_predictions))
    return np.concatenate(predictions)
