"""Grow a tree on one training set: either the full tree, or only the nodes on the paths of some queries."""

from typing import Any, NamedTuple

import numpy as np

from farfold_kernels.arrays import (
    BELOW_OR_MISSING,
    BELOW_THRESHOLD,
    DENSE_LEAF,
    IN_CATEGORY_RANGE,
    MAX_EXACT_SPLIT_WEIGHT,
    NODE_DTYPE,
    SINGLE_CHANNEL_LEAF,
    Array,
    ForestInput,
    TreeArrays,
)
from farfold_kernels.cpu.forest.binned import split_binned
from farfold_kernels.cpu.forest.exact import split_exact
from farfold_kernels.cpu.forest.histogram import init_bins, update_histogram
from farfold_kernels.cpu.forest.sampling import sample_predictors
from farfold_kernels.cpu.forest.splits import (
    LEAF_DECISION,
    LEFT,
    NO_CODE,
    NO_SPLIT,
    PARTITION,
    RIGHT,
    Split,
    advance_sampling_state,
    choose_query_step,
    compute_threshold,
    copy_bounds,
    get_predictor_codes,
    narrow_bounds,
)
from farfold_kernels.cpu.forest.spread import accumulate_moments, compute_leaf_std
from farfold_kernels.cpu.forest.sums import accumulate_votes, compute_leaf_vote, is_leaf, sum_rows, unpack_weight
from farfold_kernels.cpu.forest.workspace import Workspace
from farfold_kernels.cpu.jit import jit_function, jit_llvm_inline, jit_numba_inline, u64

_STACK_CAPACITY = 34  # the smaller child is grown first, so each stacked node at least halves the rows

# Columns of `TreeBuilderState.node_stack`.
_START_ROW = 0  # the node's slice of `rows`
_STOP_ROW = 1
_START_JOB = 2  # the node's slice of `job_indices`
_STOP_JOB = 3
_KEY = 4
_VISITED_PREDICTOR_COUNT = 5
_NODE_INDEX = 6  # within the stored tree
_RECORD_SIZE = 7

# Elements of `TreeBuilderState.stored_counts`.
_TREE_COUNT = 0
_NODE_COUNT = 1
_DENSE_LEAF_COUNT = 2


class TreeBuilderState(NamedTuple):
    """The state of `grow_tree`, whose caller fills `rows`, `job_indices` and `bounds_stack[0]`."""

    rows: Array  # uint32 (rows + 1): the training rows, partitioned so that each node has a slice
    job_indices: Array  # uint32 (jobs): partitioned in the same manner
    scratch: Array  # uint32 (max(rows, jobs) + 1)
    node_stack: Array  # int64 (_STACK_CAPACITY, _RECORD_SIZE): the nodes to split; see the columns above
    bounds_stack: Array  # int32 (_STACK_CAPACITY, predictors, 2): the code bounds of those nodes
    queries: Array  # uint32 (jobs): the row that each job predicts
    votes: Array  # int64 (jobs, vote columns): see `SpreadScale.count_vote_columns`
    trees: TreeArrays  # the output buffers for full trees; empty if only paths are grown
    stored_counts: Array  # int64 (3): the numbers of trees, nodes and dense leaves in `trees`
    gains: Array  # float64 (trees, predictors): the decrease in the sum of squares due to each predictor


def allocate_tree_builder(forest: ForestInput, queries: Array, tree_capacity: int) -> TreeBuilderState:
    """Allocate the state for predicting the rows in `queries` and storing up to `tree_capacity` full trees."""
    row_count, predictor_count = forest.predictors.values.shape
    channel_count = forest.target.packed_targets.shape[1]
    return TreeBuilderState(
        rows=np.empty(row_count + 1, np.uint32),
        job_indices=np.empty(len(queries), np.uint32),
        scratch=np.empty(max(row_count, len(queries)) + 1, np.uint32),
        node_stack=np.empty((_STACK_CAPACITY, _RECORD_SIZE), np.int64),
        bounds_stack=np.empty((_STACK_CAPACITY, predictor_count, 2), np.int32),
        queries=queries,
        votes=np.zeros((len(queries), forest.spread_scale.count_vote_columns(channel_count)), np.int64),
        trees=TreeArrays(
            leaf_counts=np.empty(tree_capacity, np.int64),
            nodes=np.empty(2 * tree_capacity * row_count, NODE_DTYPE),
            dense_leaf_counts=np.empty(tree_capacity, np.int64),
            leaf_votes=np.empty((tree_capacity * row_count, channel_count), np.int64),
            leaf_stds=np.empty((tree_capacity * row_count, len(forest.spread_scale.center_votes))),
        ),
        stored_counts=np.zeros(3, np.int64),
        gains=np.zeros((tree_capacity, predictor_count)),
    )


