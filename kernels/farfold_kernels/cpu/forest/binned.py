"""Find the best split of a large node from its histogram.

A candidate's tie-break key is sampled index << 44 | missing_left << 43 | bin << 24 | candidate index.
"""

from farfold_kernels.arrays import BIN_COUNT, MISSING_CODE, Array, ForestInput
from farfold_kernels.cpu.forest.gain import compute_channel_sums, compute_gains, find_first_key, get_first_left_code
from farfold_kernels.cpu.forest.refine import refine_split
from farfold_kernels.cpu.forest.splits import NARROW_BOUNDS, NO_CODE, PARTITION, Split, resample_or_stop
from farfold_kernels.cpu.forest.workspace import HISTOGRAM_STRIDE, MISSING_BIN, Workspace
from farfold_kernels.cpu.intrinsics import count_leading_zeros, count_trailing_zeros
from farfold_kernels.cpu.jit import jit_function, jit_llvm_inline, u64
from farfold_kernels.cpu.simd import (
    LANE_COUNT,
    broadcast,
    broadcast_last_lane,
    compute_prefix_sum,
    get_lane_indices,
    load,
    store,
    to_bitmask,
)


@jit_llvm_inline
def _list_left_sums(
    workspace: Workspace,
    channel: int,
    sampled_index: int,
    missing_left: int,
    start_bin: int,
    stop_bin: int,
    offset: int,
) -> int:
    """Write one channel's left sums for a range of bins, from candidate `offset` on. Return the next free offset.

    A numeric split's left side is all bins up to one, with or without the missing values.
    A categorical split's left side is one bin, or the missing values alone.
    """
    bins = workspace.histogram[u64(channel), u64(sampled_index * HISTOGRAM_STRIDE) :]
    left_sums = workspace.left_sums[u64(channel)]
    tie_break_keys = workspace.tie_break_keys
    preceding_sum = broadcast(bins[MISSING_BIN] & -missing_left)
    is_numeric = workspace.numeric_masks[sampled_index]
    key_prefix = sampled_index << 44 | missing_left << 43
    keys = (get_lane_indices() + start_bin) << 24 | (get_lane_indices() + offset) | key_prefix
    for bin_index in range(start_bin, stop_bin, LANE_COUNT):
        if is_numeric:
            prefix_sums = compute_prefix_sum(load(bins, bin_index))
            store(left_sums, offset, preceding_sum + prefix_sums)
            preceding_sum += broadcast_last_lane(prefix_sums)
        else:
            store(left_sums, offset, preceding_sum if missing_left else load(bins, bin_index))
        if channel == 0:
            store(tie_break_keys, offset, keys)
        keys += LANE_COUNT << 24 | LANE_COUNT
        offset += LANE_COUNT
    return offset


@jit_llvm_inline
def _list_candidates(workspace: Workspace, sampled_index: int, offset: int) -> int:
    """List one predictor's candidates from `offset` on, and return the next free offset.

    The rows of a deep node occupy only part of the bins, so the empty bins at both ends are skipped.
    """
    bins = workspace.histogram[0, u64(sampled_index * HISTOGRAM_STRIDE) :]
    nonempty_bin_mask = u64(0)
    for bin_index in range(0, BIN_COUNT, LANE_COUNT):
        nonempty_bin_mask |= to_bitmask(load(bins, bin_index) > 0) << u64(bin_index)
    workspace.nonempty_bin_masks[sampled_index] = nonempty_bin_mask
    for missing_left in range(1 + (bins[MISSING_BIN] > 0)):
        start_bin = 0 if missing_left else count_trailing_zeros(nonempty_bin_mask)
        stop_bin = BIN_COUNT - count_leading_zeros(nonempty_bin_mask)
        for i in range(1, workspace.active_channels[0]):
            channel = workspace.active_channels[i + 1]
            _list_left_sums(workspace, channel, sampled_index, missing_left, start_bin, stop_bin, offset)
        offset = _list_left_sums(workspace, 0, sampled_index, missing_left, start_bin, stop_bin, offset)
    return offset


@jit_function
def split_binned(
    forest: ForestInput, workspace: Workspace, rows: Array, sampled_count: int, visited_predictor_count: int
) -> Split:
    """Return the best split of the `rows` that are not withheld. `workspace` must hold their histogram and totals."""
    compute_channel_sums(forest, workspace)
    candidate_count = 0
    for sampled_index in range(sampled_count):
        candidate_count = _list_candidates(workspace, sampled_index, candidate_count)
    gain = compute_gains(forest, workspace, candidate_count)
    if gain < 0:  # each predictor has all rows in one bin, but that bin may contain several codes
        for sampled_index in range(sampled_count):
            shift = workspace.bin_shifts[sampled_index]
            nonempty_bin_mask = workspace.nonempty_bin_masks[sampled_index]
            if shift > 0 and nonempty_bin_mask:
                predictor = workspace.sampled_predictors[sampled_index]
                min_code = workspace.min_codes[predictor] + (count_trailing_zeros(nonempty_bin_mask) << shift)
                return Split(NARROW_BOUNDS, predictor, min_code, min(min_code + (1 << shift), NO_CODE) - 1, 0, 0, 0.0)
        return resample_or_stop(forest, visited_predictor_count)

    key = find_first_key(workspace, candidate_count, gain)
    sampled_index = key >> 44
    missing_left = key >> 43 & 1
    best_bin = key >> 24 & (BIN_COUNT - 1)
    candidate = key & 0xFFFFFF
    predictor = workspace.sampled_predictors[sampled_index]
    shift = workspace.bin_shifts[sampled_index]
    min_code = workspace.min_codes[predictor] + (best_bin << shift)
    max_code = min(min_code + (1 << shift), NO_CODE) - 1
    if not workspace.numeric_masks[sampled_index]:
        if missing_left:
            return Split(PARTITION, predictor, MISSING_CODE, MISSING_CODE, 0, 0, gain)
        return Split(PARTITION, predictor, min_code, max_code, 0, 0, gain)

    right_bin_mask = workspace.nonempty_bin_masks[sampled_index] >> u64(best_bin) >> u64(1)
    max_right_code = max_code  # the last code of the next non-empty bin, if there is one
    if right_bin_mask:
        max_right_code = min(max_code + 1 + ((count_trailing_zeros(right_bin_mask) + 1) << shift), NO_CODE) - 1
    left_sum = workspace.left_sums[0, candidate]
    histogram_start = sampled_index * HISTOGRAM_STRIDE
    for channel in workspace.active_channels[1 : 1 + workspace.active_channels[0]]:
        bin_sum = workspace.histogram[channel, histogram_start + best_bin]
        workspace.left_sums[channel, 0] = workspace.left_sums[channel, candidate] - bin_sum
    edge_split = Split(PARTITION, predictor, min_code, max_code, 0, max_right_code, gain)
    split, left_sum = refine_split(forest, workspace, rows, edge_split, left_sum)
    has_missing = workspace.histogram[0, histogram_start + MISSING_BIN] != 0
    first_left_code = get_first_left_code(forest, workspace, left_sum, missing_left == 1, has_missing)
    return Split(PARTITION, predictor, first_left_code, split.max_code, split.code_below, split.code_above, split.gain)
