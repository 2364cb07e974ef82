"""Grow and store full trees. A tree's out-of-bag rows descend it as jobs while it grows."""

from farfold_kernels.arrays import Array, ForestInput, FullTreesResult, TreeArrays
from farfold_kernels.cpu.forest.sampling import draw_bootstrap_weights
from farfold_kernels.cpu.forest.splits import init_root_bounds
from farfold_kernels.cpu.forest.trees import TreeBuilderState, allocate_tree_builder, grow_tree
from farfold_kernels.cpu.forest.workspace import Workspace, allocate_workspace
from farfold_kernels.cpu.jit import jit_kernel
from farfold_kernels.cpu.tuple_reference import make_reference


@jit_kernel
def _grow_trees(
    forest: ForestInput,
    workspace: Workspace,
    builder: TreeBuilderState,
    train_mask: Array,
    start_tree: int,
    stop_tree: int,
) -> None:
    forest = make_reference(forest)
    workspace = make_reference(workspace)
    builder = make_reference(builder)
    for tree_index in range(start_tree, stop_tree):
        root_key = draw_bootstrap_weights(forest, workspace, tree_index)
        row_count = 0
        job_count = 0
        for row in range(len(train_mask)):
            if train_mask[row] and workspace.weights[row]:
                builder.rows[row_count] = row
                row_count += 1
            elif train_mask[row] and len(builder.job_indices):
                builder.job_indices[job_count] = row
                job_count += 1
        if row_count:
            init_root_bounds(forest.predictors, builder.bounds_stack[0])
            grow_tree(forest, workspace, builder, row_count, job_count, root_key, 0)


def build_full_trees(
    forest_input: ForestInput, train_mask: Array, tree_indices: range, oob_queries: Array
) -> FullTreesResult:
    """Grow the trees with `tree_indices` on the rows where `train_mask` is true.

    A tree whose bootstrap is empty is omitted. The out-of-bag votes of training row i are those for the predictors of
    row `oob_queries[i]`. That uint32 array is empty if no such votes are needed.
    """
    builder = allocate_tree_builder(forest_input, oob_queries, len(tree_indices))
    workspace = allocate_workspace(forest_input)
    _grow_trees(forest_input, workspace, builder, train_mask, tree_indices.start, tree_indices.stop)
    tree_count, node_count, dense_leaf_count = builder.stored_counts
    trees = TreeArrays(
        leaf_counts=builder.trees.leaf_counts[:tree_count],
        nodes=builder.trees.nodes[:node_count].copy(),  # a view would retain the oversized buffer
        dense_leaf_counts=builder.trees.dense_leaf_counts[:tree_count],
        leaf_votes=builder.trees.leaf_votes[:dense_leaf_count].copy(),
        leaf_stds=builder.trees.leaf_stds[:dense_leaf_count].copy(),
    )
    return FullTreesResult(trees, builder.gains[:tree_count], builder.votes)