@jit_numba_inline
def _choose_split(
    forest: ForestInput, workspace: Workspace, rows: Array, code_bounds: Array, key: int, visited_predictor_count: int
) -> Split:
    """Return the decision for the node that has `rows`, and leave its totals in `workspace`."""
    sum_rows(workspace, rows)
    if is_leaf(forest, workspace, rows):
        return LEAF_DECISION
    sampled_count = sample_predictors(forest, workspace, key, visited_predictor_count)
    if unpack_weight(forest, workspace.totals[0]) <= MAX_EXACT_SPLIT_WEIGHT:
        return split_exact(forest, workspace, rows, sampled_count, visited_predictor_count)
    init_bins(workspace, code_bounds, sampled_count)
    update_histogram(forest, workspace, rows, sampled_count, 1)
    return split_binned(forest, workspace, rows, sampled_count, visited_predictor_count)


@jit_llvm_inline
def _partition_items(forest: ForestInput, builder: TreeBuilderState, split: Split, items: Array, are_jobs: bool) -> int:
    """Partition rows or job indices by `split`, stably and in place. Return the number on the left."""
    predictors = forest.predictors
    right_items = builder.scratch
    codes = get_predictor_codes(predictors, split.predictor, len(items))
    left_count = 0
    for i in range(len(items)):
        item = items[i]
        if are_jobs:
            is_left = choose_query_step(predictors, split, builder.queries[item]) == LEFT
        else:
            is_left = u64(codes[item] - split.min_code) <= u64(split.max_code - split.min_code)
        items[u64(left_count)] = item  # writing to both sides avoids a branch
        right_items[u64(i - left_count)] = item
        left_count += is_left
    for i in range(len(items) - left_count):
        items[u64(left_count + i)] = right_items[i]
    return left_count


@jit_llvm_inline
def _get_split_rule(forest: ForestInput, split: Split) -> int:
    if forest.predictors.is_categorical[split.predictor]:
        return IN_CATEGORY_RANGE
    return BELOW_THRESHOLD if split.min_code else BELOW_OR_MISSING


@jit_llvm_inline
def _store_node(node: Any, rule: int, split: Split, child: int) -> None:
    """Fill a stored node. Until `_convert_thresholds` runs, a numeric split's threshold holds its adjacent codes."""
    node.rule = rule
    node.predictor = split.predictor
    node.child = child
    if rule == IN_CATEGORY_RANGE:
        node.threshold = split.min_code * NO_CODE + split.max_code
    else:
        node.threshold = split.code_below << 20 | split.code_above


@jit_llvm_inline
def _store_leaf(
    forest: ForestInput, workspace: Workspace, builder: TreeBuilderState, rows: Array, node: Any, dense_leaf_count: int
) -> int:
    """Store the leaf that has `rows`, after the tree's `dense_leaf_count` dense leaves. Return their new number."""
    leaf_index = builder.stored_counts[_DENSE_LEAF_COUNT] + dense_leaf_count
    leaf_stds = builder.trees.leaf_stds[leaf_index]
    _store_node(node, SINGLE_CHANNEL_LEAF, LEAF_DECISION, 0)
    voting_channel_count = 0
    for channel in range(len(workspace.totals)):
        vote = compute_leaf_vote(forest, workspace, channel)
        builder.trees.leaf_votes[leaf_index, channel] = vote
        if vote:
            node.child = channel
            node.threshold = vote
            voting_channel_count += 1
    for output in range(len(leaf_stds)):
        leaf_stds[output] = compute_leaf_std(forest, workspace, rows, output)
    if len(leaf_stds) and len(workspace.totals) == 1:
        node.child = int(leaf_stds[0])
    elif len(leaf_stds) or voting_channel_count > 1:
        _store_node(node, DENSE_LEAF, LEAF_DECISION, dense_leaf_count)
        return dense_leaf_count + 1
    return dense_leaf_count


@jit_llvm_inline
def _convert_thresholds(forest: ForestInput, nodes: Array) -> None:
    """Replace the adjacent codes of numeric splits with thresholds. In a separate pass, the cache misses overlap."""
    for node_index in range(len(nodes)):
        node = nodes[node_index]
        if BELOW_THRESHOLD <= node.rule <= BELOW_OR_MISSING:
            codes = int(node.threshold)
            node.threshold = compute_threshold(forest.predictors, node.predictor, codes >> 20, codes & 0xFFFFF)


