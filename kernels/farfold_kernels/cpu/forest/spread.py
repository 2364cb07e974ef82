"""The spread of the training targets in the leaves. `SpreadScale` in arrays.py describes the method."""

import numpy as np

from farfold_kernels.arrays import MOMENT_LIMB_BITS, MOMENTS_PER_CHANNEL, Array, ForestInput, SpreadScale
from farfold_kernels.cpu.forest.sums import compute_leaf_vote, unpack_weight
from farfold_kernels.cpu.forest.workspace import Workspace
from farfold_kernels.cpu.jit import jit_function, jit_llvm_inline, u64

_LIMB_FACTOR = 2.0**MOMENT_LIMB_BITS


@jit_function
def compute_leaf_std(forest: ForestInput, workspace: Workspace, rows: Array, output: int) -> float:
    """Return the standard deviation of `output` over the `rows` that are not withheld, in whole digits.

    The rows of a node are in ascending order on every device, so the float sum is reproducible.
    """
    count_bits = forest.target.count_bits
    limb_scales = forest.target.limb_scales
    node_weight = unpack_weight(forest, workspace.totals[0])
    square_sum = 0.0
    for i in range(len(rows)):
        row = rows[i]
        if workspace.withheld_mask[row]:
            continue
        weight = unpack_weight(forest, workspace.weighted_targets[row])
        deviation = 0.0  # from the mean, times `weight` and `node_weight`
        for limb in range(len(limb_scales)):
            channel = u64(output * len(limb_scales) + limb)
            target = workspace.weighted_targets[row]
            if channel:
                target = workspace.weights[row] * forest.target.packed_targets[row, channel]
            digit_sum = workspace.totals[channel] >> count_bits
            deviation += ((target >> count_bits) * node_weight - digit_sum * weight) * limb_scales[limb]
        square_sum += deviation * deviation / weight
    return np.rint(np.sqrt(square_sum / node_weight) / node_weight)


@jit_llvm_inline
def compute_vote_deviation(scale: SpreadScale, output: int, limb: int, vote: int) -> float:
    """Return one limb's part of the difference between a leaf's mean and the centre, in digits."""
    return (vote - scale.center_votes[output, limb]) * scale.vote_scales[limb]


@jit_llvm_inline
def add_second_moment(scale: SpreadScale, output: int, deviation: float, leaf_std: float, votes: Array) -> None:
    """Add a leaf's second moment of `output` to one row of `votes`, given its mean's `deviation` from the centre."""
    limb_count = MOMENTS_PER_CHANNEL * len(scale.vote_scales)
    start = scale.center_votes.size + output * limb_count
    remainder = np.floor(deviation * deviation + leaf_std * leaf_std)
    for limb in range(limb_count - 1):
        quotient = np.floor(remainder / _LIMB_FACTOR)
        votes[u64(start + limb)] += int(remainder - quotient * _LIMB_FACTOR)
        remainder = quotient
    votes[u64(start + limb_count - 1)] += int(remainder)


@jit_function
def accumulate_moments(
    forest: ForestInput, workspace: Workspace, rows: Array, job_indices: Array, votes: Array
) -> None:
    """Add the second moments of the leaf that has `rows` to the `votes` of some jobs."""
    scale = forest.spread_scale
    output_count, limb_count = scale.center_votes.shape
    for output in range(output_count):
        leaf_std = compute_leaf_std(forest, workspace, rows, output)
        deviation = 0.0
        for limb in range(limb_count):
            vote = compute_leaf_vote(forest, workspace, output * limb_count + limb)
            deviation += compute_vote_deviation(scale, output, limb, vote)
        for i in range(len(job_indices)):
            add_second_moment(scale, output, deviation, leaf_std, votes[job_indices[i]])
