"""Find the best split of a small node by evaluating every possible split.

Nothing is sorted: each row's code is a candidate, and every row is compared with it, with one predictor per SIMD lane.
If there are fewer predictors than lanes, a vector holds the candidates of several rows.
Codes are rotated by 1, modulo 2^16, to put the missing values on the right.
A candidate's tie-break key is sampled index << 44 | missing_left << 43 | rotated code << 24 | candidate index.
"""

from farfold_kernels.arrays import BIN_COUNT, MAX_CODE, MISSING_CODE, Array, ForestInput
from farfold_kernels.cpu.forest.gain import compute_channel_sums, compute_gains, find_smallest_key, get_first_left_code
from farfold_kernels.cpu.forest.splits import LEAF_DECISION, NO_CODE, PARTITION, Split, resample_or_stop
from farfold_kernels.cpu.forest.workspace import Workspace
from farfold_kernels.cpu.intrinsics import count_leading_zeros
from farfold_kernels.cpu.jit import jit_llvm_inline, u64
from farfold_kernels.cpu.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast,
    gather,
    get_lane_indices,
    load,
    reduce_any,
    select,
    store,
)


@jit_llvm_inline
def _is_left(split_codes: SimdVector, row_codes: SimdVector, max_differences: SimdVector) -> SimdVector:
    """Return a mask of the lanes in which the row's code is 0 to `max_differences` below the split's."""
    return ((split_codes - row_codes) & MAX_CODE) <= max_differences


@jit_llvm_inline
def _list_sparse_sums(
    workspace: Workspace, rows: Array, rotation: int, numeric_masks: SimdVector, offset: int, candidate_count: int
) -> None:
    """Write the left sums of the candidates from `offset` on, in the channels after channel 0."""
    left_sums = workspace.left_sums
    channel_stride = left_sums.shape[1]
    candidate_codes = workspace.candidate_codes
    sparse = workspace.sparse_channels
    for channel in workspace.active_channels[2 : 1 + workspace.active_channels[0]]:
        for i in range(0, candidate_count, LANE_COUNT):
            store(left_sums, channel * channel_stride + offset + i, 0)
    for j in range(len(rows)):
        row_codes = load(workspace.small_node_codes, j * LANE_COUNT)
        for entry in range(sparse.channels.shape[1]):
            target = sparse.weighted_targets[rows[j], entry]
            start = sparse.channels[rows[j], entry] * channel_stride + offset
            for i in range(0, candidate_count, LANE_COUNT):
                split_codes = load(candidate_codes, i)
                is_left = _is_left(split_codes, row_codes, (split_codes - rotation) & MAX_CODE & numeric_masks)
                store(left_sums, start + i, load(left_sums, start + i) + select(is_left, target, 0))


@jit_llvm_inline
def _fill_idle_lanes(workspace: Workspace, start_index: int, predictor_count: int) -> int:
    """Repeat the `predictor_count` sampled predictors from `start_index` on to fill a vector. Return the period.

    The period is a power of two. A lane that only pads it repeats a predictor with a later key, and so never wins.
    """
    period = 1 << (64 - count_leading_zeros(predictor_count - 1))
    for lane in range(predictor_count, LANE_COUNT):
        source = u64(start_index + min(lane & (period - 1), predictor_count - 1))
        workspace.sampled_predictors[u64(start_index + lane)] = workspace.sampled_predictors[source]
        workspace.numeric_masks[u64(start_index + lane)] = workspace.numeric_masks[source]
    return period


