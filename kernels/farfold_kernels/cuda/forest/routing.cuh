// Splits one node for each distinct training set among its jobs.
//
// The node's histogram is built once, and each training set subtracts the rows that it withholds. A training set that
// is the node's only one, or that has few rows left, continues separately in `grow_tree`.
#pragma once
#include "forest/traversal.cuh"
#include "forest/trees.cuh"

// The slice of the arena whose rows are currently set in `withheld_mask`.
struct WithheldRange {
  int start = 0;
  int stop = 0;  // exclusive

  DEVICE void clear(const Workspace& workspace, const u32* arena, int new_start) {
    set_withheld(workspace, arena + start, stop - start, false);
    start = new_start;
    stop = new_start;
  }

  DEVICE void extend(const Workspace& workspace, const u32* arena, int new_stop) {
    set_withheld(workspace, arena + stop, new_stop - stop, true);
    stop = new_stop;
  }
};

// Splits the node of `frame` for each training set, and sets each job's branch.
DEVICE void split_node_for_jobs(NodeState& node, const TraversalState& state, const Frame& frame,
                                const CodeRange* code_bounds, Job* jobs, int job_count) {
  const u32* arena = state.arena.get_block_data();
  const u32* rows = arena + frame.start;
  int row_count = frame.rows_stop - frame.start;
  i64* full_histogram = state.full_histogram.get_block_data();
  bool has_histogram = false;
  WithheldRange withheld;
  BoundaryRowCache cache;
  for (int start_job = 0, stop_job; start_job < job_count; start_job = stop_job) {
    stop_job = find_training_set_stop(jobs, start_job, job_count);
    int start = jobs[start_job].start;
    int stop = jobs[start_job].stop;
    int train_count = row_count - (stop - start);
    if (train_count <= MAX_EXACT_SPLIT_WEIGHT || stop_job - start_job == job_count) {
      for (int j = start_job + get_lane_index(); j < stop_job; j += WARP_SIZE) {
        jobs[j].branch = train_count ? UNSHARED : DONE;  // an empty bootstrap does not vote
      }
      continue;
    }
    if (!has_histogram) {
      sample_predictors(node, code_bounds, frame.key, frame.visited_predictor_count);
      clear_bins(node, /*has_channel_sums=*/false);
    } else if (start != withheld.start) {
      warp_copy(full_histogram, node.get_histogram(), node.get_histogram_size());
    }
    if (start != withheld.start) withheld.clear(node.workspace, arena, start);
    // Add all rows if necessary, then subtract the withheld ones. With a loop, `update_histogram` is inlined only once.
    NO_UNROLL for (bool is_subtraction = has_histogram;; is_subtraction = true) {
      const u32* changed_rows = is_subtraction ? arena + withheld.stop : rows;
      int changed_count = is_subtraction ? stop - withheld.stop : row_count;
      update_histogram(node, changed_rows, changed_count, is_subtraction ? -1 : 1, /*has_channel_sums=*/false);
      if (is_subtraction) break;
      if (start != jobs[job_count - 1].start) {
        warp_copy(node.get_histogram(), full_histogram, node.get_histogram_size());
      }
    }
    has_histogram = true;
    withheld.extend(node.workspace, arena, stop);
    sum_bins(node);
    Split split = is_leaf(node, rows, row_count, /*has_withheld=*/true)
                      ? make_leaf_decision()
                      : split_binned(node, cache, rows, row_count, stop > start, frame.visited_predictor_count);
    if (split.kind == NO_SPLIT) {
      auto get_job_index = [&](int j) { return jobs[start_job + j].index; };
      accumulate_votes(node, rows, row_count, /*has_withheld=*/true, stop_job - start_job, get_job_index);
    }
    for (int j = start_job + get_lane_index(); j < stop_job; j += WARP_SIZE) {
      int step = choose_query_step(node.forest, split, jobs[j].query);
      jobs[j].branch = step == NO_SPLIT ? DONE : pack_branch(make_branch(split, step));
    }
  }
  withheld.clear(node.workspace, arena, 0);
}

// Grows the paths of the UNSHARED jobs from the node of `frame` to their leaves, one training set at a time.
DEVICE void grow_unshared_paths(NodeState& node, const TraversalState& state, const Frame& frame,
                                const CodeRange* code_bounds, const Job* jobs, int job_count) {
  const Workspace& workspace = node.workspace;
  const u32* arena = state.arena.get_block_data();
  WithheldRange withheld;
  for (int start_job = 0, stop_job; start_job < job_count; start_job = stop_job) {
    int lane_job = start_job + get_lane_index();
    u32 unshared_lanes = warp_ballot(lane_job < job_count && jobs[lane_job].branch == UNSHARED);
    stop_job = start_job + WARP_SIZE;
    if (!unshared_lanes) continue;
    start_job += find_first_lane(unshared_lanes);
    stop_job = find_training_set_stop(jobs, start_job, job_count);
    if (jobs[start_job].start != withheld.start) withheld.clear(workspace, arena, jobs[start_job].start);
    withheld.extend(workspace, arena, jobs[start_job].stop);
    auto get_entry = [&](int i) { return arena[frame.start + i]; };
    auto is_training_row = [&](u32 entry) { return !is_withheld(workspace, entry); };
    int row_count =
        compact_if(frame.rows_stop - frame.start, get_entry, is_training_row, workspace.rows.get_block_data());
    for (int j = start_job + get_lane_index(); j < stop_job; j += WARP_SIZE) {
      workspace.job_indices.get_block_data()[j - start_job] = jobs[j].index;
    }
    warp_copy(code_bounds, workspace.bounds_stack.get_block_data(), node.forest.predictor_count);
    SparseTreeWriter unused_writer = {};
    NodeStackRecord record = {frame.key, 0, row_count, 0, stop_job - start_job, frame.visited_predictor_count, 0};
    grow_tree<false>(node, record, unused_writer);
  }
  withheld.clear(workspace, arena, 0);
}
