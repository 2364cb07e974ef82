"""Reorder a forest's rows by location, so that the rows of a buffer or a fold are close in memory.

No prediction changes: every sum is an integer, and each row keeps the bootstrap weights of its original index.
"""

import numpy as np

from farfold_kernels.arrays import PADDING_ROWS, Array, ForestInput, PredictionJobs


def reorder_forest_input(forest_input: ForestInput, row_order: Array) -> ForestInput:
    """Return the unweighted `forest_input` for the CPU, with row i taken from row `row_order[i]`."""
    predictors = forest_input.predictors
    padded_order = np.r_[row_order, len(row_order) + np.arange(PADDING_ROWS)]
    return forest_input._replace(
        predictors=predictors._replace(
            values=predictors.values.take(row_order, axis=0),
            codes=predictors.codes.take(padded_order, axis=0),
            column_codes=predictors.column_codes.take(row_order, axis=1),
        ),
        target=forest_input.target._replace(packed_targets=forest_input.target.packed_targets.take(row_order, axis=0)),
        original_rows=row_order.astype(np.uint32),
    )


def reorder_jobs(jobs: PredictionJobs, forest_input: ForestInput) -> PredictionJobs:
    """Convert the row indices in `jobs` to those of `forest_input`, if it has been reordered."""
    original_rows = forest_input.original_rows
    if not len(original_rows):
        return jobs
    new_rows = np.empty_like(original_rows)
    new_rows[original_rows] = np.arange(len(original_rows))
    # Rows that the same jobs withhold can be in any order. Sorted, they are read from memory in sequence.
    boundaries = np.unique(np.r_[0, jobs.starts, jobs.stops, len(jobs.withheld)])
    keys = np.repeat(boundaries[:-1] << 32, np.diff(boundaries)) + new_rows.take(jobs.withheld)
    keys.sort()
    return jobs._replace(withheld=keys.astype(np.uint32), queries=new_rows.take(jobs.queries))
