"""Build a large node's histogram: BIN_COUNT bins between its code bounds, for each sampled predictor and channel."""

from farfold_kernels.arrays import BIN_COUNT, MISSING_CODE, Array, ForestInput
from farfold_kernels.cpu.forest.splits import get_predictor_codes
from farfold_kernels.cpu.forest.workspace import CACHE_KEY, HISTOGRAM_STRIDE, MISSING_BIN, ROWS_PER_CHUNK, Workspace
from farfold_kernels.cpu.intrinsics import count_leading_zeros
from farfold_kernels.cpu.jit import jit_function, jit_llvm_inline, u64
from farfold_kernels.cpu.simd import CODE_LANE_COUNT, LANE_COUNT, load, select, store

# A bin is (code offset * multiplier) >> 10 in 16 bits, because AVX2 cannot shift 16-bit lanes by different amounts.
_MULTIPLIER_BITS = 10
_MAX_DIRECT_PREDICTORS = 2  # for so few sampled predictors, binning whole rows with vectors is slower


@jit_llvm_inline
def _get_vector_start(predictor_count: int, predictor: int) -> int:
    """Return the first predictor of the vector of codes that contains `predictor`.

    The last vector ends at the end of the row, so that it touches no further cache line.
    """
    return max(0, min(predictor & -CODE_LANE_COUNT, predictor_count - CODE_LANE_COUNT))


