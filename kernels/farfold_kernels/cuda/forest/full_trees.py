"""Launch the kernels of full_trees.cu and pack.cu."""

from typing import Any

import cupy
import numpy as np

from farfold_kernels.arrays import NODE_DTYPE, Array, ForestInput, FullTreesResult, TreeArrays, concatenate_trees
from farfold_kernels.cuda.forest.workspace import ForestKernelLauncher, build_launcher, get_max_warp_count
from farfold_kernels.cuda.memory import run_in_batches, run_with_memory_retry
from farfold_kernels.cuda.program import WARP_SIZE, load_program

# Every warp of a tree recomputes the nodes above its rows, so more warps than this gain little.
MAX_WARPS_PER_TREE = 32
MIN_ROWS_PER_WARP = 512
_WORDS_PER_NODE = NODE_DTYPE.itemsize // 8


def _grow_sparse_trees(launcher: ForestKernelLauncher, arguments: dict[str, Any]) -> None:
    """Launch enough warps for each tree to fill the device, as far as its memory allows."""
    tree_count = arguments["tree_count"]
    max_warps_per_tree = np.clip(arguments["max_rows"] // MIN_ROWS_PER_WARP, 1, MAX_WARPS_PER_TREE)

    def launch(warp_count: int) -> None:
        warps_per_tree = max(1, warp_count // tree_count)
        used_warp_count = min(warp_count, tree_count * warps_per_tree)
        launcher.launch(used_warp_count, arguments | {"warps_per_tree": warps_per_tree})

    max_warp_count = min(get_max_warp_count(), tree_count * int(max_warps_per_tree))
    run_with_memory_retry(max_warp_count, launcher.bytes_per_warp, launch)


def _pack_trees(arguments: dict[str, Any]) -> tuple[TreeArrays, Array]:
    """Return the non-empty trees and their gains per predictor, on the host."""
    _, leaf_counts, dense_leaf_counts = arguments["tree_sizes"].get().T.astype(np.int64)
    node_counts = np.maximum(0, 2 * leaf_counts - 1)
    outputs = {
        "nodes": cupy.empty((int(node_counts.sum()), _WORDS_PER_NODE), np.int64),
        "leaf_votes": cupy.empty((int(dense_leaf_counts.sum()), arguments["channel_count"]), np.int64),
        "leaf_stds": cupy.empty((int(dense_leaf_counts.sum()), arguments["spread_output_count"]), np.float64),
        "gains": cupy.zeros((len(leaf_counts), arguments["predictor_count"]), np.float64),
    }
    offsets = {
        "node_offsets": np.cumsum(node_counts) - node_counts,
        "leaf_offsets": np.cumsum(dense_leaf_counts) - dense_leaf_counts,
    }
    load_program("forest/pack.cu").launch("pack_trees", (len(leaf_counts),), WARP_SIZE, arguments | offsets | outputs)
    is_grown = leaf_counts > 0
    nodes = outputs["nodes"].get().reshape(-1).view(NODE_DTYPE)
    trees = TreeArrays(
        leaf_counts[is_grown],
        nodes,
        dense_leaf_counts[is_grown],
        outputs["leaf_votes"].get(),
        outputs["leaf_stds"].get(),
    )
    return trees, outputs["gains"].get()[is_grown]


def build_full_trees(
    forest_input: ForestInput, train_mask: Array, tree_indices: range, oob_queries: Array
) -> FullTreesResult:
    """Grow the trees with `tree_indices` on the rows where `train_mask` is true, as `cpu.build_full_trees` does."""
    predictor_count = forest_input.predictors.values.shape[1]
    channel_count = forest_input.target.packed_targets.shape[1]
    spread_output_count = len(forest_input.spread_scale.center_votes)
    vote_column_count = forest_input.spread_scale.count_vote_columns(channel_count)
    query_count = len(oob_queries)
    max_rows = max(1, int(train_mask.sum()))
    dense_leaf_capacity = max_rows if channel_count > 1 else 0
    inputs = {"train_mask": cupy.asarray(train_mask), "queries": cupy.asarray(oob_queries)}
    launcher = build_launcher(
        "forest/full_trees.cu", "build_full_trees", forest_input, query_count, inputs | {"out_of_bag": query_count > 0}
    )

    def build_batch(batch: range) -> FullTreesResult:
        arguments: dict[str, Any] = {
            "sparse_nodes": cupy.empty((len(batch), 2 * max_rows, _WORDS_PER_NODE), np.int64),
            "split_gains": cupy.empty((len(batch), max_rows), np.float64),
            "sparse_votes": cupy.zeros((len(batch), dense_leaf_capacity, channel_count), np.int64),
            "sparse_stds": cupy.empty((len(batch), dense_leaf_capacity, spread_output_count), np.float64),
            "tree_sizes": cupy.zeros((len(batch), 3), np.int32),
            "votes": cupy.zeros((query_count, vote_column_count), np.int64),
            "start_tree": tree_indices[batch.start],
            "tree_count": len(batch),
            "max_rows": max_rows,
            "channel_count": channel_count,
            "spread_output_count": spread_output_count,
            "predictor_count": predictor_count,
        }
        _grow_sparse_trees(launcher, arguments)
        return FullTreesResult(*_pack_trees(arguments), arguments["votes"].get())

    # The packed copy of a tree is at most as large as the sparse one.
    sparse_bytes = (
        max_rows * (2 * NODE_DTYPE.itemsize + 8) + dense_leaf_capacity * (channel_count + spread_output_count) * 8
    )
    trees = []
    gains = []
    votes = np.zeros((query_count, vote_column_count), np.int64)
    for batch_trees, batch_gains, batch_votes in run_in_batches(
        len(tree_indices), launcher.bytes_per_warp + 2 * sparse_bytes, build_batch
    ):
        trees.append(batch_trees)
        gains.append(batch_gains)
        votes += batch_votes
    return FullTreesResult(concatenate_trees(trees), np.vstack(gains), votes)
