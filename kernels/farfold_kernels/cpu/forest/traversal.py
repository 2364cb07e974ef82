"""Track the rows and jobs of each node while many jobs traverse one tree together.

The arena holds one frame per level: a node's rows, then its jobs' withheld lists restricted to those rows. Rows that
all of the node's jobs withhold are dropped. The child with the most jobs is visited last and overwrites its parent's
frame, so each further level has at most half as many jobs.
"""

from typing import NamedTuple

import numpy as np

from farfold_kernels.arrays import MAX_CODE, Array, ForestInput, PredictionJobs
from farfold_kernels.cpu.forest.splits import (
    NARROW_BOUNDS,
    RIGHT,
    advance_sampling_state,
    copy_bounds,
    get_predictor_codes,
    narrow_bounds,
)
from farfold_kernels.cpu.forest.trees import TreeBuilderState
from farfold_kernels.cpu.forest.workspace import Workspace, allocate_aligned
from farfold_kernels.cpu.jit import jit_function, jit_llvm_inline, jit_numba_inline, u64

# A job's branch is step << 48 | predictor << 32 | min code << 16 | max code, or one of these two negative values.
DONE = -1  # the job needs no further node of this tree
UNSHARED = -2  # the job's training set continues separately, in `grow_tree`
ROOT_BRANCH = NARROW_BOUNDS << 48 | MAX_CODE  # a branch that retains all rows and changes no bounds

# Columns of `TraversalState.frames`. The first three are offsets into the arena.
FRAME_START = 0
FRAME_ROWS_STOP = 1
FRAME_STOP = 2  # the end of the withheld lists
FRAME_KEY = 3
FRAME_VISITED_PREDICTOR_COUNT = 4

# Columns of `TraversalState.job_stack`.
START_JOB = 0  # the node's slice of `job_indices`
STOP_JOB = 1
PARENT_LEVEL = 2
LEVEL = 3

# Columns of `TraversalState.children`.
_BRANCH = 0
_JOB_COUNT = 1
_CURSOR = 1  # replaces the job count: the child's next free index in `job_indices`


class TraversalState(NamedTuple):
    """The state of a shared traversal of one tree."""

    arena: Array  # uint32 (levels * (rows + withheld rows + 1)): the frames' rows and withheld lists
    frames: Array  # int64 (levels, 5): see the columns above
    frame_bounds: Array  # int32 (levels, predictors, 2): the code bounds of each level's node
    job_stack: Array  # int64 (jobs, 4): the nodes to visit; see the columns above
    job_indices: Array  # uint32 (jobs): partitioned so that each node has a slice
    withheld_starts: Array  # int64 (jobs): the offset of each job's withheld rows in the arena
    withheld_stops: Array  # int64 (jobs): exclusive
    branches: Array  # int64 (jobs): the branch that each job takes from its current node
    children: Array  # int64 (jobs, 2): a row for each child of the current node; see the columns above
    full_histogram: Array  # like `Workspace.histogram`: of all rows of the current node, with none withheld
    full_totals: Array  # like `Workspace.totals`: of the same rows


def allocate_traversal(forest: ForestInput, workspace: Workspace, jobs: PredictionJobs) -> TraversalState:
    """Allocate the state for traversing trees with `jobs`."""
    row_count, predictor_count = forest.predictors.values.shape
    job_count = len(jobs.queries)
    level_count = job_count.bit_length() + 1
    return TraversalState(
        arena=np.empty(level_count * (row_count + len(jobs.withheld) + 1), np.uint32),  # most pages are never touched
        frames=np.empty((level_count, 5), np.int64),
        frame_bounds=np.empty((level_count, predictor_count, 2), np.int32),
        job_stack=np.empty((job_count, 4), np.int64),
        job_indices=np.empty(job_count, np.uint32),
        withheld_starts=np.empty(job_count, np.int64),
        withheld_stops=np.empty(job_count, np.int64),
        branches=np.empty(job_count, np.int64),
        children=np.empty((job_count, 2), np.int64),
        full_histogram=allocate_aligned(*workspace.histogram.shape),
        full_totals=allocate_aligned(*workspace.totals.shape),
    )


@jit_llvm_inline
def set_withheld(workspace: Workspace, rows: Array, value: int) -> None:
    """Set `withheld_mask` to `value` at `rows`."""
    withheld_mask = workspace.withheld_mask
    for i in range(len(rows)):
        withheld_mask[rows[i]] = value


@jit_function
def _compact_rows(codes: Array, withheld_mask: Array, rows: Array, branch: int, arena: Array, offset: int) -> int:
    """Copy the `rows` that take `branch` and are not withheld to `arena[offset:]`. Return the offset after them."""
    step = branch >> 48
    min_code = branch >> 16 & 0xFFFF
    max_code = branch & 0xFFFF
    if step == RIGHT:  # the complement of an interval is also an interval, modulo 2^16
        min_code, max_code = max_code + 1, min_code - 1
    max_difference = (max_code - min_code) & MAX_CODE
    retains_missing = np.int64(step == NARROW_BOUNDS)
    for i in range(len(rows)):
        row = rows[i]
        arena[u64(offset)] = row
        code = np.int64(codes[u64(row)])
        # Each of these is negative if its condition holds. Testing sign bits avoids a branch.
        interval_test = ((code - min_code) & MAX_CODE) - max_difference - 1
        missing_test = code - retains_missing
        offset += (interval_test | missing_test) >> 63 & 1 & ~withheld_mask[u64(row)]
    return offset


