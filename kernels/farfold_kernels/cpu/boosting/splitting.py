"""Find the best exact split of each node in one level of a tree.

Histograms give the gains at the bin edges, and an upper bound on the gains inside each bin. Only the bins that can
contain a better split, which are a few per cent of them, are then searched row by row.
A level consists of the nodes from `level_start` up to 2 * `level_start`.
"""

import numpy as np

from farfold_kernels.arrays import Array
from farfold_kernels.cpu.boosting.workspace import (
    BIN_LEFT_COUNT,
    BIN_LEFT_SUM,
    RESIDUAL_SUM,
    ROW_COUNT,
    ROW_LEFT_COUNT,
    ROW_LEFT_SUM,
    SORTED_INDEX,
    TIE_BREAK_KEY,
    UNROLL_FACTOR,
    BoostingWorkspace,
)
from farfold_kernels.cpu.forest.splits import compute_midpoint
from farfold_kernels.cpu.intrinsics import add_pair
from farfold_kernels.cpu.jit import jit_llvm_inline, u64

_GAIN_TOLERANCE_FACTOR = 1 - 1e-9  # so that rounding errors never exclude a candidate
_IS_SCANNED = 0  # the column of `left_totals` that `_build_histograms` uses for a flag


@jit_llvm_inline
def _build_histograms(workspace: BoostingWorkspace, level_start: int) -> None:
    """Build the level's histograms: the smaller of two siblings from its rows, and the larger by subtraction."""
    histograms = workspace.histograms
    totals = workspace.node_totals
    row_bins = workspace.row_bins
    residuals = workspace.quantized_residuals
    row_nodes = workspace.sampled_row_nodes
    selected_rows = workspace.selected_indices
    bin_count = workspace.bin_starts.shape[1] - 1
    workspace.left_totals[0, _IS_SCANNED] = 0  # node 0 holds the rows outside the subsample
    for node in range(level_start, 2 * level_start):
        # Scan the root, and the smaller of two siblings. If they are equal in size, scan the left one.
        workspace.left_totals[node, _IS_SCANNED] = (
            node == 1 or 2 * totals[node, ROW_COUNT] + (node & 1) <= 2 * totals[node ^ 1, ROW_COUNT]
        )
    selected_count = 0
    for row in range(len(row_nodes)):
        selected_rows[u64(selected_count)] = row
        selected_count += workspace.left_totals[row_nodes[row], _IS_SCANNED]
    for start_predictor in range(0, len(row_bins), UNROLL_FACTOR):
        for predictor in range(start_predictor, start_predictor + UNROLL_FACTOR):
            for offset in range(2 * level_start * bin_count, 4 * level_start * bin_count):
                histograms[u64(predictor), u64(offset)] = 0
        for row in selected_rows[:selected_count]:
            node_offset = row_nodes[row] * bin_count
            for i in range(UNROLL_FACTOR):
                bin_offset = 2 * (node_offset + row_bins[u64(start_predictor + i), row])
                add_pair(histograms[u64(start_predictor + i)], bin_offset, residuals, 2 * row)
        for predictor in range(start_predictor, start_predictor + UNROLL_FACTOR):
            for node in range(level_start, 2 * level_start):
                histogram = histograms[u64(predictor)]
                node_start = u64(2 * bin_count * node)
                parent_start = u64(2 * bin_count * (node >> 1))
                sibling_start = u64(2 * bin_count * (node ^ 1))
                for offset in range(u64(0 if workspace.left_totals[node, _IS_SCANNED] else 2 * bin_count)):
                    difference = histogram[parent_start + offset] - histogram[sibling_start + offset]
                    histogram[node_start + offset] = difference


