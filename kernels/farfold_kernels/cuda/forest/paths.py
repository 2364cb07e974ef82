"""Launch the kernel of paths.cu."""

import cupy
import numpy as np

from farfold_kernels.arrays import Array, ForestInput, PredictionJobs
from farfold_kernels.cuda.forest.workspace import build_launcher, compute_histogram_size, get_max_warp_count
from farfold_kernels.cuda.memory import run_with_memory_retry

MAX_JOBS_PER_GROUP = 256  # larger groups share few additional nodes, and lengthen the tail of the launch
MIN_JOBS_PER_GROUP = 32  # every group recomputes the top of the tree
WORK_ITEMS_PER_WARP = 2  # so that the warps finish at about the same time
_WITHHELD_ROWS_PER_GROUP = 1 << 18  # each warp holds a copy of its group's withheld lists at each level


def _compute_group_starts(jobs: PredictionJobs, group_size: int, row_count: int) -> Array:
    """Return the first job of each group, then the job count.

    A group has about `group_size` jobs, or fewer if their withheld lists are long. The jobs of one training set are
    never separated. Nor are the training sets of one withheld list, if they have at most `group_size` jobs in total.
    """
    job_count = len(jobs.starts)
    is_new_list = np.diff(jobs.starts, prepend=-1) != 0
    set_starts = np.flatnonzero(is_new_list | (np.diff(jobs.stops, prepend=-1) != 0))
    list_starts = np.maximum.accumulate(np.where(is_new_list[set_starts], set_starts, 0))
    is_large_set = np.diff(set_starts, append=job_count) > group_size
    withheld_segments = jobs.starts[set_starts] // max(2 * row_count, _WITHHELD_ROWS_PER_GROUP)
    # A new group starts at each training set where any of these keys changes.
    group_keys = [
        list_starts // group_size,
        (set_starts - list_starts) // group_size,
        withheld_segments,
        np.cumsum(is_large_set),
        is_large_set,
    ]
    return np.append(set_starts[np.diff(group_keys, prepend=-1).any(axis=0)], job_count)


def compute_path_votes(forest_input: ForestInput, jobs: PredictionJobs, tree_indices: range) -> Array:
    """Return the summed votes of the trees with `tree_indices`, as int64 (jobs, vote columns)."""
    row_count, predictor_count = forest_input.predictors.values.shape
    channel_count = forest_input.target.packed_targets.shape[1]
    balanced_size = len(jobs.queries) * len(tree_indices) // (WORK_ITEMS_PER_WARP * get_max_warp_count())
    group_size = min(MAX_JOBS_PER_GROUP, max(MIN_JOBS_PER_GROUP, balanced_size))
    group_starts = _compute_group_starts(jobs, group_size, row_count)
    first_jobs = group_starts[:-1]
    last_jobs = group_starts[1:] - 1
    job_counts = np.diff(group_starts)
    has_one_list = jobs.starts[first_jobs] == jobs.starts[last_jobs]
    has_one_training_set = has_one_list & (jobs.stops[first_jobs] == jobs.stops[last_jobs])
    _, job_count_bits = np.frexp(job_counts)
    level_counts = np.where(has_one_training_set, 1, job_count_bits)
    frame_sizes = row_count + jobs.stops[last_jobs] - jobs.starts[first_jobs]
    max_level_count = int(level_counts.max())
    max_job_count = int(job_counts.max())
    arguments = jobs._asdict() | {
        "arena": int((level_counts * frame_sizes).max()),
        "frames": max_level_count,
        "frame_bounds": max_level_count * predictor_count,
        "job_stack": max_job_count,
        "jobs": max_job_count,
        "scratch_jobs": max_job_count,
        "full_histogram": compute_histogram_size(forest_input),
        "group_starts": group_starts,
        "group_count": len(job_counts),
        "start_tree": tree_indices.start,
        "tree_count": len(tree_indices),
    }
    launcher = build_launcher("forest/paths.cu", "compute_path_votes", forest_input, max_job_count, arguments)

    def compute_votes(warp_count: int) -> Array:
        votes = cupy.zeros((len(jobs.queries), forest_input.spread_scale.count_vote_columns(channel_count)), np.int64)
        launcher.launch(warp_count, {"votes": votes})
        return votes.get()

    max_warp_count = min(len(job_counts) * len(tree_indices), get_max_warp_count())
    _, votes = run_with_memory_retry(max_warp_count, launcher.bytes_per_warp, compute_votes)
    return votes
