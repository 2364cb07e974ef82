"""Move a histogram split from its bin edge to the best code within the two adjacent non-empty bins.

The boundary rows are the node's rows in those bins, withheld or not, sorted by code. Each is stored as an item
code << 32 | row. The sign bit is set if the next item has another code.
A candidate's tie-break key is the number of boundary rows on its left << 24 | candidate index.
"""

import numpy as np

from farfold_kernels.arrays import MAX_CODE, MISSING_CODE, Array, ForestInput
from farfold_kernels.cpu.forest.gain import compute_gains, find_first_key
from farfold_kernels.cpu.forest.splits import NO_CODE, PARTITION, Split, get_predictor_codes
from farfold_kernels.cpu.forest.workspace import CACHE_KEY, CACHE_LEFT_COUNT, CACHE_STOP, MAX_CACHE_SLOTS, Workspace
from farfold_kernels.cpu.jit import jit_llvm_inline, u64
from farfold_kernels.cpu.simd import LANE_COUNT, broadcast, broadcast_last_lane, compute_prefix_sum, load, store

# A split leaves its bin edge only for this much more gain. Jobs that keep the edge continue to share a path.
_MIN_REFINEMENT_GAIN_RATIO = 1.002
_ROW_MASK = 0xFFFFFFFF


@jit_llvm_inline
def _sort_by_code(items: Array, counters: Array, item_count: int, min_code: int, max_code: int) -> None:
    """Sort the first `item_count` items by insertion sort, or by a counting sort that overwrites as many after them."""
    code_count = max_code - min_code + 1
    if item_count * item_count <= 4 * code_count:
        for i in range(1, item_count):
            item = items[i]
            j = i
            while j > 0 and items[u64(j - 1)] > item:
                items[u64(j)] = items[u64(j - 1)]
                j -= 1
            items[u64(j)] = item
        return
    for i in range(code_count + 1):
        counters[i] = 0
    for i in range(item_count):
        items[u64(item_count + i)] = items[i]
        counters[u64((items[i] >> 32) - min_code + 1)] += 1
    prefix_sum = 0
    for i in range(code_count):
        prefix_sum += counters[i]
        counters[i] = prefix_sum
    for i in range(item_count):
        item = items[u64(item_count + i)]
        code_offset = u64((item >> 32) - min_code)
        items[counters[code_offset]] = item
        counters[code_offset] += 1


@jit_llvm_inline
def _gather_boundary_rows(forest: ForestInput, workspace: Workspace, rows: Array, edge_split: Split) -> int:
    """Return the cache slot with the boundary rows of `edge_split`. The jobs of a node often choose the same bins."""
    cache = workspace.boundary_cache
    min_code = edge_split.min_code
    max_code = edge_split.code_above
    key = edge_split.predictor << 32 | min_code << 16 | max_code
    slot_count = cache[0, CACHE_KEY]
    for slot in range(slot_count, 0, -1):
        if cache[slot, CACHE_KEY] == key:
            return slot
    if slot_count == MAX_CACHE_SLOTS or cache[slot_count, CACHE_STOP] + 2 * len(rows) > len(workspace.boundary_rows):
        slot_count = 0
    codes = get_predictor_codes(forest.predictors, edge_split.predictor, len(rows))
    start = cache[slot_count, CACHE_STOP]
    items = workspace.boundary_rows[start:]
    item_count = 0
    for i in range(len(rows)):
        row = rows[i]
        items[u64(item_count)] = row
        item_count += u64(codes[u64(row)] - min_code) <= u64(max_code - min_code)
    left_count = 0
    for i in range(item_count):
        code = codes[u64(items[i])]
        items[i] |= np.int64(code) << 32
        left_count += code <= edge_split.max_code
    _sort_by_code(items, workspace.sort_counters, item_count, min_code, max_code)
    for i in range(item_count - 1):
        items[i] |= np.int64(items[i] >> 32 != items[i + 1] >> 32) << 63
    slot = slot_count + 1
    cache[0, CACHE_KEY] = slot
    cache[slot, CACHE_KEY] = key
    cache[slot, CACHE_LEFT_COUNT] = left_count
    cache[slot, CACHE_STOP] = start + item_count
    return slot