@jit_llvm_inline
def _update_best_split(
    workspace: BoostingWorkspace,
    node: int,
    left_count: int,
    left_sum: int,
    order_index: int,
    sorted_index: int,
    is_valid: bool,
) -> None:
    """Record a split if it is the node's best. Ties go to the lowest `order_index`, then to the lowest threshold."""
    node_weight = float(workspace.node_totals[node, ROW_COUNT])
    left_weight = float(left_count)
    excess = left_sum * node_weight - workspace.node_totals[node, RESIDUAL_SUM] * left_weight
    denominator = left_weight * (node_weight - left_weight) * node_weight
    # If a side is empty, both `excess` and `denominator` are exactly 0.
    if is_valid & (excess * excess > workspace.best_gains[node] * _GAIN_TOLERANCE_FACTOR * denominator):
        gain = excess * excess / denominator
        best_gain = workspace.best_gains[node]
        key = order_index << 32 | left_count
        if gain > best_gain or (gain == best_gain and key < workspace.best_splits[node, TIE_BREAK_KEY]):
            workspace.best_gains[node] = gain
            workspace.best_splits[node, TIE_BREAK_KEY] = key
            workspace.best_splits[node, SORTED_INDEX] = sorted_index


@jit_llvm_inline
def _can_improve_gain(
    workspace: BoostingWorkspace,
    node: int,
    left_count: int,
    left_sum: int,
    bin_row_count: int,
    bin_sum: int,
    magnitude_sum: float,
) -> bool:
    """Return whether a split inside a bin can exceed the node's best gain.

    `left_count` and `left_sum` cover the preceding bins. `magnitude_sum` bounds the bin's sum of absolute residuals.
    """
    node_weight = float(workspace.node_totals[node, ROW_COUNT])
    node_sum = float(workspace.node_totals[node, RESIDUAL_SUM])
    midpoint_excess = (left_sum + bin_sum / 2) * node_weight - node_sum * (left_count + bin_row_count / 2)
    max_excess = abs(midpoint_excess) + (magnitude_sum * node_weight + abs(node_sum) * bin_row_count) / 2
    first_product = (left_count + 1) * (node_weight - left_count - 1)
    last_product = (left_count + bin_row_count - 1) * (node_weight - left_count - bin_row_count + 1)
    min_denominator = min(first_product, last_product) * node_weight
    return (bin_row_count > 1) & (
        max_excess * max_excess > workspace.best_gains[node] * _GAIN_TOLERANCE_FACTOR * min_denominator
    )


@jit_llvm_inline
def _search_bin(workspace: BoostingWorkspace, order_index: int, start: int, stop: int) -> None:
    """Evaluate, in every node of the level, the split before each sampled row from sorted index `start` to `stop`."""
    predictor = workspace.predictor_order[order_index]
    left_totals = workspace.left_totals
    previous_values = workspace.previous_values
    row_nodes = workspace.sampled_row_nodes
    selected_indices = workspace.selected_indices
    sorted_rows = workspace.sorted_rows[predictor]
    sorted_values = workspace.sorted_values[predictor]
    selected_count = 0
    for sorted_index in range(start, stop):
        selected_indices[u64(selected_count)] = sorted_index
        selected_count += row_nodes[sorted_rows[u64(sorted_index)]] != 0
    for sorted_index in selected_indices[:selected_count]:
        row = sorted_rows[sorted_index]
        value = sorted_values[sorted_index]
        node = row_nodes[row]
        left_count = left_totals[node, ROW_LEFT_COUNT]
        left_sum = left_totals[node, ROW_LEFT_SUM]
        is_new_value = value > previous_values[node]
        _update_best_split(workspace, node, left_count, left_sum, order_index, sorted_index, is_new_value)
        left_count += 1
        left_sum += workspace.quantized_residuals[row, 0]
        left_totals[node, ROW_LEFT_COUNT] = left_count
        left_totals[node, ROW_LEFT_SUM] = left_sum
        previous_values[node] = value


