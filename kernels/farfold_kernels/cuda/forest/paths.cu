// Grows, for many training sets at once, only the tree paths that their queries follow.
//
// A work item is one tree and one group of neighbouring jobs, which a warp processes as a CPU thread does: the jobs
// start at the root together, and those that take the same branch continue to share their nodes.
#include "forest/routing.cuh"

extern "C" __global__ void __launch_bounds__(WARP_SIZE, WARPS_PER_SM)
    compute_path_votes(const ForestInput forest, const Workspace workspace, const SpreadScale spread_scale,
                       const TraversalState state) {
  NodeState node = {forest, workspace, spread_scale};
  NO_UNROLL for (int i = get_lane_index(); i < workspace.withheld_mask.length; i += WARP_SIZE) {
    workspace.withheld_mask.get_block_data()[i] = 0;
  }
  while (true) {
    i64 item = fetch_work_item(workspace.work_counter);
    if (item >= (i64)state.group_count * state.tree_count) break;
    const i64* group_range = state.group_starts + item / state.tree_count;
    JobStackRecord record = {0, (int)(group_range[1] - group_range[0]), 0, 0};
    int tree_index = state.start_tree + item % state.tree_count;
    Frame frame = build_root_frame(node, state, tree_index, group_range[0], record.stop_job);
    int depth = 0;
    while (true) {
      Job* jobs = state.jobs.get_block_data() + record.start_job;
      const CodeRange* code_bounds = state.frame_bounds.get_block_data() + record.level * forest.predictor_count;
      store_from_lane_zero(state.frames.get_block_data()[record.level], frame);
      split_node_for_jobs(node, state, frame, code_bounds, jobs, record.stop_job - record.start_job);
      grow_unshared_paths(node, state, frame, code_bounds, jobs, record.stop_job - record.start_job);
      depth = partition_jobs_by_child(state, record, depth);
      if (depth == 0) break;
      record = state.job_stack.get_block_data()[--depth];
      frame = build_child_frame(node, state, record);
    }
  }
}
