"""Grow boosted trees and predict with them. A node without a valid split sends every row to its left child."""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import Array
from farfold_kernels.cpu.boosting.splitting import split_level
from farfold_kernels.cpu.boosting.workspace import RESIDUAL_SUM, ROW_COUNT, BoostingWorkspace, allocate_workspace
from farfold_kernels.cpu.forest.sampling import draw_integer, hash_splitmix64
from farfold_kernels.cpu.jit import jit_kernel, jit_llvm_inline, u64
from farfold_kernels.cpu.tuple_reference import make_reference

_ROWS_PER_BLOCK = 128  # their values stay in the L1 cache while all trees are applied


class BoostedTrees(NamedTuple):
    """Complete trees of equal depth. Splits are indexed by heap node, so their column 0 is unused."""

    predictors: Array  # int32 (trees, leaves): the predictor of each split
    thresholds: Array  # float64 (trees, leaves): a value above the threshold goes right
    leaf_values: Array  # float64 (trees, leaves): from left to right, multiplied by the learning rate


class BoostingResult(NamedTuple):
    """The result of `fit_boosted_trees`."""

    trees: BoostedTrees
    gains: Array  # float64 (predictors): the decrease in the sum of squares due to each predictor


@jit_llvm_inline
def _draw_subsample(workspace: BoostingWorkspace, key: int, subsample_size: int) -> None:
    """Move all rows to the root, sample rows without replacement, and shuffle the predictor order."""
    row_count = len(workspace.row_nodes)
    remaining_count = subsample_size
    for row in range(row_count):
        workspace.row_nodes[row] = 1
        is_sampled = draw_integer(key, row, row_count - row) < remaining_count
        workspace.sampled_row_nodes[row] = is_sampled
        remaining_count -= is_sampled
    for predictor in range(len(workspace.predictor_order)):
        swap_index = draw_integer(key, row_count + predictor, predictor + 1)
        workspace.predictor_order[predictor] = workspace.predictor_order[swap_index]
        workspace.predictor_order[swap_index] = predictor


@jit_llvm_inline
def _quantize_residuals(workspace: BoostingWorkspace) -> float:
    """Convert the residuals to fixed point, so that their sums fit in 62 bits. Return the quantisation step."""
    residuals = workspace.residuals
    quantized_residuals = workspace.quantized_residuals
    count_bits = workspace.count_bits
    max_magnitude = 1e-200
    for row in range(len(residuals)):
        max_magnitude = max(max_magnitude, abs(residuals[row]))
    scale = float(1 << (61 - count_bits)) / max_magnitude
    for row in range(len(residuals)):
        quantized = int(residuals[row] * scale)
        quantized_residuals[row, 0] = quantized
        quantized_residuals[row, 1] = ((abs(quantized) >> count_bits) + 1) << count_bits | 1
    return 1 / scale


@jit_llvm_inline
def _compute_node_totals(workspace: BoostingWorkspace) -> None:
    """Count the sampled rows in each node, and sum their residuals."""
    totals = workspace.node_totals
    row_nodes = workspace.sampled_row_nodes
    quantized_residuals = workspace.quantized_residuals
    for node in range(len(totals)):
        totals[node, ROW_COUNT] = 0
        totals[node, RESIDUAL_SUM] = 0
    for row in range(len(row_nodes)):
        totals[row_nodes[row], ROW_COUNT] += 1
        totals[row_nodes[row], RESIDUAL_SUM] += quantized_residuals[row, 0]


