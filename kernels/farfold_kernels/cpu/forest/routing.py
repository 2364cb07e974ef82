"""Split one node for each distinct training set among its jobs.

The node's histogram is built once, from all of its rows. The first job subtracts the rows that it withholds, and each
later job applies only the difference from the previous one. A training set that is the node's only one, or that has
few rows left, continues separately in `grow_tree`.
"""

from farfold_kernels.arrays import MAX_EXACT_SPLIT_WEIGHT, Array, ForestInput
from farfold_kernels.cpu.forest.binned import split_binned
from farfold_kernels.cpu.forest.histogram import init_bins, update_histogram
from farfold_kernels.cpu.forest.sampling import sample_predictors
from farfold_kernels.cpu.forest.splits import LEAF_DECISION, NO_SPLIT, choose_query_step, copy_bounds
from farfold_kernels.cpu.forest.spread import accumulate_moments
from farfold_kernels.cpu.forest.sums import accumulate_votes, is_leaf, sum_rows, update_totals
from farfold_kernels.cpu.forest.traversal import (
    DONE,
    FRAME_KEY,
    FRAME_ROWS_STOP,
    FRAME_START,
    FRAME_VISITED_PREDICTOR_COUNT,
    UNSHARED,
    TraversalState,
    set_withheld,
)
from farfold_kernels.cpu.forest.trees import TreeBuilderState, grow_tree
from farfold_kernels.cpu.forest.workspace import HISTOGRAM_STRIDE, Workspace
from farfold_kernels.cpu.jit import jit_function, jit_llvm_inline, jit_numba_inline, u64
from farfold_kernels.cpu.simd import LANE_COUNT, load, store

_ROWS_PER_HISTOGRAM_COPY = 8  # copying a histogram takes as long as adding this many rows to it


@jit_llvm_inline
def _find_training_set_stop(state: TraversalState, job_indices: Array, start: int) -> int:
    """Return the end of the run of `job_indices` that withhold the same rows as `job_indices[start]`."""
    withheld_start = state.withheld_starts[job_indices[start]]
    withheld_stop = state.withheld_stops[job_indices[start]]
    stop = start + 1
    while (
        stop < len(job_indices)
        and state.withheld_starts[job_indices[stop]] == withheld_start
        and state.withheld_stops[job_indices[stop]] == withheld_stop
    ):
        stop += 1
    return stop


@jit_function
def _copy_histogram(
    state: TraversalState, sampled_count: int, source: Array, source_totals: Array, histogram: Array, totals: Array
) -> None:
    """Copy the totals, and the histograms of the channels that are non-zero in the node's full totals."""
    for channel in range(len(totals)):
        totals[channel] = source_totals[channel]
        used_size = sampled_count * HISTOGRAM_STRIDE if state.full_totals[channel] else 0
        for offset in range(0, used_size, LANE_COUNT):
            store(histogram[channel], offset, load(source[channel], offset))


@jit_function
def _update_node_sums(forest: ForestInput, workspace: Workspace, rows: Array, sampled_count: int, sign: int) -> None:
    """Add `rows` to the node's totals and histogram if `sign` is 1, and subtract them if it is -1."""
    update_totals(workspace, rows, sign)
    update_histogram(forest, workspace, rows, sampled_count, sign)


@jit_llvm_inline
def _replace_withheld_rows(workspace: Workspace, old_rows: Array, new_rows: Array, changes: Array) -> tuple[int, int]:
    """Change `withheld_mask` from `old_rows` to `new_rows`.

    `changes` receives the rows that become withheld, then the rows that are no longer withheld. Return the length of
    the first part and the total length.
    """
    withheld_mask = workspace.withheld_mask
    removed_count = 0
    for i in range(len(new_rows)):
        row = new_rows[i]
        changes[u64(removed_count)] = row
        removed_count = removed_count + 1 - withheld_mask[u64(row)]
        withheld_mask[u64(row)] = 2  # distinguishes the new rows until the shift below
    changed_count = removed_count
    for i in range(len(old_rows)):
        row = old_rows[i]
        changes[u64(changed_count)] = row
        mask_value = withheld_mask[u64(row)]
        changed_count += mask_value & 1
        withheld_mask[u64(row)] = mask_value >> 1
    set_withheld(workspace, changes[:removed_count], 1)
    return removed_count, changed_count