@jit_llvm_inline
def _push_node(builder: TreeBuilderState, depth: int, record: tuple[int, int, int, int, int, int, int]) -> None:
    """Write a record, in the order of the columns of `node_stack`, at `depth`."""
    for column in range(_RECORD_SIZE):
        builder.node_stack[depth, column] = record[column]


@jit_function
def grow_tree(
    forest: ForestInput,
    workspace: Workspace,
    builder: TreeBuilderState,
    row_count: int,
    job_count: int,
    key: int,
    visited_predictor_count: int,
) -> None:
    """Grow the subtree of a node with `row_count` rows and `job_count` jobs, and add its votes to those jobs.

    If `builder` has output buffers for trees, all nodes are grown and stored. Otherwise nodes without jobs are skipped.
    """
    is_stored = len(builder.trees.leaf_counts) > 0
    stored_counts = builder.stored_counts
    tree_index = stored_counts[_TREE_COUNT]
    nodes = builder.trees.nodes[stored_counts[_NODE_COUNT] :]
    _push_node(builder, 0, (0, row_count, 0, job_count, key, visited_predictor_count, 0))
    depth = 0
    node_count = 1
    dense_leaf_count = 0
    while depth >= 0:
        record = builder.node_stack[depth]
        code_bounds = builder.bounds_stack[depth]
        start_row = record[_START_ROW]
        stop_row = record[_STOP_ROW]
        start_job = record[_START_JOB]
        stop_job = record[_STOP_JOB]
        key = record[_KEY]
        visited_predictor_count = record[_VISITED_PREDICTOR_COUNT]
        node_index = record[_NODE_INDEX]
        if start_job == stop_job and not is_stored:
            depth -= 1
            continue
        rows = builder.rows[start_row:stop_row]
        job_indices = builder.job_indices[start_job:stop_job]
        split = _choose_split(forest, workspace, rows, code_bounds, key, visited_predictor_count)
        if split.kind == NO_SPLIT:
            if len(job_indices):
                accumulate_votes(forest, workspace, job_indices, builder.votes)
                accumulate_moments(forest, workspace, rows, job_indices, builder.votes)
            if is_stored:
                dense_leaf_count = _store_leaf(forest, workspace, builder, rows, nodes[node_index], dense_leaf_count)
            depth -= 1
        elif split.kind != PARTITION:
            narrow_bounds(forest.predictors, code_bounds, split.kind, split.predictor, split.min_code, split.max_code)
            record[_KEY], record[_VISITED_PREDICTOR_COUNT] = advance_sampling_state(
                forest, key, visited_predictor_count, split.kind
            )
        else:
            if is_stored:
                _store_node(nodes[node_index], _get_split_rule(forest, split), split, node_count)
                builder.gains[tree_index, split.predictor] += split.gain / unpack_weight(forest, workspace.totals[0])
            middle_row = start_row + _partition_items(forest, builder, split, rows, False)
            middle_job = start_job + _partition_items(forest, builder, split, job_indices, True)
            if unpack_weight(forest, workspace.totals[0]) > MAX_EXACT_SPLIT_WEIGHT:  # only histograms need bounds
                copy_bounds(code_bounds, builder.bounds_stack[depth + 1])
            is_left_smaller = middle_row - start_row < stop_row - middle_row
            for step in range(2):
                child_depth = depth + ((step == LEFT) == is_left_smaller)
                child_bounds = builder.bounds_stack[child_depth]
                narrow_bounds(forest.predictors, child_bounds, step, split.predictor, split.min_code, split.max_code)
                child_key, _ = advance_sampling_state(forest, key, visited_predictor_count, step)
                if step == RIGHT:
                    right_record = (middle_row, stop_row, middle_job, stop_job, child_key, 0, node_count + 1)
                    _push_node(builder, child_depth, right_record)
                else:
                    left_record = (start_row, middle_row, start_job, middle_job, child_key, 0, node_count)
                    _push_node(builder, child_depth, left_record)
            depth += 1
            node_count += 2
    if is_stored:
        _convert_thresholds(forest, nodes[:node_count])
        builder.trees.leaf_counts[tree_index] = (node_count + 1) // 2
        builder.trees.dense_leaf_counts[tree_index] = dense_leaf_count
        stored_counts[_TREE_COUNT] = tree_index + 1
        stored_counts[_NODE_COUNT] += node_count
        stored_counts[_DENSE_LEAF_COUNT] += dense_leaf_count
