// Tracks the rows and jobs of each node while a group of jobs traverses one tree together.
//
// The arena holds one frame per level: a node's rows, then its jobs' withheld lists restricted to those rows.
#pragma once
#include "forest/splits.cuh"

// The state of one prediction job in the current tree.
struct Job {
  i64 branch;  // the packed Branch that the job takes from its current node, or DONE or UNSHARED
  int start;   // the offset of its withheld rows in the arena
  int stop;    // exclusive
  u32 index;   // among all jobs of the launch
  u32 query;   // the row to predict
};

// The node at one level.
struct Frame {
  u64 key;                      // determines the sampled predictors
  int visited_predictor_count;  // predictors that could not split the node
  int start;                    // the offset of its rows in the arena
  int rows_stop;                // the end of its rows
  int stop;                     // the end of its withheld lists
};

// The jobs that take the same branch from one node.
struct JobStackRecord {
  int start_job;     // their slice of `TraversalState.jobs`
  int stop_job;      // exclusive
  int parent_level;  // the level of that node
  int level;         // the level of the child
};

struct TraversalState {
  BlockScratch<u32> arena;                 // the entries of all frames
  BlockScratch<Frame> frames;              // (levels)
  BlockScratch<CodeRange> frame_bounds;    // (levels, predictors): the code bounds of each level's node
  BlockScratch<JobStackRecord> job_stack;  // (jobs per group): the nodes to visit
  BlockScratch<Job> jobs;                  // (jobs per group): partitioned so that each node has a slice
  BlockScratch<Job> scratch_jobs;          // (jobs per group)
  BlockScratch<i64> full_histogram;        // the histogram of all rows of the current node, with none withheld
  const u32* withheld;                     // the concatenated lists of withheld rows
  const i64* starts;                       // (all jobs): offsets into `withheld`
  const i64* stops;                        // (all jobs): exclusive
  const i64* group_starts;                 // (groups + 1): the first job of each group, then the number of jobs
  int group_count;
  int start_tree;  // the index of the first tree
  int tree_count;
};

constexpr i64 DONE = -1;      // the job needs no further node of this tree
constexpr i64 UNSHARED = -2;  // the job's training set continues separately, in `grow_tree`

DEVICE i64 pack_branch(Branch branch) {
  return (i64)branch.step << 48 | (i64)branch.predictor << 32 | (i64)branch.min_code << 16 | branch.max_code;
}

DEVICE Branch unpack_branch(i64 packed) {
  return {(int)(packed >> 48), (int)(packed >> 32 & 0xFFFF), (int)(packed >> 16 & 0xFFFF), (int)(packed & 0xFFFF)};
}

// Returns the end of the run of `jobs` that withhold the same rows as `jobs[start_job]`.
DEVICE int find_training_set_stop(const Job* jobs, int start_job, int job_count) {
  NO_UNROLL for (int offset = start_job;; offset += WARP_SIZE) {
    int j = offset + get_lane_index();
    u32 stop_lanes =
        warp_ballot(j >= job_count || jobs[j].start != jobs[start_job].start || jobs[j].stop != jobs[start_job].stop);
    if (stop_lanes) return offset + find_first_lane(stop_lanes);
  }
}

// Copies the withheld entries that satisfy `predicate` to `arena` from `offset` on, and updates the jobs' slices.
// `get_entry` reads the source at the jobs' current offsets. Returns the offset after the copies.
template <class GetEntry, class Predicate>
DEVICE int compact_withheld_lists(Job* jobs, int job_count, GetEntry get_entry, Predicate predicate, u32* arena,
                                  int offset) {
  int source_start = -1;  // of the current list
  int source_offset = 0;  // how far that list has been copied
  int list_start = 0;     // of its copy
  for (int start_job = 0, stop_job; start_job < job_count; start_job = stop_job) {
    stop_job = find_training_set_stop(jobs, start_job, job_count);
    Job job = jobs[start_job];
    if (job.start != source_start) {
      source_start = job.start;
      source_offset = job.start;
      list_start = offset;
    }
    auto get_source_entry = [&](int i) { return get_entry(source_offset + i); };
    offset += compact_if(job.stop - source_offset, get_source_entry, predicate, arena + offset);
    source_offset = job.stop;
    for (int j = start_job + get_lane_index(); j < stop_job; j += WARP_SIZE) {
      jobs[j].start = list_start;
      jobs[j].stop = offset;
    }
  }
  __syncwarp();
  return offset;
}

// Initialises a group of jobs, and returns the root's frame, which holds the rows of the tree's bootstrap.
DEVICE Frame build_root_frame(const NodeState& node, const TraversalState& state, int tree_index, i64 start_job,
                              int job_count) {
  const ForestInput& forest = node.forest;
  TreeKeys keys = derive_tree_keys(forest, tree_index);
  Job* jobs = state.jobs.get_block_data();
  u32* arena = state.arena.get_block_data();
  i64 origin = state.starts[start_job];
  __syncwarp();
  NO_UNROLL for (int j = get_lane_index(); j < job_count; j += WARP_SIZE) {
    u32 index = start_job + j;
    int start = state.starts[index] - origin;
    int stop = state.stops[index] - origin;
    jobs[j] = {0, start, stop, index, node.workspace.queries[index]};
  }
  init_root_bounds(forest, state.frame_bounds.get_block_data());
  auto is_in_bag = [](u32 entry) { return unpack_entry_weight(entry) > 0; };
  auto get_row_entry = [&](int row) { return draw_row_entry(forest, keys, row); };
  auto get_withheld_entry = [&](int i) { return draw_row_entry(forest, keys, state.withheld[origin + i]); };
  int row_count = compact_if(forest.row_count, get_row_entry, is_in_bag, arena);
  int frame_stop = compact_withheld_lists(jobs, job_count, get_withheld_entry, is_in_bag, arena, row_count);
  return {keys.root_key, 0, 0, row_count, frame_stop};
}