@jit_llvm_inline
def _list_candidates(workspace: Workspace, items: Array) -> int:
    """List a candidate between each two adjacent codes, with its left sum in channel 0. Return their number."""
    withheld_mask = workspace.withheld_mask
    targets = workspace.weighted_targets
    left_sums = workspace.left_sums[0]
    tie_break_keys = workspace.tie_break_keys
    candidate_count = u64(0)
    left_sum = left_sums[0]
    for i in range(len(items)):
        row = u64(items[i] & _ROW_MASK)
        left_sum += targets[row] & (withheld_mask[row] - 1)  # adds 0 for a withheld row, without a branch
        left_sums[candidate_count] = left_sum
        tie_break_keys[candidate_count] = (i + 1) << 24 | np.int64(candidate_count)
        candidate_count += u64(items[i]) >> u64(63)
    store(left_sums, candidate_count, 0)
    return int(np.int64(candidate_count))


@jit_llvm_inline
def _list_sparse_sums(workspace: Workspace, items: Array, candidate_count: int) -> None:
    """Write the candidates' left sums in the channels after channel 0, as prefix sums of the sums by code."""
    left_sums = workspace.left_sums
    withheld_mask = workspace.withheld_mask
    channels = workspace.sparse_channels.channels
    targets = workspace.sparse_channels.weighted_targets
    for channel in workspace.active_channels[2 : 1 + workspace.active_channels[0]]:
        for offset in range(1, candidate_count + LANE_COUNT, LANE_COUNT):
            store(left_sums[channel], offset, 0)
    for entry in range(channels.shape[1]):
        candidate = u64(0)
        for i in range(len(items)):
            row = u64(items[i] & _ROW_MASK)
            left_sums[channels[row, entry], candidate] += targets[row, entry] & (withheld_mask[row] - 1)
            candidate += u64(items[i]) >> u64(63)
    for channel in workspace.active_channels[2 : 1 + workspace.active_channels[0]]:
        preceding_sum = broadcast(0)
        for offset in range(0, candidate_count, LANE_COUNT):
            prefix_sums = compute_prefix_sum(load(left_sums[channel], offset))
            store(left_sums[channel], offset, preceding_sum + prefix_sums)
            preceding_sum += broadcast_last_lane(prefix_sums)
        store(left_sums[channel], candidate_count, 0)


@jit_llvm_inline
def _find_adjacent_code(workspace: Workspace, items: Array, index: int, direction: int, default: int) -> int:
    """Return the code of the first item that is not withheld, from `index` on in `direction`, or else `default`."""
    while 0 <= index < len(items) and workspace.withheld_mask[u64(items[u64(index)] & _ROW_MASK)]:
        index += direction
    return items[u64(index)] >> 32 & MAX_CODE if 0 <= index < len(items) else default


@jit_llvm_inline
def refine_split(
    forest: ForestInput, workspace: Workspace, rows: Array, edge_split: Split, left_sum: int
) -> tuple[Split, int]:
    """Return the final split and its left sum in channel 0, given `edge_split` and its `left_sum`.

    The two bins cover the codes from `edge_split.min_code` to `edge_split.code_above`, and the edge between them is
    after `edge_split.max_code`. `workspace.left_sums[:, 0]` must hold the sums to the left of both bins.
    """
    cache = workspace.boundary_cache
    slot = _gather_boundary_rows(forest, workspace, rows, edge_split)
    items = workspace.boundary_rows[cache[slot - 1, CACHE_STOP] : cache[slot, CACHE_STOP]]
    left_count = cache[slot, CACHE_LEFT_COUNT]
    gain = edge_split.gain
    candidate_count = _list_candidates(workspace, items)
    if candidate_count > 1 or (candidate_count == 1 and workspace.tie_break_keys[0] >> 24 != left_count):
        _list_sparse_sums(workspace, items, candidate_count)
        refined_gain = compute_gains(forest, workspace, candidate_count)
        if refined_gain > gain * _MIN_REFINEMENT_GAIN_RATIO:
            gain = refined_gain
            key = find_first_key(workspace, candidate_count, gain)
            left_count = key >> 24
            left_sum = workspace.left_sums[0, key & 0xFFFFFF]
    code_below = _find_adjacent_code(workspace, items, left_count - 1, -1, MISSING_CODE)
    code_above = _find_adjacent_code(workspace, items, left_count, 1, NO_CODE)
    max_code = code_below if gain > edge_split.gain else edge_split.max_code
    return Split(PARTITION, edge_split.predictor, 0, max_code, code_below, code_above, gain), left_sum