@jit_llvm_inline
def init_bins(workspace: Workspace, code_bounds: Array, sampled_count: int) -> None:
    """Fit the bins to `code_bounds`, and clear the histogram and boundary cache. The node's totals must be set."""
    for sampled_index in range(sampled_count):
        predictor = workspace.sampled_predictors[sampled_index]
        min_code = code_bounds[u64(predictor), 0]
        shift = 64 - count_leading_zeros(max(0, code_bounds[u64(predictor), 1] - min_code) // BIN_COUNT)
        workspace.min_codes[u64(predictor)] = min_code
        workspace.bin_multipliers[u64(predictor)] = (1 << _MULTIPLIER_BITS) >> shift
        workspace.bin_shifts[sampled_index] = shift
        lane = predictor - _get_vector_start(len(code_bounds), predictor)
        workspace.chunk_bin_offsets[sampled_index] = (predictor & -CODE_LANE_COUNT) * ROWS_PER_CHUNK + lane
    histogram = workspace.histogram
    for channel in range(len(histogram)):
        used_size = sampled_count * HISTOGRAM_STRIDE if workspace.totals[channel] else 0
        for offset in range(0, used_size, LANE_COUNT):
            store(histogram[channel], offset, 0)
    workspace.boundary_cache[0, CACHE_KEY] = 0


@jit_llvm_inline
def _bin_chunk(forest: ForestInput, workspace: Workspace, rows: Array, sign: int) -> None:
    """Fill `chunk_bins` and `chunk_targets` for `rows`.

    Binning all predictors with vector instructions is faster than binning the sampled ones with scalar instructions.
    """
    codes = forest.predictors.codes
    chunk_bins = workspace.chunk_bins
    weighted_targets = workspace.weighted_targets
    chunk_targets = workspace.chunk_targets
    for predictor in range(0, codes.shape[1], CODE_LANE_COUNT):
        vector_start = _get_vector_start(codes.shape[1], predictor)
        min_codes = load(workspace.min_codes, vector_start)
        multipliers = load(workspace.bin_multipliers, vector_start)
        for i in range(len(rows)):
            row_codes = load(codes, rows[i] * codes.shape[1] + vector_start)
            chunk_targets[i] = sign * weighted_targets[rows[i]]
            bins = select(
                row_codes == MISSING_CODE, MISSING_BIN, ((row_codes - min_codes) * multipliers) >> _MULTIPLIER_BITS
            )
            store(chunk_bins, predictor * ROWS_PER_CHUNK + i * CODE_LANE_COUNT, bins)


@jit_llvm_inline
def _add_chunk(workspace: Workspace, row_count: int, sampled_count: int, has_channels: bool) -> None:
    """Add the chunk's targets to the histogram, in their own channels if `has_channels`, and otherwise in channel 0.

    Four predictors per pass saturate the store unit.
    """
    chunk_bins = workspace.chunk_bins
    chunk_targets = workspace.chunk_targets
    channel_offsets = workspace.chunk_channel_offsets
    offsets = workspace.chunk_bin_offsets
    histogram = workspace.histogram[0]  # the other channels follow it in memory
    for sampled_index in range(0, sampled_count - 3, 4):
        bins = histogram[u64(sampled_index * HISTOGRAM_STRIDE) :]
        offset0 = offsets[u64(sampled_index)]
        offset1 = offsets[u64(sampled_index + 1)]
        offset2 = offsets[u64(sampled_index + 2)]
        offset3 = offsets[u64(sampled_index + 3)]
        for i in range(row_count):
            target = chunk_targets[i]
            start = channel_offsets[i] if has_channels else u64(0)
            row_offset = u64(i * CODE_LANE_COUNT)
            bins[start + chunk_bins[offset0 + row_offset]] += target
            bins[start + chunk_bins[offset1 + row_offset] + u64(HISTOGRAM_STRIDE)] += target
            bins[start + chunk_bins[offset2 + row_offset] + u64(2 * HISTOGRAM_STRIDE)] += target
            bins[start + chunk_bins[offset3 + row_offset] + u64(3 * HISTOGRAM_STRIDE)] += target
    for sampled_index in range(sampled_count & -4, sampled_count):
        bins = histogram[u64(sampled_index * HISTOGRAM_STRIDE) :]
        offset = offsets[u64(sampled_index)]
        for i in range(row_count):
            start = channel_offsets[i] if has_channels else u64(0)
            bins[start + chunk_bins[offset + u64(i * CODE_LANE_COUNT)]] += chunk_targets[i]


@jit_llvm_inline
def _add_sparse_channels(workspace: Workspace, rows: Array, sampled_count: int, sign: int) -> None:
    """Add the chunk's targets to the histograms of the channels after channel 0."""
    targets = workspace.chunk_targets
    channel_offsets = workspace.chunk_channel_offsets
    channel_stride = workspace.histogram.shape[1]
    sparse_channels = workspace.sparse_channels.channels
    sparse_targets = workspace.sparse_channels.weighted_targets
    for entry in range(sparse_channels.shape[1]):
        for i in range(len(rows)):
            row = rows[i]
            targets[i] = sign * sparse_targets[row, entry]
            channel_offsets[i] = sparse_channels[row, entry] * channel_stride
        _add_chunk(workspace, len(rows), sampled_count, True)


@jit_llvm_inline
def _add_rows_directly(forest: ForestInput, workspace: Workspace, rows: Array, sampled_count: int, sign: int) -> None:
    """Add `rows` to the histogram of channel 0, with scalar instructions."""
    weighted_targets = workspace.weighted_targets
    for sampled_index in range(sampled_count):
        predictor = workspace.sampled_predictors[sampled_index]
        codes = get_predictor_codes(forest.predictors, predictor, len(rows))
        min_code = u64(workspace.min_codes[u64(predictor)])
        shift = u64(workspace.bin_shifts[sampled_index])
        bins = workspace.histogram[0, u64(sampled_index * HISTOGRAM_STRIDE) :]
        for i in range(len(rows)):
            row = rows[i]
            # MISSING_CODE is below `min_code`, so its offset wraps around.
            bins[min((u64(codes[row]) - min_code) >> shift, u64(MISSING_BIN))] += sign * weighted_targets[row]


@jit_function
def update_histogram(forest: ForestInput, workspace: Workspace, rows: Array, sampled_count: int, sign: int) -> None:
    """Add `rows` to the histogram if `sign` is 1, and subtract them if it is -1."""
    if sampled_count <= _MAX_DIRECT_PREDICTORS and len(workspace.totals) == 1:
        _add_rows_directly(forest, workspace, rows, sampled_count, sign)
        return
    for start in range(0, len(rows), ROWS_PER_CHUNK):
        chunk_rows = rows[start : start + ROWS_PER_CHUNK]
        _bin_chunk(forest, workspace, chunk_rows, sign)
        _add_chunk(workspace, len(chunk_rows), sampled_count, False)
        _add_sparse_channels(workspace, chunk_rows, sampled_count, sign)