@jit_llvm_inline
def _list_candidates(
    forest: ForestInput, workspace: Workspace, rows: Array, start_index: int, sampled_count: int, offset: int
) -> int:
    """List the candidates of the vector of sampled predictors at `start_index`. Return the next free `offset`."""
    node_codes = workspace.small_node_codes
    candidate_codes = workspace.candidate_codes
    targets = workspace.chunk_targets
    left_sums = workspace.left_sums
    tie_break_keys = workspace.tie_break_keys
    codes = forest.predictors.codes
    period = _fill_idle_lanes(workspace, start_index, min(LANE_COUNT, sampled_count - start_index))
    predictors = workspace.sampled_predictors[start_index:]
    has_missing = broadcast(0)
    for i in range(len(rows)):
        row_codes = gather(codes[rows[i]], predictors)
        targets[i] = workspace.weighted_targets[rows[i]]
        store(node_codes, i * LANE_COUNT, row_codes)
        store(candidate_codes, i * period, row_codes)  # the next row overwrites all but the first period
        has_missing = select(row_codes == MISSING_CODE, 1, has_missing)
    candidate_count = (len(rows) * period + LANE_COUNT - 1) & -LANE_COUNT
    numeric_masks = load(workspace.numeric_masks, start_index)
    lane_keys = ((get_lane_indices() & (period - 1)) + start_index) << 44 | get_lane_indices()
    for missing_left in range(1 + reduce_any(has_missing > 0)):
        rotation = 1 - missing_left
        for i in range(0, candidate_count, LANE_COUNT):
            split_codes = load(candidate_codes, i)
            rotated_codes = (split_codes - rotation) & MAX_CODE
            left_sum = broadcast(0)
            for j in range(len(rows)):
                is_left = _is_left(split_codes, load(node_codes, j * LANE_COUNT), rotated_codes & numeric_masks)
                left_sum += select(is_left, targets[j], 0)
            store(left_sums, offset + i, left_sum)
            store(tie_break_keys, offset + i, lane_keys | missing_left << 43 | rotated_codes << 24 | (offset + i))
        if workspace.active_channels[0] > 1:
            _list_sparse_sums(workspace, rows, rotation, numeric_masks, offset, candidate_count)
        offset += candidate_count
    return offset


@jit_llvm_inline
def split_exact(
    forest: ForestInput, workspace: Workspace, rows: Array, sampled_count: int, visited_predictor_count: int
) -> Split:
    """Return the best split of `rows` on the sampled predictors. `workspace` must hold their totals."""
    compute_channel_sums(forest, workspace)
    candidate_count = 0
    for start_index in range(0, sampled_count, LANE_COUNT):
        candidate_count = _list_candidates(forest, workspace, rows, start_index, sampled_count, candidate_count)
    gain = compute_gains(forest, workspace, candidate_count)
    if gain < 0:
        # Rows that tie on a many-valued predictor form a leaf, as in R. Splitting them on other predictors would divide
        # a grid into one-pixel strips, which costs a forest on coordinates 0.01 of R2 far from its samples.
        for sampled_index in range(sampled_count):
            predictor = workspace.sampled_predictors[sampled_index]
            if workspace.numeric_masks[sampled_index] and forest.predictors.max_codes[predictor] > BIN_COUNT:
                return LEAF_DECISION
        return resample_or_stop(forest, visited_predictor_count)
    key = find_smallest_key(workspace, candidate_count, gain)
    sampled_index = key >> 44
    missing_left = key >> 43 & 1
    predictor = workspace.sampled_predictors[sampled_index]
    code_below = ((key >> 24) + 1 - missing_left) & MAX_CODE
    if not workspace.numeric_masks[sampled_index]:
        return Split(PARTITION, predictor, code_below, code_below, 0, 0, gain)
    code_above = NO_CODE
    has_missing = False
    for i in range(len(rows)):
        code = forest.predictors.codes[rows[i], u64(predictor)]
        code_above = min(code_above, code if code > code_below else NO_CODE)
        has_missing |= code == MISSING_CODE
    left_sum = workspace.left_sums[0, key & 0xFFFFFF]
    first_left_code = get_first_left_code(forest, workspace, left_sum, missing_left == 1, has_missing)
    return Split(PARTITION, predictor, first_left_code, code_below, code_below, code_above, gain)
