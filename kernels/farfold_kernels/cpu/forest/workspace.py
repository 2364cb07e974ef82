"""The memory that one thread reuses for every node that it splits."""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import BIN_COUNT, MAX_CODE, MAX_EXACT_SPLIT_WEIGHT, Array, ForestInput
from farfold_kernels.cpu.simd import CODE_LANE_COUNT, LANE_COUNT

# The elements of one predictor's histogram. Zeros follow the bins, so that a vector can be loaded from any bin.
HISTOGRAM_STRIDE = BIN_COUNT + LANE_COUNT
MISSING_BIN = HISTOGRAM_STRIDE - 1  # the element for missing values
ROWS_PER_CHUNK = 64  # rows that are added to a histogram at a time
MAX_CACHE_SLOTS = 32  # of `Workspace.boundary_cache`

# Columns of `Workspace.channel_sums`.
QUOTIENT = 0  # of the channel's sum divided by the node's weight
REMAINDER = 1  # of that division
LIMB_SCALE = 2
STARTS_OUTPUT = 3  # 1 if the previous active channel belongs to another output

# Columns of `Workspace.boundary_cache`, whose slots start at row 1.
CACHE_KEY = 0  # predictor << 32 | min code << 16 | max code; in row 0, the number of slots in use
CACHE_LEFT_COUNT = 1  # rows in the left bin
CACHE_STOP = 2  # the offset in `boundary_rows` at which the slot's rows end and the next slot's start; 0 in row 0


class SparseChannels(NamedTuple):
    """Each row's non-zero targets in the channels after channel 0. They are sparse because a row has only one class.

    `entries` is the maximum number of such targets in a row. Shorter rows are padded with zeros in channel 0.
    """

    channels: Array  # uint32 (rows, entries)
    packed_targets: Array  # int64 (rows, entries)
    weighted_targets: Array  # int64 (rows, entries): `packed_targets` times the row's bootstrap weight


class Workspace(NamedTuple):
    """Scratch arrays for the current tree and node.

    `sampled` is `max_features` rounded up to whole vectors, and a sampled index is an index along that dimension.
    `padded` is the number of predictors, rounded up to whole vectors of codes.
    """

    weights: Array  # uint8 (rows): the bootstrap weights of the current tree
    weighted_targets: Array  # int64 (rows): `weights` times the packed target of channel 0
    sparse_channels: SparseChannels
    withheld_mask: Array  # uint8 (rows): 1 for a row of the node that does not train; the code that sets it clears it
    boundary_rows: Array  # int64 (3 * rows): the sorted rows in the two bins of each cached split; see refine.py

    shuffled_predictors: Array  # uint32 (predictors): the node's partial shuffle
    min_codes: Array  # uint16 (padded): the first code of bin 0
    bin_multipliers: Array  # uint16 (padded): the factor that moves a code's bin to the top 6 bits

    sampled_predictors: Array  # int64 (sampled)
    bin_shifts: Array  # int64 (sampled): log2 of the number of codes per bin
    numeric_masks: Array  # int64 (sampled): all bits set for a numeric predictor, and 0 for a categorical one
    nonempty_bin_masks: Array  # uint64 (sampled): bit i is set if bin i contains a training row
    chunk_bin_offsets: Array  # uint64 (sampled): the predictor's offset in `chunk_bins` for the first row

    totals: Array  # int64 (channels): the node's sum of weighted targets
    active_channels: Array  # int64 (channels + 1): the number of channels with a non-zero total, then those channels
    channel_sums: Array  # float64 (channels, 4): a row for each active channel; see the columns above
    histogram: Array  # int64 (channels, max_features * HISTOGRAM_STRIDE): the sums of weighted targets

    left_sums: Array  # int64 (channels, candidates): the sum of weighted targets left of each candidate split
    tie_break_keys: Array  # int64 (candidates): among equal gains, the smallest key wins
    gains: Array  # float64 (candidates)

    chunk_bins: Array  # uint16 (padded * ROWS_PER_CHUNK): a chunk's bins, by (vector of predictors, row, lane)
    chunk_targets: Array  # int64 (ROWS_PER_CHUNK): the weighted targets of a chunk or of a small node
    chunk_channel_offsets: Array  # uint64 (ROWS_PER_CHUNK): the offset in `histogram` of the channel of each of those
    small_node_codes: Array  # int64 (MAX_EXACT_SPLIT_WEIGHT * LANE_COUNT): codes by (row, lane)
    candidate_codes: Array  # int64 (MAX_EXACT_SPLIT_WEIGHT * LANE_COUNT): the same codes, without repeated lanes
    sort_counters: Array  # uint32 (MAX_CODE + 2): for counting sorts
    boundary_cache: Array  # int64 (MAX_CACHE_SLOTS + 1, 3): the lists in `boundary_rows`; see the columns above


