"""A node's target sums, and what they determine: its weight, whether it is a leaf, and its vote."""

from farfold_kernels.arrays import Array, ForestInput
from farfold_kernels.cpu.forest.workspace import Workspace
from farfold_kernels.cpu.jit import jit_llvm_inline, u64


@jit_llvm_inline
def update_totals(workspace: Workspace, rows: Array, sign: int) -> None:
    """Add the weighted targets of `rows` to the node's totals if `sign` is 1, and subtract them if it is -1."""
    totals = workspace.totals
    weighted_targets = workspace.weighted_targets
    total = 0
    for i in range(len(rows)):
        total += weighted_targets[rows[i]]
    totals[0] += sign * total
    sparse_channels = workspace.sparse_channels.channels
    sparse_targets = workspace.sparse_channels.weighted_targets
    for entry in range(sparse_channels.shape[1]):
        for i in range(len(rows)):
            totals[sparse_channels[rows[i], entry]] += sign * sparse_targets[rows[i], entry]


@jit_llvm_inline
def sum_rows(workspace: Workspace, rows: Array) -> None:
    """Set the node's totals to the sums over `rows`."""
    totals = workspace.totals
    for channel in range(len(totals)):
        totals[channel] = 0
    update_totals(workspace, rows, 1)


@jit_llvm_inline
def unpack_weight(forest: ForestInput, packed_sum: int) -> int:
    """Return the total bootstrap weight, which is in the count bits of a sum in channel 0."""
    return packed_sum & ((1 << forest.target.count_bits) - 1)


@jit_llvm_inline
def is_leaf(forest: ForestInput, workspace: Workspace, rows: Array) -> bool:
    """Return whether the `rows` that are not withheld have too little weight to split, or all have the same target."""
    if unpack_weight(forest, workspace.totals[0]) <= forest.node_size:
        return True
    count_bits = forest.target.count_bits
    targets = workspace.weighted_targets
    sparse = workspace.sparse_channels
    first_row = -1
    for i in range(len(rows)):
        row = rows[i]
        if workspace.withheld_mask[row]:
            continue
        if first_row < 0:
            first_row = int(row)
        weight = unpack_weight(forest, targets[row])
        first_weight = unpack_weight(forest, targets[u64(first_row)])
        # The weighted targets are cross-multiplied, because the unweighted ones are not in the cache.
        if (targets[row] >> count_bits) * first_weight != (targets[u64(first_row)] >> count_bits) * weight:
            return False
        for entry in range(sparse.channels.shape[1]):
            if sparse.channels[row, entry] != sparse.channels[u64(first_row), entry]:
                return False
            first_target = sparse.weighted_targets[u64(first_row), entry] >> count_bits
            if (sparse.weighted_targets[row, entry] >> count_bits) * first_weight != first_target * weight:
                return False
    return True


@jit_llvm_inline
def compute_leaf_vote(forest: ForestInput, workspace: Workspace, channel: int) -> int:
    """Return the node's mean digit in `channel`, in fixed point so that votes also add up exactly in any order."""
    weighted_row_count = unpack_weight(forest, workspace.totals[0])
    digit_sum = workspace.totals[channel] >> forest.target.count_bits
    if digit_sum == 0:  # true for most classes, and it avoids two divisions
        return 0
    quotient = digit_sum // weighted_row_count
    remainder = digit_sum - quotient * weighted_row_count
    vote_bits = forest.target.vote_bits
    return (quotient << vote_bits) + (remainder << vote_bits) // weighted_row_count


@jit_llvm_inline
def accumulate_votes(forest: ForestInput, workspace: Workspace, job_indices: Array, votes: Array) -> None:
    """Add the current leaf's vote to the `votes` of some jobs. The last column counts the trees that voted."""
    for channel in range(len(workspace.totals)):
        vote = compute_leaf_vote(forest, workspace, channel)
        for i in range(len(job_indices)):
            votes[job_indices[i], channel] += vote
    for i in range(len(job_indices)):
        votes[job_indices[i], votes.shape[1] - 1] += 1
