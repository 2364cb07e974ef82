// Grows a tree on one training set: either the full tree, or only the nodes on the paths of some queries.
#pragma once
#include "forest/binned.cuh"
#include "forest/exact.cuh"
#include "forest/histogram.cuh"
#include "forest/sparse_tree.cuh"

// Returns the decision for the node that has `rows`, and leaves its channel sums in `node`.
DEVICE Split choose_split(NodeState& node, const u32* rows, int row_count, const CodeRange* code_bounds, u64 key,
                          int visited_predictor_count) {
  // For a large node with one channel, computing the sums from the histogram is cheaper.
  bool has_channel_sums = row_count <= MAX_EXACT_SPLIT_WEIGHT || node.forest.channel_count > 1;
  if (has_channel_sums) {
    sum_rows(node, rows, row_count);
    if (is_leaf(node, rows, row_count, /*has_withheld=*/false)) return make_leaf_decision();
  }
  sample_predictors(node, code_bounds, key, visited_predictor_count);
  if (has_channel_sums && node.weighted_row_count <= MAX_EXACT_SPLIT_WEIGHT) {
    return split_exact(node, rows, row_count, visited_predictor_count);
  }
  clear_bins(node, has_channel_sums);
  update_histogram(node, rows, row_count, 1, has_channel_sums);
  if (!has_channel_sums) {
    sum_bins(node);
    if (is_leaf(node, rows, row_count, /*has_withheld=*/false)) return make_leaf_decision();
  }
  BoundaryRowCache cache;
  return split_binned(node, cache, rows, row_count, /*has_withheld=*/false, visited_predictor_count);
}

// Moves the items that satisfy `predicate` to the front, and returns their number.
// With `retains_rejected`, the other items follow them.
template <class Predicate>
DEVICE int partition_items(const Workspace& workspace, u32* items, int count, Predicate predicate,
                           bool retains_rejected) {
  u32* rejected = retains_rejected ? workspace.scratch.get_block_data() : nullptr;
  int selected_count = compact_if(count, [&](int i) { return items[i]; }, predicate, items, rejected);
  if (retains_rejected) warp_copy(rejected, items + selected_count, count - selected_count);
  return selected_count;
}

// Grows the subtree of `record`. The caller fills the workspace's rows, job indices and first code bounds.
// With IS_STORED, it grows and stores the nodes that overlap the rows of `writer`. Otherwise it grows the nodes that
// jobs reach, and ignores `writer`. The smaller child is grown first, which bounds the stack's depth by log2(rows).
template <bool IS_STORED>
DEVICE void grow_tree(NodeState& node, NodeStackRecord record, SparseTreeWriter& writer) {
  const ForestInput& forest = node.forest;
  const Workspace& workspace = node.workspace;
  int depth = 0;
  while (true) {
    u32* rows = workspace.rows.get_block_data() + record.start_row;
    u32* job_indices = workspace.job_indices.get_block_data() + record.start_job;
    int row_count = record.stop_row - record.start_row;
    int job_count = record.stop_job - record.start_job;
    CodeRange* bounds = workspace.bounds_stack.get_block_data() + depth * forest.predictor_count;
    bool is_needed = !IS_STORED || writer.overlaps(record);
    bool is_owned = !IS_STORED || writer.owns(record);
    Split split = is_needed ? choose_split(node, rows, row_count, bounds, record.key, record.visited_predictor_count)
                            : make_leaf_decision();
    if (split.kind == NO_SPLIT) {
      auto get_job_index = [&](int j) { return job_indices[j]; };
      if (is_owned) accumulate_votes(node, rows, row_count, /*has_withheld=*/false, job_count, get_job_index);
      if (IS_STORED && is_owned) writer.store_leaf(node, record, rows, row_count);
      if (depth == 0) return;
      record = workspace.node_stack.get_block_data()[--depth];
      continue;
    }
    Branch branch = make_branch(split, split.kind);
    if (split.kind == PARTITION) {
      auto is_left = [&](u32 job) { return choose_query_step(forest, split, workspace.queries[job]) == LEFT; };
      int left_job_count = partition_items(workspace, job_indices, job_count, is_left, /*retains_rejected=*/true);
      bool needs_both = IS_STORED || (0 < left_job_count && left_job_count < job_count);
      branch.step = needs_both || left_job_count ? LEFT : RIGHT;
      auto is_in_branch = [&](u32 entry) { return branch.contains(forest, entry); };
      int branch_row_count = partition_items(workspace, rows, row_count, is_in_branch, needs_both);
      int boundary = record.start_row + branch_row_count;
      if (IS_STORED && is_owned) writer.store_split(node, record, split, boundary);
      NodeStackRecord sibling = record;
      record.stop_row = boundary;
      if (needs_both) {
        sibling.start_row = boundary;
        sibling.start_job = record.start_job + left_job_count;
        record.stop_job = sibling.start_job;
        record.slot = get_child_slot(boundary, LEFT);
        sibling.slot = get_child_slot(boundary, RIGHT);
        if (branch_row_count >= row_count - branch_row_count) {
          NodeStackRecord left_child = record;
          record = sibling;
          sibling = left_child;
          branch.step = RIGHT;
        }
        branch.narrow_bounds(forest, bounds, bounds + forest.predictor_count);
        branch.advance_sampling_state(forest, record.key, record.visited_predictor_count);
        branch.step = LEFT + RIGHT - branch.step;
        branch.narrow_bounds(forest, bounds, bounds);
        branch.advance_sampling_state(forest, sibling.key, sibling.visited_predictor_count);
        store_from_lane_zero(workspace.node_stack.get_block_data()[depth++], sibling);
        continue;
      }
    }
    branch.narrow_bounds(forest, bounds, bounds);
    branch.advance_sampling_state(forest, record.key, record.visited_predictor_count);
  }
}