// Lists the rows that all `jobs` withhold in `workspace.rows`, and returns their number.
DEVICE int find_common_withheld_rows(const Workspace& workspace, const u32* arena, const Job* jobs, int job_count) {
  u32* common_rows = workspace.rows.get_block_data();
  int start = jobs[0].start;
  int common_count = jobs[0].stop - start;
  warp_copy(arena + start, common_rows, common_count);
  NO_UNROLL for (int j = 0; common_count && j < job_count;) {
    // Among the jobs with one start, the first has the shortest list.
    u32 new_list_lanes = warp_ballot(j + get_lane_index() < job_count && jobs[j + get_lane_index()].start != start);
    j += new_list_lanes ? find_first_lane(new_list_lanes) : WARP_SIZE;
    if (!new_list_lanes) continue;
    start = jobs[j].start;
    int length = jobs[j].stop - start;
    set_withheld(workspace, arena + start, length, true);
    auto is_in_list = [&](u32 entry) { return is_withheld(workspace, entry); };
    common_count = compact_if(common_count, [&](int i) { return common_rows[i]; }, is_in_list, common_rows);
    set_withheld(workspace, arena + start, length, false);
  }
  return common_count;
}

// Returns the frame of the child to which the jobs of `record` branch. Rows that they all withhold are dropped.
DEVICE Frame build_child_frame(const NodeState& node, const TraversalState& state, JobStackRecord record) {
  const ForestInput& forest = node.forest;
  const Workspace& workspace = node.workspace;
  Job* jobs = state.jobs.get_block_data() + record.start_job;
  u32* arena = state.arena.get_block_data();
  Frame frame = state.frames.get_block_data()[record.parent_level];
  Branch branch = unpack_branch(jobs[0].branch);
  int job_count = record.stop_job - record.start_job;
  int dropped_count = find_common_withheld_rows(workspace, arena, jobs, job_count);
  int parent_start = frame.start;
  int parent_row_count = frame.rows_stop - parent_start;
  auto is_retained = [&](u32 entry) {
    return branch.contains(forest, entry) & !(dropped_count && is_withheld(workspace, entry));
  };
  if (record.level != record.parent_level) frame.start = frame.stop;
  set_withheld(workspace, workspace.rows.get_block_data(), dropped_count, true);
  auto get_parent_row = [&](int i) { return arena[parent_start + i]; };
  auto get_arena_entry = [&](int i) { return arena[i]; };
  frame.rows_stop = frame.start + compact_if<8>(parent_row_count, get_parent_row, is_retained, arena + frame.start);
  frame.stop = compact_withheld_lists(jobs, job_count, get_arena_entry, is_retained, arena, frame.rows_stop);
  set_withheld(workspace, workspace.rows.get_block_data(), dropped_count, false);
  branch.advance_sampling_state(forest, frame.key, frame.visited_predictor_count);
  CodeRange* bounds = state.frame_bounds.get_block_data();
  branch.narrow_bounds(forest, bounds + record.parent_level * forest.predictor_count,
                       bounds + record.level * forest.predictor_count);
  return frame;
}

// Groups the jobs of `record` stably by branch, and pushes each group on the job stack. Returns the stack's new depth.
// The child with the most jobs is visited last and overwrites its parent's frame, so each level halves the jobs.
DEVICE int partition_jobs_by_child(const TraversalState& state, JobStackRecord record, int depth) {
  Job* jobs = state.jobs.get_block_data();
  Job* pending_jobs = state.scratch_jobs.get_block_data();
  JobStackRecord* children = state.job_stack.get_block_data() + depth;
  int job_count = record.stop_job - record.start_job;
  int child_stop = record.start_job;
  int child_count = 0;
  int max_job_count = 0;
  int largest_child = 0;
  warp_copy(jobs + record.start_job, pending_jobs, job_count);
  NO_UNROLL for (int start = 0; start < job_count;) {
    i64 lane_branch = start + get_lane_index() < job_count ? pending_jobs[start + get_lane_index()].branch : DONE;
    u32 pending_lanes = warp_ballot(lane_branch >= 0);
    if (!pending_lanes) {
      start += WARP_SIZE;
      continue;
    }
    i64 branch = warp_broadcast(lane_branch, find_first_lane(pending_lanes));
    int child_start = child_stop;
    NO_UNROLL for (int offset = start; offset < job_count; offset += WARP_SIZE) {
      int j = offset + get_lane_index();
      bool is_member = j < job_count && pending_jobs[j].branch == branch;
      u32 member_lanes = warp_ballot(is_member);
      if (is_member) {
        jobs[child_stop + count_lower_lanes(member_lanes)] = pending_jobs[j];
        pending_jobs[j].branch = DONE;
      }
      child_stop += __popc(member_lanes);
    }
    if (child_stop - child_start > max_job_count) {
      max_job_count = child_stop - child_start;
      largest_child = child_count;
    }
    JobStackRecord child = {child_start, child_stop, record.level, record.level + 1};
    store_from_lane_zero(children[child_count++], child);
  }
  if (child_count) {
    JobStackRecord largest_record = children[largest_child];
    JobStackRecord first_record = children[0];
    largest_record.level = record.level;
    store_from_lane_zero(children[largest_child], first_record);
    store_from_lane_zero(children[0], largest_record);
  }
  return depth + child_count;
}