@jit_kernel
def _grow_trees(
    workspace: BoostingWorkspace,
    trees: BoostedTrees,
    gains: Array,
    start_tree: int,
    stop_tree: int,
    subsample_size: int,
    learning_rate: float,
    seed: int,
) -> None:
    """Fill a range of `trees`, add their gains to `gains`, and subtract their predictions from the residuals."""
    workspace = make_reference(workspace)
    leaf_count = trees.leaf_values.shape[1]
    row_nodes = workspace.row_nodes
    sampled_row_nodes = workspace.sampled_row_nodes
    values = workspace.values
    for tree_index in range(start_tree, stop_tree):
        predictors = trees.predictors[tree_index]
        thresholds = trees.thresholds[tree_index]
        leaf_values = trees.leaf_values[tree_index]
        _draw_subsample(workspace, hash_splitmix64(hash_splitmix64(seed, 1), tree_index), subsample_size)
        step = _quantize_residuals(workspace)
        _compute_node_totals(workspace)
        level_start = 1
        while level_start < leaf_count:
            split_level(workspace, level_start, predictors, thresholds)
            for split_node in range(level_start, 2 * level_start):
                gains[predictors[split_node]] += workspace.best_gains[split_node] * step * step
            for row in range(len(row_nodes)):
                node = row_nodes[row]
                row_nodes[row] = 2 * node + (values[u64(predictors[node]), row] > thresholds[node])
                sampled_row_nodes[row] = row_nodes[row] * (sampled_row_nodes[row] != 0)
            _compute_node_totals(workspace)
            level_start *= 2
        for leaf in range(leaf_count):
            residual_sum = workspace.node_totals[leaf_count + leaf, RESIDUAL_SUM]
            row_count = workspace.node_totals[leaf_count + leaf, ROW_COUNT]
            leaf_values[leaf] = learning_rate * step * residual_sum / max(row_count, 1)
        for row in range(len(row_nodes)):
            workspace.residuals[row] -= leaf_values[u64(row_nodes[row] - leaf_count)]


def fit_boosted_trees(
    values: Array,
    residuals: Array,
    tree_chunks: list[range],
    max_depth: int,
    subsample_size: int,
    learning_rate: float,
    seed: int,
) -> BoostingResult:
    """Fit trees to `residuals`, each on `subsample_size` rows of the (rows, predictors) `values`.

    `tree_chunks` holds consecutive ranges of tree indices from 0. Python can handle signals between two chunks.
    """
    workspace = allocate_workspace(values, residuals, max_depth)
    shape = (tree_chunks[-1].stop, 1 << max_depth)
    trees = BoostedTrees(np.zeros(shape, np.int32), np.full(shape, np.inf), np.empty(shape))
    gains = np.zeros(values.shape[1])
    for chunk in tree_chunks:
        _grow_trees(workspace, trees, gains, chunk.start, chunk.stop, subsample_size, learning_rate, seed)
    return BoostingResult(trees, gains)


@jit_kernel
def _accumulate_leaf_values(trees: BoostedTrees, values: Array, block_nodes: Array, sums: Array) -> None:
    """Add each tree's prediction to `sums`, for `len(block_nodes)` rows at a time."""
    tree_count, leaf_count = trees.leaf_values.shape
    for start in range(0, len(values), len(block_nodes)):
        row_count = min(len(block_nodes), len(values) - start)
        for tree_index in range(tree_count):
            predictors = trees.predictors[tree_index]
            thresholds = trees.thresholds[tree_index]
            block_nodes[:] = 1
            level_start = 1
            while level_start < leaf_count:
                for i in range(row_count):
                    node = block_nodes[i]
                    block_nodes[i] = node + node + u64(values[u64(start + i), u64(predictors[node])] > thresholds[node])
                level_start *= 2
            for i in range(row_count):
                sums[u64(start + i)] += trees.leaf_values[tree_index, block_nodes[i] - u64(leaf_count)]


def predict_boosted_trees(trees: BoostedTrees, values: Array) -> Array:
    """Return the sum of the trees' leaf values for each row of the (rows, predictors) `values`."""
    values = np.require(values, np.float64, ["C", "W"])
    sums = np.zeros(len(values))
    _accumulate_leaf_values(trees, values, np.empty(_ROWS_PER_BLOCK, np.uint64), sums)
    return sums
