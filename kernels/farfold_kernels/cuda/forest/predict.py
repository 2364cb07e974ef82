"""Launch the kernel of predict.cu."""

import cupy
import numpy as np

from farfold_kernels.arrays import NO_SPREAD, Array, SpreadScale, TreeArrays
from farfold_kernels.cuda.forest.workspace import upload_spread_scale
from farfold_kernels.cuda.memory import get_cached_device_array, get_sm_count, run_in_batches
from farfold_kernels.cuda.program import BLOCK_SIZE, count_blocks, load_program

_BLOCKS_PER_SM = 8  # if the rows give fewer blocks than this, the trees are divided among blocks too


def _upload_nodes(nodes: Array) -> Array:
    """Copy `nodes` to the device as int64, because CuPy does not support structured dtypes."""
    return cupy.asarray(nodes.view(np.int64))


def compute_tree_votes(trees: TreeArrays, values: Array, spread_scale: SpreadScale = NO_SPREAD) -> Array:
    """Return the summed votes of `trees` for each row of `values`, as int64 (rows, vote columns)."""
    tree_count = len(trees.leaf_counts)
    channel_count = trees.leaf_votes.shape[1]
    column_count = spread_scale.count_vote_columns(channel_count)
    predictor_count = values.shape[1]

    def predict_batch(batch: range) -> Array:
        votes = cupy.zeros((len(batch), column_count), np.int64)
        arguments = upload_spread_scale(spread_scale) | {
            "node_offsets": np.cumsum(np.r_[0, 2 * trees.leaf_counts - 1]),
            "leaf_offsets": np.cumsum(np.r_[0, trees.dense_leaf_counts]),
            "nodes": get_cached_device_array(trees.nodes, _upload_nodes),
            "leaf_votes": get_cached_device_array(trees.leaf_votes),
            "leaf_stds": get_cached_device_array(trees.leaf_stds),
            "values": values[batch.start : batch.stop],
            "votes": votes,
            "row_count": len(batch),
            "predictor_count": predictor_count,
            "tree_count": tree_count,
            "channel_count": channel_count,
        }
        row_block_count = count_blocks(len(batch))
        tree_group_count = min(tree_count, count_blocks(_BLOCKS_PER_SM * get_sm_count(), row_block_count))
        grid = (row_block_count, tree_group_count)
        load_program("forest/predict.cu").launch("compute_tree_votes", grid, BLOCK_SIZE, arguments)
        return votes.get()

    batch_votes = run_in_batches(len(values), 8 * (predictor_count + column_count), predict_batch)
    return np.vstack([np.empty((0, column_count), np.int64), *batch_votes])
