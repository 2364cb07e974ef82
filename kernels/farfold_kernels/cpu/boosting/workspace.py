"""The memory of the boosting kernel: the table with each predictor sorted and binned once, and the current tree.

A tree is complete and stored as a binary heap: the root is node 1, and node i has the children 2i and 2i + 1.
"""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import Array

UNROLL_FACTOR = 4  # predictors whose histograms are updated in one pass over the rows
_MAX_BIN_COUNT = 256
_MIN_ROWS_PER_BIN = 4  # per node; with fewer, scanning the bins would cost more than scanning the rows

# Columns of `BoostingWorkspace.node_totals`.
ROW_COUNT = 0
RESIDUAL_SUM = 1

# Columns of `BoostingWorkspace.left_totals`: the row count and residual sum up to a bin, and up to a row in that bin.
BIN_LEFT_COUNT = 0
BIN_LEFT_SUM = 1
ROW_LEFT_COUNT = 2
ROW_LEFT_SUM = 3

# Columns of `BoostingWorkspace.best_splits`.
TIE_BREAK_KEY = 0  # the predictor's index in `predictor_order` << 32 | left row count; the smallest key wins
SORTED_INDEX = 1  # the split is before this index of `sorted_rows`


class BoostingWorkspace(NamedTuple):
    """The state of one fit. Sums are over the rows in the current tree's subsample."""

    values: Array  # float64 (predictors, rows): the table, transposed
    sorted_rows: Array  # uint32 (predictors, rows): the rows in ascending order of each predictor
    sorted_values: Array  # float64 (predictors, rows): the values in that order
    row_bins: Array  # uint8 (padded predictors, rows): each row's bin; padded with zeros to a multiple of UNROLL_FACTOR
    bin_starts: Array  # int64 (predictors, bins + 1): offsets into `sorted_rows`; equal values are in the same bin
    predictor_order: Array  # uint32 (predictors): the current tree's permutation, which breaks ties
    residuals: Array  # float64 (rows)
    # int64 (rows, 2): the fixed-point residual; and an upper bound on its magnitude, plus a count of 1 in the low bits
    quantized_residuals: Array
    row_nodes: Array  # uint16 (rows): the current node of each row
    sampled_row_nodes: Array  # uint16 (rows): the same for rows in the subsample, and 0 for the other rows
    selected_indices: Array  # uint32 (rows + 1): the rows to add to histograms, or the sorted indices to evaluate
    node_totals: Array  # int64 (nodes, 2): see the columns above
    histograms: Array  # int64 (padded predictors, nodes * bins): `quantized_residuals` summed by non-leaf node and bin
    left_totals: Array  # int64 (nodes, 4): see the columns above
    previous_values: Array  # float64 (nodes): the value of the node's previous row in the bin that is being searched
    best_gains: Array  # float64 (nodes): the gain of the best split so far
    best_splits: Array  # int64 (nodes, 2): see the columns above
    count_bits: int  # low bits that are reserved for the count


def _compute_bin_starts(sorted_values: Array, bin_count: int) -> Array:
    """Return the offsets of quantile bins, then the row count. A value that spans two quantiles has its own bin."""
    quantiles = sorted_values[np.arange(bin_count) * len(sorted_values) // bin_count]
    starts = np.searchsorted(sorted_values, quantiles)
    is_repeated = np.r_[False, quantiles[1:] == quantiles[:-1]]
    starts[is_repeated] = np.searchsorted(sorted_values, quantiles[is_repeated], "right")
    return np.r_[starts, len(sorted_values)]


def allocate_workspace(values: Array, residuals: Array, max_depth: int) -> BoostingWorkspace:
    """Sort and bin the (rows, predictors) `values`, and allocate the memory for trees of depth `max_depth`."""
    row_count, predictor_count = values.shape
    node_count = 2 << max_depth
    bin_count = min(_MAX_BIN_COUNT, max(1, 4 * row_count // node_count // _MIN_ROWS_PER_BIN))
    padded_predictor_count = -(-predictor_count // UNROLL_FACTOR) * UNROLL_FACTOR
    columns = np.array(values.T, order="C")
    sorted_rows = np.empty((predictor_count, row_count), np.uint32)
    sorted_values = np.empty_like(columns)
    row_bins = np.zeros((padded_predictor_count, row_count), np.uint8)
    bin_starts = np.empty((predictor_count, bin_count + 1), np.int64)
    for predictor, column in enumerate(columns):
        order = np.argsort(column)  # sums are exact, so the order of ties does not affect the result
        sorted_rows[predictor] = order
        sorted_values[predictor] = column[order]
        bin_starts[predictor] = _compute_bin_starts(sorted_values[predictor], bin_count)
        row_bins[predictor][order] = np.repeat(np.arange(bin_count, dtype=np.uint8), np.diff(bin_starts[predictor]))
    return BoostingWorkspace(
        values=columns,
        sorted_rows=sorted_rows,
        sorted_values=sorted_values,
        row_bins=row_bins,
        bin_starts=bin_starts,
        predictor_order=np.zeros(predictor_count, np.uint32),
        residuals=np.array(residuals, float),
        quantized_residuals=np.empty((row_count, 2), np.int64),
        row_nodes=np.empty(row_count, np.uint16),
        sampled_row_nodes=np.empty(row_count, np.uint16),
        selected_indices=np.empty(row_count + 1, np.uint32),
        node_totals=np.empty((node_count, 2), np.int64),
        histograms=np.empty((padded_predictor_count, node_count * bin_count), np.int64),
        left_totals=np.zeros((node_count, 4), np.int64),
        previous_values=np.full(node_count, np.inf),
        best_gains=np.empty(node_count),
        best_splits=np.empty((node_count, 2), np.int64),
        count_bits=row_count.bit_length(),
    )
