"""Predict with stored trees.

Eight rows descend a tree in an interleaved loop without branches, so their memory loads overlap and no branch is
mispredicted.
"""

import numpy as np

from farfold_kernels.array_module import to_host
from farfold_kernels.arrays import (
    BELOW_OR_MISSING,
    IN_CATEGORY_RANGE,
    MISSING_CODE,
    NO_SPREAD,
    SINGLE_CHANNEL_LEAF,
    SPLIT_RULE_MASK,
    Array,
    SpreadScale,
    TreeArrays,
)
from farfold_kernels.cpu.forest.spread import add_second_moment, compute_vote_deviation
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline, u64

_UNROLL_FACTOR = 8  # rows whose node indices fit in registers
_MIN_ROWS_PER_BLOCK = 256
_VALUES_PER_BLOCK = 1 << 16  # a block of rows with this many values stays in the cache from one tree to the next
_LEAVES_PER_BLOCK_ROW = 3  # a large tree costs more to load than the rows do, so it gets a larger block
_MAX_SCANNED_LEAVES_PER_ROW = 16  # scanning a tree pays off only if there are enough rows to predict


@jit_llvm_inline
def _is_left(value: float, rule: int, threshold: float) -> bool:
    """Return whether `value` goes to the left child of a split. `value != value` tests for NaN."""
    if rule == IN_CATEGORY_RANGE:
        return int(threshold) >> 16 <= (value if value == value else MISSING_CODE) <= int(threshold) & 0xFFFF
    return (value <= threshold) | ((value != value) & (rule == BELOW_OR_MISSING))


@jit_llvm_inline
def _find_next_node(nodes: Array, values: Array, row: int, node_index: int, is_simple: bool) -> int:
    """Return the child that `row` goes to, or `node_index` at a leaf.

    `is_simple` states that there are no missing values and no categorical splits.
    """
    node = nodes[node_index]
    value = values[u64(row), node.predictor]
    is_left = value <= node.threshold if is_simple else _is_left(value, node.rule, node.threshold)
    child_offset = u64(node.child) + u64(not is_left) - node_index
    return node_index + (child_offset & u64(-(node.rule & SPLIT_RULE_MASK != 0)))


@jit_llvm_inline
def _find_leaves(nodes: Array, values: Array, leaf_indices: Array, is_simple: bool) -> None:
    """Fill `leaf_indices` with the node index of each row's leaf."""
    for start in range(0, len(values), _UNROLL_FACTOR):
        rows = values[start:]
        node0 = node1 = node2 = node3 = node4 = node5 = node6 = node7 = u64(0)
        # A child's index exceeds its parent's, so the sum stops changing when all rows are at leaves.
        previous_sum = u64(1)
        while previous_sum != node0 + node1 + node2 + node3 + node4 + node5 + node6 + node7:
            previous_sum = node0 + node1 + node2 + node3 + node4 + node5 + node6 + node7
            node0 = _find_next_node(nodes, rows, 0, node0, is_simple)
            node1 = _find_next_node(nodes, rows, 1, node1, is_simple)
            node2 = _find_next_node(nodes, rows, 2, node2, is_simple)
            node3 = _find_next_node(nodes, rows, 3, node3, is_simple)
            node4 = _find_next_node(nodes, rows, 4, node4, is_simple)
            node5 = _find_next_node(nodes, rows, 5, node5, is_simple)
            node6 = _find_next_node(nodes, rows, 6, node6, is_simple)
            node7 = _find_next_node(nodes, rows, 7, node7, is_simple)
        for i, node_index in enumerate((node0, node1, node2, node3, node4, node5, node6, node7)):
            leaf_indices[u64(start + i)] = node_index


@jit_llvm_inline
def _add_leaf_votes(nodes: Array, leaf_votes: Array, leaf_indices: Array, votes: Array) -> None:
    for row in range(len(leaf_indices)):
        node = nodes[leaf_indices[row]]
        if node.rule == SINGLE_CHANNEL_LEAF:
            votes[row, node.child if leaf_votes.shape[1] > 1 else 0] += int(node.threshold)
        else:
            for channel in range(leaf_votes.shape[1]):
                votes[row, channel] += leaf_votes[node.child, channel]


