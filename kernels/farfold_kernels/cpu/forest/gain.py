"""The split criterion: the decrease in variance. Summed over class indicators, the variance is the Gini impurity."""

from farfold_kernels.arrays import MISSING_CODE, ForestInput
from farfold_kernels.cpu.forest.sums import unpack_weight
from farfold_kernels.cpu.forest.workspace import LIMB_SCALE, QUOTIENT, REMAINDER, STARTS_OUTPUT, Workspace
from farfold_kernels.cpu.intrinsics import count_trailing_zeros
from farfold_kernels.cpu.jit import jit_llvm_inline, u64
from farfold_kernels.cpu.simd import (
    LANE_COUNT,
    SimdVector,
    broadcast,
    load,
    reduce_max,
    reduce_min,
    select,
    store,
    to_bitmask,
    to_double,
)

_NO_KEY = 1 << 62  # exceeds every tie-break key


@jit_llvm_inline
def compute_channel_sums(forest: ForestInput, workspace: Workspace) -> None:
    """Fill `active_channels` and `channel_sums` from the node's totals.

    Most classes are absent from a deep node, and a channel whose total is zero adds nothing to any gain.
    """
    weighted_row_count = unpack_weight(forest, workspace.totals[0])
    limb_scales = forest.target.limb_scales
    active_count = 0
    output_start = 0  # the first channel of the previous active channel's output
    for channel in range(len(workspace.totals)):
        if workspace.totals[channel]:
            digit_sum = workspace.totals[channel] >> forest.target.count_bits
            quotient = digit_sum // weighted_row_count
            limb = channel % len(limb_scales) if len(limb_scales) > 1 else 0
            channel_sum = workspace.channel_sums[active_count]
            channel_sum[QUOTIENT] = quotient
            channel_sum[REMAINDER] = digit_sum - quotient * weighted_row_count
            channel_sum[LIMB_SCALE] = limb_scales[limb]
            channel_sum[STARTS_OUTPUT] = channel - limb != output_start
            output_start = channel - limb
            active_count += 1
            workspace.active_channels[active_count] = channel
    workspace.active_channels[0] = active_count


@jit_llvm_inline
def _compute_excess(
    packed_sums: SimdVector,
    count_bits: int,
    left_weights: SimdVector,
    node_weight: float,
    quotient: float,
    remainder: float,
) -> SimdVector:
    """Return (left sum - left weight * node mean) * node weight, for one channel.

    The centred sum is an exact integer that is invariant to shifts of the target, so withheld outliers cannot alter it.
    """
    centered_sums = to_double(packed_sums >> count_bits) - quotient * left_weights
    return centered_sums * node_weight - remainder * left_weights


@jit_llvm_inline
def compute_gains(forest: ForestInput, workspace: Workspace, candidate_count: int) -> float:
    """Fill `workspace.gains`, and return the highest gain. It is -1 if no candidate has rows on both sides."""
    count_bits = forest.target.count_bits
    channel_sums = workspace.channel_sums
    left_sums = workspace.left_sums
    channel_stride = left_sums.shape[1]
    has_one_limb = len(forest.target.limb_scales) == 1
    gains = workspace.gains
    active_channels = workspace.active_channels
    active_count = active_channels[0]
    node_weight = float(unpack_weight(forest, workspace.totals[0]))
    first_quotient = channel_sums[0, QUOTIENT]
    first_remainder = channel_sums[0, REMAINDER]
    max_gains = broadcast(-1.0)
    for offset in range(0, candidate_count, LANE_COUNT):
        packed_sums = load(left_sums, offset)
        left_weights = to_double(packed_sums & ((1 << count_bits) - 1))
        squares = broadcast(0.0)  # the squared excesses of the completed outputs
        excess = _compute_excess(packed_sums, count_bits, left_weights, node_weight, first_quotient, first_remainder)
        for i in range(1, active_count):
            packed_sums = load(left_sums, active_channels[u64(i + 1)] * channel_stride + offset)
            quotient = channel_sums[i, QUOTIENT]
            remainder = channel_sums[i, REMAINDER]
            digit_excess = _compute_excess(packed_sums, count_bits, left_weights, node_weight, quotient, remainder)
            if has_one_limb:
                squares += excess * excess
                excess = digit_excess
            elif channel_sums[i, STARTS_OUTPUT]:
                squares += excess * excess
                excess = digit_excess * channel_sums[i, LIMB_SCALE]
            else:
                excess += digit_excess * channel_sums[i, LIMB_SCALE]
        # If a side is empty, this is 0 / 0, and NaN fails every comparison.
        gain = (squares + excess * excess) / (left_weights * (node_weight - left_weights))
        store(gains, offset, gain)
        max_gains = select(gain > max_gains, gain, max_gains)
    return reduce_max(max_gains)


@jit_llvm_inline
def find_first_key(workspace: Workspace, candidate_count: int, gain: float) -> int:
    """Return the tie-break key of the first candidate with `gain`, which is the smallest if the keys ascend."""
    gains = workspace.gains
    for offset in range(0, candidate_count, LANE_COUNT):
        lane_mask = to_bitmask(load(gains, offset) == gain)
        if lane_mask:
            return workspace.tie_break_keys[u64(offset + count_trailing_zeros(lane_mask))]
    return _NO_KEY


@jit_llvm_inline
def find_smallest_key(workspace: Workspace, candidate_count: int, gain: float) -> int:
    """Return the smallest tie-break key among the candidates with `gain`."""
    gains = workspace.gains
    tie_break_keys = workspace.tie_break_keys
    min_keys = broadcast(_NO_KEY)
    for offset in range(0, candidate_count, LANE_COUNT):
        keys = select(load(gains, offset) == gain, load(tie_break_keys, offset), _NO_KEY)
        min_keys = select(keys < min_keys, keys, min_keys)
    return reduce_min(min_keys)


@jit_llvm_inline
def get_first_left_code(
    forest: ForestInput, workspace: Workspace, packed_left_sum: int, missing_left: bool, has_missing: bool
) -> int:
    """Return the lowest code of a numeric split's left interval: MISSING_CODE or 1.

    If no training row is missing, a missing query goes to the side with the larger weight.
    """
    if not has_missing:
        missing_left = 2 * unpack_weight(forest, packed_left_sum) > unpack_weight(forest, workspace.totals[0])
    return MISSING_CODE if missing_left else 1