@jit_numba_inline
def split_node_for_jobs(
    forest: ForestInput,
    workspace: Workspace,
    builder: TreeBuilderState,
    state: TraversalState,
    job_indices: Array,
    level: int,
) -> None:
    """Split the node at `level` for each training set, and set each job's element of `state.branches`."""
    arena = state.arena
    frame = state.frames[level]
    rows = arena[frame[FRAME_START] : frame[FRAME_ROWS_STOP]]
    visited_predictor_count = frame[FRAME_VISITED_PREDICTOR_COUNT]
    sampled_count = 0
    previous_start = 0  # the slice of the arena that is currently withheld from the histogram
    previous_stop = 0
    split = LEAF_DECISION
    stop_job = 0
    while stop_job < len(job_indices):
        start_job = stop_job
        stop_job = _find_training_set_stop(state, job_indices, start_job)
        set_jobs = job_indices[start_job:stop_job]
        start = state.withheld_starts[job_indices[start_job]]
        stop = state.withheld_stops[job_indices[start_job]]
        train_count = len(rows) - (stop - start)
        if train_count <= MAX_EXACT_SPLIT_WEIGHT or len(set_jobs) == len(job_indices):
            for j in range(len(set_jobs)):
                state.branches[set_jobs[j]] = UNSHARED if train_count else DONE  # an empty bootstrap does not vote
            continue
        is_reset = sampled_count == 0  # whether the histogram starts again from all of the node's rows
        if is_reset:
            sampled_count = sample_predictors(forest, workspace, frame[FRAME_KEY], visited_predictor_count)
            sum_rows(workspace, rows)
            init_bins(workspace, state.frame_bounds[level], sampled_count)
            update_histogram(forest, workspace, rows, sampled_count, 1)
            if start != state.withheld_starts[job_indices[-1]]:
                _copy_histogram(
                    state, sampled_count, workspace.histogram, workspace.totals, state.full_histogram, state.full_totals
                )
        if start == previous_start or is_reset:
            removed_rows = arena[start if is_reset else previous_stop : stop]
            restored_rows = arena[:0]
            set_withheld(workspace, removed_rows, 1)
        else:  # the lists of neighbouring queries often overlap
            removed_count, changed_count = _replace_withheld_rows(
                workspace, arena[previous_start:previous_stop], arena[start:stop], builder.scratch
            )
            removed_rows = builder.scratch[:removed_count]
            restored_rows = builder.scratch[removed_count:changed_count]
            if changed_count > stop - start + _ROWS_PER_HISTOGRAM_COPY:
                _copy_histogram(
                    state, sampled_count, state.full_histogram, state.full_totals, workspace.histogram, workspace.totals
                )
                removed_rows = arena[start:stop]
                restored_rows = arena[:0]
                is_reset = True
        previous_start = start
        previous_stop = stop
        if is_reset or len(removed_rows) or len(restored_rows):
            _update_node_sums(forest, workspace, removed_rows, sampled_count, -1)
            _update_node_sums(forest, workspace, restored_rows, sampled_count, 1)
            if is_leaf(forest, workspace, rows):
                split = LEAF_DECISION
            else:
                split = split_binned(forest, workspace, rows, sampled_count, visited_predictor_count)
        if split.kind == NO_SPLIT:
            accumulate_votes(forest, workspace, set_jobs, builder.votes)
            accumulate_moments(forest, workspace, rows, set_jobs, builder.votes)
        for j in range(len(set_jobs)):
            step = choose_query_step(forest.predictors, split, builder.queries[set_jobs[j]])
            branch = step << 48 | split.predictor << 32 | split.min_code << 16 | split.max_code
            state.branches[set_jobs[j]] = DONE if step == NO_SPLIT else branch
    set_withheld(workspace, arena[previous_start:previous_stop], 0)


@jit_numba_inline
def grow_unshared_paths(
    forest: ForestInput,
    workspace: Workspace,
    builder: TreeBuilderState,
    state: TraversalState,
    job_indices: Array,
    level: int,
) -> None:
    """Grow the paths of the UNSHARED jobs from the node at `level` to their leaves, one training set at a time."""
    arena = state.arena
    frame = state.frames[level]
    withheld_mask = workspace.withheld_mask
    train_rows = builder.rows
    stop_job = 0
    while stop_job < len(job_indices):
        start_job = stop_job
        stop_job = _find_training_set_stop(state, job_indices, start_job)
        job = job_indices[start_job]
        if state.branches[job] != UNSHARED:
            continue
        set_withheld(workspace, arena[state.withheld_starts[job] : state.withheld_stops[job]], 1)
        row_count = 0
        for offset in range(frame[FRAME_START], frame[FRAME_ROWS_STOP]):
            row = arena[u64(offset)]
            train_rows[u64(row_count)] = row
            row_count = row_count + 1 - withheld_mask[u64(row)]
            withheld_mask[u64(row)] = 0
        job_count = stop_job - start_job
        for j in range(job_count):
            builder.job_indices[j] = job_indices[start_job + j]
        copy_bounds(state.frame_bounds[level], builder.bounds_stack[0])
        grow_tree(
            forest, workspace, builder, row_count, job_count, frame[FRAME_KEY], frame[FRAME_VISITED_PREDICTOR_COUNT]
        )
