"""Grow, for many training sets at once, only the tree paths that their queries follow.

All jobs start at the root together, and jobs that take the same branch continue to share their nodes.
"""

from farfold_kernels.arrays import Array, ForestInput, PredictionJobs
from farfold_kernels.cpu.forest.routing import grow_unshared_paths, split_node_for_jobs
from farfold_kernels.cpu.forest.sampling import draw_bootstrap_weights
from farfold_kernels.cpu.forest.splits import init_root_bounds
from farfold_kernels.cpu.forest.traversal import (
    FRAME_KEY,
    FRAME_ROWS_STOP,
    FRAME_START,
    FRAME_VISITED_PREDICTOR_COUNT,
    LEVEL,
    PARENT_LEVEL,
    ROOT_BRANCH,
    START_JOB,
    STOP_JOB,
    TraversalState,
    allocate_traversal,
    build_child_frame,
    find_common_withheld_rows,
    partition_jobs_by_child,
    set_withheld,
)
from farfold_kernels.cpu.forest.trees import TreeBuilderState, allocate_tree_builder
from farfold_kernels.cpu.forest.workspace import Workspace, allocate_workspace
from farfold_kernels.cpu.jit import jit_kernel, jit_numba_inline, u64
from farfold_kernels.cpu.tuple_reference import make_reference


@jit_numba_inline
def _traverse_tree(
    forest: ForestInput,
    workspace: Workspace,
    builder: TreeBuilderState,
    state: TraversalState,
    jobs: PredictionJobs,
    tree_index: int,
) -> None:
    """Add one tree's vote to every job."""
    row_count = len(workspace.weights)
    frame = state.frames[0]
    frame[FRAME_KEY] = draw_bootstrap_weights(forest, workspace, tree_index)
    frame[FRAME_START] = 0
    frame[FRAME_ROWS_STOP] = row_count
    frame[FRAME_VISITED_PREDICTOR_COUNT] = 0
    out_of_bag_count = 0
    for row in range(row_count):
        state.arena[row] = row
        builder.rows[u64(out_of_bag_count)] = row
        out_of_bag_count += workspace.weights[row] == 0
    for i in range(len(jobs.withheld)):
        state.arena[u64(row_count + i)] = jobs.withheld[i]
    for job in range(len(jobs.queries)):
        state.job_indices[job] = job
        state.branches[job] = ROOT_BRANCH
        state.withheld_starts[job] = row_count + jobs.starts[job]
        state.withheld_stops[job] = row_count + jobs.stops[job]
    init_root_bounds(forest.predictors, state.frame_bounds[0])
    record = state.job_stack[0]
    record[START_JOB] = 0
    record[STOP_JOB] = len(jobs.queries)
    record[PARENT_LEVEL] = 0
    record[LEVEL] = 0
    dropped_rows = builder.rows[:out_of_bag_count]  # the root's frame omits the rows with a weight of 0
    set_withheld(workspace, dropped_rows, 1)
    is_root = True
    depth = 1
    while depth:
        depth -= 1
        record = state.job_stack[depth]
        start_job = record[START_JOB]
        stop_job = record[STOP_JOB]
        parent_level = record[PARENT_LEVEL]
        level = record[LEVEL]
        job_indices = state.job_indices[start_job:stop_job]
        if not is_root:
            dropped_rows = builder.rows[: find_common_withheld_rows(workspace, builder, state, job_indices)]
        build_child_frame(forest, workspace, state, job_indices, parent_level, level)
        set_withheld(workspace, dropped_rows, 0)
        split_node_for_jobs(forest, workspace, builder, state, job_indices, level)
        grow_unshared_paths(forest, workspace, builder, state, job_indices, level)
        depth = partition_jobs_by_child(builder, state, start_job, stop_job, level, depth)
        is_root = False


@jit_kernel
def _traverse_trees(
    forest: ForestInput,
    workspace: Workspace,
    builder: TreeBuilderState,
    state: TraversalState,
    jobs: PredictionJobs,
    start_tree: int,
    stop_tree: int,
) -> None:
    forest = make_reference(forest)
    workspace = make_reference(workspace)
    builder = make_reference(builder)
    state = make_reference(state)
    jobs = make_reference(jobs)
    for tree_index in range(start_tree, stop_tree):
        _traverse_tree(forest, workspace, builder, state, jobs, tree_index)


def compute_path_votes(forest_input: ForestInput, jobs: PredictionJobs, tree_indices: range) -> Array:
    """Return the summed votes of the trees with `tree_indices`, as int64 (jobs, vote columns)."""
    workspace = allocate_workspace(forest_input)
    builder = allocate_tree_builder(forest_input, jobs.queries, tree_capacity=0)
    state = allocate_traversal(forest_input, workspace, jobs)
    _traverse_trees(forest_input, workspace, builder, state, jobs, tree_indices.start, tree_indices.stop)
    return builder.votes