def allocate_aligned(*shape: int) -> Array:
    """Return int64 zeros that start at a cache line boundary, so that no vector spans two lines."""
    size = int(np.prod(shape))
    buffer = np.zeros(size + LANE_COUNT, np.int64)
    start = -buffer.ctypes.data // 8 % LANE_COUNT
    return buffer[start : start + size].reshape(shape)


def _build_sparse_channels(packed_targets: Array) -> SparseChannels:
    rows, channel_offsets = np.nonzero(packed_targets[:, 1:])
    channels = channel_offsets + 1
    entry_counts = np.bincount(rows, minlength=len(packed_targets))
    entries = np.arange(len(rows)) - (np.cumsum(entry_counts) - entry_counts)[rows]
    shape = (len(packed_targets), entry_counts.max())
    sparse = SparseChannels(np.zeros(shape, np.uint32), np.zeros(shape, np.int64), np.empty(shape, np.int64))
    sparse.channels[rows, entries] = channels
    sparse.packed_targets[rows, entries] = packed_targets[rows, channels]
    return sparse


def allocate_workspace(forest: ForestInput) -> Workspace:
    """Allocate the workspace of one thread."""
    row_count, predictor_count = forest.predictors.values.shape
    channel_count = forest.target.packed_targets.shape[1]
    sampled_capacity = -(-forest.max_features // LANE_COUNT) * LANE_COUNT
    padded_predictor_count = -(-predictor_count // CODE_LANE_COUNT) * CODE_LANE_COUNT
    # Withheld rows can have any number of distinct codes between the two bins of a split.
    max_boundary_codes = min(row_count, MAX_CODE) // LANE_COUNT * LANE_COUNT
    candidate_capacity = max(2 * BIN_COUNT * sampled_capacity, max_boundary_codes) + 3 * LANE_COUNT
    return Workspace(
        weights=np.empty(row_count, np.uint8),
        weighted_targets=np.empty(row_count, np.int64),
        sparse_channels=_build_sparse_channels(forest.target.packed_targets),
        withheld_mask=np.zeros(row_count, np.uint8),
        boundary_rows=np.empty(3 * row_count, np.int64),
        shuffled_predictors=np.empty(predictor_count, np.uint32),
        min_codes=allocate_aligned(padded_predictor_count // 4).view(np.uint16),
        bin_multipliers=allocate_aligned(padded_predictor_count // 4).view(np.uint16),
        sampled_predictors=allocate_aligned(sampled_capacity),
        bin_shifts=allocate_aligned(sampled_capacity),
        numeric_masks=allocate_aligned(sampled_capacity),
        nonempty_bin_masks=allocate_aligned(sampled_capacity).view(np.uint64),
        chunk_bin_offsets=allocate_aligned(sampled_capacity).view(np.uint64),
        totals=allocate_aligned(channel_count),
        active_channels=allocate_aligned(channel_count + 1),
        channel_sums=np.empty((channel_count, 4)),
        histogram=allocate_aligned(channel_count, forest.max_features * HISTOGRAM_STRIDE),
        left_sums=allocate_aligned(channel_count, candidate_capacity),
        tie_break_keys=allocate_aligned(candidate_capacity),
        gains=allocate_aligned(candidate_capacity).view(np.float64),
        chunk_bins=allocate_aligned(ROWS_PER_CHUNK * padded_predictor_count // 4).view(np.uint16),
        chunk_targets=allocate_aligned(ROWS_PER_CHUNK),
        chunk_channel_offsets=np.empty(ROWS_PER_CHUNK, np.uint64),
        small_node_codes=allocate_aligned(MAX_EXACT_SPLIT_WEIGHT * LANE_COUNT),
        candidate_codes=allocate_aligned(MAX_EXACT_SPLIT_WEIGHT * LANE_COUNT),
        sort_counters=np.empty(MAX_CODE + 2, np.uint32),
        boundary_cache=allocate_aligned(MAX_CACHE_SLOTS + 1, 3),
    )