@jit_llvm_inline
def find_common_withheld_rows(
    workspace: Workspace, builder: TreeBuilderState, state: TraversalState, job_indices: Array
) -> int:
    """List the rows that all jobs withhold in `builder.rows`, set them in `withheld_mask`, and return their number."""
    arena = state.arena
    withheld_mask = workspace.withheld_mask
    starts = state.withheld_starts
    stops = state.withheld_stops
    start = starts[job_indices[0]]
    common_rows = builder.rows[: stops[job_indices[0]] - start]
    for i in range(len(common_rows)):
        common_rows[i] = arena[u64(start + i)]
    set_withheld(workspace, common_rows, 1)
    for j in range(len(job_indices)):
        # Among the jobs with one start, the first has the shortest list.
        if starts[job_indices[j]] != start and len(common_rows):
            start = starts[job_indices[j]]
            # The left shift and the right shift leave a 1 only at the rows that are in both lists.
            for offset in range(start, stops[job_indices[j]]):
                withheld_mask[arena[u64(offset)]] <<= 1
            common_count = 0
            for i in range(len(common_rows)):
                row = common_rows[i]
                common_rows[u64(common_count)] = row
                is_common = withheld_mask[u64(row)] >> 1
                withheld_mask[u64(row)] = is_common
                common_count += is_common
            common_rows = common_rows[:common_count]
    return len(common_rows)


@jit_numba_inline
def build_child_frame(
    forest: ForestInput, workspace: Workspace, state: TraversalState, job_indices: Array, parent_level: int, level: int
) -> None:
    """Build the frame of the child to which the jobs branch, without the rows that are set in `withheld_mask`."""
    arena = state.arena
    branch = state.branches[job_indices[0]]
    step = branch >> 48
    predictor = branch >> 32 & 0xFFFF
    parent_frame = state.frames[parent_level]
    parent_rows = arena[parent_frame[FRAME_START] : parent_frame[FRAME_ROWS_STOP]]
    frame_start = parent_frame[FRAME_START] if level == parent_level else parent_frame[FRAME_STOP]
    codes = get_predictor_codes(forest.predictors, predictor, len(parent_rows))
    rows_stop = _compact_rows(codes, workspace.withheld_mask, parent_rows, branch, arena, frame_start)
    frame_stop = rows_stop
    source_start = -1  # of the current withheld list, in the parent's frame
    source_offset = 0  # how far that list has been copied
    list_start = 0  # of its copy
    for j in range(len(job_indices)):
        job = job_indices[j]
        source_stop = state.withheld_stops[job]
        if state.withheld_starts[job] != source_start:
            source_start = state.withheld_starts[job]
            source_offset = source_start
            list_start = frame_stop
        if source_offset < source_stop:
            source_rows = arena[source_offset:source_stop]
            frame_stop = _compact_rows(codes, workspace.withheld_mask, source_rows, branch, arena, frame_stop)
        source_offset = source_stop
        state.withheld_starts[job] = list_start
        state.withheld_stops[job] = frame_stop
    frame = state.frames[level]
    frame[FRAME_KEY], frame[FRAME_VISITED_PREDICTOR_COUNT] = advance_sampling_state(
        forest, parent_frame[FRAME_KEY], parent_frame[FRAME_VISITED_PREDICTOR_COUNT], step
    )
    frame[FRAME_START] = frame_start
    frame[FRAME_ROWS_STOP] = rows_stop
    frame[FRAME_STOP] = frame_stop
    copy_bounds(state.frame_bounds[parent_level], state.frame_bounds[level])
    narrow_bounds(forest.predictors, state.frame_bounds[level], step, predictor, branch >> 16 & 0xFFFF, branch & 0xFFFF)


@jit_llvm_inline
def partition_jobs_by_child(
    builder: TreeBuilderState, state: TraversalState, start_job: int, stop_job: int, level: int, depth: int
) -> int:
    """Group a node's jobs stably by branch, and push each group on the job stack. Return the stack's new `depth`."""
    children = state.children
    child_count = 0
    child = 0
    largest_child = 0
    # The builder is idle here: `scratch` takes a copy of the jobs, and `job_indices` takes the child of each.
    for j in range(start_job, stop_job):
        job = state.job_indices[j]
        builder.scratch[j] = job
        branch = state.branches[job]
        if branch < 0:
            continue
        if child_count == 0 or children[child, _BRANCH] != branch:
            child = 0
            while child < child_count and children[child, _BRANCH] != branch:
                child += 1
            if child == child_count:
                children[child, _BRANCH] = branch
                children[child, _JOB_COUNT] = 0
                child_count += 1
        children[child, _JOB_COUNT] += 1
        builder.job_indices[j] = child
        if children[child, _JOB_COUNT] > children[largest_child, _JOB_COUNT]:
            largest_child = child
    child_start = start_job
    for child in range(child_count):
        child_stop = child_start + children[child, _JOB_COUNT]
        record = state.job_stack[depth + (child - largest_child + child_count) % child_count]
        record[START_JOB] = child_start
        record[STOP_JOB] = child_stop
        record[PARENT_LEVEL] = level
        record[LEVEL] = level + (child != largest_child)
        children[child, _CURSOR] = child_start
        child_start = child_stop
    for j in range(start_job, stop_job):
        if state.branches[builder.scratch[j]] >= 0:
            child = builder.job_indices[j]
            state.job_indices[children[child, _CURSOR]] = builder.scratch[j]
            children[child, _CURSOR] += 1
    return depth + child_count