@jit_llvm_inline
def _add_leaf_moments(
    scale: SpreadScale, nodes: Array, leaf_votes: Array, leaf_stds: Array, leaf_indices: Array, votes: Array
) -> None:
    output_count, limb_count = scale.center_votes.shape
    for output in range(output_count):
        for row in range(len(leaf_indices)):
            node = nodes[leaf_indices[row]]
            if node.rule == SINGLE_CHANNEL_LEAF:
                leaf_std = float(node.child)
                deviation = compute_vote_deviation(scale, 0, 0, int(node.threshold))
            else:
                leaf_std = leaf_stds[node.child, output]
                deviation = 0.0
                for limb in range(limb_count):
                    vote = leaf_votes[node.child, output * limb_count + limb]
                    deviation += compute_vote_deviation(scale, output, limb, vote)
            add_second_moment(scale, output, deviation, leaf_std, votes[row])


@jit_kernel
def _add_tree_votes(
    trees: TreeArrays, spread_scale: SpreadScale, values: Array, is_complete: bool, leaf_indices: Array, votes: Array
) -> None:
    """Add each tree's votes for a multiple of _UNROLL_FACTOR rows. `is_complete` states that no value is missing."""
    node_offset = 0
    leaf_offset = 0
    for tree_index in range(len(trees.leaf_counts)):
        nodes = trees.nodes[node_offset:]
        leaf_votes = trees.leaf_votes[leaf_offset:]
        node_count = 2 * trees.leaf_counts[tree_index] - 1
        is_simple = False
        # A sequential scan also loads the tree into the cache much faster than random accesses do.
        if _MAX_SCANNED_LEAVES_PER_ROW * len(values) > trees.leaf_counts[tree_index]:
            is_simple = is_complete
            for node_index in range(node_count):
                is_simple &= nodes[u64(node_index)].rule != IN_CATEGORY_RANGE
        if is_simple:  # with a constant argument, each call is compiled for its own case
            _find_leaves(nodes, values, leaf_indices, True)
        else:
            _find_leaves(nodes, values, leaf_indices, False)
        _add_leaf_votes(nodes, leaf_votes, leaf_indices, votes)
        _add_leaf_moments(spread_scale, nodes, leaf_votes, trees.leaf_stds[leaf_offset:], leaf_indices, votes)
        node_offset += node_count
        leaf_offset += trees.dense_leaf_counts[tree_index]


def compute_tree_votes(trees: TreeArrays, values: Array, spread_scale: SpreadScale = NO_SPREAD) -> Array:
    """Return the summed votes of `trees` for each row of `values`, as int64 (rows, vote columns)."""
    values = np.require(to_host(values), np.float64, ["C", "W"])
    column_count = spread_scale.count_vote_columns(trees.leaf_votes.shape[1])
    votes = np.zeros((len(values) + _UNROLL_FACTOR, column_count), np.int64)
    max_leaf_count = trees.leaf_counts.max(initial=0)
    block_size = max(_MIN_ROWS_PER_BLOCK, _VALUES_PER_BLOCK // values.shape[1], max_leaf_count // _LEAVES_PER_BLOCK_ROW)
    block_size -= block_size % _UNROLL_FACTOR
    for start in range(0, len(values), block_size):
        block = values[start : start + block_size]
        if len(block) % _UNROLL_FACTOR:
            block = np.pad(block, [(0, -len(block) % _UNROLL_FACTOR), (0, 0)])
        is_complete = not np.isnan(block).any()
        _add_tree_votes(trees, spread_scale, block, is_complete, np.empty(len(block), np.uint32), votes[start:])
    votes[:, -1] = len(trees.leaf_counts)
    return votes[: len(values)]