@jit_llvm_inline
def _search_predictor(workspace: BoostingWorkspace, level_start: int, order_index: int) -> None:
    """Search those bins of one predictor that can improve the best split of any node in the level."""
    predictor = workspace.predictor_order[order_index]
    left_totals = workspace.left_totals
    count_mask = (1 << workspace.count_bits) - 1
    histogram = workspace.histograms[predictor]
    bin_starts = workspace.bin_starts[predictor]
    bin_count = len(bin_starts) - 1
    for node in range(level_start, 2 * level_start):
        left_totals[node, BIN_LEFT_COUNT] = 0
        left_totals[node, BIN_LEFT_SUM] = 0
    for bin_index in range(bin_count):
        start = bin_starts[bin_index]
        stop = bin_starts[bin_index + 1]
        needs_search = False
        for node in range(level_start, 2 * level_start):
            offset = u64(2 * (node * bin_count + bin_index))
            left_count = left_totals[u64(node), BIN_LEFT_COUNT]
            left_sum = left_totals[u64(node), BIN_LEFT_SUM]
            bin_sum = histogram[offset]
            magnitude_and_count = histogram[offset + u64(1)]
            row_count = magnitude_and_count & count_mask
            magnitude = float(magnitude_and_count - row_count)
            needs_search |= _can_improve_gain(workspace, u64(node), left_count, left_sum, row_count, bin_sum, magnitude)
            next_left_count = left_count + row_count
            next_left_sum = left_sum + bin_sum
            left_totals[u64(node), BIN_LEFT_COUNT] = next_left_count
            left_totals[u64(node), BIN_LEFT_SUM] = next_left_sum
            left_totals[u64(node), ROW_LEFT_COUNT] = left_count
            left_totals[u64(node), ROW_LEFT_SUM] = left_sum
        if needs_search and workspace.sorted_values[predictor, start] < workspace.sorted_values[predictor, stop - 1]:
            for node in range(level_start, 2 * level_start):
                workspace.previous_values[node] = np.inf
            _search_bin(workspace, order_index, start, stop)


@jit_llvm_inline
def _compute_threshold(workspace: BoostingWorkspace, node: int, predictor: int, sorted_index: int) -> float:
    """Return the midpoint between the node's last value before `sorted_index` and its first value from there on."""
    left_index = sorted_index - 1
    while workspace.sampled_row_nodes[workspace.sorted_rows[predictor, u64(left_index)]] != node:
        left_index -= 1
    right_index = sorted_index
    while workspace.sampled_row_nodes[workspace.sorted_rows[predictor, u64(right_index)]] != node:
        right_index += 1
    left_value = workspace.sorted_values[predictor, left_index]
    return compute_midpoint(left_value, workspace.sorted_values[predictor, right_index])


@jit_llvm_inline
def split_level(workspace: BoostingWorkspace, level_start: int, predictors: Array, thresholds: Array) -> None:
    """Set `predictors`, `thresholds` and `workspace.best_gains` for the nodes of one level."""
    _build_histograms(workspace, level_start)
    count_mask = (1 << workspace.count_bits) - 1
    for node in range(level_start, 2 * level_start):
        workspace.best_gains[node] = 0
        for order_index in range(len(workspace.predictor_order)):
            predictor = workspace.predictor_order[order_index]
            bin_starts = workspace.bin_starts[predictor]
            histogram = workspace.histograms[predictor, 2 * node * (len(bin_starts) - 1) :]
            left_count = 0
            left_sum = 0
            for bin_index in range(len(bin_starts) - 2):
                left_count += histogram[u64(2 * bin_index + 1)] & count_mask
                left_sum += histogram[u64(2 * bin_index)]
                bin_stop = bin_starts[bin_index + 1]
                _update_best_split(workspace, u64(node), left_count, left_sum, order_index, bin_stop, True)
    for order_index in range(len(workspace.predictor_order)):
        _search_predictor(workspace, level_start, order_index)
    for node in range(level_start, 2 * level_start):
        if workspace.best_gains[node] > 0:
            predictor = workspace.predictor_order[workspace.best_splits[node, TIE_BREAK_KEY] >> 32]
            predictors[node] = predictor
            thresholds[node] = _compute_threshold(workspace, node, predictor, workspace.best_splits[node, SORTED_INDEX])
